"""The model before `fit`, which one process builds without a word to any other."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

from ppo_mpi.learn.state import RunState
from ppo_mpi.parallel.process import compute_threads
from ppo_mpi.parallel.world import World
from ppo_mpi.run.handover import Edits, Handover, marks_of
from ppo_mpi.run.saving import by_policy
from ppo_mpi.run.start import RunStart

T = TypeVar("T")


class _Alone(World):
    """It acts as rank 0 of `size`, and so builds no more than one rank's share."""

    def __init__(self, size: int, own_rank: int) -> None:
        super().__init__(comm=False)
        self.size, self.host_rank = size, own_rank  # which picks a GPU

    def allgather(self, item: T) -> list[T]:
        return [item]

    def reduce(self, item: T, merge: Callable[[list[T]], T]) -> T:
        return merge([item])

    def broadcast(self, item: T) -> T:
        return item


class Preview:
    """A task as the run will build it, with its starting weights. Its environments are closed."""

    def __init__(self, start: RunStart, state: RunState, ranks: int, rank: int) -> None:
        with (
            compute_threads(start.config.threads),
            closing(start.build_task(replace(state), _Alone(ranks, rank))) as task,
            compute_threads(start.config.threads),  # for what the task loaded
        ):
            if start.checkpoint:
                each = zip(task.policies.values(), by_policy(start.checkpoint), strict=True)
                for policy, saved in each:
                    policy.load_state_dict(saved)
                task.load_state_dict(start.checkpoint["task"])
            else:
                task.begin()
            self._first = {name: marks_of(own.backend) for name, own in task.policies.items()}
        self.task = task

    def handover(self) -> Handover:
        """The models as the user has left them."""
        backends = {name: policy.backend for name, policy in self.task.policies.items()}
        found = {name: Edits.since(self._first[name], own) for name, own in backends.items()}
        modules = {name: backend.module for name, backend in backends.items()}
        return Handover(modules, {name: edits for name, edits in found.items() if edits})
