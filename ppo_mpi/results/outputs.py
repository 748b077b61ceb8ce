"""The file that a command was asked to write."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ppo_mpi.errors import UsageError
from ppo_mpi.storage.files import replacing


def check_output(path: Path, flag: str, suffixes: Collection[str]) -> str:
    """The file's format. The suffix is required, so that a slip cannot overwrite a run's file."""
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{flag} {path} must end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise UsageError(f"{flag} {path} is a folder. Name a file.")
    return path.suffix.lower()[1:]


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yields an absolute path to write. An older file stays until the new one is whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None
    yielded = False
    try:
        with replacing(path.absolute(), sync=False) as partial:
            partial.touch()
            yielded = True
            yield partial
    except OSError as error:
        if yielded and error.filename not in (None, str(partial)):
            raise  # not about this file
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {path}: {error.strerror or error}. Name another file.")
