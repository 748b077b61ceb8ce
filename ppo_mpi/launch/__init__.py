"""Trainer(ranks=N): start the ranks of a job, and stand in for them."""
