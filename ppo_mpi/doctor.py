"""Check MPI, cores, GPUs and extras, and say how to mend what is wrong. It works under mpirun."""

import sys
import textwrap
import time
from collections.abc import Sequence

from ppo_mpi.base.messages import inert
from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.parallel.process import launcher_rank


def main(words: Sequence[str]) -> int:
    Parser("doctor", __doc__, epilog="The exit status is 1 if it finds a problem.").parse_args(
        words
    )
    from ppo_mpi.tools.checkup import examine

    verdicts = []
    for topic, text, verdict, remedy in examine():
        verdicts.append(verdict)
        _say(f"{verdict:8}{topic:10}", text)
        _say(f"{'':8}{'remedy':10}", remedy)
    problems, warnings = verdicts.count("problem"), verdicts.count("warning")
    _say("", f"Problems: {problems}. Warnings: {warnings}.")
    if problems and launcher_rank() != 0:
        time.sleep(1)  # some launchers end the job at the first non-zero exit
    return int(problems > 0)


def _say(head: str, text: str) -> None:
    if text and launcher_rank() == 0:
        lines = textwrap.wrap(inert(text), 82, break_long_words=False, break_on_hyphens=False)
        print(head + ("\n" + " " * len(head)).join(lines), flush=True)


if __name__ == "__main__":
    sys.exit(run_command(main))
