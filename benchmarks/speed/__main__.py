"""Time ppo_mpi and its peers in turn, on the same two cores, and print Markdown tables.

Rates are env steps a second in whole training, after the first iteration. The status is 1 if a
run failed or two sides took different gradient steps per env step; a missed target leaves it 0.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.speed.comparisons import COMPARISONS, GROUPS, Peer
from benchmarks.speed.machine import pin_cores, versions
from benchmarks.speed.report import judge, markdown, raw_figures
from benchmarks.speed.rounds import run_rounds
from ppo_mpi.tasks.backends import cpu_lacks_bfloat16


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="NAME", help=f"any of {', '.join(GROUPS)} (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also store the raw figures")
    parser.add_argument(
        "--probe",
        choices=("once", "again", "never"),
        default="once",
        help="when to search for the peers' best settings; never takes those that usually win",
    )
    parser.add_argument("--list", action="store_true", help="name the comparisons and run nothing")
    args = parser.parse_args()
    for group in args.groups:
        if group not in GROUPS:
            parser.error(f"unknown name {group!r}; choose from {', '.join(GROUPS)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {args.rounds}")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json needs a file in an existing folder, not {args.json}")
    return args


def main() -> int:
    args = parse_args()
    comparisons = [c for c in COMPARISONS if c.group in (args.groups or GROUPS)]
    if args.list:
        for c in comparisons:
            print(f"{c.group:8} {c.run.workload.name}: {c.label}")
        return 0

    emulated = [c for c in comparisons if "bf16" in c.run.flags and cpu_lacks_bfloat16()]
    comparisons = [c for c in comparisons if c not in emulated]
    machine = pin_cores()
    results = run_rounds(comparisons, args.rounds, machine, probe=args.probe)
    programs = {run.label if isinstance(run, Peer) else "ppo_mpi" for run in results.measured}
    used = {name: version for p in sorted(programs) for name, version in versions(p).items()}
    print(f"{machine}. Interleaved rounds: {args.rounds}.")
    print(", ".join(f"{name} {version}" for name, version in sorted(used.items())), end="\n\n")
    print(markdown(results))
    for c in emulated:
        print(f"\nNot measured, as this CPU has no bfloat16 instructions: {c.group}: {c.label}")
    if args.json:
        figures = {"machine": machine, "versions": used} | raw_figures(results)
        args.json.write_text(json.dumps(figures, indent=1) + "\n")
    return int(any(judge(c, results).figure is None for c in results.comparisons))


if __name__ == "__main__":
    sys.exit(main())
