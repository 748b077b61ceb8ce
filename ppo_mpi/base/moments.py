"""Counts, means and variances that merge exactly, however unevenly the data is spread."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.trees import concatenated, on_host, spans_of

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


# Moments as a plain tuple. With plain floats, it is sent and merged several times as fast.
Figures = tuple[float, Any, Any]


def moments_of(samples: np.ndarray) -> Moments:
    """Over the first axis, in float64. `samples` is [n] or [n, features]."""
    return moments_of_parts(samples, [len(samples)])[0]


def moments_of_parts(
    samples: np.ndarray, lengths: Sequence[int], real: np.ndarray | None = None
) -> list[Moments]:
    """Of the `real` rows of consecutive parts, each with the bits that it has alone."""
    if not isinstance(samples, np.ndarray):  # one part, as a tensor that stays on its GPU
        rows = (samples if real is None else samples[real]).double()
        both = concatenated([rows.mean(0)[None], rows.var(0, False)[None]])
        return [Moments(len(rows), *on_host(both))]
    count = lengths[0]
    if real is not None or lengths.count(count) < len(lengths):
        spans = spans_of(lengths)
        return [moments_of(samples[at] if real is None else samples[at][real[at]]) for at in spans]
    if count == 0:
        return [Moments()] * len(lengths)
    # NumPy sums along a contiguous axis many times faster than across short rows.
    columns = np.array(samples.T, dtype=np.float64, order="C")
    columns = columns.reshape(*columns.shape[:-1], len(lengths), count)
    means = columns.sum(-1) / count
    columns -= means[..., None]
    variances = np.square(columns, out=columns).sum(-1) / count
    return [Moments(count, *pair) for pair in zip(means.T, variances.T, strict=True)]


def merge_moments(parts: Iterable[Figures]) -> Moments:
    return Moments(*merged_figures(parts))


def merged_figures(parts: Iterable[Figures]) -> Figures:
    """The moments of all parts' data together (Chan's update), added in the order given."""
    weight, mean, variance = Moments()
    for its_weight, its_mean, its_variance in parts:
        if weight + its_weight == weight:
            continue
        if not weight:
            weight, mean, variance = float(its_weight), its_mean, its_variance
            continue
        weight += its_weight
        share, shift = its_weight / weight, its_mean - mean
        mean = mean + share * shift
        variance = (1 - share) * (variance + share * (shift * shift)) + share * its_variance
    return weight, mean, variance


def decayed_moments(old: Moments, new: Moments, decay: float) -> Moments:
    """A bias-corrected moving average: the old data's weight is multiplied by `decay`."""
    return merge_moments([old._replace(weight=old.weight * decay), new])


def pooled_moments(moments: Moments, groups: Sequence[np.ndarray]) -> Moments:
    """Each feature in a column of one of `groups` gets the moments of that whole column."""
    if not (groups and moments.weight):
        return moments
    mean, variance = moments.mean.copy(), moments.variance.copy()
    for at in groups:
        mean[at], variance[at] = mean[at].mean(0), variance[at].mean(0) + mean[at].var(0)
    return Moments(moments.weight, mean, variance)


def unit_free_scale(moments: Moments) -> np.ndarray:
    """1 / deviation. But it is 0 for a feature that varies by no more than rounding does."""
    of_itself, of_others = (2e-7 * moments.mean) ** 2, 1e-24 * np.max(moments.variance, initial=0)
    varies = moments.variance > np.maximum(of_itself, max(of_others, NO_VARIANCE))
    return 1 / np.sqrt(np.where(varies, moments.variance, np.inf))


def columns_of(moments: Moments, count: int) -> list[Figures]:
    """The moments of each of `count` features."""
    if not moments.weight:
        return [Moments()[:]] * count
    means, variances = moments.mean.tolist(), moments.variance.tolist()
    return [(moments.weight, *pair) for pair in zip(means, variances, strict=True)]


def explained_variance(targets: Moments, errors: Moments) -> float | None:
    """1 − Var(target − value) / Var(target). None where the targets do not vary."""
    is_defined = targets.weight and targets.variance > 0
    return float(1 - errors.variance / targets.variance) if is_defined else None
