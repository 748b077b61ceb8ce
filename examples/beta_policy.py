"""A Beta policy, whose actions never leave their bounds, written as your own distribution.

python examples/beta_policy.py

`--distribution beta` is the built-in one. This shows the shape that any other takes.
"""

from torch import Tensor, nn
from torch.distributions import Beta, Distribution

from ppo_mpi import Trainer


class Stretched(Distribution):
    """A Beta on [−1, 1], which the trainer maps to the action's bounds."""

    def __init__(self, unit: Beta) -> None:
        super().__init__(unit.batch_shape, validate_args=False)
        self.unit = unit

    @property
    def mode(self) -> Tensor:
        return 2 * self.unit.mode - 1

    def sample(self) -> Tensor:
        return (2 * self.unit.sample() - 1).clamp(-0.9999, 0.9999)

    # Both leave out the constant log 2, which moves no gradient.
    def log_prob(self, action: Tensor) -> Tensor:
        return self.unit.log_prob((action + 1) / 2)

    def entropy(self) -> Tensor:
        return self.unit.entropy()


class BetaHead(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.outputs = 2 * size  # what the policy network must give

    def forward(self, outputs: Tensor) -> Tensor:
        return 1 + nn.functional.softplus(outputs)

    def distribution(self, params: Tensor) -> Distribution:
        return Stretched(Beta(*params.chunk(2, -1), validate_args=False))


if __name__ == "__main__":
    summary = Trainer(
        env="Pendulum-v1",
        distribution=BetaHead,
        shards=1,  # a distribution of your own acts shard by shard, and this is one process
        total_steps=20_000,
        quiet=True,
    ).fit()
    print(f"return {summary['episode_return']:.1f}")
