"""Play one shard's environments, and turn what happened into a rollout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mpi.backends.interface import Backend
from ppo_mpi.batch.plan import row_samples
from ppo_mpi.config import Config
from ppo_mpi.envs import purity
from ppo_mpi.envs.group import Call, Ending, EnvGroup
from ppo_mpi.errors import TrainingError
from ppo_mpi.functional.advantages import running_returns
from ppo_mpi.functional.moments import Moments, moments_of
from ppo_mpi.functional.trees import Tree
from ppo_mpi.metrics.episodes import info_values
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.spaces.codecs import Codecs
from ppo_mpi.spaces.observations import Observations
from ppo_mpi.tasks.rollout import Report, Rollout, next_values

_CARRIED = {"under_way": bool, "earned": np.float64, "lasted": np.int64, "discounted": np.float64}
_DIVERGED = "The policy produced a non-finite action: it has diverged. Lower --lr."


@dataclass
class _Play:
    """What happened. Arrays are [steps, envs, ...], but observations are [envs, steps, ...]."""

    length: int  # without the padding to whole chunks
    obs: Observations
    steps: Tree
    idle: np.ndarray
    endings: list[tuple[int, Ending]]
    # The memory at each chunk's start, and after each truncated episode.
    starts: list[np.ndarray]
    final_memories: list[np.ndarray]
    next_key: int
    seconds_in_env: float


class EnvCollector:
    def __init__(
        self,
        make_group: Callable[[], EnvGroup],
        indices: Sequence[int],
        codecs: Codecs,
        config: Config,
        rng: np.random.Generator,
        pulse: Pulse,
        warn: Callable[[str], None],
    ) -> None:
        self._codecs, self._config, self._rng = codecs, config, rng
        self._pulse, self._warn = pulse, warn
        self._indices, self._rollouts = list(indices), 0
        self.envs = make_group()
        # What each environment carries from one rollout into the next.
        self._carried = {name: np.zeros(len(indices), dtype) for name, dtype in _CARRIED.items()}

    def collect(self, backend: Backend, indices: Sequence[int], steps: int) -> Rollout:
        if list(indices) != self._indices:
            self._resize(indices)
        self._rollouts += 1
        # Looking costs as much as several steps, and such a habit shows early.
        looking = self._rollouts <= 4 or self._rollouts % 64 == 0
        generators = purity.global_generators() if looking else {}
        rollout = self._rollout(backend, self._play(backend, steps))
        for name in purity.generators_used_since(generators) if looking else ():
            self._warn(purity.WARNING.format(name))
        return rollout

    def call(self, call: Call) -> None:
        self.envs.call(call)

    def state_dict(self) -> dict[str, Any]:
        state = {"envs": self.envs.state_dict(), "rng": self._rng.bit_generator.state}
        return state | {"carried": self._carried, "indices": self._indices}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["indices"] != self._indices:
            self._resize(state["indices"])
        self._rng.bit_generator.state = state["rng"]
        self._carried = {name: array.copy() for name, array in state["carried"].items()}
        for position, reason in self.envs.load_state_dict(state["envs"]).items():
            self._warn(
                f"An environment cannot be restored, because {reason}. "
                "It begins a new episode, so this resume is not exact."
            )
            for array in self._carried.values():
                array[position] = 0

    def close(self) -> None:
        self.envs.close()

    def _resize(self, indices: Sequence[int]) -> None:
        kept, self._indices = self.envs.resize(indices), list(indices)
        for name, old in self._carried.items():
            self._carried[name] = np.zeros((len(indices), *old.shape[1:]), old.dtype)
            self._carried[name][:kept] = old[:kept]

    def _play(self, backend: Backend, length: int) -> _Play:
        envs, count, chunk = self.envs, len(self._indices), row_samples(self._config)
        padded = -(-length // chunk) * chunk
        # Observations are stored by environment from the start: images are too large to reorder.
        obs = {k: np.zeros((count, padded, *a.shape[1:]), a.dtype) for k, a in envs.obs.items()}
        action = np.zeros((padded, count, self._codecs.action.width), np.float32)
        logp, value = np.zeros((2, padded, count), np.float32)
        reward, idle = np.zeros((padded, count)), np.zeros((padded, count), bool)
        noise = self._codecs.action.noise(self._rng, length, count)
        key = int(self._rng.integers(2**62))
        memory = self._carried.get("memory", backend.initial_memory(count))
        starts, endings, final_memories, in_env = [], [], [], 0.0

        slots = zip(action, logp, value, strict=True)
        for t, (draws, out) in enumerate(zip(noise, slots, strict=False)):
            for name, array in envs.obs.items():
                obs[name][:, t] = array
            if memory is not None and t % chunk == 0:
                starts.append(memory)
            memory, chosen = backend.act_into(envs.obs, draws, memory, key + t, out), out[0]
            before = perf_counter()
            try:
                reward[t], ended, resetting = envs.step(chosen)
            except Exception as error:
                if not np.isfinite(chosen).all():
                    raise TrainingError(_DIVERGED) from error
                raise
            in_env += perf_counter() - before
            self._pulse.beats += 1
            if resetting is not None:
                idle[t] = resetting
            for ending in ended:
                endings.append((t, ending))
            if memory is not None:
                final_memories += [memory[e.env].copy() for e in ended if e.final is not None]
                memory[[e.env for e in ended]] = 0
                memory[idle[t]] = 0

        if memory is not None:
            self._carried["memory"] = memory
        steps = {"action": action, "logp": logp, "value": value, "reward": reward}
        return _Play(
            length, obs, steps, idle, endings, starts, final_memories, key + length, in_env
        )

    def _rollout(self, backend: Backend, play: _Play) -> Rollout:
        length, padded, obs, endings = play.length, len(play.idle), play.obs, play.endings
        steps = {name: array.swapaxes(0, 1).copy() for name, array in play.steps.items()}
        valid = ~play.idle.T
        valid[:, length:] = False
        steps |= self._episode_marks(endings, valid, length)
        report = self._report(steps, obs, endings, valid, length)

        # Bootstrap from each truncated episode's last observation, and from where the rollout ends.
        finals = [(e.env * padded + t, e.final) for t, e in endings if e.final is not None]
        open_ended = ~steps["cut"][:, length - 1]
        steps["cut"][:, length - 1] = True
        tail_rows = [row for row, _ in finals] + list(open_ended.nonzero()[0] * padded + length - 1)
        tail_obs = {
            name: np.concatenate([final[name] for _, final in finals] + [array[open_ended]])
            for name, array in self.envs.obs.items()
            if name != "mask"
        }
        memory = self._carried.get("memory")
        if memory is not None:
            memory = np.vstack([*play.final_memories, memory[open_ended]])
        tails = np.array(tail_rows, np.int64), tail_obs

        flat: Tree = {name: _flat(array) for name, array in steps.items()}
        flat["obs"] = {name: _flat(array) for name, array in obs.items()}
        flat["next_value"] = next_values(backend, flat["value"], tails, memory, play.next_key)
        if not valid.all():
            flat["valid"] = valid.reshape(-1)
        if not play.starts:
            return Rollout(flat, report, tails=tails, seconds_in_env=play.seconds_in_env)
        context = {"memory": _flat(np.stack(play.starts, axis=1))}
        return Rollout(flat, report, self._config.chunk_steps, context, tails, play.seconds_in_env)

    def _episode_marks(
        self, endings: list[tuple[int, Ending]], valid: np.ndarray, length: int
    ) -> dict[str, np.ndarray]:
        terminated, cut = np.zeros(valid.shape, bool), ~valid
        for t, ending in endings:
            cut[ending.env, t], terminated[ending.env, t] = True, ending.terminated
        first = np.column_stack([~self._carried["under_way"], cut[:, :-1]])
        self._carried["under_way"] = ~cut[:, length - 1]
        return {"terminated": terminated, "done": cut & valid, "cut": cut, "first": first}

    def _report(
        self,
        steps: dict[str, np.ndarray],
        obs: Observations,
        endings: list[tuple[int, Ending]],
        valid: np.ndarray,
        length: int,
    ) -> Report:
        """Count whole games on raw rewards; then clip the rewards, and measure the moments."""
        config, carried = self._config, self._carried
        earned = carried["earned"][:, None] + steps["reward"].cumsum(axis=1)
        lasted = carried["lasted"][:, None] + valid.cumsum(axis=1)
        counted = [(0.0, 0)] * len(valid)
        episodes = []
        for t, (env, _, _, info, game_over) in endings:
            if game_over:
                before, counted[env] = counted[env], (earned.item(env, t), lasted.item(env, t))
                total, duration = counted[env][0] - before[0], counted[env][1] - before[1]
                values = info_values(info, config.info_keys, self._warn)
                episodes.append((t, self._indices[env], total, duration, values))
        carried["earned"] = earned[:, -1] - [total for total, _ in counted]
        carried["lasted"] = lasted[:, -1] - [duration for _, duration in counted]

        if config.clip_reward:
            steps["reward"].clip(-config.clip_reward, config.clip_reward, out=steps["reward"])
        returns = observations = Moments()
        if config.normalize_reward:
            running = running_returns(
                steps["reward"], steps["first"], carried["discounted"], config.gamma
            )
            carried["discounted"] = running[:, length - 1].copy()
            returns = moments_of(running[valid])
        if config.normalize_obs and "vector" in obs:
            observations = moments_of(obs["vector"][valid])
        return Report(int(valid.sum()), episodes, returns, observations)


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
