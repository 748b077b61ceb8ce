from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.config.options import Config
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.source import EnvSource
from tests.support.puzzles import Count, vector_of
from tests.support.runs import rows, tiny


def copying(env):
    return gym.wrappers.TransformObservation(env, np.copy, None)


FORMS = {
    "single": lambda make: make,
    "next-step": vector_of,
    "same-step": partial(vector_of, mode="SameStep"),
    "same-step-by-itself": lambda make: vector_of(lambda: copying(make()), "SameStep", True),
    "disabled": partial(vector_of, mode="Disabled"),
    "idle-rows": partial(vector_of, hidden=True),
}
IDLING = vector_of(Count, hidden=True)


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_autoreset_mode_gives_the_same_transitions_from_a_reused_array(form, truncates):
    envs = EnvSource(Config(env=FORMS[form](partial(Count, truncates)))).group([0, 1], Seeds(0))
    transitions = []
    while len(transitions) < 6:
        before = envs.obs
        reward, endings, idle, _ = envs.step(np.zeros((2, 1), np.float32))
        after = endings[1].final if endings else envs.obs
        if idle is None:
            transitions.append(
                (before["vector"][1, 0], reward[1], after and after["vector"][-1, 0])
            )
    assert transitions == [(0, 1, 1), (1, 2, 2), (2, 3, 3 if truncates else None)] * 2


@pytest.mark.parametrize("options", [{}, {"recurrent": "gru", "chunk_steps": 3}, {"algo": "ppg"}])
def test_reset_rows_are_neither_counted_nor_trained_on(options):
    def count(batch, outputs):
        return {"count": batch["obs"][..., 0], "goal": batch["target"]}

    sizes = {"num_envs": 2, "rollout_steps": 8, "batch_size": 6, "epochs": 1, "total_steps": 16}
    tiny("run", env=IDLING, extra_loss=count, gamma=1, gae_lambda=1, **sizes | options).fit()
    first, epoch = rows("run", "metrics")[0], rows("run", "epochs")[0]
    assert (first["env_steps"], first["episode_length"], first["episode_return"]) == (12, 3, 6)
    assert epoch["samples"] == 12
    # A reset row would show 3. The three real steps have 6, 5 and 3 still to earn.
    assert (epoch["count"], epoch["goal"]) == pytest.approx((1, 14 / 3))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recurrent": "lstm", "chunk_steps": 1},
        {"replay_iterations": 2},
        {"staleness": 1},
        {"algo": "ppg", "phase_iterations": 1, "aux_epochs": 1},
        {"normalize_obs": True, "normalize_reward": True, "recompute_advantages": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_rollout_of_nothing_but_reset_rows_is_passed_over(options):
    sizes = {"num_envs": 2, "rollout_steps": 1, "batch_size": 2, "total_steps": 10}
    assert tiny("run", env=IDLING, **sizes | options).fit()["skipped_steps"] == 0
    assert [row["env_steps"] for row in rows("run", "metrics")] == [2, 4, 6, 6, 8, 10]


@pytest.mark.parametrize("form", FORMS)
def test_a_lost_life_ends_the_episode_for_learning_but_returns_are_whole_and_unclipped(form):
    def goal(batch, outputs):
        return {"goal": batch["target"]}

    options = {"episodic_life": True, "clip_reward": 1, "gamma": 1, "gae_lambda": 1}
    tiny("run", env=FORMS[form](Count), extra_loss=goal, rollout_steps=12, **options).fit()
    assert rows("run", "metrics")[0]["episode_return"] == 6
    # The second step loses a life, so the clipped rewards still to earn are 2, 1 and 1.
    assert rows("run", "epochs")[0]["goal"] == pytest.approx(4 / 3)


def test_a_vector_environment_without_a_state_resumes_with_one_warning(capsys):
    def env(num_envs):
        made = IDLING(num_envs)
        made.simulator = iter(())
        return made

    tiny("run", env=env, shards=2).fit(lambda trainer, *_: trainer.stop())
    assert Trainer(resume="run", env=env).fit()["episode_return"] == 6
    assert capsys.readouterr().err.count("this resume is not exact") == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": IDLING, "vector": "sync"}, "only a vector form"),
        ({"env": IDLING, "frame_stack": 2}, "Wrap it in its factory"),
        ({"env": lambda: IDLING(2), "shards": 1}, "fixed size of 2"),
        ({"env": Count, "vector": "native"}, "no native vector form"),
        ({"env": Count, "vector": "envpool"}, "needs an id"),
        ({"env": Count, "env_kwargs": {"speed": 1}}, "'speed'.*`env_kwargs`"),
        ({"env": Count, "wrappers": [lambda env: None]}, "returned a NoneType"),
        ({"env": Count, "wrappers": [gym.wrappers.TimeLimit]}, "alone.*max_episode_steps"),
        ({"env": Count, "atari_preprocessing": True}, "needs an ALE game"),
        ({"env": "CoinrunEasy-v0", "vector": "sync"}, "vector='envpool'"),
        ({"env": "Cartpole-v1"}, "Did you mean CartPole-v1"),
    ],
)
def test_an_environment_that_cannot_be_made_is_refused_with_the_remedy(options, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", **options).fit()
