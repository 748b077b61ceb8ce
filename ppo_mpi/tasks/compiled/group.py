"""Compiled environments as a group: a step at a time, or a whole rollout with the policy."""

import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ppo_mpi.errors import TrainingError
from ppo_mpi.learn.infos import numbers_in
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.backend import NativeActor
from ppo_mpi.nets.codecs import Codecs, Observations
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.compiled.env import CompiledEnv
from ppo_mpi.tasks.compiled.jit import CompiledLoop
from ppo_mpi.tasks.compiled.kernel import TERMINATED, TRUNCATED, Record
from ppo_mpi.tasks.compiled.marks import MARKS
from ppo_mpi.tasks.compiled.plain import go_to, moment_of
from ppo_mpi.tasks.gym.group import DIVERGED, Ending, EnvGroup, GroupSpec, Reset, Seeds, Step

# A long rollout is played in calls of about this many seconds, between which it shows progress.
_SECONDS_A_CALL = 0.05
_NO_NOISE = np.zeros((0, 0, 0), np.float32)


class Fault(Exception):
    """Compiled code went wrong. Only the plain code can tell whether it had to, and say where."""


class CompiledEnvs(EnvGroup):
    """Each environment is an instance, whose arrays and generator the compiled code works on."""

    def __init__(self, spec: GroupSpec, indices: Sequence[int], seeds: Seeds) -> None:
        self._steps_a_call, self._bounds = 1, _action_bounds(spec.codecs)
        # Whether the network reads the observation as it is, and so can act within compiled code.
        codec = spec.codecs.observation
        self.is_flat = isinstance(codec.space, Box) and not codec.images
        self.loop: Any = None
        self._worker: _Worker | None = None
        # The different ones among its members.
        self.settings: set[tuple[Any, ...]] = set()
        super().__init__(spec, indices, seeds)

    def play(
        self,
        actor: NativeActor,
        noise: np.ndarray,
        memory: np.ndarray | None,
        key: int,
        chunk: int,
        pulse: Pulse,
    ) -> Record:
        """One step for each row of `noise`."""
        record, done = self._record(len(noise), len(self._members), chunk, memory), 0
        record.obs[0] = self.obs["vector"]
        record.mask[0] = self.obs.get("mask", False)
        addresses = actor.native_act()
        while done < len(noise):
            end, began = min(done + self._steps_a_call, len(noise)), perf_counter()
            self._run(self._arguments(record, done, end, chunk, addresses, key, noise))
            pace = (end - done) / max(perf_counter() - began, 1e-9)
            self._steps_a_call, done = max(1, int(min(pace * _SECONDS_A_CALL, 8 * end))), end
            pulse.beats += 1
        self._finish(record, done)
        return record

    def _step(self, actions: np.ndarray) -> Step:
        record = self._one_step
        record.action[0], record.mask[1], record.info[0] = actions, False, 0
        self._run(self._arguments(record))
        self._finish(record, 1)
        endings = []
        for env in record.ending[0].nonzero()[0].tolist():
            terminated, final = bool(record.ending[0, env] == TERMINATED), None
            if self.keeps_every_final or not terminated:
                final = self._encoded(record.final_obs[0, env : env + 1])
            endings.append(Ending(env, terminated, final, self.named(record.info[0, env])))
        infos = map(self.named, record.info[0] if self.info_keys else ())
        told = [(env, numbers_in(info, self.info_keys)) for env, info in enumerate(infos)]
        return Step(record.reward[0].copy(), endings, None, told)

    def named(self, info: np.ndarray) -> dict[str, Any]:
        """A part of a record's `info`, whose last axis has the environment's `info_names`."""
        return {name: info[..., at].copy() for at, name in enumerate(self._members[0].info_names)}

    def replay(self, position: int, actions: np.ndarray) -> tuple[Any, Record, Callable[..., None]]:
        """One member, a record of its `actions`, and a function that takes a span of them."""
        record, table = self._record(len(actions), 1), self._table[position : position + 1]
        record.action[:, 0] = actions

        def take(begin: int, end: int) -> None:
            self._kernel(*self._arguments(record, begin, end, table=table))

        return self._members[position], record, take

    def release(self) -> list[Any]:
        """Close the group, but not its members."""
        members, self._members = self._members, []
        for env in members:
            self._spec.checks.release(env)
        self.close()
        return members

    def has_final(self, record: Record) -> np.ndarray:
        """[steps, envs]: where an episode's last observation is used."""
        return record.ending > 0 if self.keeps_every_final else record.ending == TRUNCATED

    def resize(self, indices: Sequence[int]) -> int:
        kept = super().resize(indices)
        self._one_step = self._record(1, len(indices))
        self._look_up()
        if not kept:
            self._kernel = self.loop.compile(self._arguments(self._one_step))
        return kept

    def call(self, call: Call) -> None:
        super().call(call)
        if "mask" in self.obs:  # the call may have changed what is legal
            self.obs["mask"] = np.array([env.action_masks() for env in self._members])
        self._look_up()

    def state_dict(self) -> dict[str, Any]:
        episodes = list(map(moment_of, self._members))
        state = super().state_dict() | {"compiled": True, "episodes": episodes}
        del state["failures"]  # the first one moves the run to the plain path
        return state

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        reasons = super().load_state_dict(state)
        self._look_up()
        return reasons

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
        super().close()

    def _reset(self, position: int, seeds: Seeds) -> Reset:
        env = self._member(position)
        # Before the functions run in Python, so that a mistake in them is explained.
        self.loop = self.loop or CompiledLoop(env, self.codecs.action.squashed)
        return self._first_of(position, seeds.of(self.indices[position], self._clock))

    def _reset_early(self, position: int) -> Observations:
        obs = self._first_of(position, None).obs
        self._table[position] = self.loop.row(self._members[position])
        return obs

    def _first_of(self, position: int, seed: int | None) -> Reset:
        env = self._members[position]
        raw, info = env.reset(seed=seed)
        try:
            obs = self._encoded(np.asarray(raw)[None])
        except Fault as fault:
            raise self._error(position, str(fault)) from None
        return Reset(obs | ({"mask": env.action_masks()[None]} if env.legal else {}), raw, info)

    def _restore(self, position: int, state: dict[str, Any], obs: Observations) -> None:
        for call in self._calls:
            self._send(self._members[position], call)
        go_to(self._members[position], state["episodes"][position])

    def _look_up(self) -> None:
        """After Python code has run, which may have replaced an array or changed a parameter."""
        first = self._members[0]
        CompiledEnv.set_params(first, first.params)
        self._values, self._limit = tuple(first.params.values()), first.max_episode_steps
        self.settings = set(map(_settings, self._members))
        self._table = np.array([self.loop.row(env) for env in self._members], np.int64)
        self._checked(self.obs)

    def _record(
        self, steps: int, count: int, chunk: int = 1, memory: np.ndarray | None = None
    ) -> Record:
        space = self.codecs.observation.space
        each, dtype = (steps, count), np.float32 if self.is_flat else space.dtype
        width, logits = int(np.prod(space.shape or 1)), self.codecs.action.logits
        memory = np.zeros((count, 0), np.float32) if memory is None else memory.copy()
        return Record(
            obs=np.zeros((steps + 1, count, width), dtype),
            mask=np.zeros((steps + 1, count, logits if "mask" in self.obs else 0), bool),
            action=np.zeros((*each, self.codecs.action.width), np.float32),
            logp=np.empty(each, np.float32),
            value=np.empty(each, np.float32),
            reward=np.zeros(each),
            ending=np.zeros(each, np.uint8),
            info=np.zeros((*each, len(self._members[0].info_names))),
            final_obs=np.zeros((*each, width), dtype),
            memory=memory,
            memory_starts=np.empty((-(-steps // chunk), *memory.shape), np.float32),
            final_memory=np.empty((steps, *memory.shape), np.float32),
        )

    def _arguments(
        self,
        record: Record,
        begin: int = 0,
        end: int = 1,
        chunk: int = 1,
        actor: tuple[int, int] = (0, 0),
        key: int = 0,
        noise: np.ndarray = _NO_NOISE,
        table: np.ndarray | None = None,
    ) -> tuple[Any, ...]:
        """Those of `kernel.play`: by default, for one step whose actions are given."""
        numbers = begin, end, int(self._limit or sys.maxsize), chunk, *actor, key, self._clock
        shared = MARKS, self._table if table is None else table, self._values, self._bounds
        return *numbers, noise, *shared, *record, *self.loop.buffers

    def _run(self, arguments: tuple[Any, ...]) -> None:
        try:
            if self.loop.may_hang:
                self._run_in_worker(arguments)
            else:
                self._kernel(*arguments)
        except Exception as error:
            raise Fault(repr(error)) from error

    def _run_in_worker(self, arguments: tuple[Any, ...]) -> None:
        # A worker that is interrupted may never come back, so it is kept only once it has.
        worker, self._worker = self._worker or _Worker(), None
        error = worker.run(self._kernel, arguments)
        self._worker = worker
        if error:
            raise error

    def _finish(self, record: Record, steps: int) -> None:
        self._check_record(record, steps)
        self._clock += steps
        self.obs = self._encoded(record.obs[steps])
        if record.mask.size:
            self.obs["mask"] = record.mask[steps].copy()

    def _check_record(self, record: Record, steps: int) -> None:
        if not np.isfinite(record.action[:steps]).all():
            raise TrainingError(DIVERGED)
        finals = record.final_obs[:steps][self.has_final(record)[:steps]]
        floats = record.reward[:steps], record.obs[1 : steps + 1], finals
        if not all(np.isfinite(array).all() for array in floats):
            raise Fault("a value that is not finite")
        if record.mask.size:
            masks = record.mask[1 : steps + 1].reshape(-1, record.mask.shape[2])
            if self.codecs.action.without_legal_action(masks).any():
                raise Fault("an action mask with no legal action")

    def _encoded(self, raw: np.ndarray) -> Observations:
        codec = self.codecs.observation
        try:
            return codec.encode_batch(raw.reshape(len(raw), *codec.space.shape or ()), len(raw))
        except ValueError as error:
            raise Fault(f"an observation that does not fit {codec.space} ({error})") from None


def _settings(env: CompiledEnv) -> tuple[Any, ...]:
    """Compiled code gives the first environment's to all."""
    digests = (zlib.crc32(np.asarray(value, float).tobytes()) for value in env.params.values())
    return env.max_episode_steps, *digests


class _Worker:
    """Python handles signals on the main thread, and only while it is outside compiled code."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._errors: SimpleQueue[Exception | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="ppo_mpi rollout", daemon=True).start()

    def run(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> Exception | None:
        self._calls.put((function, arguments))
        return self._errors.get()

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                self._errors.put(call[0](*call[1]))
            except Exception as error:
                self._errors.put(error)


def _action_bounds(codecs: Codecs) -> np.ndarray:
    """[4, width]: the offset, scale and limits by which the kernel decodes an action."""
    leaf = codecs.action.leaves[()]
    if leaf.scale is None:
        return np.array(np.broadcast_arrays(leaf.offset, 1.0, -np.inf, np.inf))
    limits = leaf.space.low.ravel(), leaf.space.high.ravel()
    return np.array([leaf.offset, leaf.scale, *limits], leaf.offset.dtype)
