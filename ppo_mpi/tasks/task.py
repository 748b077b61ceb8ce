"""What a run asks of its task, and the one route to evaluate, in a run and for `evaluate_policy`.

Each kind of task has an evaluator in its own folder, which says only how its episodes are played.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ppo_mpi.config.options import Config
from ppo_mpi.learn.state import PolicyState
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.policy_file import StoredPolicy

if TYPE_CHECKING:
    from ppo_mpi.learn.rollout import Collector, Report

# Takes a picture of the environment.
Watch = Callable[[Any], None]
# Opens a video, given the environment's pictures a second, if it names any.
OpenVideo = Callable[[float | None], AbstractContextManager[Watch]]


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


class Rules(NamedTuple):
    episodes: int
    seed: int
    # A deterministic policy can go round in circles forever where there is no time limit.
    max_steps: int
    stochastic: bool = False
    # Keeps the episodes' seeds apart from those that are drawn for anything else.
    purpose: str = "evaluation"


class Result(NamedTuple):
    """Of one episode."""

    total: float
    length: int
    # Whether it ended before `max_steps`.
    ended: bool
    # What else its evaluator's `figures` need.
    details: Any = None


class Evaluator(Protocol):
    """Plays whole episodes by its rules, with policies that do not learn."""

    def batches(self) -> Sequence[range]:
        """The episodes' numbers, split as they are played together. No rank count changes it."""

    def play(self, batch: range) -> list[Result]:
        """What is drawn follows from the episodes' numbers alone."""

    def figures(self, results: list[Result]) -> dict[str, Any]:
        """What `evaluate_policy` reports for this kind of task, beside the returns and lengths."""


def evaluate(evaluator: Evaluator, world: World) -> list[Result]:
    """Collective. Each episode is played to its end, on whichever rank.

    So the results are the same on any rank count, and short episodes are no likelier to be counted.
    """
    batches = evaluator.batches()
    # `shards_of` deals any count out in order, so the ranks' lists join in episode order.
    own = [batches[turn] for turn in world.shards_of(len(batches))]
    return world.allgather_shards([result for batch in own for result in evaluator.play(batch)])
