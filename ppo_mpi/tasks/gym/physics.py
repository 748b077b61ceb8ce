"""What MuJoCo's environments get wrong in silence: motors with no range, and diverging."""

import sys
from itertools import chain
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.tasks.gym.wrappers import Inserted

# In the info of a step in which the simulation diverged.
HAS_DIVERGED = "simulation_diverged"
_MOST_IN_A_ROW = 100


def simulation_of(env: Any) -> Any:
    """Its MjData, if it has one, or holds an environment that has."""
    kind = getattr(sys.modules.get("mujoco"), "MjData", None)
    held = vars(env.unwrapped).values() if kind else ()
    inner = [vars(value.unwrapped).values() for value in held if isinstance(value, gym.Env)]
    return next((value for value in chain(held, *inner) if type(value) is kind), None)


def check_motors(env: Any, data: Any) -> None:
    """Gymnasium takes the action space from `ctrlrange`, which is [0, 0] where it is left out."""
    model, space = data.model, env.unwrapped.action_space
    if isinstance(space, gym.spaces.Box) and space.shape == (model.nu,):
        is_dead = (space.low == 0) & (space.high == 0) & ~model.actuator_ctrlrange.any(axis=1)
        for motor in np.flatnonzero(is_dead):
            name = model.actuator(motor).name or int(motor)
            raise UsageError(
                f"The actuator {name!r} has no ctrlrange, so its action space is [0, 0] and it "
                'would never act. Give it one in the XML file, as in ctrlrange="-1 1".'
            )


class EndsOnDivergence(Inserted):
    """When a value becomes huge or NaN, MuJoCo goes back to the model's first pose and steps on."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        first = sys.modules["mujoco"].mjtWarning.mjWARN_BADQPOS.value
        # Its warnings of positions, velocities and accelerations.
        self._kinds, self._in_a_row = slice(first, first + 3), 0
        self._data: Any = None
        self._counts: Any = None

    def reset(self, **settings: Any) -> Any:
        result, data = self.env.reset(**settings), simulation_of(self.env)
        if data is not self._data:  # some build a new model for each episode
            self._data, self._counts = data, data.warning.number[self._kinds]
        self._counts[:] = 0
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if not any(self._counts.tolist()):
            self._in_a_row = 0
            return result
        self._in_a_row += 1
        if self._in_a_row == _MOST_IN_A_ROW:
            raise TrainingError(
                f"MuJoCo's simulation has diverged in the first step of {_MOST_IN_A_ROW} episodes "
                "in a row. Lower the model's timestep, or its actuators' gear or ctrlrange."
            )
        return result[0], 0.0, False, True, {HAS_DIVERGED: True}
