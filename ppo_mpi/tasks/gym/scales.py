"""Warn of observations and rewards whose scale keeps a policy from learning."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ppo_mpi.base.trees import Tree
from ppo_mpi.config.options import Config
from ppo_mpi.learn.rollout import Report
from ppo_mpi.learn.state import PolicyState
from ppo_mpi.nets.codecs import ObservationCodec

_SAMPLED_ROWS = 64
# The normalisers add 1e-8 to a variance, so they cannot lift a deviation far below 1e-4.
_TINY = 1e-5
_HUGE_OBSERVATION, _HUGE_REWARD = 1e3, 1e5
# Ordinary values are this many times smaller than a deviation that outliers have taken over.
_OUTLIER_RATIO = 1e4
# A smaller deviation is no sign of one: a body at rest shows only rounding noise.
_OUTLIER_DEVIATION = 100.0
_FLOAT32_STEP = 2.0**-23


@dataclass(frozen=True)
class Scales:
    """Of one shard's rollout, without its outliers."""

    # For each feature, its size and the range of its middle 80%.
    size: np.ndarray
    spread: np.ndarray
    # The median size of the rewards that are not 0, and the largest.
    reward: float
    largest_reward: float

    def __add__(self, other: "Scales") -> "Scales":
        """Two shards' together."""
        return Scales(*map(np.maximum, vars(self).values(), vars(other).values()))


def scales_of(steps: Tree) -> Scales:
    real = np.flatnonzero(steps["valid"]) if "valid" in steps else np.arange(len(steps["reward"]))
    low = high = np.zeros(0)
    if "vector" in steps["obs"]:
        # An odd stride, or it would keep meeting the same step of episodes of a round length.
        sampled = real[:: (len(real) // _SAMPLED_ROWS) | 1]
        rows = np.sort(steps["obs"]["vector"][sampled], axis=0).astype(np.float64)
        rows = rows if len(rows) else np.zeros((1, rows.shape[1]))
        low, high = rows[len(rows) // 10], rows[-1 - len(rows) // 10]
    rewards = np.sort(abs(steps["reward"][steps["reward"] != 0]))
    median, largest = rewards[[len(rewards) // 2, -1]].tolist() if len(rewards) else (0.0, 0.0)
    return Scales(np.maximum(abs(low), abs(high)), high - low, median, largest)


def scale_warnings(
    report: Report, policy: PolicyState, config: Config, codec: ObservationCodec
) -> Iterator[str]:
    """In most iterations the report holds no Scales, and only its moments are read."""
    scales: Scales | None = report.extra
    if scales:
        yield from _of_rewards(scales, policy, config)
    if scales and codec.features and not config.model:
        yield from _of_observations(scales, config, codec)
    deviation = policy.observations.deviation
    if config.normalize_obs and codec.features and deviation.max() > _OUTLIER_DEVIATION:
        latest = report.observations
        spread = scales.spread if scales else np.sqrt(latest.variance)
        flattened = (spread > 0) & (
            deviation > np.maximum(_OUTLIER_RATIO * spread, _OUTLIER_DEVIATION)
        )
        for column in np.flatnonzero(flattened)[:1] if latest.weight else ():
            yield (
                f"An outlier in {codec.field_at('vector', column)} has inflated the deviation that "
                "normalize_obs divides by, so its ordinary values all look alike to the policy. "
                "Clip such observations in the environment or a wrapper, and start anew."
            )


def _of_observations(scales: Scales, config: Config, codec: ObservationCodec) -> Iterator[str]:
    size = scales.size
    unresolved = (size > 1e6) & (scales.spread <= 4 * _FLOAT32_STEP * size)
    if 0 < size.max() < _TINY:
        yield (
            f"The observations are all smaller than {_TINY:g}, which is too small to learn from, "
            "even with normalize_obs. Scale them up in the environment or a wrapper."
        )
    elif not config.normalize_obs and size.max() >= _HUGE_OBSERVATION:
        yield (
            f"Observations of {_HUGE_OBSERVATION:,.0f} or more, such as "
            f"{codec.field_at('vector', int(np.argmax(size >= _HUGE_OBSERVATION)))}, swamp the "
            "network's first layer, so it may not learn. Set --normalize-obs."
        )
    elif unresolved.any():
        yield (
            f"{codec.field_at('vector', int(unresolved.argmax()))} is so large that float32 shows "
            "no change in it, which normalize_obs cannot undo. If it does vary, subtract its "
            "offset from the observations in the environment."
        )


def _of_rewards(scales: Scales, policy: PolicyState, config: Config) -> Iterator[str]:
    if 0 < scales.largest_reward < _TINY / 10:
        yield (
            f"The rewards are all smaller than {_TINY / 10:g}, which is too small to learn from, "
            "even with normalize_reward. Scale them up in the environment or a wrapper."
        )
    elif not config.normalize_reward and scales.reward >= _HUGE_REWARD:
        yield (
            f"Rewards of {_HUGE_REWARD:,.0f} or more make the value loss swamp the policy's "
            "gradient, so it may not learn. Set --normalize-reward."
        )
    elif (
        config.normalize_reward
        and scales.reward
        and (policy.returns.deviation > 10 * _OUTLIER_RATIO * max(scales.reward, 0.1))
    ):
        yield (
            "An outlier among the rewards has inflated the deviation that normalize_reward divides "
            "by, so ordinary rewards vanish. Set --clip-reward, and start anew."
        )
