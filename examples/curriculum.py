"""Your own environment, with a curriculum: the goal moves away as the agent masters it.

python examples/curriculum.py
mpirun -n 2 python examples/curriculum.py
"""

from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi import Trainer

LAST_LEVEL = 12


class Corridor(gym.Env):
    """Follow a sign for `level` steps in a row. At the last level, luck does so once in 4,096."""

    observation_space = gym.spaces.Discrete(2)
    action_space = gym.spaces.Discrete(2)

    def __init__(self) -> None:
        self.level = 1

    def set_level(self, level: int) -> None:
        self.level = level

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.walked = 0
        return self._next_sign(), {}

    def step(self, action: np.integer) -> tuple[int, float, bool, bool, dict]:
        lost = bool(action != self.sign)
        self.walked += 1
        arrived = not lost and self.walked >= self.level
        return self._next_sign(), float(arrived), lost or arrived, False, {"success": arrived}

    def _next_sign(self) -> int:
        # Drawing from self.np_random keeps the run the same on any rank count, and on resume.
        self.sign = int(self.np_random.integers(2))
        return self.sign


def promote(trainer: Trainer, epoch: int, total_step: int) -> None:
    # user_state is checkpointed, so a resumed run knows its level.
    state, metrics = trainer.user_state, trainer.metrics
    level, iteration = state.get("level", 1), metrics.get("iteration", 0)
    # metrics describes the last iteration, which must have been played at this level.
    is_fresh = iteration > state.get("promoted_after", -1) + 1
    if is_fresh and level < LAST_LEVEL and (metrics["success"] or 0) > 0.7:
        state.update(level=level + 1, promoted_after=iteration)
        trainer.call_envs("set_level", level + 1)
    trainer.log(level=state.get("level", 1))


if __name__ == "__main__":
    sizes = {"rollout_steps": 128, "total_steps": 32_768}
    trainer = Trainer(env=Corridor, info_keys=["success"], lr=3e-3, quiet=True, **sizes)
    summary = trainer.fit(promote)
    if trainer.rank == 0:
        print(f"level {summary['level']}, success {summary['success']:.2f}")
