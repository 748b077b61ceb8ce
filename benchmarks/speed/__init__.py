"""Training speed beside Stable-Baselines3 and rejax. Run it with `scripts/bench`."""
