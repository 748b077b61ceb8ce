"""Refuse what cannot fit in a host's memory, before it is allocated."""

import os
from contextlib import suppress
from pathlib import Path

from ppo_mpi.errors import UsageError


def available_bytes() -> int:
    """The least of what the system has free and what any enclosing cgroup allows."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, IndexError):
        free = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        limits.append(int(free) * 1024)
    with suppress(OSError, IndexError):
        group = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        for folder in group, *group.parents:
            with suppress(OSError, ValueError):
                limits.append(int(Path("/sys/fs/cgroup", folder, "memory.max").read_text()))
    return min(limits)


def check_fits(what: str, needed: float, available: int, remedy: str) -> None:
    if needed > available:
        raise UsageError(
            f"{what} needs {needed / 2**30:,.1f} GiB of memory on this host, which has "
            f"{available / 2**30:,.1f} GiB available. {remedy}"
        )
