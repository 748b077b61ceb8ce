"""Score a stored policy on fresh episodes."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.base.files import CONFIG, holds_run
from ppo_mpi.base.messages import Console, log
from ppo_mpi.config.files import read_config
from ppo_mpi.config.naming import is_placeholder, name_of
from ppo_mpi.config.options import Config, Named
from ppo_mpi.config.values import read_options
from ppo_mpi.errors import UsageError, import_extra, spelled
from ppo_mpi.nets.backend import Backend
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.parallel.process import compute_threads
from ppo_mpi.parallel.watchdog import DEFAULT_TIMEOUT, Watchdog
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.backends import choose_backend, make_backend
from ppo_mpi.tasks.gym.built import as_factory
from ppo_mpi.tasks.gym.cartpole import is_native_cartpole
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.source import EnvSource
from ppo_mpi.tasks.play import MAX_EPISODE_STEPS, Played, Rules, play_episodes, play_group
from ppo_mpi.tasks.policy_file import StoredPolicy, is_text_run
from ppo_mpi.tools import team_scoring
from ppo_mpi.tools.interval import mean_interval
from ppo_mpi.tools.same_spaces import check_spaces
from ppo_mpi.tools.video import (
    DEFAULT_FPS,
    check_renderer,
    check_video,
    video_writer,
    without_display,
)

_EPISODES, _MAX_EPISODES = 20, 10**6
_ATARI_FPS = 15


def evaluate_policy(
    path: str | os.PathLike[str],
    episodes: int | None = None,
    *,
    best: bool = False,
    seed: int = 0,
    stochastic: bool = False,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
    env: Named | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Named] | None = None,
    env_restarts: int = 0,
    model: Named | None = None,
    distribution: Named | None = None,
    opponent: str | os.PathLike[str] | None = None,
    prompts: str | os.PathLike[str] | None = None,
    reward: Named | Sequence[Named] | None = None,
    start: bool = False,
    comm: Any = None,
) -> dict[str, Any]:
    """Play whole episodes with a run's policy, and return what `evaluate --json` prints.

    Collective over `comm`, with the same result on any rank count. `env`, `wrappers`, `model` and
    `distribution` replace the run's own, and `env_kwargs` are laid over its own. With several
    agents, `opponent` is "random" or another run, and the run takes each side in turn.

    There are 20 episodes by default. A text run completes each of its held-out `prompts` once, or
    the first `episodes` of them; with `start`, by the model that it started from.
    """
    world = World(comm)
    watchdog = Watchdog(world)
    with (
        Console(world.is_root),
        world.sharing_memory(),
        watchdog.watching(DEFAULT_TIMEOUT if world.size > 1 else None),
        watchdog.guarding(),
        ExitStack() as resources,
    ):
        rules = Rules(stochastic, MAX_EPISODE_STEPS if max_steps is None else max_steps)
        count = _EPISODES if episodes is None else episodes
        world.together(lambda: _check_counts(count, rules.max_steps, seed))
        facts: dict[str, Any] = {"seed": int(seed), "stochastic": bool(stochastic)}
        if world.broadcast(is_text_run(Path(path))):
            from ppo_mpi.tools.text_scoring import score_text_run

            unused: dict[str, Any] = {"env": env, "env_kwargs": env_kwargs, "wrappers": wrappers}
            unused |= {"env_restarts": env_restarts, "model": model, "distribution": distribution}
            unused |= {"video": video, "opponent": opponent}
            world.together(lambda: _refuse(unused, "a text run"))
            world.together(lambda: _refuse({"best": best and start}, "the starting model"))
            typed = {"eval_prompts": prompts, "reward": reward, "max_new_tokens": max_steps}
            played, own = score_text_run(
                Path(path),
                "start" if start else "best" if best else "latest",
                {name: value for name, value in typed.items() if value is not None},
                *(episodes, int(seed), stochastic, world),
            )
            return facts | figures_of(played) | own
        of_text = {"prompts": prompts, "reward": reward, "start": start}
        world.together(lambda: _refuse(of_text, "a policy for an environment"))
        # A purpose of its own keeps these apart from the seeds that trained and picked the policy.
        seeds = Seeds(int(seed), "test")
        if video is not None:
            world.on_root(lambda: check_video(Path(video)))
            resources.enter_context(without_display())
        # Read once: a live run may replace the file between two ranks' reads.
        stored = world.broadcast(world.on_root(lambda: StoredPolicy.read(Path(path), best)))
        assert stored
        given: dict[str, Any] = {"wrappers": wrappers, "env_restarts": env_restarts}
        given |= {"model": model, "distribution": distribution}
        spec = world.together(lambda: _spec(stored.members[0], as_factory(env), env_kwargs, given))
        resources.enter_context(compute_threads(1))
        facts = {"env": name_of(spec.config.env)} | facts
        if stored.agents or opponent is not None:
            if env_restarts:
                log.warning("env_restarts has no effect with several agents.")
            contest = team_scoring.contest_of(spec.config, stored, opponent, seeds, rules, world)
            resources.enter_context(compute_threads(1))  # for what that loaded
            if video is not None:
                world.on_root(lambda: team_scoring.record(contest, spec.config, Path(video), world))
            games = contest.play_all(count, world)
            facts |= {} if opponent is None else {"opponent": str(opponent)}
            figures = figures_of([game.played for game in games])
            return facts | figures | team_scoring.team_figures(contest, games)
        source = world.together(
            lambda: resources.enter_context(closing(_source(spec.config, Path(path))))
        )
        backend = world.together(lambda: _backend(spec, stored, source))
        resources.enter_context(compute_threads(1))  # for what those two loaded
        if video is not None:
            world.on_root(lambda: _record(Path(video), source, backend, seeds, world, rules))
        played = play_episodes(source, backend, seeds, count, world, rules)
        if restarts := len(world.allgather_shards(source.restarts)):
            log.warning(
                f"{restarts} of the episodes began again, because their environment failed."
            )
    return facts | figures_of(played)


def figures_of(played: list[Played]) -> dict[str, Any]:
    returns, lengths = [p.total for p in played], [p.length for p in played]
    interval = mean_interval(returns)
    return {
        "episodes": len(played),
        "mean_return": float(np.mean(returns)),
        "interval": interval and list(interval),
        "std_return": float(np.std(returns, ddof=1)) if interval else None,
        "mean_length": float(np.mean(lengths)),
        "unfinished": sum(not p.ended for p in played),
        "returns": returns,
        "lengths": lengths,
    }


def _refuse(arguments: dict[str, Any], subject: str) -> None:
    for name in (name for name, value in arguments.items() if value):
        raise UsageError(f"{name} does not apply to {subject}. Leave it out.")


def _check_counts(episodes: Any, max_steps: Any, seed: Any) -> None:
    for name, value, low, high in (
        ("episodes", episodes, 1, _MAX_EPISODES),
        ("max_steps", max_steps, 1, 10**15),
        ("seed", seed, 0, 2**63 - 1),
    ):
        if not isinstance(value, (int, np.integer)) or not low <= value <= high:
            raise UsageError(f"{name}={value!r} must be a whole number from {low} to {high:,}.")


def _spec(
    stored: StoredPolicy, env: Named | None, env_kwargs: Any, given: dict[str, Any]
) -> ModelSpec:
    spec = stored.model_spec(env=env, **given)
    config = spec.config
    if is_placeholder(config.env):
        raise UsageError(
            f"This run's env is {config.env}, which cannot be imported by name. "
            "Name it with --env module:factory, or from Python pass env=..."
        )
    if env_kwargs:
        more = read_options({"env_kwargs": env_kwargs})["env_kwargs"]
        config = replace(config, env_kwargs=config.env_kwargs | more)
    # The vector CartPole was picked for its speed, which it lacks with one environment.
    registered = gym.registry.get(config.env) if isinstance(config.env, str) else None
    if config.vector != "envpool" and (env or is_native_cartpole(registered)):
        config = replace(config, vector="auto")
    return replace(spec, config=config)


def _source(config: Config, run: Path) -> EnvSource:
    try:
        return EnvSource(config, 1)
    except UsageError:
        raise
    except Exception:  # a vector factory may insist on the size that it trained with
        folder = run if run.is_dir() else run.parent
        if config.vector == "sync" or not holds_run(folder):
            raise
        trained = read_config(folder / CONFIG)
    return EnvSource(config, trained["num_envs"] // trained["shards"])


def _backend(spec: ModelSpec, stored: StoredPolicy, source: EnvSource) -> Backend:
    check_spaces(spec.codecs, source.codecs, name_of(spec.config.env))
    backend = make_backend(choose_backend(spec)[0], spec)
    stored.load_into(backend)
    return backend


def _record(
    path: Path, scored: EnvSource, backend: Backend, seeds: Seeds, world: World, rules: Rules
) -> None:
    """The first of the scored episodes, played again."""
    config, size = scored.config, scored.size_to_play()
    try:
        source = EnvSource(config, size, render_mode="rgb_array")
    except UsageError:  # a factory with no such parameter may set the mode itself
        source = EnvSource(config, size)
    with closing(source):
        fps = DEFAULT_FPS
        if source.vector == "sync":
            with closing(source.single()) as single:
                fps = single.metadata.get("render_fps") or fps
                check_renderer(single)
        fps = _ATARI_FPS if config.atari_preprocessing else fps
        with video_writer(path, float(fps)) as add:
            try:
                play_group(source, backend, seeds, 0, world, rules, add)
            except NotImplementedError:
                add(None)
            except gym.error.DependencyNotInstalled:
                import_extra("pygame", "viz", spelled("--video"))
                raise
