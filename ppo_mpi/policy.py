"""A trained policy, for use with no MPI and no environment."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.backends.autograd import actor_critic_backend
from ppo_mpi.config import Named
from ppo_mpi.errors import UsageError
from ppo_mpi.models.spec import ModelSpec
from ppo_mpi.spaces.actions import flat_mask
from ppo_mpi.spaces.nesting import leaves, path_name, pick
from ppo_mpi.storage.policies import StoredPolicy


def load_policy(
    path: str | os.PathLike[str], *, best: bool = False, model: Named | None = None
) -> "Policy":
    """The latest policy of a run folder, its best one, or a policy file.

    Pass `model` again if the run's network factory cannot be imported by name.
    """
    stored = StoredPolicy.read(Path(path), best)
    return Policy(ModelSpec.from_json(stored.spec, **({"model": model} if model else {})), stored)


class Policy:
    def __init__(self, spec: ModelSpec, stored: StoredPolicy) -> None:
        self.observation_space = spec.codecs.observation.space
        self.action_space = spec.codecs.action.space
        self._spec, self._backend = spec, actor_critic_backend(spec)
        self._backend.load_tensors(stored.tensors)
        self._memory: np.ndarray | None = None

    @property
    def module(self) -> Any:
        """The torch.nn.Module."""
        return self._backend.module

    def reset(self) -> None:
        """Forget the past: call it when a recurrent policy's episode ends."""
        self._memory = None

    def predict(
        self, observation: Any, *, action_mask: Any = None, episode_start: Any = False
    ) -> Any:
        """The most likely action, for one raw observation or for a batch of them.

        A recurrent policy carries its state from call to call. `episode_start` clears it, for all
        rows or, as a boolean array, for some.
        """
        codecs, count = self._spec.codecs, self._batch_size(observation)
        rows = 1 if count is None else count
        obs = codecs.observation.encode_batch(observation, rows)
        if action_mask is not None:
            masks = [action_mask] if count is None else action_mask
            obs["mask"] = np.array([flat_mask(mask) for mask in masks])
        if fault := codecs.fault_in(obs):
            raise UsageError(f"predict was given {fault[1]}.")
        memory = self._backend.initial_memory(rows)
        if memory is not None and self._memory is not None and not np.all(episode_start):
            if len(self._memory) != rows:
                raise UsageError(
                    f"The policy holds the state of {len(self._memory)} episodes, and was given "
                    f"{rows} observations. Call reset() first."
                )
            memory = np.where(np.reshape(episode_start, (-1, 1)), memory, self._memory)
        action, _, _, self._memory = self._backend.act(obs, None, memory, 0)
        if count is None:
            return codecs.action.decode_each(action)[0]
        return codecs.action.decode_batch(action)

    def _batch_size(self, observation: Any) -> int | None:
        """None for a single observation."""
        sizes = set()
        for path, space in leaves(self.observation_space, "observation"):
            name = path_name("observation", path)
            try:
                shape = np.shape(pick(observation, path))
            except (KeyError, IndexError, TypeError):
                raise UsageError(f"predict needs {name}, from {self.observation_space}.") from None
            if space.shape not in (shape, shape[1:]):
                raise UsageError(
                    f"{name} has shape {shape}, but the policy takes {space.shape}, or a batch of "
                    "those. Give it observations as the wrapped training environment did."
                )
            sizes.add(None if shape == space.shape else shape[0])
        if len(sizes) > 1:
            raise UsageError("The parts of the observation have different batch sizes.")
        return sizes.pop()
