"""The `ppo-mpi` command."""

import sys
from collections.abc import Sequence
from importlib import import_module

from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.config.options import VERSION

COMMANDS = (
    "train",
    "sweep",
    "control",
    "evaluate",
    "export",
    "compare",
    "plot",
    "replay",
    "doctor",
)


def _dispatch(words: Sequence[str]) -> int:
    parser = Parser("", "Each command has its own --help.", usage="ppo-mpi COMMAND [...]")
    parser.add_argument("--version", action="version", version=f"ppo_mpi {VERSION}")
    parser.add_argument("command", choices=COMMANDS)
    if not words:
        parser.error(f"name a command: {', '.join(COMMANDS)}")
    command = parser.parse_args(words[:1]).command
    return import_module(f"ppo_mpi.{command}").main(words[1:])


def main() -> int:
    return run_command(_dispatch)


if __name__ == "__main__":
    sys.exit(main())
