"""The file that a command was asked to write."""

import errno
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ppo_mpi.base.files import replacing
from ppo_mpi.errors import UsageError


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
    in_block = False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path.absolute(), sync=False) as partial:
            partial.touch()
            in_block = True
            yield partial
            in_block = False
    except OSError as error:
        if in_block and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise  # an environment's own, say, and not about this file
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another place.") from None
