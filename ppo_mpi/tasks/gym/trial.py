"""Play one seed in two spare environments, to see whether it repeats.

They are thrown away afterwards: a step more would change any environment that remembers its past.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mpi.base import streams
from ppo_mpi.base.messages import log
from ppo_mpi.base.streams import borrowed_global_generators, stream
from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.gym.checks import CHECKED_STEPS
from ppo_mpi.tasks.gym.group import EnvGroup, Seeds
from ppo_mpi.tasks.gym.source import EnvSource

# With check_env=auto: the seconds beyond which making an environment, or its first reset and step,
# are too slow to repeat; and the seconds that are spent on further steps.
_TOO_SLOW, _SECONDS_OF_STEPS = 0.05, 0.02
_UNSEEDED = (
    "One seed gave two different episodes, so this run cannot be repeated and a resume may not be "
    "exact. Begin reset with super().reset(seed=seed), and draw only from self.np_random."
)
_SHARED = (
    "Stepping one environment changed the episode of another, so the instances share state: a "
    "class attribute, a global, or an object from env_kwargs. Give each its own. If they are "
    "meant to share it, pass --check-env never."
)


class SeedTrial:
    """`instances` is how many environments, or vector environments, this rank trains on."""

    def __init__(self, source: EnvSource, indices: Sequence[int], instances: int) -> None:
        config, factory = source.config, source.factory
        self._source, self._alone = source, instances == 1
        self._indices = indices[:1] if source.vector == "sync" else indices
        self._seeds, self._hurried = Seeds(config.seed), config.check_env == "auto"
        is_trusted = factory.is_from_library if factory else not config.wrappers
        # False once it has come to a verdict.
        self.is_due = config.check_env != "never" and not (self._hurried and is_trusted)
        self.is_due &= not (factory and factory.is_borrowed)

    def before_training_envs(self) -> None:
        """Where a rank has one environment, two may not be able to live at once."""
        factory = self._source.factory
        if self._alone and (not self._hurried or not factory or factory.makes_new_ones):
            self._run()

    def after_training_envs(self) -> None:
        """Otherwise it comes last, so that a factory's first results are the ones trained on."""
        if not self._alone:
            self._run()

    def _run(self) -> None:
        if not self.is_due or (self._hurried and self._source.seconds_to_make > _TOO_SLOW):
            return
        try:
            with borrowed_global_generators(self._seeds.of(0)):
                self._compare(streams.global_generators())
        except UsageError:
            raise
        except Exception:  # training meets such a failure itself, and can then replay it
            return

    def _compare(self, generators: dict[str, Any]) -> None:
        source = self._source
        with ExitStack() as made:
            began, spares = perf_counter(), list(source.spares)
            first = made.enter_context(closing(self._group()))
            expected = self._play(first, 1)
            slow = self._hurried and perf_counter() - began > 2 * _TOO_SLOW
            deadline = perf_counter() + _SECONDS_OF_STEPS if self._hurried else math.inf
            while len(expected) <= CHECKED_STEPS and perf_counter() < deadline:
                expected.append(self._step(first, len(expected)))
            if self._alone:
                made.close()
                if not self._can_make_another(spares):
                    return
            if slow:
                return
            disturb = None if self._alone else lambda: self._step(first, 0)
            repeats = self._repeats(expected, disturb)
        if streams.generators_used_since(generators):
            pass  # these are shared by design, and training warns of them
        elif not repeats and disturb and self._repeats(expected, None):
            raise UsageError(_SHARED)
        elif not repeats:
            log.warning(_UNSEEDED)
        self.is_due = False

    def _can_make_another(self, used: list[Any]) -> bool:
        source = self._source
        try:
            if source.vector != "envpool":
                source.make_ahead(*([] if source.vector == "sync" else [len(self._indices)]))
        except Exception as error:
            source.spares += used
            log.warning(
                f"Making the environment a second time raised {error!r}, so the one that was "
                "checked and closed is trained on. Pass --check-env never to leave it untouched."
            )
            return False
        return True

    def _repeats(self, expected: list[Any], disturb: Callable[[], Any] | None) -> bool:
        with closing(self._group()) as envs:
            return self._play(envs, len(expected) - 1, disturb) == expected

    def _group(self) -> EnvGroup:
        return self._source.group(self._indices, self._seeds, may_restart=False)

    def _play(self, envs: EnvGroup, steps: int, disturb: Any = None) -> list[Any]:
        seen: list[Any] = [[array.tobytes() for array in envs.obs.values()]]
        for step in range(1, steps + 1):
            if disturb:
                disturb()
            seen.append(self._step(envs, step))
        return seen

    def _step(self, envs: EnvGroup, step: int) -> Any:
        """What follows from random legal actions."""
        codec, rng = self._source.codecs.action, stream(self._seeds.seed, "trial actions", step)
        actions = rng.uniform(-1, 1, (len(self._indices), codec.width)).astype(np.float32)
        scores = (1 + rng.random((len(actions), codec.logits))) * envs.obs.get("mask", 1)
        ends = np.cumsum(codec.sizes)
        for column, (size, end) in enumerate(zip(codec.sizes, ends, strict=True)):
            actions[:, column] = scores[:, end - size : end].argmax(axis=1)
        reward, endings, _ = envs.step(actions)
        ended = [(ending.env, ending.terminated) for ending in endings]
        return [array.tobytes() for array in envs.obs.values()], list(reward), ended
