"""Environments whose whole rollout runs in one compiled call."""
