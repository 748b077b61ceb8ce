"""Pick the adapter for a run's environment, and make groups with it."""

from collections.abc import Sequence
from typing import Any

from ppo_mpi.config import Config
from ppo_mpi.envs.cartpole import NativeCartPoles, is_native_cartpole
from ppo_mpi.envs.group import Codecs, EnvGroup, Seeds
from ppo_mpi.envs.recipe import Recipe
from ppo_mpi.envs.sync import SyncEnvs
from ppo_mpi.envs.vector import VectorEnvs
from ppo_mpi.errors import UsageError
from ppo_mpi.spaces.actions import ActionCodec
from ppo_mpi.spaces.observations import ObservationCodec

# From this many environments in a shard, Gymnasium's vector CartPole beats stepping each one.
NATIVE_CARTPOLE_FROM = 8


class EnvSource:
    def __init__(self, config: Config, envs_per_shard: int = 1, **more_kwargs: Any) -> None:
        self.config = config
        self._recipe = recipe = Recipe(config, **more_kwargs)
        self.vector = _choose(config.vector, recipe, envs_per_shard)
        # The environment that shows the spaces is kept, and becomes the first one trained on.
        self._spare = recipe.make() if self.vector == "sync" else recipe.make_vector(1)
        prefix = "" if self.vector == "sync" else "single_"
        try:
            self.codecs = Codecs(
                ObservationCodec(self._space(f"{prefix}observation_space"), config.frame_stack),
                ActionCodec(self._space(f"{prefix}action_space")),
            )
        finally:
            if self.vector != "sync" or not hasattr(self, "codecs"):
                self.close()

    def group(self, indices: Sequence[int], seeds: Seeds) -> EnvGroup:
        """The environments with these global indices, each at the start of an episode."""
        lives = self.config.episodic_life
        if self.vector == "sync":
            return SyncEnvs(self.single, self.codecs, indices, seeds, lives)
        adapter = NativeCartPoles if is_native_cartpole(self._recipe.spec) else VectorEnvs
        return adapter(self._recipe.make_vector, self.codecs, indices, seeds, lives)

    def close(self) -> None:
        if self._spare is not None:
            self._spare.close()
            self._spare = None

    def single(self) -> Any:
        env, self._spare = self._spare, None
        return self._recipe.make() if env is None else env

    def _space(self, name: str) -> Any:
        if getattr(self._spare, name, None) is None:
            raise UsageError(f"env={self._recipe.name} has no {name}. Set it in __init__.")
        return getattr(self._spare, name)


def _choose(asked: str, recipe: Recipe, envs_per_shard: int) -> str:
    if asked == "auto":
        faster = is_native_cartpole(recipe.spec) and envs_per_shard >= NATIVE_CARTPOLE_FROM
        asked = "native" if recipe.makes_vectors or (faster and not recipe.is_wrapped) else "sync"
    if asked == "sync" and recipe.makes_vectors:
        raise UsageError(f"env={recipe.name} has only a vector form. Use --vector native.")
    if asked == "native":
        if not (recipe.makes_vectors or (recipe.spec and recipe.spec.vector_entry_point)):
            raise UsageError(f"env={recipe.name} has no native vector form. Use --vector sync.")
        if recipe.is_wrapped:
            raise UsageError(
                "wrappers, frame_stack and atari_preprocessing apply to single environments, so "
                "they cannot be combined with vector=native. Use --vector sync."
            )
    return asked
