"""Compare settings over their seeds: mean, interquartile mean, intervals, and who beats whom."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ppo_mpi.base.messages import show
from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.config.values import read_count
from ppo_mpi.parallel.process import launcher_rank


def main(words: Sequence[str]) -> int:
    parser = Parser("compare", __doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="runs, or folders of them")
    add("--column", default="episode_return", metavar="NAME", help="the score (episode_return)")
    add("--at", metavar="STEPS", help="score each run at this env step, not at its end")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--format", choices=("table", "markdown", "latex", "csv", "json"), type=str.lower)
    add("--json", dest="format", action="store_const", const="json", help="as --format json")
    flags = parser.parse_intermixed_args(words)
    at = None if flags.at is None else read_count("--at", flags.at)
    if launcher_rank() != 0:
        return 0

    from ppo_mpi.tools.comparison import compare_runs
    from ppo_mpi.tools.curves import read_runs
    from ppo_mpi.tools.tables import FORMATS

    settings = compare_runs(read_runs(flags.runs), flags.column, at)
    show(FORMATS[flags.format or "table"](settings), sys.stdout)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
