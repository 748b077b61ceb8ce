"""What a run asks of its task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from ppo_mpi.batch.plan import Plan
from ppo_mpi.config import Config
from ppo_mpi.state import PolicyState
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tasks.rollout import Collector, Report


class Task(Protocol):
    # With the choices that "auto" left open, such as backend and vector, now made.
    config: Config
    # By name. A task with a single agent has one, whose name is empty.
    policies: dict[str, PolicyState]
    # For the first lines of output.
    title: str
    why_this_backend: str

    @property
    def collectors(self) -> Sequence[Collector]:
        """Together they cover this rank's shards, in order."""

    def check_memory(self, plan: Plan) -> None:
        """Raise UsageError if the plan's rollout cannot fit."""

    def begin(self) -> None:
        """Collective. Called when a run starts with no checkpoint."""

    def end_iteration(self, report: Report) -> dict[str, Any]:
        """Collective. Takes all shards' report; returns columns for the metrics row."""

    def log_rows(self) -> list[tuple[str, dict[str, Any]]]:
        """On rank 0, after `end_iteration`: rows for logs of the task's own, by file name."""

    def remember_as_best(self) -> None:
        """On rank 0: the present policy is the best so far."""

    def snapshot(self) -> StoredPolicy:
        """The present policy, as its file holds it."""

    def save_policy(self, folder: Path) -> None:
        """On rank 0."""

    def state_dict(self) -> dict[str, Any]:
        """State that all ranks hold alike, beyond the policy's."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None: ...
