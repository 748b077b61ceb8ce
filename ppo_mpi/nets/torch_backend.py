"""The torch backend: an ActorCritic that acts, on top of autograd's learning."""

import numpy as np
import torch

from ppo_mpi.base.streams import borrowed_global_generators, derived_seed
from ppo_mpi.base.trees import tree_map
from ppo_mpi.nets.actor_critic import ActorCritic
from ppo_mpi.nets.autograd import Autograd
from ppo_mpi.nets.backend import Acted, Slots
from ppo_mpi.nets.devices import download, pick_device
from ppo_mpi.nets.graph import initial_tensors
from ppo_mpi.nets.joint_passes import passes, rows_of_a_pass
from ppo_mpi.nets.layers import steps_at_once
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.observations import Observations


def actor_critic_backend(
    spec: ModelSpec, host_rank: int = 0, shards: range | None = None
) -> "TorchBackend":
    """`shards` are those whose environments come to `act_into` together, if they do."""
    device = pick_device(spec.config.device, host_rank)
    with borrowed_global_generators(derived_seed(spec.config.seed, "weights")):
        backend = TorchBackend(ActorCritic(spec), spec.config, device, steps_at_once(spec))
    if not (spec.network.has_user_code or spec.codecs.observation.images):
        backend.load_tensors(backend.tensors() | initial_tensors(spec))
    if shards and spec.config.shards > 1 and device.type == "cpu":
        backend.layout = shards, spec.config.shards, rows_of_a_pass(spec, backend.size)
    return backend


class TorchBackend(Autograd[ActorCritic]):
    # What `passes` needs to know of the rank's shards.
    layout: tuple[range, int, int] | None = None

    def initial_memory(self, count: int) -> np.ndarray | None:
        size = self.module.memory_size
        return np.zeros((count, size), np.float32) if size else None

    def act(
        self, obs: Observations, noise: np.ndarray | None, memory: np.ndarray | None, key: int
    ) -> Acted:
        module, copy = self.module, self._copy
        # Inference mode is quicker, but what a user's model caches under it cannot be trained on.
        with torch.no_grad() if self._draws else torch.inference_mode(), self._seeded(key):
            inputs = {name: copy(array) for name, array in obs.items()}
            with self.autocast():
                params, value, _, _, state = module(inputs, tree_map(copy, memory))
            distribution = module.distribution
            draws = None if noise is None else copy(noise)
            action = distribution.sample(params, draws)
            logp = distribution.log_prob(params, action)
            found = download([action, logp, value] + ([] if state is None else [state]))
        return Acted(found[0], found[1], found[2], None if state is None else found[3])

    def act_into(
        self, obs: Observations, noise: np.ndarray, memory: np.ndarray | None, key: int, out: Slots
    ) -> np.ndarray | None:
        if not self.layout:
            out[0][:], out[1][:], out[2][:], memory = self.act(obs, noise, memory, key)
            return memory
        following = None if memory is None else np.empty_like(memory)
        for fill, rows, places in passes(len(noise), *self.layout):
            filled = {name: array.take(fill, 0) for name, array in obs.items()}
            state = None if memory is None else memory.take(fill, 0)
            acted = self.act(filled, noise.take(fill, 0), state, key)
            for target, found in zip((*out, following), acted, strict=True):
                if target is not None and found is not None:
                    target[rows] = found.take(places, 0)
        return following

    def score(self, obs: Observations, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = {"obs": obs, "action": action, "target": action[:, 0]}
        found = self.infer(rows, "logp", "value")
        return found["logp"], found["value"]

    def set_normalizer(self, mean: np.ndarray, scale: np.ndarray) -> None:
        self.module.obs_mean.copy_(torch.as_tensor(mean))
        self.module.obs_scale.copy_(torch.as_tensor(scale))
