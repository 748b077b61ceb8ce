"""Train every seed of every setting of a grid. Run it again to finish what is left.

Any other flag is one of ppo_mpi.train, and goes to every run.
"""

import hashlib
import itertools
import math
import re
import shlex
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ppo_mpi.base.files import (
    CHANGES,
    GIVEN,
    NOT_STARTED,
    SUMMARY,
    holds_run,
    read_json,
    read_rows,
    write_json,
)
from ppo_mpi.base.messages import Console
from ppo_mpi.config.files import INCIDENTAL_OPTIONS, read_given
from ppo_mpi.config.flags import Parser, parse_flags, run_command
from ppo_mpi.config.options import LIMITS, OPTIONS
from ppo_mpi.config.resolve import resolve
from ppo_mpi.config.sharing import revealed, shareable, with_other_secrets
from ppo_mpi.config.values import (
    as_typed,
    flag_of,
    has_thousands,
    option_name,
    read_count,
    read_options,
    read_value,
)
from ppo_mpi.errors import UsageError
from ppo_mpi.parallel import process
from ppo_mpi.parallel.signals import STOP_SIGNALS

LOG = "train.log"
_POLL_SECONDS = 0.05
_MAX_POINTS = 100_000
_LONGEST_NAME = 200
# A value of the grid ends at a comma that is in no quotes and no brackets.
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Point:
    folder: Path
    # Its own flags for the train command, beside those that all points share.
    flags: list[str]
    options: dict[str, Any]

    @property
    def is_finished(self) -> bool:
        """A run that finished under other limits is not."""
        status = read_json(self.folder / SUMMARY).get("status")
        return status == "finished" and not self.changed_limits()

    def changed_limits(self) -> dict[str, Any]:
        """Those that differ from the stored run's. One that is no longer given has its default."""
        if not (plan := read_json(self.folder / SUMMARY).get("plan")):
            return {}
        was_given = dict.fromkeys(read_json(self.folder / GIVEN), True)
        for row, _ in read_rows(self.folder / CHANGES):
            was_given |= dict.fromkeys(row["values"], row["source"] == "resume")
        limits = {name: value for name, value in self.options.items() if name in LIMITS}
        if dropped := [name for name in LIMITS - limits.keys() if was_given.get(name)]:
            with Console(is_root=False):  # the run itself says what there is to say
                defaults = resolve(self.options, 1)
            limits |= {name: getattr(defaults, name) for name in dropped}
        return {name: value for name, value in limits.items() if value != plan.get(name)}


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
    add("--grid", nargs="+", action="extend", default=[], metavar="OPTION=A,B")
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


def grid_points(
    grid: Sequence[str], seeds: Sequence[str], shared: dict[str, Any], out: Path
) -> list[Point]:
    """Each seed's settings come before the next seed's, so a sweep that is cut short is even."""
    shared = read_options(shared)
    axes: dict[str, dict[str, str]] = {}
    for word in [*grid, f"seed={','.join(seeds)}"] if seeds else grid:
        name, values = _axis(word)
        if name in axes or name in shared:
            raise UsageError(f"{name} is given twice, in the grid or beside it. Keep one.")
        axes[name] = values
    if not axes:
        raise UsageError("There is nothing to vary. Give --seeds 1 2 3, or --grid lr=1e-3,3e-4.")
    for name in {"resume", "scratch", "out"} & (axes.keys() | shared.keys()):
        raise UsageError(f"A sweep sets {name} itself: run it again with its --out to resume it.")
    if (count := math.prod(map(len, axes.values()))) > _MAX_POINTS:
        raise UsageError(f"The grid has {count:,} points. Keep it to {_MAX_POINTS:,}.")

    names = sorted(axes, key=lambda name: (name == "seed", name))
    points = []
    for labels in itertools.product(*(axes[name] for name in reversed(names))):
        chosen = dict(zip(names, reversed(labels), strict=True))
        typed = {name: axes[name][label] for name, label in chosen.items()}
        folder = out / _folder_name(",".join(f"{name}={label}" for name, label in chosen.items()))
        options = read_given(shared | read_options(typed) | {"resume": str(folder)})
        del options["resume"]
        _check_same_experiment(folder, options)
        points.append(Point(folder, [f"{flag_of(n)}={text}" for n, text in typed.items()], options))
    return _with_control_arms(points, names)


def _with_control_arms(points: list[Point], varied: Sequence[str]) -> list[Point]:
    """An option that has an effect at one point of the grid may go without at the others."""
    inert: list[set[str]] = []
    with Console(is_root=False):  # each run gives its own notices and refusals
        for point in points:
            with suppress(UsageError):
                config = resolve(point.options | {"allow_unused": tuple(OPTIONS)}, 1)
                inert.append({*config.inert_options(), *config.schedule})
    nowhere = set(OPTIONS).intersection(*inert)
    # What an option lacks in one environment shows only when that is made.
    varies_env = any(OPTIONS[name].builds == "environment" for name in varied)
    spared = (set(OPTIONS) if varies_env else set().union(*inert)) - nowhere
    for point in points:
        given = {*point.options, *point.options.get("schedule", ())}
        if names := sorted({*(spared & given), *point.options.get("allow_unused", ())}):
            point.flags.append(f"--allow-unused={','.join(names)}")
    return points


def _axis(word: str) -> tuple[str, dict[str, str]]:
    """An option, and its values as typed, under labels that do not depend on their spelling."""
    key, _, text = word.partition("=")
    if not text.strip():
        raise UsageError(f"--grid {word} must be an option and its values, such as lr=1e-3,3e-4.")
    name, values = option_name(key), {}
    if OPTIONS[name].kind in ("int", "ints", "float") and has_thousands(text, OPTIONS[name]):
        raise UsageError(
            f"The grid's {word!r} may have a comma inside a number. Write one like 1536 or 0.5, "
            "and put a space after a comma between two."
        )
    for typed in _split(text):
        if typed[0] + typed[-1] in ('""', "''", *["[]", "()"] * (OPTIONS[name].kind == "ints")):
            typed = typed[1:-1]
        label = as_typed(shareable({name: read_value(name, typed)})[name]).replace(" ", "+")
        if label in values:
            raise UsageError(f"The grid has {name}={label} twice. Keep one.")
        values[label] = typed
    return name, values


def _split(text: str) -> list[str]:
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values if value.strip()] or [text]


def _folder_name(label: str) -> str:
    name = quote(label, safe="=,+:", errors="surrogateescape")
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _check_same_experiment(folder: Path, options: dict[str, Any]) -> None:
    """A resume would take a new step size, say, from the middle of the run on."""
    from ppo_mpi.run.start import as_stored

    if not (holds_run(folder) and (folder / GIVEN).is_file()):
        return
    there, here = revealed(read_json(folder / GIVEN)), as_stored(options)
    there |= with_other_secrets(there, here)  # those that this account does not hold
    for name in OPTIONS:
        may_change = name in (*INCIDENTAL_OPTIONS, *LIMITS)
        if there.get(name, ...) != here.get(name, ...) and not may_change:
            was, now = (f"{name}={o[name]!r}" if name in o else f"no {name}" for o in (there, here))
            raise UsageError(
                f"{folder} was started with {was}, and this sweep gives {now}. "
                "Give the same options, or another --out."
            )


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
