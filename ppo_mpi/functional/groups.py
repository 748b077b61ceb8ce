"""Advantages from a baseline within each group of completions of one prompt.

`reward` is [groups, size]. NaN marks a completion with no score: it gets an advantage of 0, and is
no part of the others' baseline.
"""

import numpy as np

_DEVIATION_FLOOR = 1e-4


def grpo_advantages(reward: np.ndarray) -> np.ndarray:
    """(R − mean) / (deviation + 1e-4), with the deviation over n − 1."""
    centred, count = _centred(reward)
    variance = np.square(centred).sum(1, keepdims=True) / np.maximum(count - 1, 1)
    return centred / (np.sqrt(variance) + _DEVIATION_FLOOR)


def rloo_advantages(reward: np.ndarray) -> np.ndarray:
    """R − the mean of the other n − 1, which is (R − mean) · n / (n − 1)."""
    centred, count = _centred(reward)
    return centred * count / np.maximum(count - 1, 1)


def all_equal(reward: np.ndarray) -> np.ndarray:
    """[groups]: whether a group's scores are all the same, so that it teaches nothing."""
    return np.count_nonzero(_centred(reward)[0], axis=1) == 0


ESTIMATORS = {"grpo": grpo_advantages, "rloo": rloo_advantages}


def _centred(reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scored = ~np.isnan(reward)
    count = scored.sum(1, keepdims=True)
    # The mean of equal numbers can be off by rounding, which Adam would turn into a whole step.
    shifted = np.where(scored, reward - np.fmax.reduce(reward, axis=1, keepdims=True), 0.0)
    mean = shifted.sum(1, keepdims=True) / np.maximum(count, 1)
    return np.where(scored, shifted - mean, 0.0), count
