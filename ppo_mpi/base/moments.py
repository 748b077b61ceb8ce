"""Counts, means and variances that merge exactly, however unevenly the data is spread."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

EPSILON = 1e-8
# Moments of this weight stay as they are, whatever is merged into them.
UNMOVABLE = 1e30
# Under this, the inverse of a deviation would not fit a float32.
NO_VARIANCE = 1e-70


class Moments(NamedTuple):
    weight: float = 0.0
    mean: Any = 0.0
    variance: Any = 1.0

    @property
    def deviation(self) -> Any:
        return np.sqrt(self.variance + EPSILON)


def moments_of(samples: np.ndarray) -> Moments:
    """Over the first axis, in float64. `samples` is [n] or [n, features]."""
    count = len(samples)
    if count == 0:
        return Moments()
    # NumPy sums along a contiguous axis many times faster than across short rows.
    columns = np.array(samples.T, dtype=np.float64, order="C")
    mean = columns.sum(-1) / count
    columns -= mean[..., None]
    return Moments(count, mean, np.square(columns, out=columns).sum(-1) / count)


def merge_moments(parts: Iterable[Moments]) -> Moments:
    """The moments of all parts' data together (Chan's update), added in the order given."""
    weight, mean, variance = Moments()
    for part in parts:
        if weight + part.weight == weight:
            continue
        weight += part.weight
        share, shift = part.weight / weight, part.mean - mean
        mean = mean + share * shift
        variance = (1 - share) * (variance + share * shift**2) + share * part.variance
    return Moments(weight, mean, variance)


def decayed_moments(old: Moments, new: Moments, decay: float) -> Moments:
    """A bias-corrected moving average: the old data's weight is multiplied by `decay`."""
    return merge_moments([old._replace(weight=old.weight * decay), new])


def unit_free_scale(moments: Moments) -> np.ndarray:
    """1 / deviation. But it is 0 for a feature that varies by no more than rounding does."""
    of_itself, of_others = (2e-7 * moments.mean) ** 2, 1e-24 * np.max(moments.variance, initial=0)
    varies = moments.variance > np.maximum(of_itself, max(of_others, NO_VARIANCE))
    return 1 / np.sqrt(np.where(varies, moments.variance, np.inf))


def columns_of(moments: Moments, count: int) -> list[Moments]:
    """The moments of each of `count` features."""
    means, variances = (np.broadcast_to(part, count) for part in moments[1:])
    return [Moments(moments.weight, *pair) for pair in zip(means, variances, strict=True)]


def explained_variance(targets: Moments, errors: Moments) -> float | None:
    """1 − Var(target − value) / Var(target). None where the targets do not vary."""
    is_defined = targets.weight and targets.variance > 0
    return float(1 - errors.variance / targets.variance) if is_defined else None
