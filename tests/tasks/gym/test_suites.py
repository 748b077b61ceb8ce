import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError, evaluate_policy
from ppo_mpi.config.options import Config
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.source import EnvSource
from tests.support.compiled_envs import Balance
from tests.support.jobs import command
from tests.support.puzzles import Count
from tests.support.runs import assert_same_run, rows, summary, tiny, tiny_flags

ATARI = {"num_envs": 2, "rollout_steps": 12, "batch_size": 24, "epochs": 1, "total_steps": 48}


def test_pong_trains_on_2_ranks_from_its_preset_with_no_banner():
    flags = "--env ALE/Pong-v5 --num-envs 2 --total-steps 32 --out run"
    result = command("train", *flags.split(), ranks=2)
    assert "preset atari" in result.stdout
    assert "A.L.E" not in result.stdout + result.stderr
    assert (summary("run")["env_steps"], summary("run")["grad_steps"]) == (32, 4)


def test_an_atari_run_resumes_exactly(capsys):
    options = ATARI | {"env": "ALE/Breakout-v5", "quiet": True}
    Trainer(out="whole", **options).fit()
    Trainer(out="parts", **options).fit(lambda trainer, *_: trainer.stop())
    Trainer(resume="parts").fit()
    assert "not exact" not in capsys.readouterr().err
    assert_same_run("whole", "parts")


def atari(env_id, **options):
    return EnvSource(Config(env_id, atari_preprocessing=True, frame_stack=4, **options)).single()


def test_the_preprocessing_is_gymnasiums_standard_one():
    ours = atari("ALE/SpaceInvaders-v5", env_kwargs={"repeat_action_probability": 0.0})
    plain = gym.wrappers.AtariPreprocessing(gym.make("SpaceInvadersNoFrameskip-v4"))
    theirs = gym.wrappers.FrameStackObservation(plain, 4)
    assert np.array_equal(ours.reset(seed=1)[0], theirs.reset(seed=1)[0])
    rewards = set()
    for action in np.random.default_rng(0).integers(6, size=150):
        (obs, reward, *_), expected = ours.step(action), theirs.step(action)
        assert np.array_equal(obs, expected[0])
        rewards.add(reward)
    assert obs.shape == (4, 84, 84)
    assert max(rewards) >= 5


def test_a_quarter_of_the_frames_of_a_v5_game_keep_the_last_action(monkeypatch):
    env, received = atari("ALE/Pong-v5"), []
    env.reset(seed=0)
    step = env.unwrapped.step
    monkeypatch.setattr(env.unwrapped, "step", lambda a: received.append(a) or step(a))
    chosen = np.arange(400) % 5 + 1
    for action in chosen:
        env.step(action)
    assert np.mean(received[::4] != chosen) == pytest.approx(0.25, abs=0.06)


def test_ales_own_vector_form_gives_unclipped_rewards():
    envs = EnvSource(Config("ALE/SpaceInvaders-v5", vector="native")).group([0], Seeds(0))
    actions = np.random.default_rng(0).integers(6, size=(150, 1, 1)).astype(np.float32)
    assert max(envs.step(action).reward[0] for action in actions) >= 5
    envs.close()


def test_wrappers_apply_in_order_to_an_environment_made_with_env_kwargs():
    def changing(change):
        return lambda env: gym.wrappers.TransformReward(env, change)

    wrappers = [changing(lambda reward: reward + 1), changing(lambda reward: reward * 10 + 1)]
    result = tiny("run", env_kwargs={"max_episode_steps": 3}, wrappers=wrappers).fit()
    assert result["episode_return"] == 63


def test_lunar_lander_trains_from_a_preset():
    result = Trainer("LunarLander-v3", out="run", quiet=True, total_steps=256).fit()
    assert result["grad_steps"] > 0
    assert rows("run", "epochs")[0]["entropy"] == pytest.approx(np.log(4), abs=0.01)


@pytest.mark.parametrize("vector", ["compiled", "sync"])
def test_gymnasiums_own_mujoco_model_earns_no_warning_and_no_log_file(vector, capfd, tmp_path):
    options = {"num_envs": 2, "total_steps": 32, "env_kwargs": {"max_episode_steps": 5}}
    tiny("run", env="HalfCheetah-v5", vector=vector, eval_every=32, **options).fit()
    evaluate_policy("run", 1)
    assert capfd.readouterr() == ("", "")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_mujoco_is_silent_too_where_a_factory_is_the_first_to_import_it(tmp_path):
    Path("cheetah.py").write_text(
        "import gymnasium\ndef make(): return gymnasium.make('HalfCheetah-v5', max_episode_steps=5)"
    )
    trained = command("train", *tiny_flags(env="cheetah:make", total_steps=128, out="run"))
    assert "settotalmass" not in trained.stderr + command("evaluate", "run").stderr
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_warning_about_the_users_own_mujoco_model_is_said_once(compiled, capfd):
    own = Path("own.xml").absolute()
    own.write_text(
        Path(Balance.model_path).read_text().replace("<compiler ", '<compiler settotalmass="9" ')
    )
    options = {"env": "InvertedPendulum-v5", "env_kwargs": {"xml_file": str(own)}}
    if compiled:
        options = {"env": type("Own", (Balance,), {"model_path": own})}
    tiny("run", total_steps=128, **options).fit()
    assert capfd.readouterr().err.count("'settotalmass' is deprecated") == 1


def test_a_warning_at_construction_is_said_once_for_all_environments_and_ranks():
    result = command("train", *tiny_flags(env="CartPole-v0", out="run"), ranks=2)
    assert result.stderr.count("CartPole-v0 is out of date") == 1


def test_warnings_are_left_alone_once_the_environments_are_made():
    before = warnings.showwarning, list(sys.meta_path)
    EnvSource(Config(env=Count)).close()
    assert (warnings.showwarning, sys.meta_path) == before


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [("CoinrunEasy-v0", "envpool", "envpool"), ("ALE/NoSuchGame-v5", "ale_py", "atari")],
)
def test_a_missing_extra_is_named_with_its_remedy(env, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=f"scripts/setup {extra}"):
        Trainer(env, out="run").fit()
