"""Compile each kernel once, in one process, into a folder outside the install."""

import fcntl
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import numba
from llvmlite import binding

from ppo_mpi.backends.fused import cpu
from ppo_mpi.backends.interface import ADAM_BETAS
from ppo_mpi.spaces.actions import LOG_STD_BOUNDS

# Numba notices a change only in a kernel's own file, so the folder's name covers all they use.
_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
_CONSTANTS = ADAM_BETAS, LOG_STD_BOUNDS


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """Points Numba at the cache. If the kernel is not there yet, other processes wait for it."""
    folder, config = cache_folder(), numba.config
    ready = folder / f"{name}.ready"
    with ExitStack() as stack:
        stack.callback(setattr, config, "CACHE_DIR", config.CACHE_DIR)  # type: ignore[attr-defined]
        config.CACHE_DIR = str(folder)  # type: ignore[attr-defined]
        if not ready.exists():
            with suppress(OSError):  # without locks, several compile; Numba writes atomically
                fcntl.flock(stack.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX)
            if not any(folder.glob("*.ready")):
                print(f"Compiling the fused kernels, once, into {folder}", file=sys.stderr)
        yield
        with suppress(OSError):
            ready.touch()


@cache
def cache_folder() -> Path:
    """The first usable of NUMBA_CACHE_DIR, the user's cache folder and the temporary folder."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    private = Path(tempfile.gettempdir(), f"ppo_mpi-{os.getuid()}")
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    for root in ([Path(chosen)] if chosen else []) + [Path(user_cache, "ppo_mpi"), private]:
        with suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The cache is code, so a folder that someone else put in a shared place will not do.
            if root == private and root.lstat().st_uid != os.getuid():
                continue
            folder = root / _fingerprint()
            folder.mkdir(exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    return Path(tempfile.mkdtemp(prefix="ppo_mpi-"))


def _fingerprint() -> str:
    machine = [binding.get_host_cpu_name(), os.environ.get("NUMBA_CPU_NAME"), cpu.FEATURES]
    sources = [(str(path), path.stat().st_mtime, path.read_bytes()) for path in _SOURCES]
    facts = [numba.__version__, sys.version, machine, cpu.LANES, sources, _CONSTANTS]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
