"""The record of live changes: changes.jsonl."""

import json
from pathlib import Path
from typing import Any

from ppo_mpi.config import OPTIONS, Config
from ppo_mpi.errors import UsageError
from ppo_mpi.job.steering import DERIVED_SOURCES, position_of
from ppo_mpi.options.textfiles import read_text
from ppo_mpi.options.values import read_live_values
from ppo_mpi.storage.files import read_rows
from ppo_mpi.storage.names import CHANGES

Row = dict[str, Any]
# Where a job failed, as its summary's `failed_in` says. It is null for a callback or a log.
IN_ROLLOUT, IN_UPDATE, DIVERGED = "rollout", "update", "divergence"


def script_for(config: Config) -> list[Row]:
    """The changes that a new run is asked to repeat, in order."""
    if not config.replay_changes:
        return []
    path = Path(config.replay_changes)
    path = path / CHANGES if path.is_dir() else path
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            rows += [_checked(json.loads(line))] if line.strip() else []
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


def split_suspects(lost: list[Row], summary: Row, given: Row) -> tuple[list[Row], list[Row]]:
    """The changes to apply again, and those that the last job failed after."""
    if "suspect_after" not in summary:
        return lost, []
    stage = summary["failed_in"]

    def is_suspect(row: Row, name: str) -> bool:
        if OPTIONS[name].group == "Limits" or given.get(name, ...) == row["values"][name]:
            return False
        if row["source"] == "control" or stage in (IN_UPDATE, DIVERGED):
            return True
        # What a script or a flag asks for is part of the result, which other faults must not alter.
        return stage == IN_ROLLOUT and name in ("num_envs", "rollout_steps")

    # A request is dropped whole, since its values may fit only together.
    late = (row for row in lost if row["iteration"] > summary["suspect_after"])
    suspects = [row for row in late if any(is_suspect(row, name) for name in row["values"])]
    return [row for row in lost if row not in suspects], suspects


def live_values(rows: list[Row]) -> dict[str, Any]:
    """The value that each option was last set to on request."""
    asked = (row for row in rows if row["source"] not in DERIVED_SOURCES)
    return {name: value for row in asked for name, value in row["values"].items()}


def _checked(row: Row) -> Row:
    return {
        "epoch": int(row["epoch"]),
        "before_rollout": bool(row.get("before_rollout", False)),
        "source": str(row.get("source", "replay")),
        "values": read_live_values(row["values"]),
    }
