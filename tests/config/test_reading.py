"""Options as people type and save them."""

from pathlib import Path

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.config.files import read_config
from ppo_mpi.config.flags import parse_flags
from ppo_mpi.config.resolve import resolve
from ppo_mpi.config.values import read_options
from tests.support.runs import heard

CLEAN = 'out = "my runs/café"\ntotal_steps = 1000000\nbatch_size = 64\nlr = 0.0003\n'
MEANING = {"out": "my runs/café", "total_steps": 1_000_000, "batch_size": 64, "lr": 3e-4}


def read(content):
    path = Path("réglages 1.toml")
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_config(path)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends_give_the_clean_files_options(encoding, newline):
    assert read(CLEAN.replace("\n", newline).encode(encoding)) == MEANING


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("0.0003", '"3e-4"'),
        ("1000000", "1e6"),
        ("1000000", "1_000_000"),
        ("1000000", '" 1_000_000 "'),
        ("batch_size", "batch-size"),
        ("batch_size", "Batch_Size"),
        ("batch_size", "[Sizes]\nbatch_size"),
    ],
)
def test_other_spellings_give_the_clean_files_options(clean, typed):
    found = read(CLEAN.replace(clean, typed))
    assert found == MEANING
    assert type(found["total_steps"]) is int


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("batchsize = 64", "Did you mean batch_size"),
        ("epochs = 2.5", "epochs=2.5 is not a whole number"),
        ("epochs = true", "not a finite number"),
        ("lr = nan", "not a finite number"),
        ('total_steps = "1,000"', "Write it like"),
        ('hidden = "1,024"', "comma inside a number"),
        ("batch_size = 1e30", "at most 16,777,216"),
        ("seed = " + "9" * 5000, "not valid TOML"),
        ("batch_size = 1\nbatch-size = 2", "given twice"),
        ("env = “CartPole-v1”", "straight quotes"),
        ("lr =\u00a00.1", "non-breaking space"),
        ("```toml\nlr = 0.1\n```", "Markdown fence"),
        (r'out = "C:\Users\me"', "single quotes"),
        (r'out = "runs\new"', "single quotes"),
        (r'out = "a\u0000"', "null character"),
        ('out = "прогоны/первый"'.encode("cp1251"), "Save the file as UTF-8"),
        ('out = "café"\n# na'.encode() + b"\xefve\n", "line 2: its encoding cannot be told"),
        (" \n", "is empty"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_name_and_the_cause(content, message):
    with pytest.raises(UsageError, match=f"réglages 1.toml.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--total-steps 1e6", {"total_steps": 1_000_000}),
        ("--Total_Steps=1_000", {"total_steps": 1000}),
        ("--target-return -1e2", {"target_return": -100}),
        ("--hidden 32 16", {"hidden": (32, 16)}),
        ("--hidden 32,16", {"hidden": (32, 16)}),
        ("--algo PPO_EWMA", {"algo": "ppo-ewma"}),
        ("--verbose --no-tensorboard", {"verbose": True, "tensorboard": False}),
        ("--max-grad-norm none --info-keys none", {"max_grad_norm": None, "info_keys": ()}),
        ("--env-kwargs none", {"env_kwargs": {}}),
        (
            "--env-kwargs g=9.8 map=4x4 on=True",
            {"env_kwargs": {"g": 9.8, "map": "4x4", "on": True}},
        ),
        ('--env-kwargs {"g": 9.8}', {"env_kwargs": {"g": 9.8}}),
    ],
)
def test_flags_are_understood(flags, expected):
    assert read_options(parse_flags(flags.split())) == expected


def test_keywords_take_numpy_numbers_paths_and_none():
    typed = {"batch_size": np.int64(8), "lr": np.float32(0.5), "out": Path("a"), "wrappers": None}
    assert read_options(typed) == {"batch_size": 8, "lr": 0.5, "out": "a", "wrappers": ()}


def test_flags_beat_the_file_which_beats_the_preset_which_beats_the_defaults():
    Path("mine.toml").write_text("epochs = 3\nlr = 0.5")
    trainer, preset = Trainer(config="mine.toml", lr=0.25), resolve({}, 1)
    assert (trainer.lr, trainer.epochs) == (0.25, 3)
    assert trainer.total_steps == preset.total_steps != Trainer(preset="none").total_steps


def test_a_presets_num_envs_rises_to_the_shards_with_a_notice():
    said = []
    with heard(said.append):
        assert resolve({}, 100).num_envs == 100
    assert "rises" in said[-1]


@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "HalfCheetah-v5"])
def test_a_preset_covers_the_environment_and_serves_eight_ranks(env):
    config = resolve({"env": env}, 8)
    assert config.preset in ("classic", "mujoco")
    assert config.num_envs >= 8
