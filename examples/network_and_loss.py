"""Your own network, and your own term in the loss.

python examples/network_and_loss.py
python -m ppo_mpi.train --model examples.network_and_loss:Residual \
    --extra-loss examples.network_and_loss:feature_penalty
"""

from typing import Any

import gymnasium as gym
from torch import Tensor, nn

from ppo_mpi import Trainer


class Residual(nn.Module):
    """Turns a batch of observations into features. The trainer adds the policy and value heads."""

    def __init__(self, observation_space: gym.spaces.Box, action_space: gym.Space) -> None:
        super().__init__()
        self.embed = nn.Linear(observation_space.shape[0], 32)
        self.block = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU())

    def forward(self, observations: Tensor) -> Tensor:
        embedded = self.embed(observations)
        return embedded + self.block(embedded)


def feature_penalty(batch: dict[str, Any], outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """One value a sample, with its weight applied. The trainer takes the mean over all ranks."""
    return {"loss_features": 0.01 * outputs["features"].square().mean(-1)}


if __name__ == "__main__":
    trainer = Trainer(
        env="CartPole-v1",
        model=Residual,
        extra_loss=feature_penalty,
        total_steps=12_288,
        quiet=True,
    )
    for epoch, row in trainer.fitter():
        if trainer.rank == 0 and epoch % 16 == 0:
            print(f"epoch {epoch}: loss_features {row['loss_features']:.5f}")
    if trainer.rank == 0:
        print(f"return {trainer.metrics['episode_return']:.1f}")
