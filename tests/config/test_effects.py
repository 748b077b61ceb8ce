"""An option with no effect is refused by name, unless a preset, a file or a grid explains it."""

import shutil
from pathlib import Path

import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.config.flags import parse_flags
from ppo_mpi.sweep import grid_points
from tests.support.jobs import ROOT
from tests.support.runs import rows, tiny

TEXT = {"lm": "some/model", "prompts": "prompts.txt", "reward": "some:reward"}


@pytest.mark.parametrize(
    ("others", "name", "value"),
    [
        ({}, "aux_epochs", 3),
        ({"algo": "ppg"}, "ewma_decay", 0.5),
        ({}, "memory_size", 32),
        ({}, "prioritized", True),
        ({}, "eval_episodes", 3),
        ({}, "reference_batch_size", 64),
        ({"epochs": 1}, "recompute_advantages", True),
        ({"model": "mine:network"}, "hidden", 32),
        ({"optimizer": "torch.optim:SGD"}, "adam_epsilon", 1e-3),
        ({"env": "Pendulum-v1", "distribution": "beta"}, "log_std", -1),
        (TEXT, "group_size", 4),
        (TEXT, "activation", "relu"),
        (TEXT, "log_std", -1),
        (TEXT | {"algo": "grpo"}, "gamma", 0.9),
        (TEXT | {"algo": "rloo"}, "vf_coef", 0.2),
    ],
)
def test_it_is_refused_as_a_keyword_and_in_a_file_unless_it_is_allowed(others, name, value):
    Path("mine.toml").write_text(f"{name} = '{value}'")
    for given in {name: value}, {"config": "mine.toml"}:
        with pytest.raises(UsageError, match=f"^{name} has no effect without"):
            Trainer(**others, **given)
        Trainer(**others, **given, allow_unused=name)


def test_a_schedule_for_it_is_refused_too():
    with pytest.raises(UsageError, match=r"^adaptive_kl has no effect"):
        Trainer(schedule={"adaptive_kl": "0:0.03,100:0.01"})


def test_a_value_that_its_schedule_beats_is_refused_unless_a_file_gave_it():
    with pytest.raises(UsageError, match=r"^clip=0\.1 has no effect beside its schedule"):
        Trainer(clip=0.1, schedule="clip=0:0.3,99:0")
    Path("mine.toml").write_text("clip = 0.1")
    assert Trainer(config="mine.toml", schedule="clip=0:0.3,99:0").clip == 0.3


def test_a_flag_that_overrules_a_file_releases_what_depends_on_that():
    Path("ppg.toml").write_text("algo = 'ppg'\naux_epochs = 3")
    assert Trainer(config="ppg.toml", algo="ppo").algo == "ppo"
    with pytest.raises(UsageError, match=r"^clone_coef has no effect"):
        Trainer(config="ppg.toml", algo="ppo", clone_coef=2)


def test_a_copy_of_a_runs_config_opens_but_an_edit_with_no_effect_is_refused():
    released = ROOT / "tests/fixtures/format1/kinds/compiled/config.toml"
    Path("old.toml").write_text(released.read_text().replace("aux_epochs = 6", "aux_epochs = 2"))
    Trainer(config="old.toml", out="run", total_steps=128).fit()
    shutil.copy("run/config.toml", "copy.toml")
    assert Trainer(config="copy.toml").aux_epochs == 2
    Path("copy.toml").write_text(Path("copy.toml").read_text().replace("min = 64", "min = 8"))
    with pytest.raises(UsageError, match=r"^batch_min has no effect"):
        Trainer(config="copy.toml")


def test_a_resume_and_a_live_change_answer_only_for_what_they_change(capsys):
    tiny("run", aux_epochs=3, allow_unused="aux_epochs", total_steps=128).fit()
    with pytest.raises(UsageError, match=r"^eval_episodes has no effect"):
        Trainer(resume="run", eval_episodes=3)
    trainer = Trainer(resume="run", aux_epochs=3, total_steps=384)
    for epoch, _ in trainer.fitter():
        if epoch == 3:
            trainer.adaptive_kl = 0.02
        if epoch == 4:
            trainer.adaptive_kl = 0.01
            trainer.lr_schedule = "adaptive"
    assert "Refused adaptive_kl=0.02" in capsys.readouterr().err
    changes = [row["values"] for row in rows("run", "changes")[1:]]
    assert changes == [{"adaptive_kl": 0.01}, {"lr_schedule": "adaptive"}]


@pytest.mark.parametrize(
    ("grid", "shared", "allowed"),
    [
        (["algo=ppo,ppg"], {"aux_epochs": 2, "memory_size": 8}, {"aux_epochs"}),
        (["recurrent=none,gru", "memory_size=8,16"], {}, {"memory_size"}),
        (["env=CartPole-v1,Pendulum-v1"], {"log_std": -1, "aux_epochs": 2}, {"env", "log_std"}),
        (["aux_epochs=2,3"], {}, set()),
    ],
)
def test_a_sweep_allows_its_control_arm_what_has_an_effect_on_another(grid, shared, allowed):
    for point in grid_points(grid, [], shared, Path("sweep")):
        listed = parse_flags(point.flags).get("allow_unused", [])
        assert {name for names in listed for name in names.split(",")} == allowed
