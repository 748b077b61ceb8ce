"""Vector environments that need more than Gymnasium's API.

They are one that the user has built, EnvPool's C++ environments, and Gymnasium's vector CartPole.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError, did_you_mean, import_extra
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.units import adopt_normalizers, tally_own_returns
from ppo_mpi.tasks.gym.vec_envs import is_vector_env, size_of
from ppo_mpi.tasks.gym.vector import VectorEnvs
from ppo_mpi.tasks.gym.wrappers import load_wrappers

_PROCGEN = re.compile(
    "(Bigfish|Bossfight|Caveflyer|Chaser|Climber|Coinrun|Dodgeball|Fruitbot|Heist|Jumper|Leaper|"
    "Maze|Miner|Ninja|Plunder|Starpilot)(Easy|Hard|Extreme|Memory)-v0"
)
# ale-py's ids, and the chance that each repeats the last action.
_ALE_IDS = {r"ALE/(\w+)-v5": 0.25, r"(\w+)NoFrameskip-v4": 0.0}
# EnvPool's keywords that the trainer sets itself, and the option to use for each.
_RESERVED = {
    "num_envs": "--num-envs",
    "batch_size": "--num-envs",
    "seed": "--seed",
    "env_seed": "--seed",
    "num_threads": "--threads",
    "episodic_life": "--episodic-life",
    "reward_clip": "--clip-reward",
}
_CARTPOLE = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"


class BuiltEnv:
    """A factory that lends out one vector environment."""

    def __init__(self, env: Any) -> None:
        self._env, self.__qualname__ = env, type(env).__name__

    def __call__(self) -> Any:
        return self._env


def as_factory(env: Any) -> Any:
    return BuiltEnv(env) if is_vector_env(env) else env


def with_built_env(options: dict[str, Any]) -> dict[str, Any]:
    """A built vector environment becomes a factory, and as env gives num_envs its default."""
    env = options.get("env")
    if is_vector_env(held_out := options.get("eval_env")):
        if held_out is env:
            raise UsageError(
                "eval_env is the very object that is env, so evaluating would break off training's "
                "episodes. Build another one."
            )
        options = options | {"eval_env": BuiltEnv(held_out)}
    if not is_vector_env(env):
        return options
    return {"num_envs": size_of(env)} | options | {"env": BuiltEnv(env)}


def check_borrowing(config: Config) -> None:
    needs_more = {
        "several ranks or shards": config.shards > 1,
        "eval_env_kwargs alone": config.eval_env is None and config.eval_env_kwargs,
        "eval_every": config.eval_env is None and config.eval_every,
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


def is_procgen(env: Any) -> bool:
    return isinstance(env, str) and env not in gym.registry and bool(_PROCGEN.fullmatch(env))


class PoolFactory:
    def __init__(self, config: Config, **more_kwargs: Any) -> None:
        self.name = name_of(config.env)
        if not isinstance(config.env, str) or ":" in config.env:
            raise UsageError(f"vector=envpool needs an id, not env={self.name}. Use --vector sync.")
        for key in sorted(_RESERVED.keys() & config.env_kwargs.keys()):
            raise UsageError(f"env_kwargs cannot set EnvPool's {key}. Use {_RESERVED[key]}.")
        self._wrappers, self._adopts = load_wrappers(config), config.adopt_normalizer
        self._library = import_extra("envpool", "envpool", self.name)
        self._id, implied = pool_id(config.env)
        known = self._library.list_all_envs()
        if self._id not in known:
            hint = did_you_mean(self._id, known) or " Try --vector sync."
            raise UsageError(f"EnvPool has no environment {self._id!r}.{hint}")
        implied |= self._preprocessing(config) | {"num_threads": config.threads}
        self._kwargs = implied | config.env_kwargs | more_kwargs

    def make(self, seeds: Sequence[int]) -> Any:
        """A pool with one environment for each seed."""
        sizes = {"num_envs": len(seeds), "seed": list(seeds)}
        pool = self._call(self._library.make_gymnasium, self._kwargs | sizes)
        # EnvPool makes its spaces on first use; their warnings belong with those of the making.
        _ = pool.observation_space, pool.action_space
        for wrapper in self._wrappers:
            pool = wrapper(pool)
            if not isinstance(pool, VectorEnv):
                raise UsageError(
                    f"With vector=envpool a wrapper gets the whole pool, but {wrapper} "
                    "returned no VectorEnv. Subclass gymnasium.vector.VectorWrapper."
                )
        if self._adopts:
            adopt_normalizers(pool)
        tally_own_returns(pool)
        return pool

    def _preprocessing(self, config: Config) -> dict[str, Any]:
        if not (config.atari_preprocessing or config.frame_stack > 1):
            return {}
        if not hasattr(self._call(self._library.make_spec, {}).config, "stack_num"):
            raise UsageError(
                "With vector=envpool, frame_stack and atari_preprocessing apply to Atari games "
                f"only, and {self.name} is none. Leave them out."
            )
        return {"stack_num": config.frame_stack}

    def _call(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        try:
            return function(self._id, **kwargs)
        except ImportError as error:
            if "Qt" not in str(error):
                raise
            raise UsageError(
                f"{self.name} needs the Qt 5 libraries. On Debian or Ubuntu, run "
                "`apt install libqt5core5a libqt5gui5`."
            ) from error
        except TypeError as error:
            cause = str(error).splitlines()[0]
            raise UsageError(f"{self.name} cannot be made: {cause}. Check --env-kwargs.") from error


class PooledEnvs(VectorEnvs):
    """Its `make` is `PoolFactory.make`."""

    why_not_saved, known_mode = "EnvPool cannot save its state", AutoresetMode.NEXT_STEP

    def _seeded_reset(self, seeds: Seeds) -> tuple[Any, Mapping[str, Any]]:
        generators = self._generators[0]
        self.close()  # a pool takes its seeds only as it is made
        self._generators[0] = generators
        return self._member(0, [seeds.of(index, self._clock) for index in self.indices]).reset()


def pool_id(env_id: str) -> tuple[str, dict[str, Any]]:
    """EnvPool's id, and the settings that make it the task that `env_id` is in ale-py."""
    for pattern, stickiness in _ALE_IDS.items():
        if match := re.fullmatch(pattern, env_id):
            settings = {"repeat_action_probability": stickiness, "use_fire_reset": False}
            return f"{match[1]}-v5", settings
    return env_id, {}


def is_native_cartpole(spec: Any) -> bool:
    return spec is not None and spec.vector_entry_point == _CARTPOLE


def has_known_attributes(env: Any) -> bool:
    """NativeCartPoles relies on attributes that Gymnasium does not promise to keep."""
    obs, _ = env.reset(seed=0)
    try:
        return bool(
            np.array_equal(env.state.T.astype(obs.dtype), obs)
            and env.steps.shape == env.prev_done.shape == (env.num_envs,)
            and env.low < env.high
        )
    except (AttributeError, TypeError, ValueError):
        return False


class NativeCartPoles(VectorEnvs):
    """Made to reset within the step, and to save its state."""

    def resize(self, indices: Sequence[int]) -> int:
        if not self.indices:
            return super().resize(indices)
        old, kept = self._env, min(len(self.indices), len(indices))
        super().resize(indices)
        self._env.state[:, :kept], self._env.steps[:kept] = old.state[:, :kept], old.steps[:kept]
        self.obs = self._observe(self._env.state.T, {})
        return kept

    def _next_episodes(self, done: np.ndarray) -> None:
        env, ended = self._env, done.nonzero()[0]
        fresh = env.np_random.uniform(env.low, env.high, (len(ended), 4))
        env.state.T[ended] = self.obs["vector"][ended] = fresh
        env.steps[ended] = 0
        env.prev_done.fill(False)

    def _saved(self) -> Any:
        env = self._env
        return {"state": env.state, "steps": env.steps, "rng": env.np_random.bit_generator.state}

    def _load(self, state: Any) -> None:
        self._env.state, self._env.steps = state["state"].copy(), state["steps"].copy()
        self._env.np_random.bit_generator.state = state["rng"]
