"""The whole model, in a stock mode or under a plan: its time, and whether its output is right.

`field`, `sampler` and `check` are for the run's process and never import torch. The other modules run in workers.
"""
