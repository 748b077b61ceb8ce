"""PPO-Lagrangian: HalfCheetah runs as far as it can, but may speed in only a fifth of its steps.

mpirun -n 2 python examples/lagrangian.py
"""

from typing import Any

import numpy as np

from ppo_mpi import Trainer

SPEED_LIMIT, BUDGET = 1.0, 0.2


def constrained(**options: Any) -> Trainer:
    def advantages(rollout: Any) -> Any:
        """The critic's first output predicts the rewards, and its second the costs."""
        cost = (rollout["info"]["x_velocity"] > SPEED_LIMIT).astype(float)
        both = np.stack([rollout["reward"], 0.1 * cost], axis=-1)  # rewards come scaled too
        gains, targets = rollout.gae(both, rollout["values"], rollout["next_values"])
        advantage = gains[..., 0] - trainer.user_state.get("multiplier", 0.0) * gains[..., 1]
        return advantage, targets, {"cost": cost}

    seams = {"info_keys": ["x_velocity"], "advantages": advantages, "value_outputs": 2}
    trainer = Trainer("HalfCheetah-v5", **seams, **options)
    return trainer


def fit(trainer: Trainer, budget: float = BUDGET) -> None:
    """Metrics are alike on all ranks, so the multiplier is too. `user_state` is checkpointed."""
    state = trainer.user_state
    for _, epoch in trainer.fitter():
        if trainer.metrics and epoch["iteration"] > state.get("iteration", 0):
            excess = trainer.metrics["mean_cost"] - budget
            # The sum alone would swing about the budget. The latest excess damps it.
            state["sum"] = max(0.0, state.get("sum", 0.0) + 0.3 * excess)
            state["multiplier"] = max(0.0, state["sum"] + excess)
            state["iteration"] = epoch["iteration"]
            trainer.log(multiplier=state["multiplier"])


if __name__ == "__main__":
    trainer = constrained(total_steps=100_000, quiet=True)
    fit(trainer)
    if trainer.rank == 0:
        last = trainer.metrics
        print(f"cost {last['mean_cost']:.2f}, multiplier {last['multiplier']:.2f}", end=", ")
        print(f"return {last['episode_return']:.0f}")
