"""Refuse what cannot fit in a host's memory, before it is allocated."""

import resource
import statistics
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from ppo_mpi.errors import UsageError

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_bytes(processes: int = 1) -> int:
    """The least of what the system has free, a cgroup allows, and `ulimit` leaves the processes."""
    import psutil

    limits, used = [psutil.virtual_memory().available], psutil.Process().memory_info()
    for kind, figure in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(processes * max(0, cap - getattr(used, figure, 0)))  # macOS has no data
    return min(limits + _cgroup_limits())


def _cgroup_limits() -> list[int]:
    """Those of a container or a Slurm job, which psutil does not report."""
    files, limits = [_CGROUPS / "memory/memory.limit_in_bytes"], []  # version 1, in a container
    with suppress(OSError, IndexError):
        own = Path(_OWN_CGROUPS.read_text().split("0::/")[1].strip())
        files += [_CGROUPS / group / "memory.max" for group in (own, *own.parents)]
    for file in files:
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            limits.append(int(file.read_text()))
    return limits


def typical_growth(action: Callable[[], None], times: int) -> int:
    """The median of the bytes that each call adds to this process."""
    import psutil

    process = psutil.Process()
    sizes = [process.memory_info().rss]
    for _ in range(times):
        action()
        sizes.append(process.memory_info().rss)
    return max(0, statistics.median_low([b - a for a, b in pairwise(sizes)] or [0]))


def check_fits(what: str, needed: float, available: int, remedy: str) -> None:
    if needed > available:
        raise UsageError(
            f"{what} needs {needed / 2**30:,.1f} GiB of memory on this host, which has "
            f"{available / 2**30:,.1f} GiB available. {remedy}"
        )
