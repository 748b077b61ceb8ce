"""The confidence interval of a mean."""

import math
from collections.abc import Sequence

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


def student_quantile(freedom: int) -> float:
    """The t with P(|T| < t) = CONFIDENCE. With t = √n·tan θ, the density of θ is ∝ cosⁿ⁻¹ θ."""
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum([0, *np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)])
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, angles))
