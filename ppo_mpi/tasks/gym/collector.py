"""Play a group of environments: a track for each, and the episodes that they finish.

Several shards may be played together, but a checkpoint holds each one's state apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.streams import stream
from ppo_mpi.base.trees import Tree, concatenated, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import row_samples
from ppo_mpi.errors import TrainingError
from ppo_mpi.learn.hooks import RolloutHooks
from ppo_mpi.learn.infos import info_values, laid_out
from ppo_mpi.learn.rollout import (
    NOT_RESTORED,
    Report,
    Rollout,
    Tails,
    Tracks,
    build_rollouts,
    envs_of,
)
from ppo_mpi.learn.state import Call, Episode, RunState
from ppo_mpi.nets.backend import Actor
from ppo_mpi.nets.codecs import Observations
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.gym.checks import scales_of
from ppo_mpi.tasks.gym.group import DIVERGED, Ending, EnvGroup
from ppo_mpi.tasks.gym.units import OWN_RETURN

_CARRIED = {"under_way": bool, "earned": np.float64, "lasted": np.int64, "discounted": np.float64}
# In a group's saved state, these have an item for each environment.
_BY_ENV = {"obs", "episodes", "lives"}


class Recording(NamedTuple):
    """Arrays are [envs, steps, ...], with the steps padded to whole chunks."""

    # These three are as in Tracks.
    steps: Tree
    truncated: np.ndarray
    valid: np.ndarray
    # The last observation of each episode that was truncated; for a hook, of every episode.
    finals: Tails
    # The step, environment and last info of each game that ended, by step. A lost life ends none,
    # and a game that a failure cut short has None.
    games: list[tuple[int, int, Mapping[str, Any] | None]]
    # With memory: now, and at each chunk's start [envs, chunks, size].
    last_memory: np.ndarray | None
    memory_starts: np.ndarray | None
    seconds_in_env: float


@dataclass
class EnvCollector:
    """`envs` has the environments of all of `shards`, in the order of `envs_of`.

    Several shards can share it only if no row of the actor's depends on other shards or its key.
    """

    envs: EnvGroup
    shards: range
    actor: Actor
    config: Config
    state: RunState
    hooks: RolloutHooks
    pulse: Pulse

    def __post_init__(self) -> None:
        seed, generation = self.config.seed, self.state.generation
        self._rngs = [stream(seed, "actions", generation, shard) for shard in self.shards]
        self._rollouts = 0
        # What each environment carries from one rollout into the next.
        self._carried = {name: np.zeros(len(self.envs.indices), t) for name, t in _CARRIED.items()}

    def collect(self, num_envs: int, steps: int) -> list[Rollout]:
        noise, memory, key = self._draw(num_envs, steps)

        self._rollouts += 1
        recording = self._play(noise, memory, key)

        tracks = self._tracks(recording, steps, key + steps)
        rollouts = build_rollouts(tracks, self.state.plan, self.hooks.extra_rewards)
        for rollout in rollouts:
            if (extra := self._extra(rollout)) is not None:
                rollout.report = rollout.report._replace(extra=extra)
        return rollouts

    def _extra(self, rollout: Rollout) -> Any:
        """Looking for faults costs as much as several steps, and they show early."""
        is_looking = self._rollouts <= 4 or self._rollouts % 64 == 0
        return scales_of(rollout.steps) if is_looking else None

    def _present(self) -> Observations:
        """What the environments show now, in the form of a recording's."""
        return self.envs.obs

    def _draw(self, num_envs: int, steps: int) -> tuple[np.ndarray, np.ndarray | None, int]:
        """The arguments of `_play`."""
        self._resize(envs_of(self.shards, self.config.shards, num_envs))
        if self.config.vector in ("sync", "compiled"):
            # The last rollout has bootstrapped from where these stood.
            for position in self.envs.stagger(self.config.stagger, steps):
                for array in self._carried.values():
                    array[position] = 0
        codec, count = self.envs.codecs.action, len(self.envs.indices)
        noise = np.empty((steps, count, codec.width), np.float32)
        for position, rng in enumerate(self._rngs):
            own = noise[:, position :: len(self.shards)]
            own[...] = codec.noise(rng, steps, own.shape[1])
            key = int(rng.integers(2**62))
        return noise, self._carried.get("memory", self.actor.initial_memory(count)), key

    def _play(self, noise: np.ndarray, memory: np.ndarray | None, key: int) -> Recording:
        """One step for each row of `noise`, [steps, envs, width]. Step t acts with `key + t`."""
        envs, act, (length, count, width) = self.envs, self.actor.act_into, noise.shape
        chunk = row_samples(self.config)
        padded = -(-length // chunk) * chunk
        # Observations are stored by environment from the start: images are too large to reorder.
        obs = {k: np.zeros((count, padded, *a.shape[1:]), a.dtype) for k, a in envs.obs.items()}
        action = np.zeros((padded, count, width), np.float32)
        logp, value = np.zeros((2, padded, count), np.float32)
        reward, idle = np.zeros((padded, count)), np.zeros((padded, count), bool)
        idle[length:] = True
        starts, endings, final_memories, told, in_env = [], [], [], [], 0.0

        slots = zip(action, logp, value, strict=True)
        for t, (draws, out) in enumerate(zip(noise, slots, strict=False)):
            for name, array in envs.obs.items():
                obs[name][:, t] = array
            if memory is not None and t % chunk == 0:
                starts.append(memory)
            memory, chosen = act(envs.obs, draws, memory, key + t, out), out[0]
            before = perf_counter()
            try:
                reward[t], ended, resetting, infos = envs.step(chosen)
            except Exception as error:
                if not np.isfinite(chosen).all():
                    raise TrainingError(DIVERGED) from error
                raise
            in_env += perf_counter() - before
            self.pulse.beats += 1
            if resetting is not None:
                idle[t] = resetting
            told += [((env, t), numbers) for env, numbers in infos if not idle[t, env]]
            if ended and envs.keeps_every_final:
                ended = [
                    _with_final(ending, envs.obs) for ending in sorted(ended, key=itemgetter(0))
                ]
            for ending in ended:
                endings.append((t, ending))
            if memory is not None:
                final_memories += [memory[e.env].copy() for e in ended if e.final is not None]
                memory[[e.env for e in ended]] = 0
                memory[idle[t]] = 0

        by_step = {"action": action, "logp": logp, "value": value, "reward": reward, "valid": ~idle}
        steps: Tree = {name: array.swapaxes(0, 1).copy() for name, array in by_step.items()}
        valid = steps.pop("valid")
        steps |= {"info": laid_out(told, valid.shape)} if told else {}
        terminated, truncated = _ends(endings, valid)
        kept = {e.env * padded + t: e.final for t, e in endings if e.final is not None}
        final_obs = {
            name: np.concatenate([array[:0], *(final[name] for final in kept.values())])
            for name, array in envs.obs.items()
            if name != "mask"
        }
        final_memory = None if memory is None else np.vstack([memory[:0], *final_memories])
        return Recording(
            steps={"obs": obs, **steps, "terminated": terminated},
            truncated=truncated,
            valid=valid,
            finals=Tails(self.actor, np.array(list(kept), np.int64), final_obs, final_memory),
            games=[
                (t, e.env, None if e.is_failure else e.info)
                for t, e in endings
                if e.game_over or e.is_failure
            ],
            last_memory=memory,
            memory_starts=np.stack(starts, axis=1) if starts else None,
            seconds_in_env=in_env,
        )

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
            tails=_tails(recording, self._present(), going_on, last),
            key=key,
            resets_when_idle=True,
            row_steps=None if starts is None else self.config.chunk_steps,
            context={} if starts is None else {"memory": starts},
            codec=self.envs.codecs.observation,
            seconds_in_env=recording.seconds_in_env,
        )

    def _reports(self, recording: Recording) -> list[Report]:
        """For each shard, its real steps and the whole games that ended."""
        carried, keys, count = self._carried, self.config.info_keys, len(self.shards)
        real = recording.valid.cumsum(axis=1)
        earned = carried["earned"][:, None] + recording.steps["reward"].cumsum(axis=1)
        lasted = carried["lasted"][:, None] + real
        counted = [(0.0, 0)] * len(earned)
        episodes: list[list[Episode]] = [[] for _ in self.shards]
        for t, env, info in recording.games:
            before, counted[env] = counted[env], (earned.item(env, t), lasted.item(env, t))
            if info is not None:
                total, duration = counted[env][0] - before[0], counted[env][1] - before[1]
                total = float(info.get(OWN_RETURN, total))
                values = info_values(info, keys) if keys else {}
                episodes[env % count].append((t, self.envs.indices[env], total, duration, values))
        carried["earned"] = earned[:, -1] - [total for total, _ in counted]
        carried["lasted"] = lasted[:, -1] - [duration for _, duration in counted]
        env_steps = real[:, -1].tolist()
        return [Report(sum(env_steps[j::count]), own) for j, own in enumerate(episodes)]

    def call(self, call: Call) -> None:
        self.envs.call(call)

    def state_dicts(self) -> list[dict[str, Any]]:
        whole, states = self.envs.state_dict(), []
        for position, (shard, rng) in enumerate(zip(self.shards, self._rngs, strict=True)):
            own = slice(position, None, len(self.shards))
            envs = whole | {name: _part(whole[name], own) for name in whole.keys() & _BY_ENV}
            if failures := whole.get("failures"):
                envs["failures"] = [f for f in failures if f[0] % self.config.shards == shard]
            state: dict[str, Any] = {"envs": envs, "carried": _part(self._carried, own)}
            states.append(
                state | {"indices": self.envs.indices[own], "rng": rng.bit_generator.state}
            )
        return states

    def load_state_dicts(self, states: Sequence[dict[str, Any]]) -> None:
        for rng, state in zip(self._rngs, states, strict=True):
            rng.bit_generator.state = state["rng"]
        self._resize(_interleaved([state["indices"] for state in states]))
        self._carried = _interleaved([state["carried"] for state in states])
        parts = [state["envs"] for state in states]
        whole = parts[0] | {"failures": [f for part in parts for f in part.get("failures", ())]}
        for name in whole.keys() & _BY_ENV:
            whole[name] = _interleaved([part[name] for part in parts])
        for position, reason in self.envs.load_state_dict(whole).items():
            log.warning(NOT_RESTORED.format(reason))
            for array in self._carried.values():
                array[position] = 0

    def _resize(self, indices: list[int]) -> None:
        if indices == self.envs.indices:
            return
        kept = self.envs.resize(indices)
        for name, old in self._carried.items():
            self._carried[name] = np.zeros((len(indices), *old.shape[1:]), old.dtype)
            self._carried[name][:kept] = old[:kept]


def _with_final(ending: Ending, obs: Observations) -> Ending:
    """After a lost life the game goes on, so the last observation is the present one."""
    present = {name: array[ending.env][None].copy() for name, array in obs.items()}
    return ending._replace(final=ending.final or present)


def _ends(endings: list[tuple[int, Ending]], valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(terminated, truncated), each [envs, steps]."""
    terminated, truncated = np.zeros((2, *valid.shape), bool)
    for t, ending in endings:
        (terminated if ending.terminated else truncated)[ending.env, t] = True
    # A step in which an environment failed has no outcome, so the one before it is the last.
    failed = truncated & ~valid
    truncated[:, :-1] |= failed[:, 1:] & ~terminated[:, :-1]
    return terminated, truncated & valid


def _tails(recording: Recording, obs: Observations, going_on: np.ndarray, last: int) -> Tails:
    """The episodes' kept last observations, and the present `obs` of those that are `going_on`."""
    finals, ends = recording.finals, going_on.nonzero()[0] * recording.valid.shape[1] + last

    def both(final: np.ndarray, present: np.ndarray) -> np.ndarray:
        return concatenated([final, present[going_on]])

    return Tails(
        finals.actor,
        np.concatenate([finals.rows, ends]),
        tree_map(both, finals.obs, obs),
        tree_map(both, finals.memory, recording.last_memory),
    )


def _part(whole: Any, envs: slice) -> Any:
    """Of a list, an array, or a dict of arrays."""
    return tree_map(itemgetter(envs), whole) if isinstance(whole, dict) else whole[envs]


def _interleaved(parts: list[Any]) -> Any:
    """The inverse of `_part`, from each shard's in order."""
    if isinstance(parts[0], dict):
        return {key: _interleaved([part[key] for part in parts]) for key in parts[0]}
    is_array = isinstance(parts[0], np.ndarray)
    whole: Any = np.concatenate(parts) if is_array else [item for part in parts for item in part]
    for j, part in enumerate(parts):
        whole[j :: len(parts)] = part
    return whole
