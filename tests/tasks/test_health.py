"""A run that does not learn says why, once. A healthy one says nothing."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from ppo_mpi import CompiledEnv, Trainer
from ppo_mpi.config.options import Config
from ppo_mpi.learn.state import RunState
from ppo_mpi.tasks.health import _follow_returns
from tests.support.runs import rows, then_stop, tiny


class Target(CompiledEnv):
    """Pays for an action near the observation. Each param breaks that in one way."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)
    state_size, max_episode_steps = 1, 10
    params = {"pay": 1.0, "shown": 1.0, "noise": 0.0}  # noqa: RUF012

    @staticmethod
    def start(state, params, rng):
        state[0] = rng.uniform(-1, 1)

    @staticmethod
    def advance(state, action, params, rng):
        reward = params.noise * rng.normal() - params.pay * math.fabs(action[0] - state[0])
        state[0] = rng.uniform(-1, 1)
        return reward, False

    @staticmethod
    def observe(state, params, out):
        out[0] = params.shown * state[0]


class Endless(Target):
    max_episode_steps = None


class Long(Target):
    max_episode_steps = 1000


class Idle(Target):
    """Pays for the observation, whatever the action."""

    @staticmethod
    def advance(state, action, params, rng):
        reward, state[0] = state[0], rng.uniform(-1, 1)
        return reward, False


class Doomed(Target):
    """Pays for each step alive, as CartPole does, but ends by chance."""

    @staticmethod
    def advance(state, action, params, rng):
        state[0] = rng.uniform(-1, 1)
        return 1.0, state[0] > 0.6


NOISE = {"pay": 0.0, "noise": 1.0}
PUSHED = {"env_kwargs": NOISE, "rollout_steps": 32}


def narrowing(batch, outputs):
    return outputs["entropy"] + outputs["params"][:, 0].square()


def outward(batch, outputs):
    return 100 * (outputs["params"][:, 0] - 3).square()


def said(capsys, env=Target, callback=None, **options):
    fixed = {"total_steps": 12_000, "quiet": True, "shards": 1, "epochs": 2, "vector": "sync"}
    Trainer(env, out="run", **fixed | options).fit(callback)
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env_kwargs": {"pay": 0.0}}, "the reward has been constant, 0 at every step"),
        ({"env_kwargs": {"shown": 0.0}}, "observations never vary"),
        ({"env": Endless}, "no episode has ended in 1,500 steps"),
        ({"env": Idle, "total_steps": 50_000, "vector": "auto"}, "the return is where it began"),
        ({"env": Doomed}, "every step pays 1, so only an episode's length can teach"),
        ({"env_kwargs": NOISE}, "the critic explains nothing"),
        ({"env_kwargs": NOISE, "ent_coef": 100.0, "lr": 0.03}, "the entropy has grown"),
        ({"lr": 1.0, "lr_schedule": "constant", "kl_coef": 0.0}, "by a KL of"),
        ({"lr": 1e-7}, "the policy hardly moves"),
        (PUSHED | {"policy_loss": narrowing, "lr": 0.3, "kl_coef": 0.0}, "entropy has collapsed"),
        (PUSHED | {"policy_loss": outward, "lr": 0.05}, "actions are saturated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_names_the_cause_once(options, cause, capsys):
    text = said(capsys, **options)
    assert cause in text
    assert text.count("warning") == 1


def test_a_healthy_run_says_nothing_though_its_critic_has_little_to_explain(capsys):
    assert said(capsys) == ""
    assert rows("run", "metrics")[-1]["episode_return"] > -4.5  # chance gets -7


def harder(trainer, epoch, total_step):
    if epoch == 20:
        trainer.call_envs("set_wrapper_attr", "cost", 0.5)


class Costly(gym.Wrapper):
    cost = 0.0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward - self.cost, *rest


@pytest.mark.parametrize(
    "options",
    [
        {"env": Long, "total_steps": 20_000},
        {"env_kwargs": {"noise": 3.0}, "total_steps": 24_000},
        {"env": lambda: Costly(Target()), "callback": harder, "total_steps": 24_000},
    ],
    ids=["long episodes", "noisy rewards", "a curriculum"],
)
def test_nor_does_one_whose_progress_is_hard_to_see(options, capsys):
    assert said(capsys, **options) == ""


def test_a_warm_start_need_not_improve(capsys):
    Trainer(Target, out="source", total_steps=1024, quiet=True, vector="sync").fit()
    assert said(capsys, warm_start="source", lr=0.0) == ""


def test_cartpoles_constant_reward_is_no_fault(capsys):
    assert said(capsys, "CartPole-v1", vector="auto") == ""


def test_a_resumed_run_does_not_say_it_again(capsys):
    stop = then_stop(lambda *_: None, 28)
    assert "constant" in said(capsys, callback=stop, env_kwargs={"pay": 0.0})
    assert Trainer(Target, resume="run").fit()["env_steps"] == 12_000
    assert capsys.readouterr().err == ""


def test_the_progress_line_has_the_kl_and_the_explained_variance(capsys):
    tiny("run", quiet=False).fit()
    last = rows("run", "epochs")[-1]
    figures = f"KL {last['approx_kl']:.2g} | explained {last['explained_variance']:.2f}"
    assert figures in capsys.readouterr().out


@pytest.mark.parametrize(("lost", "has_fallen"), [(1, False), (30, True)])
def test_one_lost_episode_among_perfect_ones_is_no_fall(lost, has_fallen):
    state, seen = RunState(Config()), {}
    for losses in 0, lost, 0:
        state.episodes.add([(0, 0, float(n < 100 - losses), 1, {}) for n in range(100)], 100)
        _follow_returns(seen, state)
    assert seen["has_fallen"] == has_fallen
