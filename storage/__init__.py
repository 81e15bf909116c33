"""Runs on disk: SQLite tables, and large files by content hash."""
