"""Environments are read as they are: their resets, their tensors, and MuJoCo's failures."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.mujoco import MujocoEnv
from gymnasium.vector import SyncVectorEnv, VectorEnv

from ppo_mpi import Trainer, UsageError, evaluate_policy
from tests.support.faulty import Drift
from tests.support.misread import Ticks, altered
from tests.support.puzzles import vector_of
from tests.support.runs import assert_same_run, rows, tiny


class Undeclared(VectorEnv):
    """Episodes of three steps, of which the last pays 1. It gives no last observation."""

    single_observation_space = gym.spaces.Box(-99, 99, (1,))
    single_action_space = gym.spaces.Discrete(2)

    def __init__(self, num_envs, does, slope=1):
        self.num_envs, self.does, self.slope, self.metadata = num_envs, does, slope, {}
        self.time = np.zeros(num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time[(options or {}).get("reset_mask", slice(None))] = 0
        return self.show(), {}

    def step(self, actions):
        self.time = (self.time + 1) % (4 if self.does == "NextStep" else 99)
        ended = self.time >= 3
        self.time[ended & (self.does == "SameStep")] = 0
        return self.show(), 1.0 * ended, ended & False, ended, {}

    def show(self):
        noise = 0 if self.does == "Disabled" else self.np_random.random(self.num_envs) / 9
        return (self.slope * self.time + noise)[:, None].astype(np.float32)


@pytest.mark.parametrize(
    "env",
    [
        Ticks,
        partial(Ticks, mode="NextStep"),
        partial(Ticks, mode="SameStep"),
        *(partial(Undeclared, does=does) for does in ("SameStep", "NextStep", "Disabled")),
        *(partial(Undeclared, does=does, slope=0) for does in ("SameStep", "NextStep")),
    ],
    ids=range(8),
)
def test_the_autoreset_mode_is_found_out(env, capsys):
    result = tiny("run", env=env, total_steps=256, eval_every=128, eval_episodes=2).fit()
    assert (result["episode_return"], result["episode_length"], result["eval_return"]) == (1, 3, 1)
    assert "warning" not in capsys.readouterr().err


class Roaming(Undeclared):
    """Episodes begin anywhere, and last two to four steps. Each step moves a little."""

    def reset(self, *, seed=None, options=None):
        VectorEnv.reset(self, seed=seed)
        self.place = np.zeros((self.num_envs, 1), np.float32)
        self.limit = np.zeros(self.num_envs)
        self.begin(self.time >= 0)
        return self.place.copy(), {}

    def begin(self, rows):
        self.place[rows] = self.np_random.uniform(-9, 9, (rows.sum(), 1))
        self.time[rows], self.limit[rows] = 0, self.np_random.integers(2, 5, rows.sum())

    def step(self, actions):
        self.time += 1
        self.place += 0.1
        ended, info = self.time == self.limit, {"length": self.time.copy()}
        self.begin(ended if self.does == "SameStep" else self.time > self.limit)
        return self.place.copy(), 1.0 * ended, ended, ended & False, info


@pytest.mark.parametrize("does", ["SameStep", "NextStep"])
def test_the_mode_is_found_out_where_episodes_begin_anywhere(does):
    tiny("run", env=partial(Roaming, does=does), info_keys=["length"], total_steps=128).fit()
    last = rows("run", "metrics")[-1]
    assert last["episode_length"] == pytest.approx(last["length"])


def tensors(result):
    obs, *numbers, info = result
    return torch.tensor(obs, requires_grad=True), *map(torch.as_tensor, numbers), info


@pytest.mark.parametrize("base", [Drift, partial(Ticks, mode="SameStep", finals=True)])
def test_an_environment_that_returns_tensors_trains_as_one_that_returns_arrays(base):
    changed = altered(getattr(base, "func", base), tensors, tensors)
    env = partial(changed, **getattr(base, "keywords", {}))
    rounded = altered(step=lambda r: (r[0], float(np.float32(r[1])), *r[2:]))
    tiny("arrays", env=rounded if base is Drift else base, total_steps=256).fit()
    tiny("tensors", env=env, total_steps=256).fit()
    assert rows("tensors", "metrics")[-1]["episode_return"] == pytest.approx(
        rows("arrays", "metrics")[-1]["episode_return"], rel=1e-4
    )


@pytest.mark.parametrize(("insists", "shards"), [(8, 1), (4, 2)])
def test_a_factory_that_insists_on_one_size_trains_with_the_default_shards(insists, shards):
    def make(num_envs):
        assert num_envs == insists
        return SyncVectorEnv([Drift] * insists)

    options = {"env": make, "eval_every": 256, "eval_episodes": 2}
    assert tiny("straight", **options).fit()["shards"] == shards
    tiny("run", **options).fit(lambda trainer, *_: trainer.stop())
    Trainer(resume="run", env=make).fit()
    assert_same_run("run", "straight")


def test_the_default_num_envs_gives_way_to_a_fixed_size():
    options = {"rollout_steps": 16, "batch_size": 32, "total_steps": 192, "preset": "textbook"}
    result = Trainer(lambda: SyncVectorEnv([Drift] * 6), out="run", **options).fit()
    assert result["num_envs"] % 6 == 0


class ConcatVecEnv(VectorEnv):
    """In SuperSuit's way: one agent's spaces, infos in a list, and a reset within the step."""

    __module__ = "supersuit.vector.concat_vec_env"
    observation_space, action_space = Ticks.single_observation_space, Ticks.single_action_space

    def __init__(self, games):
        self.num_envs, self.ticks = 2 * games, Ticks(2 * games)

    def reset(self, seed=None, options=None):
        return self.ticks.reset()[0], [{}] * self.num_envs

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        obs, reward, ended, never, _ = self.ticks.step(self.actions)
        infos = [{"terminal_observation": np.full(1, 3)} if end else {} for end in ended]
        return obs, reward, never.astype(np.uint8), ended.astype(np.uint8), infos


@pytest.mark.parametrize("env", [lambda: ConcatVecEnv(2), lambda num_envs: ConcatVecEnv(num_envs)])
def test_supersuits_vector_environments_train(env):
    result = tiny("run", env=env, total_steps=256).fit()
    assert (result["episode_return"], result["episode_length"]) == (1, 3)


MODEL = """<mujoco><worldbody><body><joint name="rail" type="slide"/><geom size="1"/></body>
</worldbody><actuator><motor name="push" joint="rail" {}/></actuator></mujoco>"""


class Bursting(MujocoEnv):
    """Each step pays -1, until the fourth diverges and MuJoCo's reset would pay 100."""

    metadata = {"render_modes": []}  # noqa: RUF012

    def __init__(self, motor='ctrlrange="-1 1"'):
        Path("model.xml").write_text(MODEL.format(motor))
        super().__init__("./model.xml", 1, gym.spaces.Box(-np.inf, np.inf, (1,), np.float64))

    def reset_model(self):
        self.time, self.data.qpos[0] = 0, 5
        return self.data.qpos.copy()

    def step(self, action):
        self.time += 1
        self.data.qvel[0] = 1e30 if self.time == 4 else 0
        self.do_simulation(action, 1)
        reward = 100.0 if abs(self.data.qpos[0]) < 1 else -1.0
        return self.data.qpos.copy(), reward, False, self.time == 9, {}


class Holding(gym.Env):
    """It steps another environment, of which it is no wrapper."""

    def __init__(self):
        self.inner = inner = Bursting()
        self.observation_space, self.action_space = inner.observation_space, inner.action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        return self.inner.step(action)


@pytest.mark.parametrize(
    "env", [Bursting, vector_of(Bursting), Holding], ids=["single", "vector", "held"]
)
def test_a_step_in_which_mujoco_diverges_is_dropped_and_ends_its_episode(env):
    def goal(batch, outputs):
        return {"goal": batch["target"]}

    result = tiny("run", env=env, gamma=0, extra_loss=goal, backend="torch", total_steps=96).fit()
    assert (result["episode_return"], result["episode_length"]) == (-3, 3)
    assert result["env_restarts"] == result["episodes"] == len(rows("run", "restarts")) > 0
    assert rows("run", "epochs")[0]["goal"] == pytest.approx(-1)
    assert evaluate_policy("run", 1, env=env)["returns"] == [-3]


def test_a_motor_with_no_control_range_is_refused_by_name():
    with pytest.raises(UsageError, match="'push' has no ctrlrange"):
        tiny("run", env=partial(Bursting, "")).fit()


def test_one_agent_cannot_be_stepped_as_a_game():
    with pytest.raises(UsageError, match="has a single agent"):
        tiny("run", vector="pettingzoo").fit()
