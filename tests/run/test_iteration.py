"""How the steps of an iteration behave where features meet."""

import gymnasium as gym
import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError, load_policy
from ppo_mpi.errors import TrainingError
from tests.support.runs import assert_same_run, rows, tiny


class Doors(gym.Env):
    """One door is open, and the spaces belong to the class."""

    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Discrete(3)
    door = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action == self.door
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.2, False, {}

    def action_masks(self):
        return np.arange(3) == self.door

    def open(self, door):
        self.door = door


def door_vector(num_envs):
    return gym.vector.SyncVectorEnv([Doors] * num_envs)


class MaskAfterStepsOnly(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"action_mask": [1, 0]}


def test_the_default_rollout_has_room_for_a_resize_to_1024():
    def callback(trainer, epoch, total_step):
        if total_step > 50:
            trainer.set_params(batch_size=1024)

    Trainer(env="CartPole-v1", batch_size=256, total_steps=5120, out="a", quiet=True).fit(callback)
    assert [row["batch_size"] for row in rows("a", "epochs")] == [256] * 13 + [1024] * 17


@pytest.mark.parametrize("lagging", [{"algo": "ppo-ewma", "ewma_decay": 0.97}, {"staleness": 4}])
def test_a_kl_limit_cannot_freeze_a_run_whose_proximal_policy_lags(lagging):
    tiny("run", target_kl=1e-4, lr=1e-2, total_steps=1536, **lagging).fit()
    assert any(row["kl_stop"] for row in rows("run", "epochs"))
    assert np.diff([0] + [row["grad_steps"] for row in rows("run", "metrics")]).min() >= 1


@pytest.mark.parametrize(
    ("env", "preset"),
    [
        ("Pendulum", "classic"),
        ("gymnasium:Pendulum-v1", "classic"),
        ("ale_py:ALE/Pong-v5", "atari"),
        ("my_envs:Pendulum", None),
    ],
)
def test_an_id_finds_its_preset_however_it_is_written_and_a_factory_finds_none(env, preset):
    assert Trainer(env).preset == preset


def test_a_presets_option_gives_way_to_a_given_one_that_excludes_it():
    assert Trainer("Hopper-v5").recompute_advantages
    assert not Trainer("Hopper-v5", recurrent="gru").recompute_advantages


def test_a_passed_schedule_point_that_no_longer_fits_does_not_block_a_resume():
    trainer = tiny("run", batch_schedule="0:128,128:16")
    for epoch, _ in trainer.fitter():
        if epoch == 2:
            trainer.rollout_steps = 4
        if epoch == 4:
            break
    assert Trainer(resume="run").fit()["env_steps"] == 512


def test_a_limit_inside_the_first_iteration_leaves_a_checkpoint(tmp_path):
    tiny("run", max_grad_steps=3).fit()
    assert len(list(tmp_path.glob("run/checkpoints/*/state.json"))) == 1
    tiny("run", resume="run", max_grad_steps=None).fit()
    tiny("whole").fit()
    assert_same_run("run", "whole")


def test_a_run_that_fails_before_any_checkpoint_has_a_policy_file():
    with pytest.raises(ZeroDivisionError):
        tiny("run").fit(lambda *_: 1 / 0)
    assert load_policy("run").predict(np.zeros(4)) in (0, 1)


def test_padding_is_announced_and_not_counted_as_samples(capsys):
    tiny("run", recurrent="gru", rollout_steps=8, chunk_steps=16, total_steps=64).fit()
    assert [(r["samples"], r["minibatches"]) for r in rows("run", "epochs")] == [(64, 4)] * 2
    assert "not a multiple of chunk_steps=16" in capsys.readouterr().err


@pytest.mark.parametrize("env", [Doors, door_vector])
def test_a_call_that_changes_the_legal_actions_holds_from_the_very_next_step(env):
    trainer = tiny("run", env=env)
    for epoch, _ in trainer.fitter():
        trainer.call_envs("open", epoch // 2 % 3)
    assert trainer.env_steps == 512  # Doors.step asserts each action


def test_a_mask_that_reset_does_not_give_is_an_error():
    with pytest.raises(TrainingError, match=r"Environment 0 .* only some of its resets and steps"):
        tiny("run", wrappers=[MaskAfterStepsOnly]).fit()


@pytest.mark.parametrize("vector", ["sync", "native"])
def test_an_attribute_can_be_set_whichever_way_cartpole_is_stepped(vector):
    trainer = tiny("run", vector=vector)
    trainer.call_envs("set_wrapper_attr", "x_threshold", 0.0)
    assert trainer.fit()["episode_length"] == 1


def test_a_mistyped_call_ends_the_run_and_leaves_its_last_checkpoint():
    def callback(trainer, epoch, total_step):
        if epoch == 4:
            trainer.call_envs("opne", 1)

    with pytest.raises(UsageError, match="opne"):
        tiny("run", env=Doors, checkpoint_every=1).fit(callback)
    assert Trainer(resume="run", env=Doors).env_steps == 128


def test_environments_do_not_share_the_generator_of_a_space_on_their_class():
    tiny("plain", env=Doors).fit()
    tiny("evaluated", env=Doors, eval_every=128, eval_episodes=1).fit()
    assert rows("plain", "epochs") == rows("evaluated", "epochs")


def test_columns_that_cannot_be_logged_are_named(capsys):
    trainer = tiny("run", env=Doors, info_keys="sucess", total_steps=1024)
    trainer.fit()
    assert (
        capsys.readouterr().err.count("No recent episode ended with a number as info['sucess']")
        == 1
    )
    with pytest.raises(UsageError, match="logs sucess itself"):
        tiny("again", env=Doors, info_keys="sucess").fit(lambda own, *_: own.log(sucess=1))


def test_a_resumed_trainer_reads_the_size_that_it_was_just_given():
    tiny("run", total_steps=128).fit()
    assert Trainer(resume="run", batch_size=64).batch_size == 64
