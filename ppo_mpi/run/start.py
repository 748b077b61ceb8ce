"""Work out, on rank 0, what a job starts from: new options, or a stored run and overrides."""

import json
import math
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ppo_mpi.base.encoding import encode
from ppo_mpi.base.files import (
    CHANGES,
    CONFIG,
    GIVEN,
    METRICS,
    SUMMARY,
    check_format,
    holds_run,
    read_json,
    read_rows,
    read_text,
)
from ppo_mpi.base.messages import Console, log
from ppo_mpi.base.objects import unpacked
from ppo_mpi.config.binding import with_hooks_built
from ppo_mpi.config.effects import changing
from ppo_mpi.config.files import config_text, read_config, read_given, storable
from ppo_mpi.config.naming import is_placeholder
from ppo_mpi.config.options import LIMITS, LIVE_OPTIONS, OPTIONS, Config
from ppo_mpi.config.plan import for_evaluation, plan_for, with_decay_ended
from ppo_mpi.config.resolve import (
    check_config,
    check_schedule,
    defaults_for,
    fit_shards,
    implied_evaluations,
    resolve,
)
from ppo_mpi.config.schedule import scheduled_values
from ppo_mpi.config.sharing import check_secrets, revealed, shareable, with_other_secrets
from ppo_mpi.config.trust import Origin, note_as_own
from ppo_mpi.config.values import flag_of, option_name, read_options
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import POLICY_FIELDS, RunState
from ppo_mpi.parallel.world import World
from ppo_mpi.run import checkpoints
from ppo_mpi.run.best import held_out_digest, keep_best_policy
from ppo_mpi.run.changes import ChangesState, live_values, position_of, script_for, split_record
from ppo_mpi.run.edits import edited_options
from ppo_mpi.run.failures import DEBUG_VARIABLE, DIVERGED, IN_ROLLOUT, IN_UPDATE
from ppo_mpi.run.folder import RunFolder, check_free
from ppo_mpi.run.overwrite import check_not_needed, move_aside
from ppo_mpi.tasks.gym.adapters import with_built_env
from ppo_mpi.tasks.task import Task
from ppo_mpi.tasks.warm_start import with_inherited

Row = dict[str, Any]
_PYTHON_OBJECTS = [n for n, o in OPTIONS.items() if o.kind in ("callable", "callables", "table")]


@dataclass
class RunStart:
    config: Config
    # The value last given for each option, over all of this run's jobs.
    given: Row
    steering: ChangesState
    # None until a run that was given no `out` gets its folder.
    out: Path | None
    # Of a new run: the recipe's choices, which the task fits to its spaces.
    chosen: Row = field(default_factory=dict)
    # The stored run that this job continues, and the checkpoint that it starts from.
    source: Path | None = None
    origin: Origin | None = None
    checkpoint_path: Path | None = None
    checkpoint: Row | None = None
    # What `_progress_of` said as the run was read, which was before its lock was taken.
    progress: Any = None
    held_changes: list[Row] = field(default_factory=list)
    lost_changes: list[Row] = field(default_factory=list)
    # Options that this job changes. Live ones are not yet in `config`: they go through the plan.
    overrides: Row = field(default_factory=dict)
    resharded: bool = False
    # A copy, and options that differ from the checkpoint's, are stored before anything else.
    must_save: bool = False
    # Set where `auto` picks the backend again.
    backend_before: str | None = None
    resumes: list[Row] = field(default_factory=list)
    # The gradient steps behind the policy files that an earlier job left.
    policy_grad_steps: int = 0
    # The text of the run's config.toml. A checkpoint holds it, so that a resume can tell an edit.
    config_file: str | None = None
    # The env step of a resume that changes the task on which the best policy is picked.
    rescored_at: int | None = None

    def run_state(self) -> RunState:
        task = held_out_digest(self.config)
        if self.checkpoint is None:
            return RunState(plan_for(self.config), best_is_on=task)
        state = RunState.from_dict(self.checkpoint["run"], plan_for(self.config))
        state.generation += self.resharded
        state.user_state = unpacked(state.user_state)
        evaluated = bool(self.checkpoint["config"].get("eval_every"))
        if evaluated != bool(self.config.eval_every) and state.best_return is not None:
            state.best_return = -math.inf  # returns of training and of evaluation do not compare
        if state.best_is_on != task and state.best_return is not None:
            state.best_return, self.rescored_at = -math.inf, state.env_steps
        state.best_is_on = task
        return state

    def build_task(self, state: RunState, world: World) -> Task:
        """Collective."""
        arguments = with_hooks_built(self.config), state, world
        if self.config.lm:
            from ppo_mpi.tasks.text.task import TextTask

            return TextTask(*arguments)
        from ppo_mpi.tasks.gym.factory import IsSimulator, SeveralAgents
        from ppo_mpi.tasks.gym.task import EnvTask

        given = None if self.source else self.given
        try:  # only making the environment tells
            return EnvTask(*arguments, given, self.chosen)
        except (IsSimulator, SeveralAgents) as other:
            has_agents = isinstance(other, SeveralAgents)
        if has_agents:
            from ppo_mpi.tasks.agents.task import AgentsTask

            return AgentsTask(*arguments, self.chosen, self.origin)
        from ppo_mpi.tasks.tensors.task import SimulatorTask

        return SimulatorTask(*arguments, given, self.chosen, self.resharded)

    def prepare(self, folder: RunFolder, config: Config, iteration: int) -> None:
        """On rank 0: make the folder hold the run as it stood after `iteration`."""
        self.config_file = self.config_file or config_text(config)
        if self.source is None:
            if config.overwrite and holds_run(folder.path):
                check_not_needed(folder.path, config)
                move_aside(folder.path, config)
            check_free(folder.path)
        elif self.source != self.out:
            folder.copy_run(self.source)
        elif _progress_of(self.source) != self.progress:
            raise UsageError(f"Another job wrote to {self.source} meanwhile. Resume it again.")
        else:
            checkpoints.tidy(folder.path, self.checkpoint_path)
        folder.write_options(self.config_file, shareable(self.given))
        for options in config, for_evaluation(config):  # as a failed evaluation's episode has them
            note_as_own(storable(options), folder.path)
        if self.rescored_at is not None:
            keep_best_policy(folder.path, self.rescored_at)
        folder.rewind(iteration, self.held_changes + self.lost_changes)


def start_run(typed: Row, world: World, console: Console, ranks: int = 0) -> RunStart:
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
    world.together(lambda: check_secrets(storable(shared.config)))
    return shared


def _progress_of(run: Path) -> tuple[list[Path], int]:
    """It differs once a job has stored anything that a resume starts from."""
    size = (run / CHANGES).stat().st_size if (run / CHANGES).exists() else 0
    return checkpoints.list_checkpoints(run), size


def _open(keywords: Row, ranks: int, console: Console) -> RunStart:
    given = read_given(keywords)
    if debugged := os.environ.get(DEBUG_VARIABLE):
        given |= {"resume": debugged, "scratch": True, "overwrite": False}
    console.quiet = given.get("quiet", False)
    out = Path(given["out"]) if given.get("out") else None
    if given.get("resume") and given.get("overwrite"):
        raise UsageError("overwrite starts a new run, and resume continues one. Give one of them.")
    if given.get("resume"):
        source = Path(given["resume"])
        in_place = not given.get("scratch") and (out is None or out.resolve() == source.resolve())
        if holds_run(source):
            out = source if in_place else None if given.get("scratch") else out
            if out and not in_place:
                check_free(out)
            return _continue(source, out, given, ranks, console)
        if not (in_place and any(given.get(name) for name in ("env", "lm", "config"))):
            raise UsageError(
                f"There is no run in {source}. Check the path; to start one there, "
                "also give --env, --lm or --config."
            )
        log.info(f"There is no run in {source} yet, so a new one starts there.")
        out = source
    elif given.get("scratch"):
        raise UsageError("scratch continues a run in a copy. Name the run with --resume.")
    elif given.get("force"):
        raise UsageError("force settles a resume's options. Name the run with --resume.")
    options = with_inherited(given)
    config, chosen = resolve(options, ranks), defaults_for(options)[2]
    if out and config.overwrite and holds_run(out):
        check_not_needed(out, config)
    elif out:
        check_free(out)
    return RunStart(config, as_stored(given), ChangesState(script=script_for(config)), out, chosen)


def _continue(source: Path, out: Path | None, given: Row, ranks: int, console: Console) -> RunStart:
    summary = read_json(source / SUMMARY)
    check_format(summary.get("format"), source)
    progress, saved = _progress_of(source), _what_is_saved(source, summary)
    path, checkpoint = checkpoints.read_latest(source) or (None, None)
    if checkpoint:
        _check_known(checkpoint, path)
        stored, last_given = Config(**checkpoint["config"]), checkpoint["given"]
        steering = ChangesState(**checkpoint["steering"])
    elif saved["checkpoint_iteration"] is not None:
        raise UsageError(
            f"The checkpoints of {source} are gone, and starting over would replace its trained "
            f"policy and its logs. Restore them, or start a new run with "
            f"--warm-start {str(source)!r}."
        )
    else:
        stored, last_given = Config(**read_config(source / CONFIG)), read_json(source / GIVEN)
        steering = ChangesState(script=script_for(stored))
    console.quiet = given.get("quiet", stored.quiet)
    as_written, last_given = storable(stored), revealed(last_given)
    stored = replace(stored, **revealed(as_written))
    epochs_done = checkpoint["run"]["epoch"] if checkpoint else 0
    held, lost = split_record(source, epochs_done)
    for row in *lost, *steering.script:  # no other value may come in behind the check for code
        for name in row["values"].keys() - LIVE_OPTIONS:
            raise UsageError(f"{source} records a live change of {name}, which cannot be made.")
    suspects: list[Row] = []
    # A scratch copy is made to meet the failure again, and a repeated record is asked for.
    if not (given.get("scratch") or stored.replay_changes):
        lost, suspects = _split_suspects(lost, summary, given)
    stored = _without_suspects(suspects, stored, steering, epochs_done)

    renewed = live_values(suspects).keys() | _forced_options(given)
    last_given = {name: value for name, value in last_given.items() if name not in renewed}
    text = read_text(source / CONFIG) if (source / CONFIG).exists() else None
    edits = edited_options(source, text, checkpoint) if text and checkpoint else {}
    stored = replace(stored, **with_other_secrets(as_written, edits | storable(given)))
    try:
        edits = _newly_given(edits, {}, stored, "Undo that edit")
    except UsageError as error:
        raise UsageError(f"{source / CONFIG} was edited. {error}") from None
    asked = edits | _newly_given(given, last_given, stored)
    _name_losing_flags(given, asked, live_values(held + lost))
    # A job after this checkpoint may have been given the same value; it then keeps its moment.
    recorded = {k: v for row in lost if row["source"] == "resume" for k, v in row["values"].items()}
    new = {name: value for name, value in asked.items() if value != recorded.get(name, ...)}
    lost = _not_overruled(lost, new)
    # A value ends its schedule, even the present one; but not beside a schedule that it begins.
    moving = stored.schedule.keys() - set(steering.unscheduled)
    starts = scheduled_values(given.get("schedule", {}), 0)
    overrides = {
        name: value
        for name, value in new.items()
        if (value != getattr(stored, name) or name in moving) and value != starts.get(name, ...)
    }
    overrides = with_decay_ended(overrides, stored)
    if overrides.keys() & {"eval_env", "eval_env_kwargs"} and not stored.eval_every:
        overrides |= implied_evaluations(replace(stored, **overrides), last_given | given | asked)
    live = {name: value for name, value in overrides.items() if name in LIVE_OPTIONS}
    config = replace(stored, **{k: v for k, v in overrides.items() if k not in live})
    named = [name for name, value in storable(given).items() if value == getattr(config, name)]
    origin = Origin.of(source, given.get("trust", False))
    origin.check(storable(config), named, edited=edits)
    if "batch_schedule" in overrides:
        steering.schedule_points_passed = 0
    if "schedule" in overrides:
        steering.unscheduled = []
        if "lr" in config.schedule and "lr_schedule" not in last_given | given | asked:
            config = replace(config, lr_schedule="constant")  # a preset's choice gives way

    # Only from the kernels: a run that has gone to torch keeps its bits by staying there.
    is_auto = (last_given | given | asked).get("backend", "auto") == "auto"
    if picks_again := is_auto and stored.backend == "fused":
        config = replace(config, backend="auto")
    if "shards" not in asked and ranks > config.shards:
        raise UsageError(
            f"The run has {config.shards} shard(s), which are too few for {ranks} ranks. Go on "
            f"exactly with fewer ranks, or change its random streams with --shards {ranks}."
        )
    if config.shards > config.num_envs and "num_envs" in live:
        config = replace(config, num_envs=live["num_envs"])
    config = fit_shards(config, given | asked, ranks)
    curves = dict(config.schedule)
    if "lr" in steering.unscheduled or not overrides.keys() & {"schedule", "lr_schedule"}:
        curves.pop("lr", None)  # a live change may have put an lr_schedule in its place
    config = changing(config, overrides, given.get("allow_unused", ()))
    check_config(replace(config, schedule=curves, **live))
    # Only a new one: the stored schedule's passed points need no longer fit.
    if overrides.keys() & {"batch_schedule", "schedule"}:
        check_schedule(replace(config, **live))
    for name in sorted(overrides.keys() - live.keys()):
        log.info(f"{name} changes from {getattr(stored, name)} to {overrides[name]}.")
    if resharded := config.shards != stored.shards:
        log.warning(
            f"Re-sharding from {stored.shards} to {config.shards} shards: the random streams "
            "change, episodes begin anew and stored experience is dropped. Weights, optimiser, "
            "normalisers and counters go on."
        )
    return RunStart(
        replace(config, scratch=given.get("scratch", False)),
        last_given | as_stored(given),
        steering,
        out,
        source=source,
        origin=origin,
        checkpoint_path=path,
        checkpoint=checkpoint,
        progress=progress,
        held_changes=held,
        lost_changes=lost,
        overrides=overrides,
        resharded=resharded,
        must_save=bool(out != source or overrides or resharded or suspects),
        backend_before=stored.backend if picks_again else None,
        resumes=summary.get("resumes", []),
        policy_grad_steps=saved["policy_grad_steps"],
        config_file=text,
    )


def _what_is_saved(run: Path, summary: Row) -> Row:
    """A summary's `saved`. Older runs have it in a file of its own, or only their logs to tell."""
    if "saved" in summary:
        return dict(summary["saved"])
    if not (older := read_json(run / ".saved.json")):
        has_ended = summary.get("status") in ("finished", "stopped")
        steps = (row.get("grad_steps", 0) for row, _ in read_rows(run / METRICS))
        older = {
            "checkpointed": has_ended and summary.get("reason") != "a second SIGINT",
            "policy_grad_steps": max(steps, default=0),
        }
    return older | {"checkpoint_iteration": 0 if older["checkpointed"] else None}


def _check_known(checkpoint: Row, path: Path | None) -> None:
    """Options and state fields are added without a new format, but cannot be ignored."""
    for part, record in ("config", Config), ("run", RunState), ("steering", ChangesState):
        known = [item.name for item in fields(record)] + (POLICY_FIELDS if part == "run" else [])
        if unknown := sorted(checkpoint[part].keys() - known):
            raise UsageError(
                f"{path} comes from a newer version of ppo_mpi: this one does not know "
                f"{', '.join(unknown)}. Upgrade ppo_mpi."
            )


def _split_suspects(lost: list[Row], summary: Row, given: Row) -> tuple[list[Row], list[Row]]:
    """The changes to apply again, and those that the last job failed after."""
    if "suspect_after" not in summary:
        return lost, []
    stage = summary["failed_in"]

    def is_suspect(row: Row, name: str) -> bool:
        if name in LIMITS or given.get(name, ...) == row["values"][name]:
            return False
        if row["source"] == "control" or stage in (IN_UPDATE, DIVERGED):
            return True
        # What a script or a flag asks for is part of the result, which other faults must not alter.
        return stage == IN_ROLLOUT and name in ("num_envs", "rollout_steps")

    # A request is dropped whole, since its values may fit only together.
    late = (row for row in lost if row["iteration"] > summary["suspect_after"])
    suspects = [row for row in late if any(is_suspect(row, name) for name in row["values"])]
    return [row for row in lost if row not in suspects], suspects


def _without_suspects(
    suspects: list[Row], stored: Config, steering: ChangesState, epochs_done: int
) -> Config:
    """The checkpoint's config, less the suspect changes of its own boundary."""
    for row in reversed(suspects):
        if position_of(row) == (epochs_done + 1, False):
            stored = replace(stored, **row.get("before", {}))
            steering.unscheduled = [n for n in steering.unscheduled if n not in row["values"]]
    if values := live_values(suspects):
        flags = " ".join(f"{flag_of(name)} {value}" for name, value in values.items())
        log.warning(
            f"The run failed after {', '.join(f'{k}={v}' for k, v in values.items())} was set, so "
            f"it goes on without that change. To make it again, resume with {flags}."
        )
    return stored


def _forced_options(given: Row) -> set[str]:
    names = set(map(option_name, given.get("force", ())))
    for name in sorted(names - given.keys()):
        raise UsageError(f"force names {name}, but gives it no value. Pass {flag_of(name)} too.")
    return names


def _name_losing_flags(given: Row, asked: Row, live: Row) -> None:
    for name, value in live.items():
        if name not in asked and given.get(name, value) != value:
            log.warning(
                f"{name}={given[name]} is what this run was given before, so the live change to "
                f"{value} stays. To go back to {given[name]}, add --force {name}."
            )


def _not_overruled(changes: list[Row], new: Row) -> list[Row]:
    """Recorded changes, less those that would undo a value that this job was given."""
    rows = (
        row | {"values": {k: v for k, v in row["values"].items() if new.get(k, v) == v}}
        for row in changes
    )
    return [row for row in rows if row["values"]]


def _newly_given(given: Row, last: Row, stored: Config, remedy: str = "Leave it out") -> Row:
    """The options that differ from the value last given for them. Unsafe ones are refused."""
    asked = {}
    for name, value in as_stored(given).items():
        current = as_stored({name: getattr(stored, name)})[name]
        if value == last.get(name, ...) or (name, value) == ("shards", 0):
            continue
        if (name, value, current) == ("preset", "textbook", None) and not stored.unit_free:
            continue  # version 0.1.0 stored plain PPO as no preset
        if is_placeholder(value) and is_placeholder(current):
            continue
        if OPTIONS[name].change != "never":
            asked[name] = given[name]
        elif value != "auto" and not _may_be_the_same(value, current):
            raise UsageError(
                f"{name} cannot change on resume: the run has {getattr(stored, name)!r}, and "
                f"{given[name]!r} was given. {remedy}, or start a new run."
            )
    return asked


def _may_be_the_same(given: Any, stored: Any) -> bool:
    """A function that has no name to be imported by must be taken on trust when it comes again."""
    if isinstance(given, list) and isinstance(stored, list):
        return len(given) == len(stored) and all(map(_may_be_the_same, given, stored))
    if is_placeholder(given) and isinstance(stored, str) and ":" in stored:
        return bool(given.endswith(f" {stored.partition(':')[2]}>"))  # its module is now the script
    return bool(given == stored) or (is_placeholder(stored) and given is not None)


def as_stored(options: Row) -> Row:
    """As given.json holds them, so that values from a file, a flag or Python compare equal."""
    plain = json.loads(json.dumps(storable(options)))
    return encode(plain, {})
