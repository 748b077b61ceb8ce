"""eval_env and eval_env_kwargs. A Countdown's return is its length, so it tells the task."""

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from PIL import Image

from ppo_mpi import Trainer, UsageError, evaluate, evaluate_policy, load_policy, replay
from ppo_mpi.tasks.policy_file import StoredPolicy
from tests.support.compiled_envs import Walk
from tests.support.runs import assert_same_on_one_rank, assert_same_run, heard, rows, tiny
from tests.support.shipping import Countdown, Impure, Raising, Threshold, trained

TRAINING = {"env": Countdown, "env_kwargs": {"lengths": [3]}}
SEVEN = {"eval_env_kwargs": {"lengths": [7]}}


class Paid(Countdown):
    def __init__(self, wage=1.0, lengths=(5,), masked=False):
        super().__init__(lengths=lengths)
        self.wage = wage
        if masked:
            self.action_masks = lambda: np.array([False, True])

    def pay(self, action):
        return self.wage * (action if hasattr(self, "action_masks") else 1)

    def set_wage(self, wage):
        self.wage = wage


def sevens(num_envs):
    return SyncVectorEnv([partial(Countdown, lengths=[7])] * num_envs)


def only_two_sevens(num_envs):
    assert num_envs == 2
    return sevens(2)


def normalised(env):
    return gym.wrappers.NormalizeObservation(env)


def scores(run="a"):
    return [row["eval_return"] for row in rows(run, "metrics")]


def weights(path, best=False):
    return StoredPolicy.read(Path(path), best).tensors


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"eval_env_kwargs": {"wage": 10}}, 30),
        ({"eval_env": Paid}, 5),
        ({"eval_env": f"{__name__}:Paid", "eval_env_kwargs": {"wage": 10}}, 50),
    ],
)
def test_kwargs_alone_lie_over_env_kwargs_and_an_eval_env_gets_only_its_own(options, expected):
    trained("a", env=Paid, env_kwargs={"wage": 2, "lengths": [3]}, **options)
    assert (rows("a", "metrics")[-1]["episode_return"], scores()) == (6, [expected])
    assert evaluate_policy("a/policy.safetensors", 1)["returns"] == [expected]
    assert evaluate_policy("a", 1, training_env=True)["returns"] == [6]


@pytest.mark.parametrize(
    "options",
    [
        lambda: TRAINING | {"eval_env": sevens},
        lambda: TRAINING | {"eval_env": only_two_sevens, "shards": 1},
        lambda: TRAINING | {"eval_env": sevens(3)},
        lambda: {"env": SyncVectorEnv([Countdown] * 2), "eval_env": Countdown} | SEVEN,
        lambda: {"env": only_two_sevens, "shards": 1, "eval_env": Countdown} | SEVEN,
        lambda: {"vector": "native", "eval_env_kwargs": {"max_episode_steps": 7}},
        lambda: {"vector": "compiled", "eval_env_kwargs": {"max_episode_steps": 7}},
        pytest.param(
            lambda: {"vector": "envpool", "eval_env_kwargs": {"max_episode_steps": 7}},
            marks=pytest.mark.skipif(not find_spec("envpool"), reason="needs the envpool extra"),
        ),
    ],
    ids=["vector", "fixed", "built", "built env", "vector env", "native", "twin", "envpool"],
)
def test_either_task_may_be_of_any_kind(options):
    trained("a", eval_episodes=4, **options())
    assert scores() == [7]


def test_a_compiled_environment_is_evaluated_with_other_params():
    trained("a", env=Walk, vector="compiled", eval_env_kwargs={"stride": 0.0})
    assert scores() == [pytest.approx(12 * -0.1)]


def test_a_budget_gets_ten_evaluations_unless_eval_every_is_given():
    trained("a", total_steps=320, eval_episodes=1, **TRAINING, **SEVEN)
    assert scores() == [None, 7] * 10
    trained("short", num_envs=16, rollout_steps=1, total_steps=330, **TRAINING, **SEVEN)
    assert [rows("short", "metrics")[-1][key] for key in ("env_steps", "eval_return")] == [320, 7]
    trained("end", num_envs=16, total_steps=330, eval_every=330, **TRAINING, **SEVEN)
    assert rows("end", "metrics")[-1]["eval_return"] == 7
    trained("b", eval_every=None, **TRAINING, **SEVEN)
    assert "eval_return" not in rows("b", "metrics")[0]
    assert evaluate_policy("b", 1)["returns"] == [7]


@pytest.mark.parametrize(
    "options",
    [
        {"env": Threshold, "frame_stack": 3},
        {"env": Threshold, "wrappers": [normalised]},
        {"env": Paid, "env_kwargs": {"masked": True}},
    ],
)
def test_the_same_task_scores_as_without_eval_env_so_all_wrapping_applies(options):
    options |= {"eval_every": 16, "total_steps": 48, "lr": 0.05}
    trained("a", **options)
    trained("b", eval_env=options["env"], eval_env_kwargs=options.get("env_kwargs"), **options)
    assert scores("a") == scores("b")
    np.testing.assert_equal(weights("a"), weights("b"))


def test_training_keeps_its_bits_and_a_resume_is_exact():
    held_out = {"env": Impure, "eval_env_kwargs": {"lengths": [4, 9]}, "eval_episodes": 3}
    tiny("plain", env=Impure).fit()
    tiny("whole", **held_out).fit()
    tiny("broken", **held_out).fit(lambda trainer, epoch, _: epoch == 3 and trainer.stop())
    Trainer(resume="broken").fit()
    assert rows("plain", "epochs") == rows("whole", "epochs")
    np.testing.assert_equal(weights("plain"), weights("whole"))
    assert_same_run("whole", "broken")
    np.testing.assert_equal(weights("whole", best=True), weights("broken", best=True))
    assert not list(Path("broken").glob("*until*"))


@pytest.mark.mpi(min_size=3, max_size=3)
def test_any_rank_count_gives_the_same_held_out_scores(comm, shared_path):
    def train(out, comm):
        options = {"eval_env": Impure, "eval_episodes": 4, "total_steps": 256}
        tiny(out, env=Countdown, comm=comm, **options).fit()

    assert_same_on_one_rank(comm, shared_path, train)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_env": "CartPole-v1"}, r"^eval_env=CartPole-v1 has the obs.* needs training's, Box"),
        ({"eval_env": "CartPol-v1"}, "^eval_env: Unknown environment .* Did you mean CartPole-v1"),
        ({"eval_env": "no_module:make"}, "^eval_env='no_module:make' cannot be imported"),
        ({"eval_env": dict}, "^eval_env=builtins:dict returned a dict, not a gymnasium.Env"),
        ({"eval_env_kwargs": {"wag": 1}}, "^eval_env_kwargs: .*'wag'. Check `eval_env_kwargs`"),
        ({"eval_env_kwargs": {"masked": True}}, "^With eval_env_kwargs, .* gives an action mask"),
        ({"env_kwargs": {"masked": True}, "eval_env": Paid}, "^eval_env=.* gives no action mask"),
        ({"env": sevens(2), **SEVEN}, "built vector environment .* eval_env_kwargs"),
        (dict.fromkeys(["env", "eval_env"], sevens(2)), "^eval_env is the very object"),
    ],
)
def test_a_task_that_cannot_be_played_is_refused_before_the_folder_is_made(options, message):
    with pytest.raises(UsageError, match=message):
        trained("a", **{"env": Paid} | options)
    assert not Path("a").exists()


def test_a_factory_cannot_hand_out_an_environment_that_is_trained_on():
    made = []
    with pytest.raises(UsageError, match=r"^eval_env returned an environment that is already in"):
        trained("a", env=lambda: made.append(Paid()) or made[-1], eval_env=lambda: made[1])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"eval_env_kwargs": {"wage": 9}}, {"eval_env_kwargs": {"wage": 0.2}}),
        ({"eval_env": lambda: Paid(9)}, {"eval_env": lambda: Paid(0.2)}),
        ({"total_steps": 32}, {"eval_env_kwargs": {"wage": 0.2}}),
    ],
    ids=["kwargs", "lambdas", "newly given"],
)
def test_a_resume_with_another_task_keeps_the_old_best_policy_and_finds_a_new_one(before, after):
    trained("a", env=Paid, env_kwargs={"lengths": [2]}, **{"total_steps": 32} | before)
    old, said = weights("a", best=True), []
    with heard(said.append):
        Trainer(resume="a", total_steps=48, **after).fit()
        Trainer(resume="a", out="b", total_steps=48, **after).fit()
    assert rows("a", "metrics")[-1]["eval_return"] <= 1
    np.testing.assert_equal(weights("a", best=True), weights("a"))
    np.testing.assert_equal(weights("a/best_policy_until_32.safetensors"), old)
    assert sum("best_policy_until" in text for text in said) == 1
    np.testing.assert_equal(weights("b/best_policy_until_32.safetensors"), old)


def test_calls_reach_neither_the_held_out_task_nor_its_search_for_the_best():
    trainer = tiny("a", env=Paid, total_steps=256, **SEVEN)
    for epoch, _ in trainer.fitter():
        if epoch == 2:
            trainer.save_policy("first.safetensors")
            trainer.call_envs("set_wage", 10)
    assert scores() == [7, 7]
    np.testing.assert_equal(weights("a", best=True), weights("first.safetensors"))
    assert evaluate_policy("a", 1)["returns"] == [7]
    assert evaluate_policy("a", 1, training_env=True)["returns"] == [50]


def test_the_command_and_its_video_play_the_held_out_task(capsys):
    trained("a", **TRAINING, **SEVEN)
    evaluate.main(["a", "--episodes", "1", "--video", "clip.gif"])
    assert "Countdown (held out): 1 episode" in capsys.readouterr().out
    with Image.open("clip.gif") as gif:
        assert gif.n_frames == 7
    for flags, expected in (["--training-env"], 3), (["--env-kwargs", "lengths=[9]"], 9):
        evaluate.main(["a", "--episodes", "1", "--json", *flags])
        assert json.loads(capsys.readouterr().out)["returns"] == [expected]


def test_an_eval_env_with_no_name_is_needed_only_to_play_it():
    trained("a", eval_env=lambda lengths: Countdown(lengths=lengths), **TRAINING, **SEVEN)
    assert load_policy("a", best=True).action_space.n == 2
    assert evaluate_policy("a", 1, training_env=True)["returns"] == [3]
    assert evaluate_policy("a", 1, env=Countdown)["returns"] == [7]
    with pytest.raises(UsageError, match=r"eval_env is <python .*, or pass `training_env`"):
        evaluate_policy("a")
    with pytest.raises(UsageError, match=r"^This run's eval_env is <python .* as eval_env="):
        Trainer(resume="a", total_steps=32).fit()
    assert not list(Path("a").glob("*until*"))


def test_a_failed_evaluation_is_replayed_in_its_own_task():
    with pytest.raises(RuntimeError, match="the simulator broke"):
        trained("a", env=Countdown, eval_env=Raising)
    with pytest.raises(RuntimeError, match="the simulator broke"):
        replay.main(["a"])
