"""Your own loop: each rank plays whole episodes, and minibatch_optimize trains on them all.

python examples/own_loop.py
mpirun -n 2 python examples/own_loop.py
"""

import gymnasium as gym
import numpy as np
import torch
from mpi4py import MPI
from torch import Tensor, nn

from ppo_mpi import minibatch_optimize, reduce_gradients

comm = MPI.COMM_WORLD
torch.set_num_threads(1)
torch.manual_seed(0)  # the same weights on every rank
policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2), nn.LogSoftmax(-1))
optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
rng = np.random.default_rng(comm.rank)  # and different data
env = gym.make("CartPole-v1", max_episode_steps=200)


@torch.no_grad()
def play() -> dict[str, Tensor]:
    """One episode, as a tensordict."""
    observation, _ = env.reset(seed=int(rng.integers(2**31)))
    seen, actions, ended = [], [], False
    while not ended:
        seen.append(torch.from_numpy(observation))
        actions.append(int(rng.random() < policy(seen[-1])[1].exp()))
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        ended = terminated or truncated
    obs, action = torch.stack(seen), torch.tensor(actions)[:, None]
    # Each step earns 1, so an episode is as good as it is long.
    score = torch.full(action.shape, float(len(obs)))
    return {"obs": obs, "action": action, "logp": policy(obs).gather(1, action), "score": score}


def train_fn(obs: Tensor, action: Tensor, logp: Tensor, advantage: Tensor) -> dict[str, Tensor]:
    """One gradient step, from this rank's share of a minibatch."""
    ratio = (policy(obs).gather(1, action) - logp).exp()
    loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    optimizer.zero_grad()
    loss.backward()
    reduce_gradients(policy.parameters(), len(obs), comm)
    optimizer.step()
    return {"loss": loss.detach()}


if __name__ == "__main__":
    for iteration in range(1, 11):
        episodes = [play() for _ in range(max(1, 16 // comm.size))]
        # Ranks hold different numbers of steps. Each still counts once, with equal weight.
        data = {name: torch.cat([episode[name] for episode in episodes]) for name in episodes[0]}
        mean = np.concatenate(comm.allgather([len(episode["obs"]) for episode in episodes])).mean()
        data["advantage"] = data.pop("score") / mean - 1
        epochs = minibatch_optimize(train_fn, data, nepoch=4, batch_size=128, comm=comm, rng=rng)
        if comm.rank == 0:
            print(f"iteration {iteration}: loss {epochs[-1]['loss']:+.3f}, return {mean:.1f}")
