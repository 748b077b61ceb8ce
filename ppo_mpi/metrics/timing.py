"""How an iteration's time divides."""

from time import perf_counter

from ppo_mpi.parallel.world import Pulse

NAMES = ("time_env", "time_act", "time_learn", "time_wait")


class Stopwatch:
    def __init__(self, pulse: Pulse, seconds_before: float) -> None:
        self._pulse, self._origin = pulse, perf_counter() - seconds_before
        self._lap, self._waited = perf_counter(), pulse.seconds_waited
        self._in_env = self._collecting = 0.0

    def collected(self, seconds: float, in_env: float) -> None:
        self._collecting, self._in_env = seconds, in_env

    def lap(self) -> tuple[float, float, tuple[float, ...]]:
        """Seconds in the run and in this iteration, and the latter's parts in the order of NAMES.

        Learning is all that is left over, so it includes logging, callbacks and checkpoints.
        """
        now, waited = perf_counter(), self._pulse.seconds_waited
        seconds, waiting = now - self._lap, waited - self._waited
        self._lap, self._waited = now, waited
        acting, learning = self._collecting - self._in_env, seconds - self._collecting - waiting
        return now - self._origin, seconds, (self._in_env, acting, learning, waiting)
