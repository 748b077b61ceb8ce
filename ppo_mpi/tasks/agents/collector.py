"""Play one shard's games, and give each policy a rollout of its own agents' moves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mpi.base import streams
from ppo_mpi.base.messages import log
from ppo_mpi.base.moments import Moments
from ppo_mpi.base.streams import KEY_STRIDE, stream
from ppo_mpi.base.trees import tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.learn.hooks import RolloutHooks
from ppo_mpi.learn.rollout import Rollout, envs_of
from ppo_mpi.learn.state import Call, Episode, RunState, info_values
from ppo_mpi.nets.backend import Acted, Actor
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.agents.games import Game, Outcome, Seen
from ppo_mpi.tasks.agents.match import LIVE, Match
from ppo_mpi.tasks.agents.roster import OpponentPool, Roster, Sight
from ppo_mpi.tasks.agents.tracks import After, Tracks
from ppo_mpi.tasks.gym.group import Seeds

AGAINST_POOL = "return_against_pool"
# A game's position in the shard, and one of its agents.
Seat = tuple[int, int]


@dataclass(frozen=True)
class Table:
    """What all of a rank's shards play with."""

    config: Config
    state: RunState
    roster: Roster
    actors: Mapping[str, Actor]
    hooks: Mapping[str, RolloutHooks]
    pool: OpponentPool
    make_game: Callable[[], Game]
    pulse: Pulse


class AgentsCollector:
    def __init__(self, table: Table, shard: int) -> None:
        self.shards, self._table, self._roster = range(shard, shard + 1), table, table.roster
        config, generation = table.config, table.state.generation
        self._rng = stream(config.seed, "actions", generation, shard)
        self._seeds = Seeds(config.seed, "env", generation)
        self._tracks = {
            name: Tracks(spec, table.actors[name]) for name, spec in self._roster.specs.items()
        }
        self._matches: list[Match] = []
        self._calls: list[Call] = []
        # Steps taken by each game. An episode is numbered by the one at which it begins.
        self._clock = 0

    def collect(self, num_envs: int, steps: int) -> list[Rollout]:
        """One for each policy. The first one's report also counts the steps and the episodes."""
        table = self._table
        self._resize(envs_of(self.shards, table.config.shards, num_envs))
        generators = streams.global_generators() if table.state.iteration <= 4 else {}
        key, in_env = int(self._rng.integers(2**62)), 0.0
        episodes: list[Episode] = []
        for t in range(steps):
            moves = self._choose(key + t)
            self._clock += 1
            for position, match in enumerate(self._matches):
                began = perf_counter()
                outcome = match.step(moves[position])
                in_env += perf_counter() - began
                self._credit(position, outcome)
                if not match.game.acting:
                    episodes.append(self._episode(t, match))
                    began = perf_counter()
                    self._begin(match)
                    in_env += perf_counter() - began
            table.pulse.beats += 1
        for name in streams.generators_used_since(generators) if generators else ():
            log.warning(streams.WARNING.format(name))

        # Whoever is to act now has earned all that their last move will.
        for policy, seats in self._acting().items():
            tracks = self._tracks[policy]
            if due := [seat for seat in seats if tracks.is_open(self._track(seat))]:
                seen = [self._matches[position].game.acting[agent] for position, agent in due]
                tracks.close(list(map(self._track, due)), self._after(policy, due, seen))
        rollouts = [self._rollout(policy, key + steps) for policy in self._tracks]
        counts = {"env_steps": steps * len(self._matches), "episodes": episodes}
        rollouts[0].report = rollouts[0].report._replace(**counts)  # type: ignore[arg-type]
        rollouts[0].seconds_in_env = in_env
        return rollouts

    def call(self, call: Call) -> None:
        for match in self._matches:
            match.call(call)
        self._calls.append(call)

    def state_dicts(self) -> list[dict[str, Any]]:
        state = {
            "matches": {match.index: match.state_dict() for match in self._matches},
            "tracks": {policy: tracks.state_dict() for policy, tracks in self._tracks.items()},
        }
        return [
            state
            | {"rng": self._rng.bit_generator.state, "clock": self._clock, "calls": self._calls}
        ]

    def load_state_dicts(self, states: Sequence[dict[str, Any]]) -> None:
        (state,) = states
        self._rng.bit_generator.state, self._clock = state["rng"], state["clock"]
        self._calls = state["calls"]
        for policy, tracks in self._tracks.items():
            tracks.load_state_dict(state["tracks"][policy])
        for position, (index, saved) in enumerate(state["matches"].items()):
            match = self._add_match(index)
            if reason := match.load_state_dict(saved):
                log.warning(
                    f"An environment cannot be restored, because {reason}. "
                    "It begins a new episode, so this resume is not exact."
                )
                self._forget(range(position, position + 1))
                self._begin(match)

    def close(self) -> None:
        while self._matches:
            self._matches.pop().game.env.close()

    def _resize(self, indices: list[int]) -> None:
        self._forget(range(len(indices), len(self._matches)))
        while len(self._matches) > len(indices):
            self._matches.pop().game.env.close()
        for index in indices[len(self._matches) :]:
            match = self._add_match(index)
            for call in self._calls:
                match.call(call)
            self._begin(match)

    def _add_match(self, index: int) -> Match:
        self._matches.append(Match(self._table.make_game(), index, self._roster, self._seeds))
        return self._matches[-1]

    def _forget(self, positions: range) -> None:
        for tracks in self._tracks.values() if positions else ():
            tracks.forget(lambda track: track // len(self._roster.names) in positions)

    def _begin(self, match: Match) -> None:
        players, rng, share = (
            [LIVE] * len(self._roster.names),
            self._rng,
            self._table.config.self_play,
        )
        if share and rng.random() < share:
            sides, slot = self._roster.sides, int(rng.integers(len(self._table.pool)))
            side = sides[rng.integers(len(sides))]
            players = [LIVE if agent in side else slot for agent in range(len(players))]
        match.begin(self._clock, players)

    def _track(self, seat: Seat) -> int:
        return seat[0] * len(self._roster.names) + seat[1]

    def _acting(self) -> dict[str, list[Seat]]:
        seats: dict[str, list[Seat]] = {}
        for position, match in enumerate(self._matches):
            for agent in match.game.acting:
                seats.setdefault(self._roster.policy_of[agent], []).append((position, agent))
        return seats

    def _choose(self, key: int) -> list[dict[int, tuple[Any, list[float]]]]:
        """Each game's moves. Those of the live policies go into their tracks."""
        matches, table = self._matches, self._table
        moves: list[dict[int, tuple[Any, list[float]]]] = [{} for _ in matches]
        for policy, seats in self._acting().items():
            codec = self._roster.specs[policy].codecs.action
            sights = [Sight(matches[p].game, a, matches[p].game.acting[a]) for p, a in seats]
            inputs = (
                self._roster.encode(policy, sights),
                codec.noise(self._rng, 1, len(seats))[0],
                self._memory(policy, seats),
            )
            players = np.array([matches[position].players[agent] for position, agent in seats])
            action = np.empty((len(seats), codec.width), np.float32)
            for player in sorted(set(players.tolist())):
                rows = (players == player).nonzero()[0]
                own = [seats[row] for row in rows.tolist()]
                obs, noise, memory = (
                    inputs if len(own) == len(seats) else tree_map(itemgetter(rows), inputs)
                )
                actor = table.actors[policy] if player == LIVE else table.pool.actor(player, policy)
                key += KEY_STRIDE  # or networks that draw from it would all explore alike
                acted = actor.act(obs, noise, tree_map(np.copy, memory), key)
                action[rows] = acted.action
                self._remember(own, acted)
                if player == LIVE:
                    self._tracks[policy].add(list(map(self._track, own)), obs, memory, acted)
            for (position, agent), *move in zip(
                seats, codec.decode_each(action), action.tolist(), strict=True
            ):
                moves[position][agent] = move[0], move[1]
        return moves

    def _memory(self, policy: str, seats: list[Seat]) -> np.ndarray | None:
        memory = self._table.actors[policy].initial_memory(len(seats))
        if memory is not None:
            for row, (position, agent) in enumerate(seats):
                memory[row] = self._matches[position].memory.get(agent, 0)
        return memory

    def _remember(self, seats: list[Seat], acted: Acted) -> None:
        if acted.memory is not None:
            for (position, agent), memory in zip(seats, acted.memory, strict=True):
                self._matches[position].memory[agent] = memory

    def _after(self, policy: str, seats: list[Seat], seen: list[Seen]) -> After:
        sights = [Sight(self._matches[p].game, a, s) for (p, a), s in zip(seats, seen, strict=True)]
        return After(self._roster.encode(policy, sights, to_act=False), self._memory(policy, seats))

    def _credit(self, position: int, outcome: Outcome) -> None:
        policy_of = self._roster.policy_of
        for agent, reward in outcome.rewards.items():
            if reward:
                self._tracks[policy_of[agent]].earn(self._track((position, agent)), reward)
        for agent, (terminated, last) in outcome.left.items():
            seat, tracks = (position, agent), self._tracks[policy_of[agent]]
            if tracks.is_open(self._track(seat)):
                after = None if last.obs is None else self._after(policy_of[agent], [seat], [last])
                tracks.end(self._track(seat), terminated, after)
            self._matches[position].memory.pop(agent, None)
            self._matches[position].earned.setdefault(agent, 0.0)

    def _episode(self, t: int, match: Match) -> Episode:
        earned, table = match.earned, self._table
        live = {agent: total for agent, total in earned.items() if match.players[agent] == LIVE}
        values = {return_column(self._roster.names[agent]): total for agent, total in live.items()}
        if live and len(set(match.players)) > 1:
            values[AGAINST_POOL] = sum(live.values()) / len(live)
        values |= info_values(match.info, table.config.info_keys)
        return t, match.index, sum(earned.values()) / len(earned), match.length, values

    def _rollout(self, policy: str, key: int) -> Rollout:
        table, tracks = self._table, self._tracks[policy]
        rollout, own = tracks.rollout(key)
        rollout.policy = policy
        table.hooks[policy].finish(rollout, self.shards[0])
        scales = table.config.normalize_reward
        returns = tracks.returns(rollout, own, table.state.plan.gamma) if scales else Moments()
        rollout.report = rollout.report._replace(returns=returns)
        return rollout


def return_column(agent: str) -> str:
    return f"episode_return/{agent}"
