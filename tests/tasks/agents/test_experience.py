"""What reaches each policy's loss and buffer."""

from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
import torch

from ppo_mpi import Trainer
from tests.support import seams
from tests.support.core_envs import Counting
from tests.support.games import Alone, Meadow, Nim, Scripted, Secret, SecretWithState
from tests.support.runs import rows, summary, tiny


class TenTimes(torch.nn.Module):
    """An even policy, and a value of ten times the observation."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.zero = torch.nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        return self.zero.expand(len(obs), 2), 10 * obs[:, 0]


def trained_on(env, **options):
    """For each iteration, the advantage of each observation that reached the loss."""

    def keep(batch, outputs):
        torch.testing.assert_close(batch["target"], batch["advantage"] + 10 * batch["obs"][:, 0])
        found[trainer.env_steps] |= dict(
            zip(batch["obs"][:, 0].tolist(), batch["advantage"].tolist(), strict=True)
        )
        return {}

    found = defaultdict(dict)
    fixed = {"lr": 0, "gamma": 0.5, "gae_lambda": 0.5, "normalize_advantage": False, "epochs": 1}
    sizes = {"num_envs": 1, "batch_size": 1}
    trainer = tiny("run", env=env, model=TenTimes, extra_loss=keep, **fixed | sizes | options)
    trainer.fit()
    return list(found.values())


# By the number of the move: δ = reward up to that agent's next move + ½·next value − value.
DELTA = {0: 1 + 15 - 0, 3: 4 + 20 - 30, 4: 7 - 40, 1: 10 + 25 - 10, 5: -8 - 50, 2: -6 - 20}


@pytest.mark.parametrize("policies", ["auto", "separate"])
def test_a_turn_based_game_has_its_hand_worked_returns_and_advantages(policies):
    (found,) = trained_on(Scripted, rollout_steps=6, total_steps=6, policies=policies)
    a = {4: DELTA[4], 3: DELTA[3] + DELTA[4] / 4, 0: DELTA[0] + DELTA[3] / 4 + DELTA[4] / 16}
    b = {5: DELTA[5], 1: DELTA[1] + DELTA[5] / 4}
    assert found == pytest.approx(a | b | {2: DELTA[2]})
    (row,) = rows("run", "metrics")
    assert [row[f"episode_return/{agent}"] for agent in "abc"] == [12, 102, -6]
    assert (row["episode_return"], row["episode_length"], row["env_steps"]) == (36, 6, 6)


def test_a_move_earns_its_reward_across_a_rollout_s_end():
    first, second = trained_on(Scripted, rollout_steps=3, total_steps=6)
    # After three moves a is up, so only a's is complete. b and c wait with theirs.
    assert first == pytest.approx({0: DELTA[0]})
    later = {3: DELTA[3] + DELTA[4] / 4, 1: DELTA[1] + DELTA[5] / 4}
    assert second == pytest.approx(later | {move: DELTA[move] for move in (2, 4, 5)})


@pytest.mark.parametrize("steps", [1, 2, 4, 5])
def test_each_move_is_trained_on_once_wherever_the_rollouts_end(steps):
    found = trained_on(
        Scripted, rollout_steps=steps, total_steps=6, gae_lambda=0, policies="separate"
    )
    assert sorted(move for own in found for move in own) == list(range(6))
    assert {move: value for own in found for move, value in own.items()} == pytest.approx(DELTA)


@pytest.mark.parametrize("terminates", [True, False])
def test_a_game_for_one_gives_the_advantages_of_its_gymnasium_form(terminates, tmp_path):
    def single():
        return Counting(3, terminates, not terminates)

    single_agent = trained_on(single, rollout_steps=2, total_steps=8)
    (tmp_path / "run").rename("single")
    assert trained_on(lambda: Alone(single()), rollout_steps=2, total_steps=8) == single_agent


def test_a_game_for_one_learns_as_its_gymnasium_form_does():
    options = {"preset": "classic", "total_steps": 12_288, "quiet": True, "normalize_reward": True}
    alone = Trainer(lambda: Alone(gym.make("CartPole-v1")), out="alone", **options).fit()
    single = Trainer(lambda: gym.make("CartPole-v1"), out="single", **options).fit()
    assert alone["backend"] == "fused"
    assert single["episode_return"] > 60
    assert alone["episode_return"] == pytest.approx(single["episode_return"], rel=0.3)


def test_with_separate_policies_no_row_reaches_another_s_loss_or_buffer():
    def owners(batch, outputs):
        return {"owner": batch["obs"][:, 0], "square": batch["obs"][:, 0].square()}

    class Counted(Meadow):
        def step(self, actions):
            for agent in actions:
                moves[agent] += 1
            return super().step(actions)

    moves = defaultdict(int)
    options = {"replay_iterations": 2, "shards": 3, "num_envs": 4, "epochs": 1, "total_steps": 192}
    options["check_env"] = "never"
    tiny("run", env=Counted, policies="separate", extra_loss=owners, **options).fit()
    epochs, last = rows("run", "epochs"), rows("run", "metrics")[-1]
    for place, agent in enumerate(Meadow.possible_agents):
        # A mean of `place` with no variance: every row is that agent's.
        assert {(row[f"owner/{agent}"], row[f"square/{agent}"]) for row in epochs} == {
            (place, place**2)
        }
        assert last[f"num_env_steps_added_lifetime/{agent}"] == moves[agent]
        assert last[f"num_env_steps/{agent}"] == epochs[-1][f"samples/{agent}"]
        assert moves[agent] == epochs[0][f"samples/{agent}"] + epochs[2][f"samples/{agent}"]
    assert last["num_env_steps_added_lifetime"] == sum(moves.values())
    assert moves["fox_0"] == 192 > moves["fox_1"]


def test_each_agent_s_memory_is_the_one_that_it_acted_with():
    memory = {"recurrent": "gru", "memory_size": 4, "chunk_steps": 2, "rollout_steps": 5}
    tiny("run", env=Nim, lr=0, total_steps=200, **memory).fit()
    assert max(row["approx_kl"] for row in rows("run", "epochs")) < 1e-10


def test_batch_size_counts_each_policy_s_samples_and_a_resize_reaches_them_all():
    options = {
        "env": Meadow,
        "num_envs": 4,
        "rollout_steps": 21,
        "batch_size": 8,
        "total_steps": 168,
    }
    tiny("run", **options).fit(lambda trainer, *_: trainer.set_params(batch_size=20))
    sizes = [(row["batch_size/fox"], row["batch_size/hare"]) for row in rows("run", "epochs")]
    assert sizes == [(8, 8), (20, 20), (20, 20), (20, 20)]
    # The foxes make 7 + 5 moves in each of an environment's 3 episodes.
    assert rows("run", "epochs")[0]["samples/fox"] == 4 * 3 * 12
    tiny("large", **options | {"batch_size": 144}).fit()
    assert rows("large", "epochs")[0]["batch_size/fox"] == 144


@pytest.mark.parametrize(
    ("env", "central", "least", "most"),
    [(Secret, False, -1, 0.1), (Secret, True, 0.9, 1), (SecretWithState, True, 0.9, 1)],
)
def test_a_central_critic_knows_what_its_agent_cannot_see(env, central, least, most):
    tiny("run", env=env, central_critic=central, lr=0.02, total_steps=1024).fit()
    assert least < rows("run", "epochs")[-1]["explained_variance/blind"] < most
    assert summary("run")["backend"] == "fused"


def test_against_the_pool_only_the_live_policy_s_moves_are_trained_on():
    options = {"env": Secret, "epochs": 1, "total_steps": 384, "pool_every": 1, "pool_size": 2}
    tiny("run", self_play=1, **options).fit()
    for row in rows("run", "epochs"):
        assert row["samples/blind"] + row["samples/knower"] == 128
        assert 40 < row["samples/blind"] < 88


def test_separate_policies_that_draw_from_torch_explore_apart():
    class Pair(Secret):
        def action_space(self, agent):
            return gym.spaces.Box(-1, 1, ())

        def step(self, actions):
            taken.append(list(actions.values()))
            return super().step(actions)

    taken = []
    tiny("run", env=Pair, distribution=seams.Normal, total_steps=128, check_env="never").fit()
    assert abs(np.corrcoef(np.array(taken).T)[0, 1]) < 0.3


@pytest.mark.parametrize("prioritized", [False, True])
def test_replay_copes_with_a_shard_in_which_a_policy_has_no_move(prioritized):
    options = {
        "env": Nim,
        "policies": "separate",
        "self_play": 1,
        "replay_iterations": 2,
        "shards": 8,
    }
    tiny(
        "run", rollout_steps=1, batch_size=4, total_steps=64, prioritized=prioritized, **options
    ).fit()
    assert 0 < rows("run", "epochs")[-1]["samples/player_0"] < 16


def test_padding_adds_nothing_to_a_hook_s_advantages_when_values_are_computed_anew():
    losses = []
    for out, hook in ("own", seams.looped_gae), ("usual", None):
        tiny(
            out, env=Meadow, advantages=hook, recompute_advantages=True, lr=0.01, total_steps=256
        ).fit()
        losses.append([row["loss_value"] for row in rows(out, "epochs")])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_central_critic_does_without_a_state_that_is_no_method():
    assert tiny(
        "run", env="pettingzoo.classic.rps_v2:parallel_env", central_critic=True, total_steps=128
    ).fit()["grad_steps"]
