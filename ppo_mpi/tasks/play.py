"""Play whole episodes with a policy that does not learn."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.streams import borrowed_global_generators, stream
from ppo_mpi.config.options import Config
from ppo_mpi.nets.backend import Actor
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.source import EnvSource

# A deterministic policy can go round in circles forever where there is no time limit.
MAX_EPISODE_STEPS = Config.eval_max_steps


class Rules(NamedTuple):
    stochastic: bool = False
    max_steps: int = MAX_EPISODE_STEPS


_USUAL = Rules()


class Played(NamedTuple):
    total: float
    length: int
    ended: bool


def play_episodes(
    source: EnvSource,
    actor: Actor,
    seeds: Seeds,
    count: int,
    world: World,
    rules: Rules = _USUAL,
) -> list[Played]:
    """Collective. Episode i has seed i and is played to its end, on whichever rank.

    So the result is the same on any rank count, and short episodes are no likelier to be counted.
    """
    size = source.size_to_play()
    firsts = range(0, count, size)
    # `shards_of` deals any count out in order, so the ranks' lists join in episode order.
    own = [firsts[turn] for turn in world.shards_of(len(firsts))]
    played = [e for first in own for e in play_group(source, actor, seeds, first, world, rules)]
    return world.allgather_shards(played)[:count]


def play_group(
    source: EnvSource,
    actor: Actor,
    seeds: Seeds,
    first: int,
    world: World,
    rules: Rules = _USUAL,
    watch: Callable[[np.ndarray | None], None] | None = None,
) -> list[Played]:
    """Episode `first`; where a vector environment has a fixed size, one for each of its members.

    `watch` gets a picture before each step. An episode whose environment fails begins again.
    """
    size, key = source.size_to_play(), seeds.of(first)
    memory, rng = actor.initial_memory(size), stream(key, "played actions")
    totals, began, played = [0.0] * size, [0] * size, dict[int, Played]()
    with (
        borrowed_global_generators(key),
        closing(source.group(range(first, first + size), seeds)) as envs,
    ):
        for step in range(1, rules.max_steps + 1):
            if watch:
                watch(envs.render())
            noise = source.codecs.action.noise(rng, 1, size)[0] if rules.stochastic else None
            action, _, _, memory = actor.act(envs.obs, noise, memory, key + step)
            rewards, endings, _ = envs.step(action)
            totals = [total + float(reward) for total, reward in zip(totals, rewards, strict=True)]
            world.pulse.beats += 1
            for ending in endings:
                at = ending.env
                if ending.game_over:
                    played.setdefault(at, Played(totals[at], step - began[at], True))
                elif ending.is_failure:
                    totals[at], began[at] = 0.0, step
                if memory is not None:
                    memory[at] = 0
            if len(played) == size:
                break
    return [played.get(at, Played(totals[at], step - began[at], False)) for at in range(size)]


def mean_return(episodes: list[Played], rules: Rules) -> float:
    """Of an evaluation during training."""
    if not all(episode.ended for episode in episodes):
        log.warning(
            f"An evaluation episode did not end in {rules.max_steps:,} steps, and was cut off "
            "with its return so far. Give the environment a time limit, or set "
            "--eval-max-steps."
        )
    return sum(episode.total for episode in episodes) / len(episodes)
