"""Find the twin of a Gymnasium task, and try it against the installed Gymnasium."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from ppo_mpi.tasks.compiled import classic, locomotion
from ppo_mpi.tasks.compiled.env import CompiledEnv

_TWINS: dict[str, type[CompiledEnv]] = {
    "classic_control.cartpole:CartPoleEnv": classic.CartPole,
    "classic_control.pendulum:PendulumEnv": classic.Pendulum,
    "classic_control.acrobot:AcrobotEnv": classic.Acrobot,
    "classic_control.mountain_car:MountainCarEnv": classic.MountainCar,
    "classic_control.continuous_mountain_car:Continuous_MountainCarEnv": (
        classic.MountainCarContinuous
    ),
    "mujoco.half_cheetah_v5:HalfCheetahEnv": locomotion.HalfCheetah,
    "mujoco.hopper_v5:HopperEnv": locomotion.Hopper,
    "mujoco.walker2d_v5:Walker2dEnv": locomotion.Walker2d,
    "mujoco.ant_v5:AntEnv": locomotion.Ant,
    "mujoco.humanoid_v5:HumanoidEnv": locomotion.Humanoid,
    "mujoco.swimmer_v5:SwimmerEnv": locomotion.Swimmer,
}
_TRIAL_STEPS = 64
# Gymnasium computes parts of some tasks in float32.
_TOLERANCE = 1e-5


def twin_class(spec: EnvSpec | None) -> type[CompiledEnv] | None:
    name = str(spec.entry_point) if spec else ""
    is_gymnasiums = name.startswith("gymnasium.envs.")
    return _TWINS.get(name.removeprefix("gymnasium.envs.")) if is_gymnasiums else None


def twin_maker(spec: EnvSpec, kwargs: Mapping[str, Any]) -> Callable[[], CompiledEnv] | str:
    """Or else what the twin does not cover."""
    twin, kwargs = twin_class(spec), {**spec.kwargs, **kwargs}
    assert twin
    limit = kwargs.pop("max_episode_steps", None) or spec.max_episode_steps
    if uncovered := [name for name in kwargs if name not in twin.params]:
        return f"its twin does not take {uncovered[0]}, only {', '.join(twin.params) or 'none'}"
    if spec.additional_wrappers:
        return "it is registered with wrappers"
    return partial(twin, max_episode_steps=None if limit == -1 else limit, **kwargs)


def difference(twin: CompiledEnv, env: Any, steps: int = _TRIAL_STEPS) -> str | None:
    """What first differs when both get the same seed and actions.

    A classic task is also put into random states, since random actions reach few of them.
    """
    if (twin.observation_space, twin.action_space) != (env.observation_space, env.action_space):
        return "spaces"
    space, rng = twin.action_space, np.random.default_rng(0)
    states, ended = getattr(twin, "trial_states", None), True
    for step in range(steps if states is None else 4 * steps):
        if ended and not _alike(twin.reset(seed=step)[0], env.reset(seed=step)[0]):
            return "start states"
        if states and step >= steps:
            twin.state[:] = rng.uniform(*states).astype(np.float32)
            env.unwrapped.state = twin.state.copy()
        action = _action(space, step)
        ours, theirs = twin.step(copy(action)), env.step(action)
        parts = "observations", "rewards", "endings", "time limits"
        for part, first, second in zip(parts, ours, theirs, strict=False):
            if not _alike(first, second):
                return part
        ended = ours[2] or ours[3]
    return None


def _action(space: Any, step: int) -> Any:
    """The same for both, and leaving the space's own generator alone."""
    share = np.modf(np.sqrt(step + 2.0) * 1000 * np.arange(1, 1 + (space.shape or (1,))[0]))[0]
    if not space.shape:
        return int(share[0] * space.n)
    return (space.low + share * (space.high - space.low)).astype(space.dtype)


def _alike(first: Any, second: Any) -> bool:
    if not isinstance(first, np.ndarray):
        return abs(float(first) - float(second)) <= _TOLERANCE
    return bool(abs(np.subtract(first, second, dtype=float)).max() <= _TOLERANCE)
