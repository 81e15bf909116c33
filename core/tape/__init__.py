"""The tape: a target, run on its real tensors, as a graph that entries rewrite and one printer turns into Python."""
