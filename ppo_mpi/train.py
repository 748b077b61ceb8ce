"""Train a policy."""

import sys
from collections.abc import Sequence

from ppo_mpi.config.flags import parse_flags, run_command
from ppo_mpi.parallel.process import keep_freed_memory, start_without_thread_pools
from ppo_mpi.parallel.signals import STOP_SIGNALS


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
