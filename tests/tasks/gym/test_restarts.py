from functools import partial

import numpy as np
import pytest

from ppo_mpi import Trainer, evaluate_policy
from tests.support.core_envs import Counting, watch_the_loss
from tests.support.faulty import Drift
from tests.support.puzzles import vector_of
from tests.support.runs import assert_same_on_one_rank, assert_same_run, rows, tiny


class Flaky(Drift):
    """Fails by its own generator, and is of no use afterwards."""

    broken = False

    def __init__(self, how="step", chance=0.02):
        super().__init__(length=9)
        self.how, self.chance = how, chance

    def fails(self, how):
        assert not self.broken
        self.broken = how == self.how and self.np_random.random() < self.chance
        return self.broken

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        if self.fails("reset"):
            raise OSError("no level")
        return result

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.fails("step"):
            raise ConnectionError("the simulator has gone")
        return obs * (np.nan if self.fails("nan") else 1), reward, *rest

    def close(self):
        assert not self.broken


class FailsOnce(Counting):
    """Episodes of 4 steps. The first instance fails in the third step of its first."""

    def __init__(self, made):
        super().__init__(length=4)
        self.doomed = not made
        made.append(self)

    def step(self, action):
        if self.doomed and self.count == 2:
            raise ConnectionError("gone")
        return super().step(action)


@pytest.mark.parametrize("form", [lambda make: make, vector_of], ids=["single", "vector"])
def test_a_broken_episode_is_cut_counted_and_logged(form, monkeypatch, capsys):
    shares = watch_the_loss(monkeypatch)
    sizes = {"num_envs": 1, "rollout_steps": 7, "batch_size": 7, "epochs": 1, "total_steps": 7}
    options = {"env_restarts": 1, "check_env": "never", "gamma": 1, "gae_lambda": 1}
    tiny("run", env=form(partial(FailsOnce, [])), **sizes | options).fit()
    row = rows("run", "metrics")[0]
    assert (row["env_steps"], row["env_restarts"], row["episodes"]) == (6, 1, 1)
    assert (row["episode_return"], row["episode_length"]) == (4, 4)
    assert rows("run", "restarts") == [
        {"iteration": 1, "phase": "training", "step": 3, "env": 0}
        | {"error": "ConnectionError", "message": "gone"}
    ]
    assert capsys.readouterr().err.count("failed with ConnectionError") == 1
    # The whole episode has 4, 3, 2 and 1 to earn. The cut one bootstraps from its last count, 2.
    seen, value, target = shares[0]["obs"]["vector"][:, 0], shares[0]["value"], shares[0]["target"]
    (tail,) = value[seen == 2]
    expected = [(0, 4), (1, 3), (2, 2), (3, 1), (0, 2 + tail), (1, 1 + tail)]
    assert np.allclose(sorted(zip(seen, target, strict=True)), sorted(expected))


@pytest.mark.parametrize(
    "options",
    [
        {"env_kwargs": {"how": "step"}, "eval_every": 256, "normalize_reward": True},
        {"env_kwargs": {"how": "reset", "chance": 0.2}},
        {"env_kwargs": {"how": "nan"}, "replay_iterations": 2},
        {"recurrent": "gru", "chunk_steps": 4},
    ],
    ids=["step", "reset", "nan", "recurrent"],
)
def test_a_run_with_seeded_failures_resumes_exactly(options):
    options |= {"env": Flaky, "env_restarts": 20}
    result = tiny("straight", **options).fit()
    tiny("run", **options).fit(lambda trainer, epoch, _: epoch == 4 and trainer.stop())
    Trainer(resume="run").fit()
    assert_same_run("run", "straight")
    assert rows("run", "restarts") == rows("straight", "restarts")
    assert result["env_restarts"] == len(rows("run", "restarts")) > 3


@pytest.mark.mpi(min_size=3, max_size=3)
def test_seeded_failures_give_the_same_run_on_any_rank_count(comm, shared_path):
    def train(out, comm):
        tiny(out, env=Flaky, env_restarts=20, shards=8, total_steps=256, comm=comm).fit()

    assert_same_on_one_rank(comm, shared_path, train)
    assert rows(shared_path / "all", "restarts") == rows(shared_path / "one", "restarts") != []


@pytest.mark.parametrize("how", ["step", "reset"])
def test_a_hopeless_environment_ends_the_run_with_its_own_exception(how):
    with pytest.raises(OSError, match=r"failed 4 times .* env_restarts=3"):
        tiny("run", env=partial(Flaky, how, 1), env_restarts=3).fit()


def test_the_limit_is_on_each_environments_rate():
    clocks, failing = [0, 0], {(0, 5), (1, 6), (0, 10_005), (0, 20_004)}
    made, failed = [], []

    class Scripted(Drift):
        def __init__(self):
            super().__init__()
            self.slot = failed.pop() if failed else len(made)
            made.append(self)

        def step(self, action):
            clocks[self.slot] += 1
            if (self.slot, clocks[self.slot]) in failing:
                failed.append(self.slot)
                raise OSError
            return super().step(action)

    options = {"num_envs": 2, "rollout_steps": 20_010, "batch_size": 40_020, "check_env": "never"}
    with pytest.raises(OSError, match="failed 2 times"):
        tiny("run", env=Scripted, env_restarts=1, total_steps=40_020, **options).fit()
    assert clocks == [20_004, 20_003]


def test_a_failed_run_is_resumed_and_evaluated_with_restarts_allowed(capsys):
    with pytest.raises(ConnectionError, match="env_restarts"):
        tiny("run", env=Flaky).fit()
    assert Trainer(resume="run", env_restarts=20).fit()["status"] == "finished"
    assert evaluate_policy("run", 20, env_restarts=20)["lengths"] == [9] * 20
    assert "began again" in capsys.readouterr().err
