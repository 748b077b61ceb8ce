"""What an algorithm works with, and what it hands to the learner."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ppo_mpi.backends.interface import Trainable
from ppo_mpi.config import Config
from ppo_mpi.functional.trees import Tree
from ppo_mpi.parallel.world import World
from ppo_mpi.state import PolicyState, RunState


@dataclass(frozen=True)
class Context:
    config: Config
    state: RunState
    policy: PolicyState
    world: World
    warn: Callable[[str], None]
    # The policy's, where a run has several.
    name: str = ""

    @property
    def backend(self) -> Trainable:
        return self.policy.backend

    @property
    def shards(self) -> range:
        """This rank's."""
        return self.world.shards_of(self.config.shards)


@dataclass(frozen=True)
class EpochData:
    """One epoch. `data` and `rows` have an entry for each of this rank's shards."""

    data: list[Tree]
    # The rows to train on; None takes all.
    rows: list[np.ndarray | None]
    # How many rows each shard of the run brings.
    counts: list[int]
    phase: str = "policy"
    explained_variance: float | None = None


# Epochs of one kind. The learner trains on each before it asks for the next, and may leave early.
Phase = Iterator[EpochData]
