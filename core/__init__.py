"""Workloads, recorded calls, the tape, candidates, verification and export."""
