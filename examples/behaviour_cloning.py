"""Clone a teacher's actions, then go on from those weights with PPO.

python examples/behaviour_cloning.py
"""

import numpy as np
import torch

from ppo_mpi import Trainer

# Demonstrations. These come from a rule: push the cart the way that the pole is falling.
observations = np.random.default_rng(0).normal(0, [1, 0.5, 0.1, 0.5], (1024, 4))
actions = (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)

trainer = Trainer("CartPole-v1", lr=1e-4, total_steps=8192, quiet=True)
adam = torch.optim.Adam(trainer.model.parameters(), lr=0.01)
for _ in range(100):
    adam.zero_grad()
    (-trainer.model.log_prob(observations, actions).mean()).backward()
    adam.step()

print(f"return {trainer.fit()['episode_return']:.1f}")
