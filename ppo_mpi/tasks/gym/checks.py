"""Look at what environments return from their first resets and steps, without changing it.

What would be misread is refused, and what is doubtful earns a warning.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Env, Space, spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv

from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.spaces import is_out_of_bounds, misfit, parts_of
from ppo_mpi.tasks.gym.wrappers import attribute_of, wrapper_chain

CHECKED_STEPS = 16
_RETURNS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


class EnvChecks:
    """One for all of a rank's groups. `batch` is () for one environment, (n,) for a vector one."""

    def __init__(self, space: Space, enabled: bool = True) -> None:
        self._space, self._enabled = space, enabled
        self.steps = CHECKED_STEPS if enabled else 0
        # The keys of every info that was looked at.
        self.info_keys: set[str] = set()
        # It holds the objects too: the id of one that has gone could pass to a new one.
        self._in_use: dict[int, object] = {}

    def claim(self, env: Any) -> None:
        """Refuse an environment that is being stepped already."""
        for part in _stepped_objects(env):
            if id(part) in self._in_use:
                raise UsageError(
                    "env returned an environment that is already in use, so several slots would "
                    "step one object. Make a new environment on each call."
                )
            self._in_use[id(part)] = part

    def release(self, env: Any) -> None:
        for part in _stepped_objects(env):
            self._in_use.pop(id(part), None)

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
        self._observation(result[0], "reset", batch, False)
        return result

    def step(self, env: Any, action: Any, batch: tuple[int, ...] = ()) -> Any:
        try:
            result = env.step(action)
        except (TypeError, ValueError) as error:
            _check_wrapped(env, error, "step", lambda i: i.step(i.action_space.sample()))
            raise
        _check_form(env, "step", result)
        self.info_keys.update(result[4])
        for name, value in zip(_RETURNS["step"][1:4], result[1:4], strict=True):
            _check_numbers(env, name, value, batch)
        self._observation(result[0], "step", batch, bool(np.any(result[2])))
        return result

    def running_statistics(self, env: Any) -> None:
        """Normalising wrappers of Gymnasium and Stable-Baselines3, unless they are frozen."""
        vec_env = getattr(env.unwrapped, "venv", None)
        updating = attribute_of(env, "update_running_mean"), getattr(vec_env, "training", None)
        if False in updating:
            return
        if attribute_of(env, "obs_rms") is not None:
            log.warning(
                "A wrapper normalises observations by running statistics, which the policy file "
                "does not hold. Evaluation and load_policy start without them, and may score no "
                "better than chance. Remove the wrapper and set --normalize-obs."
            )
        if attribute_of(env, "return_rms") is not None or attribute_of(env, "norm_reward") is True:
            log.warning(
                "A wrapper normalises rewards, so the reported returns are scaled ones. Remove "
                "the wrapper and set --normalize-reward, which reports raw ones."
            )

    def _observation(self, obs: Any, method: str, batch: tuple[int, ...], terminal: bool) -> None:
        for name, space, values in parts_of(obs, self._space):
            shape = (*batch, *space.shape)
            is_padded = values.shape != shape and _long_axes(values.shape) == _long_axes(shape)
            if is_padded and values.dtype != object:
                log.warning(
                    f"The environment's {name} differs from its space's shape {space.shape} by an "
                    "axis of length 1. Training reads it, but predict takes the space's shape."
                )
                values = values.reshape(shape)
            if problem := misfit(name, space, values, batch):
                raise UsageError(
                    f"What the environment's {method} returned does not fit its space: {problem}. "
                    "Change what it returns, or its observation_space."
                )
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
