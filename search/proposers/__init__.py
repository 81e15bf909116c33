"""Whatever makes edits."""
