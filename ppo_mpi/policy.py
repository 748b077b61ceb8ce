"""A trained policy, for use with no MPI and no environment."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.backends.torch_backend import actor_critic_backend
from ppo_mpi.config import Named
from ppo_mpi.errors import UsageError
from ppo_mpi.models.spec import ModelSpec
from ppo_mpi.spaces.actions import ActionCodec
from ppo_mpi.spaces.nesting import leaves, path_name, pick
from ppo_mpi.spaces.observations import Observations
from ppo_mpi.tasks.policy_file import StoredPolicy


def load_policy(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    model: Named | None = None,
    distribution: Named | None = None,
) -> "Policy":
    """The latest policy of a run folder, its best one, or a policy file.

    Pass `model` or `distribution` again if the run's own cannot be imported by name.
    """
    stored = StoredPolicy.read(Path(path), best)
    return Policy(stored.model_spec(model=model, distribution=distribution), stored)


class Policy:
    def __init__(self, spec: ModelSpec, stored: StoredPolicy) -> None:
        self.observation_space = spec.codecs.observation.of_policy.space
        self.action_space = spec.codecs.action.space
        self._codecs, self._backend = spec.codecs.of_policy, actor_critic_backend(spec)
        self._with_blanks = spec.codecs.observation.with_blanks
        stored.load_into(self._backend)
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
        memory = self._memory_for(count or 1, np.asarray(episode_start, bool))
        action, _, _, self._memory = self._backend.act(self._with_blanks(obs), None, memory, 0)
        if count is None:
            return self._codecs.action.decode_each(action)[0]
        return self._codecs.action.decode_batch(action)

    def _batch_size(self, observation: Any) -> int | None:
        """None for a single observation."""
        sizes = set()
        for path, space in leaves(self.observation_space, "observation"):
            name = path_name("observation", path)
            try:
                values = np.asarray(pick(observation, path))
            except (KeyError, IndexError, TypeError, ValueError):
                values = np.array(None)
            _check_values(values, space, name)
            sizes.add(None if values.shape == space.shape else len(values))
        if len(sizes) > 1:
            raise UsageError(
                "The parts of the observation have different batch sizes. Give every part the "
                "same leading axis, or none."
            )
        return sizes.pop()

    def _encoded(self, observation: Any, action_mask: Any, count: int | None) -> Observations:
        try:
            obs = self._codecs.observation.encode_batch(observation, count or 1)
        except ValueError as error:
            raise UsageError(f"predict cannot read the observation: {error}.") from None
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


def _check_values(values: np.ndarray, space: Any, name: str) -> None:
    if values.dtype.kind not in "buif":
        raise UsageError(
            f"predict needs {name} as numbers, from {space}. Give it the observation alone: "
            "reset() returns (observation, info)."
        )
    if values.shape != space.shape and (values.shape[1:] != space.shape or not values.size):
        raise UsageError(
            f"{name} has shape {values.shape}, but the policy takes {space.shape}, or a batch of "
            "those. Give it observations as the wrapped training environment did."
        )
    # Pixels scaled to [0, 1] would otherwise turn into a black picture, unnoticed.
    if space.dtype.kind != "f" and values.dtype != space.dtype:
        with np.errstate(invalid="ignore"):
            if (values.astype(space.dtype) != values).any():
                raise UsageError(
                    f"{name} holds values that are not {space.dtype}, as its space {space} is. "
                    "Give it raw observations: the policy scales them itself."
                )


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
