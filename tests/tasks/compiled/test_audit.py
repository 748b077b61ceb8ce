"""Whatever Numba or a twin would make of an environment, a run gives the plain code's result."""

import shutil

import numpy as np
import pytest
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, pendulum
from gymnasium.envs.mujoco.ant_v5 import AntEnv
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from ppo_mpi import CompiledEnv, Trainer
from tests.support.runs import assert_same_on_one_rank, assert_same_run, rows, summary, tiny

PRIZES = np.array([1.0, 2.0, 3.0])
TERMS = "prize", "die", "power", "comparisons", "overflow", "division", "stored"


def term(kind, state, action, params, rng):
    """Numba agrees with Python only on the first two."""
    if kind == 1:
        return rng.integers(1, params.sides + 1)
    if kind == 2:
        return 10 ** -(action + 1)
    if kind == 3:
        return (state[0] > -1) + (state[1] > -1)
    if kind == 4:
        return (action + 5) * 2**61 / 2.0**61
    if kind == 5:
        return min(1 / (state[0] - state[0]), 5.0)
    if kind == 6:
        state[2] += 2 ** -(action + 1)
        return 0.0
    return PRIZES[action] * Terms.scale


class Terms(CompiledEnv):
    """From step `late` on, a term joins the reward by `chance`. What is stored is paid last."""

    observation_space, action_space = Box(0, 100, (2,)), Discrete(3)
    state_size, scale = 3, 1.0
    params = {"kind": 0, "late": 0, "chance": 1.0, "length": 10, "sides": 6.0}  # noqa: RUF012

    @staticmethod
    def start(state, params, rng):
        state[1] = rng.random()

    @staticmethod
    def advance(state, action, params, rng):
        reward, state[1] = 0.0, rng.random()
        if state[0] >= params.late and state[1] < params.chance:
            reward = term(params.kind, state, action, params, rng)
        state[0] += 1
        over = state[0] >= params.length
        return reward + state[2] * over, over

    @staticmethod
    def observe(state, params, obs):
        obs[0], obs[1] = state[0] / 100, state[1]


def both_ways(callback=None, between=lambda: None, **options):
    """The default run's `vector`, once it has proved equal to the plain run."""
    for vector in "auto", "sync":
        shutil.rmtree(vector, ignore_errors=True)
        tiny(vector, vector=vector, tensorboard=False, **options).fit(callback)
        between()
    assert rows("auto", "epochs") == rows("sync", "epochs")
    returns = [[r["episode_return"] for r in rows(run, "metrics")] for run in ("auto", "sync")]
    assert returns[0] == returns[1]
    return summary("auto")["vector"]


def first_rollout(name, **options):
    seen = []
    tiny(name, total_steps=128, extra_reward=lambda r: seen.append(r) or {}, **options).fit()
    return [np.concatenate([r[key] for r in seen]).ravel() for key in ("action", "reward")]


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    ("kind", "by_action"),
    [("power", [0.1, 0.01, 0.001]), ("comparisons", [1, 1, 1]), ("division", [5, 5, 5])],
)
def test_rewards_are_pythons_where_numba_computes_otherwise(kind, by_action, capfd):
    actions, rewards = first_rollout("run", env=Terms, env_kwargs={"kind": TERMS.index(kind)})
    assert rewards == pytest.approx(np.take(by_action, actions.astype(int)))
    assert capfd.readouterr().err.count("runs uncompiled") == 1


def test_a_die_whose_sides_are_a_float_rolls_every_face_and_stays_compiled():
    _, rewards = first_rollout("run", env=Terms, env_kwargs={"kind": TERMS.index("die")})
    assert set(rewards) == {1, 2, 3, 4, 5, 6}
    assert summary("run")["vector"] == "compiled"


@pytest.mark.filterwarnings("ignore:divide by zero")
@settings(max_examples=12)
@given(
    kind=st.sampled_from(range(len(TERMS))),
    late=st.sampled_from([0, 37, 70]),
    chance=st.sampled_from([0.01, 0.2, 1.0]),
    length=st.integers(71, 90),
    shards=st.integers(1, 8),
    seed=st.integers(0, 1000),
)
def test_any_compiled_environment_trains_as_its_plain_code_does(shards, seed, **params):
    sizes = {"total_steps": 896, "epochs": 1, "batch_size": 128, "shards": shards}
    vector = both_ways(env=Terms, env_kwargs=params, seed=seed, **sizes)
    assert vector == "compiled" or params["kind"] > 1


RARE = {"env": Terms, "env_kwargs": {"kind": 2, "late": 70, "chance": 0.02, "length": 99}}


def test_one_wrong_step_in_hundreds_is_found_and_a_resume_on_either_side_is_exact():
    assert both_ways(total_steps=1024, **RARE) == "sync"
    for steps, vector in (384, "compiled"), (896, "sync"):
        assert (
            tiny(vector + "2", total_steps=steps, tensorboard=False, **RARE).fit()["vector"]
            == vector
        )
        Trainer(resume=vector + "2", total_steps=1024).fit()
        assert_same_run("auto", vector + "2")


@pytest.mark.mpi(min_size=3, max_size=3)
def test_all_ranks_leave_the_compiled_code_when_one_finds_a_difference(comm, shared_path):
    def train(out, comm):
        assert tiny(out, comm=comm, total_steps=1024, **RARE).fit()["vector"] == "sync"

    assert_same_on_one_rank(comm, shared_path, train)


@pytest.mark.parametrize(
    ("change", "vector"),
    [
        (lambda patch: patch.setattr(Terms, "scale", 3.0), "sync"),
        (lambda patch: patch.setattr(Terms, "scale", float("1")), "compiled"),
        (lambda patch: PRIZES.put(2, 30.0), "sync"),
        (lambda patch: patch.setitem(globals(), "term", lambda *_: 7.0), "sync"),
    ],
    ids=["attribute", "same value", "array", "helper"],
)
def test_what_a_callback_changes_holds_from_the_next_rollout(monkeypatch, change, vector):
    def callback(trainer, epoch, total_step):
        if total_step == 9:
            change(patch)

    with monkeypatch.context() as patch:
        assert both_ways(callback, lambda: patch.undo() or PRIZES.put(2, 3.0), env=Terms) == vector


def test_instances_with_params_of_their_own_keep_them():
    lengths = iter([1, 3] * 100)
    result = tiny("run", env=lambda: Terms(length=next(lengths)), total_steps=128).fit()
    assert (result["vector"], result["episodes"]) == ("sync", 4 * 16 + 4 * 5)


def bonus_after(steps, step):
    def patched(env, action):
        env.steps = getattr(env, "steps", 0) + 1
        obs, reward, *rest = step(env, action)
        return obs, reward + (env.steps > steps) * (100 + env.steps), *rest

    return patched


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "value"),
    [
        ("HalfCheetah-v5", HalfCheetahEnv, "step", bonus_after(70, HalfCheetahEnv.step)),
        ("Pendulum-v1", pendulum, "angle_normalize", lambda angle: angle),
        ("Acrobot-v1", AcrobotEnv, "LINK_MASS_2", 2.0),
    ],
)
def test_a_patched_task_is_the_one_trained_on(monkeypatch, capfd, name, owner, attribute, value):
    monkeypatch.setattr(owner, attribute, value)
    assert both_ways(env=name, num_envs=1, rollout_steps=96, total_steps=96) == "sync"
    assert capfd.readouterr().err.count("runs uncompiled") == 1


def test_an_ant_that_is_always_healthy_lasts_until_its_time_limit(monkeypatch):
    monkeypatch.setattr(AntEnv, "is_healthy", property(lambda env: True))
    options = {"num_envs": 1, "rollout_steps": 300, "env_kwargs": {"max_episode_steps": 300}}
    assert tiny("run", env="Ant-v5", total_steps=300, **options).fit()["episode_length"] == 300


@pytest.mark.parametrize(("name", "kind"), [("CartPole-v1", CartPoleEnv), ("Hopper-v5", HopperEnv)])
def test_a_patch_in_mid_run_takes_over_the_episodes_under_way(monkeypatch, name, kind):
    def patch(trainer, epoch, total_step):
        if total_step == 1:
            patches.setattr(kind, "step", bonus_after(0, kind.step))

    options = {"env": name, "num_envs": 2, "env_kwargs": {"max_episode_steps": 40}, "lr": 0}
    with monkeypatch.context() as patches:
        for out, vector, steps in (
            ("sync", "sync", 128),
            ("whole", "auto", 128),
            ("run", "auto", 64),
        ):
            patches.undo()
            tiny(out, vector=vector, total_steps=steps, **options).fit(patch)
        Trainer(resume="run", total_steps=128).fit()
    assert_same_run("whole", "run")
    for figure in "episode_return", "episode_length":
        assert summary("whole")[figure] == pytest.approx(summary("sync")[figure])
    assert summary("whole")["episode_return"] > 100


def test_a_twin_stays_compiled_where_a_reward_near_0_is_a_difference_of_float32_terms():
    sizes = {"num_envs": 8, "rollout_steps": 32, "batch_size": 256, "epochs": 1}
    trainer = Trainer("Ant-v5", out="run", seed=1, total_steps=3072, quiet=True, **sizes)
    assert trainer.fit()["vector"] == "compiled"
