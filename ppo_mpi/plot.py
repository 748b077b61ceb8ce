"""Draw return, losses, batch size and speed of runs, finished or live."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ppo_mpi.cli.command import Parser, run_command
from ppo_mpi.parallel.launcher import launcher_rank
from ppo_mpi.parallel.printing import inert


def main(words: Sequence[str]) -> int:
    parser = Parser("plot", __doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="run folders")
    parser.add_argument("--out", type=Path, metavar="FILE", required=True, help=".png, .svg, .pdf")
    parser.add_argument("--separate", action="store_true", help="a line for each seed, not a band")
    parser.add_argument("--title", help="by default, the environments")
    flags = parser.parse_intermixed_args(words)
    if launcher_rank() != 0:
        return 0

    from ppo_mpi.results.curves import group_runs, read_run
    from ppo_mpi.results.figure import check_figure, write_figure

    check_figure(flags.out)
    paths = {path.resolve(): path for path in flags.runs}.values()
    groups = group_runs([read_run(path) for path in paths], flags.separate)
    if not write_figure(groups, flags.out, flags.title):
        print("warning: the font lacks a character of a label; .svg keeps it.", file=sys.stderr)
    print(inert(f"Wrote {flags.out}: {'; '.join(group.label for group in groups)}"))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
