"""Vector environments that the user already has: built ones, and Stable-Baselines3's VecEnv."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.observations import MASK_KEY

# All that is read from the info of a step that ends no episode.
_READ_AT_EACH_STEP = (MASK_KEY, "lives")


class BuiltEnv:
    """A factory that lends out one vector environment."""

    def __init__(self, env: Any) -> None:
        self._env, self.__qualname__ = env, type(env).__name__

    def __call__(self) -> Any:
        return self._env


def as_factory(env: Any) -> Any:
    return BuiltEnv(env) if _is_vector_env(env) else env


def with_built_env(options: dict[str, Any]) -> dict[str, Any]:
    """A built vector environment becomes a factory, and gives num_envs its default."""
    if not _is_vector_env(env := options.get("env")):
        return options
    return {"num_envs": _size(env)} | options | {"env": BuiltEnv(env)}


def check_borrowing(config: Config) -> None:
    needs_more = {
        "several ranks or shards": config.shards > 1,
        "eval_every": config.eval_every,
        "env_restarts": config.env_restarts,
        "check_env=always": config.check_env == "always",
        "env_kwargs": config.env_kwargs,
    }
    for name, present in needs_more.items():
        if present:
            raise UsageError(
                f"A built vector environment cannot be combined with {name}: that takes making "
                "another. Pass a function that makes one, as env=lambda num_envs: ..."
            )


def as_vector_env(env: Any) -> VectorEnv | None:
    """None if it is no vector environment of either library."""
    if not _is_vector_env(env):
        return None
    _size(env)
    return env if isinstance(env, VectorEnv) else FromVecEnv(env)


def _is_vector_env(env: Any) -> bool:
    # By its methods, since importing Stable-Baselines3 would import torch.
    is_vec_env = all(hasattr(type(env), name) for name in ("step_wait", "env_method"))
    return is_vec_env or isinstance(env, VectorEnv)


def _size(env: Any) -> int:
    if not getattr(env, "num_envs", None):
        raise UsageError(f"{type(env).__name__} has no num_envs. Set it in __init__.")
    return env.num_envs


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
        if hasattr(venv, "action_masks"):
            self.action_masks = venv.action_masks

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.venv.seed(seed)
        return self.venv.reset(), self._batched(self._reset_infos())

    def step(self, actions: Any) -> Any:
        obs, reward, done, infos = self.venv.step(actions)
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
