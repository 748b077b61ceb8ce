"""Several agents in one PettingZoo environment, with one policy or several."""
