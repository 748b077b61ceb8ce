"""Tiny PettingZoo games whose right answers are known."""

import random

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

# Who moves, what each agent then gets, and who is then terminated.
SCRIPT = [
    ("a", {"b": 100}, ""),  # before b's first move
    ("b", {"a": 1, "b": 2}, ""),
    ("c", {"b": 3}, ""),
    ("a", {"a": 4}, ""),
    ("a", {"b": 5, "c": -6}, "c"),  # a double move, which puts c out
    ("b", {"a": 7, "b": -8}, "ab"),  # a final reward for a, who did not move last
]


class Scripted(AECEnv):
    """Plays SCRIPT whatever the actions. An agent sees the number of the move."""

    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.move, self.agent_selection = list(self.possible_agents), 0, "a"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "12")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "12")
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return np.float32([self.move])

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        mover, rewards, ended = SCRIPT[self.move]
        assert mover == self.agent_selection
        self.move += 1
        self._cumulative_rewards[mover] = 0
        self.rewards = {agent: rewards.get(agent, 0) for agent in self.agents}
        self.terminations |= dict.fromkeys(ended, True)
        self._accumulate_rewards()
        self.agent_selection = SCRIPT[self.move][0] if self.move < len(SCRIPT) else "a"
        self._deads_step_first()


class Nim(Scripted):
    """Take 1 to 3 stones. Whoever takes the last wins, so leave a multiple of 4."""

    possible_agents = ("player_0", "player_1")

    def observation_space(self, agent):
        return spaces.Dict(stones=spaces.Discrete(12), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset()
        self.agent_selection, self.stones = (
            "player_0",
            int(np.random.default_rng(seed).integers(5, 12)),
        )

    def observe(self, agent):
        is_up = agent == self.agent_selection
        return {"stones": self.stones, "action_mask": np.int8(is_up * (np.arange(3) < self.stones))}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action < self.stones, "an illegal move"
        self.stones -= int(action) + 1
        (self.agent_selection,) = set(self.agents) - {mover}
        if not self.stones:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


class Meadow(ParallelEnv):
    """Foxes and a hare, with different spaces. fox_1 joins at step 2; the hare dies by chance.

    Each observation starts with its agent's place in `possible_agents`.
    """

    possible_agents = ("fox_0", "fox_1", "hare")
    metadata = {"render_fps": 5}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.bonus = 0.0

    def observation_space(self, agent):
        return spaces.Box(-9, 9, (2 if agent == "hare" else 3,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,)) if agent == "hare" else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, ["fox_0", "hare"]
        return self.seen(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(action in self.action_space(agent) for agent, action in actions.items())
        assert all(action != 2 for agent, action in actions.items() if agent != "hare"), "illegal"
        self.time += 1
        present = self.agents + ["fox_1"] * (self.time == 2)
        rewards = {agent: float(np.sum(actions.get(agent, 0))) + self.bonus for agent in present}
        died = {agent: agent == "hare" and self.rng.random() < 0.2 for agent in present}
        self.agents = [agent for agent in present if not died[agent] and self.time < 7]
        obs, infos = self.seen(present)
        return obs, rewards, died, dict.fromkeys(present, self.time == 7), infos

    def seen(self, agents):
        rows = {a: [self.possible_agents.index(a), self.time, self.rng.random()] for a in agents}
        obs = {a: np.float32(row[: self.observation_space(a).shape[0]]) for a, row in rows.items()}
        return obs, {a: {} if a == "hare" else {"action_mask": np.int8([1, 1, 0])} for a in agents}

    def set_bonus(self, bonus):
        self.bonus = bonus

    def render(self):
        return np.full((16, 16, 3), 30 * self.time, np.uint8)


class Windy(Meadow):
    """It draws from the global generators as it is made, reset and stepped, and counts episodes."""

    def __init__(self):
        super().__init__()
        self.slope, self.episodes = np.random.normal(), 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        return super().reset(random.getrandbits(20))

    def step(self, actions):
        obs, rewards, *others = super().step(actions)
        gust = self.slope + np.random.normal() + self.episodes
        return obs, {agent: reward + gust for agent, reward in rewards.items()}, *others


class Secret(ParallelEnv):
    """One step, which pays both agents a prize that only the knower sees, and 1 for action 1."""

    possible_agents = ("blind", "knower")

    def observation_space(self, agent):
        return spaces.Box(-5, 5, (1 if agent == "blind" else 2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.prize = (
            list(self.possible_agents),
            np.random.default_rng(seed).uniform(-5, 5),
        )
        return {"blind": np.float32([0]), "knower": np.float32([self.prize, 0])}, {}

    def step(self, actions):
        self.agents, (obs, _) = [], self.__class__().reset(0)
        rewards = {agent: self.prize + action for agent, action in actions.items()}
        return obs, rewards, dict.fromkeys(obs, True), dict.fromkeys(obs, False), {}


class SecretWithState(Secret):
    def state(self):
        return np.float32([self.prize])


class Alone(ParallelEnv):
    """A Gymnasium environment as a game for one."""

    possible_agents = ("solo",)

    def __init__(self, env):
        self.env = env
        self.observation_space = lambda agent: env.observation_space
        self.action_space = lambda agent: env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["solo"]
        return tuple({"solo": part} for part in self.env.reset(seed=seed))

    def step(self, actions):
        result = self.env.step(actions["solo"])
        self.agents = [] if result[2] or result[3] else ["solo"]
        return tuple({"solo": part} for part in result)
