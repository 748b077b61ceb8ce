"""End a run in this process as a failure or a kill would, and read what it left."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from ppo_mpi.run.checkpoints import list_checkpoints, read_latest


class Crash(Exception):
    pass


def fail(trainer, epoch, also=lambda *arguments: None):
    """A callback raises at the first gradient step of `epoch`. Until then it calls `also`."""

    def callback(trainer, now, step):
        if now == epoch:
            raise Crash
        also(trainer, now, step)

    with pytest.raises(Crash):
        trainer.fit(callback)


def kill(trainer, epoch, also=lambda *arguments: None):
    """Leave the folder as it was at the first gradient step of `epoch`."""

    def callback(trainer, now, step):
        if now == epoch:
            freeze(trainer.out)
        also(trainer, now, step)

    with pytest.raises(Crash):
        trainer.fit(callback)
    thaw(trainer.out)


def freeze(run):
    shutil.copytree(run, f"{run}.frozen")
    raise Crash


def thaw(run):
    shutil.rmtree(run)
    Path(f"{run}.frozen").rename(run)


def leave_request(run, **request):
    """What the control command does, without its wait for the answer."""
    folder = Path(run, "control")
    (folder / f"{len(list(folder.iterdir()))}.request").write_text(json.dumps(request))


def saved_iteration(run):
    """None if there is no checkpoint."""
    latest = read_latest(Path(run))
    return latest and latest[1]["run"]["iteration"]


def saved_iterations(run):
    states = (json.loads((path / "state.json").read_text()) for path in list_checkpoints(Path(run)))
    return [state["state"]["run"]["iteration"] for state in states]


def weights(run):
    return load_file(Path(run, "policy.safetensors"))


def files(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}
