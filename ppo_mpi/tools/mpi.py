"""The MPI library, its launcher, and whether the two make a working job."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ppo_mpi.errors import UsageError
from ppo_mpi.parallel import survey
from ppo_mpi.parallel.process import launcher_size
from ppo_mpi.parallel.world import World
from ppo_mpi.tools.finding import Finding

_TRIAL_SECONDS = 60
_LAUNCHERS = ("mpirun", "mpiexec", "srun")
# Beyond this, a sum takes longer than a small network's whole gradient step.
_SLOW_SECONDS = 1e-3
_MATCH_THEM = (
    "Use the mpirun of the library that mpi4py loads, or set MPI4PY_LIBMPI to the launcher's "
    "library. The mpich wheel hides a cluster's own MPI: there, `pip uninstall mpich`."
)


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


def launched_findings(world: World) -> Iterator[Finding]:
    """Collective, in a job that a launcher started."""
    variable = launcher_size()
    source = f" ({variable[0]}={variable[1]})" if variable else ""
    yield Finding("launcher", f"{world.size} ranks found each other{source}")
    yield placement_finding(*survey.hosts_and_blocks(world))
    yield reduction_finding(survey.timed_reduction(world))


def placement_finding(hosts: int, blocks: int) -> Finding:
    if blocks == hosts:
        return Finding("placement", "the ranks of each host add their gradients in shared memory")
    text = f"{blocks} ranks send gradients as messages, where {hosts} would do"
    remedy = (
        "Give each host consecutive ranks (srun --distribution=block, or mpirun -hosts a:16,b:16). "
        "Under Open MPI, allow shared windows: add sm to OMPI_MCA_osc."
    )
    return Finding("placement", text, "warning", remedy)


def mismatch_finding() -> Finding:
    name, count = launcher_size() or ("", 0)
    text = f"started {count} processes ({name}), but each finds a world of 1: a mismatch of MPIs"
    return Finding("launcher", text, "problem", _MATCH_THEM)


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
