"""`env_restarts`: which failures of an environment or a game a run survives, and their record."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError, spelled
from ppo_mpi.parallel.world import World

# `env_restarts` counts an environment's failures in this many of its own steps. So the limit needs
# no exchange between ranks, and does not change with the number of environments.
_WINDOW = 10_000
_LONGEST_MESSAGE = 500
# The `error` of a restart that rebuilds nothing.
DIVERGENCE = "Divergence"

T = TypeVar("T")


class Restart(NamedTuple):
    step: int
    env: int
    error: str
    message: str


class Failures:
    """Of environments that step together. `clock` counts the steps of each."""

    def __init__(self, allowed: int, report: Callable[[Restart], None] = lambda _: None) -> None:
        self._allowed, self._report = allowed, report
        # The environment's index and its step, for each failure within the window.
        self.recent: list[tuple[int, int]] = []
        self.has_given_up = False

    def admit(self, error: Exception, index: int, clock: int) -> int:
        """Raise `error`, or report it and return the environment's failures at this step so far."""
        # A new environment would not cure a breach of the API.
        if isinstance(error, UsageError) and not getattr(error, "is_curable", False):
            raise error
        self.recent = [*(f for f in self.recent if f[1] > clock - _WINDOW), (index, clock)]
        count = sum(env == index for env, _ in self.recent)
        if count > self._allowed:
            self.has_given_up = True
            if self._allowed:
                error.add_note(
                    f"Environment {index} has failed {count} times within {_WINDOW:,} of its "
                    f"steps, which is more than env_restarts={self._allowed}."
                )
            elif clock > 1:
                advice = "If it fails only now and then, --env-restarts 3 lets a run go on."
                error.add_note(spelled(advice))
            raise error
        self._report(Restart(clock, index, type(error).__name__, str(error)[:_LONGEST_MESSAGE]))
        return self.recent.count((index, clock))

    def retry(self, begin: Callable[[int], T], index: int, clock: int, failures: int = 0) -> T:
        """Call `begin` with the failures at this step so far, for as long as more are allowed."""
        while True:
            try:
                return begin(failures)
            except Exception as error:
                failures = self.admit(error, index, clock)


def warn_of_restarts(own: list[Restart], world: World) -> None:
    """Collective. After evaluating a stored policy, which has no log to list them in."""
    errors = [restart.error for restart in world.allgather_shards(own)]
    if count := errors.count(DIVERGENCE):
        log.warning(f"{count} of the episodes ended early, because the simulation diverged.")
    if count := len(errors) - count:
        log.warning(f"{count} of the episodes began again, because their environment failed.")
