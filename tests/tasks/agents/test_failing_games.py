"""Games that raise or give bad values, with and without env_restarts."""

from functools import partial

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError, evaluate_policy
from tests.support.core_envs import Counting, watch_the_loss
from tests.support.games import Alone, Meadow, Nim, Scripted
from tests.support.runs import assert_same_on_one_rank, assert_same_run, rows, tiny

SMALL = {"num_envs": 3, "rollout_steps": 8, "batch_size": 8, "epochs": 1, "total_steps": 144}
EXACT = {"num_envs": 1, "batch_size": 1, "epochs": 1, "gamma": 1, "gae_lambda": 1, "lr": 0}
EXACT |= {"env_restarts": 1, "check_env": "never"}


class Flaky:
    """Fails by its own draws, and is of no use afterwards."""

    def __init__(self, how="step", chance=0.08):
        super().__init__()
        self.how, self.chance, self.broken = how, chance, False

    def fails(self, how):
        if how == self.how and not self.broken:
            self.broken = np.random.random() < self.chance
        return how == self.how and self.broken

    def reset(self, seed=None, options=None):
        assert not self.broken
        if self.fails("reset"):
            raise OSError("no level")
        return super().reset(seed)

    def step(self, action):
        assert not self.broken
        if self.fails("step"):
            raise ConnectionError("gone")
        return super().step(action)

    def close(self):
        assert not self.broken


class FlakyMeadow(Flaky, Meadow):
    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        obs["fox_0"] *= np.nan if self.fails("obs") else 1
        rewards["fox_0"] *= np.nan if self.fails("reward") else 1
        return obs, rewards, *rest


class FlakyNim(Flaky, Nim):
    pass


class FlakyMasks(Flaky, Scripted):
    def action_masks(self):
        if self.fails("mask"):
            raise ConnectionError("gone")
        return [1, 1]


def stop(trainer, *_):
    trainer.stop()


def targets(shares):
    """The value of each observation that reached the loss, and its sorted targets."""
    seen = [(s["obs"]["vector"].item(), s["value"].item(), s["target"].item()) for s in shares]
    return {obs: value for obs, value, _ in seen}, sorted((obs, target) for obs, _, target in seen)


@pytest.mark.parametrize("error", ["ConnectionError", "BadValue"])
def test_a_parallel_game_is_cut_counted_and_logged(error, monkeypatch, capsys):
    class FailsOnce(Counting):
        def step(self, action):
            obs, *rest = super().step(action)
            if self.count == 3 and not failed:
                failed.append(self)
                if error == "ConnectionError":
                    raise ConnectionError
                obs = obs * np.nan
            return obs, *rest

    shares, failed = watch_the_loss(monkeypatch), []
    tiny("run", env=lambda: Alone(FailsOnce(length=4)), rollout_steps=7, **EXACT).fit(stop)
    (row,), (restart,) = rows("run", "metrics"), rows("run", "restarts")
    assert (row["env_steps"], row["env_restarts"], row["episodes"]) == (6, 1, 1)
    assert (row["episode_return"], row["episode_length"]) == (4, 4)
    assert [restart[key] for key in ("phase", "step", "env", "error")] == ["training", 3, 0, error]
    assert capsys.readouterr().err.count(f"failed with {error}") == 1
    value, found = targets(shares)
    expected = [(0, 4), (1, 3), (2, 2), (3, 1), (0, 2 + value[2]), (1, 1 + value[2])]
    assert np.allclose(found, sorted(expected))


def test_a_turn_based_game_drops_the_moves_that_have_no_outcome(monkeypatch):
    class FailsOnce(Scripted):
        def step(self, action):
            if self.move == 4 and not failed:
                failed.append(self)
                raise ConnectionError
            return super().step(action)

    shares, failed = watch_the_loss(monkeypatch), []
    tiny("run", env=FailsOnce, rollout_steps=11, **EXACT).fit(stop)
    (row,) = rows("run", "metrics")
    assert (row["env_steps"], row["episodes"], row["episode_return/a"]) == (10, 1, 12)
    value, found = targets(shares)
    whole = [(0, 12), (3, 11), (4, 7), (1, 2), (5, -8), (2, -6)]
    # b and c were waiting after their first moves. a's first two bootstrap from its third.
    assert np.allclose(found, sorted([*whole, (0, 5 + value[4]), (3, 4 + value[4])]))


@pytest.mark.parametrize(
    ("env", "how", "options"),
    [
        (FlakyMeadow, "step", {"central_critic": True, "eval_every": 48, "eval_episodes": 3}),
        (FlakyMeadow, "obs", {"replay_iterations": 2, "normalize_reward": True}),
        (FlakyMeadow, "reward", {"recurrent": "gru", "memory_size": 4, "chunk_steps": 2}),
        (FlakyNim, "step", {"self_play": 0.5, "eval_every": 48, "eval_episodes": 3}),
        (FlakyNim, "reset", {"policies": "separate"}),
        (FlakyMasks, "mask", {}),
    ],
)
def test_a_run_with_seeded_failures_resumes_exactly(env, how, options, capsys):
    kwargs = {"how": how, "chance": 0.3 if how == "reset" else 0.08}
    options = SMALL | options | {"env": env, "env_kwargs": kwargs, "env_restarts": 50}
    result = tiny("straight", **options).fit()
    tiny("run", **options).fit(lambda trainer, epoch, _: epoch == 3 and trainer.stop())
    Trainer(resume="run").fit()
    assert_same_run("run", "straight")
    restarts = rows("run", "restarts")
    assert restarts == rows("straight", "restarts")
    assert result["env_restarts"] == len(restarts) > 3
    assert ("evaluation" in {row["phase"] for row in restarts}) == ("eval_every" in options)
    assert "AssertionError" not in capsys.readouterr().err


@pytest.mark.mpi(min_size=3, max_size=3)
def test_seeded_failures_give_the_same_run_on_any_rank_count(comm, shared_path):
    def train(out, comm):
        tiny(out, env=FlakyMeadow, env_restarts=50, eval_every=72, comm=comm, **SMALL).fit()

    assert_same_on_one_rank(comm, shared_path, train)
    assert rows(shared_path / "all", "restarts") == rows(shared_path / "one", "restarts") != []


@pytest.mark.parametrize("game", [FlakyMeadow, FlakyNim])
@pytest.mark.parametrize("how", ["step", "reset"])
def test_a_hopeless_game_ends_the_run_with_its_own_exception(game, how):
    with pytest.raises(OSError, match=r"failed 4 times .* env_restarts=3"):
        tiny("run", env=partial(game, how, 1), env_restarts=3, **SMALL).fit()


def test_a_failed_run_is_resumed_and_evaluated_with_restarts_allowed(capsys):
    with pytest.raises(ConnectionError, match="env_restarts"):
        tiny("run", env=FlakyMeadow, **SMALL).fit()
    Trainer(resume="run", env_restarts=50).fit(lambda t, *_: t.call_envs("set_bonus", 100))
    assert rows("run", "metrics")[-1]["episode_return/fox_0"] > 350
    assert evaluate_policy("run", 8, env_restarts=50)["lengths"] == [7] * 8
    assert "began again" in capsys.readouterr().err


@pytest.mark.parametrize("game", [Meadow, Nim])
def test_a_game_that_raises_as_it_is_restored_is_replaced(game, capsys):
    class Touchy(game):
        def level(self):
            if raises:
                raise raises.pop()

    raises = []
    tiny("run", env=Touchy, **SMALL).fit(lambda t, *_: (t.call_envs("level"), t.stop()))
    raises += [OSError("gone")]
    assert Trainer(resume="run", env=Touchy).fit()["status"] == "finished"
    assert "restoring it raised OSError" in capsys.readouterr().err


def test_no_restart_hides_a_breach_of_the_api():
    class Swapped(Meadow):
        def step(self, actions):
            obs, rewards, terminations, *rest = super().step(actions)
            return obs, terminations, rewards, *rest

    with pytest.raises(UsageError, match="is terminated or truncated by"):
        tiny("run", env=Swapped, env_restarts=50, **SMALL).fit()
