"""The vector environments of Stable-Baselines3 and SuperSuit, in Gymnasium's API."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import MASK_KEY
from ppo_mpi.tasks.gym.units import tallied
from ppo_mpi.tasks.gym.wrappers import all_layers

# Batching every key would be slow, so the others are read from `step_infos`.
_READ_AT_EACH_STEP = (MASK_KEY, "lives")


def as_vector_env(env: Any) -> VectorEnv | None:
    """None if it is no vector environment of any of the three libraries."""
    if not is_vector_env(env):
        return None
    size_of(env)
    if _is_from_supersuit(env):
        return FromVecEnv(FromSuperSuit(env))
    if isinstance(env, VectorEnv):
        return env
    for layer in all_layers(env):
        if _is_from_supersuit(vars(layer).get("venv")):
            layer.venv = FromSuperSuit(layer.venv)
            break
    return FromVecEnv(env)


def is_vector_env(env: Any) -> bool:
    # By its methods, since importing Stable-Baselines3 would import torch.
    is_vec_env = all(hasattr(type(env), name) for name in ("step_wait", "env_method"))
    return is_vec_env or isinstance(env, VectorEnv)


def is_simulator(env: Any) -> bool:
    """Whether it has the interface of rsl_rl's VecEnv. A class that has it is a factory."""
    names = "num_envs", "num_actions", "get_observations", "step"
    return not isinstance(env, (type, gym.Env)) and all(hasattr(env, name) for name in names)


def size_of(env: Any) -> int:
    if not getattr(env, "num_envs", None):
        raise UsageError(f"{type(env).__name__} has no num_envs. Set it in __init__.")
    return env.num_envs


def _is_from_supersuit(env: Any) -> bool:
    return any(kind.__module__.startswith("supersuit.vector") for kind in type(env).__mro__)


class FromVecEnv(VectorEnv):
    """A Stable-Baselines3 VecEnv in Gymnasium's API."""

    def __init__(self, venv: Any) -> None:
        self.venv, self.num_envs = venv, venv.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = venv.observation_space
        self.single_action_space = venv.action_space
        # Only these two hold Gymnasium environments, whose attributes can be asked for.
        bases = {base.__name__ for base in type(venv.unwrapped).__mro__}
        self.holds_singles = bool(bases & {"DummyVecEnv", "SubprocVecEnv"})
        self._normalizers = [layer for layer in all_layers(venv) if vars(layer).get("norm_reward")]
        if hasattr(venv, "action_masks"):
            self.action_masks = venv.action_masks

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.venv.seed(seed)
        if self._normalizers:
            self.own_return = np.zeros(self.num_envs)
        return self.venv.reset(), self._batched(self._reset_infos())

    def step(self, actions: Any) -> Any:
        obs, reward, done, infos = self.venv.step(actions)
        self.step_infos = infos
        done, truncated = np.array(done, bool), np.zeros(self.num_envs, bool)
        present = list(infos)
        ended = done.nonzero()[0].tolist()
        for position in ended:
            truncated[position] = infos[position].get("TimeLimit.truncated", False)
            present[position] = self._reset_infos()[position]
        info = self._batched(present)
        for position in ended:
            own = dict(infos[position])
            last = {"final_obs": own.pop("terminal_observation", None), "final_info": own}
            info = self._add_info(info, last, position)
        if self._normalizers:
            info = tallied(self.own_return, self._normalizers[-1].old_reward, done, info)
        return obs, reward, done & ~truncated, truncated, info

    def call(self, name: str, *arguments: Any) -> Any:
        return self.venv.env_method(name, *arguments)

    def render(self) -> Any:
        return self.venv.get_images()

    def close_extras(self, **settings: Any) -> None:
        self.venv.close()

    def _reset_infos(self) -> Any:
        return self.venv.unwrapped.reset_infos

    def _batched(self, infos: Any) -> dict[str, Any]:
        keys = (key for key in _READ_AT_EACH_STEP if any(key in info for info in infos))
        return {key: [info.get(key, 0) for info in infos] for key in keys}


class FromSuperSuit:
    """SuperSuit's vector environments, with either base class, as a VecEnv.

    Their spaces are those of one agent, their infos are a list, and they reset within the step.
    SuperSuit's own VecEnv cannot be seeded, and does not tell a time limit from an ending.
    """

    def __init__(self, env: Any) -> None:
        self.games = env = vars(env).get("venv", env)
        self.num_envs, self.unwrapped = env.num_envs, self
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.step_async, self.close = env.step_async, env.close
        self._seed: int | None = None

    def seed(self, seed: int | None) -> None:
        self._seed = seed

    def reset(self) -> Any:
        obs, self.reset_infos = self.games.reset(seed=self._seed)
        return obs

    def step(self, actions: Any) -> Any:
        self.step_async(actions)
        return self.step_wait()

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, self.reset_infos = self.games.step_wait()
        limits = np.logical_and(truncated, np.logical_not(terminated))
        pairs = zip(self.reset_infos, limits, strict=True)
        infos = [info | {"TimeLimit.truncated": is_cut} for info, is_cut in pairs]
        return obs, reward, np.logical_or(terminated, truncated), infos

    def env_method(self, name: str, *arguments: Any, **keywords: Any) -> None:
        raise UsageError(
            f"SuperSuit's vector environments cannot pass on a call of {name!r}. Give the trainer "
            "the PettingZoo environment itself."
        )

    def get_images(self) -> list[Any]:
        return [self.games.render()]

    def getattr_depth_check(self, name: str, already_found: bool) -> None:
        """A VecEnvWrapper asks this of what it wraps."""
