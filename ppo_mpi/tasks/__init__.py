"""Kinds of task: each supplies a model, its rollouts and its policy files to the one loop."""
