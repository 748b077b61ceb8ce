"""Evaluate a policy in a single agent's environment."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ppo_mpi.base.files import CONFIG, holds_run
from ppo_mpi.base.streams import stream
from ppo_mpi.config.files import read_config
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.backend import Actor
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.parallel.world import Pulse, World
from ppo_mpi.tasks.backends import choose_backend, make_backend
from ppo_mpi.tasks.evaluation import OpenVideo, Result, Rules, Watch
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.source import EnvSource
from ppo_mpi.tasks.gym.units import OWN_RETURN
from ppo_mpi.tasks.policy_file import StoredPolicy, check_spaces
from ppo_mpi.tasks.restarts import warn_of_restarts

_ATARI_FPS = 15


@dataclass(frozen=True)
class EnvEvaluator:
    source: EnvSource
    actor: Actor
    rules: Rules
    pulse: Pulse

    def batches(self) -> Sequence[range]:
        """Single episodes, unless a vector environment has a fixed size."""
        episodes, size = range(self.rules.episodes), self.source.size_to_play()
        return [episodes[first : first + size] for first in episodes[::size]]

    def play(self, batch: range, watch: Watch | None = None) -> list[Result]:
        """An episode whose environment fails begins again. `watch` is called before each step."""
        source, rules, size = self.source, self.rules, self.source.size_to_play()
        seeds = Seeds(rules.seed, rules.purpose)
        key = seeds.of(batch.start)
        memory, rng = self.actor.initial_memory(size), stream(key, "played actions")
        totals, began, ended = [0.0] * size, [0] * size, dict[int, Result]()
        indices = range(batch.start, batch.start + size)
        with closing(source.group(indices, seeds, calls=rules.calls, is_saved=False)) as envs:
            for step in range(1, rules.max_steps + 1):
                if watch:
                    watch(envs.render())
                noise = source.codecs.action.noise(rng, 1, size)[0] if rules.stochastic else None
                action, _, _, memory = self.actor.act(envs.obs, noise, memory, key + step)
                rewards, endings, *_ = envs.step(action)
                totals = [total + float(r) for total, r in zip(totals, rewards, strict=True)]
                self.pulse.beats += 1
                for ending in endings:
                    at = ending.env
                    if ending.game_over:
                        total = float(ending.info.get(OWN_RETURN, totals[at]))
                        ended.setdefault(at, Result(total, step - began[at], True))
                    elif ending.is_failure:
                        totals[at], began[at] = 0.0, step
                    if memory is not None:
                        memory[at] = 0
                if len(ended) == size:
                    break
            else:
                totals = envs.own_returns() or totals
        return [
            ended.get(at, Result(totals[at], step - began[at], False)) for at in range(len(batch))
        ]

    def figures(self, results: list[Result]) -> dict[str, Any]:
        return {}

    def record(self, open_video: OpenVideo) -> None:
        """Play the first episode where it can be seen."""
        config, size = self.source.config, self.source.size_to_play()
        try:
            source = EnvSource(config, [size], render_mode="rgb_array")
        except UsageError:  # a factory with no such parameter may set the mode itself
            source = EnvSource(config, [size])
        with closing(source):
            fps = None
            if source.vector == "sync":
                with closing(source.single()) as single:
                    fps = single.metadata.get("render_fps")
                    _check_renderer(single)
            with open_video(_ATARI_FPS if config.atari_preprocessing else fps) as watch:
                replace(self, source=source).play(range(1), watch)


@contextmanager
def stored_env_evaluator(
    stored: StoredPolicy, spec: ModelSpec, path: Path, rules: Rules, world: World
) -> Iterator[EnvEvaluator]:
    """Collective. `stored` was read from `path`."""
    with ExitStack() as resources:

        def load() -> EnvEvaluator:
            source = resources.enter_context(closing(_source(spec.config, path)))
            check_spaces(spec.codecs, source.codecs, name_of(spec.config.env))
            backend = make_backend(choose_backend(spec)[0], spec)
            stored.load_into(backend)
            return EnvEvaluator(source, backend, rules, world.pulse)

        evaluator = world.together(load)
        yield evaluator
        warn_of_restarts(evaluator.source.restarts, world)


def _source(config: Config, run: Path) -> EnvSource:
    try:
        return EnvSource(config)
    except UsageError:
        raise
    except Exception:  # a vector factory may insist on the size that it trained with
        folder = run if run.is_dir() else run.parent
        if config.vector == "sync" or not holds_run(folder):
            raise
        trained = read_config(folder / CONFIG)
    return EnvSource(config, [trained["num_envs"] // trained["shards"]])


def _check_renderer(env: Any) -> None:
    if hasattr(env.unwrapped, "mujoco_renderer") and os.environ.get("MUJOCO_GL") == "disable":
        raise UsageError(
            "With no display, MuJoCo renders through OSMesa or EGL, and neither is installed. "
            "Install one (on Debian or Ubuntu: apt install libosmesa6)."
        )
