"""The one route to evaluate, in a run and for `evaluate_policy`.

Each kind of task has an evaluator in its own folder, which says only how its episodes are played.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ppo_mpi.learn.state import Call
from ppo_mpi.parallel.world import World

# Takes a picture of the environment.
Watch = Callable[[Any], None]
# Opens a video, given the environment's pictures a second, if it names any.
OpenVideo = Callable[[float | None], AbstractContextManager[Watch]]


class Rules(NamedTuple):
    episodes: int
    seed: int
    # A deterministic policy can go round in circles forever where there is no time limit.
    max_steps: int
    stochastic: bool = False
    # Keeps the episodes' seeds apart from those that are drawn for anything else.
    purpose: str = "evaluation"
    # Those of `call_envs`, which make the task what it is now. Each new environment gets them.
    calls: Sequence[Call] = ()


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
