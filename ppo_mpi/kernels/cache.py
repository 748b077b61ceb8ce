"""Where Numba keeps compiled code: a folder outside the install, filled by one process."""

import fcntl
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any


def cache_folder(sources: Iterable[Path], constants: Any = ()) -> Path:
    """In the first usable of NUMBA_CACHE_DIR, the user's cache folder and the temporary folder.

    Numba notices a change only in a function's own file, so the name covers all that it uses.
    """
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    private = Path(tempfile.gettempdir(), f"ppo_mpi-{os.getuid()}")
    chosen, name = os.environ.get("NUMBA_CACHE_DIR"), _fingerprint(sources, constants)
    for root in ([Path(chosen)] if chosen else []) + [Path(user_cache, "ppo_mpi"), private]:
        with suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The cache is code, so a folder that someone else put in a shared place will not do.
            if root == private and root.lstat().st_uid != os.getuid():
                continue
            folder = root / name
            folder.mkdir(exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    return Path(tempfile.mkdtemp(prefix="ppo_mpi-"))


@contextmanager
def caching_in(folder: Path, name: str) -> Iterator[bool]:
    """Yields whether this process is the first to compile `name`. Any others wait for that one."""
    import numba

    ready = folder / f"{name}.ready"
    with ExitStack() as undo:
        undo.callback(setattr, numba.config, "CACHE_DIR", numba.config.CACHE_DIR)  # type: ignore[attr-defined]
        numba.config.CACHE_DIR = str(folder)  # type: ignore[attr-defined]
        if not ready.exists():
            lock = undo.enter_context((folder / f"{name}.lock").open("a"))
            with suppress(OSError):  # without locks, several compile; Numba writes atomically
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not ready.exists():
                yield True
                ready.touch()
                return
            lock.close()
        yield False


def _fingerprint(sources: Iterable[Path], constants: Any) -> str:
    import numba
    import numpy
    from llvmlite import binding
    from numba.core.codegen import get_host_cpu_features

    cpu = [binding.get_host_cpu_name(), get_host_cpu_features()]
    cpu += [os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")]
    files = [(str(path), path.stat().st_mtime, path.read_bytes()) for path in sources]
    facts = [numba.__version__, numpy.__version__, sys.version, cpu, files, constants]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
