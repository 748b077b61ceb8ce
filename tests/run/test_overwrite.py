import os
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.io_wrapper import GetLogdirSubdirectories

from ppo_mpi import Trainer, UsageError, compare
from ppo_mpi.run import folder
from tests.support.runs import assert_same_run, heard, tiny

SHORT = {"total_steps": 128}


def content(run):
    found = (path for path in Path(run).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(run)): path.read_bytes() for path in found}


@pytest.fixture
def earlier():
    tiny("runs/a", **SHORT).fit()
    return content("runs/a")


def test_each_earlier_run_is_kept_whole_and_the_new_one_is_as_in_an_empty_folder(earlier, capsys):
    with pytest.raises(UsageError, match="move it aside with `overwrite`"):
        tiny("runs/a")
    Path("runs/a/model").mkdir()
    Path("runs/a/model/mine.py").write_text("mine")
    said = []
    with heard(said.append):
        for seed in 1, 2:
            tiny("runs/a", seed=seed, overwrite=True, **SHORT).fit()
    assert f"The earlier run is now in {Path.cwd()}/runs/a/.overwritten/2" in said
    kept = content("runs/a/.overwritten/1")
    assert {k.replace("overwritten", "tfevents"): v for k, v in kept.items()} == earlier
    assert "seed = 1" in Path("runs/a/.overwritten/2/config.toml").read_text()
    assert Path("runs/a/model/mine.py").read_text() == "mine"

    tiny("fresh", seed=2, overwrite=True, **SHORT).fit()
    assert_same_run("runs/a", "fresh")
    for name in "config.toml", "given.json":
        assert "overwrite" not in Path("runs/a", name).read_text()
    assert list(GetLogdirSubdirectories("runs")) == ["runs/a/tensorboard"]
    compare.main(["runs", "--json"])
    assert "overwritten" not in capsys.readouterr().out

    Trainer(resume="runs/a/.overwritten/1", total_steps=256).fit()
    tiny("longer", total_steps=256).fit()
    assert_same_run("runs/a/.overwritten/1", "longer")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "Nowhere-v0"}, "Nowhere"),
        ({"log_std": -1}, "continuous actions"),
        ({"resume": "runs/a"}, "Give one of them"),
        ({"warm_start": "runs/../runs/a"}, "warm_start reads"),
        ({"warm_start": "runs/a/best_policy.safetensors"}, "warm_start reads"),
        ({"replay_changes": "runs/a"}, "replay_changes reads"),
        ({"env_kwargs": {"rival": "runs/a/policy.safetensors"}}, "env_kwargs reads"),
    ],
)
def test_a_run_that_is_refused_moves_nothing(earlier, options, message):
    with pytest.raises(UsageError, match=message):
        tiny("runs/a", overwrite=True, **options).fit()
    assert content("runs/a") == earlier


def test_a_live_run_is_not_moved(monkeypatch):
    def again(*_):
        with pytest.raises(UsageError, match="Another job is writing"):
            tiny("run", overwrite=True).fit()

    monkeypatch.setattr(folder, "_PATIENCE_SECONDS", 0)
    tiny("run", max_grad_steps=1).fit(again)
    assert not Path("run/.overwritten").exists()


def test_a_folder_with_no_run_is_not_touched():
    Path("mine").mkdir()
    Path("mine/policy.safetensors").write_text("mine")
    with pytest.raises(UsageError, match=r"already holds policy\.safetensors"):
        tiny("mine", overwrite=True)
    assert os.listdir("mine") == ["policy.safetensors"]


def test_a_run_can_be_repeated_from_its_own_config_and_its_script_debugged(earlier, monkeypatch):
    Trainer(config="runs/a/config.toml", out="runs/a", overwrite=True).fit()
    assert_same_run("runs/a", "runs/a/.overwritten/1")
    before = content("runs/a")
    monkeypatch.setenv("PPO_MPI_DEBUG", "runs/a")
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    tiny("runs/a", overwrite=True, **SHORT).fit()
    assert content("runs/a") == before


def test_a_move_that_was_cut_short_is_finished_by_the_next(earlier):
    Path("runs/a/.overwritten/.partial").mkdir(parents=True)
    Path("runs/a/policy.safetensors").rename("runs/a/.overwritten/.partial/policy.safetensors")
    tiny("runs/a", overwrite=True, **SHORT).fit()
    assert os.listdir("runs/a/.overwritten") == ["1"]
    assert len(content("runs/a/.overwritten/1")) == len(earlier)


def test_the_best_policy_of_an_earlier_task_moves_with_its_run():
    held_out = {"eval_env_kwargs": {"sutton_barto_reward": True}, "eval_episodes": 1}
    tiny("runs/b", eval_every=128, eval_episodes=1, **SHORT).fit()
    Trainer(resume="runs/b", total_steps=256, **held_out).fit()
    name = "best_policy_until_128.safetensors"
    kept = content("runs/b")[name]
    with pytest.raises(UsageError, match="warm_start reads"):
        tiny("runs/b", overwrite=True, warm_start=f"runs/b/{name}")
    tiny("runs/b", overwrite=True, **SHORT).fit()
    assert content("runs/b/.overwritten/1")[name] == kept
    assert not Path("runs/b", name).exists()
