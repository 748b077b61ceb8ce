"""A trained policy, for use with no MPI and no environment."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.config.options import Named
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import PolicyState
from ppo_mpi.nets.codecs import CENTRAL_KEY, OWN_KEY, ActionCodec, Codecs, Observations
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
        # With what only the critic sees.
        self._whole, self._config = spec.codecs, spec.config
        stored.load_into(self._backend)
        self._expects_mask = spec.masked
        self._memory: np.ndarray | None = None
        self._rng = np.random.default_rng()
        scaling = PolicyState(
            self._backend, unit_free=spec.config.unit_free, returns=stored.returns
        )
        # What the rewards were divided by in training, under normalize_reward.
        self.reward_unit = float(scaling.reward_unit) if stored.returns.weight else 1.0

    @property
    def module(self) -> Any:
        """The torch.nn.Module."""
        return self._backend.module

    def reset(self) -> None:
        """Forget the past: call it when a recurrent policy's episode ends."""
        self._memory = None

    def seed(self, seed: int) -> None:
        """Make the sampled actions repeatable. They come from no global generator."""
        if not isinstance(seed, (int, np.integer)) or seed < 0:
            raise UsageError(f"The seed must be a whole number of 0 or more, not {seed!r}.")
        self._rng = np.random.default_rng(seed)

    def predict(
        self,
        observation: Any,
        *,
        action_mask: Any = None,
        episode_start: Any = False,
        stochastic: bool = False,
    ) -> Any:
        """The most likely action, or a sampled one, for one raw observation or for a batch.

        A recurrent policy carries its state from call to call. `episode_start` clears it, for all
        rows or, as a boolean array, for some.
        """
        obs, count, is_whole = self._to_act_on(observation)
        obs = _with_mask(obs, self._codecs, action_mask, count)
        _check_values(obs, self._whole, count, "predict")
        if self._expects_mask and "mask" not in obs:
            raise UsageError(
                "This policy was trained with action masks, and predict was given none, so it "
                "cannot tell which actions are legal. Pass action_mask=..., all true if all are."
            )
        memory = self._memory_for(count or 1, np.asarray(episode_start, bool))
        noise = self._codecs.action.noise(self._rng, 1, count or 1)[0] if stochastic else None
        key = int(self._rng.integers(2**31)) if stochastic else 0
        action, _, _, self._memory = self._backend.act(obs, noise, memory, key)
        if self._memory is not None and not is_whole:
            self._memory[:, self._memory.shape[1] // 2 :] = np.nan  # the critic's half is unknown
        if count is None:
            return self._codecs.action.decode_each(action)[0]
        return self._codecs.action.decode_batch(action)

    def value(self, observation: Any, *, episode_start: Any = False) -> Any:
        """The critic's estimate of the discounted return, in the task's units.

        With several `value_outputs`, all of them along a last axis, and unscaled. A recurrent
        policy's state stays as it is, so ask before `predict` has seen this observation.
        """
        if self._config.critic_keys:
            self._check_critic_keys(observation)
        obs, count = _encoded(observation, self._whole, "value")
        obs.pop("mask", None)  # a game's last position has no legal action, but it has a value
        _check_values(obs, self._whole, count, "value")
        rows = {"obs": obs, "target": np.zeros(count or 1, np.float32)}
        if (memory := self._memory_for(count or 1, np.asarray(episode_start, bool))) is not None:
            if np.isnan(memory).any():
                raise UsageError(
                    "This critic remembers what only it sees, and predict was not given that. "
                    "Give predict the same observations as value, from the episode's start."
                )
            rows["memory"] = memory
        if self._config.value_outputs > 1:
            values = self._backend.infer(rows, "values")["values"]
            return values[0] if count is None else values
        values = self._backend.infer(rows, "value")["value"] * self.reward_unit
        return float(values[0]) if count is None else values

    def _to_act_on(self, observation: Any) -> tuple[Observations, int | None, bool]:
        """As `_encoded`, and whether it has all that the critic sees, which a memory needs."""
        if self._config.critic_keys and self._config.recurrent:
            with suppress(UsageError):
                obs, count = _encoded(observation, self._whole, "predict")
                _check_values(obs, self._whole, count, "predict")
                return obs, count, True
        obs, count = _encoded(observation, self._codecs, "predict")
        return self._whole.observation.with_blanks(obs), count, not self._config.critic_keys

    def _check_critic_keys(self, observation: Any) -> None:
        space: Any = self._whole.observation.space
        # A loop over a TensorDict itself would give its rows.
        given = set(map(str, observation.keys())) if isinstance(observation, Mapping) else set()
        if missing := [key for key in self._config.critic_keys if key not in given]:
            central = f" {CENTRAL_KEY!r} is env.state(), or else all agents' observations joined."
            own = f" {OWN_KEY!r} is the agent's own."
            raise UsageError(
                f"This critic also reads {', '.join(map(repr, missing))}, which value was not "
                f"given. Give it a dict with the keys {', '.join(map(repr, space))}."
                f"{central * (CENTRAL_KEY in missing)}{own * (OWN_KEY in space.spaces)}"
            )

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


def _encoded(observation: Any, codecs: Codecs, method: str) -> tuple[Observations, int | None]:
    """With the size of the batch, which is None for a single observation."""
    sizes = set()
    for name, space, values in parts_of(observation, codecs.observation.space):
        batch = values.shape[:1] if values.ndim > len(space.shape) and values.size else ()
        if problem := misfit(name, space, values, batch):
            raise UsageError(
                f"{method} cannot read its input: {problem}. Give it raw observations, one or "
                "a batch, as the wrapped training environment did. Give it the observation "
                "alone: reset() returns (observation, info)."
            )
        sizes.add(batch[0] if batch else None)
    if len(sizes) > 1:
        raise UsageError(
            "The parts of the observation have different batch sizes. Give every part the "
            "same leading axis, or none."
        )
    count = sizes.pop()
    return codecs.observation.encode_batch(observation, count or 1), count


def _with_mask(obs: Observations, codecs: Codecs, given: Any, count: int | None) -> Observations:
    if given is None:
        return obs
    masks = _masks(codecs.action, given, count)
    codecs.action.without_legal_action(masks)  # refuses the wrong width
    return obs | {"mask": masks & obs.get("mask", True)}


def _check_values(obs: Observations, codecs: Codecs, count: int | None, method: str) -> None:
    if fault := codecs.fault_in(obs):
        where = "" if count is None else f", in row {fault[0]}"
        raise UsageError(f"{method} was given {fault[1]}{where}.")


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
