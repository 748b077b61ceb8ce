"""Work out, on rank 0, what a job starts from: new options, or a stored run and overrides."""

import json
import math
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ppo_mpi.batch.scaling import plan_for
from ppo_mpi.config import LIVE_OPTIONS, OPTIONS, Config
from ppo_mpi.envs.built import with_built_env
from ppo_mpi.errors import UsageError
from ppo_mpi.job.changes import script_for, split_record
from ppo_mpi.job.steering import SteeringState
from ppo_mpi.metrics.console import Console
from ppo_mpi.options.files import read_config, read_given, storable
from ppo_mpi.options.naming import is_placeholder
from ppo_mpi.options.resolve import check_config, check_schedule, fit_shards, resolve
from ppo_mpi.options.values import read_options
from ppo_mpi.parallel.world import World
from ppo_mpi.state import POLICY_FIELDS, RunState
from ppo_mpi.storage import checkpoints
from ppo_mpi.storage.encoding import encode
from ppo_mpi.storage.files import check_format, read_json
from ppo_mpi.storage.folder import check_free
from ppo_mpi.storage.names import CHANGES, CONFIG, GIVEN, SUMMARY, holds_run

# Set to a run folder, it makes a script's Trainer resume that run in a temporary copy.
DEBUG_VARIABLE = "PPO_MPI_DEBUG"
_NOT_THE_RUN = ("Output", "Machine")
_PYTHON_OBJECTS = [n for n, o in OPTIONS.items() if o.kind in ("callable", "callables", "table")]


@dataclass
class RunStart:
    config: Config
    # The value last given for each option, over all of this run's jobs.
    given: dict[str, Any]
    steering: SteeringState
    # None until a run that was given no `out` gets its folder.
    out: Path | None
    # The stored run that this job continues, and the checkpoint that it starts from.
    source: Path | None = None
    checkpoint_path: Path | None = None
    checkpoint: dict[str, Any] | None = None
    # What `progress_of` said as the run was read, which was before its lock was taken.
    progress: Any = None
    held_changes: list[dict[str, Any]] = field(default_factory=list)
    lost_changes: list[dict[str, Any]] = field(default_factory=list)
    # Options that this job changes. Live ones are not yet in `config`: they go through the plan.
    overrides: dict[str, Any] = field(default_factory=dict)
    resharded: bool = False
    resumes: list[dict[str, Any]] = field(default_factory=list)

    def run_state(self) -> RunState:
        if self.checkpoint is None:
            return RunState(plan_for(self.config))
        state = RunState.from_dict(self.checkpoint["run"], plan_for(self.config))
        state.generation += self.resharded
        evaluated = bool(self.checkpoint["config"].get("eval_every"))
        if evaluated != bool(self.config.eval_every) and state.best_return is not None:
            state.best_return = -math.inf  # returns of training and of evaluation do not compare
        return state


def start_run(typed: dict[str, Any], world: World, console: Console, ranks: int = 0) -> RunStart:
    """Collective. Only rank 0's copy has the checkpoint's shards. `ranks` are yet to start."""
    keywords = world.together(lambda: read_options(with_built_env(typed)))
    # Functions cannot travel between ranks, so each rank puts its own back afterwards.
    own = {name: keywords[name] for name in _PYTHON_OBJECTS if name in keywords}
    start = world.on_root(lambda: _open(keywords | storable(own), ranks or world.size, console))
    shards = start.checkpoint.pop("shards") if start and start.checkpoint else None
    shared = world.broadcast(start)
    assert shared
    if shared.checkpoint:
        shared.checkpoint["shards"] = shards
    shared.config = replace(shared.config, **own)
    return shared


def progress_of(run: Path) -> tuple[list[Path], int]:
    """It differs once a job has stored anything that a resume starts from."""
    size = (run / CHANGES).stat().st_size if (run / CHANGES).exists() else 0
    return checkpoints.list_checkpoints(run), size


def _open(keywords: dict[str, Any], ranks: int, console: Console) -> RunStart:
    given = read_given(keywords, console.warn)
    if debugged := os.environ.get(DEBUG_VARIABLE):
        given |= {"resume": debugged, "scratch": True}
    console.quiet = given.get("quiet", False)
    out = Path(given["out"]) if given.get("out") else None
    if given.get("resume"):
        source = Path(given["resume"])
        in_place = not given.get("scratch") and (out is None or out.resolve() == source.resolve())
        if holds_run(source):
            out = source if in_place else None if given.get("scratch") else out
            if out and not in_place:
                check_free(out)
            return _continue(source, out, given, ranks, console)
        describes_a_run = any(OPTIONS[n].group not in _NOT_THE_RUN for n in storable(given))
        if not (in_place and describes_a_run):
            raise UsageError(
                f"There is no run in {source}. Check the path; to start one there, "
                "also give the run's options."
            )
        console.say(f"There is no run in {source} yet, so a new one starts there.")
        out = source
    elif given.get("scratch"):
        raise UsageError("scratch continues a run in a copy. Name the run with --resume.")
    config = resolve(given, ranks, console.say)
    if out:
        check_free(out)
    return RunStart(config, _as_stored(given), SteeringState(script=script_for(config)), out)


def _continue(
    source: Path, out: Path | None, given: dict[str, Any], ranks: int, console: Console
) -> RunStart:
    summary = read_json(source / SUMMARY)
    check_format(summary.get("format"), source)
    progress = progress_of(source)
    path, checkpoint = checkpoints.read_latest(source, console.warn) or (None, None)
    if checkpoint:
        _check_known(checkpoint, path)
        stored, last_given = Config(**checkpoint["config"]), checkpoint["given"]
        steering = SteeringState(**checkpoint["steering"])
    else:
        stored, last_given = Config(**read_config(source / CONFIG)), read_json(source / GIVEN)
        steering = SteeringState(script=script_for(stored))
    console.quiet = given.get("quiet", stored.quiet)
    held, lost = split_record(source, checkpoint["run"]["epoch"] if checkpoint else 0)

    asked = _newly_given(given, last_given, stored)
    # A job after this checkpoint may have been given the same value; it then keeps its moment.
    recorded = {k: v for row in lost if row["source"] == "resume" for k, v in row["values"].items()}
    new = {name: value for name, value in asked.items() if value != recorded.get(name, ...)}
    lost = _not_overruled(lost, new)
    overrides = {name: value for name, value in new.items() if value != getattr(stored, name)}
    live = {name: value for name, value in overrides.items() if name in LIVE_OPTIONS}
    config = replace(stored, **{k: v for k, v in overrides.items() if k not in live})
    if "batch_schedule" in overrides:
        steering.schedule_points_passed = 0
    if "schedule" in overrides:
        steering.unscheduled = []
        if "lr" in config.schedule and "lr_schedule" not in last_given | given:
            config = replace(config, lr_schedule="constant")  # a preset's choice gives way

    if "shards" not in asked:
        config = replace(config, shards=max(config.shards, ranks))
    if config.shards > config.num_envs and "num_envs" in live:
        config = replace(config, num_envs=live["num_envs"])
    config = fit_shards(config, given, ranks, console.say)
    check_config(replace(config, **live))
    if overrides.keys() & {
        "batch_schedule",
        "schedule",
    }:  # the stored one's passed points need no longer fit
        check_schedule(replace(config, **live))
    for name in sorted(overrides.keys() - live.keys()):
        console.say(f"{name} changes from {getattr(stored, name)} to {overrides[name]}.")
    if resharded := config.shards != stored.shards:
        console.warn(
            f"Re-sharding from {stored.shards} to {config.shards} shards: the random streams "
            "change, episodes begin anew and stored experience is dropped. Weights, optimiser, "
            "normalisers and counters go on."
        )
    return RunStart(
        replace(config, scratch=given.get("scratch", False)),
        last_given | _as_stored(given),
        steering,
        out,
        source=source,
        checkpoint_path=path,
        checkpoint=checkpoint,
        progress=progress,
        held_changes=held,
        lost_changes=lost,
        overrides=overrides,
        resharded=resharded,
        resumes=summary.get("resumes", []),
    )


def _check_known(checkpoint: dict[str, Any], path: Path | None) -> None:
    """Options and state fields are added without a new format, but cannot be ignored."""
    for part, record in ("config", Config), ("run", RunState), ("steering", SteeringState):
        known = [item.name for item in fields(record)] + (POLICY_FIELDS if part == "run" else [])
        if unknown := sorted(checkpoint[part].keys() - known):
            raise UsageError(
                f"{path} comes from a newer version of ppo_mpi: this one does not know "
                f"{', '.join(unknown)}. Upgrade ppo_mpi."
            )


def _not_overruled(changes: list[dict[str, Any]], new: dict[str, Any]) -> list[dict[str, Any]]:
    """Recorded changes, less those that would undo a value that this job was given."""
    rows = (
        row | {"values": {k: v for k, v in row["values"].items() if new.get(k, v) == v}}
        for row in changes
    )
    return [row for row in rows if row["values"]]


def _newly_given(given: dict[str, Any], last: dict[str, Any], stored: Config) -> dict[str, Any]:
    """The options that differ from the value last given for them. Unsafe ones are refused."""
    asked = {}
    for name, value in _as_stored(given).items():
        current = _as_stored({name: getattr(stored, name)})[name]
        if value == last.get(name, ...) or is_placeholder(value) or (name, value) == ("shards", 0):
            continue
        if OPTIONS[name].change != "never":
            asked[name] = given[name]
        elif value not in (current, "auto") and not is_placeholder(current):
            raise UsageError(
                f"{name} cannot change on resume: the run has {getattr(stored, name)!r}, and "
                f"{given[name]!r} was given. Leave it out, or start a new run."
            )
    return asked


def _as_stored(options: dict[str, Any]) -> dict[str, Any]:
    """As given.json holds them, so that values from a file, a flag or Python compare equal."""
    plain = json.loads(json.dumps(storable(options)))
    return encode(plain, {})
