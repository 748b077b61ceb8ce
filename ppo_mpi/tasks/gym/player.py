"""Play a group of environments, and say what happened in dense arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from ppo_mpi.errors import TrainingError
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.actions import ActionCodec
from ppo_mpi.nets.backend import Actor
from ppo_mpi.nets.observations import Observations
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.gym.group import DIVERGED, Ending, EnvGroup


@dataclass
class Play:
    """Arrays are [envs, steps, ...], with the steps padded to whole chunks."""

    obs: Observations
    action: np.ndarray
    logp: np.ndarray
    value: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    # Where a reported episode ends. A lost life is terminated, but the game goes on.
    game_over: np.ndarray
    # False for padding, and for a step that an environment spent on its reset.
    valid: np.ndarray
    # Where an episode's last observation was kept: if it was truncated, or for a hook.
    # `final_obs` has those, by step and then by env.
    has_final: np.ndarray
    final_obs: Observations
    # The last info of each game, by (env, step).
    infos: dict[tuple[int, int], Mapping[str, Any]]
    # What each environment shows now, [envs, ...].
    last_obs: Observations
    # With memory: at each chunk's start [envs, chunks, size], beside `final_obs`, and now.
    memory_starts: np.ndarray | None
    final_memory: np.ndarray | None
    last_memory: np.ndarray | None
    seconds_in_env: float


class Player(Protocol):
    def play(self, noise: np.ndarray, memory: np.ndarray | None, key: int) -> Play:
        """One step for each row of `noise`, [steps, envs, width]. Step t acts with `key + t`."""

    def resize(self, indices: Sequence[int]) -> int:
        """Grow or shrink at the end. Returns how many environments kept their episodes."""

    def call(self, call: Call) -> bool | None:
        """True if every environment has begun a new episode."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        """Returns the positions that begin a new episode instead, each with the reason."""


@dataclass
class StepPlayer:
    """Plays an EnvGroup from Python, one step at a time."""

    envs: EnvGroup
    actor: Actor
    codec: ActionCodec
    chunk_steps: int
    pulse: Pulse

    def play(self, noise: np.ndarray, memory: np.ndarray | None, key: int) -> Play:
        envs, act, (length, count, _) = self.envs, self.actor.act_into, noise.shape
        padded = -(-length // self.chunk_steps) * self.chunk_steps
        # Observations are stored by environment from the start: images are too large to reorder.
        obs = {k: np.zeros((count, padded, *a.shape[1:]), a.dtype) for k, a in envs.obs.items()}
        action = np.zeros((padded, count, self.codec.width), np.float32)
        logp, value = np.zeros((2, padded, count), np.float32)
        reward, idle = np.zeros((padded, count)), np.zeros((padded, count), bool)
        idle[length:] = True
        starts, endings, final_memories, in_env = [], [], [], 0.0

        slots = zip(action, logp, value, strict=True)
        for t, (draws, out) in enumerate(zip(noise, slots, strict=False)):
            for name, array in envs.obs.items():
                obs[name][:, t] = array
            if memory is not None and t % self.chunk_steps == 0:
                starts.append(memory)
            memory, chosen = act(envs.obs, draws, memory, key + t, out), out[0]
            before = perf_counter()
            try:
                reward[t], ended, resetting = envs.step(chosen)
            except Exception as error:
                if not np.isfinite(chosen).all():
                    raise TrainingError(DIVERGED) from error
                raise
            in_env += perf_counter() - before
            self.pulse.beats += 1
            if resetting is not None:
                idle[t] = resetting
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

        finals = [ending.final for _, ending in endings if ending.final is not None]
        last_obs = {name: array for name, array in envs.obs.items() if name != "mask"}
        by_step = {"action": action, "logp": logp, "value": value, "reward": reward, "valid": ~idle}
        return Play(
            obs=obs,
            final_obs={
                name: np.concatenate([array[:0], *(final[name] for final in finals)])
                for name, array in last_obs.items()
            },
            infos={(ending.env, t): ending.info for t, ending in endings if ending.game_over},
            last_obs=last_obs,
            memory_starts=np.stack(starts, axis=1) if starts else None,
            final_memory=None if memory is None else np.vstack([memory[:0], *final_memories]),
            last_memory=memory,
            seconds_in_env=in_env,
            **{name: array.swapaxes(0, 1).copy() for name, array in by_step.items()},
            **_marks(endings, (count, padded)),
        )

    def resize(self, indices: Sequence[int]) -> int:
        return self.envs.resize(indices)

    def call(self, call: Call) -> None:
        self.envs.call(call)

    def state_dict(self) -> dict[str, Any]:
        return self.envs.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        return self.envs.load_state_dict(state)


def _with_final(ending: Ending, obs: Observations) -> Ending:
    """After a lost life the game goes on, so the last observation is the present one."""
    present = {name: array[ending.env][None].copy() for name, array in obs.items()}
    return ending._replace(final=ending.final or present)


def _marks(endings: list[tuple[int, Ending]], shape: tuple[int, int]) -> dict[str, np.ndarray]:
    marks = np.zeros((4, *shape), bool)
    if endings:
        rows = [
            (t, e.env, e.terminated, not e.terminated, e.game_over, e.final is not None)
            for t, e in endings
        ]
        steps, envs, *flags = np.array(rows).T
        marks[:, envs, steps] = flags
    return dict(zip(("terminated", "truncated", "game_over", "has_final"), marks, strict=True))
