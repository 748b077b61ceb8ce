"""Play whole episodes of a game with policies that do not learn."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ppo_mpi.base.streams import KEY_STRIDE, borrowed_global_generators, stream
from ppo_mpi.nets.actions import ActionCodec
from ppo_mpi.nets.backend import Actor
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.agents.games import Game
from ppo_mpi.tasks.agents.roster import Roster, Sight
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.play import Played, Rules


class Team(NamedTuple):
    """An actor for each of the roster's policies. With none, every move is a random legal one."""

    roster: Roster
    actors: Mapping[str, Actor] | None


class GamePlayed(NamedTuple):
    # The return of each agent that took part, and the agents that the scored team played.
    returns: dict[int, float]
    own: list[int]
    length: int
    ended: bool

    @property
    def played(self) -> Played:
        return Played(self.mean(self.own), self.length, self.ended)

    def mean(self, agents: list[int]) -> float:
        present = [self.returns[agent] for agent in agents if agent in self.returns]
        return sum(present) / max(1, len(present))


class Contest(NamedTuple):
    make_game: Callable[[], Game]
    team: Team
    # With an opponent, the team takes each side in turn.
    opponent: Team | None
    seeds: Seeds
    rules: Rules

    def play_all(self, count: int, world: World) -> list[GamePlayed]:
        """Collective. Episode i has seed i, on whichever rank."""
        return world.allgather_shards([self.play(index, world) for index in world.shards_of(count)])

    def play(
        self, index: int, world: World, watch: Callable[[np.ndarray | None], None] | None = None
    ) -> GamePlayed:
        """`watch` gets a picture before each step, and one at the end."""
        key, sides = self.seeds.of(index), self.team.roster.sides
        own = (
            sides[index % len(sides)] if self.opponent else list(range(len(self.team.roster.names)))
        )
        rng, length = stream(key, "played actions"), 0
        returns: dict[int, float] = {}
        memory: dict[int, np.ndarray | None] = {}
        with borrowed_global_generators(key), closing((game := self.make_game()).env):
            game.reset(key)
            while game.acting and length < self.rules.max_steps:
                if watch:
                    watch(game.env.render())
                actions, length = {}, length + 1
                for agent, seen in game.acting.items():
                    roster, actors = (
                        self.team if agent in own or not self.opponent else self.opponent
                    )
                    policy = roster.policy_of[agent]
                    obs = roster.encode_to_play(policy, Sight(game, agent, seen))
                    codec = roster.specs[policy].codecs.action
                    if actors is None:
                        action = _random_action(codec, obs.get("mask"), rng)
                    else:
                        noise = codec.noise(rng, 1, 1)[0] if self.rules.stochastic else None
                        before = memory.get(agent, actors[policy].initial_memory(1))
                        action, _, _, memory[agent] = actors[policy].act(
                            obs, noise, before, key + length + agent * KEY_STRIDE
                        )
                    actions[agent] = codec.decode_each(action)[0]
                    returns.setdefault(agent, 0.0)
                outcome = game.step(actions)
                for agent, reward in outcome.rewards.items():
                    returns[agent] = returns.get(agent, 0.0) + reward
                memory = {
                    agent: kept for agent, kept in memory.items() if agent not in outcome.left
                }
                world.pulse.beats += 1
            if watch:
                watch(game.env.render())
            return GamePlayed(returns, own, length, not game.acting)


def _random_action(
    codec: ActionCodec, mask: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Uniform over the legal choices, and between the bounds."""
    legal = np.ones(codec.logits, bool) if mask is None else mask[0]
    choices = np.split(legal, np.cumsum(codec.sizes))[:-1]
    picked = [rng.choice(choice.nonzero()[0]) for choice in choices]
    values = rng.uniform(-1, 1, codec.continuous)
    return np.array([[*picked, *(np.arctanh(values) if codec.squashed else values)]], np.float32)
