"""Collect rollouts in compiled environments, for as long as they do what the plain code does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from time import perf_counter
from typing import Any, cast

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import Tree
from ppo_mpi.config.plan import row_samples
from ppo_mpi.learn.infos import numbers_in
from ppo_mpi.learn.rollout import Rollout, Tails
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.backend import NativeActor
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.compiled.audit import Audit
from ppo_mpi.tasks.compiled.group import CompiledEnvs
from ppo_mpi.tasks.compiled.kernel import TERMINATED, TRUNCATED, Record
from ppo_mpi.tasks.compiled.plain import Original, PlainEnvs
from ppo_mpi.tasks.compiled.source import UNCOMPILED, CompiledSource
from ppo_mpi.tasks.compiled.watch import patch_in
from ppo_mpi.tasks.gym.collector import EnvCollector, Recording
from ppo_mpi.tasks.gym.fitting import fitted


@dataclass
class CompiledCollector(EnvCollector):
    """A rollout can be drawn and played ahead of `collect`, where no hook sees it yet."""

    drawn: tuple[np.ndarray, np.ndarray | None, int] | None = None
    played: Recording | None = None

    def draw_ahead(self, num_envs: int, steps: int) -> None:
        self.drawn, self.played = super()._draw(num_envs, steps), None

    def play_ahead(self) -> Tree:
        """In one call if the actor allows, or else a step at a time. Returns the steps."""
        assert self.drawn
        envs = cast(CompiledEnvs, self.envs)
        if isinstance(self.actor, NativeActor) and self.actor.is_compiled and envs.is_flat:
            began, chunk = perf_counter(), row_samples(self.config)
            record = envs.play(self.actor, *self.drawn, chunk, self.pulse)
            self.played = self._recording(record, chunk, perf_counter() - began)
        else:
            self.played = super()._play(*self.drawn)
        return self.played.steps

    def _draw(self, num_envs: int, steps: int) -> tuple[np.ndarray, np.ndarray | None, int]:
        drawn, self.drawn = self.drawn, None
        return drawn or super()._draw(num_envs, steps)

    def _play(self, noise: np.ndarray, memory: np.ndarray | None, key: int) -> Recording:
        played, self.played = self.played, None
        return played or super()._play(noise, memory, key)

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
        steps: Tree = {
            key: by_env(getattr(record, key)) for key in ("action", "logp", "value", "reward")
        }
        ending, ended = by_env(record.ending), record.ending.nonzero()
        envs = cast(CompiledEnvs, self.envs)
        kept = step, env = envs.has_final(record).nonzero()
        if envs.info_keys and (info := numbers_in(envs.named(by_env(record.info)), envs.info_keys)):
            steps["info"] = info
        last_infos = map(envs.named, record.info[ended]) if self.config.info_keys else repeat({})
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
            games=list(zip(ended[0].tolist(), ended[1].tolist(), last_infos, strict=False)),
            last_memory=record.memory if has_memory else None,
            memory_starts=record.memory_starts.swapaxes(0, 1) if has_memory else None,
            seconds_in_env=seconds,
        )


class AuditedCollector:
    """Has all of a rank's shards, since all ranks leave the compiled code at the same rollout.

    `group` makes a group of environments from a maker and their indices.
    """

    def __init__(
        self,
        parts: list[CompiledCollector],
        source: CompiledSource,
        world: World,
        group: Callable[..., Any],
    ) -> None:
        self._parts, self._source, self._group = parts, source, group
        self.shards = range(parts[0].shards.start, parts[-1].shards.stop)
        # None on the plain path.
        self._audit: Audit | None = Audit(self._compiled(), source.original, world, parts[0].state)

    @property
    def vector(self) -> str:
        return "compiled" if self._audit else "sync"

    def collect(self, num_envs: int, steps: int) -> list[Rollout]:
        """Collective."""
        if self._audit:
            self._play_audited(self._audit, num_envs, steps)
        return [rollout for part in self._parts for rollout in part.collect(num_envs, steps)]

    def call(self, call: Call) -> None:
        if self._audit and self._source.original:
            states = [part.envs.state_dict() for part in self._parts]
            self._leave(states, "call_envs needs Gymnasium's own environments")
        for part in self._parts:
            part.call(call)

    def state_dicts(self) -> list[dict[str, Any]]:
        audit = {"audit": self._audit.state_dict()} if self._audit else {}
        return [state | audit for part in self._parts for state in part.state_dicts()]

    def load_state_dicts(self, states: Sequence[dict[str, Any]]) -> None:
        if "compiled" not in states[0]["envs"]:
            self._leave([part.envs.state_dict() for part in self._parts], None)
        if self._audit:
            self._audit.load_state_dict(states[0].get("audit", {}))
        each = iter(states)
        for part in self._parts:
            part.load_state_dicts([next(each) for _ in part.shards])

    def _play_audited(self, audit: Audit, num_envs: int, steps: int) -> None:
        for part in self._parts:
            part.draw_ahead(num_envs, steps)
        starts = [part.envs.state_dict() for part in self._parts]
        plays = [part.play_ahead for part in self._parts]
        if reason := self._source.obstacle or audit.play(plays, starts, steps):
            self._leave(starts, reason)

    def _compiled(self) -> list[CompiledEnvs]:
        return [cast(CompiledEnvs, part.envs) for part in self._parts]

    def _leave(self, states: list[dict[str, Any]], reason: str | None) -> None:
        """Python's environments go on from `states`, in the episodes that are under way."""
        spec = self._source.spec
        if self._audit and self._audit.original and patch_in(self._audit.original.unwrapped):
            spec = spec._replace(is_known=False)
        for part, envs, state in zip(self._parts, self._compiled(), states, strict=True):
            members = envs.release()
            make = partial(self._make_plain, [] if self._source.original else members)
            plain = self._group(partial(PlainEnvs, spec._replace(make=make)), envs.indices)
            plain.take_over(state)
            part.envs, part.played = plain, None
        self._audit = None
        if reason:
            log.warning(UNCOMPILED.format(reason))

    def _make_plain(self, kept: list[Any]) -> Any:
        """The user's own instances stay, with all that calls have done to them."""
        if self._source.original:
            return Original(self._source.original())
        return fitted(kept.pop(0) if kept else self._source.spec.make(), adopts=False)
