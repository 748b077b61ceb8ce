"""One environment's present episode, with the record that brings it back on a resume."""

from typing import Any

import numpy as np

from ppo_mpi.learn.infos import info_values
from ppo_mpi.learn.state import Call, Episode
from ppo_mpi.tasks.agents.games import Game, Outcome
from ppo_mpi.tasks.agents.opponents import LIVE, OPPONENT
from ppo_mpi.tasks.agents.players import action_of
from ppo_mpi.tasks.agents.roster import Roster
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.restore import KEPT_ACTIONS, load_states, saved_states, why_not_reenacted

AGAINST_POOL, AGAINST_OPPONENT = "return_against_pool", "return_against_opponent"
# For each acting agent, the environment's action and its encoded row, or the opponent's values.
Chosen = dict[int, tuple[Any, list[float]]]
_SAVED = "number", "failures", "players", "memory", "length", "earned", "info"


def return_column(agent: str) -> str:
    return f"episode_return/{agent}"


class Match:
    """Each episode has a seed of its own. It is re-enacted from that, and then put right."""

    def __init__(self, game: Game, index: int, position: int, roster: Roster, seeds: Seeds) -> None:
        self.game, self.index, self._roster, self._seeds = game, index, roster, seeds
        # Each agent's, numbered by the game's position in its shard.
        self.tracks = range(position * len(roster.names), (position + 1) * len(roster.names))
        # The number and the failures in a row that seed the episode, and who plays each agent.
        self.number = self.failures = 0
        self.players: list[int] = []
        self.earned: dict[int, float] = {}
        self.memory: dict[int, np.ndarray] = {}
        # The logged values in the last infos of the agents that have left.
        self.info: dict[str, float] = {}
        self.length = 0
        # Each step's encoded actions, end to end; and each call, after how many of those it came.
        self._actions: list[tuple[float, ...]] = []
        self._calls: list[tuple[int, Call]] = []

    def begin(self, number: int, players: list[int], failures: int) -> None:
        self.number, self.failures, self.players, self.length = number, failures, players, 0
        self.earned, self.memory, self.info, self._actions = {}, {}, {}, []
        self._calls = [(-1, call) for _, call in self._calls]
        self.game.reset(self._seeds.after(failures).of(self.index, number))

    def step(self, moves: Chosen) -> Outcome:
        if self.length < KEPT_ACTIONS:
            self._actions.append(tuple(x for agent in self.game.acting for x in moves[agent][1]))
        self.length += 1
        try:
            outcome = self.game.step({agent: moves[agent][0] for agent in self.game.acting})
        except Exception as error:
            error.add_note(f"In environment {self.index}, at step {self.length} of its episode.")
            raise
        for agent, reward in outcome.rewards.items():
            self.earned[agent] = self.earned.get(agent, 0.0) + reward
        for agent, left in outcome.left.items():
            self.earned.setdefault(agent, 0.0)
            if self._counts(agent):
                self.info |= info_values(left.last.info, self._roster.info_keys)
        return outcome

    def episode(self, t: int) -> Episode | None:
        """Of the one that has just ended, at step `t` of the rollout. None if nobody counts."""
        counted = [total for agent, total in self.earned.items() if self._counts(agent)]
        live = {agent: total for agent, total in self.earned.items() if self.players[agent] == LIVE}
        values = {return_column(self._roster.names[agent]): total for agent, total in live.items()}
        if live and len(set(self.players)) > 1:
            column = AGAINST_OPPONENT if OPPONENT in self.players else AGAINST_POOL
            values[column] = sum(live.values()) / len(live)
        if not counted:
            return None
        return t, self.index, sum(counted) / len(counted), self.length, values | self.info

    def call(self, call: Call) -> None:
        self.game.call(call)
        self._calls.append((self.length, call))

    def state_dict(self) -> dict[str, Any]:
        game, state = self.game, {name: getattr(self, name) for name in _SAVED}
        state |= {"actions": self._actions, "calls": self._calls, "seen": self._roster.digest(game)}
        if game.unsaved:
            with game.generators:
                state["layers"] = saved_states(game.env)
            state |= {"unsaved": game.unsaved.state_dict(), "game": game.state_dict()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Into a game that has had no call. Returns the reason if the episode cannot go on."""
        game, calls = self.game, list(state["calls"])
        while calls and calls[0][0] < 0:
            self.call(calls.pop(0)[1])
        if unsaved := game.unsaved if "unsaved" in state else None:
            game.reset(game.generators.seed)  # its first reset, which may start a simulator
            unsaved.rewind(state["unsaved"])

        def arrives() -> bool:
            self.begin(state["number"], state["players"], state.get("failures", 0))
            for row in state["actions"]:
                while calls and calls[0][0] <= self.length:
                    self.call(calls.pop(0)[1])
                self.step(self._decoded(row))
            return self._roster.digest(game) == state["seen"]

        reason = why_not_reenacted(state["length"] <= KEPT_ACTIONS, arrives)
        for _, call in calls:
            self.call(call)
        if unsaved:
            with game.generators:
                unmended = load_states(game.env, state, unsaved, reason)
            reason = unmended if state["game"] else unmended or reason
            if state["game"]:
                game.load_state_dict(state["game"])
        vars(self).update({name: state[name] for name in _SAVED if name in state})
        self._actions, self._calls = state["actions"], state["calls"]
        return reason

    def _counts(self, agent: int) -> bool:
        """Whether the episode's figures cover this agent."""
        return not self._roster.has_opponent or self.players[agent] == LIVE

    def _decoded(self, row: tuple[float, ...]) -> Chosen:
        moves, rest = {}, list(row)
        for agent in self.game.acting:
            codec = self._roster.specs[self._roster.policy_of[agent]].codecs.action
            own, rest = rest[: codec.width], rest[codec.width :]
            if self.players[agent] == OPPONENT:
                moves[agent] = action_of(own, codec), own
            else:
                moves[agent] = codec.decode_each(np.array([own], np.float32))[0], own
        return moves
