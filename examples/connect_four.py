"""Connect Four against a scripted player, which wins when it can and blocks when it must.

python examples/connect_four.py [STEPS [SEED]]
"""

import random
import sys
from typing import Any

import numpy as np
from pettingzoo.classic.connect_four.connect_four import raw_env

from ppo_mpi import Trainer, evaluate_policy

# [69, 42]: the cells of each line of four, across, down and along both diagonals.
LINES = np.float32(
    [
        np.bincount([7 * (row + i * down) + column + i * right for i in range(4)], minlength=42)
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
        for row in range(6 - 3 * down)
        for column in range(7)
        if 0 <= column + 3 * right < 7
    ]
)


def scripted(observation: dict[str, Any], mask: np.ndarray) -> int:
    """The board is [6, 7, 2]: the top row comes first, and so do the mover's own stones."""
    stones = observation["observation"].reshape(42, 2).T
    heights = observation["observation"].sum(axis=(0, 2)).tolist()
    columns = mask.nonzero()[0].tolist()
    for in_line_of_three in ((stones @ LINES.T == 3) @ LINES).tolist():  # its own, then the other's
        for column in columns:
            if in_line_of_three[7 * (5 - heights[column]) + column]:
                return column
    return random.choice(columns)


if __name__ == "__main__":
    summary = Trainer(
        env=raw_env,
        opponent=scripted,
        preset="none",  # this game's preset is for self-play
        num_envs=128,
        hidden=(128, 128),
        gamma=0.9,
        normalize_obs=False,  # it would magnify the cells that are rarely filled
        total_steps=int(sys.argv[1]) if sys.argv[1:] else 700_000,
        seed=int(sys.argv[2]) if sys.argv[2:] else 0,
        quiet=True,
    ).fit()
    games = min(2000, summary["env_steps"] // 400 * 2)
    seats = evaluate_policy(summary["out"], games, opponent=scripted)["agents"].values()
    first, second = (seat["wins"] / seat["episodes"] for seat in seats)
    print(f"share of games won: first {first:.3f}, second {second:.3f}")
