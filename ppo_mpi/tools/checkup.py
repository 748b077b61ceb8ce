"""The doctor's checks: the MPI library and its launcher, then each rank's machine."""

import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from ppo_mpi.config.options import VERSION
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.devices import gpu_drivers, why_no_gpu
from ppo_mpi.parallel import survey
from ppo_mpi.parallel.process import (
    THREAD_VARIABLES,
    allowed_cores,
    launcher_size,
    maybe_several_ranks,
)
from ppo_mpi.parallel.watchdog import Watchdog
from ppo_mpi.parallel.world import World
from ppo_mpi.run.provenance import cpu_type, version_of

_STUCK_SECONDS = 120.0
_TRIAL_SECONDS = 60
_LAUNCHERS = ("mpirun", "mpiexec", "srun")
# Beyond this, a sum takes longer than a small network's whole gradient step.
_SLOW_SECONDS = 1e-3
_MATCH_THEM = (
    "Use the mpirun of the library that mpi4py loads, or set MPI4PY_LIBMPI to the launcher's "
    "library. The mpich wheel hides a cluster's own MPI: there, `pip uninstall mpich`."
)
_PACKAGES = ("torch", "numpy", "numba", "gymnasium", "mpi4py", "safetensors")
EXTRAS = {
    "mujoco": ("mujoco",),
    "box2d": ("Box2D",),
    "atari": ("ale_py", "cv2"),
    "envpool": ("envpool",),
    "mjlab": ("mjlab",),
    "multiagent": ("pettingzoo", "mpe2"),
    "text": ("peft", "pyarrow", "transformers"),
    "export": ("onnx", "onnxruntime", "onnxscript"),
    "viz": ("imageio_ffmpeg", "matplotlib", "pygame"),
    "wandb": ("wandb",),
    "mlflow": ("mlflow",),
}


class Finding(NamedTuple):
    """A warning costs speed or a feature. With a problem, a job of several ranks goes wrong."""

    topic: str
    text: str
    verdict: Literal["ok", "warning", "problem"] = "ok"
    remedy: str = ""


def examine() -> Iterator[Finding]:
    """Collective under a launcher, where every rank gets the same verdicts."""
    several, variable = maybe_several_ranks(), launcher_size()
    trial = [] if several or variable else trial_findings()
    library = library_finding()
    yield library
    if library.verdict != "problem" and several:
        try:
            world = World()
        except UsageError:
            name, count = variable or ("", 0)
            text = f"started {count} processes ({name}), but each finds a world of 1"
            yield Finding("launcher", f"{text}: a mismatch of MPIs", "problem", _MATCH_THEM)
        else:
            yield from _of_job(world, f" ({variable[0]}={variable[1]})" if variable else "")
            return
    elif library.verdict != "problem":
        text = "started 1 rank; start 2 or more to check it and to time a reduction"
        yield from trial or [Finding("launcher", text)]
    yield from machine_findings([this_machine()])


def _of_job(world: World, source: str) -> list[Finding]:
    with Watchdog(world).watching(_STUCK_SECONDS):
        return [
            Finding("launcher", f"{world.size} ranks found each other{source}"),
            placement_finding(*survey.hosts_and_blocks(world)),
            reduction_finding(survey.timed_reduction(world)),
            *machine_findings(world.allgather(this_machine())),
        ]


def library_finding() -> Finding:
    try:
        found = survey.library()
    except UsageError as error:
        remedy = (
            "Load your cluster's MPI module, or run `scripts/setup mpich`. "
            "Until then, training works with one rank only."
        )
        if named := os.environ.get("MPI4PY_LIBMPI"):
            remedy = f"MPI4PY_LIBMPI is {named}. Correct it, or unset it."
        return Finding("library", f"mpi4py finds no MPI library ({error})", "problem", remedy)
    if not found.allows_threads:
        text = f"{found.name}, without MPI_THREAD_MULTIPLE: a frozen rank may go unnamed"
        return Finding("library", text, "warning", "Use a build of it with thread support.")
    return Finding("library", found.name)


def placement_finding(hosts: int, blocks: int) -> Finding:
    if blocks == hosts:
        return Finding("placement", "the ranks of each host add their gradients in shared memory")
    text = f"{blocks} ranks send gradients as messages, where {hosts} would do"
    remedy = (
        "Give each host consecutive ranks (srun --distribution=block, or mpirun -hosts a:16,b:16). "
        "Under Open MPI, allow shared windows: add sm to OMPI_MCA_osc."
    )
    return Finding("placement", text, "warning", remedy)


def trial_findings() -> list[Finding]:
    """Try a job of 2 ranks. Call it before MPI is loaded, whose variables a job would inherit."""
    own = shutil.which("mpirun", path=Path(sys.executable).parent)
    on_path = next(filter(None, map(shutil.which, _LAUNCHERS)), None)
    if on_path and Path(on_path).name == "srun" and not own:  # a trial would queue for nodes
        remedy = "Try it with: srun -n 2 ppo-mpi doctor"
        return [Finding("launcher", f"{on_path}, not tried", "warning", remedy)]
    launcher = own if not on_path or Path(on_path).name == "srun" else on_path
    if not launcher:
        remedy = "Load your cluster's MPI module, or run `scripts/setup mpich`."
        return [Finding("launcher", "there is no mpirun on PATH", "problem", remedy)]
    activate = f"Put {Path(sys.executable).parent} first on PATH, or use scripts/train."
    reduction = _trial(launcher)
    if isinstance(reduction, str) or reduction.ranks == 1:
        mismatch = "starts processes that each find a world of 1: a mismatch of MPIs"
        text = f"{launcher} {reduction if isinstance(reduction, str) else mismatch}"
        hidden = own and not os.path.samefile(own, launcher)
        return [Finding("launcher", text, "problem", f"{activate} " * bool(hidden) + _MATCH_THEM)]
    found = Finding("launcher", f"{launcher} starts a job of 2 ranks")
    if launcher != on_path:
        found = Finding("launcher", f"{found.text}, but is not on PATH", "warning", activate)
    return [found, reduction_finding(reduction)]


def reduction_finding(found: survey.Reduction) -> Finding:
    what = f"{survey.FLOATS:,} floats over {found.ranks} ranks"
    if not found.is_right:
        remedy = "Use one MPI library, in one version, on every host."
        return Finding("reduction", f"the sum of {what} is wrong", "problem", remedy)
    ordered, native = found.ordered_seconds, found.native_seconds
    text = f"{what}: {ordered * 1e6:,.0f} µs ordered, {native * 1e6:,.0f} µs native"
    if ordered < _SLOW_SECONDS:
        return Finding("reduction", text)
    remedy = (
        "Every gradient step waits this long. Give each rank an idle core, use the cluster's own "
        "MPI between hosts, or take fewer steps with a larger --batch-size."
    )
    return Finding("reduction", text, "warning", remedy)


def _trial(launcher: str) -> survey.Reduction | str:
    """The job's result, or how it failed."""
    command = [launcher, "-n", "2", sys.executable, "-m", survey.__name__]
    pipe = subprocess.PIPE
    try:
        job = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        return f"cannot be started: {error.strerror}"
    try:
        output, complaint = job.communicate(timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return f"did not finish a job of 2 ranks in {_TRIAL_SECONDS} s"
    finally:
        # Not KILL, so that the launcher ends its ranks; the group, since Intel's is a script.
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGTERM)
    for line in output.splitlines() if job.returncode == 0 else ():
        with suppress(ValueError, TypeError):
            return survey.Reduction(*json.loads(line))
    said = " ".join(word for word in complaint.decode(errors="replace").split() if word.strip("-="))
    cause = said[-300:] if "Traceback" in said else said[:300]
    return f"failed a job of 2 ranks, with status {job.returncode}: {cause or 'no message'}"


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
    packages = {name: version_of(name) for name in _PACKAGES}
    versions = {"python": platform.python_version(), "ppo_mpi": VERSION, **packages}
    return Machine(
        socket.gethostname(),
        cpu_type(),
        allowed_cores(),
        _quota(),
        versions,
        tuple(name for name, modules in EXTRAS.items() if all(map(find_spec, modules))),
        {name: os.environ[name] for name in THREAD_VARIABLES if name in os.environ},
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


def _quota() -> float | None:
    with suppress(OSError, ValueError):  # without a limit, the file says "max"
        limit, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return limit / period
    return None


def _usable_gpus(torch_version: str | None) -> tuple[tuple[str, ...], str | None]:
    if not torch_version or torch_version.endswith("+cpu"):  # not worth the seconds of an import
        return (), None
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return tuple(map(torch.cuda.get_device_name, range(count))), torch.version.cuda
