"""Collect from a group of environments: a track for each, and the episodes that they finish.

Several shards may be played together, but a checkpoint holds each one's state apart.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mpi.base import streams
from ppo_mpi.base.messages import log
from ppo_mpi.base.streams import stream
from ppo_mpi.base.trees import tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.learn.hooks import RolloutHooks
from ppo_mpi.learn.rollout import (
    NOT_RESTORED,
    Report,
    Rollout,
    Tails,
    Tracks,
    build_rollouts,
    envs_of,
)
from ppo_mpi.learn.state import Call, Episode, RunState, info_values
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.tasks.gym.player import Player, Recording
from ppo_mpi.tasks.gym.scales import scales_of

_CARRIED = {"under_way": bool, "earned": np.float64, "lasted": np.int64, "discounted": np.float64}
# In a saved state, these have an item for each environment. Any other is the same in all shards.
_BY_ENV = {"indices", "carried", "obs", "episodes", "lives"}


class EnvCollector:
    """The player has the environments of all of `shards`, in the order of `envs_of`.

    Several shards can share it only if no row of the actor's depends on other shards or its key.
    """

    def __init__(
        self,
        player: Player,
        shards: range,
        codecs: Codecs,
        config: Config,
        state: RunState,
        hooks: RolloutHooks,
    ) -> None:
        self._player, self._codecs, self._config = player, codecs, config
        self.shards, self._state, self._hooks = shards, state, hooks
        self._rngs = [stream(config.seed, "actions", state.generation, shard) for shard in shards]
        self._indices, self._rollouts = envs_of(shards, config.shards, state.plan.num_envs), 0
        # What each environment carries from one rollout into the next.
        self._carried = {name: np.zeros(len(self._indices), t) for name, t in _CARRIED.items()}

    def collect(self, num_envs: int, steps: int) -> list[Rollout]:
        self._resize(envs_of(self.shards, self._config.shards, num_envs))
        codec = self._codecs.action
        noise = np.empty((steps, len(self._indices), codec.width), np.float32)
        for position, rng in enumerate(self._rngs):
            own = noise[:, position :: len(self.shards)]
            own[...] = codec.noise(rng, steps, own.shape[1])
            key = int(rng.integers(2**62))

        self._rollouts += 1
        # Looking for an environment's faults costs as much as several steps, and they show early.
        is_looking = self._rollouts <= 4 or self._rollouts % 64 == 0
        generators = streams.global_generators() if is_looking else {}
        memory = self._carried.get("memory", self._player.actor.initial_memory(len(self._indices)))
        recording = self._player.play(noise, memory, key)
        for name in streams.generators_used_since(generators) if is_looking else ():
            log.warning(streams.WARNING.format(name))

        tracks = self._tracks(recording, steps, key + steps)
        rollouts = build_rollouts(tracks, self._state.plan, self._hooks.extra_rewards)
        for rollout in rollouts if is_looking else ():
            rollout.report = rollout.report._replace(extra=scales_of(rollout.steps))
        return rollouts

    def call(self, call: Call) -> None:
        if self._player.call(call):
            self._forget(slice(None))

    def state_dicts(self) -> list[dict[str, Any]]:
        state = {"envs": self._player.envs.state_dict(), "carried": self._carried}
        parts = _split(state | {"indices": self._indices}, len(self.shards))
        return [p | {"rng": r.bit_generator.state} for p, r in zip(parts, self._rngs, strict=True)]

    def load_state_dicts(self, states: Sequence[dict[str, Any]]) -> None:
        for rng, state in zip(self._rngs, states, strict=True):
            rng.bit_generator.state = state["rng"]
        state = _joined(states)
        self._resize(state["indices"])
        self._carried = {name: array.copy() for name, array in state["carried"].items()}
        for position, reason in self._player.restore(state["envs"]).items():
            log.warning(NOT_RESTORED.format(reason))
            self._forget(position)

    def _forget(self, envs: int | slice) -> None:
        for array in self._carried.values():
            array[envs] = 0

    def _resize(self, indices: list[int]) -> None:
        if indices == self._indices:
            return
        kept, self._indices = self._player.envs.resize(indices), list(indices)
        for name, old in self._carried.items():
            self._carried[name] = np.zeros((len(indices), *old.shape[1:]), old.dtype)
            self._carried[name][:kept] = old[:kept]

    def _tracks(self, recording: Recording, length: int, key: int) -> Tracks:
        carried, steps, valid = self._carried, recording.steps, recording.valid
        last, starts = length - 1, recording.memory_starts
        going_on = valid[:, last] & ~(steps["terminated"][:, last] | recording.truncated[:, last])
        under_way, carried["under_way"] = carried["under_way"], going_on
        if recording.last_memory is not None:
            carried["memory"] = recording.last_memory
        return Tracks(
            shards=self.shards,
            reports=self._reports(recording),
            steps=steps,
            truncated=recording.truncated,
            valid=valid,
            length=length,
            under_way=under_way,
            discounted=carried["discounted"],
            tails=_tails(recording, going_on, last),
            key=key,
            resets_when_idle=True,
            row_steps=None if starts is None else self._config.chunk_steps,
            context={} if starts is None else {"memory": starts},
            codec=self._codecs.observation,
            seconds_in_env=recording.seconds_in_env,
        )

    def _reports(self, recording: Recording) -> list[Report]:
        """For each shard, its real steps and the whole games that ended."""
        carried, keys, count = self._carried, self._config.info_keys, len(self.shards)
        real = recording.valid.cumsum(axis=1)
        earned = carried["earned"][:, None] + recording.steps["reward"].cumsum(axis=1)
        lasted = carried["lasted"][:, None] + real
        counted = [(0.0, 0)] * len(earned)
        episodes: list[list[Episode]] = [[] for _ in self.shards]
        for t, env, info in recording.games:
            before, counted[env] = counted[env], (earned.item(env, t), lasted.item(env, t))
            if info is not None:
                total, duration = counted[env][0] - before[0], counted[env][1] - before[1]
                values = info_values(info, keys) if keys else {}
                episodes[env % count].append((t, self._indices[env], total, duration, values))
        carried["earned"] = earned[:, -1] - [total for total, _ in counted]
        carried["lasted"] = lasted[:, -1] - [duration for _, duration in counted]
        env_steps = real[:, -1].tolist()
        return [Report(sum(env_steps[j::count]), own) for j, own in enumerate(episodes)]


def _tails(recording: Recording, going_on: np.ndarray, last: int) -> Tails:
    """The episodes' kept last observations, and the present one of those that are `going_on`."""
    finals, ends = recording.finals, going_on.nonzero()[0] * recording.valid.shape[1] + last

    def both(final: np.ndarray, present: np.ndarray) -> np.ndarray:
        return np.concatenate([final, present[going_on]])

    return Tails(
        finals.actor,
        np.concatenate([finals.rows, ends]),
        tree_map(both, finals.obs, recording.last_obs),
        tree_map(both, finals.memory, recording.last_memory),
    )


def _split(state: dict[str, Any], shards: int) -> list[dict[str, Any]]:
    """A collector's state, as each of its shards would have it alone."""
    if shards == 1:
        return [state]
    parts = [_part(state, slice(j, None, shards)) for j in range(shards)]
    for part in parts if state["envs"].get("failures") else ():
        own = [failure for failure in state["envs"]["failures"] if failure[0] in part["indices"]]
        part["envs"]["failures"] = own
    return parts


def _joined(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The inverse of `_split`."""
    whole = dict(states[0])
    for name in whole if len(states) > 1 else ():
        parts = [state[name] for state in states]
        if name == "envs":
            whole[name] = _joined(parts)
        elif name == "failures":
            whole[name] = [failure for part in parts for failure in part]
        elif name in _BY_ENV:
            whole[name] = _interleaved(parts)
    return whole


def _part(state: dict[str, Any], envs: slice) -> dict[str, Any]:
    part = dict(state)
    for name, value in state.items():
        if name == "envs":
            part[name] = _part(value, envs)
        elif name in _BY_ENV:
            is_dict = isinstance(value, dict)
            part[name] = {k: array[envs] for k, array in value.items()} if is_dict else value[envs]
    return part


def _interleaved(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _interleaved([part[key] for part in parts]) for key in parts[0]}
    is_array = isinstance(parts[0], np.ndarray)
    whole: Any = np.concatenate(parts) if is_array else [item for part in parts for item in part]
    for j, part in enumerate(parts):
        whole[j :: len(parts)] = part
    return whole
