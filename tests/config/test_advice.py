"""Advice names keywords in Python, and flags in a command."""

import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest

from ppo_mpi import Trainer, UsageError, evaluate_policy, load_policy, train
from ppo_mpi.config.flags import run_command
from tests.support.jobs import command
from tests.support.runs import tiny, tiny_flags

TOO_LARGE = {"num_envs": 2, "rollout_steps": 5, "batch_size": 2000}


def test_one_refusal_advises_flags_in_a_command_and_keywords_in_python(capsys):
    assert run_command(train.main, tiny_flags(**TOO_LARGE)) == 2
    assert "Lower --batch-size, or raise --num-envs or --rollout-steps." in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"Lower batch_size, or raise num_envs or rollout_steps\."):
        tiny("run", **TOO_LARGE).fit()


def test_ranks_advise_as_the_process_that_started_them_does():
    with pytest.raises(UsageError, match="Check `env_kwargs`"):
        tiny("a", ranks=2, env_kwargs={"mass": 2}).fit()
    result = command("train", "--ranks", 2, "--out", "b", "--env-kwargs", "mass=2", status=2)
    assert "Check --env-kwargs" in result.stderr


def test_a_notice_advises_keywords(capsys):
    tiny("run", batch_auto=True, batch_min=64, batch_max=64, quiet=False)
    assert "Lower batch_min, or raise epochs or num_envs." in capsys.readouterr().out


@pytest.mark.parametrize("read", [load_policy, evaluate_policy])
def test_reading_a_policy_advises_keywords(read):
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.writestr("policy.pth", "")
    with pytest.raises(UsageError, match="Start a run from it with `warm_start`"):
        read("model.zip")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lm": "m", "prompts": "p", "reward": "r", "backend": "fused"}, "Use backend='torch'."),
        ({"atari_preprocessing": True}, "Pass atari_preprocessing=False."),
        ({"zzz": 1}, "docs/options.md lists the options."),
        ({"out": "with --lr 3"}, "with --lr 3 is a file. Pass a folder as `out`."),
        ({"algo": "Try. Pass --lr 3"}, "algo='Try. Pass --lr 3' must be one of"),
    ],
)
def test_flags_become_keywords_with_their_values_but_the_users_text_stays(options, message):
    Path("with --lr 3").touch()
    with pytest.raises(UsageError) as refusal:
        Trainer(**options).fit()
    assert message in str(refusal.value)


def test_a_path_with_a_flag_in_it_stays_in_any_sentence(capsys):
    tiny("./v2. try --lr 3 (--no-quiet)/", total_steps=128, quiet=False).fit()
    assert "The run is in v2. try --lr 3 (--no-quiet)\n" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"^no\. 1 --seed 4 does not exist"):
        load_policy("no. 1 --seed 4")


def test_an_environments_own_words_stay(capsys):
    def refusing(mass):
        raise TypeError("Bad 'mass'. Start the simulator with --threads 2")

    def warning():
        warnings.warn("Slow. Start the simulator with --device cuda.", stacklevel=1)
        return gym.make("CartPole-v1")

    with pytest.raises(UsageError, match=r"with --threads 2\. Check `env_kwargs`"):
        tiny("a", env=refusing, env_kwargs={"mass": 1}).fit()
    tiny("b", env=warning, total_steps=128).fit()
    assert "with --device cuda." in capsys.readouterr().err
