"""The real libraries, on local files only."""

import json
import struct
import threading
from pathlib import Path

import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.run import trackers
from tests.support.runs import assert_same_run, rows, tiny


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": tmp_path / "cache",
        "WANDB_CONFIG_DIR": tmp_path / "config",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
    }.items():
        monkeypatch.setenv(name, str(value))


def mlflow_runs():
    """Each run, with the steps and values of its grad_steps."""
    import mlflow

    client = mlflow.MlflowClient()
    found = client.search_runs([client.get_experiment_by_name("ppo_mpi").experiment_id])
    histories = (client.get_metric_history(run.info.run_id, "grad_steps") for run in found)
    return [(run, [(m.step, m.value) for m in h]) for run, h in zip(found, histories, strict=True)]


def wandb_records(path):
    """A LevelDB log: blocks of 32 KiB, in which each piece has a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pieces += data[place + 7 : place + 7 + length]
        place += 7 + length
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_mlflow_gets_one_run_with_each_row_once_across_a_crash_and_a_resume():
    def crash(trainer, epoch, step):
        assert step < 28

    with pytest.raises(AssertionError):
        tiny("a", seed=7, sinks=["mlflow"], checkpoint_every=256).fit(crash)
    ((run, history),) = mlflow_runs()
    assert (run.info.status, len(history)) == ("FAILED", 3)
    Trainer(resume="a").fit()
    ((run, history),) = mlflow_runs()
    assert history == [(128, 8), (256, 16), (384, 24), (512, 32)]
    assert (run.info.status, run.info.run_name, run.data.params["seed"]) == ("FINISHED", "a", "7")
    assert run.data.metrics["loss_value"] == rows("a", "epochs")[-1]["loss_value"]


def test_a_copy_of_a_run_is_a_new_run_of_the_tracker_with_the_rows_so_far():
    tiny("a", sinks=["mlflow"], total_steps=128).fit()
    Trainer(resume="a", out="b", total_steps=256).fit(lambda t, *_: t.log(**{"a/../b%": 1}))
    found = {run.info.run_name: history for run, history in mlflow_runs()}
    assert found == {"a": [(128, 8)], "b": [(128, 8), (256, 16)]}


def test_wandb_gets_one_run_across_a_resume_and_no_secret_of_the_command_line(monkeypatch):
    import wandb

    monkeypatch.setattr("sys.argv", ["train.py", "--env-kwargs", "api_key=k3y-of-mine"])
    try:
        tiny("a", seed=7, sinks=["wandb"], total_steps=256).fit()
        Trainer(resume="a", total_steps=512).fit()
    finally:
        wandb.teardown()
    files = sorted(Path("a/wandb").glob("offline-*/*.wandb"))
    assert not any(b"k3y-of-mine" in path.read_bytes() for path in Path("a").rglob("*.*"))
    records = [record for file in files for record in wandb_records(file)]
    runs = [record.run for record in records if record.HasField("run")]
    assert {run.run_id for run in runs} == {json.loads(Path("a/wandb.json").read_text())["id"]}
    assert {item.key: item.value_json for item in runs[0].config.update}["seed"] == "7"
    logged = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    assert [(row["_step"], row["grad_steps"]) for row in logged] == [
        (128 * count, 8 * count) for count in (1, 2, 3, 4)
    ]


def test_a_tracker_that_fails_costs_one_warning_and_gets_its_rows_at_the_next_resume(capsys):
    Path("mlruns").write_text("a file is in the way")
    tiny("a", sinks=["mlflow"]).fit()
    assert capsys.readouterr().err.count("The sink Mlflow failed") == 1
    tiny("plain").fit()
    assert_same_run("a", "plain")
    Path("mlruns").unlink()
    Trainer(resume="a").fit()
    assert len(mlflow_runs()[0][1]) == 4


def test_a_tracker_that_never_answers_does_not_hold_up_the_run(monkeypatch, capsys):
    answer = threading.Event()

    class Silent(trackers.Mlflow):
        def _work(self):
            answer.wait()

    monkeypatch.setattr(trackers, "_PATIENCE_SECONDS", 0.01)
    assert tiny("a", sinks=[Silent]).fit()["status"] == "finished"
    answer.set()
    assert "no answer" in capsys.readouterr().err


def test_a_mistyped_tracker_is_refused():
    with pytest.raises(UsageError, match="Did you mean wandb"):
        tiny("a", sinks=["wanb"]).fit()


@pytest.mark.parametrize("uri", ["", "mlruns"])
def test_mlflow_keeps_its_local_store_when_a_resume_has_another_working_folder(
    uri, monkeypatch, tmp_path
):
    tiny("earlier", sinks=["mlflow"], total_steps=128).fit()  # so that ./mlruns is the default
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    tiny("a", sinks=["mlflow"], total_steps=128).fit()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Trainer(resume="../a", total_steps=256).fit()
    assert not list(Path().iterdir())
    monkeypatch.chdir(tmp_path)
    found = [history for run, history in mlflow_runs() if run.info.run_name == "a"]
    assert found == [[(128, 8), (256, 16)]]


def test_an_mlflow_store_that_lacks_the_run_gets_all_of_its_rows(monkeypatch, tmp_path):
    tiny("a", sinks=["mlflow"], total_steps=128).fit()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "other").as_uri())
    Trainer(resume="a", total_steps=256).fit()
    assert [history for _, history in mlflow_runs()] == [[(128, 8), (256, 16)]]
