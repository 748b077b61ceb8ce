"""Another surrogate: a quadratic penalty on the ratio, in place of the clip.

python examples/surrogate.py
python -m ppo_mpi.train --policy-loss examples.surrogate:quadratic --schedule clip=0:0.3,1e5:0.1
"""

from typing import Any

from torch import Tensor

from ppo_mpi import Trainer


def quadratic(batch: dict[str, Any], outputs: dict[str, Tensor]) -> Tensor:
    """−r·A + |A|·(r − 1)² / 2ε, which is least where the ratio r has moved by ε."""
    ratio, advantage = (outputs["logp"] - batch["logp"]).exp(), batch["advantage"]
    return -ratio * advantage + advantage.abs() * (ratio - 1).square() / (2 * batch["clip"])


if __name__ == "__main__":
    summary = Trainer(
        env="CartPole-v1",
        policy_loss=quadratic,
        schedule={"clip": "0:0.3,16384:0.1"},
        total_steps=16_384,
        quiet=True,
    ).fit()
    print(f"clip {summary['clip']:.3f}, return {summary['episode_return']:.1f}")
