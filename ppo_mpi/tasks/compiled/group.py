"""Compiled environments as a group: a step at a time, or a whole rollout with the policy."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from queue import SimpleQueue
from time import perf_counter
from typing import Any, cast

import numpy as np
from gymnasium.spaces import Box

from ppo_mpi.base.messages import log
from ppo_mpi.config.plan import row_samples
from ppo_mpi.errors import TrainingError, UsageError, spelled
from ppo_mpi.learn.rollout import Tails
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.backend import NativeActor
from ppo_mpi.nets.codecs import Codecs, Observations
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.compiled.env import CompiledEnv
from ppo_mpi.tasks.compiled.jit import CompiledLoop
from ppo_mpi.tasks.compiled.kernel import RUNNING, TERMINATED, TRUNCATED, Record
from ppo_mpi.tasks.gym.collector import EnvCollector, Recording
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
_NEEDS_GYMNASIUM = "{} needs Gymnasium's own environments in place of their compiled twins"


@dataclass
class CompiledCollector(EnvCollector):
    """Plays compiled environments: in one call if the actor allows, or else a step at a time."""

    # Makes Gymnasium's own environments, for what their twins cannot do.
    originals: Callable[[Sequence[int]], EnvGroup] | None
    needs_info: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._compiled = cast(CompiledEnvs, self.envs)
        is_native = isinstance(self.actor, NativeActor) and self._compiled.is_plain
        self._native = cast(NativeActor, self.actor) if is_native else None
        if self.needs_info:
            self._hand_over("info_keys")

    def call(self, call: Call) -> None:
        if self.originals:
            self._hand_over("call_envs", call)
        else:
            super().call(call)

    def _play(self, noise: np.ndarray, memory: np.ndarray | None, key: int) -> Recording:
        if self._native is None:
            return super()._play(noise, memory, key)
        began, chunk = perf_counter(), row_samples(self.config)
        record = self._compiled.play(self._native, noise, memory, key, chunk, self.pulse)
        return self._recording(record, chunk, perf_counter() - began)

    def _recording(self, record: Record, chunk: int, seconds: float) -> Recording:
        """The kernel's record has its arrays by step, and no padding."""
        missing, has_memory = -len(record.reward) % chunk, record.memory.size > 0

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
            last_memory=record.memory if has_memory else None,
            memory_starts=record.memory_starts.swapaxes(0, 1) if has_memory else None,
            seconds_in_env=seconds,
        )

    def _restore(self, envs: dict[str, Any]) -> dict[int, str]:
        if "compiled" not in envs and self.originals:
            self._hand_over("call_envs")
        elif "compiled" in envs and self.needs_info:
            return dict.fromkeys(range(len(envs["episodes"])), _NEEDS_GYMNASIUM.format("info_keys"))
        return super()._restore(envs)

    def _hand_over(self, cause: str, call: Call | None = None) -> None:
        assert self.originals
        envs = self.originals(self.envs.indices)
        if call:  # first, so that one which is refused changes nothing
            envs.call(call)
            self._forget(slice(None))
        self.envs.close()
        self.envs, self.originals, self._native = envs, None, None
        log.warning(
            f"{_NEEDS_GYMNASIUM.format(cause)}, so the run goes on in those, which is slower. "
            "--vector sync starts with them, and cuts no episode short."
        )


class CompiledEnvs(EnvGroup):
    """Each environment is an instance, whose arrays and generator the compiled code works on."""

    def __init__(self, spec: GroupSpec, indices: Sequence[int], seeds: Seeds) -> None:
        self._steps_a_call, self._bounds = 1, _action_bounds(spec.codecs)
        # Whether the network reads the observation as it is, and so can act within compiled code.
        codec = spec.codecs.observation
        self.is_plain = isinstance(codec.space, Box) and not codec.images
        self._loop: Any = None
        self._worker: _Worker | None = None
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
        record, done = self._record(len(noise), chunk, memory), 0
        record.obs[0] = self.obs["vector"]
        record.mask[0] = self.obs.get("mask", False)
        addresses = actor.native_act()
        while done < len(noise):
            end, began = min(done + self._steps_a_call, len(noise)), perf_counter()
            self._run(record, self._arguments(record, done, end, chunk, addresses, key, noise))
            pace = (end - done) / max(perf_counter() - began, 1e-9)
            self._steps_a_call, done = max(1, int(min(pace * _SECONDS_A_CALL, 8 * end))), end
            pulse.beats += 1
        self._finish(record, done)
        return record

    def step(self, actions: np.ndarray) -> Step:
        record = self._one_step
        record.action[0], record.mask[1] = actions, False
        self._run(record, self._arguments(record))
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
            self._kernel = self._loop.compile(self._arguments(self._one_step))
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
        if self._worker:
            self._worker.close()
            self._worker = None
        super().close()

    def _reset(self, position: int, seeds: Seeds) -> Reset:
        env = self._member(position)
        # Before the functions run in Python, so that a mistake in them is explained.
        self._loop = self._loop or CompiledLoop(env, self.codecs.action.squashed)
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
        count, space = len(self._members), self.codecs.observation.space
        each, dtype = (steps, count), np.float32 if self.is_plain else space.dtype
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
            final_obs=np.zeros((*each, width), dtype),
            memory=memory,
            memory_starts=np.empty((-(-steps // chunk), *memory.shape), np.float32),
            final_memory=np.empty((steps, *memory.shape), np.float32),
            place=np.zeros(3, np.int64),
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
    ) -> tuple[Any, ...]:
        """Those of `kernel.play`: by default, for one step whose actions are given."""
        numbers = begin, end, int(self._limit or sys.maxsize), chunk, *actor, key
        shared = self._table, self._values, self._bounds
        return *numbers, noise, *shared, *record, *self._loop.buffers

    def _run(self, record: Record, arguments: tuple[Any, ...]) -> None:
        try:
            if self._loop.may_hang:
                self._run_in_worker(arguments)
            else:
                self._kernel(*arguments)
        except Exception as error:
            step, position, running = record.place.tolist()
            self._check_record(record, step)  # a bad value comes before what it has caused
            env, name = self._members[0], RUNNING[running]
            code = getattr(env, name).__code__
            error.add_note(
                f"In {env._name}.{name} ({code.co_filename}, from line {code.co_firstlineno}), in "
                f"environment {self.indices[position]}, at its step {self._clock + step + 1}. "
                f"{spelled('--vector sync')} runs it uncompiled, with a full traceback."
            )
            raise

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
            and self.codecs.action.without_legal_action(masks.reshape(-1, masks.shape[2])).any()
        ):
            return
        for t in range(steps):
            if not np.isfinite(record.action[t]).all():
                raise TrainingError(DIVERGED)
            fault = self.codecs.fault_in({"mask": masks[t]} if masks.size else {}, record.reward[t])
            for seen in np.where(kept[t, :, None], record.final_obs[t], obs[t]), obs[t]:
                fault = fault or self.codecs.fault_in(self._encoded(seen, 0))
            if fault:
                raise env_error(fault, self.indices, self._clock + t + 1)

    def _encoded(self, raw: np.ndarray, first: int) -> Observations:
        """From the observations of the environments from position `first` on."""
        codec = self.codecs.observation
        try:
            return codec.encode_batch(raw.reshape(len(raw), *codec.space.shape or ()), len(raw))
        except ValueError as error:
            for row in range(len(raw)) if len(raw) > 1 else ():
                self._encoded(raw[row : row + 1], first + row)
            what = f"an observation that does not fit {codec.space} ({error})"
            raise self._error(first, what) from None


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
