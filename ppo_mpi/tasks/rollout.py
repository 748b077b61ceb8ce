"""One shard's rollout, and the interface of whatever collects it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mpi.backends.interface import Backend
from ppo_mpi.envs.group import Call
from ppo_mpi.functional.moments import Moments
from ppo_mpi.functional.trees import Tree
from ppo_mpi.metrics.episodes import Episode
from ppo_mpi.spaces.observations import Observations


class Report(NamedTuple):
    """What every rank learns about one shard's rollout."""

    env_steps: int
    episodes: list[Episode]
    returns: Moments = Moments()
    observations: Moments = Moments()
    # Anything else that the task wants from all shards.
    extra: Any = None


@dataclass
class Rollout:
    """`steps` is flat: all of the first environment's steps, then the second's, and so on.

    It holds obs, action, logp, value, next_value, reward, terminated, done, `cut` (the next row
    does not follow from this one), `first` (an episode starts here) and, where some rows are
    padding or resets, `valid`.
    """

    steps: Tree
    report: Report
    # Steps in one training row. None makes each step a row; sequences also get `context`, which
    # has one entry a row, such as the memory that the sequence starts from.
    row_steps: int | None = None
    context: Tree = field(default_factory=dict)
    # The steps that are cut but bootstrap, and the observation after each.
    tails: tuple[np.ndarray, Observations] | None = None
    seconds_in_env: float = 0.0


class Collector(Protocol):
    """The source of one shard's rollouts."""

    def collect(self, backend: Backend, indices: Sequence[int], steps: int) -> Rollout:
        """`indices` are the shard's environments, which may have changed since the last call."""

    def call(self, call: Call) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


def envs_of_shard(shard: int, shards: int, num_envs: int) -> range:
    return range(shard, num_envs, shards)


def next_values(
    backend: Backend,
    value: np.ndarray,
    tails: tuple[np.ndarray, Observations],
    memory: np.ndarray | None = None,
    key: int = 0,
) -> np.ndarray:
    """The value of the observation after each step: the next row's, unless the step is cut."""
    rows, obs = tails
    following = np.append(value[1:], np.float32(0))
    if len(rows):
        following[rows] = backend.act(obs, None, memory, key).value
    return following
