"""Play whole episodes with a policy that does not learn."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ppo_mpi.backends.interface import Actor
from ppo_mpi.envs.group import Seeds
from ppo_mpi.envs.source import EnvSource
from ppo_mpi.functional.streams import borrowed_global_generators, stream
from ppo_mpi.parallel.world import World

# A deterministic policy can go round in circles forever where there is no time limit.
MAX_EPISODE_STEPS = 108_000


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
    # `shards_of` deals any count out in order, so the ranks' lists join in episode order.
    own = [play_episode(source, actor, seeds, i, world, rules) for i in world.shards_of(count)]
    return world.allgather_shards(own)


def play_episode(
    source: EnvSource,
    actor: Actor,
    seeds: Seeds,
    index: int,
    world: World,
    rules: Rules = _USUAL,
    watch: Callable[[np.ndarray | None], None] | None = None,
) -> Played:
    """`watch` gets a picture before each step."""
    total, memory, key = 0.0, actor.initial_memory(1), seeds.of(index)
    rng = stream(key, "played actions") if rules.stochastic else None
    with borrowed_global_generators(key), closing(source.group([index], seeds)) as envs:
        for length in range(1, rules.max_steps + 1):
            if watch:
                watch(envs.render())
            noise = source.codecs.action.noise(rng, 1, 1)[0] if rng else None
            action, _, _, memory = actor.act(envs.obs, noise, memory, key + length)
            reward, endings, _ = envs.step(action)
            total += float(reward[0])
            world.pulse.beats += 1
            if endings and endings[0].game_over:
                return Played(total, length, True)
            if endings:
                memory = actor.initial_memory(1)
    return Played(total, rules.max_steps, False)
