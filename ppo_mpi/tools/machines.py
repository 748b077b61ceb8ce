"""Each rank's cores, threads, GPUs and packages, and whether the ranks are alike."""

import os
import platform
import re
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ppo_mpi.config.options import VERSION
from ppo_mpi.nets.devices import gpu_drivers, why_no_gpu
from ppo_mpi.run.provenance import cpu_type, version_of
from ppo_mpi.tools.finding import Finding

_PACKAGES = ("torch", "numpy", "numba", "gymnasium", "mpi4py", "safetensors")
EXTRAS = {
    "mujoco": ("mujoco",),
    "box2d": ("Box2D",),
    "atari": ("ale_py", "cv2"),
    "envpool": ("envpool",),
    "multiagent": ("pettingzoo", "mpe2"),
    "text": ("peft", "pyarrow", "transformers"),
    "export": ("onnx", "onnxruntime", "onnxscript"),
    "viz": ("imageio_ffmpeg", "matplotlib", "pygame"),
    "wandb": ("wandb",),
    "mlflow": ("mlflow",),
}
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Machine:
    """As one rank sees it."""

    host: str
    cpu: str
    cores: frozenset[int]
    # A container's CPU limit, in cores.
    quota: float | None
    versions: dict[str, str | None]
    extras: tuple[str, ...]
    thread_variables: dict[str, str]
    gpus: tuple[str, ...]
    # The CUDA version that torch was built for.
    cuda: str | None
    # An entry for each GPU that the driver lists, whether or not torch can use it.
    drivers: tuple[str, ...]


def this_machine() -> Machine:
    has_affinity = hasattr(os, "sched_getaffinity")
    packages = {name: version_of(name) for name in _PACKAGES}
    versions = {"python": platform.python_version(), "ppo_mpi": VERSION, **packages}
    return Machine(
        socket.gethostname(),
        cpu_type(),
        frozenset(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)),
        _quota(),
        versions,
        tuple(name for name, modules in EXTRAS.items() if all(map(find_spec, modules))),
        {name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ},
        *_usable_gpus(versions["torch"]),
        gpu_drivers(),
    )


def machine_findings(ranks: Sequence[Machine]) -> Iterator[Finding]:
    hosts = defaultdict(list)
    for machine in ranks:
        hosts[machine.host].append(machine)
    yield from map(_cores, hosts.values())
    yield _threads(ranks[0])
    yield from map(_gpus, hosts.values())
    yield _versions(ranks)
    yield _extras(ranks)


def _cores(ranks: list[Machine]) -> Finding:
    first, allowed = ranks[0], len(frozenset().union(*(rank.cores for rank in ranks)))
    cores = min(allowed, max(1, int(first.quota or allowed)))
    text = f"{first.host}: {_count(len(ranks), 'rank')}, {_count(cores, 'core')}"
    text += f" by its CPU limit, of {allowed}" * (cores < allowed) + f" ({first.cpu})"
    if len(ranks) <= cores:
        return Finding("host", text)
    remedy = (
        f"Ranks that share a core take turns. Start {cores} here, with --shards for the same "
        "result; if the host has more cores, loosen the launcher's binding (--bind-to none)."
    )
    return Finding("host", text, "warning", remedy)


def _threads(machine: Machine) -> Finding:
    given = ", ".join(f"{k}={v}" for k, v in machine.thread_variables.items() if v != "1")
    text = "1 compute thread a rank, unless --threads asks for more"
    return Finding("threads", text + f"; training overrides {given}" * bool(given))


def _gpus(ranks: list[Machine]) -> Finding:
    first = ranks[0]
    if not first.gpus and first.drivers:
        cause, remedy = why_no_gpu(first.cuda, first.drivers)
        text = (
            f"{first.host}: the driver lists {len(first.drivers)}, but torch "
            f"{first.versions['torch']} {cause}"
        )
        return Finding("gpus", text, "warning", remedy)
    kinds = (f"{first.gpus.count(name)} × {name}" for name in dict.fromkeys(first.gpus))
    return Finding("gpus", f"{first.host}: {', '.join(kinds) or 'none'}")


def _versions(ranks: Sequence[Machine]) -> Finding:
    first = ranks[0]
    for rank in ranks:
        if missing := [name for name, version in rank.versions.items() if version is None]:
            text = f"{rank.host} lacks {', '.join(missing)}"
            return Finding("versions", text, "problem", "Run scripts/setup there.")
    for rank in ranks:
        ours, theirs = ({"CPU": machine.cpu} | machine.versions for machine in (first, rank))
        if names := [name for name in ours if ours[name] != theirs[name]]:
            pairs = (f"{n} is {ours[n]} on {first.host}, {theirs[n]} on {rank.host}" for n in names)
            remedy = "The ranks' weights may drift apart. Use one CPU type and one environment."
            return Finding("versions", "; ".join(pairs), "problem", remedy)
    return Finding("versions", ", ".join(f"{k} {v}" for k, v in first.versions.items()))


def _extras(ranks: Sequence[Machine]) -> Finding:
    everywhere = [name for name in EXTRAS if all(name in rank.extras for rank in ranks)]
    if uneven := sorted({name for rank in ranks for name in rank.extras} - set(everywhere)):
        remedy = f"On every host, run: scripts/setup {' '.join(uneven)}"
        return Finding("extras", f"only some ranks have {', '.join(uneven)}", "warning", remedy)
    absent = ", ".join(name for name in EXTRAS if name not in everywhere)
    more = f"; `scripts/setup NAME` adds {absent}" * bool(absent)
    return Finding("extras", (", ".join(everywhere) or "none") + more)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _found_in(path: str, pattern: str, default: tuple[str, ...]) -> tuple[str, ...]:
    with suppress(OSError):
        if found := re.search(pattern, Path(path).read_text()):
            return found.groups()
    return default


def _quota() -> float | None:
    limit, period = _found_in("/sys/fs/cgroup/cpu.max", r"(\d+) (\d+)", ("0", "1"))
    return int(limit) / int(period) or None


def _usable_gpus(torch_version: str | None) -> tuple[tuple[str, ...], str | None]:
    if not torch_version or torch_version.endswith("+cpu"):  # not worth the seconds of an import
        return (), None
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return tuple(map(torch.cuda.get_device_name, range(count))), torch.version.cuda
