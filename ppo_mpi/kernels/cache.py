"""Where Numba keeps compiled code: a folder outside the install, filled by one process."""

import hashlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
import numpy
import platformdirs
from llvmlite import binding
from numba.core.codegen import get_host_cpu_features


def cache_folder(sources: Iterable[Path], constants: Any = ()) -> Path:
    """Numba notices a change only in a function's own file, so the name covers all that it uses."""
    name = _fingerprint(sources, constants)
    with suppress(OSError, RuntimeError):  # the latter where the user has no home
        root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("ppo_mpi")
        (folder := Path(root, name)).mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    # Home is read-only on many clusters' nodes. The cache is code, so its place must be private.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a batch job has no XDG_RUNTIME_DIR
        return platformdirs.user_runtime_path("ppo_mpi", version=name, ensure_exists=True)


@contextmanager
def caching_in(folder: Path, name: str) -> Iterator[bool]:
    """Yields whether this process is the first to compile `name`. Any others wait for that one."""
    ready = folder / f"{name}.ready"
    with ExitStack() as undo:
        undo.callback(setattr, numba.config, "CACHE_DIR", numba.config.CACHE_DIR)  # type: ignore[attr-defined]
        numba.config.CACHE_DIR = str(folder)  # type: ignore[attr-defined]
        if not ready.exists():
            from filelock import FileLock  # slow to import, and a warm start takes no lock

            lock = FileLock(folder / f"{name}.lock")
            undo.callback(lock.release)
            with suppress(OSError):  # without locks, several compile; Numba writes atomically
                lock.acquire()
            if not ready.exists():
                yield True
                ready.touch()
                return
            lock.release()
        yield False


def _fingerprint(sources: Iterable[Path], constants: Any) -> str:
    cpu = [binding.get_host_cpu_name(), get_host_cpu_features()]
    cpu += [os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")]
    files = [(str(path), path.stat().st_mtime, path.read_bytes()) for path in sources]
    facts = [numba.__version__, numpy.__version__, sys.version, cpu, files, constants]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
