"""Decide whether an environment that has failed is rebuilt, or ends the run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.errors import UsageError, spelled

# `env_restarts` counts an environment's failures in this many of its own steps. So the limit needs
# no exchange between ranks, and does not change with the number of environments.
WINDOW = 10_000
_LONGEST_MESSAGE = 500


class Restart(NamedTuple):
    step: int
    env: int
    error: str
    message: str


class Restarts:
    """One group's record of failures."""

    def __init__(self, allowed: int, report: Callable[[Restart], None]) -> None:
        self._allowed, self._report = allowed, report
        # The environment's index and its step, for each failure within the window.
        self.recent: list[tuple[int, int]] = []
        self._has_given_up = False

    def admit(self, error: Exception, index: int, clock: int, actions: Any) -> int:
        """Raise `error` unless a restart is allowed. Returns the failures at this step so far."""
        # A new environment would cure neither a breach of the API nor a policy that has diverged.
        if isinstance(error, UsageError) or not np.isfinite(actions).all():
            raise error
        self.recent = [*(item for item in self.recent if item[1] > clock - WINDOW), (index, clock)]
        count = sum(env == index for env, _ in self.recent)
        if count > self._allowed:
            self._has_given_up = True
            if self._allowed:
                error.add_note(
                    f"Environment {index} has failed {count} times within {WINDOW:,} of its steps, "
                    f"which is more than env_restarts={self._allowed}."
                )
            elif clock > 1:
                advice = "If it fails only now and then, --env-restarts 3 lets a run go on."
                error.add_note(spelled(advice))
            raise error
        self._report(Restart(clock, index, type(error).__name__, str(error)[:_LONGEST_MESSAGE]))
        return self.recent.count((index, clock))

    def closing(self) -> AbstractContextManager[None]:
        """An environment that has failed may fail to close too, which must not hide the cause."""
        return suppress(Exception) if self._has_given_up else nullcontext()

    def load(self, recent: list[tuple[int, int]]) -> None:
        self.recent = list(recent)
