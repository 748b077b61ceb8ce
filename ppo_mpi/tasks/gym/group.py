"""The interface of one shard's environments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mpi.base.streams import derived_seed
from ppo_mpi.errors import TrainingError
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.observations import Observations

DIVERGED = "The policy produced a non-finite action: it has diverged. Lower --lr."


class Ending(NamedTuple):
    env: int  # position in the group
    terminated: bool
    # The last observation, as a batch of one, if the episode was truncated and so bootstraps.
    final: Observations | None
    info: Mapping[str, Any]
    # False for a lost life: learning treats it as an end, but the reported game goes on.
    game_over: bool = True

    @classmethod
    def of_failure(cls, env: int) -> "Ending":
        return cls(env, False, None, {}, False)

    @property
    def is_failure(self) -> bool:
        """The step had no outcome: its row is idle, and the episode is cut before it."""
        return not (self.terminated or self.game_over)


class Step(NamedTuple):
    reward: Any
    endings: list[Ending]
    # Environments that spent this step on a reset: after a failure, or as their library demands.
    idle: np.ndarray | None = None


class EnvGroup(Protocol):
    # What the policy acts on next: after an ending, the new episode's first observation.
    obs: Observations
    # Set it to get the last observation of terminated episodes too.
    keeps_every_final: bool

    def step(self, actions: np.ndarray) -> Step:
        """The group may keep `actions`, so the caller must not reuse the array."""

    def resize(self, indices: Sequence[int]) -> int:
        """Grow or shrink at the end. Returns how many environments kept their episodes."""

    def call(self, call: Call) -> None: ...

    def render(self) -> np.ndarray | None:
        """The first environment's picture."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        """Returns the positions that begin a new episode instead, each with the reason."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Seeds:
    """Seeds by global index. `generation` counts how often the run was re-sharded."""

    seed: int
    purpose: str = "env"
    generation: int = 0

    def of(self, index: int, clock: int = 0) -> int:
        return derived_seed(self.seed, self.purpose, self.generation, index, clock)

    def after(self, failures: int) -> "Seeds":
        """Other seeds for each failure in a row, since it may be the seed that fails."""
        return replace(self, purpose=f"{self.purpose} restart {failures}") if failures else self


class EnvError(TrainingError):
    """An environment returned something that cannot be trained on."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


def env_error(fault: tuple[int, str], indices: Sequence[int], clock: int) -> EnvError:
    position, what = fault
    return EnvError(
        f"Environment {indices[position]} returned {what} at its step {clock}. "
        "Fix the environment, or wrap it to replace such values.",
        position,
    )
