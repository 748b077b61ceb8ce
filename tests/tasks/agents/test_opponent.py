"""Training and evaluating against `opponent`."""

import json
import random
import shutil
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

from ppo_mpi import Trainer, UsageError, evaluate, evaluate_policy
from tests.support.core_envs import Counting
from tests.support.games import Alone, Meadow, Nim, Scripted
from tests.support.runs import assert_same_run, rows, then_stop, tiny, wait_for_all

HERE = __name__
SMALL = {"num_envs": 5, "shards": 3, "rollout_steps": 5, "batch_size": 8, "epochs": 1}
SMALL |= {"total_steps": 150, "eval_every": 50, "eval_episodes": 4}
RECURRENT = {"recurrent": "gru", "memory_size": 4, "chunk_steps": 2}
OWN_GENERATOR = np.random.default_rng(0)


class Bids(ParallelEnv):
    """One step. Each agent sees its seat, and gets its own bid."""

    possible_agents = ("left", "right")

    def __init__(self, factor=1):
        self.factor = factor

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(10)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {"left": np.float32([0]), "right": np.float32([1])}, {}

    def step(self, actions):
        obs, _ = self.reset()
        self.agents, infos = [], {agent: {"bid": bid} for agent, bid in actions.items()}
        rewards = {agent: self.factor * int(bid) for agent, bid in actions.items()}
        return obs, rewards, dict.fromkeys(obs, True), dict.fromkeys(obs, False), infos


class LowBids(Bids):
    """Only 0 and 1 are legal for `left`, and only 2 for `right`."""

    def action_masks(self, agent):
        return np.isin(np.arange(10), [0, 1] if agent == "left" else [2])


def bid(observation, mask, amount=9):
    return amount


def fickle(observation, mask):
    """For Meadow. It draws from every kind of global generator."""
    draw = (random.random() + np.random.random() + OWN_GENERATOR.random()) / 3
    return [draw, -1.0] if mask is None else int(draw < 0.5)


class Stubborn:
    """It draws its first bid as it is built, and then counts up."""

    def __init__(self, step=1):
        self.next, self.step = random.randrange(10), step

    def __call__(self, observation, mask):
        self.next = (self.next + self.step) % 10
        return self.next

    def state_dict(self):
        return {"next": self.next}


def test_an_opponent_s_object_follows_the_seed_and_is_not_moved_by_evaluations(capsys):
    def bids(**options):
        seen = []
        env = partial(Watched, seen)
        tiny(None, env=env, opponent=f"{HERE}:Stubborn(step=0)", **options).fit()
        return Counter(seen).most_common(1)[0][0]

    class Watched(Bids):
        def __init__(self, seen):
            self.factor, self.seen = 1, seen

        def step(self, actions):
            self.seen += map(int, actions.values())
            return super().step(actions)

    assert len({bids(seed=seed) for seed in range(3)}) > 1
    assert "state_dict of opponent" in capsys.readouterr().err
    for out, every in ("a", None), ("b", 50):
        options = {name: value for name, value in SMALL.items() if "eval" not in name}
        tiny(out, env=Nim, opponent=f"{HERE}:Taker()", eval_every=every, **options).fit()
    assert rows("a", "epochs") == rows("b", "epochs")


class Taker:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, observation, mask):
        return int(self.rng.choice(np.flatnonzero(mask)))


def test_only_the_learner_s_moves_are_trained_on_and_counted_and_it_takes_both_seats():
    def keep(rollout):
        real = rollout["valid"]
        seen.extend(zip(rollout["obs"][real][:, 0], rollout["reward"][real], strict=True))
        return {}

    seen = []
    options = {"extra_reward": keep, "info_keys": ["bid"], "total_steps": 96, "lr": 0}
    tiny("run", env=Bids, opponent=f"{HERE}:bid(amount=3)", rollout_steps=12, **options).fit()
    (row,) = rows("run", "metrics")
    assert len(seen) == row["env_steps"] == row["episodes"] == 96
    assert min(Counter(seat for seat, _ in seen).values()) > 30
    assert Counter(reward for _, reward in seen)[3] < 25  # a tenth is expected, and not a half
    assert row["episode_return"] == row["bid"] == pytest.approx(np.mean([r for _, r in seen]))


def test_the_target_is_for_the_learner_s_return():
    options = {"env": Bids, "lr": 0.02, "total_steps": 4096, "target_return": 7.5}
    # With the opponent's 0, the agents' mean could not pass 4.5.
    summary = tiny("run", opponent=lambda observation, mask: 0, **options).fit()
    assert summary["reason"] == "target_return"


def test_the_best_policy_is_that_from_before_the_learner_s_return_fell():
    class Fading(Bids):
        def step(self, actions):
            self.factor = -1 if trainer.env_steps else 1
            return super().step(actions)

    trainer = tiny("run", env=Fading, opponent=bid, total_steps=256)
    trainer.fit()
    assert (
        Path("run/best_policy.safetensors").read_bytes()
        != Path("run/policy.safetensors").read_bytes()
    )


def test_a_learner_that_stays_where_it_began_is_diagnosed(capsys):
    options = {"env": Bids, "env_kwargs": {"factor": 0}, "num_envs": 64, "batch_size": 1024}
    tiny("run", opponent="random", total_steps=4096, **options).fit()
    assert "the reward has been constant" in capsys.readouterr().err


def test_evaluations_play_the_opponent_and_count_wins_by_seat(capsys):
    options = {"env": LowBids, "total_steps": 128, "eval_every": 128, "eval_episodes": 6}
    tiny("run", opponent="random", **options).fit()
    (row,) = rows("run", "metrics")
    assert (row["eval_win_rate/left"], row["eval_win_rate/right"]) == (0, 1)
    assert row["episode_return/right"] == 2

    tiny("nine", opponent=bid, **options | {"env": Bids, "lr": 0}).fit()
    shutil.copy("nine/policy.safetensors", "alone.safetensors")
    evaluate.main(["alone.safetensors", "--episodes", "4", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["opponent"] == f"{HERE}:bid"
    assert [seat["wins"] for seat in found["agents"].values()] == [0, 0]
    found = evaluate_policy("nine", 4, opponent=lambda observation, mask: 0)
    assert [seat["losses"] for seat in found["agents"].values()] == [0, 0]


def test_a_random_opponent_is_uniform_over_the_legal_moves():
    class Watched(LowBids):
        def step(self, actions):
            bids.append(int(actions["left"]))
            return super().step(actions)

    bids = []
    tiny("run", env=LowBids, opponent="random", total_steps=128).fit()
    evaluate_policy("run", 200, env=Watched)
    assert len(set(bids[::2])) == 1  # the run's own most likely move
    assert set(bids[1::2]) == {0, 1}
    assert 35 <= sum(bids[1::2]) <= 65


def test_with_self_play_the_opponent_gets_the_episodes_that_the_pool_does_not():
    def counted(observation, mask):
        calls.append(mask)
        return 9

    calls = []
    tiny("run", env=Bids, opponent=counted, self_play=0.75, total_steps=256).fit()
    assert 40 <= len(calls) <= 90
    assert all(mask is None for mask in calls)
    assert all(rows("run", "metrics")[-1][f"return_against_{who}"] for who in ("pool", "opponent"))


def test_a_preset_s_self_play_gives_way():
    trainer = Trainer(env="pettingzoo.classic.connect_four_v3:env", opponent="random")
    assert (trainer.preset, trainer.self_play) == ("multiagent", 0)


def test_a_stored_opponent_plays_as_it_was_trained_to_and_outlives_its_file():
    class Watched(Bids):
        def step(self, actions):
            highest.append(max(actions.values()))
            return super().step(actions)

    highest, own = [], {"policies": "separate", "hidden": (8,), "normalize_obs": True}
    tiny("rival", env=Bids, lr=0.05, total_steps=1024, **own).fit()
    options = {"env": Watched, "opponent": Path("rival"), "total_steps": 384}
    tiny("whole", **options).fit()
    assert np.mean(highest) > 8.5  # two uniform bids would give 6.15

    tiny("parts", **options).fit(lambda trainer, *_: trainer.stop())
    shutil.rmtree("rival")
    tiny("parts", resume="parts", **options).fit()
    assert_same_run("whole", "parts")
    assert evaluate_policy("parts", 4, env=Bids)["opponent"] == "rival"


KINDS = {
    "function": {"env": Meadow, "opponent": fickle, "central_critic": True, **RECURRENT},
    "stored": {"env": Meadow, "self_play": 0.3, "pool_size": 2, "pool_every": 1},
    "random": {"env": Nim, "opponent": "random", "policies": "separate", "backend": "torch"},
}


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_keeps_its_bits_over_rank_counts_and_a_resume_in_mid_game(kind, comm, shared_path):
    from mpi4py import MPI

    rival, parts = shared_path / "rival", shared_path / "parts"
    if kind == "stored":
        own = {"env": Meadow, "policies": "separate", **RECURRENT}
        tiny(rival, comm=comm, central_critic=True, **SMALL | own | {"total_steps": 25}).fit()
    options = SMALL | {"opponent": rival} | KINDS[kind]
    tiny(parts, comm=comm, **options).fit(then_stop(lambda *_: None, 3))
    if comm.rank == 0:
        Trainer(resume=parts, comm=MPI.COMM_SELF).fit()
    if comm.rank == 1:
        tiny(shared_path / "whole", comm=MPI.COMM_SELF, **options).fit()
    assert wait_for_all(comm)
    assert_same_run(shared_path / "whole", parts)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"opponent": "randm"}, "randm does not exist. Give random, a run folder"),
        ({"opponent": f"{HERE}:bidd"}, "has no 'bidd'. Did you mean"),
        ({"opponent": f"{HERE}:bid(depth=2)"}, r"takes \(observation, mask, amount\).*'depth'"),
        ({"opponent": lambda observation: 0}, r"is called with \(observation, mask\)"),
        ({"opponent": Bids}, "Pass an instance"),
        ({"opponent": "random", "env": "CartPole-v1"}, "opponent is for a PettingZoo"),
        ({"opponent": "random", "env": lambda: Alone(Counting())}, "needs two agents"),
    ],
)
def test_an_opponent_that_cannot_play_is_refused_before_the_run_begins(options, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", **{"env": Bids} | options).fit()
    assert not Path("run").exists()


def test_a_stored_opponent_of_another_game_is_refused():
    tiny("other", env=Scripted, total_steps=128).fit()
    with pytest.raises(UsageError, match=r"opponent other cannot play.*observation space"):
        tiny("run", env=Nim, opponent="other").fit()


@pytest.mark.parametrize(
    ("env", "move", "words"),
    [
        (Bids, 10, r"chose 10 for '.*'. Return one action of its space, Discrete\(10\)"),
        (Bids, None, "chose None"),
        (Bids, 1.5, "chose 1.5"),
        (Bids, [1, 2], r"chose \[1, 2\]"),
        (LowBids, 9, r"chose 9 .* its mask allows: \[\d, \d, \d, 0, "),
        (LowBids, 9.0, "its mask allows"),
        (Meadow, [2.0, 0.0], r"for 'hare'. Return one action of its space, Box"),
        (Meadow, [np.nan, 0.0], "for 'hare'"),
    ],
)
def test_an_illegal_or_ill_formed_move_is_named(env, move, words):
    def opponent(observation, mask):
        return 0 if env is Meadow and mask is not None else move

    with pytest.raises(UsageError, match=words):
        tiny("run", env=env, opponent=opponent, env_restarts=3).fit()


RIVAL = """
open("imported", "w").close()

def net(observation_space, action_space):
    import torch
    return torch.nn.Linear(1, 8)

def bid(observation, mask):
    return 0
"""


def test_the_code_of_another_user_s_opponent_runs_only_with_trust(monkeypatch, tmp_path):
    def become(user):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / user))
        sys.modules.pop("rival_code", None)
        Path("imported").unlink(missing_ok=True)

    Path("rival_code.py").write_text(RIVAL)
    monkeypatch.syspath_prepend(tmp_path)
    options = {"env": Bids, "total_steps": 128}
    become("ann")
    tiny("rival", model="rival_code:net", backend="torch", **options).fit()
    tiny("scripted", opponent="rival_code:bid", **options).fit()

    become("bob")
    with pytest.raises(UsageError, match="rival_code:net"):
        tiny("run", opponent="rival", **options).fit()
    with pytest.raises(UsageError, match="rival_code:bid"):
        evaluate_policy("scripted", 2, env=Bids)
    assert not Path("imported").exists()
    tiny("run", opponent="rival", trust=True, **options).fit()
    Trainer(resume="run", total_steps=256).fit()

    become("cy")
    with pytest.raises(UsageError, match="rival_code:net"):
        Trainer(resume="run", env=Bids).fit()
    with pytest.raises(UsageError, match="rival_code:net"):
        evaluate_policy("run", 2, env=Bids)
    assert not Path("imported").exists()
    assert Trainer(resume="run", total_steps=384, trust=True).fit()["env_steps"] == 384
    become("ann")


def nth_legal(observation, mask, n=0):
    legal = np.flatnonzero(mask)
    return legal[min(n, len(legal) - 1)]


def test_a_partial_is_stored_with_its_arguments_and_a_policy_saved_before_fit_keeps_it():
    tiny("run", env=Nim, opponent=partial(nth_legal, n=1), total_steps=128).fit()
    resumed = Trainer(resume="run")
    assert resumed.opponent == f"{HERE}:nth_legal(n=1)"
    resumed.save_policy("saved.safetensors")
    found = [evaluate_policy(path, 8) for path in ("run", "saved.safetensors")]
    assert found[0]["opponent"] == found[1]["opponent"] == resumed.opponent
    assert found[0]["returns"] == found[1]["returns"]
