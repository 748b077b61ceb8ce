"""Evaluation and the saved policy see the task and the normalisers that training saw."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from ppo_mpi import Trainer, UsageError, evaluate_policy, export, load_policy
from ppo_mpi.learn.state import in_force
from tests.support.puzzles import score
from tests.support.runs import assert_same_run, rows, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Offset(gym.Env):
    """Five steps, each paying 1 for naming a bit that shows as 100 or 101."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        reward, self.time = float(action == self.bit), self.time + 1
        return self.show(), reward, self.time == 5, False, {}

    def show(self):
        self.bit = self.np_random.integers(2)
        return np.array([100 + self.bit], np.float32)


def as_cleanrl(env):
    env = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(env))
    env = wrappers.TransformObservation(env, lambda o: np.clip(o, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))


class Passing(gym.Wrapper):
    """One of the user's that leaves observations as they are."""


def in_vector(num_envs):
    envs = wrappers.vector.NormalizeObservation(SyncVectorEnv([Offset] * num_envs))
    return wrappers.vector.NormalizeReward(envs)


NORMALIZED = {
    "wrapper": {"env": Offset, "wrappers": "gymnasium.wrappers:NormalizeObservation"},
    "stack": {"env": lambda: Passing(as_cleanrl(Offset()))},
    "vector": {"env": in_vector, "shards": 2},
    "members": {"env": lambda: SyncVectorEnv([lambda: as_cleanrl(Offset())] * 8)},
    "vec env": {"env": lambda: VecMonitor(VecNormalize(DummyVecEnv([Offset] * 8)))},
}


@pytest.mark.parametrize("case", NORMALIZED)
def test_a_policy_scores_everywhere_as_it_did_in_training_under_a_normalizer(case, capsys):
    options = NORMALIZED[case] | {"lr": 0.01, "total_steps": 1536, "eval_every": 1536}
    result = tiny("run", eval_episodes=4, **options).fit()
    assert 4.5 < result["episode_return"] <= 5
    assert result["eval_return"] == score(load_policy("run"), Offset(), 4) == 5
    assert evaluate_policy("run", 4, env=options["env"])["returns"] == [5] * 4
    assert "warning" not in capsys.readouterr().err
    if case == "wrapper":
        assert export.main(["run", "--onnx", "policy.onnx"]) == 0
        raw = {"observation": np.float32([[100], [101]])}
        assert onnxruntime.InferenceSession("policy.onnx").run(None, raw)[0].tolist() == [0, 1]


def test_a_run_under_normalizers_resumes_to_the_same_bits():
    options = NORMALIZED["stack"]
    tiny("straight", **options).fit()
    tiny("run", **options).fit(lambda trainer, epoch, _: epoch == 4 and trainer.stop())
    Trainer(resume="run", **options).fit()
    assert_same_run("run", "straight")


class Clipping(gym.Wrapper):
    def reset(self, **settings):
        obs, info = self.env.reset(**settings)
        return obs.clip(-5, 5), info


@pytest.mark.parametrize(
    "bend", [lambda env: wrappers.TransformObservation(env, np.tanh, None), Clipping]
)
def test_a_wrapper_that_bends_normalized_observations_is_refused(bend):
    with pytest.raises(UsageError, match="changes what it returns"):
        tiny("run", env=lambda: bend(wrappers.NormalizeObservation(Offset()))).fit()


class Level(Offset):
    """Each of the five steps pays its level."""

    def __init__(self, level=3):
        self.level = level

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(np.sum(self.level)), *rest

    def set_level(self, level):
        self.level = level


class Tenth(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 10


def clipped():
    return wrappers.ClipReward(Level(), -1, 1)


# Each with its return, and what a step pays the learner.
SCALED = {
    "scaled": (lambda: Tenth(Level()), 15, 0.3),
    "clipped": (clipped, 15, 1),
    "skipping": (lambda: wrappers.MaxAndSkipObservation(Tenth(clipped()), 5), 15, 0.5),
    "another task": (lambda: Tenth(wrappers.TransformReward(Level(), lambda r: -r)), -15, -0.3),
    "vector": (lambda: wrappers.vector.ClipReward(SyncVectorEnv([Level] * 8), 0, 2), 15, 2),
    "workers": (lambda: AsyncVectorEnv([clipped] * 2), 15, 1),
    "vec env": (lambda: DummyVecEnv([clipped] * 8), 15, 1),
}


@pytest.mark.parametrize("case", SCALED)
def test_returns_are_in_the_tasks_own_units_and_learning_in_the_wrappers(case):
    env, total, paid = SCALED[case]

    def goal(batch, outputs):
        return {"goal": batch["target"]}

    options = {"total_steps": 128, "eval_every": 128, "eval_episodes": 2, "check_env": "never"}
    options |= {"num_envs": 2, "rollout_steps": 64} if case == "workers" else {}
    result = tiny("run", env=env, gamma=0, extra_loss=goal, backend="torch", **options).fit()
    assert result["episode_return"] == result["eval_return"] == total
    assert rows("run", "epochs")[0]["goal"] == pytest.approx(paid)
    if case in ("scaled", "vector", "vec env"):
        assert evaluate_policy("run", 1, env=env, max_steps=2)["returns"] == [6]


@pytest.mark.parametrize("eval_every", [None, 128])
def test_evaluation_and_the_best_policy_follow_a_call_that_changes_the_task(eval_every):
    def lower(trainer, epoch, step):
        if epoch == 4:
            trainer.call_envs("set_level", np.ones(2))

    result = tiny("run", env=partial(Level, 3), eval_every=eval_every).fit(lower)
    if eval_every:
        assert [row["eval_return"] for row in rows("run", "metrics")] == [15, 15, 10, 10]
    assert result["status"] == "finished"
    for best in False, True:
        assert evaluate_policy("run", 1, best=best, env=Level)["returns"] == [10]
    assert evaluate_policy("run", 1, env=Level, calls=False)["returns"] == [15]
    assert load_policy("run", best=True).predict(np.ones(1)) in (0, 1)


def test_only_the_latest_of_a_run_of_settings_is_in_force():
    calls = [("set_a", (1,)), ("set_b", (1,)), ("set_a", (2,)), ("grow", ()), ("set_a", (3,))]
    assert in_force(calls) == calls[1:]
