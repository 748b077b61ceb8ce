"""A trained policy, for use with no MPI and no environment."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.config.options import Named
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import ActionCodec, Observations
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.spaces import misfit, parts_of
from ppo_mpi.nets.torch_backend import TorchBackend
from ppo_mpi.tasks.policy_file import StoredPolicy


def load_policy(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    agent: str | None = None,
    model: Named | None = None,
    distribution: Named | None = None,
    trust: bool = False,
) -> "Policy":
    """The latest policy of a run folder, its best one, or a policy file.

    `agent` picks one of several policies. Pass `model` or `distribution` again if the run's own
    cannot be imported by name. `trust` allows the code that another user's run names.
    """
    stored = StoredPolicy.read(Path(path), best, trust).of_agent(agent)
    return Policy(stored.model_spec(model=model, distribution=distribution), stored)


class Policy:
    def __init__(self, spec: ModelSpec, stored: StoredPolicy) -> None:
        self.observation_space = spec.codecs.observation.of_policy.space
        self.action_space = spec.codecs.action.space
        self._codecs, self._backend = spec.codecs.of_policy, TorchBackend(spec)
        self._with_blanks = spec.codecs.observation.with_blanks
        stored.load_into(self._backend)
        self._expects_mask = spec.masked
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
        count = self._batch_size(observation)
        obs = self._encoded(observation, action_mask, count)
        if self._expects_mask and "mask" not in obs:
            raise UsageError(
                "This policy was trained with action masks, and predict was given none, so it "
                "cannot tell which actions are legal. Pass action_mask=..., all true if all are."
            )
        memory = self._memory_for(count or 1, np.asarray(episode_start, bool))
        action, _, _, self._memory = self._backend.act(self._with_blanks(obs), None, memory, 0)
        if count is None:
            return self._codecs.action.decode_each(action)[0]
        return self._codecs.action.decode_batch(action)

    def _batch_size(self, observation: Any) -> int | None:
        """None for a single observation."""
        sizes = set()
        for name, space, values in parts_of(observation, self.observation_space):
            batch = values.shape[:1] if values.ndim > len(space.shape) and values.size else ()
            if problem := misfit(name, space, values, batch):
                raise UsageError(
                    f"predict cannot read its input: {problem}. Give it raw observations, one or "
                    "a batch, as the wrapped training environment did. Give it the observation "
                    "alone: reset() returns (observation, info)."
                )
            sizes.add(batch[0] if batch else None)
        if len(sizes) > 1:
            raise UsageError(
                "The parts of the observation have different batch sizes. Give every part the "
                "same leading axis, or none."
            )
        return sizes.pop()

    def _encoded(self, observation: Any, action_mask: Any, count: int | None) -> Observations:
        obs = self._codecs.observation.encode_batch(observation, count or 1)
        if action_mask is not None:
            masks = _masks(self._codecs.action, action_mask, count)
            self._codecs.action.without_legal_action(masks)  # refuses the wrong width
            obs["mask"] = masks & obs.get("mask", True)
        if fault := self._codecs.fault_in(obs):
            where = "" if count is None else f", in row {fault[0]}"
            raise UsageError(f"predict was given {fault[1]}{where}.")
        return obs

    def _memory_for(self, rows: int, starts: np.ndarray) -> np.ndarray | None:
        if starts.shape not in ((), (rows,)):
            raise UsageError(
                f"episode_start has shape {starts.shape}. Give one flag, or one for each of the "
                f"{rows} observations."
            )
        fresh = self._backend.initial_memory(rows)
        if fresh is None or self._memory is None or starts.all():
            return fresh
        if len(self._memory) != rows:
            raise UsageError(
                f"The policy holds the state of {len(self._memory)} episodes, and was given "
                f"{rows} observations. Call reset() first."
            )
        return np.where(starts.reshape(-1, 1), fresh, self._memory)


def _masks(codec: ActionCodec, given: Any, count: int | None) -> np.ndarray:
    try:
        masks = np.array([codec.flat_mask(mask) for mask in ([given] if count is None else given)])
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError):
        masks = np.zeros(0)
    if len(masks) != (count or 1):
        raise UsageError(
            f"action_mask must hold one mask for each of the {count or 1} observations, all of "
            "one length."
        )
    return masks
