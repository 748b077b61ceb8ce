"""Train a policy."""

import sys
from collections.abc import Sequence

from ppo_mpi.cli.allocator import keep_freed_memory
from ppo_mpi.cli.command import run_command
from ppo_mpi.cli.flags import parse_flags
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.parallel.threads import start_without_thread_pools


def main(words: Sequence[str]) -> int:
    options = parse_flags(words)
    start_without_thread_pools()
    keep_freed_memory()
    with STOP_SIGNALS:  # from here on, so that a signal during start-up also stops cleanly
        from ppo_mpi.trainer import Trainer

        Trainer(**options).fit()
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
