"""Look at what environments return, without changing it: its form at first, and then its scale.

What would be misread is refused, and what is doubtful earns a warning.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Env, Space, spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv

from ppo_mpi.base.messages import log
from ppo_mpi.base.moments import Moments
from ppo_mpi.base.trees import Tree, on_host
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import PolicyState
from ppo_mpi.nets.codecs import ObservationCodec
from ppo_mpi.nets.spaces import is_out_of_bounds, misfit, parts_of
from ppo_mpi.tasks.gym.wrappers import wrapper_chain

CHECKED_STEPS = 16
_RETURNS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}

_SAMPLED_ROWS = 64
# The normalisers add 1e-8 to a variance, so they cannot lift a deviation far below 1e-4.
_TINY = 1e-5
_HUGE_OBSERVATION, _HUGE_REWARD = 1e3, 1e5
# Ordinary values are this many times smaller than a deviation that outliers have taken over.
_OUTLIER_RATIO = 1e4
# A smaller deviation is no sign of one: a body at rest shows only rounding noise.
_OUTLIER_DEVIATION = 100.0
_FLOAT32_STEP = 2.0**-23


class EnvChecks:
    """One for all of a rank's groups. `batch` is () for one environment, (n,) for a vector one."""

    def __init__(self, space: Space, enabled: bool = True) -> None:
        self._space, self._enabled = space, enabled
        self.steps = CHECKED_STEPS if enabled else 0
        # The keys of every info that was looked at.
        self.info_keys: set[str] = set()
        # It holds the objects too: the id of one that has gone could pass to a new one.
        self.in_use: dict[int, object] = {}

    def claim(self, env: Any) -> None:
        """Refuse an environment that is being stepped already."""
        for part in _stepped_objects(env):
            if id(part) in self.in_use:
                raise UsageError(
                    "env returned an environment that is already in use, so several slots would "
                    "step one object. Make a new environment on each call."
                )
            self.in_use[id(part)] = part

    def release(self, env: Any) -> None:
        for part in _stepped_objects(env):
            self.in_use.pop(id(part), None)

    def reset(self, env: Any, seed: int, batch: tuple[int, ...] = ()) -> Any:
        if not self._enabled:
            return env.reset(seed=seed)
        _check_methods(env, is_single=not batch)
        try:
            result = env.reset(seed=seed)
        except (TypeError, ValueError) as error:
            for layer in _inner_layers(env):  # a wrapper passes both on
                _check_reset_takes(layer, seed=seed, options=None)
            _check_wrapped(env, error, "reset", lambda inner: inner.reset(seed=seed))
            raise
        _check_form(env, "reset", result)
        result = on_host(result)
        self._observation(result[0], "reset", batch, False)
        return result

    def step(self, env: Any, action: Any, batch: tuple[int, ...] = ()) -> Any:
        try:
            result = env.step(action)
        except (TypeError, ValueError) as error:
            _check_wrapped(env, error, "step", lambda i: i.step(i.action_space.sample()))
            raise
        _check_form(env, "step", result)
        result = on_host(result)
        self.info_keys.update(result[4])
        for name, value in zip(_RETURNS["step"][1:4], result[1:4], strict=True):
            _check_numbers(env, name, value, batch)
        self._observation(result[0], "step", batch, bool(np.any(result[2])))
        return result

    def _observation(self, obs: Any, method: str, batch: tuple[int, ...], terminal: bool) -> None:
        if problem := inspect_observation(obs, self._space, batch, terminal):
            raise UsageError(
                f"What the environment's {method} returned does not fit its space: {problem}. "
                "Change what it returns, or its observation_space."
            )


def inspect_observation(
    obs: Any, whole: Space, batch: tuple[int, ...], terminal: bool
) -> str | None:
    """Warn of what is doubtful in it. Returns why it would be misread, if it would."""
    for name, space, values in parts_of(obs, whole):
        shape = (*batch, *space.shape)
        is_padded = values.shape != shape and _long_axes(values.shape) == _long_axes(shape)
        if is_padded and values.dtype != object:
            log.warning(
                f"The environment's {name} differs from its space's shape {space.shape} by an "
                "axis of length 1. Training reads it, but predict takes the space's shape."
            )
            values = values.reshape(shape)
        if problem := misfit(name, space, values, batch):
            return problem
        # Many episodes end because a value has left its bounds, and that one is not used.
        if isinstance(space, spaces.Box) and not terminal and is_out_of_bounds(values, space):
            log.warning(
                f"The environment's {name} holds values outside the bounds of its space. "
                "Check the bounds: they are not enforced, and images are scaled by them."
            )
        if space.dtype == np.uint8 and values.dtype.kind == "f" and values.max(initial=0) == 1:
            log.warning(
                f"The environment's {name} holds floats up to 1, but its space is uint8. "
                "If these are scaled pixels, return them unscaled or declare a float space."
            )
    return None


def _stepped_objects(env: Any) -> list[object]:
    inner = env.unwrapped
    singles = inner.envs if isinstance(inner, SyncVectorEnv) else []
    return [getattr(inner, "venv", inner), *(single.unwrapped for single in singles)]


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _inner_layers(env: Any) -> list[Any]:
    """Innermost first. Those of a vector environment's first member count too."""
    inner = env.unwrapped
    held = list(wrapper_chain(inner.envs[0])) if isinstance(inner, SyncVectorEnv) else []
    return [*wrapper_chain(env), *held][:0:-1]


def _check_methods(env: Any, is_single: bool) -> None:
    inner = env.unwrapped
    if getattr(inner.step, "__func__", None) in (Env.step, VectorEnv.step):
        raise UsageError(
            f"{type(inner).__name__} has no step method. Gymnasium's API expects step(self, "
            f"action), which returns ({', '.join(_RETURNS['step'])})."
        )
    _check_reset_takes(env, seed=0)
    if is_single:
        _check_reset_takes(env)


def _check_reset_takes(layer: Any, **keywords: Any) -> None:
    try:
        with suppress(ValueError):  # a compiled method may have no signature
            inspect.signature(layer.reset, follow_wrapped=False).bind(**keywords)
    except TypeError as error:
        raise UsageError(
            f"{type(layer).__name__}.reset cannot be called as Gymnasium's API has it ({error}). "
            "Define reset(self, *, seed=None, options=None), and begin it with "
            "super().reset(seed=seed)."
        ) from None


def _check_wrapped(env: Any, error: Exception, method: str, call: Callable[[Any], Any]) -> None:
    """Where a wrapper could not unpack a result, find the layer that returned it."""
    if "unpack" not in str(error):
        return
    for layer in _inner_layers(env):
        try:
            result = call(layer)
        except Exception:
            return
        _check_form(layer, method, result)


def _check_form(env: Any, method: str, result: Any) -> None:
    names = _RETURNS[method]
    if not isinstance(result, (tuple, list)):
        found = "None" if result is None else f"one {type(result).__name__}"
    elif len(result) != len(names):
        found = f"{len(result)} values"
    elif not isinstance(result[-1], Mapping):
        found = f"an info of type {type(result[-1]).__name__}"
    else:
        return
    raise UsageError(
        f"{type(env.unwrapped).__name__}.{method} returned {found}. Gymnasium's API expects "
        f"{len(names)} values, ({', '.join(names)}), where info is a dict."
    )


def _check_numbers(env: Any, name: str, value: Any, batch: tuple[int, ...]) -> None:
    is_flag, values = name != "reward", np.array(None)
    with suppress(TypeError, ValueError, RuntimeError):
        values = np.asarray(value if batch else as_float(0 if is_flag and value is None else value))
    are_numbers = values.dtype.kind in "buif" and values.shape == batch
    if are_numbers and (not is_flag or ((values == 0) | (values == 1)).all()):
        return
    one = "bool" if is_flag else "number"
    expected = f"an array of {batch[0]} {one}s" if batch else f"one {one}"
    raise UsageError(
        f"{type(env.unwrapped).__name__}.step returned {name}={value!r:.80}. Gymnasium's API "
        f"expects {expected}, in the order ({', '.join(_RETURNS['step'])})."
    )


def as_float(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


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
    scales: Scales | None,
    latest: Moments,
    policy: PolicyState,
    config: Config,
    codec: ObservationCodec,
) -> Iterator[str]:
    """Of scales that hinder learning. Most rollouts give only their `latest` moments."""
    if scales:
        yield from _of_rewards(scales, policy, config)
    if scales and codec.features and not config.model:
        yield from _of_observations(scales, config, codec)
    deviation = policy.observations.deviation
    if config.normalize_obs and codec.features and deviation.max() > _OUTLIER_DEVIATION:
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
    if 0 < size.max() < _TINY and not (config.unit_free and config.normalize_obs):
        yield (
            f"The observations are all smaller than {_TINY:g}, which is too small to learn from, "
            "even with normalize_obs. Scale them up, or pass --normalize-obs --unit-free."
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
    is_any_size = config.unit_free and config.normalize_reward
    if 0 < scales.largest_reward < _TINY / 10 and not is_any_size:
        yield (
            f"The rewards are all smaller than {_TINY / 10:g}, which is too small to learn from, "
            "even with normalize_reward. Scale them up, or pass --normalize-reward --unit-free."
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
