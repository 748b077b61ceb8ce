"""Turn what a player played into one shard's rollout."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppo_mpi.backends.interface import Actor
from ppo_mpi.config import Config
from ppo_mpi.envs import purity
from ppo_mpi.envs.group import Call
from ppo_mpi.functional.advantages import running_returns
from ppo_mpi.functional.moments import Moments, moments_of
from ppo_mpi.functional.trees import Tree, tree_map
from ppo_mpi.metrics.episodes import Episode, info_values
from ppo_mpi.spaces.codecs import Codecs
from ppo_mpi.state import RunState
from ppo_mpi.tasks.gym.player import Play, Player
from ppo_mpi.tasks.gym.scales import scales_of
from ppo_mpi.tasks.hooks import RolloutHooks
from ppo_mpi.tasks.rollout import Report, Rollout, Tails

_CARRIED = {"under_way": bool, "earned": np.float64, "lasted": np.int64, "discounted": np.float64}


class EnvCollector:
    def __init__(
        self,
        player: Player,
        actor: Actor,
        indices: Sequence[int],
        codecs: Codecs,
        config: Config,
        state: RunState,
        hooks: RolloutHooks,
        rng: np.random.Generator,
        warn: Callable[[str], None],
    ) -> None:
        self._player, self._actor, self._codecs, self._config = player, actor, codecs, config
        self._state, self._hooks, self._rng, self._warn = state, hooks, rng, warn
        self._indices, self._rollouts = list(indices), 0
        # What each environment carries from one rollout into the next.
        self._carried = {name: np.zeros(len(indices), dtype) for name, dtype in _CARRIED.items()}

    def collect(self, indices: Sequence[int], steps: int) -> Rollout:
        if list(indices) != self._indices:
            self._resize(indices)
        noise = self._codecs.action.noise(self._rng, steps, len(indices))
        key = int(self._rng.integers(2**62))
        return self._rollout(self._play(noise, key), steps, key + steps)

    def call(self, call: Call) -> None:
        self._player.call(call)

    def state_dict(self) -> dict[str, Any]:
        state = {"envs": self._player.state_dict(), "rng": self._rng.bit_generator.state}
        return state | {"carried": self._carried, "indices": self._indices}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["indices"] != self._indices:
            self._resize(state["indices"])
        self._rng.bit_generator.state = state["rng"]
        self._carried = {name: array.copy() for name, array in state["carried"].items()}
        for position, reason in self._player.load_state_dict(state["envs"]).items():
            self._warn(
                f"An environment cannot be restored, because {reason}. "
                "It begins a new episode, so this resume is not exact."
            )
            for array in self._carried.values():
                array[position] = 0

    def _resize(self, indices: Sequence[int]) -> None:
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
        generators = purity.global_generators() if looking else {}
        memory = self._carried.get("memory", self._actor.initial_memory(len(self._indices)))
        play = self._player.play(noise, memory, key)
        if play.last_memory is not None:
            self._carried["memory"] = play.last_memory
        for name in purity.generators_used_since(generators) if looking else ():
            self._warn(purity.WARNING.format(name))
        return play

    def _rollout(self, play: Play, length: int, key: int) -> Rollout:
        config, valid = self._config, play.valid
        # A step in which an environment failed has no outcome, so the one before it is the last.
        failed = play.truncated & ~valid
        play.truncated[:, :-1] |= failed[:, 1:] & ~play.terminated[:, :-1]
        play.truncated &= valid
        done = play.terminated | play.truncated
        cut = done | ~valid
        first = np.column_stack([~self._carried["under_way"], cut[:, :-1]])
        self._carried["under_way"] = ~cut[:, length - 1]
        cut[:, length - 1] = True
        played = ("obs", "action", "logp", "value", "reward", "terminated")
        steps: Tree = {name: getattr(play, name) for name in played}
        steps |= {"done": done, "cut": cut, "first": first}
        steps = tree_map(_flat, steps if valid.all() else steps | {"valid": valid})
        tails, memory = self._tails(play, length)
        steps["next_value"] = tails.next_values(steps["value"], memory, key)

        report = Report(int(valid.sum()), self._episodes(play, failed))
        rollout = Rollout(steps, report, (len(valid), length), tails=tails)
        rollout.codec, rollout.seconds_in_env = self._codecs.observation, play.seconds_in_env
        if play.memory_starts is not None:
            rollout.row_steps = config.chunk_steps
            rollout.context = {"memory": _flat(play.memory_starts)}
        terms = self._learned_reward(rollout)
        rollout.report = report._replace(
            returns=self._returns(steps["reward"].reshape(valid.shape), first, valid, length),
            observations=self._observations(play),
            reward_terms=terms,
            extra=scales_of(steps) if self._is_looking else None,
        )
        return rollout

    def _learned_reward(self, rollout: Rollout) -> dict[str, float] | None:
        """Clip the environment's reward, and add the extra terms. Returns their sums."""
        config, steps, terms = self._config, rollout.steps, {}
        if config.extra_reward is not None:
            if config.has_loss_hook:  # so that the loss can train what the hook predicts
                steps["next_obs"] = rollout.next_obs()
            terms = self._hooks.extra_rewards(rollout, shard=self._indices[0])
        if config.clip_reward:
            steps["reward"] = steps["reward"].clip(-config.clip_reward, config.clip_reward)
        steps["reward"] = sum(terms.values(), steps["reward"])
        return {name: float(term.sum()) for name, term in terms.items()} or None

    def _tails(self, play: Play, length: int) -> tuple[Tails, np.ndarray | None]:
        """Each last observation that was kept, and where the rollout ends; with their memory."""
        padded, going_on = play.valid.shape[1], self._carried["under_way"]
        steps, envs = play.has_final.T.nonzero()
        ends = going_on.nonzero()[0] * padded + length - 1

        def joined(final: np.ndarray, last: np.ndarray) -> np.ndarray:
            return np.concatenate([final, last[going_on]])

        rows = np.concatenate([envs * padded + steps, ends])
        tails = Tails(self._actor, rows, tree_map(joined, play.final_obs, play.last_obs))
        return tails, tree_map(joined, play.final_memory, play.last_memory)

    def _episodes(self, play: Play, failed: np.ndarray) -> list[Episode]:
        """The whole games that ended, in the order in which they did."""
        carried, keys = self._carried, self._config.info_keys
        earned = carried["earned"][:, None] + play.reward.cumsum(axis=1)
        lasted = carried["lasted"][:, None] + play.valid.cumsum(axis=1)
        counted = [(0.0, 0)] * len(earned)
        episodes = []
        for t, env in np.argwhere((play.game_over | failed).T).tolist():
            before, counted[env] = counted[env], (earned.item(env, t), lasted.item(env, t))
            if failed[env, t]:
                continue
            total, duration = counted[env][0] - before[0], counted[env][1] - before[1]
            values = info_values(play.infos[env, t], keys, self._warn) if keys else {}
            episodes.append((t, self._indices[env], total, duration, values))
        carried["earned"] = earned[:, -1] - [total for total, _ in counted]
        carried["lasted"] = lasted[:, -1] - [duration for _, duration in counted]
        return episodes

    def _returns(
        self, reward: np.ndarray, first: np.ndarray, valid: np.ndarray, length: int
    ) -> Moments:
        """Of the running discounted return, whose deviation scales the rewards."""
        if not self._config.normalize_reward:
            return Moments()
        running = running_returns(
            reward, first, self._carried["discounted"], self._state.plan.gamma
        )
        self._carried["discounted"] = running[:, length - 1].copy()
        return moments_of(running[valid])

    def _observations(self, play: Play) -> Moments:
        is_needed = self._config.normalize_obs and "vector" in play.obs
        return moments_of(play.obs["vector"][play.valid]) if is_needed else Moments()


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
