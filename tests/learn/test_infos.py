"""Each step's info reaches the hooks, from every kind of environment."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from ppo_mpi import CompiledEnv, Trainer, UsageError
from tests.support.runs import assert_same_run, rows, summary, then_stop, tiny

SHORT = {"num_envs": 4, "shards": 2, "rollout_steps": 12, "batch_size": 16, "total_steps": 96}


class Clock(gym.Env):
    """It shows the time, and ends at 5. It uses one dict and one array for all of its infos."""

    observation_space, action_space = Box(0, 5, (1,)), Discrete(2)

    def __init__(self):
        self.info, self.pair = {}, np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.info.clear()
        self.info["cost"] = -1.0
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        self.time += 1
        self.pair[:] = self.time, action
        self.info.clear()
        self.info |= {"cost": 10.0 * self.time + action, "pair": self.pair}
        self.info |= {"rare": 7.0} if self.time == 3 else {}
        return np.float32([self.time]), 1.0, self.time == 5, False, self.info


class CompiledClock(CompiledEnv):
    observation_space, action_space, state_size = Box(0, 5, (1,)), Discrete(2), 1
    info_names = "rare", "cost"

    @staticmethod
    def start(state, params, rng):
        pass

    @staticmethod
    def advance(state, action, params, rng, info):
        state[0] += 1
        info[1] = 10 * state[0] + action
        if state[0] == 3:
            info[0] = 7
        return 1.0, state[0] == 5

    @staticmethod
    def observe(state, params, obs):
        obs[0] = state[0]


def vector(mode, num_envs):
    return SyncVectorEnv([Clock] * num_envs, autoreset_mode=mode)


def vec_env(num_envs):
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Copied(gym.Wrapper):  # a VecEnv itself resets before it copies a step's info
        def step(self, action):
            return deepcopy(self.env.step(action))

    return DummyVecEnv([lambda: Copied(Clock())] * num_envs)


def checked_gae(seen, rollout):
    info, valid = rollout["info"], rollout["valid"]
    time, action = rollout["obs"][..., 0] + 1, rollout["action"][..., 0]
    assert np.array_equal(info["cost"], (10 * time + action) * valid)
    assert np.array_equal(info["rare"], 7 * (time == 3) * valid)
    if "pair" in info:
        assert np.array_equal(info["pair"], np.stack([time, action], -1) * valid[..., None])
    seen.append(info["cost"].max())
    return rollout.gae(rollout["reward"] - info["rare"], rollout["value"], rollout["next_value"])


KINDS = {
    "sync": {"env": Clock},
    **{mode.name: {"env": partial(vector, mode)} for mode in AutoresetMode},
    "VecEnv": {"env": vec_env},
    "compiled": {"env": CompiledClock},
    "compiled, step by step": {"env": CompiledClock, "backend": "torch"},
    "uncompiled": {"env": CompiledClock, "vector": "sync"},
    "recurrent": {"env": CompiledClock, "recurrent": "gru", "chunk_steps": 8},
    "replay": {"env": Clock, "replay_iterations": 2},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_hook_gets_the_info_of_each_step_and_zeros_where_there_is_none(kind, capsys):
    options, seen = KINDS[kind], []
    is_compiled = options["env"] is CompiledClock
    keys = ["cost", "rare", *["pair"] * (not is_compiled)]
    tiny("run", **SHORT | options, info_keys=keys, advantages=partial(checked_gae, seen)).fit()
    assert len(seen) >= 4
    assert min(seen) >= 50
    assert 50 <= rows("run", "metrics")[-1]["cost"] <= 51
    assert (summary("run")["vector"] == "compiled") == (is_compiled and kind != "uncompiled")
    assert "info[" not in capsys.readouterr().err


def test_a_mujoco_twin_stays_compiled_and_gives_gymnasiums_values():
    found = []

    def keep(rollout):
        found.append(rollout["info"])
        return {}

    keys = ["x_position", "x_velocity", "reward_forward", "reward_ctrl"]
    options = {"num_envs": 1, "rollout_steps": 8, "batch_size": 8, "total_steps": 8}
    for task in "HalfCheetah", "Hopper", "Walker2d", "Swimmer", "Ant", "Humanoid":
        for way in "compiled", "sync":
            env = {"env": f"{task}-v5", "vector": way, "info_keys": keys, "extra_reward": keep}
            tiny(task + way, **options, **env).fit()
        assert summary(f"{task}compiled")["vector"] == "compiled"
        for key in keys:
            assert found[-1][key].all()
            assert found[-2][key] == pytest.approx(found[-1][key], rel=1e-5), (task, key)


def test_replayed_steps_keep_their_info_through_a_resume_that_adds_a_key():
    def hook(rollout):
        info = rollout["info"]
        seen.append({key: array.sum() for key, array in info.items()})
        return rollout.gae(info["cost"] + info["pair"][..., 1], rollout["value"], rollout["value"])

    options = SHORT | {"env": Clock, "replay_iterations": 2, "advantages": hook, "shards": 1}
    options, seen = options | {"info_keys": ["cost", "pair"]}, []
    tiny("whole", **options).fit()
    tiny("parts", **options).fit(then_stop(lambda *_: None, 1))
    Trainer(resume="parts", out="same", env=Clock, advantages=hook).fit()
    assert_same_run("whole", "same")
    Trainer(resume="parts", env=Clock, advantages=hook, info_keys=["cost", "pair", "rare"]).fit()
    # Steps 13 to 24 of each environment hold the time 3 thrice; the earlier ones were not kept.
    assert seen[-1] == seen[1] | {"rare": 4 * 3 * 7}


def test_a_key_that_no_step_has_is_named_once(capsys):
    def hook(rollout):
        return {"penalty": rollout["info"]["cots"]}

    tiny("run", env=Clock, **SHORT, info_keys="cots rare", extra_reward=hook).fit()
    assert capsys.readouterr().err.count("No step has had info['cots'], so hooks get zeros") == 1


def test_a_key_that_info_keys_lacks_is_refused():
    with pytest.raises(UsageError, match=r"\['cost'\], and info_keys has \['rare'\]"):
        tiny("run", env=Clock, info_keys="rare", extra_reward=lambda r: r["info"]["cost"]).fit()


def test_a_value_that_changes_its_shape_is_refused():
    class Growing(Clock):
        def step(self, action):
            return *super().step(action)[:4], {"pair": np.zeros(self.time)}

    with pytest.raises(UsageError, match=r"'pair'\] has the shape \[1\] at one step and \[2\]"):
        tiny("run", env=Growing, info_keys="pair", extra_reward=lambda rollout: {}).fit()


def test_info_names_need_an_argument_of_advance():
    class Lacking(CompiledClock):
        advance = staticmethod(lambda state, action, params, rng: (0.0, False))

    with pytest.raises(UsageError, match=r"advance\(state, action, params, rng, info\)"):
        Lacking()
