"""EnvPool's C++ environments. They reset on the next step, and cannot save their state."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError, did_you_mean, import_extra
from ppo_mpi.tasks.gym.group import Seeds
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


def is_procgen(env: Any) -> bool:
    return isinstance(env, str) and env not in gym.registry and bool(_PROCGEN.fullmatch(env))


class PoolFactory:
    def __init__(self, config: Config, **more_kwargs: Any) -> None:
        self.name = name_of(config.env)
        if not isinstance(config.env, str) or ":" in config.env:
            raise UsageError(f"vector=envpool needs an id, not env={self.name}. Use --vector sync.")
        for key in sorted(_RESERVED.keys() & config.env_kwargs.keys()):
            raise UsageError(f"env_kwargs cannot set EnvPool's {key}. Use {_RESERVED[key]}.")
        self._wrappers = load_wrappers(config)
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
            if not isinstance(pool, gym.vector.VectorEnv):
                raise UsageError(
                    f"With vector=envpool a wrapper gets the whole pool, but {wrapper} "
                    "returned no VectorEnv. Subclass gymnasium.vector.VectorWrapper."
                )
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

    why_not_saved = "EnvPool cannot save its state"

    def _open(self, seeds: Seeds) -> tuple[Any, Mapping[str, Any]]:
        self.close()  # a pool takes its seeds only as it is made
        pool = self._make([seeds.of(index, self._clock) for index in self._indices])
        self._adopt(pool, gym.vector.AutoresetMode.NEXT_STEP)
        return self._env.reset()


def pool_id(env_id: str) -> tuple[str, dict[str, Any]]:
    """EnvPool's id, and the settings that make it the task that `env_id` is in ale-py."""
    for pattern, stickiness in _ALE_IDS.items():
        if match := re.fullmatch(pattern, env_id):
            settings = {"repeat_action_probability": stickiness, "use_fire_reset": False}
            return f"{match[1]}-v5", settings
    return env_id, {}
