import gymnasium as gym
import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import plan_for
from tests.support.losses import (
    assert_resumes_exactly,
    decoupled_loss,
    log_probability,
    state_value,
    watch_shares,
)
from tests.support.runs import assert_same_on_one_rank, rows, tiny


class Logged(gym.Wrapper):
    """CartPole that is cut off after 13 steps, and notes its transitions."""

    def __init__(self, log):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=13))
        self.log = log

    def reset(self, **settings):
        self.obs, info = super().reset(**settings)
        return self.obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        self.log.append((self.obs, int(action), obs, terminated, truncated))
        self.obs = obs
        return obs, reward, terminated, truncated, info


def resize_rollout(trainer, epoch, total_step):
    if epoch in (4, 8):
        trainer.set_params(num_envs={4: 13, 8: 8}[epoch], rollout_steps={4: 16, 8: 9}[epoch])


def test_targets_and_loss_equal_v_trace_worked_out_step_by_step(monkeypatch):
    shares, log = watch_shares(monkeypatch), []
    sizes = {"num_envs": 1, "rollout_steps": 40, "batch_size": 40, "total_steps": 200}
    rates = {"gamma": 0.9, "gae_lambda": 0.8, "lr": 0.05, "normalize_advantage": False}
    tiny("run", env=lambda: Logged(log), replay_iterations=3, **sizes | rates).fit()
    assert [row["samples"] for row in rows("run", "epochs")[::2]] == [40, 80, 120, 120, 120]

    # The last iteration holds rollouts 3 to 5, and each iteration starts at one of these steps.
    starts = [shares[step].tensors for step in (0, 2, 6, 12, 18)]
    obs, action, following, terminated, truncated = map(np.array, zip(*log[-120:], strict=True))
    assert terminated.any()
    assert (truncated & ~terminated).any()
    steps = {"vector": obs, "action": action[:, None]}
    behaviour = [log_probability(starts[2 + t // 40], steps)[t] for t in range(120)]
    rho = np.minimum(1, np.exp(log_probability(starts[4], steps) - behaviour))
    assert rho.min() < 0.9
    value, next_value = state_value(starts[4], obs), state_value(starts[4], following)
    target, advantage = np.zeros((2, 120))
    for t in reversed(range(120)):
        goes_on = not (terminated[t] or truncated[t] or t % 40 == 39)
        correction = 0.8 * (target[t + 1] - next_value[t]) if goes_on else 0
        advantage[t] = 1 + 0.9 * (not terminated[t]) * (next_value[t] + correction) - value[t]
        target[t] = value[t] + rho[t] * advantage[t]

    used = []
    for share in shares[18:]:
        at = [np.abs(obs - row).sum(1).argmin() for row in share.rows["vector"]]
        used += at
        assert share.rows["target"] == pytest.approx(target[at], abs=1e-4)
        assert share.rows["advantage"] == pytest.approx(advantage[at], abs=1e-4)
        assert share.rows["logp"] == pytest.approx(np.array(behaviour)[at], abs=1e-5)
        logp, proximal = (log_probability(t, share.rows) for t in (share.tensors, starts[4]))
        expected = decoupled_loss(logp, proximal, share.rows, 0.2)
        assert share.sums["loss_policy"] == pytest.approx(expected, abs=1e-3)
    assert sorted(used) == sorted([*range(120)] * 2)


def test_prioritised_rows_are_drawn_by_their_advantage_and_weighted_against_it(monkeypatch):
    shares = watch_shares(monkeypatch)
    tiny("run", replay_iterations=2, prioritized=True, epochs=1, batch_size=128, shards=1).fit()
    advantage, weight = (
        np.concatenate([share.rows[name] for share in shares[-2:]])
        for name in ("advantage", "importance")
    )
    probability = (np.abs(advantage) + 1e-3) ** 0.6
    assert weight == pytest.approx((probability / probability.min()) ** -0.4, rel=1e-4)
    # Over all stored rows, advantages have a mean square of 1.
    assert np.mean(advantage**2) > 1.15
    assert rows("run", "metrics")[-1]["env_step_utilization"] < 0.9


def test_the_buffer_holds_exactly_the_last_rollouts_as_their_size_changes():
    tiny("run", replay_iterations=3, shards=3, total_steps=960).fit(resize_rollout)
    metrics, added = rows("run", "metrics"), [128, 128, 208, 208, 72, 72, 72, 72]
    assert [row["num_env_steps_added"] for row in metrics] == added
    for done, (row, epoch) in enumerate(zip(metrics, rows("run", "epochs")[::2], strict=True), 1):
        held = sum(added[:done][-3:])
        assert row["num_env_steps"] == epoch["samples"] == held
        assert row["num_env_steps_sampled"] == 2 * held
        assert row["num_env_steps_added_lifetime"] == row["env_steps"]
        assert row["num_env_steps_evicted_lifetime"] == row["env_steps"] - held
        assert row["num_episodes_added_lifetime"] == row["episodes"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prioritized": True, "algo": "ppo-ewma", "staleness": 1, "recompute_advantages": True},
        {"prioritized": True, "backend": "torch", "env": "Pendulum-v1", "normalize_obs": True},
    ],
)
def test_replay_and_its_metrics_survive_a_resume(options):
    sizes = {"replay_iterations": 3, "shards": 2, "total_steps": 816}
    assert_resumes_exactly([1, 4], resize_rollout, **sizes | options)


def test_lifetime_totals_go_on_when_a_new_shard_count_drops_the_stored_rows():
    tiny("run", replay_iterations=3, shards=2).fit()
    Trainer(resume="run", shards=3, total_steps=640).fit()
    Trainer(resume="run", total_steps=768).fit()
    metrics = rows("run", "metrics")
    assert [row["num_env_steps"] for row in metrics] == [128, 256, 384, 384, 128, 256]
    assert [row["num_env_steps_evicted"] for row in metrics] == [0, 0, 0, 128, 384, 0]
    assert metrics[-1]["num_env_steps_sampled_lifetime"] == 2 * 1536
    for row in metrics:
        assert row["num_env_steps_added_lifetime"] == row["env_steps"]
        for name in "num_env_steps", "num_episodes":
            assert row[f"{name}_added_lifetime"] - row[f"{name}_evicted_lifetime"] == row[name]


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("prioritized", [False, True])
def test_replay_has_the_same_bits_on_any_rank_count(comm, shared_path, prioritized):
    def train(out, comm):
        options = {"replay_iterations": 2, "prioritized": prioritized, "batch_size": 64}
        tiny(out, comm=comm, shards=8, total_steps=744, **options).fit(resize_rollout)

    assert_same_on_one_rank(comm, shared_path, train)
    assert rows(shared_path / "all", "metrics")[-1]["num_env_steps_added_lifetime"] == 744


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"replay_iterations": 4}, (64, 1, 256, 0.15)),
        ({"replay_iterations": 3, "env": "Walker2d-v5", "preset": "mujoco"}, (16, 2, 256, 0.1875)),
        ({"replay_iterations": 64}, (64, 1, 256, 0.15)),
        ({"replay_iterations": 4, "epochs": 2, "clip": 0.3, "batch_size": 99}, (64, 2, 99, 0.3)),
        ({"replay_iterations": 4, "rollout_steps": 100}, (100, 4, 256, 0.2)),
        ({"replay_iterations": 4, "schedule": {"rollout_steps": "0:90,9:99"}}, (90, 4, 256, 0.2)),
    ],
)
def test_replay_shrinks_what_is_not_given(given, expected):
    trainer = Trainer(**{"preset": "textbook"} | given)
    assert (trainer.rollout_steps, trainer.epochs, trainer.batch_size, trainer.clip) == expected


def test_a_batch_may_be_as_large_as_all_replayed_rollouts():
    options = {"preset": "textbook", "replay_iterations": 4, "total_steps": 2560, "quiet": True}
    Trainer(out="run", batch_size=2048, **options).fit()
    assert [row["batch_size"] for row in rows("run", "epochs")] == [512, 1024, 1536, 2048, 2048]
    with pytest.raises(UsageError, match="512, × 4 replayed"):
        Trainer(batch_size=2049, **options)


def test_invariant_scaling_rounds_the_replayed_rollouts_up_to_the_batch():
    sizes = {"replay_iterations": 4, "rollout_steps": 32, "batch_size": 1000, "shards": 1}
    config = Config(batch_scaling="invariant", reference_batch_size=1024, **sizes)
    assert plan_for(config).rollout_steps == 32  # 8 × 31 × 4 is 992


def test_batch_auto_says_when_replays_sizes_leave_it_no_room(capsys):
    Trainer(preset="textbook", replay_iterations=2, epochs=1, batch_auto=True, total_steps=64).fit()
    assert "both of its bounds are 64" in capsys.readouterr().out
