"""All of the doctor's checks, in the order of its report."""

from collections.abc import Iterator

from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.process import launcher_size, maybe_several_ranks
from ppo_mpi.parallel.watchdog import Watchdog
from ppo_mpi.parallel.world import World
from ppo_mpi.tools import mpi
from ppo_mpi.tools.finding import Finding
from ppo_mpi.tools.machines import machine_findings, this_machine

_STUCK_SECONDS = 120.0


def examine() -> Iterator[Finding]:
    """Collective under a launcher, where every rank gets the same verdicts."""
    several = maybe_several_ranks()
    trial = [] if several or launcher_size() else mpi.trial_findings()
    library = mpi.library_finding()
    yield library
    if library.verdict != "problem" and several:
        try:
            world = World()
        except UsageError:
            yield mpi.mismatch_finding()
        else:
            yield from _of_job(world)
            return
    elif library.verdict != "problem":
        text = "started 1 rank; start 2 or more to check it and to time a reduction"
        yield from trial or [Finding("launcher", text)]
    yield from machine_findings([this_machine()])


def _of_job(world: World) -> list[Finding]:
    watchdog = Watchdog(world)
    with watchdog.watching(_STUCK_SECONDS), watchdog.guarding():
        found = list(mpi.launched_findings(world))
        return found + list(machine_findings(world.allgather(this_machine())))
