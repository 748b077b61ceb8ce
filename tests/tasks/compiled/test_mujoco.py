"""A compiled MuJoCo model follows the library's rules, compiled or not."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box

from ppo_mpi import CompiledMujocoEnv, Trainer
from ppo_mpi.errors import TrainingError
from tests.support.runs import assert_same_run, rows, tiny

BALL = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody><body><joint name="up" type="slide" axis="0 0 1"/><geom size="0.1"/></body></worldbody>
  <actuator><motor joint="up"/></actuator>
</mujoco>
"""


class Ball(CompiledMujocoEnv):
    """The reward is its downward acceleration. It grows heavier, or is hurled at step `blow`."""

    model_path, observation_space = "ball.xml", Box(-np.inf, np.inf, (1,))
    state_size, max_episode_steps = 1, 4
    params = {"at_start": 1.0, "each_step": 1.0, "thrust": 0.0, "blow": -1}  # noqa: RUF012

    @staticmethod
    def start(state, params, rng):
        state.body_mass[1] *= params.at_start

    @staticmethod
    def advance(state, action, params, rng):
        before = state.qvel[0]
        state.extra[0] += 1
        state.body_mass[1] *= params.each_step
        state.ctrl[0] = params.thrust * abs(action[0])
        state.qfrc_applied[0] = 1e30 if state.extra[0] == params.blow else 0.0
        state.step(1)
        return (before - state.qvel[0]) / 0.01, False

    @staticmethod
    def observe(state, params, obs):
        obs[0] = state.qvel[0]

    def weigh(self, factor):
        self.model.body_mass[1] *= factor


@pytest.fixture(autouse=True)
def model_file(in_scratch_folder):
    Path("ball.xml").write_text(BALL)


@pytest.mark.parametrize("vector", ["compiled", "sync"])
@pytest.mark.parametrize("change", [{"at_start": 3}, {"each_step": 1.1}, {}])
def test_a_body_falls_at_g_whatever_its_mass_becomes(vector, change):
    trainer = tiny("run", env=Ball, env_kwargs=change, vector=vector, total_steps=256)
    result = trainer.fit(lambda *_: change or trainer.call_envs("weigh", 2))
    assert (result["vector"], result["episode_return"]) == (vector, pytest.approx(4 * 9.81))


def test_a_motor_with_no_control_range_is_unbounded():
    assert Ball().action_space == Box(-np.inf, np.inf, (1,))
    result = tiny("run", env=Ball, env_kwargs={"thrust": 10}, total_steps=128).fit()
    assert result["episode_return"] < 4 * 9.81 - 1


def test_an_episode_ends_where_its_simulation_diverges_and_is_counted():
    options = {"env": Ball, "env_kwargs": {"blow": 3}, "rollout_steps": 12}
    result = tiny("whole", total_steps=192, **options).fit()
    assert (result["episode_length"], result["episode_return"]) == (2, pytest.approx(2 * 9.81))
    assert rows("whole", "metrics")[0]["env_restarts"] == 8 * 4
    tiny("parts", total_steps=192, **options).fit(lambda trainer, *_: trainer.stop())
    Trainer(resume="parts").fit()
    assert_same_run("whole", "parts")


def test_a_twin_that_always_diverges_ends_the_run_as_gymnasiums_task_does():
    options = {"env": "Hopper-v5", "env_kwargs": {"reset_noise_scale": 1.1e10}, "num_envs": 2}
    for vector in "auto", "sync":
        with pytest.raises(TrainingError, match="has diverged in the first step"):
            tiny(vector, vector=vector, rollout_steps=128, **options).fit()
