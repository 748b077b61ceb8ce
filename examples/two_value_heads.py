"""Random network distillation with two value heads, on a lake whose only reward is far away.

python examples/two_value_heads.py

The default recipe does not find that reward. The predictor is part of the critic here, so all of it
trains on the kernels; curiosity.py has one that is a module of its own.
"""

from typing import Any

import numpy as np

from ppo_mpi import Trainer

# Start, frozen, hole and goal.
LAKE = "SFFFFFFF FFFFFFFF HHHHHHFF FFFFFFFF FFFFFFFF FFHHHHHH FFFFFFFF FFFFFFFG"
TASK = {"env": "FrozenLake-v1", "env_kwargs": {"desc": LAKE.split(), "is_slippery": False}}
# The fixed random network. Observations are one-hot, so one layer is a row for each of them.
CODES = 0.25 * np.random.default_rng(0).standard_normal((64, 16))


def advantages(rollout: Any) -> Any:
    """The critic's outputs are the task's value, the novelty's value, and a guess at the code."""
    values, following = rollout["values"], rollout["next_values"]
    # The guess is wrong where the critic has seldom been.
    error = np.square(following[..., 2:] - CODES[rollout["next_obs"]]).sum(-1)
    novelty = np.where(rollout["terminated"], 0, error)
    rewards = np.stack([rollout["reward"], novelty], axis=-1)
    # Novelty fades, so it has the shorter horizon.
    gains, targets = rollout.gae(rewards, values[..., :2], following[..., :2], gamma=(0.99, 0.9))
    targets = np.concatenate([targets, CODES[rollout["obs"]]], axis=-1)
    return gains.sum(-1), targets, {"novelty": novelty}


# Advantages are found once a rollout: one epoch later, its states are no longer new.
SEAMS = {"advantages": advantages, "value_outputs": 2 + 16, "recompute_advantages": False}

if __name__ == "__main__":
    summary = Trainer(**TASK, **SEAMS, total_steps=60_000, quiet=True).fit()
    print(f"novelty {summary['mean_novelty']:.4f}, return {summary['episode_return']:.2f}")
