"""Evaluate a stored policy on fresh episodes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.base.messages import Console, log
from ppo_mpi.base.secrets import hidden
from ppo_mpi.config.files import storable
from ppo_mpi.config.naming import is_placeholder, name_of
from ppo_mpi.config.options import Config, Named
from ppo_mpi.config.plan import for_evaluation, is_held_out
from ppo_mpi.config.sharing import check_secrets
from ppo_mpi.config.values import read_options
from ppo_mpi.errors import UsageError, import_extra, spelled
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.parallel.process import compute_threads
from ppo_mpi.parallel.watchdog import DEFAULT_TIMEOUT, Watchdog
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.agents.evaluator import stored_agents_evaluator
from ppo_mpi.tasks.evaluation import Evaluator, Result, Rules, Watch, evaluate
from ppo_mpi.tasks.gym.adapters import as_factory, is_native_cartpole
from ppo_mpi.tasks.gym.evaluator import stored_env_evaluator
from ppo_mpi.tasks.gym.held_out import held_out_config
from ppo_mpi.tasks.policy_file import StoredPolicy, is_text_run
from ppo_mpi.tools.interval import mean_interval
from ppo_mpi.tools.video import DEFAULT_FPS, check_video, video_writer, without_display

_EPISODES, _MAX_EPISODES = 20, 10**6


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
    training_env: bool = False,
    wrappers: Sequence[Named] | None = None,
    env_restarts: int = 0,
    model: Named | None = None,
    distribution: Named | None = None,
    opponent: Named | os.PathLike[str] | None = None,
    prompts: str | os.PathLike[str] | None = None,
    reward: Named | Sequence[Named] | None = None,
    start: bool = False,
    calls: bool = True,
    trust: bool = False,
    comm: Any = None,
) -> dict[str, Any]:
    """Play whole episodes with a run's policy, and return what `evaluate --json` prints.

    Collective over `comm`, with the same result on any rank count. `env`, `wrappers`, `model` and
    `distribution` replace the run's own, and `env_kwargs` are laid over its own. With several
    agents, the run takes each side in turn against `opponent`, or the one that it trained against.

    There are 20 episodes by default. A text run completes each of its held-out `prompts` once, or
    the first `episodes` of them; with `start`, by the model that it started from.

    A run with `eval_env` or `eval_env_kwargs` plays that task, unless `training_env` is set. With
    `calls`, any other gets the `call_envs` calls that training had made by then.
    `trust` allows the code that another user's run names.
    """
    for_envs: dict[str, Any] = {"env": env, "env_kwargs": env_kwargs, "wrappers": wrappers}
    for_envs |= {"env_restarts": env_restarts, "model": model, "distribution": distribution}
    world, run = World(comm), Path(path)
    with (
        Console(world.is_root),
        world.sharing_memory(),
        Watchdog(world).watching(DEFAULT_TIMEOUT if world.size > 1 else None),
        ExitStack() as resources,
    ):
        rules = world.together(lambda: _rules(episodes, seed, max_steps, stochastic))
        facts: dict[str, Any] = {"seed": rules.seed, "stochastic": rules.stochastic}
        evaluator: Evaluator
        if world.broadcast(is_text_run(run)):
            from ppo_mpi.tasks.text.evaluator import stored_text_evaluator

            unused = for_envs | {"video": video, "opponent": opponent, "training_env": training_env}
            world.together(lambda: _refuse(unused, "a text run"))
            world.together(lambda: _refuse({"best": best and start}, "the starting model"))
            which = "start" if start else "best" if best else "latest"
            typed = {"eval_prompts": prompts, "reward": reward, "max_new_tokens": max_steps}
            given = {name: value for name, value in typed.items() if value is not None}
            evaluator = resources.enter_context(
                stored_text_evaluator(run, which, given, episodes, rules, world, trust)
            )
        else:
            unused = {"prompts": prompts, "reward": reward, "start": start}
            world.together(lambda: _refuse(unused, "a policy for an environment"))
            if video is not None:
                world.on_root(lambda: check_video(Path(video)))
                resources.enter_context(without_display())
            # Read once: a live run may replace the file between two ranks' reads.
            stored = world.from_root(lambda: StoredPolicy.read(run, best, trust))
            first = stored.members[0]
            spec, held_out = world.together(lambda: _spec(first, training_env, **for_envs))
            if calls and not held_out:
                rules = rules._replace(calls=world.together(lambda: _calls(stored)))
            facts = {"env": name_of(spec.config.env)} | facts
            facts |= {"held_out": True} if held_out else {}
            resources.enter_context(compute_threads(1))
            opened: AbstractContextManager[Any]
            if stored.agents or opponent is not None:
                opened = stored_agents_evaluator(stored, spec.config, opponent, rules, world)
            elif spec.config.vector == "tensors":
                from ppo_mpi.tasks.tensors.evaluator import stored_simulator_evaluator

                opened = stored_simulator_evaluator(stored, spec, rules, world)
            else:
                opened = stored_env_evaluator(stored, spec, run, rules, world)
            in_env: Any = resources.enter_context(opened)
            evaluator = in_env
            resources.enter_context(compute_threads(1))  # for the libraries that came with it
            if video is not None:
                world.on_root(lambda: in_env.record(partial(_video, Path(video))))
        results = evaluate(evaluator, world)
        own = world.together(lambda: evaluator.figures(results))
    return hidden(facts) | _figures(results) | own


def _calls(stored: StoredPolicy) -> Sequence[Call]:
    if stored.calls and stored.origin:
        stored.origin.check({"calls": stored.calls})
        check_secrets({"call_envs": stored.calls})
        names = ", ".join(dict.fromkeys(name for name, _ in stored.calls))
        log.info(f"The environments get training's calls of {names}; --no-calls leaves them out.")
    return stored.calls


def _figures(results: list[Result]) -> dict[str, Any]:
    returns, lengths = [r.total for r in results], [r.length for r in results]
    interval = mean_interval(returns)
    return {
        "episodes": len(results),
        "mean_return": float(np.mean(returns)),
        "interval": interval and list(interval),
        "std_return": float(np.std(returns, ddof=1)) if interval else None,
        "mean_length": float(np.mean(lengths)),
        "unfinished": sum(not result.ended for result in results),
        "returns": returns,
        "lengths": lengths,
    }


def _refuse(arguments: dict[str, Any], subject: str) -> None:
    for name in (name for name, value in arguments.items() if value):
        raise UsageError(f"{name} does not apply to {subject}. Leave it out.")


def _rules(episodes: Any, seed: Any, max_steps: Any, stochastic: bool) -> Rules:
    episodes = _EPISODES if episodes is None else episodes
    max_steps = Config.eval_max_steps if max_steps is None else max_steps
    for name, value, low, high in (
        ("episodes", episodes, 1, _MAX_EPISODES),
        ("max_steps", max_steps, 1, 10**15),
        ("seed", seed, 0, 2**63 - 1),
    ):
        if not isinstance(value, (int, np.integer)) or not low <= value <= high:
            raise UsageError(f"{name}={value!r} must be a whole number from {low} to {high:,}.")
    # A purpose of its own keeps these apart from the seeds that trained and picked the policy.
    return Rules(episodes, int(seed), max_steps, bool(stochastic), purpose="test")


def _spec(
    stored: StoredPolicy, training_env: bool, env: Any, env_kwargs: Any, **given: Any
) -> tuple[ModelSpec, bool]:
    """With the task to play as its env; and whether that is the run's held-out one."""
    env, trained = as_factory(env), stored.model_spec(**given).config
    held_out = is_held_out(trained) and not training_env
    # A stored eval_env that is not made need not be trusted.
    if training_env:
        given |= {"eval_env": "none", "eval_env_kwargs": {}}
    elif env and held_out:
        given |= {"eval_env": env, "eval_env_kwargs": for_evaluation(trained).env_kwargs}
    spec = stored.model_spec(with_env=True, env=env, **given)
    config = held_out_config(spec.config)
    if is_placeholder(config.env):
        option = "eval_env" if spec.config.eval_env else "env"
        other = ", or pass --training-env" if spec.config.eval_env else ""
        raise UsageError(
            f"This run's {option} is {config.env}, which cannot be imported by name. "
            f"Name it with --env module:factory{other}."
        )
    if env_kwargs:
        more = read_options({"env_kwargs": env_kwargs})["env_kwargs"]
        config = replace(config, env_kwargs=config.env_kwargs | more)
    check_secrets(storable(config))
    # The vector CartPole was picked for its speed, which it lacks with one environment.
    registered = gym.registry.get(config.env) if isinstance(config.env, str) else None
    if config.vector not in ("envpool", "tensors") and (env or is_native_cartpole(registered)):
        config = replace(config, vector="auto")
    return replace(spec, config=config), held_out


@contextmanager
def _video(path: Path, fps: float | None) -> Iterator[Watch]:
    with video_writer(path, float(fps or DEFAULT_FPS)) as add:
        try:
            yield add
        except NotImplementedError:  # from render(), and refused as one that returns no picture
            add(None)
        except gym.error.DependencyNotInstalled:
            import_extra("pygame", "viz", spelled("--video"))
            raise
