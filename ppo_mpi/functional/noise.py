"""The gradient noise scale (McCandlish et al., arXiv 1812.06162), from random halves."""

from typing import Any, NamedTuple

DECAY = 0.97


class NoiseEstimate(NamedTuple):
    """Moving averages of the per-sample gradient variance S and the true gradient's square G²."""

    variance: float = 0.0
    signal: float = 0.0
    measurements: int = 0

    @property
    def scale(self) -> float | None:
        """S / G². None until G² is positive: a single estimate of it need not be."""
        return self.variance / self.signal if self.signal > 0 else None


def variance_from_halves(first: Any, first_count: float, whole: Any, count: float) -> float:
    """S = b₁b₂/(b₁+b₂)·|g₁ − g₂|², from the gradient sums of a share's first half and its whole.

    With g the whole share's mean, g₁ − g₂ = (b/b₂)·(g₁ − g), so the second half needs no pass.
    """
    difference = first / first_count - whole / count
    return first_count * count / (count - first_count) * squared_norm(difference)


def updated_noise(
    old: NoiseEstimate,
    variance: float,
    gradient_square: float,
    count: float,
    decay: float = DECAY,
) -> NoiseEstimate:
    """Add one minibatch: the shards' mean S, and |g|² of the mean over all `count` samples."""
    signal = gradient_square - variance / count
    return NoiseEstimate(
        decay * old.variance + (1 - decay) * variance,
        decay * old.signal + (1 - decay) * signal,
        old.measurements + 1,
    )


def squared_norm(vector: Any) -> float:
    return float((vector * vector).sum())
