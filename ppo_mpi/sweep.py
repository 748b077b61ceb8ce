"""Train every seed of every setting of a grid. Run it again to finish what is left.

Any other flag is one of ppo_mpi.train, and goes to every run.
"""

import shlex
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from ppo_mpi.base.files import (
    NOT_STARTED,
    SUMMARY,
    holds_run,
    read_json,
    write_json,
)
from ppo_mpi.base.messages import Console
from ppo_mpi.config.flags import Parser, parse_flags, run_command, without_flags
from ppo_mpi.config.sharing import shareable
from ppo_mpi.config.values import (
    as_typed,
    flag_of,
    read_count,
    read_value,
)
from ppo_mpi.parallel import process
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.tools.grid import Point, grid_points

LOG = "train.log"
_POLL_SECONDS = 0.05


class Outcome(NamedTuple):
    point: Point
    # "finished", "stopped" or "failed".
    status: str
    detail: str
    warnings: list[str]


def main(words: Sequence[str]) -> int:
    parser = Parser("sweep", __doc__)
    add = parser.add_argument
    add("--seeds", nargs="+", action="extend", default=[], metavar="N")
    add("--grid", nargs="+", action="extend", default=[], metavar="OPTION[.ARGUMENT]=A,B")
    add("--out", required=True, metavar="DIR", help="gets a run folder for each point")
    add("--jobs", metavar="N", help="runs at a time; by default, what the cores allow")
    own, flags = parser.parse_known_args(words)
    shared, out = parse_flags(flags), Path(read_value("out", own.out) or own.out)
    jobs = own.jobs and read_count("--jobs", own.jobs)
    ranks_each = read_count("--ranks", shared.pop("ranks", 1))

    process.start_without_thread_pools()
    from ppo_mpi.parallel.world import World

    world = World()
    points = world.from_root(lambda: grid_points(own.grid, own.seeds, shared, out))
    left = world.broadcast([point for point in points if world.is_root and not point.is_finished])
    cores_each = ranks_each * max(point.options.get("threads", 1) for point in points)
    jobs = jobs or (1 if world.size > 1 else max(process.available_cores() // cores_each, 1))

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


def train_points(points: Sequence[Point], flags: Sequence[str], jobs: int) -> Iterator[Outcome]:
    """After a signal, the live runs save and stop, and no other starts."""
    abandoned = threading.Event()

    def train(point: Point) -> Outcome | None:
        if STOP_SIGNALS.received or abandoned.is_set():
            return None
        try:
            outcome = _outcome(point, *_train(point, flags, abandoned))
            _note_start(outcome)
            return outcome
        except OSError as error:
            return Outcome(point, "failed", str(error), [])

    with ThreadPoolExecutor(jobs) as pool:
        try:
            runs = as_completed([pool.submit(train, point) for point in points])
            yield from filter(None, (run.result() for run in runs))
        finally:
            abandoned.set()


def _train(point: Point, flags: Sequence[str], abandoned: threading.Event) -> tuple[int, list[str]]:
    """The exit status of the point's own process, and the lines that it printed."""
    point.folder.mkdir(parents=True, exist_ok=True)
    place = f"--{'resume' if holds_run(point.folder) else 'out'}={point.folder}"
    flags = without_flags(flags, point.whole)
    command = [sys.executable, "-m", process.__name__, "ppo_mpi.train", *flags, *point.flags, place]
    for name, value in point.changed_limits().items():
        command += [] if name in point.options else [f"{flag_of(name)}={as_typed(value)}"]
    with (point.folder / LOG).open("a+b") as log:
        start, was_told = log.tell(), False
        # If the sweep is killed, the child's input closes, at which it ends itself.
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=process.child_environment(),
            start_new_session=True,
        ) as child:
            while child.poll() is None and not abandoned.wait(_POLL_SECONDS):
                if STOP_SIGNALS.received and not was_told:
                    was_told = True
                    child.terminate()
            process.end_family(child.pid)  # it was abandoned, or may have left workers
        log.seek(start)
        return child.returncode, log.read().decode(errors="replace").strip().splitlines()


def _note_start(outcome: Outcome) -> None:
    """So that `compare` knows of a seed that left no run."""
    from ppo_mpi.run.start import as_stored

    point = outcome.point
    (point.folder / NOT_STARTED).unlink(missing_ok=True)
    if outcome.status == "failed" and not holds_run(point.folder):
        write_json(point.folder / NOT_STARTED, shareable(as_stored(point.options)))


def _outcome(point: Point, code: int, lines: list[str]) -> Outcome:
    summary = read_json(point.folder / SUMMARY)
    warnings = [line.partition(" ")[2] for line in lines if line.startswith("warning: ")]
    if code == 0 and summary.get("status") in ("finished", "stopped"):
        score = summary.get("episode_return")
        detail = f"{summary['env_steps']:,} steps"
        detail += "" if score is None else f", return {score:.5g}"
        return Outcome(point, summary["status"], detail, warnings)
    if STOP_SIGNALS.received and (code < 0 or code == 130):
        return Outcome(point, "stopped", "as it was starting", warnings)
    errors = [line.partition(" ")[2] for line in lines if line.startswith("error: ")]
    cause = (errors or lines or ["it printed nothing"])[-1]
    if code <= 0:
        cause = f"killed by signal {-code}" if code else "it exited before its end"
    return Outcome(point, "failed", f"{cause} (see {point.folder / LOG})", warnings)


if __name__ == "__main__":
    sys.exit(run_command(main))
