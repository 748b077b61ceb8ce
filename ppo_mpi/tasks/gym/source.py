"""Pick the adapter for a run's environment, make groups with it, and try its seeding."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from time import perf_counter
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from ppo_mpi.base.generators import Generators, in_use
from ppo_mpi.base.messages import log
from ppo_mpi.base.streams import stream
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.tasks.compiled.watch import patch_in
from ppo_mpi.tasks.gym.adapters import (
    NativeCartPoles,
    PooledEnvs,
    PoolFactory,
    has_known_attributes,
    is_native_cartpole,
    is_procgen,
)
from ppo_mpi.tasks.gym.autoreset import declared_mode, observed_mode
from ppo_mpi.tasks.gym.checks import CHECKED_STEPS, EnvChecks
from ppo_mpi.tasks.gym.factory import EnvFactory, IsSimulator, chosen_keys, logging_warnings
from ppo_mpi.tasks.gym.group import EnvGroup, GroupSpec, Seeds
from ppo_mpi.tasks.gym.physics import EndsOnDivergence
from ppo_mpi.tasks.gym.sync import SyncEnvs
from ppo_mpi.tasks.gym.units import ADOPTED, is_running_normalizer
from ppo_mpi.tasks.gym.vector import BorrowedEnvs, VectorEnvs
from ppo_mpi.tasks.gym.wrappers import all_layers, attribute_of, members_have
from ppo_mpi.tasks.restarts import Restart

# With check_env=auto: the seconds beyond which making an environment, or its first reset and step,
# are too slow to repeat; and the seconds that are spent on further steps.
_TOO_SLOW, _SECONDS_OF_STEPS = 0.05, 0.02
UNSEEDED = (
    "One seed gave two different episodes, so this run cannot be repeated and a resume may not be "
    "exact. The environment depends on something that no seed reaches, such as the clock or a "
    "simulator's own generator. Seed that in reset, from self.np_random."
)
SHARED = (
    "Stepping one environment changed the episode of another, so the instances share state: a "
    "class attribute, a global, or an object from env_kwargs. Give each its own. If they are "
    "meant to share it, pass --check-env never."
)


class EnvSource:
    def __init__(
        self, config: Config, sizes: Sequence[int] = (1,), first_seed: int = 0, **more_kwargs: Any
    ) -> None:
        """A vector factory is asked for a shard's size: the first of `sizes` that it can make.

        `first_seed` is that of the first environment that a group will ask for.
        """
        self._first_seed = first_seed
        self.config, self._envs_per_shard = config, sizes[0]
        # The failures that groups have recovered from. Whoever logs them empties the list.
        self.restarts: list[Restart] = []
        # The least that it has taken to make one environment, or one vector environment.
        self.seconds_to_make = math.inf
        # Made and not yet used. The one that shows the spaces becomes the first one trained on.
        self.spares: list[Any] = []
        # By a spare's id: the generators that it was made with.
        self._drawn: dict[int, Generators] = {}
        # None for EnvPool.
        self.factory: EnvFactory | None = None
        self._adapter: type[EnvGroup] = SyncEnvs
        self._maker: Callable[..., Any]
        self._size_to_play: int | None = None
        try:
            with Generators(0):  # for what the user's modules draw as they are imported
                is_pool = config.vector == "auto" and is_procgen(config.env)
                if is_pool or config.vector == "envpool":
                    self._open_pool(PoolFactory(config, **more_kwargs))
                else:
                    self._open_factory(EnvFactory(config, **more_kwargs), sizes)
            prefix = "" if self.vector == "sync" else "single_"
            space = chosen_keys(self._space(f"{prefix}observation_space"), config)
            self.codecs = Codecs.of(space, self._space(f"{prefix}action_space"), config)
            self.checks = EnvChecks(space, config.check_env != "never")
            self._look_at(self.spares[0])
        except BaseException:
            self.close()
            raise
        if self.vector == "envpool":
            self.close()

    @property
    def is_known(self) -> bool:
        """Whether it is Gymnasium's, ALE's or EnvPool's, with no wrapper of the user's."""
        return self.factory.is_from_library if self.factory else not self.config.wrappers

    def group(
        self, indices: Sequence[int], seeds: Seeds, may_restart: bool = True, **spec: Any
    ) -> EnvGroup:
        """The environments with these global indices, each at the start of an episode."""
        return self._adapter(self.group_spec(may_restart)._replace(**spec), indices, seeds)

    def group_spec(self, may_restart: bool = True) -> GroupSpec:
        life, allowed = self.config.episodic_life, self.config.env_restarts if may_restart else 0
        report = self.restarts.append if may_restart else lambda restart: None
        parts = self._make, self.codecs, self.checks, life, allowed, report
        return GroupSpec(*parts, self.is_known, self._observed_mode)

    def single(self) -> Any:
        """One environment, from a source whose `vector` is sync."""
        with Generators(self._first_seed):
            return self._make()

    def make_ahead(self, *size: int, generators: Generators | None = None) -> None:
        """Make one more environment now, for a later group to take."""
        with (generators := generators or Generators(self._first_seed)):
            self.spares.append(self._new(*size))
        self._drawn[id(self.spares[-1])] = generators

    def check_size(self, num_envs: int) -> None:
        """Refuse a number of environments that a vector environment of a fixed size cannot give."""
        size, shards = self.factory and self.factory.fixed_size, self.config.shards
        if size and num_envs != size * shards:
            raise UsageError(
                f"env={self._name} has a fixed size of {size} environments, so with "
                f"shards={shards}, num_envs must be {size * shards}, not {num_envs}. Set that, or "
                "use a factory that makes as many as its num_envs parameter asks for."
            )

    def size_to_play(self) -> int:
        """The size of a group that plays whole episodes: 1, unless the factory cannot make that."""
        factory = self.factory
        if not (factory and factory.makes_vectors):
            return 1
        if not (self._size_to_play or factory.fixed_size):
            # One that fails here has made a shard's size before, and seems to insist on it.
            with suppress(Exception):
                if not self.spares:
                    self.make_ahead(1)
            self._size_to_play = self.spares[0].num_envs if self.spares else self._envs_per_shard
        return factory.fixed_size or self._size_to_play or 1

    def close(self) -> None:
        if self.factory:
            self.factory.close()
        while self.spares:
            spare = self.spares.pop()
            if self._adapter is not BorrowedEnvs:
                spare.close()

    def _look_at(self, env: Any) -> None:
        layers = list(all_layers(env))
        in_workers = isinstance(env.unwrapped, gym.vector.AsyncVectorEnv)
        clips = [vars(layer)[ADOPTED] for layer in layers if ADOPTED in vars(layer)]
        # None unless a wrapper's normaliser is left to the run; and then what it clipped to.
        self.adopted_clip = min(clips) if clips else attribute_of(env, ADOPTED)
        self.may_diverge = any(isinstance(layer, EndsOnDivergence) for layer in layers) or (
            in_workers and members_have(env, "mujoco_renderer")
        )
        if self.adopted_clip is None and any(map(is_running_normalizer, layers)):
            log.warning(
                "This run leaves a wrapper to normalise observations, by statistics that its "
                "policy file lacks. Evaluation and load_policy start without them, and may score "
                "no better than chance. A new run with default options has no such fault."
            )
        self._mode: AutoresetMode | None = None
        if self._adapter in (VectorEnvs, BorrowedEnvs) and not declared_mode(env):
            with Generators(0):
                self._mode = observed_mode(env, self.codecs, self.checks)
            if self._adapter is VectorEnvs:  # it may remember those steps
                self.close()

    def _observed_mode(self, looks: bool) -> AutoresetMode | None:
        """A look takes another instance, and leaves what later ones begin with as it is."""
        if not looks or self._adapter is BorrowedEnvs:
            return self._mode
        with Generators(0), closing(self._new(self._envs_per_shard)) as env:
            return observed_mode(env, self.codecs, self.checks)

    def _open_pool(self, pool: PoolFactory) -> None:
        self.vector, self._name = "envpool", pool.name
        self._adapter, self._maker = PooledEnvs, pool.make
        self.spares.append(self._new([0]))

    def _open_factory(self, factory: EnvFactory, sizes: Sequence[int]) -> None:
        self.factory, self._name, began = factory, factory.name, perf_counter()
        with (generators := Generators(self._first_seed)), logging_warnings():
            factory.look_at_first()
        looking = perf_counter() - began
        self.vector = _choose_vector(self.config.vector, factory)
        if self.vector == "native":
            self._adapter = BorrowedEnvs if factory.is_borrowed else VectorEnvs
            self._maker = factory.make_vector
            # A library's may be large, and the memory that it needs is not yet checked.
            self._make_first_vector(factory, [1] if factory.is_from_library else sizes, generators)
            if is_native_cartpole(factory.spec) and has_known_attributes(self.spares[0]):
                self._adapter = NativeCartPoles
        if self.vector == "sync":
            self._maker = factory.make
            self.make_ahead(generators=generators)
            if factory.is_from_library and not factory.is_ale:
                factory.is_from_library = not patch_in(self.spares[0].unwrapped)
        self.seconds_to_make += looking

    def _make_first_vector(
        self, factory: EnvFactory, sizes: Sequence[int], generators: Generators
    ) -> None:
        errors: list[Exception] = []
        for size in sizes:
            try:
                self.make_ahead(size, generators=generators)
            except IsSimulator:
                raise
            except Exception as error:
                errors.append(error)
                generators = Generators(generators.seed)
            else:
                if errors:
                    self._envs_per_shard = factory.fixed_size = self.spares[0].num_envs
                return
        raise errors[0]

    def _make(self, *size: Any) -> Any:
        if self.spares and not self._adopt_spare(*size):
            self.close()
        env = self.spares.pop(0) if self.spares else self._new(*size)
        if self.vector == "native" and env.num_envs != size[0]:
            self.spares.append(env)
            raise UsageError(
                f"env={self._name} was asked for {size[0]} environments, and made {env.num_envs}. "
                "Make it honour num_envs, or keep each shard at the size that it makes."
            )
        return env

    def _adopt_spare(self, *size: Any) -> bool:
        """Whether the next spare is what would be made now. If so, its draws count as made."""
        if self.vector == "native" and self.spares[0].num_envs != size[0]:
            return False
        drawn = self._drawn.get(id(self.spares[0]))
        if drawn is None or self.is_known or self._adapter is BorrowedEnvs:
            return True
        if drawn.seed != in_use().seed:
            return drawn.is_untouched
        in_use().load_state_dict(drawn.state_dict())
        return True

    def _new(self, *size: Any) -> Any:
        began = perf_counter()
        with logging_warnings():
            env = self._maker(*size)
        self.seconds_to_make = min(self.seconds_to_make, perf_counter() - began)
        return env

    def _space(self, name: str) -> Any:
        if getattr(self.spares[0], name, None) is None:
            raise UsageError(f"env={self._name} has no {name}. Set it in __init__.")
        return getattr(self.spares[0], name)


class SeedTrial:
    """Plays one seed in two spare environments, to see whether it repeats.

    They are thrown away afterwards: a step more would change any environment that remembers its
    past. `instances` is how many environments, or vector environments, this rank trains on.
    """

    def __init__(self, source: EnvSource, indices: Sequence[int], instances: int) -> None:
        config, factory = source.config, source.factory
        self._source, self._alone = source, instances == 1
        self._indices = indices[:1] if source.vector == "sync" else indices
        self._seeds, self._hurried = Seeds(config.seed), config.check_env == "auto"
        # False once it has come to a verdict.
        self.is_due = config.check_env != "never" and not (self._hurried and source.is_known)
        self.is_due &= not (factory and factory.is_borrowed)

    def before_training_envs(self) -> None:
        """Where a rank has one environment, two may not be able to live at once."""
        factory = self._source.factory
        if self._alone and (not self._hurried or not factory or factory.makes_new_ones):
            self._run()

    def after_training_envs(self) -> None:
        """Otherwise it comes last, so that a factory's first results are the ones trained on."""
        if not self._alone:
            self._run()

    def _run(self) -> None:
        if not self.is_due or (self._hurried and self._source.seconds_to_make > _TOO_SLOW):
            return
        try:
            self._compare()
        except UsageError:
            raise
        except Exception:  # training meets such a failure itself, and can then save its episode
            return

    def _compare(self) -> None:
        source = self._source
        with ExitStack() as made:
            began, spares = perf_counter(), list(source.spares)
            first = made.enter_context(closing(self._group()))
            expected = self._play(first, 1)
            slow = self._hurried and perf_counter() - began > 2 * _TOO_SLOW
            deadline = perf_counter() + _SECONDS_OF_STEPS if self._hurried else math.inf
            while len(expected) <= CHECKED_STEPS and perf_counter() < deadline:
                expected.append(self._step(first, len(expected)))
            if self._alone:
                made.close()
                if not self._can_make_another(spares):
                    return
            if slow:
                return
            disturb = None if self._alone else lambda: self._step(first, 0)
            repeats = self._repeats(expected, disturb)
        if not repeats and disturb and self._repeats(expected, None):
            raise UsageError(SHARED)
        if not repeats:
            log.warning(UNSEEDED)
        self.is_due = False

    def _can_make_another(self, used: list[Any]) -> bool:
        source = self._source
        try:
            if source.vector != "envpool":
                source.make_ahead(*([] if source.vector == "sync" else [len(self._indices)]))
        except Exception as error:
            source.spares += used
            log.warning(
                f"Making the environment a second time raised {error!r}, so the one that was "
                "checked and closed is trained on. Pass --check-env never to leave it untouched."
            )
            return False
        return True

    def _repeats(self, expected: list[Any], disturb: Callable[[], Any] | None) -> bool:
        with closing(self._group()) as envs:
            return self._play(envs, len(expected) - 1, disturb) == expected

    def _group(self) -> EnvGroup:
        return self._source.group(self._indices, self._seeds, may_restart=False, is_saved=False)

    def _play(self, envs: EnvGroup, steps: int, disturb: Any = None) -> list[Any]:
        seen: list[Any] = [[array.tobytes() for array in envs.obs.values()]]
        for step in range(1, steps + 1):
            if disturb:
                disturb()
            seen.append(self._step(envs, step))
        return seen

    def _step(self, envs: EnvGroup, step: int) -> Any:
        """What follows from random legal actions."""
        codec, rng = self._source.codecs.action, stream(self._seeds.seed, "trial actions", step)
        actions = codec.random_rows(rng, len(self._indices), envs.obs.get("mask"))
        reward, endings, *_ = envs.step(actions)
        ended = [(ending.env, ending.terminated) for ending in endings]
        return [array.tobytes() for array in envs.obs.values()], list(reward), ended


def _choose_vector(asked: str, factory: EnvFactory) -> str:
    """Only training compiles, and it does so on top of a source of single environments."""
    if asked == "pettingzoo":
        raise UsageError("vector=pettingzoo, but the environment has a single agent. Leave it out.")
    if asked in ("auto", "compiled"):
        asked = "native" if factory.makes_vectors else "sync"
    if asked == "sync" and factory.makes_vectors:
        raise UsageError(f"env={factory.name} has only a vector form. Use --vector native.")
    if asked == "native":
        if not (factory.makes_vectors or (factory.spec and factory.spec.vector_entry_point)):
            raise UsageError(f"env={factory.name} has no native vector form. Use --vector sync.")
        if factory.is_wrapped:
            remedy = "Wrap it in its factory." if factory.makes_vectors else "Use --vector sync."
            raise UsageError(
                "wrappers, frame_stack and atari_preprocessing apply to single environments, so "
                f"they cannot be combined with vector=native. {remedy}"
            )
    return asked
