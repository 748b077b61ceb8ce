"""The twins against Gymnasium's own environments, and when a run takes them."""

import os
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv, MountainCarEnv

from ppo_mpi import Trainer, UsageError
from ppo_mpi.config.options import Config
from ppo_mpi.tasks.compiled.source import choose_compiled
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.source import EnvSource
from tests.support.runs import assert_same_run, rows, summary, tiny

CLASSIC = "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"
MUJOCO = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5", "Swimmer-v5"
# Set it for a longer comparison.
STEPS = int(os.environ.get("TWIN_STEPS", 0))


def chosen(env, **options):
    with closing(EnvSource(Config(env, **options))) as source:
        return choose_compiled(source, False)


@pytest.mark.parametrize("name", CLASSIC + MUJOCO)
def test_a_twin_gives_gymnasiums_episodes(name):
    compiled, rng = chosen(name), np.random.default_rng(0)
    codec = compiled.spec.codecs.action
    with (
        closing(compiled.group([0], Seeds(0))) as twins,
        closing(EnvSource(Config(name)).single()) as env,
    ):
        twins.keeps_every_final, twin, theirs = True, twins._members[0], env.unwrapped
        seen, _ = env.reset(seed=Seeds(0).of(0))
        for step in range(STEPS or (150 if name in MUJOCO else 1100)):
            np.testing.assert_allclose(twins.obs["vector"][0], seen, rtol=1e-6, atol=1e-6)
            if name in MUJOCO:
                assert twin.data.qpos.tobytes() == theirs.data.qpos.tobytes()
                assert twin.data.qvel.tobytes() == theirs.data.qvel.tobytes()
            elif step % 8 == 7:  # rounding must not add up, and every ending must be met
                twin.state[:] = rng.uniform(*twin.trial_states).astype(np.float32)
                theirs.state = twin.state.copy()
            row = (
                rng.integers(codec.logits, size=1) if codec.logits else rng.normal(size=codec.width)
            )
            action = row[None].astype(np.float32)
            rewards, endings, *_ = twins.step(action)
            seen, reward, terminated, truncated, _ = env.step(codec.decode_each(action)[0])
            assert abs(rewards[0] - reward) < 1e-6
            assert [e.terminated for e in endings] == [terminated] * (terminated or truncated)
            if endings:
                final = endings[0].final["vector"][0]
                np.testing.assert_allclose(final, seen, rtol=1e-6, atol=1e-6)
                seen, _ = env.reset()


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("CartPole-v0", {"sutton_barto_reward": True}),
        ("Pendulum-v1", {"g": 3, "max_episode_steps": 7}),
        ("Hopper-v5", {"ctrl_cost_weight": 1, "terminate_when_unhealthy": False}),
    ],
)
def test_arguments_that_a_twin_covers_pass_the_trial(name, kwargs):
    assert chosen(name, env_kwargs=kwargs).original


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("CartPole-v1", {"frame_stack": 2}, "frame_stack"),
        ("CartPole-v1", {"wrappers": ("gymnasium.wrappers:RecordEpisodeStatistics",)}, "wrappers"),
        ("CartPole-v1", {"env_restarts": 2}, "env_restarts"),
        ("Hopper-v5", {"env_kwargs": {"frame_skip": 2}}, "frame_skip"),
        ("Hopper-v5", {"info_keys": ("reward_survive",)}, "reward_survive"),
        ("FrozenLake-v1", {}, "twin"),
    ],
)
def test_what_a_twin_does_not_cover_stays_in_gymnasium(name, options, cause):
    assert chosen(name, **options) is None
    with pytest.raises(UsageError, match=cause):
        chosen(name, vector="compiled", **options)


class Constant:
    """An attribute that keeps its value, whatever `__init__` assigns."""

    def __init__(self, value):
        self.value = value

    def __get__(self, *owner):
        return self.value

    def __set__(self, env, value):
        pass


@pytest.mark.parametrize(
    ("name", "kind", "attribute", "value", "differing"),
    [
        ("CartPole-v1", CartPoleEnv, "gravity", 9.81, "observations"),
        ("CartPole-v1", CartPoleEnv, "x_threshold", 2.6, "spaces"),
        ("MountainCar-v0", MountainCarEnv, "goal_position", 0.55, "endings"),
    ],
)
def test_the_trial_notices_a_changed_gymnasium(
    monkeypatch, name, kind, attribute, value, differing
):
    # Not a patch of its code, which is seen without a trial.
    monkeypatch.setattr(kind, attribute, Constant(value), raising=False)
    assert chosen(name) is None
    with pytest.raises(UsageError, match=differing):
        chosen(name, vector="compiled")


def test_a_twin_trains_to_the_same_bits_as_gymnasiums_cartpole():
    for vector in "auto", "sync":
        tiny(vector, vector=vector, shards=3, normalize_obs=True).fit()
    assert summary("auto")["vector"] == "compiled"
    assert rows("auto", "epochs") == rows("sync", "epochs")


def test_a_call_moves_the_run_into_gymnasiums_environments_and_resumes_there(capfd):
    def steer(trainer, epoch, total_step):
        if total_step == 1:
            trainer.call_envs("set_wrapper_attr", "x_threshold", 0.0)

    tiny("whole", shards=2).fit(steer)
    assert capfd.readouterr().err.count("call_envs needs Gymnasium's own") == 1
    assert rows("whole", "metrics")[-1]["episode_length"] == 1
    tiny("sync", shards=2, vector="sync").fit(steer)
    assert rows("whole", "epochs") == rows("sync", "epochs")
    tiny("parts", shards=2, total_steps=256).fit(steer)
    Trainer(resume="parts", total_steps=512).fit()
    assert_same_run("whole", "parts")


def test_info_keys_given_on_resume_are_logged():
    options = {"env": "Hopper-v5", "num_envs": 2, "rollout_steps": 64}
    assert tiny("run", total_steps=128, **options).fit()["vector"] == "compiled"
    result = Trainer(resume="run", total_steps=256, info_keys=["x_position"]).fit()
    assert abs(result["x_position"]) < 1


def test_evaluation_plays_gymnasiums_own_environment(monkeypatch):
    steps, step = [], gym.wrappers.TimeLimit.step
    trainer = tiny("run", eval_every=512, eval_episodes=3)

    def count_from_now(*_):
        monkeypatch.setattr(gym.wrappers.TimeLimit, "step", lambda *a: steps.append(1) or step(*a))

    result = trainer.fit(count_from_now)
    assert len(steps) == round(3 * result["eval_return"])
