"""Compiled environments as a group: a step at a time, or a whole rollout with the policy."""

import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ppo_mpi.errors import TrainingError, UsageError, spelled
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import Codecs, Observations
from ppo_mpi.tasks.compiled.env import CompiledEnv
from ppo_mpi.tasks.compiled.jit import CompiledLoop
from ppo_mpi.tasks.compiled.kernel import RUNNING, TERMINATED, TRUNCATED, Record
from ppo_mpi.tasks.gym.group import (
    DIVERGED,
    Ending,
    EnvGroup,
    GroupSpec,
    Reset,
    Seeds,
    Step,
    env_error,
)

# A long rollout is played in calls of about this many seconds, between which it shows progress.
_SECONDS_A_CALL = 0.05
_NO_NOISE = np.zeros((0, 0, 0), np.float32)


class CompiledEnvs(EnvGroup):
    """Each environment is an instance, whose arrays and generator the compiled code works on."""

    def __init__(self, spec: GroupSpec, indices: Sequence[int], seeds: Seeds) -> None:
        self._steps_a_call, self._bounds = 1, _action_bounds(spec.codecs)
        # Whether the network reads the observation as it is, and so can act within compiled code.
        codec = spec.codecs.observation
        self.is_plain = isinstance(codec.space, Box) and not codec.images
        self._loop: Any = None
        super().__init__(spec, indices, seeds)

    def play(
        self,
        actor: tuple[int, int],
        noise: np.ndarray,
        memory: np.ndarray | None,
        key: int,
        chunk: int,
        beat: Callable[[], None],
    ) -> Record:
        """One step for each row of `noise`. `actor` is the address of a function and its model."""
        record, done = self._record(len(noise), chunk, memory), 0
        record.obs[0] = self.obs["vector"]
        record.mask[0] = self.obs.get("mask", False)
        while done < len(noise):
            end, began = min(done + self._steps_a_call, len(noise)), perf_counter()
            self._run(done, end, chunk, actor, key, noise, record)
            pace = (end - done) / max(perf_counter() - began, 1e-9)
            self._steps_a_call, done = max(1, int(min(pace * _SECONDS_A_CALL, 8 * end))), end
            beat()
        self._finish(record, done)
        return record

    def step(self, actions: np.ndarray) -> Step:
        record = self._one_step
        record.action[0], record.mask[1] = actions, False
        self._run(0, 1, 1, (0, 0), 0, _NO_NOISE, record)
        self._finish(record, 1)
        endings = []
        for env in record.ending[0].nonzero()[0].tolist():
            terminated, final = bool(record.ending[0, env] == TERMINATED), None
            if self.keeps_every_final or not terminated:
                final = self._encoded(record.final_obs[0, env : env + 1], env)
            endings.append(Ending(env, terminated, final, {}))
        return Step(record.reward[0].copy(), endings)

    def has_final(self, record: Record) -> np.ndarray:
        """[steps, envs]: where an episode's last observation is used."""
        return record.ending > 0 if self.keeps_every_final else record.ending == TRUNCATED

    def resize(self, indices: Sequence[int]) -> int:
        kept = super().resize(indices)
        self._one_step = self._record(1, 1, None)
        self._look_up()
        if not kept:
            self._loop.prepare(self._arguments(0, 0, 1, (0, 0), 0, _NO_NOISE, self._one_step))
        return kept

    def call(self, call: Call) -> None:
        super().call(call)
        if "mask" in self.obs:  # the call may have changed what is legal
            self.obs["mask"] = np.array([env.action_masks() for env in self._members])
        self._look_up()

    def state_dict(self) -> dict[str, Any]:
        episodes = [(env.state_dict(), env.np_random.bit_generator.state) for env in self._members]
        state = super().state_dict() | {"compiled": True, "episodes": episodes}
        del state["failures"]  # the first one ends the run
        return state

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        reasons = super().load_state_dict(state)
        self._look_up()
        return reasons

    def close(self) -> None:
        if self._loop:
            self._loop.close()
        super().close()

    def _reset(self, position: int, seeds: Seeds) -> Reset:
        env = self._member(position)
        # Before the functions run in Python, so that a mistake in them is explained.
        self._loop = self._loop or CompiledLoop(env, self._codecs.action.squashed)
        raw, info = env.reset(seed=seeds.of(self.indices[position], self._clock))
        obs = self._encoded(np.asarray(raw)[None], position)
        return Reset(obs | ({"mask": env.action_masks()[None]} if env.legal else {}), raw, info)

    def _restore(self, position: int, state: dict[str, Any], obs: Observations) -> None:
        env, (arrays, generator) = self._members[position], state["episodes"][position]
        for call in self._calls:
            self._send(env, call)
        env.load_state_dict(arrays)
        env.np_random.bit_generator.state = generator

    def _look_up(self) -> None:
        """After Python code has run, which may have replaced an array or changed a parameter."""
        first = self._members[0]
        CompiledEnv.set_params(first, first.params)
        self._values, self._limit = tuple(first.params.values()), first.max_episode_steps
        for env in self._members:
            alike = all(map(np.array_equal, env.params.values(), self._values))
            if not alike or env.max_episode_steps != self._limit:
                raise UsageError(
                    f"The instances of {first._name} differ in params or max_episode_steps, which "
                    "all share. Keep what differs in the state, or use --vector sync."
                )
        self._table = np.array([self._loop.row(env) for env in self._members], np.int64)
        self._checked(self.obs)

    def _record(self, steps: int, chunk: int, memory: np.ndarray | None) -> Record:
        count, space = len(self._members), self._codecs.observation.space
        each, dtype = (steps, count), np.float32 if self.is_plain else space.dtype
        width, logits = int(np.prod(space.shape or 1)), self._codecs.action.logits
        memory = np.zeros((count, 0), np.float32) if memory is None else memory.copy()
        return Record(
            obs=np.zeros((steps + 1, count, width), dtype),
            mask=np.zeros((steps + 1, count, logits if "mask" in self.obs else 0), bool),
            action=np.zeros((*each, self._codecs.action.width), np.float32),
            logp=np.empty(each, np.float32),
            value=np.empty(each, np.float32),
            reward=np.zeros(each),
            ending=np.zeros(each, np.uint8),
            final_obs=np.zeros((*each, width), dtype),
            memory=memory,
            memory_starts=np.empty((-(-steps // chunk), *memory.shape), np.float32),
            final_memory=np.empty((steps, *memory.shape), np.float32),
            place=np.zeros(3, np.int64),
        )

    def _arguments(
        self, begin: int, end: int, chunk: int, actor: Any, key: int, noise: Any, record: Record
    ) -> tuple[Any, ...]:
        numbers = begin, end, int(self._limit or sys.maxsize), chunk, *actor, key
        return *numbers, noise, self._table, self._values, self._bounds, *record

    def _run(self, *arguments: Any) -> None:
        try:
            self._loop(*self._arguments(*arguments))
        except Exception as error:
            step, position, running = arguments[-1].place.tolist()
            self._check_record(arguments[-1], step)  # a bad value comes before what it has caused
            env, name = self._members[0], RUNNING[running]
            code = getattr(env, name).__code__
            error.add_note(
                f"In {env._name}.{name} ({code.co_filename}, from line {code.co_firstlineno}), in "
                f"environment {self.indices[position]}, at its step {self._clock + step + 1}. "
                f"{spelled('--vector sync')} runs it uncompiled, with a full traceback."
            )
            raise

    def _finish(self, record: Record, steps: int) -> None:
        self._check_record(record, steps)
        self._clock += steps
        self.obs = self._encoded(record.obs[steps], 0)
        if record.mask.size:
            self.obs["mask"] = record.mask[steps].copy()

    def _check_record(self, record: Record, steps: int) -> None:
        """Raise for the first value that cannot be trained on."""
        obs, masks = record.obs[1 : steps + 1], record.mask[1 : steps + 1]
        kept = self.has_final(record)[:steps]
        floats = record.reward[:steps], obs, record.final_obs[:steps][kept], record.action[:steps]
        if all(np.isfinite(array).all() for array in floats) and not (
            masks.size
            and self._codecs.action.without_legal_action(masks.reshape(-1, masks.shape[2])).any()
        ):
            return
        for t in range(steps):
            if not np.isfinite(record.action[t]).all():
                raise TrainingError(DIVERGED)
            fault = self._codecs.fault_in(
                {"mask": masks[t]} if masks.size else {}, record.reward[t]
            )
            for seen in np.where(kept[t, :, None], record.final_obs[t], obs[t]), obs[t]:
                fault = fault or self._codecs.fault_in(self._encoded(seen, 0))
            if fault:
                raise env_error(fault, self.indices, self._clock + t + 1)

    def _encoded(self, raw: np.ndarray, first: int) -> Observations:
        """From the observations of the environments from position `first` on."""
        codec = self._codecs.observation
        try:
            return codec.encode_batch(raw.reshape(len(raw), *codec.space.shape or ()), len(raw))
        except ValueError as error:
            for row in range(len(raw)) if len(raw) > 1 else ():
                self._encoded(raw[row : row + 1], first + row)
            what = f"an observation that does not fit {codec.space} ({error})"
            raise self._error(first, what) from None


def _action_bounds(codecs: Codecs) -> np.ndarray:
    """[4, width]: the offset, scale and limits by which the kernel decodes an action."""
    leaf = codecs.action.leaves[()]
    if leaf.scale is None:
        return np.array(np.broadcast_arrays(leaf.offset, 1.0, -np.inf, np.inf))
    limits = leaf.space.low.ravel(), leaf.space.high.ravel()
    return np.array([leaf.offset, leaf.scale, *limits], leaf.offset.dtype)
