import itertools

import gymnasium as gym
import pytest
from gymnasium import wrappers

from ppo_mpi import Trainer
from ppo_mpi.tasks.gym import sync
from tests.support import faulty
from tests.support.runs import assert_same_run, rows, tiny


def stop_after_three_iterations(trainer, epoch, step):
    if epoch == 6:
        trainer.stop()


@pytest.mark.parametrize(
    "options",
    [
        {"env": faulty.Drift},
        {"env": faulty.Drift, "env_kwargs": {"length": 16}},
        {"env": faulty.Drift, "env_kwargs": {"length": 1000}},
        {"env": faulty.Drift, "frame_stack": 3},
        {"env": faulty.Drift, "wrappers": [faulty.Bonus]},
        {
            "env": faulty.Drift,
            "wrappers": [wrappers.NormalizeObservation, wrappers.NormalizeReward],
        },
        {"env": faulty.SavedAgeing},
        {"env": faulty.SavedAgeing, "frame_stack": 4},
        {"env": faulty.SavedAgeing, "wrappers": [wrappers.FlattenObservation]},
        {"env": "FrozenLake-v1"},
        {"env": "Acrobot-v1", "env_kwargs": {"max_episode_steps": 20}},
    ],
    ids=range(11),
)
def test_environments_go_on_in_the_middle_of_their_episodes(options, capsys):
    tiny("straight", total_steps=768, **options).fit()
    tiny("run", total_steps=768, **options).fit(stop_after_three_iterations)
    Trainer(resume="run", **options).fit()
    assert "not exact" not in capsys.readouterr().err
    assert_same_run("run", "straight")


def test_calls_are_made_again_at_their_moments_in_the_episode():
    def blow(trainer, epoch, step):
        if step in (8, 16, 24):
            trainer.call_envs("set_wind", step / 100)

    options = {"env": faulty.Drift, "env_kwargs": {"length": 29}, "total_steps": 768}
    tiny("straight", **options).fit(blow)
    tiny("run", **options).fit(lambda *now: blow(*now) or stop_after_three_iterations(*now))
    Trainer(resume="run").fit()
    assert_same_run("run", "straight")


def test_episodes_that_outlast_a_change_of_num_envs_are_restored(capsys):
    def resize(trainer, epoch, step):
        if epoch in (1, 3):
            trainer.set_params(num_envs=5 if epoch == 1 else 11)

    options = {"env": faulty.Drift, "env_kwargs": {"length": 60}, "total_steps": 768, "shards": 2}
    tiny("straight", **options).fit(resize)
    tiny("run", **options).fit(lambda *now: resize(*now) or stop_after_three_iterations(*now))
    Trainer(resume="run").fit()
    assert "not exact" not in capsys.readouterr().err
    assert [row["num_envs"] for row in rows("run", "metrics")][:3] == [8, 5, 11]
    assert_same_run("run", "straight")


class Hidden(faulty.Drift):
    """Each episode starts further out, by a count that cannot be read."""

    def __init__(self):
        super().__init__(length=11)
        self.episodes = itertools.count()

    def reset(self, **settings):
        super().reset(**settings)
        self.x += next(self.episodes)
        return self.observe(), {}


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (Hidden, "taking its episode's actions again gave another observation"),
        (faulty.Forgetful, "does not restore 'x'"),
        (faulty.Unsavable, "its state_dict holds a value of type object"),
        (faulty.Unloadable, "its load_state_dict raised NotImplementedError"),
        (faulty.Brittle, "taking its episode's actions again raised ValueError"),
    ],
)
def test_an_environment_that_cannot_be_restored_says_why_once_and_begins_anew(env, reason, capsys):
    tiny("run", env=env).fit(stop_after_three_iterations)
    faulty.Brittle.breaks = env is faulty.Brittle
    assert Trainer(resume="run").fit()["status"] == "finished"
    errors = capsys.readouterr().err
    assert errors.count(reason) == errors.count("begins a new episode") == 1


def test_an_episode_longer_than_the_kept_actions_begins_anew(monkeypatch, capsys):
    monkeypatch.setattr(sync, "KEPT_ACTIONS", 40)
    tiny("run", env="Acrobot-v1", vector="sync", env_kwargs={"max_episode_steps": 60}).fit(
        stop_after_three_iterations
    )
    # Had the old episodes gone on, all would have ended by step 64.
    assert Trainer(resume="run").fit()["episodes"] == 0
    assert "steps whose actions are kept" in capsys.readouterr().err


class Jammed(faulty.Drift):
    """Its generator cannot be set, and trying to breaks it."""

    jammed = False

    @property
    def np_random(self):
        if self.jammed:
            raise OSError("jammed")
        return super().np_random

    def load_state_dict(self, state):
        self.jammed = True

    def state_dict(self):
        return {}


class UnloadableVector(gym.vector.SyncVectorEnv):
    def __init__(self, num_envs):
        super().__init__([faulty.Drift] * num_envs)

    def load_state_dict(self, state):
        self.envs = None
        raise OSError("jammed")

    def state_dict(self):
        return {}


@pytest.mark.parametrize("env", [Jammed, UnloadableVector])
def test_an_environment_that_restoring_breaks_is_replaced(env, capsys):
    tiny("run", env=env).fit(stop_after_three_iterations)
    assert Trainer(resume="run", env=env).fit()["status"] == "finished"
    assert capsys.readouterr().err.count("restoring it raised OSError('jammed')") == 1
