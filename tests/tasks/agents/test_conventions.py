"""The ways in which games give their masks, their ends and their rewards."""

import numpy as np
import pyspiel
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.classic import hanabi_v5
from pettingzoo.utils import conversions, wrappers
from shimmy import OpenSpielCompatibilityV0

from ppo_mpi import UsageError, evaluate_policy
from tests.support.games import Nim, Scripted
from tests.support.runs import assert_same_run, rows, tiny


class Doors(ParallelEnv):
    """Three steps that pay a 1 each."""

    possible_agents = ("a", "b")
    metadata, render_mode = {}, None

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.each(np.float32([0])), self.each({})

    def step(self, actions):
        assert all(self.legal(agent)[action] for agent, action in actions.items()), "illegal"
        self.time += 1
        obs, rewards = self.each(np.float32([self.time])), dict.fromkeys(actions, 1)
        return obs, rewards, *self.flags(self.time == 3), self.each({})

    def flags(self, is_over):
        self.agents = [] if is_over else self.agents
        return self.each(is_over), self.each(False)

    def legal(self, agent):
        return np.ones(3, bool)

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)


class Locked(Doors):
    """One door in three is open to an agent."""

    shift = 0

    def legal(self, agent):
        return np.arange(3) == (self.time + self.shift + (agent == "b")) % 3

    def turn_locks(self):
        self.shift += 1


class ByAgent(Locked):
    def action_masks(self):
        return {agent: self.legal(agent) for agent in self.agents}


def locked(**members):
    return type("Game", (Locked,), members)


class NimWithMethod(Nim):
    metadata = {"is_parallelizable": True}  # noqa: RUF012
    render_mode = None

    def observation_space(self, agent):
        return spaces.Discrete(12)

    def observe(self, agent):
        return self.stones

    def action_masks(self):
        return [taken < self.stones for taken in range(3)]


MASKED = {
    "a dict": ByAgent,
    "rows": locked(action_masks=lambda self: np.array([self.legal(a) for a in self.agents])),
    "for one agent": locked(action_masks=Locked.legal),
    "singular": locked(action_mask=lambda self, agent=None: self.legal(agent)),
    "an attribute": locked(action_masks=property(ByAgent.action_masks)),
    "a setting": type("Game", (Doors,), {"action_mask": True}),
    "converted": lambda: conversions.parallel_to_aec(ByAgent()),
    "of the mover": NimWithMethod,
    "turns as parallel": lambda: conversions.turn_based_aec_to_parallel(NimWithMethod()),
}


@pytest.mark.parametrize("kind", MASKED)
def test_no_move_is_illegal_where_the_game_has_action_masks(kind):
    assert tiny("run", env=MASKED[kind], total_steps=128, eval_every=128).fit()["episodes"] > 10
    assert evaluate_policy("run", 4, env=MASKED[kind], opponent="random")["unfinished"] == 0


def test_a_call_can_change_what_is_legal():
    trainer = tiny("run", env=ByAgent, total_steps=256)
    assert trainer.fit(lambda *_: trainer.call_envs("turn_locks"))["status"] == "finished"


def test_the_mover_s_mask_is_not_taken_for_everyone_s():
    with pytest.raises(UsageError, match="only the mask of the agent whose turn it is"):
        tiny("run", env=lambda: conversions.aec_to_parallel(NimWithMethod())).fit()


@pytest.mark.parametrize(
    ("flags", "terminated"),
    [
        (lambda self, over: (self.each(False) | {"__all__": over}, self.each(False)), True),
        (lambda self, over: ({"__all__": over}, {}), True),
        (lambda self, over: ({"__all__": False}, {"__all__": over}), False),
        (lambda self, over: ({"__all__": over}, self.each(over)), False),
        (lambda self, over: (self.each(over), self.each(False)), True),
    ],
)
def test_a_game_ends_by_its_flags_while_its_agents_stay_listed(flags, terminated):
    def look(rollout):
        found.add(bool(rollout["terminated"].any()))
        return {}

    found, env = set(), type("Game", (Doors,), {"flags": flags})
    result = tiny("run", env=env, total_steps=128, extra_reward=look).fit()
    assert (result["episodes"], result["episode_return"], found) == (40, 3, {terminated})


def test_a_turn_based_game_ends_for_all_at_once():
    class Abrupt(Scripted):
        def step(self, action):
            super().step(action)
            self.terminations["__all__"] = self.move == 4

    result = tiny("run", env=Abrupt, total_steps=128).fit()
    assert [result[f"episode_return/{agent}"] for agent in "abc"] == [5, 105, 0]
    assert result["episode_length"] == 4


def test_several_games_in_a_row_are_one_episode():
    result = tiny("run", env=lambda: wrappers.MultiEpisodeEnv(Scripted(), 2), total_steps=128).fit()
    assert (result["episode_return"], result["episode_length"]) == (2 * 36, 2 * 6)


def test_an_agent_that_leaves_with_no_reward_counts_in_the_return_also_after_a_resume():
    class Unpaid(Scripted):
        def step(self, action):
            super().step(action)
            self.rewards.pop("c", None)

        def _was_dead_step(self, action):
            self.rewards.setdefault("c", 0)
            super()._was_dead_step(action)

        def _accumulate_rewards(self):
            pass

    # The first rollout ends after c has left, and before its game does.
    options = {"env": Unpaid, "rollout_steps": 5, "batch_size": 8, "total_steps": 80}
    tiny("whole", **options).fit()
    tiny("parts", **options).fit(lambda trainer, *_: trainer.stop())
    result = tiny("parts", resume="parts", **options).fit()
    assert (result["episode_return"], result["episode_return/c"]) == ((12 + 102 + 0) / 3, 0)
    assert_same_run("whole", "parts")
    assert evaluate_policy("parts", 1, env=Unpaid)["returns"] == [38]


def graded(values):
    return torch.tensor(values, dtype=torch.float32, requires_grad=True) * 1


class InTensors(ByAgent):
    def step(self, actions):
        obs, rewards, *flags, infos = super().step(actions)
        obs, rewards = ({a: graded(own) for a, own in each.items()} for each in (obs, rewards))
        return obs, rewards, *({a: torch.tensor(f) for a, f in own.items()} for own in flags), infos

    def action_masks(self):
        return torch.tensor(np.array([self.legal(agent) for agent in self.agents]))

    def state(self):
        return graded([self.time])


@pytest.mark.parametrize("env", [InTensors, lambda: conversions.parallel_to_aec(InTensors())])
def test_a_game_may_return_tensors(env):
    assert tiny("run", env=env, central_critic=True, total_steps=128).fit()["episode_return"] == 3


class NeverTold(Scripted):
    def _accumulate_rewards(self):
        pass


class NeverZeroed(Scripted):
    def step(self, action):
        self.kept = dict(self._cumulative_rewards)
        super().step(action)

    def _accumulate_rewards(self):
        self._cumulative_rewards = self.kept
        super()._accumulate_rewards()


class Stale(Scripted):
    """`rewards` keeps an agent's last one, while last() tells each once."""

    def step(self, action):
        before = self.rewards
        super().step(action)
        self.rewards = {agent: reward or before[agent] for agent, reward in self.rewards.items()}


@pytest.mark.parametrize("env", [NeverTold, NeverZeroed])
def test_rewards_count_where_last_leaves_no_doubt_of_them(env, capsys):
    assert tiny("run", env=env, total_steps=128).fit()["episode_return"] == 36
    assert not capsys.readouterr().err


def test_rewards_that_last_contradicts_are_refused():
    with pytest.raises(UsageError, match=r"'a' gets 1 from last\(\), but `rewards` gave it 2"):
        tiny("run", env=Stale).fit()


@pytest.mark.parametrize(
    "name", ["coop_box_pushing(horizon=5)", "kuhn_poker", "goofspiel(num_cards=3)", "leduc_poker"]
)
def test_an_openspiel_game_is_played_to_its_end_for_its_own_returns(name, capsys):
    class Watched(OpenSpielCompatibilityV0):
        def step(self, action):
            super().step(action)
            if not self.agents:
                ended.append(self.game_state)

    ended, game = [], pyspiel.load_game(name)
    options = {"num_envs": 1, "rollout_steps": 64, "total_steps": 64}
    result = tiny("run", env=lambda: Watched(game), **options).fit()
    states = ended[-result["episodes"] :]
    assert all(state.is_terminal() for state in states)
    assert states[0].get_game().max_game_length() == game.max_game_length()
    logged = [rows("run", "metrics")[0][f"episode_return/player_{n}"] for n in (0, 1)]
    assert logged == pytest.approx(np.mean([state.returns() for state in states], axis=0))
    assert not capsys.readouterr().err


def test_a_long_game_of_hanabi_is_played_to_its_end():
    class Cautious(hanabi_v5.raw_env):
        """Only the last legal hint is open, or else the first discard, so no life is lost."""

        def observe(self, agent):
            seen = super().observe(agent)
            legal = seen["action_mask"].nonzero()[0]
            move = legal[-1] if legal[-1] >= 4 else legal[0]
            return seen | {"action_mask": np.int8(np.arange(len(seen["action_mask"])) == move)}

        def reset(self, seed=None, options=None):
            ended.append(getattr(self.hanabi_env, "game_state", None))
            super().reset(seed)

    ended, small = [], {"colors": 2, "hand_size": 2, "max_information_tokens": 3}
    options = {"num_envs": 1, "rollout_steps": 64, "total_steps": 64, "check_env": "never"}
    assert tiny("run", env=lambda: Cautious(**small), **options).fit()["episodes"] == 1
    assert ended[-1].is_terminal()


def test_values_outside_an_agent_s_space_are_named(capsys):
    narrow = type("Game", (Doors,), {"observation_space": lambda *_: spaces.Box(0, 1, (1,))})
    tiny("run", env=narrow, total_steps=64).fit()
    assert capsys.readouterr().err.count("outside the bounds of its space") == 1


def test_a_subclass_of_shimmy_s_adapter_keeps_its_own_rewards():
    class Paid(OpenSpielCompatibilityV0):
        def step(self, action):
            super().step(action)
            if action is not None:
                self.rewards["player_0"] += 10
                self._cumulative_rewards["player_0"] += 10

    result = tiny("run", env=lambda: Paid(game_name="matrix_rps"), total_steps=64).fit()
    assert result["episode_return"] == 10  # two moves pay one of the two players
