"""Environments: how they are made, stepped in groups, and restored."""
