"""The steps of one evaluation. `subject`, `reference`, `blocks`, `loading` and `jobs` run in workers."""
