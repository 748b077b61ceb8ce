"""Muon for the hidden layers' matrices, and Adam for all else. It needs torch 2.9 or later.

python examples/muon.py
python -m ppo_mpi.train --optimizer examples.muon:muon_and_adam --lr 0.005
"""

import torch

from ppo_mpi import Trainer


def muon_and_adam(named: list[tuple[str, torch.nn.Parameter]]) -> list[torch.optim.Optimizer]:
    hidden = {name: p for name, p in named if p.ndim == 2 and "trunk" in name}
    others = [p for name, p in named if name not in hidden]
    # The run's lr is the first group's. Adam's keeps its ratio to that, under any schedule.
    return [
        torch.optim.Muon(hidden.values(), lr=0.005, weight_decay=0),
        torch.optim.Adam(others, lr=0.002),
    ]


if __name__ == "__main__":
    summary = Trainer(
        env="CartPole-v1",
        optimizer=muon_and_adam,
        lr=0.005,
        epochs=4,
        total_steps=16_384,
        quiet=True,
    ).fit()
    print(f"return {summary['episode_return']:.1f}")
