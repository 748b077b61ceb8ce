import json
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_mpi import Trainer, UsageError, control
from ppo_mpi.config.flags import run_command
from ppo_mpi.config.options import LIVE_OPTIONS
from ppo_mpi.config.values import read_live_values
from ppo_mpi.run.folder import FolderLock
from ppo_mpi.run.inbox import Inbox, send
from tests.support.jobs import command, started
from tests.support.runs import assert_same_run, rows, summary, tiny, tiny_flags
from tests.support.steering import column

# Each step takes a millisecond, so that a job that waits to be steered stays short.
SLOW = {"env": "tests.support.steering:slow_cartpole", "total_steps": 10**9, "num_envs": 4}
SLOW |= {"normalize_obs": True}  # for novelty
SETTINGS = {
    "batch_size": 24,
    "lr": 0.002,
    "epochs": 3,
    "ent_coef": 0.02,
    "clip": 0.1,
    "rollout_steps": 12,
    "num_envs": 6,
    "total_steps": 10**8,
    "max_grad_steps": 10**7,
    "max_minutes": 60.0,
    "target_return": 1000.0,
    "lr_schedule": "adaptive",
    "adaptive_kl": 0.01,
    "value_clip": 5.0,
    "vf_coef": 0.3,
    "kl_coef": 0.1,
    "max_grad_norm": None,
    "target_kl": 0.5,
    "gamma": 0.9,
    "gae_lambda": 0.8,
    "weight_decay": 0.01,
    "novelty": 0.1,
}


@pytest.fixture
def tell(capsys):
    """Run the control command on the folder `run`, and return what it printed."""

    def tell(*words, status=0):
        found = run_command(control.main, ["run", *words])
        printed = capsys.readouterr()
        assert found == status, printed
        return printed.err if status else printed.out

    return tell


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_live_job_obeys_every_command_and_its_record_repeats_it(tell, monkeypatch):
    assert SETTINGS.keys() == set(LIVE_OPTIONS)
    with started("-m", "ppo_mpi.train", "--out", "run", *tiny_flags(**SLOW), ranks=2) as job:
        wait_until(Path("run/metrics.jsonl").exists)
        assert stat.S_IMODE(Path("run/control").stat().st_mode) == 0o700
        assert not Path("run").stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)

        answer = command("control", "run", "set", "batch_size=16").stdout
        epoch = rows("run", "changes")[0]["epoch"]
        assert answer == f"Took hold at epoch {epoch}: batch_size 32 -> 16\n"
        assert "no effect without lr_schedule=adaptive" in tell("set", "adaptive_kl=0.02", status=2)
        for name, value in SETTINGS.items():
            assert f": {name} " in tell("set", f"{name}={value}")
            assert value is None or f"\n{name}: {value}\n" in tell("status")
        assert tell("status").startswith("status: running\nranks: 2\n")
        assert "Nothing to change" in tell("set", "batch-size=24")
        assert "larger than the rollout" in tell("set", "batch_size=2000", "lr=1", status=2)
        assert "fewer than the 4 shards" in tell("set", "num_envs=1", "batch_size=2", status=2)
        assert "memory" in tell("set", "num_envs=1e6", "rollout_steps=2000", status=2)
        assert Path(tell("checkpoint").split()[1]).exists()
        last = tell("stop")
        assert job.wait(60) == 0

    assert last == f"The run stopped after epoch {column('run', 'epoch')[-1]}.\n"
    assert column("run", "batch_size")[epoch - 2 : epoch] == [32, 16]
    assert column("run", "samples")[-1] == 72
    assert summary("run")["plan"].items() >= SETTINGS.items()
    assert [row["source"] for row in rows("run", "changes")] == ["control"] * (1 + len(SETTINGS))
    assert os.listdir("run/control") == ["plan.json"]
    assert "not alive (status: stopped)" in tell("set", "lr=0.1", status=1)

    def stop_there(trainer, epoch, total_step):
        if total_step == summary("run")["grad_steps"]:
            trainer.stop()

    monkeypatch.setattr("tests.support.steering.PAUSE", 0)
    Trainer(config="run/config.toml", replay_changes="run", out="again").fit(stop_there)
    assert_same_run("run", "again")


def test_a_killed_job_is_reported_to_a_waiting_command_and_to_later_ones(tell):
    flags = tiny_flags(**SLOW | {"rollout_steps": 100_000, "hidden": (2,)})
    with (
        started("-m", "ppo_mpi.train", "--out", "run", *flags) as job,
        ThreadPoolExecutor() as pool,
    ):
        wait_until(lambda: list(Path("run").glob("checkpoints/[0-9]*")))  # past the first boundary
        assert "was withdrawn" in tell("set", "lr=0.1", "--wait", "0.1", status=1)
        waiting = pool.submit(tell, "stop", status=1)
        wait_until(lambda: list(Path("run/control").glob("*.request")))
        job.kill()
        assert "not alive" in waiting.result()
    assert tell("status").startswith("status: not alive")
    assert not list(Path("run/control").glob("*.request"))


def test_status_into_a_closed_pipe_is_quiet():
    tiny("run").fit()
    reader, writer = os.pipe()
    os.close(reader)
    assert command("control", "run", "status", stdout=writer).stderr == ""
    os.close(writer)


def test_bad_and_half_written_requests_change_nothing():
    whole = json.dumps({"command": "set", "values": {"batch_size": 64}})
    refused = [whole[:-9], "", "[]", "[" * 50_000, whole + " " * 70_000, '{"command": ["stop"]}']
    for values in 3, {"seed": 1}, {"lr": float("nan")}, {"epochs": [2]}, {"\ud800": 1}:
        refused.append(json.dumps({"command": "set", "values": values}))
    folder = Path("run/control")

    def litter(trainer, epoch, total_step):
        if total_step == 1:
            for number, text in enumerate(refused):
                (folder / f"{number}.request").write_text(text)
            (folder / "binary.request").write_bytes(b"\xff\xfe\xfd")
            (folder / ".unfinished.request.partial").write_text(whole)
            (folder / "folder.request").mkdir()
            os.mkfifo(folder / "pipe.request")
            time.sleep(0.06)

    tiny("alone").fit()
    tiny("run").fit(litter)
    assert_same_run("alone", "run")
    replies = [json.loads(path.read_text()) for path in folder.glob("*.reply")]
    assert [list(reply) for reply in replies] == [["refused"]] * (len(refused) + 2)


_SCALARS = st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text()


@given(st.data())
def test_any_value_is_refused_or_can_be_recorded(data):
    for name in LIVE_OPTIONS:
        value = data.draw(_SCALARS | st.lists(_SCALARS, max_size=2) | st.just({"a": 1}))
        try:
            values = read_live_values({name: value})
        except UsageError as error:
            assert name in str(error)  # noqa: PT017
        else:
            assert json.loads(json.dumps(values, allow_nan=False)) == values


def test_a_request_sent_while_a_job_resumes_arrives_and_a_dead_senders_does_not():
    tiny("run").fit()
    Path("run/control/0.request").write_text('{"command": "stop"}')
    with ThreadPoolExecutor() as pool, closing(FolderLock(Path("run"))):
        answer = pool.submit(send, Path("run"), {"command": "checkpoint"}, 60)
        wait_until(lambda: len(list(Path("run/control").glob("*.request"))) == 2)
        inbox, taken = Inbox(lambda: Path("run")), []
        wait_until(lambda: taken.extend(inbox.take()) or taken)
        assert [request for request, _ in taken] == [{"command": "checkpoint"}]
        taken[0][1]({"epoch": 3})
        assert answer.result() == {"epoch": 3}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["set"], "NAME=VALUE"),
        (["set", "batch_size"], "NAME=VALUE"),
        (["stop", "lr=1"], "only set"),
        (["set", "batchsize=64"], "batch_size"),
        (["set", "epochs=2.5"], "whole"),
        (["set", "seed=1"], "cannot change in a live run"),
        (["checkpoint", "--now"], "Only stop"),
        (["stop", "--wait", "nan"], "--wait"),
        (["status"], "There is no run in run"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_sent(tell, words, message):
    assert message in tell(*words, status=2)
