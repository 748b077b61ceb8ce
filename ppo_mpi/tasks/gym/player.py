"""Play a group of environments, and record what happened in dense arrays.

`Player` steps any group from Python. Another way to play overrides `play`, as `CompiledPlayer`
does, and what it adds to a recording's `steps` reaches the loss.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import itemgetter
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import Tree
from ppo_mpi.errors import TrainingError
from ppo_mpi.learn.rollout import Tails
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.backend import Actor, NativeActor
from ppo_mpi.nets.codecs import ActionCodec, Observations
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.gym.group import DIVERGED, Ending, EnvGroup

if TYPE_CHECKING:
    from ppo_mpi.tasks.compiled.group import CompiledEnvs
    from ppo_mpi.tasks.compiled.kernel import Record

_NEEDS_GYMNASIUM = "{} needs Gymnasium's own environments in place of their compiled twins"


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
    # What each environment shows now, [envs, ...].
    last_obs: Observations
    # With memory: now, and at each chunk's start [envs, chunks, size].
    last_memory: np.ndarray | None
    memory_starts: np.ndarray | None
    seconds_in_env: float


@dataclass
class Player:
    envs: EnvGroup
    actor: Actor
    codec: ActionCodec
    chunk_steps: int
    pulse: Pulse

    def play(self, noise: np.ndarray, memory: np.ndarray | None, key: int) -> Recording:
        """One step for each row of `noise`, [steps, envs, width]. Step t acts with `key + t`."""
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

        by_step = {"action": action, "logp": logp, "value": value, "reward": reward, "valid": ~idle}
        steps = {name: array.swapaxes(0, 1).copy() for name, array in by_step.items()}
        valid = steps.pop("valid")
        terminated, truncated = _ends(endings, valid)
        last_obs = {name: array for name, array in envs.obs.items() if name != "mask"}
        kept = {e.env * padded + t: e.final for t, e in endings if e.final is not None}
        final_obs = {
            name: np.concatenate([array[:0], *(final[name] for final in kept.values())])
            for name, array in last_obs.items()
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
            last_obs=last_obs,
            last_memory=memory,
            memory_starts=np.stack(starts, axis=1) if starts else None,
            seconds_in_env=in_env,
        )

    def call(self, call: Call) -> bool:
        """True if every environment has begun a new episode."""
        self.envs.call(call)
        return False

    def restore(self, state: dict[str, Any]) -> dict[int, str]:
        """Returns the positions that begin a new episode instead, each with the reason."""
        return self.envs.load_state_dict(state)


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


@dataclass
class CompiledPlayer(Player):
    """Plays compiled environments: in one call if the actor allows, or else a step at a time."""

    # Makes Gymnasium's own environments, for what their twins cannot do.
    originals: Callable[[Sequence[int]], EnvGroup] | None
    needs_info: bool

    def __post_init__(self) -> None:
        self._compiled = cast("CompiledEnvs", self.envs)
        is_native = isinstance(self.actor, NativeActor) and self._compiled.is_plain
        self._native = cast(NativeActor, self.actor) if is_native else None
        if self.needs_info:
            self._hand_over("info_keys")

    def play(self, noise: np.ndarray, memory: np.ndarray | None, key: int) -> Recording:
        if self._native is None:
            return super().play(noise, memory, key)
        began, addresses = perf_counter(), self._native.native_act()
        record = self._compiled.play(addresses, noise, memory, key, self.chunk_steps, self._beat)
        return self._recording(record, perf_counter() - began)

    def call(self, call: Call) -> bool:
        if self.originals is None:
            return super().call(call)
        self._hand_over("call_envs", call)
        return True

    def restore(self, state: dict[str, Any]) -> dict[int, str]:
        if "compiled" not in state and self.originals:
            self._hand_over("call_envs")
        elif "compiled" in state and self.needs_info:
            reason = _NEEDS_GYMNASIUM.format("info_keys")
            return dict.fromkeys(range(len(state["episodes"])), reason)
        return super().restore(state)

    def _recording(self, record: "Record", seconds: float) -> Recording:
        """The kernel's record has its arrays by step, and no padding."""
        # Only here, since it loads Numba, which other runs may never need.
        from ppo_mpi.tasks.compiled.kernel import TERMINATED, TRUNCATED

        missing, has_memory = -len(record.reward) % self.chunk_steps, record.memory.size > 0

        def by_env(array: np.ndarray) -> np.ndarray:
            if missing:
                padding = np.zeros_like(array, shape=(missing, *array.shape[1:]))
                array = np.concatenate([array, padding])
            return array.swapaxes(0, 1)

        obs = {"vector": by_env(record.obs[:-1])}
        obs |= {"mask": by_env(record.mask[:-1])} if record.mask.size else {}
        steps = {key: by_env(getattr(record, key)) for key in ("action", "logp", "value", "reward")}
        ending, ended = by_env(record.ending), record.ending.nonzero()
        kept = step, env = self._compiled.has_final(record).nonzero()
        return Recording(
            steps={"obs": obs, **steps, "terminated": ending == TERMINATED},
            truncated=ending == TRUNCATED,
            valid=by_env(np.ones(record.ending.shape, bool)),
            finals=Tails(
                self.actor,
                env * ending.shape[1] + step,
                {"vector": record.final_obs[kept]},
                record.final_memory[kept] if has_memory else None,
            ),
            games=list(zip(ended[0].tolist(), ended[1].tolist(), repeat({}))),
            last_obs={"vector": record.obs[-1]},
            last_memory=record.memory if has_memory else None,
            memory_starts=record.memory_starts.swapaxes(0, 1) if has_memory else None,
            seconds_in_env=seconds,
        )

    def _hand_over(self, cause: str, call: Call | None = None) -> None:
        assert self.originals
        envs = self.originals(self._compiled.indices)
        envs.keeps_every_final = self._compiled.keeps_every_final
        if call:  # first, so that one which is refused changes nothing
            envs.call(call)
        self.envs, self.originals, self._native = envs, None, None
        self._compiled.close()
        log.warning(
            f"{_NEEDS_GYMNASIUM.format(cause)}, so the run goes on in those, which is slower. "
            "--vector sync starts with them, and cuts no episode short."
        )

    def _beat(self) -> None:
        self.pulse.beats += 1
