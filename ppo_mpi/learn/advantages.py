"""Advantages and returns. Steps lie one environment after another along the last axis."""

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


def discounted_sums(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """x[t] = terms[t] + factors[t]·x[t+1], along the last axis, in float64.

    Each round doubles the steps summed, so n steps take log₂ n array operations.
    """
    sums, factors = terms.astype(np.float64), factors[..., :-1].astype(np.float64)
    reach = 1
    while np.count_nonzero(factors):
        sums[..., :-reach] += factors * sums[..., reach:]
        factors = factors[..., :-reach] * factors[..., reach:]
        reach *= 2
    return sums


def generalized_advantages(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    cut: np.ndarray,
    gamma: float | np.ndarray,
    lam: float | np.ndarray,
    ratio: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """(advantage, value target), each [steps]. Or [N, steps], with γ and λ of [N, 1].

    δ[t] = r[t] + γ·V(next)·(not terminated) − V, and A[t] = δ[t] + γλ·A[t+1] unless `cut[t]` says
    that step t+1 does not follow from step t. A truncated step is cut but not terminated, so it
    bootstraps.

    `ratio` is π/π_behaviour for older data. With ρ = min(1, ratio) the trace becomes V-trace's:
    A[t] = δ[t] + γλ·ρ[t+1]·A[t+1], and the target is V + ρ·A.
    """
    delta = reward + gamma * np.where(terminated, 0.0, next_value.astype(np.float64)) - value
    factors = gamma * lam * ~cut
    if ratio is None:
        advantage = discounted_sums(delta, factors)
        return advantage, value + advantage
    rho = np.minimum(ratio, 1.0)
    factors[..., :-1] *= rho[1:]
    advantage = discounted_sums(delta, factors)
    return advantage, value + rho * advantage


def running_returns(
    reward: np.ndarray, first: np.ndarray, before: np.ndarray, gamma: float
) -> np.ndarray:
    """R[t] = r[t] + γ·R[t−1], anew where `first`. [envs, steps]; `before` is R[−1], [envs]."""
    factors = gamma * ~first
    terms = reward.astype(np.float64)
    terms[:, 0] += factors[:, 0] * before
    return discounted_sums(terms[:, ::-1], factors[:, ::-1])[:, ::-1]
