"""Vector environments that the user already has."""

from functools import partial

import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from ppo_mpi import Trainer, UsageError, evaluate_policy
from tests.support.faulty import Drift
from tests.support.puzzles import Count, Recall, vector_of
from tests.support.runs import rows, summary, tiny


def four():
    return SyncVectorEnv([Count] * 4)


def insists_on_four(num_envs):
    assert num_envs == 4
    return four()


def test_a_built_environment_gives_its_size_and_the_run_of_its_factory_and_is_handed_back():
    envs = SyncVectorEnv([Drift] * 3)
    options = {"rollout_steps": 32, "batch_size": 32, "total_steps": 192, "quiet": True}
    Trainer(envs, out="built", **options).fit()
    Trainer(vector_of(Drift), out="made", num_envs=3, shards=1, **options).fit()
    assert rows("built", "epochs") == rows("made", "epochs")
    assert (envs.closed, envs.autoreset_mode) == (False, AutoresetMode.NEXT_STEP)
    assert Trainer(envs, resume="built", total_steps=288).fit()["env_steps"] == 288
    assert evaluate_policy("built", 5, env=envs)["lengths"] == [23] * 5
    assert not envs.closed


@pytest.mark.parametrize("factory", [four, insists_on_four, lambda num_envs: four()])
def test_a_factory_of_a_fixed_size_trains_resumes_and_evaluates(factory):
    options = {"env": factory, "shards": 2, "eval_every": 128, "eval_episodes": 5}
    tiny("run", **options).fit(lambda trainer, *_: trainer.stop())
    result = Trainer(resume="run", env=factory).fit()
    assert (result["episode_return"], result["eval_return"], result["env_steps"]) == (6, 6, 512)
    assert evaluate_policy("run", 6, env=factory)["returns"] == [6] * 6


@pytest.mark.parametrize("num_envs", [4, 12])
def test_each_environment_of_a_fixed_size_is_one_shard_by_default(num_envs):
    assert tiny("run", env=four, num_envs=num_envs).fit()["shards"] == num_envs // 4


def test_a_live_change_of_a_fixed_size_is_refused_and_the_run_goes_on(capsys):
    tiny("run", env=four, num_envs=4).fit(lambda t, _, step: step == 1 and t.set_params(num_envs=6))
    assert (summary("run")["status"], summary("run")["num_envs"]) == ("finished", 4)
    assert "fixed size of 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": four, "shards": 1}, "fixed size of 4.*num_envs must be 4, not 8"),
        ({"env": four()}, "fixed size of 4"),
        ({"env": four(), "shards": 2}, "several ranks or shards"),
        ({"env": four(), "num_envs": 4, "eval_every": 100}, "eval_every"),
        ({"env": four(), "num_envs": 4, "frame_stack": 2}, "Wrap it"),
    ],
)
def test_what_a_fixed_environment_cannot_do_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", **options).fit()


@pytest.mark.parametrize(
    "make",
    [partial(Count, True), Count, partial(Recall, "method"), partial(Recall, "info")],
    ids=["truncates", "terminates", "mask method", "mask in info"],
)
def test_a_stable_baselines3_vec_env_gives_the_run_of_the_gymnasium_form(make, capsys):
    from gymnasium.wrappers import TransformObservation
    from stable_baselines3.common.vec_env import DummyVecEnv

    def copying():  # DummyVecEnv's reset would overwrite a last observation that is reused
        return TransformObservation(make(), lambda obs: obs.copy(), None)

    options = {"episodic_life": True, "info_keys": "pay", "total_steps": 256}
    options |= {"allow_unused": "episodic_life"}  # only some have lives
    tiny("theirs", env=DummyVecEnv([copying] * 8), **options).fit()
    assert "autoreset" not in capsys.readouterr().err
    tiny("ours", env=vector_of(make), shards=1, **options).fit()
    assert rows("theirs", "epochs") == rows("ours", "epochs")
    assert summary("theirs")["pay"] == summary("ours")["pay"]


def test_a_built_environment_with_an_unknown_autoreset_mode_is_refused():
    env = four()
    env.autoreset_mode = "Sometimes"
    with pytest.raises(UsageError, match="autoreset_mode is 'Sometimes'"):
        tiny("run", env=env, num_envs=4).fit()
