"""Rank 0 turns requests, schedules and the controller into the next plan, and records each change.

The record is changes.jsonl. A resume makes the changes after its checkpoint again from there.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ppo_mpi.base.files import CHANGES, read_rows, read_text
from ppo_mpi.base.messages import log
from ppo_mpi.config.effects import changing, check_effects
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.config.plan import (
    broken_assumptions,
    check_plan,
    padding_notice,
    plan_for,
    plan_values,
    rounding_notice,
    with_decay_ended,
)
from ppo_mpi.config.schedule import batch_sizes_passed, scheduled_values
from ppo_mpi.config.values import read_live_values
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.adaptive import PATIENCE, next_batch_size
from ppo_mpi.learn.state import NoiseEstimate

Row = dict[str, Any]
# Changes from these sources follow from the config, so a resumed run derives them again.
DERIVED_SOURCES = ("schedule", "auto")


@dataclass(frozen=True)
class Boundary:
    """The moment before an epoch. An iteration has one more, before its rollout."""

    epoch: int
    iteration: int
    env_steps: int
    before_rollout: bool

    @property
    def position(self) -> tuple[int, bool]:
        return self.epoch, not self.before_rollout


@dataclass(frozen=True)
class Request:
    values: dict[str, Any]
    source: str
    reply: Callable[[dict[str, Any]], None] = lambda answer: None
    in_record: bool = False


@dataclass
class ChangesState:
    schedule_points_passed: int = 0
    auto_is_off: bool = False
    measurements_at_last_move: int = 0
    # Options of `schedule` that were set explicitly since, and so no longer follow it.
    unscheduled: list[str] = field(default_factory=list)
    # Recorded changes still ahead, of another run that this one repeats.
    script: list[dict[str, Any]] = field(default_factory=list)


def position_of(row: dict[str, Any]) -> tuple[int, bool]:
    return row["epoch"], not row["before_rollout"]


class Changes:
    """`config` has the values as they were asked for, and `plan` those that follow from them."""

    def __init__(
        self,
        config: Config,
        state: ChangesState,
        lost_changes: Iterable[dict[str, Any]],
        *,
        check_memory: Callable[[Config], None],
        record: Callable[[Row], None],
        publish: Callable[[Row], None],
    ) -> None:
        """`lost_changes` are this run's recorded changes that came after its checkpoint."""
        self.state, self._lost = state, list(lost_changes)
        self._waiting: list[Request] = []
        self._curves_were_refused = False
        self._check_memory, self._record, self._publish = check_memory, record, publish
        self._adopt(config, plan_for(config))
        self._explain()

    def ask(self, request: Request) -> None:
        self._waiting.append(request)

    def waiting_values(self) -> dict[str, Any]:
        return {key: value for request in self._waiting for key, value in request.values.items()}

    def decide(self, at: Boundary, noise: NoiseEstimate) -> Config:
        """Apply all that is due at this boundary. Explicit requests come last, so they win."""
        if at.before_rollout and self.config.schedule:
            self._follow_curves(at)
        if at.before_rollout or self.config.batch_scaling == "none":
            self._follow_schedule(at)
        if at.before_rollout and not self._size_is_about_to_be_set(at):
            self._follow_noise(at, noise)
        self._repeat_record(at)
        # Requests keep their order: once one waits for the rollout, so do later ones for its keys.
        together, waiting, self._waiting = self.waiting_values(), self._waiting, []
        for request in waiting:
            blocked = request.values.keys() & self.waiting_values().keys()
            if at.before_rollout or not (blocked or self._needs_new_rollout(request.values)):
                self._apply(request, at, together)
            else:
                self._waiting.append(request)
        return self.plan

    def refuse_waiting(self, reason: str) -> None:
        for request in self._waiting:
            request.reply({"refused": reason})
        self._waiting = []

    def _needs_new_rollout(self, values: dict[str, Any]) -> bool:
        if any(OPTIONS[name].change == "iteration" for name in values):
            return True
        if "batch_size" not in values:
            return False
        # A batch may be too large for this rollout and yet fit the one already asked for.
        grows = {"num_envs", "rollout_steps"} & self.waiting_values().keys()
        rollout = self.plan.num_envs * self.plan.rollout_steps
        too_large = values["batch_size"] > rollout * self.config.replay_iterations
        return self.config.batch_scaling == "invariant" or bool(grows and too_large)

    def _follow_schedule(self, at: Boundary) -> None:
        passed = batch_sizes_passed(self.config, at.env_steps)
        if len(passed) > self.state.schedule_points_passed:
            self.state.schedule_points_passed = len(passed)
            self._apply(Request({"batch_size": passed[-1]}, "schedule"), at)

    def _follow_curves(self, at: Boundary) -> None:
        """These move at every iteration, so they are logged as columns and not as changes."""
        due = scheduled_values(self.config.schedule, at.env_steps)
        values: dict[str, Any] = {k: v for k, v in due.items() if k not in self.state.unscheduled}
        config = replace(self.config, **values)
        if all(value == getattr(self.config, name) for name, value in values.items()):
            return
        try:
            self._adopt(config, self._checked(config))
        except UsageError as error:
            if not self._curves_were_refused:
                log.warning(f"The schedule stays where it is while its values are refused. {error}")
            self._curves_were_refused = True

    def _size_is_about_to_be_set(self, at: Boundary) -> bool:
        """If the controller moved to that size first, the request would not turn it off."""
        rows = (*self.state.script, *self._lost) if self.config.batch_auto else ()
        due = [row["values"] for row in rows if position_of(row) <= at.position]
        for values in *due, *(request.values for request in self._waiting):
            if values.get("batch_size", self.config.batch_size) != self.config.batch_size:
                with suppress(UsageError):
                    self._checked(replace(self.config, **values))
                    return True
        return False

    def _follow_noise(self, at: Boundary, noise: NoiseEstimate) -> None:
        fresh = noise.measurements - self.state.measurements_at_last_move
        if not self.config.batch_auto or self.state.auto_is_off or fresh < PATIENCE:
            return
        size = next_batch_size(self.config, noise)
        if size != self.config.batch_size:
            self.state.measurements_at_last_move = noise.measurements
            self._apply(Request({"batch_size": size}, "auto"), at)

    def _repeat_record(self, at: Boundary) -> None:
        # A resumed run has already recorded the part of its script that followed its checkpoint.
        for rows in self.state.script, self._lost:
            while rows and position_of(rows[0]) <= at.position:
                if self._needs_new_rollout(rows[0]["values"]) and not at.before_rollout:
                    break
                in_record = any(_is_record_of(lost, rows[0], at) for lost in self._lost)
                row = rows.pop(0)
                self._apply(Request(row["values"], row["source"], in_record=in_record), at)

    def _apply(self, request: Request, at: Boundary, together: Row | None = None) -> None:
        """A new request comes `together` with others, which may be what gives it an effect."""
        scheduled = self.config.schedule.keys() - set(self.state.unscheduled)
        values = {
            k: v
            for k, v in request.values.items()
            if v != getattr(self.config, k) or k in scheduled
        }
        if not values:
            request.reply({"epoch": at.epoch, "changed": ""})
            return
        values = with_decay_ended(values, self.config)
        config = replace(self.config, **values)
        try:
            lr_is_scheduled = "lr" in scheduled and "lr" not in values
            if lr_is_scheduled and values.get("lr_schedule", "constant") != "constant":
                raise UsageError("lr follows a schedule. Set lr as well, which ends that.")
            if together and request.source != "resume":
                check_effects(changing(replace(config, **together), values))
            plan = self._checked(config)
        except UsageError as error:
            asked = ", ".join(f"{name}={value}" for name, value in values.items())
            log.warning(f"Refused {asked} ({request.source}); the run goes on. {error}")
            request.reply({"refused": str(error)})
            return
        changed = _describe_change(self.plan, plan, config, values)
        before = {name: getattr(self.config, name) for name in values}
        self._adopt(config, plan)
        if changed or not values.keys() <= scheduled:
            log.info(f"From epoch {at.epoch} ({request.source}): {changed}")
        if "batch_size" in values and request.source not in DERIVED_SOURCES:
            if config.batch_auto and not self.state.auto_is_off:
                log.info("The batch size was set explicitly, so batch_auto is now off.")
            self.state.auto_is_off = True
        for name in sorted(values.keys() & scheduled):
            log.info(f"{name} was set explicitly, so it no longer follows its schedule.")
            self.state.unscheduled.append(name)
        self._explain()
        if not request.in_record:
            self._record(
                asdict(at) | {"source": request.source, "values": values, "before": before}
            )
        request.reply({"epoch": at.epoch, "changed": changed})

    def _adopt(self, config: Config, plan: Config) -> None:
        self.config, self.plan = config, plan
        self._publish(plan_values(plan))  # before any reply, so that `status` never lags behind it

    def _checked(self, config: Config) -> Config:
        plan = plan_for(config)
        check_plan(plan)
        self._check_memory(plan)
        return plan

    def _explain(self) -> None:
        config, plan = self.config, self.plan
        sizes = rounding_notice(plan.batch_size, config), padding_notice(plan.rollout_steps, config)
        for warning in broken_assumptions(config), *sizes:
            if warning:
                log.warning(warning)


def _is_record_of(recorded: dict[str, Any], row: dict[str, Any], at: Boundary) -> bool:
    return (
        position_of(recorded) <= at.position and recorded["values"].items() <= row["values"].items()
    )


def _describe_change(old: Config, new: Config, config: Config, asked: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        return f"{value:.6g}" if isinstance(value, float) else str(value).lower()

    unused = config.inert_options()
    return ", ".join(
        f"{name} {text(before)} -> {text(getattr(new, name))}"
        for name, before in sorted(plan_values(old).items(), key=lambda item: item[0] not in asked)
        if before != getattr(new, name) and (name in asked or name not in unused)
    )


def script_for(config: Config) -> list[Row]:
    """The changes that a new run is asked to repeat, in order."""
    if not config.replay_changes:
        return []
    path = Path(config.replay_changes)
    path = path / CHANGES if path.is_dir() else path
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            rows += [_checked_row(json.loads(line))] if line.strip() else []
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise UsageError(
                f"{path}, line {number}, is not a recorded change ({error}). A line looks like "
                '{"epoch": 9, "before_rollout": true, "values": {"batch_size": 1024}}.'
            ) from None
    # The run's own schedule or controller makes those changes again.
    own = DERIVED_SOURCES if config.batch_schedule or config.batch_auto else ()
    return sorted((row for row in rows if row["source"] not in own), key=position_of)


def split_record(run: Path, epochs_done: int) -> tuple[list[Row], list[Row]]:
    """The recorded changes that a checkpoint already holds, and those to apply again.

    Changes at the checkpoint's own boundary are in the second list; applying one twice is harmless.
    """
    rows = sorted((row for row, _ in read_rows(run / CHANGES)), key=position_of)
    boundary = epochs_done + 1, False
    held = [r for r in rows if position_of(r) < boundary]
    later = rows[len(held) :]
    held += [r for r in later if r["source"] in DERIVED_SOURCES and position_of(r) == boundary]
    return held, [row for row in later if row["source"] not in DERIVED_SOURCES]


def live_values(rows: list[Row]) -> dict[str, Any]:
    """The value that each option was last set to on request."""
    asked = (row for row in rows if row["source"] not in DERIVED_SOURCES)
    return {name: value for row in asked for name, value in row["values"].items()}


def _checked_row(row: Row) -> Row:
    return {
        "epoch": int(row["epoch"]),
        "before_rollout": bool(row.get("before_rollout", False)),
        "source": str(row.get("source", "replay")),
        "values": read_live_values(row["values"]),
    }
