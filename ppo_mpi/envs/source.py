"""Pick the adapter for a run's environment, and make groups with it."""

from collections.abc import Callable, Sequence
from typing import Any

from ppo_mpi.config import Config
from ppo_mpi.envs.cartpole import NativeCartPoles, is_native_cartpole
from ppo_mpi.envs.envpool import PooledEnvs, PoolFactory, is_procgen
from ppo_mpi.envs.factory import EnvFactory
from ppo_mpi.envs.group import EnvGroup, Seeds
from ppo_mpi.envs.library_warnings import warnings_to
from ppo_mpi.envs.sync import SyncEnvs
from ppo_mpi.envs.vector import VectorEnvs
from ppo_mpi.errors import UsageError
from ppo_mpi.spaces.codecs import Codecs

# From this many environments in a shard, Gymnasium's vector CartPole beats stepping each one.
NATIVE_CARTPOLE_FROM = 8


class EnvSource:
    """`warn` gets what libraries say while they make an environment."""

    def __init__(
        self,
        config: Config,
        envs_per_shard: int = 1,
        warn: Callable[[str], None] = lambda text: None,
        **more_kwargs: Any,
    ) -> None:
        self.config, self._warn = config, warn
        self._adapter: Callable[..., EnvGroup] = SyncEnvs
        self._maker: Callable[..., Any]
        if config.vector == "envpool" or (config.vector == "auto" and is_procgen(config.env)):
            pool = PoolFactory(config, **more_kwargs)
            self.vector, self._name = "envpool", pool.name
            self._adapter, self._maker = PooledEnvs, pool.make
        else:
            factory = EnvFactory(config, **more_kwargs)
            self.vector, self._name = _choose(config.vector, factory, envs_per_shard), factory.name
            self._maker = factory.make if self.vector == "sync" else factory.make_vector
            if self.vector == "native":
                self._adapter = NativeCartPoles if is_native_cartpole(factory.spec) else VectorEnvs
        # A single environment that shows the spaces is kept, and becomes the first one trained on.
        self._spares = [self._new(*{"sync": (), "native": (1,), "envpool": ([0],)}[self.vector])]
        prefix = "" if self.vector == "sync" else "single_"
        try:
            observations, actions = (
                self._space(f"{prefix}observation_space"),
                self._space(f"{prefix}action_space"),
            )
            self.codecs = Codecs.of(observations, actions, config)
        finally:
            if self.vector != "sync" or not hasattr(self, "codecs"):
                self.close()

    def group(self, indices: Sequence[int], seeds: Seeds) -> EnvGroup:
        """The environments with these global indices, each at the start of an episode."""
        return self._adapter(self._make, self.codecs, indices, seeds, self.config.episodic_life)

    def single(self) -> Any:
        """One environment, from a source whose `vector` is sync."""
        return self._make()

    def make_ahead(self) -> None:
        """Make one more single environment now, for a later group to take."""
        self._spares.append(self._new())

    def close(self) -> None:
        while self._spares:
            self._spares.pop().close()

    def _make(self, *size: Any) -> Any:
        return self._spares.pop(0) if self._spares else self._new(*size)

    def _new(self, *size: Any) -> Any:
        with warnings_to(self._warn):
            return self._maker(*size)

    def _space(self, name: str) -> Any:
        if getattr(self._spares[0], name, None) is None:
            raise UsageError(f"env={self._name} has no {name}. Set it in __init__.")
        return getattr(self._spares[0], name)


def _choose(asked: str, factory: EnvFactory, envs_per_shard: int) -> str:
    if asked == "auto":
        faster = is_native_cartpole(factory.spec) and envs_per_shard >= NATIVE_CARTPOLE_FROM
        asked = "native" if factory.makes_vectors or (faster and not factory.is_wrapped) else "sync"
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
