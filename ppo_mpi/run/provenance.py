"""What a run's bits depend on beside its options: libraries, the CPU and the user's own code."""

import hashlib
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ppo_mpi.base.encoding import encode
from ppo_mpi.base.files import PROVENANCE, read_rows
from ppo_mpi.base.messages import log
from ppo_mpi.base.private import can_remember, user_id
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import LIVE_OPTIONS, VERSION, Config
from ppo_mpi.config.sharing import shareable
from ppo_mpi.run.fingerprint import of_names
from ppo_mpi.run.folder import RunFolder

# Each package, and the module that is loaded if a run uses it.
_PACKAGES = {
    "numpy": "numpy",
    "gymnasium": "gymnasium",
    "torch": "torch",
    "numba": "numba",
    "llvmlite": "llvmlite",
    "mpi4py": None,
    "mujoco": "mujoco",
    "box2d": "Box2D",
    "ale-py": "ale_py",
    "opencv-python-headless": "cv2",
    "envpool": "envpool",
    "pettingzoo": "pettingzoo",
    "minigrid": "minigrid",
    "transformers": "transformers",
    "tokenizers": "tokenizers",
    "peft": "peft",
}
# Libraries choose their kernels by these, and a virtual machine's CPU name may say nothing.
_INSTRUCTION_SETS = ("avx2", "avx512f", "avx512_bf16", "amx_tile", "asimd", "sve")


def record_provenance(
    folder: RunFolder,
    config: Config,
    iteration: int,
    objects: dict[str, str],
    overrides: dict[str, Any],
) -> None:
    """Add this job's row, and warn if it is unlike the job that trained up to `iteration`.

    `objects` has the fingerprints of the user's own, and `overrides` what a resume changes.
    """
    named = of_names(config, is_first_start=not iteration)
    changed = {k: v for k, v in storable(overrides).items() if k not in LIVE_OPTIONS}
    versions = {name: version for name in _PACKAGES if (version := version_of(name))}
    now = {
        "iteration": iteration,
        "versions": {"python": platform.python_version(), "ppo_mpi": VERSION} | versions,
        "cpu": cpu_type(),
        "git": _git_state(),
        "user": user_id(),
        "noted": can_remember(),
        "fingerprints": named | {k: f"{v} {named.get(k, '')}".strip() for k, v in objects.items()},
        "changed": encode(shareable(changed), {}),
    }
    rows = [row for row, _ in read_rows(folder.path / PROVENANCE)]
    earlier = [row for row in rows if row.get("iteration", 0) < iteration]
    if earlier and (changes := _changes(earlier[-1], now, config)):
        log.warning(f"This resume may not give the bits of an unbroken run: {'; '.join(changes)}.")
    folder.append(PROVENANCE, now)


@cache
def version_of(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


@cache
def cpu_type() -> str:
    try:
        with open("/proc/cpuinfo") as file:
            first_core = file.read(8192).partition("\n\n")[0]
    except OSError:
        return platform.machine()
    name = re.search(r"model name\s*: (.*)", first_core)
    sets = [word for word in _INSTRUCTION_SETS if word in first_core.split()]
    return ", ".join([name[1] if name else platform.machine(), *sets])


def _changes(then: dict[str, Any], now: dict[str, Any], config: Config) -> list[str]:
    # A notebook may have loaded torch for its own ends.
    unused = {"torch"} if config.backend == "fused" else set()
    pairs = [
        (name, version, now["versions"].get(name))
        for name, version in then.get("versions", {}).items()
        if name not in unused and (name not in _PACKAGES or _PACKAGES[name] in sys.modules)
    ]
    pairs.append(("the CPU", then.get("cpu"), now["cpu"]))
    old, new = then.get("git"), now["git"]
    if old and new:
        pairs.append(("your git commit", old["commit"][:12], new["commit"][:12]))
    changes = [f"{what} was {was} and is {is_now}" for what, was, is_now in pairs if was != is_now]
    if old and new and old["commit"] == new["commit"] and old["edits"] != new["edits"]:
        changes.append("your uncommitted edits of Python files differ")
    return changes


def _git_state() -> dict[str, Any] | None:
    """Of the repository that holds the user's script, or else the working folder."""
    main = sys.modules["__main__"]
    script = None if getattr(main, "__spec__", None) else getattr(main, "__file__", None)
    with suppress(OSError, subprocess.SubprocessError):
        places = [Path.cwd()]
        if script and not Path(script).absolute().is_relative_to(sys.prefix):
            places.insert(0, Path(script).resolve().parent)
        for place in places:
            if any((above / ".git").exists() for above in (place, *place.parents)):
                commit = _git(place, "rev-parse", "HEAD").decode().strip()
                edits = _git(place, "diff-index", "--patch", "HEAD", "--", ":/*.py")
                digest = hashlib.sha256(edits).hexdigest()[:16] if edits else None
                return {"commit": commit, "edits": digest}
    return None


def _git(place: Path, *words: str) -> bytes:
    command = ["git", "-C", str(place), "-c", "core.fsmonitor=false", *words]
    quiet = subprocess.DEVNULL
    return subprocess.check_output(command, stdin=quiet, stderr=quiet, timeout=10)
