"""A run from start to end: the tree, the reward, the proposers and the playbook."""
