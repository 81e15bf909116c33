"""The proposer that needs no key: entries that recognise a computation on the tape and rewrite it."""
