"""Play one seed in spare games, to see whether it repeats, and whether the games share state."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count, islice
from time import perf_counter
from typing import Any

from ppo_mpi.base.messages import log
from ppo_mpi.base.streams import stream
from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.agents.games import Game
from ppo_mpi.tasks.agents.roster import Roster, Sight
from ppo_mpi.tasks.gym.checks import CHECKED_STEPS
from ppo_mpi.tasks.gym.source import SHARED, UNSEEDED

# With check_env=auto, a game that needs longer to be made and played is not played again.
_TOO_SLOW = 0.1


def try_seeding(make: Callable[[int], Game], roster: Roster, seed: int, is_hurried: bool) -> None:
    def course() -> Iterator[Any]:
        made.callback((game := make(seed)).close, quietly=True)
        return _course(game, roster, seed)

    with ExitStack() as made:
        try:
            began, first, expected = perf_counter(), course(), []
            for seen in islice(first, CHECKED_STEPS):
                expected.append(seen)
                if is_hurried and perf_counter() - began > _TOO_SLOW:
                    break
            if len(expected) < 2:
                return
            # The first game takes a step between any two of the second's.
            if all(a == b for a, b, _ in zip(expected, course(), first, strict=False)):
                return
            is_shared = all(a == b for a, b in zip(expected, course(), strict=False))
        except Exception:  # training meets such a failure itself, and says where
            return
    if is_shared:
        raise UsageError(SHARED)
    log.warning(UNSEEDED)


def _course(game: Game, roster: Roster, seed: int) -> Iterator[Any]:
    """What follows from random legal moves, episode after episode."""
    rng = stream(seed, "trial actions")
    for episode in count(seed):
        game.reset(episode)
        yield roster.digest(game)
        while game.acting:
            actions = {}
            for agent, seen in game.acting.items():
                policy = roster.policy_of[agent]
                mask = roster.encode_to_play(policy, [Sight(game, agent, seen)]).get("mask")
                actions[agent] = roster.random_action(policy, mask, rng)
            yield game.step(actions).rewards, roster.digest(game)
