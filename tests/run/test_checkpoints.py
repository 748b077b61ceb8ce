import os
import resource
import shutil
import weakref
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError, load_policy
from ppo_mpi.errors import TrainingError
from ppo_mpi.run.checkpoints import (
    list_checkpoints,
    read_latest,
    split_shards,
    write_checkpoint,
)
from tests.support import runs
from tests.support.endings import saved_iterations
from tests.support.runs import TINY, assert_same_run, summary

RUN, BEST_POLICY = Path("run"), "best_policy.safetensors"
# The snapshot at a run's start would shift the numbers of the checkpoints.
tiny = partial(runs.tiny, snapshots=False)


def save_again(state):
    shards = range(len(state["shards"]))
    outline, arrays = split_shards(shards, state.pop("shards").read(shards))
    write_checkpoint(RUN, state, [outline], [arrays])


@contextmanager
def files_limited_to(size):
    """Yields a function after which the system refuses to write past `size` bytes of any file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("options", "iterations"),
    [
        ({}, [8]),
        ({"checkpoint_every": 300}, [3, 5, 8]),
        ({"checkpoint_every": 1}, [6, 7, 8]),
        ({"checkpoint_minutes": 1e-9, "keep_checkpoints": 2}, [7, 8]),
    ],
    ids=str,
)
def test_checkpoints_come_by_steps_by_time_and_at_the_end_and_the_latest_stay(options, iterations):
    tiny(RUN, total_steps=1024, **options).fit()
    assert saved_iterations(RUN) == iterations
    names = {path.name for path in (RUN / "checkpoints").rglob("*") if path.is_file()}
    assert names == {"state.json", "arrays.safetensors"}
    assert (RUN / BEST_POLICY).is_file()


DAMAGE = {
    "cut arrays": ("arrays.safetensors", lambda data: data[:-1]),
    "flipped bit": (
        "arrays.safetensors",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ),
    "no arrays": ("arrays.safetensors", None),
    "cut state": ("state.json", lambda data: data[: len(data) // 2]),
    "other counter": ("state.json", lambda data: data.replace(b'"epoch": 8', b'"epoch": 9')),
    "other format": ("state.json", lambda data: data.replace(b'"format": 1', b'"format": 0')),
    "zeros": ("state.json", lambda data: bytes(len(data))),
    "no state": ("state.json", None),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_kept_aside_and_the_one_before_it_is_used(damage, capsys):
    tiny(RUN, checkpoint_every=256).fit()
    shutil.copytree(RUN, "straight")
    name, alter = DAMAGE[damage]
    path = RUN / "checkpoints/000002" / name
    path.write_bytes(alter(path.read_bytes())) if alter else path.unlink()
    Trainer(resume=RUN).fit()
    assert capsys.readouterr().err.count("checkpoints/000002 is damaged") == 1
    assert summary(RUN)["resumes"][0]["iteration"] == 2
    assert sorted(os.listdir(RUN / "checkpoints")) == ["000001", "000002.damaged", "000003"]
    assert_same_run(RUN, "straight")


def test_a_run_with_only_damaged_checkpoints_is_not_started_over():
    tiny(RUN).fit()
    (RUN / "checkpoints/000001/arrays.safetensors").write_bytes(b"")
    with pytest.raises(UsageError, match=r"Every checkpoint in .* is damaged"):
        Trainer(resume=RUN)


def test_a_checkpoint_of_a_newer_format_is_refused_by_name():
    tiny(RUN, checkpoint_every=256).fit()
    (RUN / "checkpoints/000002/state.json").write_text('{"format": 2, "all else": "may differ"}')
    with pytest.raises(UsageError, match=r"000002 has format 2, .* reads up to format 1"):
        Trainer(resume=RUN)


@pytest.mark.parametrize("part", ["config", "run", "steering"])
def test_an_option_or_field_of_a_newer_version_is_refused_by_name(part):
    tiny(RUN).fit()
    state = read_latest(RUN)[1]
    state[part]["from_the_future"] = 1
    save_again(state)
    with pytest.raises(UsageError, match="does not know from_the_future"):
        Trainer(resume=RUN)


def test_an_option_or_field_that_an_older_version_lacked_takes_its_default():
    tiny("straight", total_steps=768).fit()
    tiny(RUN).fit()
    state = read_latest(RUN)[1]
    del state["config"]["kl_coef"], state["run"]["plan"]["kl_coef"], state["run"]["generation"]
    save_again(state)
    Trainer(resume=RUN, total_steps=768).fit()
    assert_same_run(RUN, "straight")


def test_a_kill_before_any_step_of_any_write_leaves_a_run_that_resumes(monkeypatch, capsys):
    options = TINY | {"checkpoint_every": 128, "keep_checkpoints": 2, "total_steps": 384}
    options["env"] = "CartPole-v1"
    kills = []

    def after_a_copy(operation):
        def operate(*arguments, **settings):
            kills.append(shutil.copytree(RUN, f"killed-{len(kills)}"))
            return operation(*arguments, **settings)

        return operate

    with monkeypatch.context() as patch:
        for name in "rename", "replace", "unlink", "rmdir":
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        Trainer(resume=RUN, **options).fit()
    assert sum(any(Path(folder).glob("checkpoints/.partial*")) for folder in kills) >= 10
    for folder in kills:
        Trainer(resume=folder, **options).fit()
        assert_same_run(folder, RUN)
        assert Path(folder, BEST_POLICY).read_bytes() == (RUN / BEST_POLICY).read_bytes()
    assert "warning" not in capsys.readouterr().err


def test_arrays_of_any_type_come_back_and_only_one_part_is_held_at_a_time():
    def state(shard):
        kinds = ["?", "u1", "i2", "f2", ">f4", "f8", "u8"]
        arrays = [(np.arange(6).reshape(2, 3).T * shard).astype(kind) for kind in kinds]
        return {"arrays": arrays, "empty": np.zeros((0, 3)), "single": np.array(shard)}

    def parts():
        for shard in range(3):
            assert all(array() is None for array in earlier)
            yield noted(split_shards(range(shard, shard + 1), [state(shard)])[1])

    def noted(arrays):
        earlier.extend(map(weakref.ref, arrays.values()))
        return arrays

    RUN.mkdir()
    earlier = []
    outlines = [split_shards(range(s, s + 1), [state(s)])[0] for s in range(3)]
    write_checkpoint(RUN, {"weights": np.ones(3)}, outlines, parts())
    shards = read_latest(RUN)[1]["shards"]
    np.testing.assert_equal(shards.read(range(1, 3)), [state(1), state(2)])
    assert len(earlier) == 27


def test_a_checkpoint_is_synced_before_it_gets_its_name(monkeypatch):
    synced, fsync = [], os.fsync

    def note(descriptor):
        if not list_checkpoints(RUN):
            synced.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    tiny(RUN).fit()
    (folder,) = list_checkpoints(RUN)
    for path in folder, *folder.iterdir(), RUN / "metrics.jsonl":
        assert path.stat().st_ino in synced, path


# This network's policy file has 37 kB, and its checkpoint's arrays 110 kB.
@pytest.mark.parametrize("room", [20_000, 80_000])
def test_a_disk_that_fills_during_a_save_leaves_the_checkpoint_before_it(room, capsys):
    options = {"hidden": (64, 64), "checkpoint_every": 128}
    tiny("straight", **options).fit()
    with files_limited_to(room) as fill, pytest.raises(TrainingError, match="Free some space"):
        tiny(RUN, **options).fit(lambda trainer, epoch, step: epoch == 5 and fill())
    assert "warning: A checkpoint could not be written" in capsys.readouterr().err
    assert sorted(os.listdir(RUN / "checkpoints")) == ["000001", "000002"]
    assert load_policy(RUN).predict([0, 0, 0, 0]) in (0, 1)
    Trainer(resume=RUN).fit()
    assert_same_run(RUN, "straight")


@pytest.mark.usefixtures("capsys")
def test_a_disk_that_fills_in_the_middle_of_a_row_ends_the_run_and_costs_no_row():
    tiny("straight").fit()
    room = Path("straight/epochs.jsonl").stat().st_size - 20
    with files_limited_to(room) as fill, pytest.raises(TrainingError, match="Cannot write"):
        tiny(RUN, checkpoint_every=384).fit(lambda trainer, epoch, step: epoch == 8 and fill())
    assert not (RUN / "epochs.jsonl").read_text().endswith("\n")
    Trainer(resume=RUN).fit()
    assert_same_run(RUN, "straight")
