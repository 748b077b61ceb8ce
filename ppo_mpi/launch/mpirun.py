"""Start ranks on this host, and carry their messages and their output to this process."""

import codecs
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ppo_mpi.errors import UsageError
from ppo_mpi.launch.channel import Channel
from ppo_mpi.parallel.process import child_environment

# By these a launcher finds a scheduler's other hosts, which a Unix socket does not reach.
_HOST_LISTS = re.compile(
    r"SLURM_(JOBID|\w*(NODELIST|NODES|_PER_NODE|HOSTFILE)\w*)|PBS_JOBID|LSB_(MCPU_)?HOSTS"
    r"|\w*(NODEFILE|HOST_?FILE|MACHINEFILE)",
    re.IGNORECASE,
)
# Open MPI 4 and 5 would refuse more ranks than cores, and bind every job to the same cores.
_OPEN_MPI = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
_LONGEST_SOCKET_FOLDER = 70
_TICK = 0.05
_SECONDS_TO_END = 5


def find_mpirun() -> str:
    """That of the library which mpi4py will load: a named one, this Python's own, or PATH's."""
    named = os.environ.get("MPI4PY_LIBMPI")
    beside = [Path(named).parent.parent / "bin"] if named else [Path(sys.executable).parent]
    places = [*(str(path) for path in beside if path.is_absolute()), os.environ.get("PATH", "")]
    for name in "mpirun", "mpiexec":
        if found := shutil.which(name, path=os.pathsep.join(places)):
            return found
    raise UsageError(
        "Starting ranks needs an mpirun, and there is none on PATH. Load your cluster's MPI "
        'module, or install the mpich extra (`pip install ".[mpich]"`).'
    )


class Mpirun:
    """A context. No rank is left when it ends."""

    def __init__(self, ranks: int, module: str) -> None:
        self._ranks, self._module = ranks, module
        self.channels: list[Channel] = []
        # The last of what the job wrote to its standard error.
        self.complaint = ""

    def __enter__(self) -> "Mpirun":
        command = [find_mpirun(), "-n", str(self._ranks), sys.executable, "-m", self._module]
        # Only its owner may enter this folder, and it goes as soon as the ranks have connected.
        fits = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_SOCKET_FOLDER
        self._folder = tempfile.mkdtemp(prefix="ppo_mpi-", dir=None if fits else "/tmp")
        self._listener = socket.socket(socket.AF_UNIX)
        variables = {k: v for k, v in child_environment().items() if not _HOST_LISTS.fullmatch(k)}
        # A notebook may have found ppo_mpi through sys.path alone.
        if (home := Path(__file__).parents[2]).name not in ("site-packages", "dist-packages"):
            paths = filter(None, [variables.get("PYTHONPATH"), str(home)])
            variables["PYTHONPATH"] = os.pathsep.join(paths)
        try:
            self._listener.bind(address := os.path.join(self._folder, "socket"))
            self._listener.listen(self._ranks)
            self.process = subprocess.Popen(
                [*command, address, str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=_OPEN_MPI | variables,
                # A terminal's or a notebook's interrupt would make Open MPI kill the ranks.
                start_new_session=True,
            )
        except OSError as error:
            self._stop_listening()
            raise UsageError(f"{command[0]} cannot be started: {error}.") from None
        decoder = codecs.getincrementaldecoder("utf-8")
        self._pipes: dict[Any, tuple[str, Any]] = {
            getattr(self.process, name): (name, decoder("replace")) for name in ("stdout", "stderr")
        }
        self._open: dict[Any, Channel] = {}
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_listening()
        for channel in self.channels:  # at which a rank ends itself
            channel.connection.close()
        for pipe in self._pipes:
            pipe.close()
        for end in self.process.terminate, self.process.kill:
            end()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_SECONDS_TO_END)

    def events(self) -> Iterator[tuple[Channel | None, str, tuple[Any, ...]]]:
        """Each message, and a "tick" after every wait, until the job has ended."""
        while True:
            has_ended = self.process.poll() is not None
            listening = [self._listener] if len(self.channels) < self._ranks else []
            sources = [*listening, *self._pipes, *self._open]
            ready = wait(sources, 0 if has_ended else _TICK if self._pipes else 0.002)
            if has_ended and not ready:
                return
            for source in ready:
                if source is self._listener:
                    self._accept()
                elif source in self._pipes:
                    self._forward(source)
                elif (message := self._open[source].receive())[0] == "closed":
                    del self._open[source]
                else:
                    yield self._open[source], *message
            yield None, "tick", ()

    def _accept(self) -> None:
        self.channels.append(channel := Channel(self._listener.accept()[0]))
        self._open[channel.connection] = channel
        if len(self.channels) == self._ranks:
            self._stop_listening()

    def _stop_listening(self) -> None:
        self._listener.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _forward(self, pipe: Any) -> None:
        """Through sys.stdout and sys.stderr, which are all that a notebook's cell shows."""
        (name, decoder), data = self._pipes[pipe], os.read(pipe.fileno(), 1 << 16)
        if not data:
            del self._pipes[pipe]
            pipe.close()
        text = decoder.decode(data, final=not data)
        if name == "stderr":
            self.complaint = (self.complaint + text)[-600:]
        with suppress(OSError, ValueError):
            print(text, end="", file=getattr(sys, name), flush=True)
