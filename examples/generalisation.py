"""Train on a few levels, pick the best policy on others, and plot both returns.

python examples/generalisation.py
"""

from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi import Trainer, evaluate_policy, plot

LANES, ROWS = 4, 20


class Road(gym.Env):
    """Each row pays 1 in its free lane. The level's number draws those lanes, and the scenery."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (LANES + 32,))
    action_space = gym.spaces.Discrete(LANES)

    def __init__(self, start_level: int, num_levels: int) -> None:
        self.start_level, self.num_levels = start_level, num_levels

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.level = self.start_level + self.np_random.integers(self.num_levels)
        rng = np.random.default_rng(self.level)
        self.row, self.free = 0, rng.integers(LANES, size=ROWS + 1)
        # Blurred signs hint at the free lane in any level. Scenery helps only in a level one knows.
        self.views = rng.normal(size=(ROWS + 1, LANES + 32)).astype(np.float32)
        self.views[:, :LANES] += 2 * np.eye(LANES)[self.free]
        return self.views[0], {}

    def step(self, action: Any) -> Any:
        reward = float(action == self.free[self.row])
        self.row += 1
        return self.views[self.row], reward, self.row == ROWS, False, {}


if __name__ == "__main__":
    run = Trainer(
        env=Road,
        env_kwargs={"start_level": 0, "num_levels": 5},
        eval_env_kwargs={"start_level": 1000, "num_levels": 1000},
        eval_episodes=30,
        total_steps=40_000,
        quiet=True,
    ).fit()["out"]
    plot.main([run, "--columns", "episode_return+eval_return", "--out", f"{run}/returns.svg"])
    # A class in a script has no name to be imported by, so it is passed again.
    train = evaluate_policy(run, 100, best=True, env=Road, training_env=True)["mean_return"]
    test = evaluate_policy(run, 100, best=True, env=Road)["mean_return"]
    print(f"The best policy, of {ROWS}: train {train:.1f}, test {test:.1f}, gap {train - test:.1f}")
