"""What a run asks of its task."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ppo_mpi.config.options import Config
from ppo_mpi.learn.state import PolicyState
from ppo_mpi.tasks.policy_file import StoredPolicy

if TYPE_CHECKING:
    from ppo_mpi.learn.rollout import Collector, Report


class Task(Protocol):
    # With the choices that "auto" left open, such as backend and vector, now made.
    config: Config
    # By name. A task with a single agent has one, whose name is empty.
    policies: dict[str, PolicyState]
    # For the first lines of output.
    title: str
    why_this_backend: str
    # What `evaluate` scores. The first, "return", picks the best policy.
    score_names: Sequence[str]

    @property
    def collectors(self) -> Sequence["Collector"]:
        """Together they cover this rank's shards, in order."""

    def check_memory(self, plan: Config) -> None:
        """Raise UsageError if the plan's rollout cannot fit."""

    def begin(self) -> None:
        """Collective. Called when a run starts with no checkpoint."""

    def evaluate(self) -> dict[str, float | None]:
        """Collective. The present policy's mean of each of `score_names`."""

    def end_iteration(self, report: "Report") -> dict[str, Any]:
        """Collective. Takes all shards' report; returns columns for the metrics row."""

    def diagnose(self, report: "Report", figures: dict[str, Any]) -> str | None:
        """After `end_iteration`, with the last epoch's row: why the run does not learn, once."""

    def log_rows(self) -> list[tuple[str, dict[str, Any]]]:
        """After `end_iteration`: its rows for logs of the task's own, by file name."""

    def stored_policy(self) -> StoredPolicy:
        """The present policy, as its file holds it. Its tensors may view the weights."""

    def write_policy(self, policy: StoredPolicy, file: Path) -> None:
        """On rank 0."""

    def state_dict(self) -> dict[str, Any]:
        """State that all ranks hold alike, beyond the policy's."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None: ...
