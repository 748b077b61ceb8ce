"""The cores and the library versions that the figures belong to."""

import functools
import json
import os
import platform
from pathlib import Path

from benchmarks.speed.comparisons import BARE, REJAX, RLTOOLS, SB3, TRL
from benchmarks.speed.launch import execute, python_for
from benchmarks.speed.workloads import CORES

_PACKAGES = {
    SB3: ("stable-baselines3", "torch", "gymnasium", "numpy"),
    REJAX: ("rejax", "gymnax", "jax"),
    RLTOOLS: ("rltools", "mkl"),
    TRL: ("trl", "transformers", "peft"),
    BARE: ("gymnasium", "mujoco"),
    "ppo_mpi": ("ppo_mpi", "torch", "gymnasium", "numpy", "numba", "mpi4py"),
}
_PRINT_VERSIONS = (
    "import importlib.metadata as m, json, sys;"
    "print(json.dumps({name: m.version(name) for name in sys.argv[1:]}))"
)


def pin_cores() -> str:
    """Hold this process and its children to the same cores, and describe them."""
    if not hasattr(os, "sched_setaffinity"):
        return f"{_cpu_name()}, {os.cpu_count()} cores, not pinned"
    cores = sorted(os.sched_getaffinity(0))[:CORES]
    os.sched_setaffinity(0, cores)
    return f"{_cpu_name()}, {len(cores)} cores"


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


@functools.cache
def versions(program: str) -> dict[str, str]:
    return json.loads(
        execute([python_for(program), "-c", _PRINT_VERSIONS, *_PACKAGES[program]]).output
    )
