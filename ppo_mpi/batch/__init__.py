"""The plan, and everything that changes it."""
