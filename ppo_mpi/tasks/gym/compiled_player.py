"""Play compiled environments: in one call if the actor allows, or else a step at a time."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.backend import NativeActor
from ppo_mpi.tasks.compiled.group import CompiledEnvs
from ppo_mpi.tasks.compiled.kernel import TERMINATED, TRUNCATED, Record
from ppo_mpi.tasks.gym.group import EnvGroup
from ppo_mpi.tasks.gym.player import Play, StepPlayer

_NEEDS_GYMNASIUM = "{} needs Gymnasium's own environments in place of their compiled twins"


class CompiledPlayer:
    """`originals` makes Gymnasium's own environments, for what their twins cannot do."""

    def __init__(
        self,
        stepping: StepPlayer,
        originals: Callable[[Sequence[int]], EnvGroup] | None,
        needs_info: bool,
    ) -> None:
        self._stepping, self._originals = stepping, originals
        self._needs_info, self._is_native = needs_info, isinstance(stepping.actor, NativeActor)
        if needs_info:
            self._hand_over("info_keys")

    def play(self, noise: np.ndarray, memory: np.ndarray | None, key: int) -> Play:
        stepping, began = self._stepping, perf_counter()
        envs, actor, chunk = stepping.envs, stepping.actor, stepping.chunk_steps
        if not (self._is_native and isinstance(envs, CompiledEnvs) and envs.is_plain):
            return stepping.play(noise, memory, key)
        addresses = actor.native_act()  # type: ignore[attr-defined]
        record = envs.play(addresses, noise, memory, key, chunk, self._beat)
        return _play_of(record, chunk, envs.has_final(record), perf_counter() - began)

    def resize(self, indices: Sequence[int]) -> int:
        return self._stepping.resize(indices)

    def call(self, call: Call) -> bool:
        if self._originals is None:
            self._stepping.call(call)
            return False
        self._hand_over("call_envs", call)
        return True

    def state_dict(self) -> dict[str, Any]:
        return self._stepping.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        if "compiled" not in state and self._originals:
            self._hand_over("call_envs")
        elif "compiled" in state and self._needs_info:
            reason = _NEEDS_GYMNASIUM.format("info_keys")
            return dict.fromkeys(range(len(state["episodes"])), reason)
        return self._stepping.load_state_dict(state)

    def _hand_over(self, cause: str, call: Call | None = None) -> None:
        twins = self._stepping.envs
        assert isinstance(twins, CompiledEnvs)
        assert self._originals
        envs = self._originals(twins.indices)
        envs.keeps_every_final = twins.keeps_every_final
        if call:  # first, so that one which is refused changes nothing
            envs.call(call)
        self._stepping.envs, self._originals = envs, None
        twins.close()
        log.warning(
            f"{_NEEDS_GYMNASIUM.format(cause)}, so the run goes on in those, which is slower. "
            "--vector sync starts with them, and cuts no episode short."
        )

    def _beat(self) -> None:
        self._stepping.pulse.beats += 1


def _play_of(record: Record, chunk: int, kept: np.ndarray, seconds: float) -> Play:
    length, has_memory = len(record.reward), record.memory.size > 0

    def by_env(array: np.ndarray) -> np.ndarray:
        if missing := -length % chunk:
            array = np.concatenate([array, np.zeros_like(array, shape=(missing, *array.shape[1:]))])
        return array.swapaxes(0, 1)

    ending = by_env(record.ending)
    obs = {"vector": by_env(record.obs[:-1])}
    return Play(
        obs=obs | ({"mask": by_env(record.mask[:-1])} if record.mask.size else {}),
        **{name: by_env(getattr(record, name)) for name in ("action", "logp", "value", "reward")},
        terminated=ending == TERMINATED,
        truncated=ending == TRUNCATED,
        game_over=ending > 0,
        valid=by_env(np.ones(kept.shape, bool)),
        has_final=by_env(kept),
        final_obs={"vector": record.final_obs[kept]},
        infos={},
        last_obs={"vector": record.obs[-1]},
        memory_starts=record.memory_starts.swapaxes(0, 1) if has_memory else None,
        final_memory=record.final_memory[kept] if has_memory else None,
        last_memory=record.memory if has_memory else None,
        seconds_in_env=seconds,
    )
