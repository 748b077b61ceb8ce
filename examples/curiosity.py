"""Random network distillation on MountainCar: a reward for states that have seldom been seen.

python examples/curiosity.py
"""

from typing import Any

import torch
from torch import Tensor, nn

from ppo_mpi import Trainer


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 16))


class Novelty(nn.Module):
    """The predictor learns to copy a fixed random network, and errs where it lacks practice."""

    def __init__(self) -> None:
        super().__init__()
        self.target, self.predictor = network().requires_grad_(False), network()

    def error(self, observations: Tensor) -> Tensor:
        return (self.predictor(observations) - self.target(observations)).square().mean(-1)

    def reward(self, rollout: Any) -> dict[str, Tensor]:
        error = self.error(torch.from_numpy(rollout["next_inputs"]))
        return {"novelty": ((error - error.mean()) / error.std()).clamp(0, 5)}

    def loss(self, batch: dict[str, Any], outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss_predictor": self.error(batch["next_obs"])}


if __name__ == "__main__":
    torch.manual_seed(0)
    novelty = Novelty()
    summary = Trainer(
        env="MountainCar-v0",
        extra_reward=novelty.reward,
        extra_loss=novelty.loss,
        shards=1,  # hooks run shard by shard, and this is one process
        total_steps=40_000,
        quiet=True,
    ).fit()
    # The return is the environment's own: −1 a step, with no novelty in it.
    print(f"novelty {summary['novelty']:.2f}, return {summary['episode_return']:.1f}")
