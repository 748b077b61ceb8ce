"""Train every seed of every setting of a grid. Run it again to finish what is left.

Any other flag is one of ppo_mpi.train, and goes to every run.
"""

import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ppo_mpi.base.messages import Console
from ppo_mpi.config.flags import Parser, parse_flags, run_command
from ppo_mpi.config.values import read_count, read_value
from ppo_mpi.parallel.process import available_cores, start_without_thread_pools
from ppo_mpi.parallel.signals import STOP_SIGNALS


def main(words: Sequence[str]) -> int:
    parser = Parser("sweep", __doc__)
    add = parser.add_argument
    add("--seeds", nargs="+", action="extend", default=[], metavar="N")
    add("--grid", nargs="+", action="extend", default=[], metavar="OPTION=A,B")
    add("--out", required=True, metavar="DIR", help="gets a run folder for each point")
    add("--jobs", metavar="N", help="runs at a time; by default, what the cores allow")
    own, flags = parser.parse_known_args(words)
    shared, out = parse_flags(flags), Path(read_value("out", own.out) or own.out)
    jobs = own.jobs and read_count("--jobs", own.jobs)
    ranks_each = read_count("--ranks", shared.pop("ranks", 1))

    start_without_thread_pools()
    from ppo_mpi.parallel.world import World
    from ppo_mpi.tools.sweeps import grid_points, train_points

    world = World()
    points = world.broadcast(world.on_root(lambda: grid_points(own.grid, own.seeds, shared, out)))
    assert points
    left = world.broadcast([point for point in points if world.is_root and not point.is_finished])
    cores_each = ranks_each * max(point.options.get("threads", 1) for point in points)
    jobs = jobs or (1 if world.size > 1 else max(available_cores() // cores_each, 1))

    console = Console()
    console.quiet = points[0].options.get("quiet", False)
    if world.is_root:
        at_once = f", {min(jobs * world.size, len(left))} at a time" * bool(left)
        console.say(f"{len(left)} of {len(points)} runs in {out} are left to train{at_once}.")
    statuses = Counter(finished=(len(points) - len(left)) * world.is_root)
    with STOP_SIGNALS:
        for outcome in train_points(left[world.rank :: world.size], flags, jobs):
            statuses[outcome.status] += 1
            for warning in outcome.warnings:
                console.warn(warning)
            tell = console.warn if outcome.status == "failed" else console.say
            tell(f"{outcome.point.folder.name} {outcome.status}: {outcome.detail}")
        statuses = sum(world.allgather(statuses), Counter())
    if world.is_root:
        _say_what_is_next(statuses, len(points), out, console)
    world.allgather(None)  # a launcher may end the job at the first rank that fails
    return 1 if statuses["failed"] else 0


def _say_what_is_next(statuses: Counter[str], count: int, out: Path, console: Console) -> None:
    done = f"{statuses['finished']} of {count} runs are finished"
    if statuses["finished"] == count:
        console.say(f"{done}. Compare them with: {shlex.join(['ppo-mpi', 'compare', str(out)])}")
    else:
        failed = f", and {statuses['failed']} failed" * bool(statuses["failed"])
        console.warn(f"{done}{failed}. The same command goes on with the rest.")


if __name__ == "__main__":
    sys.exit(run_command(main))
