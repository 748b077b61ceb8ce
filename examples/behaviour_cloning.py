"""Clone a teacher's actions, then go on from those weights with PPO.

python examples/behaviour_cloning.py
"""

import numpy as np
import torch

from ppo_mpi import Trainer

options = {"env": "CartPole-v1", "quiet": True}

# Demonstrations. These come from a rule: push the cart the way that the pole is falling.
observations = np.random.default_rng(0).normal(0, [1, 0.5, 0.1, 0.5], (1024, 4))
actions = (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)

# A trainer that is stopped before it starts builds its network, and trains nothing.
student = Trainer(**options)
student.stop()
student.fit()
adam = torch.optim.Adam(student.model.parameters(), lr=0.01)
for _ in range(100):
    adam.zero_grad()
    (-student.model.log_prob(observations, actions).mean()).backward()
    adam.step()
cloned = student.out / "cloned.safetensors"
student.save_policy(cloned)

summary = Trainer(**options, warm_start=cloned, lr=1e-4, total_steps=8192).fit()
print(f"return {summary['episode_return']:.1f}")
