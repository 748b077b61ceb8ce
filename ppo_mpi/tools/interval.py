"""Statistics of a few samples, and their confidence intervals."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

CONFIDENCE = 0.95


def mean_interval(samples: Sequence[float]) -> tuple[float, float] | None:
    """mean ± t·s/√n, with Student's t. One sample has no interval."""
    count = len(samples)
    if count < 2:
        return None
    mean, error = float(np.mean(samples)), float(np.std(samples, ddof=1)) / math.sqrt(count)
    radius = student_quantile(count - 1) * error
    return mean - radius, mean + radius


def interquartile_mean(samples: Sequence[float] | np.ndarray) -> np.ndarray:
    """Along the last axis, the mean without the lowest and the highest ⌊n/4⌋ samples."""
    count = np.shape(samples)[-1]
    return np.sort(samples)[..., count // 4 : count - count // 4].mean(-1)


def interquartile_interval(samples: Sequence[float]) -> tuple[float, float] | None:
    """Yuen's, for the h samples that the interquartile mean keeps: ± t·√(Σ(w − w̄)² / h(h − 1)).

    w are the samples, with each one that was left out moved to the nearest that was kept.
    """
    ordered, cut = np.sort(samples), len(samples) // 4
    if (kept := len(samples) - 2 * cut) < 2:
        return None
    moved = ordered.clip(ordered[cut], ordered[-1 - cut])
    error = math.sqrt(len(moved) * moved.var() / (kept * (kept - 1)))
    centre, radius = float(interquartile_mean(ordered)), student_quantile(kept - 1) * error
    return centre - radius, centre + radius


def chance_of_beating(first: Sequence[float], second: Sequence[float]) -> float:
    """P(X > Y) + ½·P(X = Y) over all pairs: Mann and Whitney's U, divided by their number."""
    return float(np.sign(np.subtract.outer(first, second)).mean() + 1) / 2


@cache
def student_quantile(freedom: int) -> float:
    """The t with P(|T| < t) = CONFIDENCE. With t = √n·tan θ, the density of θ is ∝ cosⁿ⁻¹ θ."""
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum([0, *np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)])
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, angles))
