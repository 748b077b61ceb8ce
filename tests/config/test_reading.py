"""Options as people type and save them."""

import json
from pathlib import Path

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.config.files import read_config
from ppo_mpi.config.flags import parse_flags
from ppo_mpi.config.resolve import resolve
from ppo_mpi.config.values import read_options
from ppo_mpi.sweep import grid_points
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
        ("--hidden 64,64", {"hidden": (64, 64)}),
        ("--hidden 512,256,128", {"hidden": (512, 256, 128)}),
        ("--hidden 8 --hidden 1_536", {"hidden": (1536,)}),
        ("--wrappers a:b --wrappers c:d", {"wrappers": ("a:b", "c:d")}),
        ("--env-kwargs a=1 --env-kwargs b=2", {"env_kwargs": {"a": 1, "b": 2}}),
        ("--env-kwargs {'g': (1, None)}", {"env_kwargs": {"g": (1, None)}}),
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


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (".5", 0.5),
        ("10_000", 10_000),
        ("(3,4)", (3, 4)),
        ("FALSE", False),
        ("no", False),
        ("+2.", 2.0),
        ("-inf", -np.inf),
        ("[pos,vel]", ["pos", "vel"]),
        ("[(-.5,1e-3),true]", [(-0.5, 0.001), True]),
        ("'no'", "no"),
        ('"3,4"', "3,4"),
        *((text, text) for text in ["007", "1.2.3", "2024-01-02", "[a-z]", r"C:\new", "a,b", ""]),
    ],
)
def test_an_environments_argument_has_the_type_that_it_was_written_in(typed, expected):
    found = read_options(parse_flags(["--env-kwargs", f"key={typed}"]))["env_kwargs"]["key"]
    assert repr(found) == repr(expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden 1,536", "comma inside a number"),
        ("--value-hidden 256 4,096", "comma inside a number"),
        ("--hidden 512,12,288", "comma inside a number"),
        ("--total-steps 100.000", "may mark thousands"),
        ("--env-kwargs limit=10,000", "no one value"),
        ("--env-kwargs g=9,8", "no one value"),
        ("--env-kwargs a=1,b=2", "no one value"),
        ("--env-kwargs a=1 a=2", "key twice"),
    ],
)
def test_a_flag_with_two_readings_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        read_options(parse_flags(flags.split()))


@pytest.mark.parametrize("axis", ["batch_size=512,1,024", "hidden=1,536", "lr=0,001"])
def test_so_is_a_grid(axis):
    with pytest.raises(UsageError, match="comma inside a number"):
        grid_points([axis], [], {}, Path("sweep"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read(encoding):
    text = json.dumps(MEANING | {"max_grad_norm": None, "Model": {"hidden": [8]}}, indent=2)
    Path("config.JSON").write_text(text, encoding)
    assert read_config("config.JSON") == MEANING | {"max_grad_norm": None, "hidden": (8,)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"lr": 0.1,}', "not valid JSON: .* line 1.* no comma after the last"),
        ('{"lr": 0.1, "lr": 0.2}', "lr is given twice"),
        (r'{"out": "C:\Users"}', "Double each backslash"),
        ("[1]", "holds no options"),
        ('{"architectures": ["GPT2LMHeadModel"]}', "config of a Hugging Face model"),
    ],
)
def test_json_that_holds_no_clear_options_is_refused(text, message):
    Path("config.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        Trainer(config="config.json")


def test_a_quoted_switch_stays_text_with_a_warning(capsys):
    Path("mine.toml").write_text('env_kwargs = { slippery = "False" }')
    assert Trainer(config="mine.toml").env_kwargs == {"slippery": "False"}
    assert "slippery='False' is quoted" in capsys.readouterr().err


def test_keywords_take_numpy_numbers_paths_and_none():
    typed = {"batch_size": np.int64(8), "lr": np.float32(0.5), "out": Path("a"), "wrappers": None}
    assert read_options(typed) == {"batch_size": 8, "lr": 0.5, "out": "a", "wrappers": ()}


def test_flags_beat_the_file_which_beats_the_preset_which_beats_the_defaults():
    Path("mine.toml").write_text("epochs = 3\nlr = 0.5")
    trainer, preset = Trainer(config="mine.toml", lr=0.25), resolve({}, 1)
    assert (trainer.lr, trainer.epochs) == (0.25, 3)
    assert trainer.total_steps == preset.total_steps != Trainer(preset="textbook").total_steps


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
