"""Turn what a player played into a rollout for each of its shards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mpi.base import streams
from ppo_mpi.base.messages import log
from ppo_mpi.base.moments import Moments, moments_of
from ppo_mpi.base.streams import stream
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.learn.advantages import running_returns
from ppo_mpi.learn.hooks import RolloutHooks
from ppo_mpi.learn.rollout import Report, Rollout, Tails, envs_of
from ppo_mpi.learn.state import Call, Episode, RunState, info_values
from ppo_mpi.nets.backend import Actor
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.tasks.gym.player import Play, Player
from ppo_mpi.tasks.gym.scales import scales_of
from ppo_mpi.tasks.gym.shard_states import joined, split

_CARRIED = {"under_way": bool, "earned": np.float64, "lasted": np.int64, "discounted": np.float64}


class EnvCollector:
    """The player has the environments of all of `shards`, in the order of `envs_of`.

    Several shards can share it only if no row of the actor's depends on other shards or its key.
    """

    def __init__(
        self,
        player: Player,
        actor: Actor,
        shards: range,
        codecs: Codecs,
        config: Config,
        state: RunState,
        hooks: RolloutHooks,
    ) -> None:
        self._player, self._actor, self._codecs, self._config = player, actor, codecs, config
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
        return self._rollouts_of(self._play(noise, key), steps, key + steps)

    def call(self, call: Call) -> None:
        if self._player.call(call):
            self._forget(slice(None))

    def state_dicts(self) -> list[dict[str, Any]]:
        state = {"envs": self._player.state_dict(), "carried": self._carried}
        parts = split(state | {"indices": self._indices}, len(self.shards))
        return [p | {"rng": r.bit_generator.state} for p, r in zip(parts, self._rngs, strict=True)]

    def load_state_dicts(self, states: Sequence[dict[str, Any]]) -> None:
        for rng, state in zip(self._rngs, states, strict=True):
            rng.bit_generator.state = state["rng"]
        state = joined(states)
        self._resize(state["indices"])
        self._carried = {name: array.copy() for name, array in state["carried"].items()}
        for position, reason in self._player.load_state_dict(state["envs"]).items():
            log.warning(
                f"An environment cannot be restored, because {reason}. "
                "It begins a new episode, so this resume is not exact."
            )
            self._forget(position)

    def _forget(self, envs: int | slice) -> None:
        for array in self._carried.values():
            array[envs] = 0

    def _resize(self, indices: list[int]) -> None:
        if indices == self._indices:
            return
        kept, self._indices = self._player.resize(indices), list(indices)
        for name, old in self._carried.items():
            self._carried[name] = np.zeros((len(indices), *old.shape[1:]), old.dtype)
            self._carried[name][:kept] = old[:kept]

    @property
    def _is_looking(self) -> bool:
        # Looking for an environment's faults costs as much as several steps, and they show early.
        return self._rollouts <= 4 or self._rollouts % 64 == 0

    def _play(self, noise: np.ndarray, key: int) -> Play:
        self._rollouts += 1
        looking = self._is_looking
        generators = streams.global_generators() if looking else {}
        memory = self._carried.get("memory", self._actor.initial_memory(len(self._indices)))
        play = self._player.play(noise, memory, key)
        if play.last_memory is not None:
            self._carried["memory"] = play.last_memory
        for name in streams.generators_used_since(generators) if looking else ():
            log.warning(streams.WARNING.format(name))
        return play

    def _rollouts_of(self, play: Play, length: int, key: int) -> list[Rollout]:
        valid = play.valid
        # A step in which an environment failed has no outcome, so the one before it is the last.
        failed = play.truncated & ~valid
        play.truncated[:, :-1] |= failed[:, 1:] & ~play.terminated[:, :-1]
        play.truncated &= valid
        done = play.terminated | play.truncated
        cut = done | ~valid
        first = np.column_stack([~self._carried["under_way"], cut[:, :-1]])
        self._carried["under_way"] = ~cut[:, length - 1]
        cut[:, length - 1] = True
        tails, memory = self._tails(play, length)
        apart: list[Any] = [slice(None)]
        if self._config.backend != "fused":  # torch's rows depend on the batch around them
            owners = tails.rows // valid.shape[1] % len(self.shards)
            apart = [owners == position for position in range(len(self.shards))]
        next_value = tails.next_values(play.value.ravel(), memory, key, apart).reshape(valid.shape)
        played = ("obs", "action", "logp", "value", "reward", "terminated")
        steps: Tree = {name: getattr(play, name) for name in played}
        steps |= {"done": done, "cut": cut, "first": first, "next_value": next_value}
        count, is_whole, rollouts = len(self.shards), valid.all(), []
        parts = zip(_dealt(steps, count), _dealt_tails(tails, valid.shape[1], count), strict=True)
        for position, ((own, own_tails), episodes) in enumerate(
            zip(parts, self._episodes(play, failed), strict=True)
        ):
            envs = slice(position, None, count)
            if not (is_whole or valid[envs].all()):
                own["valid"] = valid[envs].ravel()
            real = len(own["logp"]) if is_whole else int(valid[envs].sum())
            rollout = Rollout(own, Report(real, episodes), (len(valid[envs]), length))
            rollout.tails, rollout.codec = own_tails, self._codecs.observation
            rollout.seconds_in_env = play.seconds_in_env / count
            if play.memory_starts is not None:
                rollout.row_steps = self._config.chunk_steps
                rollout.context = {"memory": _dealt(play.memory_starts[envs], 1)[0]}
            self._complete(rollout, position)
            rollouts.append(rollout)
        return rollouts

    def _complete(self, rollout: Rollout, position: int) -> None:
        self._hooks.finish(rollout, self.shards[position])
        scales = self._config.normalize_reward
        rollout.report = rollout.report._replace(
            returns=self._returns(rollout, position) if scales else Moments(),
            extra=scales_of(rollout.steps) if self._is_looking else None,
        )

    def _tails(self, play: Play, length: int) -> tuple[Tails, np.ndarray | None]:
        """Each last observation that was kept, and where the rollout ends; with their memory."""
        padded, going_on = play.valid.shape[1], self._carried["under_way"]
        steps, envs = play.has_final.T.nonzero()
        ends = going_on.nonzero()[0] * padded + length - 1

        def both(final: np.ndarray, last: np.ndarray) -> np.ndarray:
            return np.concatenate([final, last[going_on]])

        rows = np.concatenate([envs * padded + steps, ends])
        tails = Tails(self._actor, rows, tree_map(both, play.final_obs, play.last_obs))
        return tails, tree_map(both, play.final_memory, play.last_memory)

    def _episodes(self, play: Play, failed: np.ndarray) -> list[list[Episode]]:
        """For each shard, the whole games that ended, in the order in which they did."""
        carried, keys = self._carried, self._config.info_keys
        earned = carried["earned"][:, None] + play.reward.cumsum(axis=1)
        lasted = carried["lasted"][:, None] + play.valid.cumsum(axis=1)
        counted = [(0.0, 0)] * len(earned)
        shards: list[list[Episode]] = [[] for _ in self.shards]
        for t, env in np.argwhere((play.game_over | failed).T).tolist():
            before, counted[env] = counted[env], (earned.item(env, t), lasted.item(env, t))
            if failed[env, t]:
                continue
            total, duration = counted[env][0] - before[0], counted[env][1] - before[1]
            values = info_values(play.infos.get((env, t), {}), keys) if keys else {}
            shards[env % len(shards)].append((t, self._indices[env], total, duration, values))
        carried["earned"] = earned[:, -1] - [total for total, _ in counted]
        carried["lasted"] = lasted[:, -1] - [duration for _, duration in counted]
        return shards

    def _returns(self, rollout: Rollout, position: int) -> Moments:
        """Of the running discounted return, whose deviation scales the rewards."""
        steps, (envs, length) = rollout.steps, rollout.shape
        before = self._carried["discounted"][position :: len(self.shards)]
        reward, first = (steps[name].reshape(envs, -1) for name in ("reward", "first"))
        running = running_returns(reward, first, before, self._state.plan.gamma)
        before[:] = running[:, length - 1]
        return moments_of(running.ravel()[steps.get("valid", slice(None))])


def _dealt(steps: Any, shards: int) -> list[Any]:
    """Each shard's part of arrays [envs, steps, ...], flat and contiguous."""
    if isinstance(steps, dict):
        parts = zip(*(_dealt(child, shards) for child in steps.values()), strict=True)
        return [dict(zip(steps, part, strict=True)) for part in parts]
    shape = -1, *steps.shape[2:]
    return [np.ascontiguousarray(steps[j::shards]).reshape(shape) for j in range(shards)]


def _dealt_tails(tails: Tails, steps: int, shards: int) -> list[Tails]:
    if shards == 1:
        return [tails]
    env, step = np.divmod(tails.rows, steps)
    order = np.argsort(env % shards, kind="stable")
    rows, obs = (env // shards * steps + step)[order], {k: a[order] for k, a in tails.obs.items()}
    ends = np.bincount(env % shards, minlength=shards).cumsum().tolist()
    spans = map(slice, [0, *ends], ends)
    return [Tails(tails.actor, rows[s], {k: a[s] for k, a in obs.items()}) for s in spans]
