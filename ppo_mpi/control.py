"""Look at or steer a live run, through files in its folder."""

import sys
from collections.abc import Sequence
from pathlib import Path
from threading import Timer
from typing import Any

from ppo_mpi.base.files import SUMMARY, check_format, holds_run, read_json
from ppo_mpi.base.messages import show
from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.config.options import LIVE_OPTIONS
from ppo_mpi.config.values import read_live_values
from ppo_mpi.errors import UsageError
from ppo_mpi.run.folder import is_alive
from ppo_mpi.run.inbox import published_plan, send

_STATUS_KEYS = (
    "ranks shards backend iteration epoch env_steps grad_steps episode_return noise_scale"
)
_SECONDS_BEFORE_HINT = 5.0
_HINT = "The run is finishing its iteration. `stop --now` falls back on the last checkpoint."


def main(words: Sequence[str]) -> int:
    parser = Parser("control", __doc__, epilog=f"set takes: {', '.join(LIVE_OPTIONS)}.")
    parser.add_argument("run", type=Path, help="the run folder")
    parser.add_argument("action", choices=("status", "checkpoint", "stop", "set"))
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="for set")
    parser.add_argument("--wait", type=float, metavar="SECONDS", help="give up after this long")
    parser.add_argument(
        "--now", action="store_true", help="for stop: drop the work since the last checkpoint"
    )
    flags = parser.parse_intermixed_args(words)
    if flags.wait is not None and not flags.wait >= 0:
        raise UsageError(f"--wait {flags.wait} is not a time. Give the seconds, 0 or more.")
    if flags.now and flags.action != "stop":
        raise UsageError("Only stop takes --now. Leave it out.")
    values = _values(flags.action, flags.settings)
    request = {"command": flags.action, "values": values, "now": flags.now}
    if not holds_run(flags.run):
        raise UsageError(f"There is no run in {flags.run}. Name a run folder.")
    check_format(read_json(flags.run / SUMMARY).get("format"), flags.run)
    if flags.action == "status":
        show(_status(flags.run), sys.stdout)
        return 0
    hint = Timer(_SECONDS_BEFORE_HINT, show, [_HINT, sys.stderr])
    if flags.action == "stop" and not flags.now:
        hint.start()
    try:
        answer = send(flags.run, request, flags.wait)
    finally:
        hint.cancel()
    if "refused" in answer:
        raise UsageError(f"The run refused: {answer['refused']}")
    failed = "gone" in answer or "late" in answer
    show(_outcome(answer, flags.run), sys.stderr if failed else sys.stdout)
    return int(failed)


def _values(action: str, settings: list[str]) -> dict[str, Any]:
    if (action == "set") != bool(settings) or not all("=" in setting for setting in settings):
        raise UsageError("set, and only set, takes NAME=VALUE pairs, as in: set batch_size=1024")
    return read_live_values(dict(setting.split("=", 1) for setting in settings))


def _outcome(answer: dict[str, Any], run: Path) -> str:
    if "gone" in answer:
        status = _status(run).splitlines()[0]
        return f"The run is not alive ({status}). Continue it with --resume, which takes flags too."
    if "late" in answer:
        fate = "was withdrawn" if answer["late"] else "has been taken, and will still take hold"
        return f"The run did not answer in time. The request {fate}."
    if "path" in answer:
        return f"Saved {answer['path']} after epoch {answer['epoch']}."
    if "status" in answer:
        return f"The run {answer['status']} after epoch {answer['epoch']}."
    if answer["changed"]:
        return f"Took hold at epoch {answer['epoch']}: {answer['changed']}"
    return f"Nothing to change: the run already has these values at epoch {answer['epoch']}."


def _status(run: Path) -> str:
    alive, summary = is_alive(run), read_json(run / SUMMARY)
    status = summary.get("status", "running")
    if alive and status != "running":
        status = "running (starting up or closing)"
    elif not alive and status == "running":
        status = "not alive: its job died"
    shown = {key: summary.get(key) for key in [*_STATUS_KEYS.split(), "steps_per_second", "reason"]}
    plan = summary.get("plan", {}) | (published_plan(run) if alive else {})
    plan = {key: value for key, value in plan.items() if key in LIVE_OPTIONS}
    lines = (f"{key}: {value}" for key, value in (shown | plan).items() if value is not None)
    return "\n".join([f"status: {status}", *lines])


if __name__ == "__main__":
    sys.exit(run_command(main))
