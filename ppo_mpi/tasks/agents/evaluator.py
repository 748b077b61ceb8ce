"""Evaluate the policies of several agents: together, or against an opponent."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.streams import KEY_STRIDE, stream
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.backend import Actor
from ppo_mpi.nets.codecs import CENTRAL_KEY, Observations
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.parallel.world import Pulse, World
from ppo_mpi.tasks.agents.games import Game, GameFactory, first_game
from ppo_mpi.tasks.agents.roster import Roster, SeparateBackends, Sight
from ppo_mpi.tasks.backends import choose_backend
from ppo_mpi.tasks.evaluation import OpenVideo, Result, Rules, Watch
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.policy_file import StoredPolicy, check_spaces
from ppo_mpi.tasks.restarts import Failures, Restart, warn_of_restarts


class Team(NamedTuple):
    """An actor for each of the roster's policies. With none, every move is a random legal one."""

    roster: Roster
    actors: Mapping[str, Actor] | None


class Returns(NamedTuple):
    """Of the agents that took part in an episode: those that the team played, and the others."""

    own: dict[int, float]
    others: dict[int, float]


@dataclass(frozen=True)
class AgentsEvaluator:
    """An episode's total is the mean return of the agents that the team played."""

    config: Config
    make_game: Callable[[int], Game]
    team: Team
    # With an opponent, the team takes each side in turn.
    opponent: Team | None
    rules: Rules
    pulse: Pulse
    # Gets the failures that its games recover from.
    restarts: list[Restart]

    def batches(self) -> Sequence[range]:
        return [range(index, index + 1) for index in range(self.rules.episodes)]

    def play(self, batch: range, watch: Watch | None = None) -> list[Result]:
        """An episode whose game fails begins again.

        `watch` gets a picture before each step, and one at the end.
        """
        rules, sides, index = self.rules, self.team.roster.sides, batch.start
        everyone, seeds = range(len(self.team.roster.names)), Seeds(rules.seed, rules.purpose)
        own = sides[index % len(sides)] if self.opponent else everyone
        teams = [self.team if agent in own else self.opponent or self.team for agent in everyone]
        key, step, began = seeds.of(index), 0, 0
        rng = stream(key, "played actions")
        failures = Failures(self.config.env_restarts, self.restarts.append)
        totals: dict[int, float] = {}
        memory: dict[int, np.ndarray | None] = {}

        def begin(in_a_row: int) -> tuple[Game, dict[int, Observations]]:
            seed = seeds.after(in_a_row).of(index, step)
            with self.make_game(seed).closed_on_failure() as game:
                for call in rules.calls:
                    game.call(call)
                game.reset(seed)
                return game, _observed(game, teams)

        game, observed = failures.retry(begin, index, step)
        try:
            while game.acting and step < rules.max_steps:
                if watch:
                    watch(game.env.render())
                actions, step = {}, step + 1
                for agent, obs in observed.items():
                    roster, actors = teams[agent]
                    policy = roster.policy_of[agent]
                    if actors is None:
                        actions[agent] = roster.random_action(policy, obs.get("mask"), rng)
                    else:
                        codec = roster.specs[policy].codecs.action
                        noise = codec.noise(rng, 1, 1)[0] if rules.stochastic else None
                        before = memory.get(agent, actors[policy].initial_memory(1))
                        action, _, _, memory[agent] = actors[policy].act(
                            obs, noise, before, key + step + agent * KEY_STRIDE
                        )
                        actions[agent] = codec.decode_each(action)[0]
                    totals.setdefault(agent, 0.0)
                self.pulse.beats += 1
                try:
                    outcome, observed = game.step(actions), _observed(game, teams)
                except Exception as error:
                    game.close(quietly=True)
                    in_a_row = failures.admit(error, index, step)
                    game, observed = failures.retry(begin, index, step, in_a_row)
                    totals, memory, began = {}, {}, step
                    continue
                for agent, reward in outcome.rewards.items():
                    totals[agent] = totals.get(agent, 0.0) + reward
                for agent in outcome.left:
                    memory.pop(agent, None)
            if watch:
                watch(game.env.render())
        finally:
            game.close()
        returns = Returns({}, {})
        for agent, total in sorted(totals.items()):
            (returns.own if agent in own else returns.others)[agent] = total
        return [Result(_mean(returns.own), step - began, not game.acting, returns)]

    def figures(self, results: list[Result]) -> dict[str, Any]:
        """Each agent's are over the episodes in which the team played it.

        In a win, the team's mean return is above that of the others.
        """
        agents = {}
        for agent, name in enumerate(self.team.roster.names):
            if not (played := [r.details for r in results if agent in r.details.own]):
                continue
            mean = sum(returns.own[agent] for returns in played) / len(played)
            agents[name] = figures = {"episodes": len(played), "mean_return": mean}
            if self.opponent:
                leads = [_mean(returns.own) - _mean(returns.others) for returns in played]
                figures |= {"wins": sum(lead > 0 for lead in leads), "draws": leads.count(0)}
                figures["losses"] = sum(lead < 0 for lead in leads)
        totals = [sum(result.details.own.values()) for result in results]
        return {"team_return": sum(totals) / len(results), "agents": agents}

    def record(self, open_video: OpenVideo) -> None:
        """Play the first episode where it can be seen."""
        make: Callable[[int], Game] = GameFactory(self.config, render_mode="rgb_array")
        key = Seeds(self.rules.seed, self.rules.purpose).of(0)
        try:
            game = make(key)
        except UsageError:  # a factory with no such parameter may set the mode itself
            game = (make := self.make_game)(key)
        with closing(game):
            fps = getattr(game.env, "metadata", {}).get("render_fps")
        with open_video(fps) as watch:
            replace(self, make_game=make, restarts=[]).play(range(1), watch)


@contextmanager
def stored_agents_evaluator(
    stored: StoredPolicy, config: Config, opponent: str | None, rules: Rules, world: World
) -> Iterator[AgentsEvaluator]:
    """Collective. `opponent` is "random", a run folder or a policy file."""
    is_run = opponent not in (None, "random")
    read = partial(StoredPolicy.read, trust=bool(stored.origin and stored.origin.trust))
    theirs = world.from_root(lambda: read(Path(str(opponent)))) if is_run else None

    def load() -> AgentsEvaluator:
        if opponent is not None and len(stored.agents) < 2:
            raise UsageError("The run has one agent, so there is no seat for an opponent.")
        if theirs and not theirs.agents:
            raise UsageError(f"The opponent {opponent} has one agent. Name a run of this game.")
        make, backends = GameFactory(config), SeparateBackends()
        with closing(first_game(make, Seeds(rules.seed, rules.purpose), config)) as game:
            team = _team(game, stored, config, backends)
            other = None if opponent is None else Team(team.roster, None)
            if theirs:
                other = _team(game, theirs, theirs.members[0].model_spec().config, backends)
        return AgentsEvaluator(config, make, team, other, rules, world.pulse, [])

    evaluator = world.together(load)
    yield evaluator
    warn_of_restarts(evaluator.restarts, world)


def _observed(game: Game, teams: list[Team]) -> dict[int, Observations]:
    """By acting agent. `teams` has each agent's."""
    observed = {}
    for agent, seen in game.acting.items():
        roster = teams[agent].roster
        observed[agent] = roster.encode_to_play(roster.policy_of[agent], Sight(game, agent, seen))
    return observed


def _mean(returns: dict[int, float]) -> float:
    return sum(returns.values()) / max(1, len(returns))


def _team(game: Game, stored: StoredPolicy, config: Config, backends: SeparateBackends) -> Team:
    names = [str(agent) for agent in game.agents]
    # One policy can play any agents, such as more of them than it trained with.
    unknown = [name for name in names if name not in stored.agents]
    if unknown and len(stored.members) > 1:
        raise UsageError(
            f"The environment has the agent {unknown[0]!r}, and the run has policies for "
            f"{', '.join(stored.agents)}. Use the environment that it trained in."
        )
    only = next(iter(stored.agents.values()))
    config = replace(
        config,
        policies={name: stored.agents.get(name, only) for name in names},
        critic_keys=tuple(key for key in config.critic_keys if key != CENTRAL_KEY),
    )
    roster, actors = Roster(game, config), {}
    for policy, spec in roster.specs.items():
        own, agent = stored.of_policy(policy), names[roster.policy_of.index(policy)]
        trained = ModelSpec.from_json(own.spec).codecs
        check_spaces(trained.of_policy, spec.codecs.of_policy, f"the agent {agent!r}")
        actors[policy] = backends.make(choose_backend(spec)[0], spec)
        own.load_into(actors[policy])
    return Team(roster, actors)
