"""Errors that reach the user as a short message. Each says what went wrong and what to do next."""


class KernelgroveError(Exception):
    """The work could not be done."""

    exit_status = 1


class BadInput(KernelgroveError):
    """Something that the user gave us cannot be used: a workload, an option, the name of a run."""

    exit_status = 2
