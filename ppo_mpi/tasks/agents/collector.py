"""Play one shard's games, and give each policy a rollout of its own agents' moves.

Each agent of each game has a track. A move is open until its agent acts again or leaves, and earns
all reward until then. One that is still open when a rollout ends is carried into the next.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.moments import Moments
from ppo_mpi.base.streams import KEY_STRIDE, stream
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import row_samples
from ppo_mpi.learn.hooks import RolloutHooks
from ppo_mpi.learn.infos import Numbers, laid_out
from ppo_mpi.learn.rollout import (
    NOT_RESTORED,
    Report,
    Rollout,
    Tails,
    Tracks,
    build_rollouts,
    envs_of,
)
from ppo_mpi.learn.state import Call, Episode, RunState
from ppo_mpi.nets.backend import Acted, Backend
from ppo_mpi.nets.codecs import Observations
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.agents.games import BadValue, Game, Outcome, Seen
from ppo_mpi.tasks.agents.match import Chosen, Match
from ppo_mpi.tasks.agents.opponents import LIVE, Opponents
from ppo_mpi.tasks.agents.players import Memory, Networks, Turn, stacked, values_of
from ppo_mpi.tasks.agents.roster import Roster, Sight
from ppo_mpi.tasks.gym.checks import Scales, scales_of
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.restarts import Failures, Restart

# One agent of one game.
Seat = tuple[Match, int]
T = TypeVar("T")


@dataclass(frozen=True)
class Table:
    """What all of a rank's shards play with."""

    config: Config
    state: RunState
    roster: Roster
    actors: Mapping[str, Backend]
    hooks: Mapping[str, RolloutHooks]
    opponents: Opponents
    make_game: Callable[[int], Game]
    pulse: Pulse
    report: Callable[[Restart], None]


class After(NamedTuple):
    """What agents saw after their moves, and the memory that they had then."""

    obs: Observations
    memory: np.ndarray | None


class AgentsCollector:
    def __init__(self, table: Table, shard: int) -> None:
        self.shards, self._table, self._roster = range(shard, shard + 1), table, table.roster
        config, generation = table.config, table.state.generation
        self._rng = stream(config.seed, "actions", generation, shard)
        self._seeds = Seeds(config.seed, "env", generation)
        self._moves = {policy: Moves(table, policy) for policy in self._roster.specs}
        self._live = Networks(table.actors)
        self._matches: list[Match] = []
        # Steps taken by each game. An episode is numbered by the one at which it begins.
        self._clock = 0
        self.failures = Failures(config.env_restarts, table.report)
        # The env steps of the present rollout, without those that failed.
        self._steps = 0
        # By policy: of the first shard's latest rollout, now and then.
        self.scales: dict[str, tuple[Scales, Moments]] = {}

    def collect(self, num_envs: int, steps: int) -> list[Rollout]:
        """One for each policy. The first one's report also counts the steps and the episodes."""
        table = self._table
        self._resize(envs_of(self.shards, table.config.shards, num_envs))
        key, in_env = int(self._rng.integers(2**62)), 0.0
        episodes: list[Episode] = []
        self._steps = 0
        for t in range(steps):
            chosen = self._choose(key + t)
            self._clock += 1
            for match in self._matches:
                try:
                    began = perf_counter()
                    outcome = match.step(chosen[match])
                    in_env += perf_counter() - began
                    self._credit(match, outcome)
                    self._steps += 1
                    if not match.game.acting:
                        episodes += filter(None, [match.episode(t)])
                        began = perf_counter()
                        self._begin(match)
                        in_env += perf_counter() - began
                except Exception as error:
                    self._restart(match, error)
            table.pulse.beats += 1

        if table.config.env_restarts:  # what the last step showed has not been read yet
            self._read(lambda: [self._roster.digest(match.game) for match in self._matches])
        # Whoever is to act now has earned all that their last move will.
        for policy, seats in self._acting().items():
            moves = self._moves[policy]
            if due := [(m, agent) for m, agent in seats if moves.is_open(m.tracks[agent])]:
                seen = [match.game.acting[agent] for match, agent in due]
                moves.close(_tracks_of(due), self._after(policy, due, seen))
        report = Report(self._steps, episodes)
        first, *others = self._moves.values()
        rollouts = [
            first.take_rollout(self.shards, key + steps, report, in_env),
            *(moves.take_rollout(self.shards, key + steps, Report(0, []), 0.0) for moves in others),
        ]
        is_due = table.state.iteration <= 4 or table.state.iteration % 64 == 0
        looked_at = rollouts if is_due and not self.shards.start else []
        self.scales = {r.policy: (scales_of(r.steps), r.report.observations) for r in looked_at}
        return rollouts

    def call(self, call: Call) -> None:
        for match in self._matches:
            match.call(call)

    def state_dicts(self) -> list[dict[str, Any]]:
        matches = {match.index: match.state_dict() for match in self._matches}
        tracks = {policy: moves.state_dict() for policy, moves in self._moves.items()}
        own = {"rng": self._rng.bit_generator.state, "clock": self._clock}
        own |= {"failures": self.failures.recent}
        return [{"matches": matches, "tracks": tracks, **own, "calls": self._table.state.calls}]

    def load_state_dicts(self, states: Sequence[dict[str, Any]]) -> None:
        (state,) = states
        self._rng.bit_generator.state, self._clock = state["rng"], state["clock"]
        self.failures.recent = list(state.get("failures", []))
        for policy, moves in self._moves.items():
            moves.load_state_dict(state["tracks"][policy])
        for index, saved in state["matches"].items():
            seed = saved["unsaved"]["seed"] if "unsaved" in saved else self._seeds.of(index)
            position = len(self._matches)
            try:
                with self._table.make_game(seed).closed_on_failure() as game:
                    match = Match(game, index, position, self._roster, self._seeds)
                    if reason := match.load_state_dict(saved):
                        self._begin(match)
            except Exception as error:  # it may be left in any state, so another takes its place
                match, reason = self._new_match(index, position), f"restoring it raised {error!r}"
            self._matches.append(match)
            if reason:
                log.warning(NOT_RESTORED.format(reason))
                self._forget([match])

    def close(self, quietly: bool) -> None:
        while self._matches:
            self._matches.pop().game.close(quietly)

    def _resize(self, indices: list[int]) -> None:
        self._forget(self._matches[len(indices) :])
        while len(self._matches) > len(indices):
            self._matches.pop().game.close()
        for position in range(len(self._matches), len(indices)):
            self._matches.append(self._new_match(indices[position], position))

    def _new_match(self, index: int, position: int, failures: int = 0) -> Match:
        def begin(failures: int) -> Match:
            seed = self._seeds.after(failures).of(index, self._clock)
            with self._table.make_game(seed).closed_on_failure() as game:
                match = Match(game, index, position, self._roster, self._seeds)
                for call in self._table.state.calls:
                    match.call(call)
                self._begin(match, failures)
                return match

        return self.failures.retry(begin, index, self._clock, failures)

    def _restart(self, match: Match, error: Exception) -> None:
        """Raise `error`, or cut the episode and put a new game in its place."""
        failures = self.failures.admit(error, match.index, self._clock)
        match.game.close(quietly=True)
        for moves in self._moves.values():
            moves.cut(match.tracks)
        position = self._matches.index(match)
        self._matches[position] = self._new_match(match.index, position, failures)

    def _read(self, encode: Callable[[], T]) -> T:
        """A game that shows a bad value to `encode` has failed in the step that led there."""
        while True:
            try:
                return encode()
            except BadValue as error:
                (match,) = [match for match in self._matches if match.game is error.game]
                self._restart(match, error)
                self._steps -= bool(self._steps and match.length)

    def _forget(self, matches: list[Match]) -> None:
        for moves in self._moves.values() if matches else ():
            moves.forget({track for match in matches for track in match.tracks})

    def _begin(self, match: Match, failures: int = 0) -> None:
        match.begin(self._clock, self._table.opponents.draw(self._roster, self._rng), failures)

    def _acting(self) -> dict[str, list[Seat]]:
        seats: dict[str, list[Seat]] = {}
        for match in self._matches:
            for agent in match.game.acting:
                seats.setdefault(self._roster.policy_of[agent], []).append((match, agent))
        return seats

    def _observed(self) -> list[tuple[str, list[Seat], Observations]]:
        return [
            (policy, seats, self._roster.encode(policy, _sights_of(seats)))
            for policy, seats in self._acting().items()
        ]

    def _choose(self, key: int) -> dict[Match, Chosen]:
        """Each game's moves, with a turn for each policy and player."""
        batches = self._read(self._observed)
        chosen: dict[Match, Chosen] = {match: {} for match in self._matches}
        for policy, seats, seen in batches:
            codec = self._roster.specs[policy].codecs.action
            inputs = seen, codec.noise(self._rng, 1, len(seats))[0]
            players = np.array([match.players[agent] for match, agent in seats])
            for player in sorted(set(players.tolist())):
                rows = (players == player).nonzero()[0]
                own = [seats[row] for row in rows.tolist()]
                obs, noise = (
                    inputs if len(own) == len(seats) else tree_map(itemgetter(rows), inputs)
                )
                key += KEY_STRIDE  # or networks that draw from it would all explore alike
                sights, memories = _sights_of(own), _memories_of(own)
                turn = Turn(self._roster, policy, sights, obs, memories, noise, key, self._rng)
                for (match, agent), move in zip(own, self._move(player, own, turn), strict=True):
                    chosen[match][agent] = move
        return chosen

    def _move(self, player: int, seats: list[Seat], turn: Turn) -> Iterable[tuple[Any, Any]]:
        """The entries of `Chosen`. Only the live policies' moves go into their tracks."""
        mover = self._live if player == LIVE else self._table.opponents.players[player]
        actions, memories, acted = mover.move(turn)
        if acted and player == LIVE:
            before = self._memory(turn.policy, seats)
            self._moves[turn.policy].add(_tracks_of(seats), turn.obs, before, acted)
        for (match, agent), after in zip(seats, memories, strict=True):
            if after is not None:
                match.memory[agent] = after
        rows = acted.action.tolist() if acted else [values_of(own, turn.codec) for own in actions]
        return zip(actions, rows, strict=True)

    def _memory(self, policy: str, seats: list[Seat]) -> Memory:
        return stacked(self._table.actors[policy], _memories_of(seats))

    def _after(self, policy: str, seats: list[Seat], seen: list[Seen]) -> After:
        sights = [Sight(m.game, agent, own) for (m, agent), own in zip(seats, seen, strict=True)]
        return After(self._roster.encode(policy, sights, to_act=False), self._memory(policy, seats))

    def _credit(self, match: Match, outcome: Outcome) -> None:
        policy_of = self._roster.policy_of
        afters = {  # first, since a step with a bad value must credit nothing
            agent: self._after(policy_of[agent], [(match, agent)], [last])
            for agent, (_, last) in outcome.left.items()
            if last.obs is not None and self._moves[policy_of[agent]].is_open(match.tracks[agent])
        }
        for agent, reward in outcome.rewards.items():
            if reward:
                self._moves[policy_of[agent]].earn(match.tracks[agent], reward)
        for agent, numbers in outcome.infos.items():
            self._moves[policy_of[agent]].note(match.tracks[agent], numbers)
        for agent, (terminated, _) in outcome.left.items():
            policy, track = policy_of[agent], match.tracks[agent]
            if self._moves[policy].is_open(track):
                self._moves[policy].end(track, terminated, afters.get(agent))
            match.memory.pop(agent, None)


def _tracks_of(seats: list[Seat]) -> list[int]:
    return [match.tracks[agent] for match, agent in seats]


def _sights_of(seats: list[Seat]) -> list[Sight]:
    return [Sight(match.game, agent, match.game.acting[agent]) for match, agent in seats]


def _memories_of(seats: list[Seat]) -> list[Memory]:
    return [match.memory.get(agent) for match, agent in seats]


class Moves:
    """One policy's moves in one shard, in the order in which they were made."""

    def __init__(self, table: Table, policy: str) -> None:
        self._table, self._policy, spec = table, policy, table.roster.specs[policy]
        codecs, actor = spec.codecs, table.actors[policy]
        obs = codecs.observation.encode_each([copy.deepcopy(codecs.observation.space).sample()])
        obs |= {"mask": np.ones((1, codecs.action.logits), bool)} if spec.masked else {}
        self._moves: list[Tree] = []
        # With an entry for each row of `_moves`.
        self._tracks: list[int] = []
        self._first: list[bool] = []
        self._rewards: list[float] = []
        # By row: the values of `step_info_keys`, for moves that gave any.
        self._infos: dict[int, Numbers] = {}
        # The row of each track's open move, and the tracks whose agent has moved in its episode.
        self._open: dict[int, int] = {}
        self._under_way: set[int] = set()
        # By row: whether the agent was terminated, for moves that it left after.
        self._ended: dict[int, bool] = {}
        self._after: list[tuple[list[int], After]] = []
        # The rows of moves that were open when their game failed.
        self._dropped: list[int] = []
        # Each track's running return.
        self._discounted: dict[int, float] = {}
        # An entry of no rows gives every field its shape, whether or not anyone moves.
        none = np.zeros(0, np.float32)
        acted = Acted(np.zeros((0, codecs.action.width), np.float32), none, none, None)
        self.add([], tree_map(lambda array: array[:0], obs), actor.initial_memory(0), acted)

    def add(
        self, tracks: list[int], obs: Observations, memory: np.ndarray | None, acted: Acted
    ) -> None:
        """`memory` is what the agents had before they moved."""
        self._moves.append({"obs": obs, **acted._asdict(), "memory": memory})
        self._open.update({track: row for row, track in enumerate(tracks, len(self._tracks))})
        self._tracks += tracks
        self._first += [track not in self._under_way for track in tracks]
        self._rewards += [0.0] * len(tracks)
        self._under_way.update(tracks)

    def is_open(self, track: int) -> bool:
        return track in self._open

    def earn(self, track: int, reward: float) -> None:
        """Before an agent's first move, there is nothing to credit."""
        if track in self._open:
            self._rewards[self._open[track]] += reward

    def note(self, track: int, numbers: Numbers) -> None:
        """The info that the track's latest move gave."""
        if numbers and track in self._open:
            self._infos[self._open[track]] = numbers

    def end(self, track: int, terminated: bool, after: After | None) -> None:
        self._ended[self._open[track]] = terminated
        self._under_way.remove(track)
        self.close([track], after)

    def close(self, tracks: list[int], after: After | None) -> None:
        """These tracks' open moves have earned all that they will."""
        rows = [self._open.pop(track) for track in tracks]
        if after:
            self._after.append((rows, after))

    def cut(self, tracks: range) -> None:
        """Their game has failed, so their open moves will have no outcome."""
        self._dropped += [self._open.pop(track) for track in tracks if track in self._open]
        self._under_way.difference_update(tracks)

    def forget(self, gone: set[int]) -> None:
        """Between rollouts: drop the tracks of games that are abandoned."""
        (moves,) = self._moves
        self._keep(moves, [row for row, track in enumerate(self._tracks) if track not in gone])
        self._under_way -= gone

    def take_rollout(self, shards: range, key: int, report: Report, in_env: float) -> Rollout:
        """Of the closed moves, laid out by track. `in_env` is in seconds."""
        table, policy = self._table, self._policy
        moves = tree_map(lambda *parts: np.concatenate(parts), *self._moves)
        carried = sorted(self._open.values())
        self._link_to(moves, carried + self._dropped)
        closed = np.ones(len(self._tracks), bool)
        closed[carried + self._dropped] = False
        chunk = row_samples(table.config)
        names, places, length = _laid_out(np.array(self._tracks, np.int64), closed, chunk)
        count = max(1, len(names))  # a track of padding stands in for none

        def spread(field: np.ndarray) -> np.ndarray:
            padded = np.zeros((count * length, *field.shape[1:]), field.dtype)
            padded[places[closed]] = field[closed]
            return padded.reshape(count, length, *field.shape[1:])

        done, terminated = np.zeros((2, len(closed)), bool)
        done[list(self._ended)], terminated[list(self._ended)] = True, list(self._ended.values())
        fields = {"reward": np.array(self._rewards), "terminated": terminated}
        steps = tree_map(spread, moves | fields)
        memory = steps.pop("memory")
        if told := [
            (divmod(places[r], length), own) for r, own in self._infos.items() if closed[r]
        ]:
            steps["info"] = laid_out(told, (count, length))
        rows = places[[row for own, _ in self._after for row in own]]
        after = tree_map(lambda *parts: np.concatenate(parts), *(a for _, a in self._after))
        discounted = np.array([self._discounted.get(name, 0.0) for name in names] or [0.0])
        tracks = Tracks(
            shards=shards,
            reports=[report],
            steps=steps,
            truncated=spread(done & ~terminated),
            valid=spread(closed),
            length=length,
            under_way=~spread(np.array(self._first, bool))[:, 0],
            discounted=discounted,
            tails=Tails(table.actors[policy], rows, *after),
            key=key,
            row_steps=None if memory is None else chunk,
            context={} if memory is None else {"memory": memory[:, ::chunk]},
            codec=table.roster.specs[policy].codecs.observation,
            seconds_in_env=in_env,
            policy=policy,
        )
        self._keep(moves, carried)
        (rollout,) = build_rollouts(tracks, table.state.plan, table.hooks[policy].extra_rewards)
        self._discounted.update(zip(names, discounted.tolist(), strict=False))
        return rollout

    def state_dict(self) -> dict[str, Any]:
        """Between rollouts, when the only moves are the carried ones."""
        (moves,) = self._moves
        return {
            "moves": moves,
            "tracks": self._tracks,
            "first": self._first,
            "rewards": self._rewards,
            "infos": self._infos,
            "under_way": sorted(self._under_way),
            "discounted": self._discounted,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tracks, self._first, self._rewards = state["tracks"], state["first"], state["rewards"]
        self._under_way, self._discounted = set(state["under_way"]), dict(state["discounted"])
        keys = self._table.config.step_info_keys  # which a resume may have changed
        self._infos = {
            row: {key: np.array(value) for key, value in numbers.items() if key in keys}
            for row, numbers in state.get("infos", {}).items()
        }
        obs, (own,) = state["moves"]["obs"], self._moves
        if "mask" in own["obs"]:  # a run may have been stored before its game had masks
            obs.setdefault("mask", np.ones((len(self._tracks), own["obs"]["mask"].shape[1]), bool))
        self._keep(state["moves"], list(range(len(self._tracks))))

    def _link_to(self, moves: Tree, unfinished: list[int]) -> None:
        """The move before a carried or dropped one bootstraps from what the agent saw there."""
        before, latest = {}, dict[int, int]()
        for row, track in enumerate(self._tracks):
            if track in latest and not self._first[row]:
                before[row] = latest[track]
            latest[track] = row
        rows = [row for row in unfinished if row in before]
        self._ended |= {before[row]: False for row in self._dropped if row in before}
        seen = {name: array for name, array in moves["obs"].items() if name != "mask"}
        after = tree_map(lambda array: array[rows], After(seen, moves["memory"]))
        self._after.append(([before[row] for row in rows], after))

    def _keep(self, moves: Tree, rows: list[int]) -> None:
        self._moves = [tree_map(lambda array: array[rows], moves)]
        self._tracks = [self._tracks[row] for row in rows]
        self._first = [self._first[row] for row in rows]
        self._rewards = [self._rewards[row] for row in rows]
        self._infos = {new: self._infos[row] for new, row in enumerate(rows) if row in self._infos}
        self._open = {track: row for row, track in enumerate(self._tracks)}
        self._ended, self._after, self._dropped = {}, [], []


def _laid_out(
    tracks: np.ndarray, closed: np.ndarray, chunk: int
) -> tuple[list[int], np.ndarray, int]:
    """The tracks with closed moves, each move's flat place in [tracks, length], and that length."""
    names, rows, counts = np.unique(tracks[closed], return_inverse=True, return_counts=True)
    length = -(-int(counts.max(initial=1)) // chunk) * chunk
    order = np.argsort(rows, kind="stable")
    steps = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    places = np.zeros(len(tracks), np.int64)
    places[closed.nonzero()[0][order]] = rows[order] * length + steps
    return names.tolist(), places, length
