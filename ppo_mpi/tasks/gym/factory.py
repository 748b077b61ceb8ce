"""Make one environment from a Gymnasium id or a user's factory, and catch what it warns of."""

import copy
import inspect
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, parse_env_id

from ppo_mpi.base.messages import log
from ppo_mpi.config.naming import import_named_module, is_placeholder, load_named, name_of
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError, did_you_mean, import_extra, missing_extra, verbatim
from ppo_mpi.nets.codecs import MASK_KEY
from ppo_mpi.tasks.gym.adapters import BuiltEnv, is_procgen
from ppo_mpi.tasks.gym.fitting import fitted
from ppo_mpi.tasks.gym.vec_envs import as_vector_env, is_simulator
from ppo_mpi.tasks.gym.wrappers import (
    FRAME_SKIP,
    ale_settings,
    atari_preprocessed,
    load_wrappers,
    stacked,
)

MJLAB = "mjlab:"
_EXTRA_OF_PACKAGE = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "box2d"}
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|WARN: ")


class SeveralAgents(UsageError):
    """A factory made a PettingZoo environment, where a single agent's was expected."""


class IsSimulator(UsageError):
    """An environment is a simulator of tensors, where Gymnasium's interface was expected."""

    def __init__(self, name: str) -> None:
        super().__init__(f"env={name} is a simulator of tensors, and the policy is not for one.")


class EnvFactory:
    def __init__(self, config: Config, **more_kwargs: Any) -> None:
        self.config, self.name = config, name_of(config.env)
        if config.vector == "tensors" or self.name.startswith(MJLAB):
            raise IsSimulator(self.name)
        self.kwargs = config.env_kwargs | more_kwargs
        for key, value in self.kwargs.items():
            if is_placeholder(value):
                load_named(value, "env_kwargs")
            if not isinstance(key, str):
                raise UsageError(f"env_kwargs has the key {key!r}. Every key must be text.")
        self._wrappers = load_wrappers(config)
        self.spec: EnvSpec | None = None
        self._factory = self._find_factory()
        self._entry_point = str(self.spec.entry_point) if self.spec else ""
        self.is_wrapped = bool(
            self._wrappers or config.frame_stack > 1 or config.atari_preprocessing
        )
        # A factory that takes num_envs makes a whole vector environment.
        self.makes_vectors = self._takes_size = (
            self.spec.entry_point is None
            if self.spec
            else "num_envs" in parameters_of(self._factory) and "num_envs" not in self.kwargs
        )
        # Set once the factory has returned a vector environment of a size of its own choosing.
        self.fixed_size: int | None = None
        # What gave that size: num_envs may count games, each with several agents.
        self._asked_for: int | None = None
        # Any other factory may hand out one object again and again.
        self.makes_new_ones = bool(
            self.spec or self.makes_vectors or inspect.isclass(self._factory)
        )
        self.is_borrowed = isinstance(self._factory, BuiltEnv)
        self.is_ale = self._entry_point.startswith("ale_py")
        self.is_from_library = not self._wrappers and (
            self.is_ale or self._entry_point.startswith("gymnasium.envs.")
        )
        self._first: Any = None

    def look_at_first(self) -> None:
        """Only its result tells what a factory with no num_envs makes. That result is kept."""
        if not (self.spec or self.makes_vectors):
            self._first = self._build(self._factory, self.kwargs)
            if _is_pettingzoo(self._first):
                raise SeveralAgents(f"env={self.name} has several agents, where one is expected.")
            if vector := as_vector_env(self._first):
                self.makes_vectors, self.fixed_size = True, vector.num_envs

    def close(self) -> None:
        first, self._first = self._first, None
        if hasattr(first, "close") and not self.is_borrowed:
            first.close()

    def make(self) -> Any:
        config, kwargs, atari_kwargs = self.config, self.kwargs, {}
        if config.atari_preprocessing and self.spec and self.is_ale:
            kwargs = ale_settings(self.kwargs)
            atari_kwargs = self.spec.kwargs | {"frameskip": FRAME_SKIP} | self.kwargs
        env = self._build(self._factory, kwargs)
        if as_vector_env(env):
            env.close()
            raise UsageError(
                f"env={self.name} returned a vector environment. Register it as the id's "
                "vector_entry_point, or return a single environment."
            )
        if not isinstance(env, gym.Env):
            raise UsageError(
                f"env={self.name} returned a {type(env).__name__}, not a gymnasium.Env. "
                "Return an instance of a gymnasium.Env subclass."
            )
        _give_own_spaces(env.unwrapped)
        if config.atari_preprocessing:
            env = atari_preprocessed(env, atari_kwargs)
        for wrapper in self._wrappers:
            env = wrapper(env)
            if not isinstance(env, gym.Env):
                raise UsageError(
                    f"The wrapper {wrapper} returned a {type(env).__name__}. "
                    "It must take an environment and return a gymnasium.Env."
                )
        env = fitted(env, bool(config.adopt_normalizer))
        if config.frame_stack > 1:
            if config.obs_keys:  # the other keys may be of a kind that cannot be stacked
                keys = list(chosen_keys(env.observation_space, config))
                env = gym.wrappers.FilterObservation(env, keys)
            env = stacked(env, config)
        return env

    def make_for_agents(self) -> Any:
        env, maker = self._build(self._factory, self.kwargs), f"env={self.name}"
        for wrapper in self._wrappers if _is_pettingzoo(env) else ():
            env, maker = wrapper(env), f"The wrapper {wrapper}"
        if not _is_pettingzoo(env):
            raise UsageError(
                f"{maker} returned a {type(env).__name__}. For several agents it must return a "
                "PettingZoo ParallelEnv or AECEnv."
            )
        return env

    def make_vector(self, count: int) -> Any:
        if self.spec:
            settings = {"id": self.spec.id, "vectorization_mode": "vector_entry_point"}
            # Left alone, ALE's vector form clips the reported rewards and takes every core.
            ale = {"reward_clipping": False, "num_threads": self.config.threads}
            kwargs = (ale if self.is_ale else {}) | self.kwargs
            made = self._build(gym.make_vec, kwargs | settings | {"num_envs": count})
        else:
            size = {"num_envs": self._asked_for or count} if self._takes_size else {}
            made = self._build(self._factory, self.kwargs | size)
        if not (env := as_vector_env(made)):
            raise UsageError(
                f"env={self.name} takes num_envs, so it must return a Gymnasium VectorEnv or a "
                f"Stable-Baselines3 VecEnv. Asked for {count}, it returned {made}."
            )
        if env.num_envs != count and not self._asked_for:
            self.fixed_size, self._asked_for = env.num_envs, count
        return fitted(env, bool(self.config.adopt_normalizer))

    def _find_factory(self) -> Callable[..., Any]:
        env = self.config.env
        if not isinstance(env, str) or is_placeholder(env):
            return load_named(env, "env")
        if ":" in env:
            module, attribute = import_named_module(env, "env"), env.partition(":")[2]
            if hasattr(module, attribute.partition(".")[0]):
                return load_named(env, "env")
            self.spec = _find_spec(attribute, dir(module))
        else:
            self.spec = _find_spec(env, [])
        # Gymnasium's checker would repeat its warnings on every rank, and costs a call each step.
        env_id = self.spec.id
        return lambda **kwargs: gym.make(env_id, **({"disable_env_checker": True} | kwargs))

    def _build(self, factory: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        first, self._first = self._first, None
        try:
            made = called(factory, kwargs, self.name) if first is None else first
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            for package, extra in _EXTRA_OF_PACKAGE.items():
                if self._entry_point.startswith(package):
                    raise missing_extra(self.name, extra) from error
            if not self.spec:
                raise
            raise UsageError(f"{self.name} cannot be made: {error}") from error
        if is_simulator(made):
            if self.makes_new_ones and hasattr(made, "close"):
                made.close()
            raise IsSimulator(self.name)
        return made


def called(factory: Callable[..., Any], kwargs: dict[str, Any], name: str) -> Any:
    try:
        return factory(**kwargs)
    except TypeError as error:
        named = any(f"'{key}'" in str(error) for key in kwargs)
        if not (named or "required positional argument" in str(error)):
            raise
        cause = str(error).partition(" was raised from")[0]
        raise UsageError(f"{name} cannot be made: {cause}. Check --env-kwargs.") from error


def chosen_keys(space: Any, config: Config) -> Any:
    """The part of an observation space that `obs_keys` picks, with the action mask."""
    if not config.obs_keys:
        return space
    if not isinstance(space, gym.spaces.Dict):
        raise UsageError(
            f"obs_keys picks keys of a Dict observation, but the space is {space}. Leave it out."
        )
    for key in config.obs_keys:
        if key not in space.spaces:
            raise UsageError(f"obs_keys: the observation has no {key!r}, only {list(space)}.")
    kept = {*config.obs_keys, *config.critic_keys, MASK_KEY}
    return gym.spaces.Dict([(key, part) for key, part in space.items() if key in kept])


@contextmanager
def logging_warnings() -> Iterator[None]:
    """Hand libraries' warnings to the log, which says each once for all environments and ranks."""
    displaced: list[Any] = []

    def catch_from_libraries(*importing: Any) -> None:
        mujoco: Any = sys.modules.get("mujoco")
        # The default handler also writes MUJOCO_LOG.TXT into the working folder.
        if hasattr(mujoco, "get_mju_user_warning") and not _has_our_handler(mujoco):
            displaced.append((mujoco, mujoco.get_mju_user_warning()))
            mujoco.set_mju_user_warning(_warn_for_mujoco)
        ale: Any = sys.modules.get("ale_py")
        # ALE's environment sets this level itself, but only after the banner.
        if hasattr(ale, "ALEInterface") and hasattr(ale, "LoggerMode"):
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)

    # A factory may be the first to import a library. This finder is asked for each of the
    # library's modules as they load, and finds none.
    finder: Any = SimpleNamespace(find_spec=catch_from_libraries)
    catch_from_libraries()
    sys.meta_path.insert(0, finder)
    show, warnings.showwarning = warnings.showwarning, _warn_for_python
    try:
        yield
    finally:
        warnings.showwarning = show
        sys.meta_path.remove(finder)
        for mujoco, handler in displaced[-1:]:
            if _has_our_handler(mujoco):  # otherwise the factory has set its own
                mujoco.set_mju_user_warning(handler)


def _has_our_handler(mujoco: Any) -> bool:
    return mujoco.get_mju_user_warning() is _warn_for_mujoco


def _warn_for_mujoco(message: str) -> None:
    # Gymnasium's own model files earn these, and no user can act on them.
    if not ("is deprecated" in message and _is_loading_gymnasiums_model()):
        log.warning(f"MuJoCo: {message}")


def _warn_for_python(message: Any, *where: Any, **more: Any) -> None:
    log.warning(verbatim(_DECORATION.sub("", str(message))))


def _is_loading_gymnasiums_model() -> bool:
    """MuJoCo's warnings name no file, so ask the environment that is being made."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    env = next((owner for owner in owners if isinstance(owner, gym.Env)), None)
    file = getattr(env, "fullpath", None) or getattr(env, "model_path", "")
    return Path(str(file)).is_relative_to(Path(gym.__file__).parent)


def _is_pettingzoo(env: Any) -> bool:
    library = sys.modules.get("pettingzoo")
    return library is not None and isinstance(env, (library.ParallelEnv, library.AECEnv))


def _find_spec(env_id: str, other_names: list[str]) -> EnvSpec:
    if env_id not in gym.registry and (env_id.startswith("ALE/") or "NoFrameskip-" in env_id):
        import_extra("ale_py", "atari", env_id)
    if env_id in gym.registry:
        return gym.registry[env_id]
    versions = [s for s in gym.registry.values() if s.id.rpartition("-v")[0] == env_id]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0)
    if env_id.startswith("Mjlab-"):
        raise UsageError(f"{env_id} is not Gymnasium's. Use --env {MJLAB}{env_id}.")
    if is_procgen(env_id):
        raise UsageError(f"{env_id} runs only in EnvPool. Use --vector envpool.")
    if "." in env_id and all(part.isidentifier() for part in env_id.split(".")):
        raise UsageError(
            f"Unknown environment {env_id!r}. Put a colon between a module and its factory: "
            f"{env_id}:NAME. PettingZoo names its factories env and parallel_env."
        )
    try:
        name = parse_env_id(env_id)[1].lower()
    except gym.error.Error:
        name = ""
    alike = sorted(
        s.id for s in gym.registry.values() if s.name.lower() == name and not s.namespace
    )
    hint = f" Did you mean {alike[-1]}?" if alike else ""
    raise UsageError(
        f"Unknown environment {env_id!r}."
        f"{hint or did_you_mean(env_id, [*gym.registry, *other_names])} "
        "Give a Gymnasium id, module:Id or module:factory; EnvPool's ids need --vector envpool."
    )


def parameters_of(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def _give_own_spaces(env: gym.Env) -> None:
    """A space holds a generator. One on the class would be shared by all of a rank's shards."""
    for name in "observation_space", "action_space":
        with suppress(AttributeError):
            setattr(env, name, copy.deepcopy(getattr(env, name)))
