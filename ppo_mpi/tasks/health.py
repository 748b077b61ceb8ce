"""Say once why a run does not learn. `docs/not-learning.md` has more on each cause.

Every sign here also shows in some healthy runs: CartPole's reward is constant, and a solved task
leaves the critic nothing to explain. So a sign counts only while the return has not risen.
"""

import math
from typing import Any

import numpy as np

from ppo_mpi.learn.rollout import Report
from ppo_mpi.learn.state import RunState
from ppo_mpi.nets.codecs import ActionCodec

# A run is judged from half of its budget on, but not before the first of these, and at the second.
_FEWEST_STEPS, _MOST_STEPS = 4000, 200_000
# A shorter run may show a fault, but its being slow says nothing.
_STEPS_TO_EXPECT_PROGRESS = 50_000
_USUAL_EPISODE, _LONG_EPISODE, _FEWEST_EPISODES = 1000, 10_000, 8
_DECAY, _PATIENCE = 0.7, 1.5
_AVERAGED = "approx_kl", "entropy", "explained_variance"


def diagnose(
    state: RunState, report: Report, figures: dict[str, Any], actions: ActionCodec
) -> str | None:
    """After an iteration, with its `figures`. What it remembers is in `state.health`."""
    seen, plan = state.health, state.plan
    if state.iteration == 1:
        seen.update(low=math.inf, high=-math.inf, varies=False)
    if not seen:  # it has spoken, or the run is older than these notes
        return None
    _remember(seen, report, figures, actions)
    _follow_returns(seen, state)
    budget = plan.total_steps or math.inf
    if state.env_steps < max(_FEWEST_STEPS, min(budget / 2, _MOST_STEPS)):
        return None
    # A noisy return dips, so a rise counts for a while.
    has_risen = state.env_steps < _PATIENCE * seen.get("risen_at", 0)
    is_bandit = {episode[3] for episode in state.episodes.latest} == {1}
    if not seen["varies"] and not (is_bandit and has_risen):  # even a blind policy improves a bit
        seen.clear()
        return (
            "The policy is blind: the observations never vary. Check that step() returns the new "
            "state, and that --obs-keys and the wrappers keep it."
        )
    if has_risen or not (cause := _plain_fault(seen, state) or _fault(seen, state, actions)):
        return None
    seen.clear()
    return f"The run shows no progress after {state.env_steps:,} steps: {cause}"


def _remember(
    seen: dict[str, Any], report: Report, figures: dict[str, Any], actions: ActionCodec
) -> None:
    signs = report.signs
    seen["low"], seen["high"] = min(seen["low"], signs.low), max(seen["high"], signs.high)
    seen["varies"] = seen["varies"] or signs.varies
    latest = {name: figures.get(name) for name in _AVERAGED}
    if actions.is_clipped and report.samples:
        beyond = np.broadcast_to(signs.beyond_bounds, actions.width)[len(actions.sizes) :]
        latest["saturated"] = float(beyond.mean()) / report.samples
    for name, value in latest.items():
        if value is not None and math.isfinite(value):
            seen.setdefault(f"first {name}", value)
            seen[name] = _DECAY * seen.get(name, value) + (1 - _DECAY) * value
    seen["largest_kl"] = max(seen.get("largest_kl", 0), seen.get("approx_kl", 0))


def _follow_returns(seen: dict[str, Any], state: RunState) -> None:
    """The latest returns against the first: a rise must pass chance."""
    episodes = state.episodes
    if seen.setdefault("task", 0) != state.episodes_before_task:  # the returns are of another one
        seen["task"] = state.episodes_before_task
        for name in "first", "mean", "error", "best", "has_fallen":
            seen.pop(name, None)
    count = episodes.count - seen["task"]
    if count < _FEWEST_EPISODES:
        return
    returns = [episode[2] for episode in episodes.latest][-count:]
    if "first" in seen:  # of a short run's episodes, only the later ones show what it has learned
        returns = returns[-max(_FEWEST_EPISODES, count // 4) :]
    mean = sum(returns) / len(returns)
    error = sum((x - mean) * (x - mean) for x in returns) / len(returns) ** 2
    first, first_error, first_count = seen.setdefault("first", (mean, error, count))
    # Smoothed, or among a long run's many looks one would pass by luck.
    mean = seen["mean"] = _DECAY * seen.get("mean", mean) + (1 - _DECAY) * mean
    error = seen["error"] = _DECAY * seen.get("error", error) + (1 - _DECAY) * error
    seen["best"] = max(seen.get("best", mean), mean)
    chance = 2 * math.sqrt(error + first_error)
    if mean - first > max(chance, 0.1 * (seen["best"] - first)):
        seen["risen_at"] = state.env_steps
        seen["has_learned"] = seen.get("has_learned") or mean - first > 2 * chance
    if count >= 3 * first_count:
        seen["has_fallen"], seen["may_rise"] = first - mean > chance, mean - first > chance / 2


def _plain_fault(seen: dict[str, Any], state: RunState) -> str | None:
    steps_each = state.env_steps // state.plan.num_envs
    # A constant reward other than 0 still pays for long episodes, or for short ones.
    lengths_differ = len({episode[3] for episode in state.episodes.latest}) > 1
    may_teach = seen["low"] and (lengths_differ or state.may_be_pretrained or "risen_at" in seen)
    if seen["low"] == seen["high"] and not may_teach:
        return (
            f"the reward has been constant, {seen['low']:zg} at every step. Check that step() "
            "returns it. If it is only rare, reward partial progress, start some episodes near the "
            "goal, or raise --novelty."
        )
    longest = _USUAL_EPISODE if state.out_of_env_steps else _LONG_EPISODE
    if not state.episodes.count and steps_each > longest:
        return (
            f"no episode has ended in {steps_each:,} steps of each environment, so there is no "
            "return to show. Set terminated or truncated, or add a time limit with "
            "--wrappers 'gymnasium.wrappers:TimeLimit(1000)'."
        )
    return None


def _fault(seen: dict[str, Any], state: RunState, actions: ActionCodec) -> str | None:
    if "has_fallen" not in seen:  # too few episodes to tell
        return None
    # A warm start may have had nothing left to learn, and a curriculum holds the return down.
    if not seen["has_fallen"] and (
        state.may_be_pretrained or (seen["task"] and "risen_at" in seen)
    ):
        return None
    return _policy_fault(seen, actions) or _stall(seen, state)


def _policy_fault(seen: dict[str, Any], actions: ActionCodec) -> str | None:
    if seen.get("saturated", 0) > 0.85:
        return (
            f"the actions are saturated: {seen['saturated']:.0%} lie beyond their bounds, where "
            "all act alike. Lower --lr, --log-std or --ent-coef, or use --distribution beta."
        )
    entropy, at_first = seen.get("entropy", 0), seen.get("first entropy", 0)
    # A Gaussian's entropy moves by 1 for each factor of e in each deviation.
    lowest = at_first - 3 * actions.continuous if actions.continuous else 0.02 * at_first
    if entropy < lowest:
        return (
            f"the entropy has collapsed from {at_first:.2g} to {entropy:.2g}, so the policy no "
            "longer explores. Raise --ent-coef, or lower --lr."
        )
    if seen.get("approx_kl", 0) > 0.5:
        return (
            f"each update moves the policy too far, by a KL of {seen['approx_kl']:.2g}. "
            "Lower --lr, or set --target-kl 0.1."
        )
    if actions.continuous and entropy > at_first + 0.7 * actions.continuous:
        return (
            f"the entropy has grown from {at_first:.2g} to {entropy:.2g}, so noise drowns the "
            "actions. Lower --ent-coef."
        )
    return None


def _stall(seen: dict[str, Any], state: RunState) -> str | None:
    plan, is_open = state.plan, seen["may_rise"] and not state.out_of_env_steps
    if seen.get("has_learned") or is_open or state.env_steps < _STEPS_TO_EXPECT_PROGRESS / 5:
        return None
    # A KL is measured before its step, so with one step an iteration it is always 0.
    if seen["largest_kl"] < 1e-4 and state.grad_steps > 2 * state.iteration:
        return f"the policy hardly moves, by a KL of {seen['largest_kl']:.2g} at most. Raise --lr."
    if seen["low"] == seen["high"]:
        return (
            f"every step pays {seen['low']:zg}, so only an episode's length can teach, and the "
            "lengths have not improved. If the reward should vary, check that step() returns it. "
            "Otherwise check that the observations show why episodes end, or raise --total-steps."
        )
    if seen.get("explained_variance", 1) < 0.05:
        remedy = "Check that the observations show what the reward depends on"
        remedy += "." if plan.recurrent else "; if that lies in the past, use --recurrent gru."
        remedy += "" if plan.normalize_reward else " For large rewards, set --normalize-reward."
        return f"the critic explains nothing of the returns' variance. {remedy}"
    if state.out_of_env_steps and state.env_steps >= _STEPS_TO_EXPECT_PROGRESS:
        return (
            "the return is where it began, with no sign of a fault. Check that the actions "
            "affect the reward. Then raise --total-steps, or --gamma if rewards come late."
        )
    return None
