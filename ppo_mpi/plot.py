"""Draw return, losses, batch size and speed of runs, finished or live."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ppo_mpi.base.messages import inert
from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.parallel.process import launcher_rank


def main(words: Sequence[str]) -> int:
    parser = Parser("plot", __doc__)
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="runs, or folders of them"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", required=True, help=".png, .svg, .pdf")
    parser.add_argument("--columns", nargs="+", default=[], metavar="NAME", help="a panel for each")
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--separate", action="store_true", help="a line for each seed, not a band")
    seeds.add_argument("--interval", action="store_true", help="shade the mean's 95%% interval")
    parser.add_argument("--title", help="by default, the environments")
    flags = parser.parse_intermixed_args(words)
    if launcher_rank() != 0:
        return 0

    from ppo_mpi.tools.curves import check_column, group_runs, read_runs
    from ppo_mpi.tools.figure import check_figure, write_figure

    check_figure(flags.out)
    runs = read_runs(flags.runs)
    columns = " ".join(flags.columns).replace(",", " ").split()
    for name in columns:
        check_column(name, runs)
    groups = group_runs(runs, flags.separate)
    if flags.interval and any(len(group.runs) == 1 for group in groups):
        print("warning: a setting with one seed has no interval.", file=sys.stderr)
    choices = {"title": flags.title, "columns": columns, "interval": flags.interval}
    if not write_figure(groups, flags.out, **choices):
        print("warning: the font lacks a character of a label; .svg keeps it.", file=sys.stderr)
    print(inert(f"Wrote {flags.out}: {'; '.join(group.label for group in groups)}"))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
