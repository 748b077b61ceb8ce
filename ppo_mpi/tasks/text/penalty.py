"""The KL penalty that holds the policy near the starting model."""

import math

import numpy as np

# The adaptive coefficient changes by at most a factor of e^0.2 over this many completions.
_HORIZON = 128
_MAX_ERROR = 0.2
_MAX_SCALE = 1e6


def token_rewards(
    score: np.ndarray, log_ratio: np.ndarray, last: np.ndarray, coefficient: float
) -> np.ndarray:
    """r[t] = −β·(log π − log π_start)[t], plus the score at the last token. [rows, tokens]."""
    return score[:, None] * last - coefficient * log_ratio.astype(np.float64)


def adapted_scale(scale: float, kl: float, target: float, completions: int) -> float:
    """Raise the coefficient's factor while the KL is above its target, and lower it below."""
    error = min(max(kl / target - 1, -_MAX_ERROR), _MAX_ERROR)
    scale *= math.exp(error * min(completions / _HORIZON, 1))
    return min(max(scale, 1 / _MAX_SCALE), _MAX_SCALE)
