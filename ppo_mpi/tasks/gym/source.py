"""Pick the adapter for a run's environment, and make groups with it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any

from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.tasks.gym.built import check_borrowing
from ppo_mpi.tasks.gym.cartpole import NativeCartPoles, has_known_attributes, is_native_cartpole
from ppo_mpi.tasks.gym.checks import EnvChecks
from ppo_mpi.tasks.gym.envpool import PooledEnvs, PoolFactory, is_procgen
from ppo_mpi.tasks.gym.factory import EnvFactory, chosen_keys
from ppo_mpi.tasks.gym.group import EnvGroup, Seeds
from ppo_mpi.tasks.gym.library_warnings import logging_warnings
from ppo_mpi.tasks.gym.restarts import Restart, Restarts
from ppo_mpi.tasks.gym.sync import SyncEnvs
from ppo_mpi.tasks.gym.vector import BorrowedEnvs, VectorEnvs


class EnvSource:
    def __init__(
        self,
        config: Config,
        envs_per_shard: int = 1,
        **more_kwargs: Any,
    ) -> None:
        self.config, self._envs_per_shard = config, envs_per_shard
        # The failures that groups have recovered from. Whoever logs them empties the list.
        self.restarts: list[Restart] = []
        # The least that it has taken to make one environment, or one vector environment.
        self.seconds_to_make = math.inf
        # Made and not yet used. The one that shows the spaces becomes the first one trained on.
        self.spares: list[Any] = []
        # None for EnvPool.
        self.factory: EnvFactory | None = None
        self._adapter: Callable[..., EnvGroup] = SyncEnvs
        self._maker: Callable[..., Any]
        self._size_to_play: int | None = None
        try:
            if config.vector == "envpool" or (config.vector == "auto" and is_procgen(config.env)):
                self._open_pool(PoolFactory(config, **more_kwargs))
            else:
                self._open_factory(EnvFactory(config, **more_kwargs))
            prefix = "" if self.vector == "sync" else "single_"
            space = chosen_keys(self._space(f"{prefix}observation_space"), config)
            self.codecs = Codecs.of(space, self._space(f"{prefix}action_space"), config)
            self.checks = EnvChecks(space, config.check_env != "never")
            self.checks.running_statistics(self.spares[0])
        except BaseException:
            self.close()
            raise
        if self.vector == "envpool":
            self.close()

    def group(self, indices: Sequence[int], seeds: Seeds, may_restart: bool = True) -> EnvGroup:
        """The environments with these global indices, each at the start of an episode."""
        config = self.config
        restarts = Restarts(config.env_restarts if may_restart else 0, self.restarts.append)
        return self._adapter(
            self._make, self.codecs, indices, seeds, config.episodic_life, self.checks, restarts
        )

    def single(self) -> Any:
        """One environment, from a source whose `vector` is sync."""
        return self._make()

    def make_ahead(self, *size: int) -> None:
        """Make one more environment now, for a later group to take."""
        self.spares.append(self._new(*size))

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

    def _open_pool(self, pool: PoolFactory) -> None:
        self.vector, self._name = "envpool", pool.name
        self._adapter, self._maker = PooledEnvs, pool.make
        self.spares.append(self._new([0]))

    def _open_factory(self, factory: EnvFactory) -> None:
        if factory.is_borrowed:
            check_borrowing(self.config)
        self.factory, self._name, began = factory, factory.name, perf_counter()
        with logging_warnings():
            factory.look_at_first()
        looking = perf_counter() - began
        self.vector = _choose(self.config.vector, factory)
        if self.vector == "native":
            self._adapter = BorrowedEnvs if factory.is_borrowed else VectorEnvs
            self._maker = factory.make_vector
            # A library's may be large, and the memory that it needs is not yet checked.
            self.make_ahead(1 if factory.is_from_library else self._envs_per_shard)
            if is_native_cartpole(factory.spec) and has_known_attributes(self.spares[0]):
                self._adapter = NativeCartPoles
        if self.vector == "sync":
            self._maker = factory.make
            self.make_ahead()
        self.seconds_to_make += looking

    def _make(self, *size: Any) -> Any:
        if self.spares and self.vector == "native" and self.spares[0].num_envs != size[0]:
            self.close()
        env = self.spares.pop(0) if self.spares else self._new(*size)
        if self.vector == "native" and env.num_envs != size[0]:
            self.spares.append(env)
            raise UsageError(
                f"env={self._name} was asked for {size[0]} environments, and made {env.num_envs}. "
                "Make it honour num_envs, or keep each shard at the size that it makes."
            )
        return env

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


def _choose(asked: str, factory: EnvFactory) -> str:
    """Only training compiles, and it does so on top of a source of single environments."""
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
