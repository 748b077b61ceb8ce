"""A user's own compiled environment: training in it, and what goes wrong."""

import signal
import subprocess
import sys
import time
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.utils.env_checker import check_env

from ppo_mpi import CompiledEnv, Trainer, UsageError, evaluate_policy
from ppo_mpi.errors import TrainingError
from tests.support.compiled_envs import Balance, Walk
from tests.support.runs import (
    assert_same_on_one_rank,
    assert_same_run,
    rows,
    summary,
    tiny,
    tiny_flags,
)

WALK = "tests.support.compiled_envs:Walk"


@pytest.mark.filterwarnings("ignore:.*Box")
def test_an_instance_is_a_gymnasium_environment():
    env = Walk(stride=2, max_episode_steps=2, prizes=[5, 7])
    first, _ = env.reset(seed=0)
    rng = np.random.default_rng(0)
    assert first[0] == np.float32(rng.random() - 0.5)
    obs, reward, terminated, truncated, _ = env.step(0)
    assert obs == pytest.approx([first[0] + 2 * (rng.integers(2) - 1), 1])
    assert (reward, terminated, truncated) == (4.9, False, False)
    assert env.step(0)[3]
    check_env(Balance(), skip_render_check=True)


def test_a_copy_of_a_mujoco_environment_goes_its_own_way():
    env = Balance()
    env.reset(seed=0)
    env.step([1])
    copy = deepcopy(env)
    ahead = [copy.step([-1])[0] for _ in range(3)]
    assert np.array_equal(ahead, [env.step([-1])[0] for _ in range(3)])
    assert ahead[0][1] != ahead[2][1]


def next_obs_bonus(rollout):
    return {"bonus": rollout["next_obs"][..., 0]}


@pytest.mark.parametrize(
    "options",
    [
        {"env": Walk, "shards": 3, "normalize_reward": True},
        {"env": Walk, "shards": 2, "backend": "torch"},
        {"env": Walk, "shards": 2, "extra_reward": next_obs_bonus},
        {"env": Walk, "shards": 2, "recurrent": "gru", "memory_size": 8, "chunk_steps": 5},
        {"env": Balance, "shards": 2},
    ],
    ids=["fused", "torch", "hook", "recurrent", "mujoco"],
)
def test_compiled_and_uncompiled_train_to_the_same_bits(options):
    for vector in "auto", "sync":
        tiny(vector, vector=vector, total_steps=384, **options).fit()
    assert summary("auto")["vector"] == "compiled"
    assert rows("auto", "epochs") == rows("sync", "epochs")
    returns = [[r["episode_return"] for r in rows(run, "metrics")] for run in ("auto", "sync")]
    assert returns[0] == returns[1]
    assert returns[0][-1] is not None


def steer(trainer, epoch, total_step):
    if total_step == 1:
        trainer.set_params(num_envs=13)
    if total_step == 9 and trainer.env in (Walk, WALK):
        trainer.call_envs("set_params", {"prizes": [100, 100]})
        trainer.set_params(stride=1)
    if total_step == 24:
        trainer.set_params(num_envs=9)


def steered(out, comm=None, steps=800, **options):
    tiny(out, comm=comm, shards=8, total_steps=steps, **options).fit(steer)


@pytest.mark.parametrize("env", [Walk, Balance])
def test_a_resume_is_exact_across_resizes_and_changed_params(env):
    steered("whole", env=env)
    steered("parts", env=env, steps=336)
    Trainer(resume="parts", total_steps=800).fit(steer)
    assert_same_run("whole", "parts")
    metrics = rows("whole", "metrics")
    assert [row["num_envs"] for row in metrics][:4] == [8, 13, 13, 9]
    assert env is Balance or metrics[1]["episode_return"] < 2 < 100 < metrics[-1]["episode_return"]


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("vector", ["compiled", "sync"])
def test_any_rank_count_gives_the_same_bits_and_continues_anothers_run(comm, shared_path, vector):
    def train(out, comm):
        steered(out, comm, 336, env=WALK, vector=vector)
        Trainer(resume=out, comm=comm, total_steps=800).fit(steer)

    assert_same_on_one_rank(comm, shared_path, train)
    if comm.rank == 0:
        Trainer(resume=shared_path / "all", comm=comm.Split(0), total_steps=944).fit()
    else:
        comm.Split(1)
    Trainer(resume=shared_path / "one", comm=comm, total_steps=944).fit()
    if comm.rank == 0:
        assert_same_run(shared_path / "all", shared_path / "one")


@pytest.mark.parametrize("vector", ["compiled", "sync"])
def test_the_trainer_sets_an_environments_params_from_the_next_rollout(vector):
    options = {"env_kwargs": {"max_episode_steps": 1}, "total_steps": 384, "vector": vector}
    tiny("run", env=Walk, **options).fit(lambda t, *_: t.set_params(prizes=[t.env_steps, 0], lr=0))
    returns = [row["episode_return"] for row in rows("run", "metrics")]
    assert returns == pytest.approx([-0.1, 127.9, 255.9])
    assert rows("run", "epochs")[-1]["lr"] == 0


class Dial(CompiledEnv):
    """The reward is 1 for matching what it shows. Its spaces start away from 0."""

    observation_space, action_space = Discrete(3, start=4), MultiDiscrete([[3]], start=[[4]])
    state_size = 1

    @staticmethod
    def start(state, params, rng):
        state[0] = Dial.lowest + int(3 * rng.random())

    @staticmethod
    def advance(state, action, params, rng):
        return action[0, 0] == state[0], True

    @staticmethod
    def observe(state, params, obs):
        obs[0] = state[0]

    lowest = 4


def test_a_registered_environment_with_categories_is_learned_and_evaluated(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Dial-v0", Dial, max_episode_steps=5)
    monkeypatch.setitem(gym.registry, "Dial-v0", spec)
    assert tiny("run", env="Dial-v0", lr=0.02, total_steps=1024).fit()["vector"] == "compiled"
    assert evaluate_policy("run")["mean_return"] == 1


def test_an_index_out_of_range_is_an_error_that_names_the_function():
    with pytest.raises(IndexError) as caught:
        tiny("run", env=Walk, env_kwargs={"fault": 1}).fit()
    assert caught.traceback[-1].name == "advance"


def test_a_bad_reward_is_reported_as_uncompiled():
    messages = []
    for vector in "compiled", "sync":
        with pytest.raises(TrainingError, match="a reward of nan") as caught:
            tiny(vector, env=Walk, env_kwargs={"fault": 2}, vector=vector).fit()
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_terminal_observation_must_be_finite_only_if_it_is_used():
    options = {"env": Walk, "env_kwargs": {"fault": 4}, "total_steps": 128}
    assert tiny("unused", **options).fit()["status"] == "finished"
    with pytest.raises(TrainingError, match=r"inf in observation\[1\]"):
        tiny("used", extra_reward=next_obs_bonus, **options).fit()


class Untypable(Dial):
    @staticmethod
    def advance(state, action, params, rng):
        return params.missing, True


class NoEnding(Dial):
    @staticmethod
    def advance(state, action, params, rng):
        return 1.0


class Unseeded(Dial):
    @staticmethod
    def advance(state, action, params, rng):
        return np.random.normal(), True


class NotStatic(Dial):
    def observe(self, state, params, obs): ...


class Nested(Dial):
    observation_space = Dict(a=Box(0, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": Untypable}, r"(?s)test_compiled_env.py, line \d+:\s+return params.missing, True"),
        ({"env": NoEnding}, r"must return \(reward, terminated\), not float64"),
        ({"env": Unseeded}, r"test_compiled_env.py:\d+ draws from a global generator"),
        ({"env": NotStatic}, r"needs a @staticmethod observe\(state, params, obs\)"),
        ({"env": lambda one=Dial(): one}, "already in use"),  # noqa: B008
        ({"env": Nested}, "observation_space must be a Box"),
        ({"env": Walk, "env_kwargs": {"strid": 1}}, "Did you mean stride"),
        ({"env": Walk, "env_kwargs": {"fault": 0.5}}, "fault must be a whole number"),
        ({"env": Walk, "env_kwargs": {"prizes": 1}}, "prizes must be an array"),
        ({"env": Walk, "frame_stack": 2, "vector": "compiled"}, "wrapped in FrameStack"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        tiny("run", **options).fit()


def test_an_overridden_step_is_not_passed_over(capfd):
    class Doubled(Dial):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, 2.0, *rest

    result = tiny("run", env=Doubled, total_steps=128).fit()
    assert (result["vector"], result["episode_return"]) == ("sync", 2)
    assert "it overrides step" in capfd.readouterr().err


def test_a_second_interrupt_ends_a_step_that_never_returns(tmp_path):
    tiny("warm", env=Walk, total_steps=128).fit()
    flags = tiny_flags(env=WALK, env_kwargs="fault=3", out="run", quiet="false")
    job = subprocess.Popen([sys.executable, "-m", "ppo_mpi.train", *flags])
    try:
        deadline = time.monotonic() + 120
        while not (tmp_path / "run" / "config.toml").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        for _ in range(2):
            time.sleep(1)
            job.send_signal(signal.SIGINT)
        assert job.wait(30) == 130
    finally:
        job.kill()
