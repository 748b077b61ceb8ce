"""Compile the kernels once, in one process, into a folder outside the install."""

import fcntl
import hashlib
import importlib
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ppo_mpi.backends.interface import ADAM_BETAS
from ppo_mpi.spaces.actions import LOG_STD_BOUNDS

# Numba notices a change only in a kernel's own file, so the folder's name covers all they use.
_SOURCES = [path for path in sorted(Path(__file__).parent.glob("*.py")) if path.stem != "backend"]
_CONSTANTS = ADAM_BETAS, LOG_STD_BOUNDS


@cache
def load_kernels() -> Any:
    import numba

    folder = cache_folder()
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)  # type: ignore[attr-defined]
    try:
        if not (folder / "ready").exists():
            with (folder / "lock").open("a") as lock:
                with suppress(OSError):  # without locks, several compile; Numba writes atomically
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if not (folder / "ready").exists():
                    print(f"Compiling the fused kernels, once, into {folder}", file=sys.stderr)
                    importlib.import_module("ppo_mpi.backends.fused.kernels")
                    (folder / "ready").touch()
        return importlib.import_module("ppo_mpi.backends.fused.kernels")
    finally:
        numba.config.CACHE_DIR = before  # type: ignore[attr-defined]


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
    import numba
    from llvmlite import binding
    from numba.core.codegen import get_host_cpu_features

    cpu = [binding.get_host_cpu_name(), get_host_cpu_features(), os.environ.get("NUMBA_CPU_NAME")]
    sources = [(str(path), path.stat().st_mtime, path.read_bytes()) for path in _SOURCES]
    facts = [numba.__version__, sys.version, cpu, os.environ.get("NUMBA_CPU_FEATURES"), sources]
    return hashlib.sha256(repr([facts, _CONSTANTS]).encode()).hexdigest()[:16]
