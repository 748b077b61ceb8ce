"""The Trainer in one process: resizing, limits, the run folder and life in a notebook."""

import gc
import json
import logging
import os
import signal
import threading
import tomllib
from pathlib import Path

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError, load_policy
from tests.support.core_envs import Counting, watch_the_loss
from tests.support.jobs import command
from tests.support.runs import assert_same_run, rows, summary, tiny, tiny_flags


def by_set_params(trainer):
    trainer.fit(lambda trainer, epoch, step: step == 2 and trainer.set_params(batch_size=50))


def by_assignment(trainer):
    trainer.fit(callback=lambda trainer, epoch, step: setattr(trainer, "batch_size", 50))


def by_fitter(trainer):
    for _ in trainer.fitter():
        trainer.batch_size = 50


@pytest.mark.parametrize("resize", [by_set_params, by_assignment, by_fitter])
def test_a_resize_changes_the_tensors_at_the_loss_from_the_next_epoch(monkeypatch, resize):
    shares, trainer = watch_the_loss(monkeypatch), tiny("run", total_steps=256, shards=1)
    resize(trainer)
    assert [len(share["action"]) for share in shares] == [32] * 4 + [50, 50, 28] * 3
    assert [row["batch_size"] for row in rows("run", "epochs")] == [32, 50, 50, 50]
    assert trainer.batch_size == 50


def test_each_sample_is_used_once_an_epoch_in_a_new_order(monkeypatch):
    shares = watch_the_loss(monkeypatch)
    tiny("run", total_steps=128, shards=3, batch_size=50).fit()
    first, second = np.concatenate([s["obs"]["vector"][:, 0] for s in shares]).reshape(2, 128)
    assert len(set(first)) == 128
    assert set(first) == set(second)
    assert list(first) != list(second)


def test_the_callback_and_fitter_count_from_one_and_yield_the_logged_rows():
    calls, trainer = [], tiny("run", total_steps=256, batch_size=64)
    epochs = list(trainer.fitter(lambda *arguments: calls.append(arguments)))
    assert calls == [(trainer, (step + 1) // 2, step) for step in range(1, 9)]
    assert epochs == list(enumerate(rows("run", "epochs"), 1))
    assert (trainer.env_steps, trainer.grad_steps) == (256, 8)


def test_total_steps_is_never_passed_and_is_missed_by_less_than_one_step_of_each_env():
    sizes = {"num_envs": 6, "rollout_steps": 500, "batch_size": 1500, "total_steps": 4000}
    result = tiny("run", **sizes).fit()
    assert [row["env_steps"] for row in rows("run", "metrics")] == [3000, 3996]
    assert (result["status"], result["reason"]) == ("finished", "total_steps")


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ({"max_grad_steps": 11}, {"grad_steps": 11, "iteration": 2}),
        ({"max_grad_steps": 8}, {"grad_steps": 8, "iteration": 1}),
        ({"target_return": 20}, {"episode_return": 20, "iteration": 3}),
    ],
)
def test_a_limit_finishes_the_run(limit, expected):
    result = tiny("run", env=lambda: Counting(20), total_steps=None, **limit).fit()
    assert (result["status"], result["reason"]) == ("finished", *limit)
    assert {name: result[name] for name in expected} == expected
    assert Path("run/policy.safetensors").exists()


def test_max_minutes_lets_the_iteration_finish():
    def run_out_of_time(trainer, epoch, step):
        trainer.max_minutes = 1e-9

    result = tiny("run", max_minutes=60).fit(run_out_of_time)
    assert (result["status"], result["reason"]) == ("finished", "max_minutes")
    assert result["grad_steps"] == 8


def test_the_run_folder_holds_strict_json_with_the_promised_keys():
    result = tiny("run", env=lambda: Counting(40)).fit()
    for path in Path("run").rglob("*.json*"):
        text = path.read_text()
        for document in text.splitlines() if path.suffix == ".jsonl" else [text]:
            json.loads(document, parse_constant=pytest.fail)
    assert {p.suffix for p in Path("run/checkpoints").rglob("*.*")} == {".json", ".safetensors"}
    epoch, metrics = rows("run", "epochs")[0], rows("run", "metrics")
    assert epoch.keys() >= {"epoch", "iteration", "batch_size", "minibatches", "samples", "lr"}
    assert epoch.keys() >= {"loss_policy", "loss_value", "entropy", "approx_kl", "clip_fraction"}
    assert metrics[0].keys() >= {"env_steps", "grad_steps", "steps_per_second", "noise_scale"}
    assert [row["episode_return"] for row in metrics] == [None, None, 40, 40]
    assert [row["episodes"] for row in metrics] == [0, 0, 8, 8]
    facts = {"format": 1, "status": "finished", "ranks": 1, "shards": 8, "backend": "fused"}
    assert result == summary("run") == result | facts | metrics[-1]
    assert load_policy("run").predict(np.zeros(1)) in (0, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 3, "shards": 3, "max_grad_norm": None},
        {"env": "Pendulum-v1", "preset": "auto", "env_kwargs": {"g": 3.0}},
        {"env": Counting, "env_kwargs": {"length": 5, "truncates": None}},
    ],
)
def test_a_runs_config_repeats_it(options):
    tiny("first", **options).fit()
    Trainer(config="first/config.toml", out="second").fit()
    assert_same_run("first", "second")
    assert Path("first/config.toml").read_text() == Path("second/config.toml").read_text()


def test_the_config_keeps_starting_values_and_no_location():
    by_fitter(tiny("run"))
    stored = tomllib.loads(Path("run/config.toml").read_text())
    assert (stored["batch_size"], stored["shards"]) == (32, 8)
    assert not stored.keys() & {"out", "resume"}


def test_a_new_run_refuses_a_folder_that_holds_another():
    tiny("run").fit()
    before = rows("run", "metrics")
    with pytest.raises(UsageError, match="already holds a run"):
        tiny("run", seed=1).fit()
    assert rows("run", "metrics") == before


def test_runs_with_no_out_get_a_folder_each():
    folders = {tiny(None, total_steps=128).fit()["out"] for _ in range(2)}
    assert folders == {str(path) for path in Path("runs").iterdir()}
    assert len(folders) == 2


class Mine(Exception):
    pass


@pytest.mark.parametrize("error", [Mine("mine"), KeyboardInterrupt(), SystemExit(3)], ids=repr)
@pytest.mark.parametrize("place", ["callback", "step", "reset", "__init__"])
def test_an_exception_reaches_the_caller_as_it_is(place, error):
    def fail(*arguments, **keywords):
        raise error

    env = type("Failing", (Counting,), {place: fail})
    with pytest.raises(type(error)) as caught:
        tiny("run", env=env).fit(fail)
    assert caught.value is error


def process_state():
    gc.collect()
    return {
        "threads": threading.enumerate(),
        "descriptors": len(os.listdir("/dev/fd")),
        "signals": {number: signal.getsignal(number) for number in signal.Signals},
        "variables": dict(os.environ),
        "log handlers": list(logging.root.handlers),
        "numpy's generator": np.random.get_state()[1].tobytes(),
        "backends": sum(type(x).__name__.endswith("Backend") for x in gc.get_objects()),
    }


def test_trainers_in_turn_match_a_fresh_process_and_leak_nothing():
    def every_ending(name):
        tiny(f"{name}-torch", env="Pendulum-v1", backend="torch", timeout=60).fit()
        with pytest.raises(ZeroDivisionError):
            tiny(f"{name}-failed").fit(lambda *_: 1 / 0)
        for _ in tiny(f"{name}-left", seed=5).fitter():
            break
        with pytest.raises(UsageError):
            tiny(f"{name}-refused", env="Nowhere-v0").fit()
        tiny(name).fit()

    every_ending("first")  # what it imports stays
    before = process_state()
    every_ending("second")
    assert process_state() == before
    assert summary("second-left")["status"] == "stopped"
    command("train", *tiny_flags(out="fresh"))
    assert_same_run("second", "fresh")
    assert_same_run("second-torch", "first-torch")
