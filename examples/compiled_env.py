"""Your own environment, compiled into the rollout: dock a drifting craft, against a rising wind.

python examples/compiled_env.py
python -m ppo_mpi.train --env examples.compiled_env:Docking --vector sync    # uncompiled
"""

import math

import numpy as np
from gymnasium.spaces import Box

from ppo_mpi import CompiledEnv, Trainer


def length(x: float, y: float) -> float:
    return math.sqrt(x * x + y * y)


class Docking(CompiledEnv):
    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Box(-1, 1, (2,))
    state_size = 4  # position and velocity
    max_episode_steps = 100
    params = {"thrust": 0.05, "wind": 0.0}  # noqa: RUF012

    @staticmethod
    def start(state, params, rng):
        state[0], state[1] = 2 * rng.random() - 1, 2 * rng.random() - 1

    @staticmethod
    def advance(state, action, params, rng):
        for axis in range(2):
            push = params.thrust * action[axis] + params.wind * rng.normal()
            state[2 + axis] = 0.9 * state[2 + axis] + push
            state[axis] += state[2 + axis]
        distance, speed = length(state[0], state[1]), length(state[2], state[3])
        docked = distance < 0.1 and speed < 0.05
        return 1.0 if docked else -0.02 * distance, docked

    @staticmethod
    def observe(state, params, obs):
        obs[0], obs[1], obs[2], obs[3] = state[0], state[1], 5 * state[2], 5 * state[3]


def raise_wind(trainer: Trainer, epoch: int, total_step: int) -> None:
    if total_step == 800:
        trainer.set_params(wind=0.01)


if __name__ == "__main__":
    trainer = Trainer(env=Docking, total_steps=100_000, quiet=True)
    summary = trainer.fit(raise_wind)
    if trainer.rank == 0:
        print(f"vector {summary['vector']}, return {summary['episode_return']:.2f}")
