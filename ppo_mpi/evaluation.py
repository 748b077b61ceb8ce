"""Play whole episodes with the most likely action."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ppo_mpi.backends.interface import Backend
from ppo_mpi.envs.group import Seeds
from ppo_mpi.envs.source import EnvSource
from ppo_mpi.parallel.world import World

# A deterministic policy can go round in circles forever where there is no time limit.
MAX_EPISODE_STEPS = 108_000


class Played(NamedTuple):
    total: float
    length: int
    ended: bool


def play_episodes(
    source: EnvSource, backend: Backend, seeds: Seeds, count: int, world: World
) -> list[Played]:
    """Collective. Episode i has seed i and is played to its end, on whichever rank.

    So the result is the same on any rank count, and short episodes are no likelier to be counted.
    """
    # `shards_of` deals any count out in order, so the ranks' lists join in episode order.
    own = [play_episode(source, backend, seeds, i, world) for i in world.shards_of(count)]
    return world.allgather_shards(own)


def play_episode(
    source: EnvSource,
    backend: Backend,
    seeds: Seeds,
    index: int,
    world: World,
    watch: Callable[[np.ndarray | None], None] | None = None,
) -> Played:
    """`watch` gets a picture before each step."""
    total, memory, key = 0.0, backend.initial_memory(1), seeds.of(index)
    with closing(source.group([index], seeds)) as envs:
        for length in range(1, MAX_EPISODE_STEPS + 1):
            if watch:
                watch(envs.render())
            action, _, _, memory = backend.act(envs.obs, None, memory, key + length)
            reward, endings, _ = envs.step(action)
            total += float(reward[0])
            world.pulse.beats += 1
            if endings and endings[0].game_over:
                return Played(total, length, True)
            if endings:
                memory = backend.initial_memory(1)
    return Played(total, MAX_EPISODE_STEPS, False)
