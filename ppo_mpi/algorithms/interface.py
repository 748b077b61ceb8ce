"""What an algorithm works with, and what it hands to the learner."""

from dataclasses import dataclass

import numpy as np

from ppo_mpi.backends.interface import Backend
from ppo_mpi.config import Config
from ppo_mpi.functional.trees import Tree
from ppo_mpi.parallel.world import World
from ppo_mpi.state import RunState


@dataclass(frozen=True)
class Context:
    config: Config
    state: RunState
    backend: Backend
    world: World

    @property
    def shards(self) -> range:
        """This rank's."""
        return self.world.shards_of(self.config.shards)


@dataclass
class EpochData:
    """One epoch. `data` and `rows` have an entry for each of this rank's shards."""

    data: list[Tree]
    # The rows to train on; None takes all.
    rows: list[np.ndarray | None]
    # How many rows each shard of the run brings.
    counts: list[int]
    phase: str = "policy"
    # Set by the learner when the KL limit ended the epoch early.
    kl_stop: bool = False
