"""What a user has changed in a stored run's config.toml since its checkpoint."""

from pathlib import Path
from typing import Any

from ppo_mpi.base.files import CHANGES, CONFIG, GIVEN, SUMMARY, read_json, read_rows
from ppo_mpi.config.files import config_text, options_in
from ppo_mpi.config.options import Config

# A resume may have changed these unasked.
_DERIVED = {"shards", "num_envs", "backend", "lr_schedule"}


def edited_options(run: Path, text: str, checkpoint: dict[str, Any]) -> dict[str, Any]:
    now, saved = options_in(text, run / CONFIG), checkpoint.get("config_file")
    before = options_in(saved, run / CONFIG) if saved else now | _as_first_written(run, checkpoint)
    return {
        name: value for name, value in now.items() if repr(value) != repr(before.get(name, ...))
    }


def _as_first_written(run: Path, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """For a checkpoint without the file's text: the options whose first value can be told."""
    config, first_given = Config(**checkpoint["config"]), read_json(run / GIVEN)
    unknown = {k for k, v in checkpoint["given"].items() if v != first_given.get(k, ...)}
    unknown |= _DERIVED if read_json(run / SUMMARY).get("resumes", True) else set()
    unknown |= config.schedule.keys() | first_given.get("schedule", {}).keys()
    known = {k: v for k, v in options_in(config_text(config), run).items() if k not in unknown}
    for row, _ in reversed(list(read_rows(run / CHANGES))):
        known = {k: v for k, v in known.items() if k not in row["values"]} | row.get("before", {})
    return {name: value for name, value in known.items() if name not in config.schedule}
