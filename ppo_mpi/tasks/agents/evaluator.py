"""Evaluate the policies of several agents: together, or against an opponent."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ppo_mpi.base.secrets import hidden
from ppo_mpi.base.streams import KEY_STRIDE, stream
from ppo_mpi.config.arguments import stored_name
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import Observations
from ppo_mpi.parallel.world import AgreedUsageError, Pulse, World
from ppo_mpi.tasks.agents.games import Game, GameFactory, first_game
from ppo_mpi.tasks.agents.opponents import Opponent, seated
from ppo_mpi.tasks.agents.players import Memory, Player, Turn
from ppo_mpi.tasks.agents.roster import Roster, SeparateBackends, Sight
from ppo_mpi.tasks.evaluation import OpenVideo, Result, Rules, Watch
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tasks.restarts import Failures, Restart, warn_of_restarts


class Returns(NamedTuple):
    """Of the agents that took part in an episode: those that the team played, and the others."""

    own: dict[int, float]
    others: dict[int, float]


@dataclass(frozen=True)
class AgentsEvaluator:
    """An episode's total is the mean return of the agents that the team played."""

    config: Config
    make_game: Callable[[int], Game]
    roster: Roster
    team: Player
    # With an opponent, the team takes each side in turn.
    opponent: Player | None
    rules: Rules
    pulse: Pulse
    # Gets the failures that its games recover from.
    restarts: list[Restart]
    # For the report.
    opponent_name: str | None = None

    def batches(self) -> Sequence[range]:
        return [range(index, index + 1) for index in range(self.rules.episodes)]

    def play(self, batch: range, watch: Watch | None = None) -> list[Result]:
        """An episode whose game fails begins again.

        `watch` gets a picture before each step, and one at the end.
        """
        rules, roster, sides, index = self.rules, self.roster, self.roster.sides, batch.start
        everyone, seeds = range(len(roster.names)), Seeds(rules.seed, rules.purpose)
        own = sides[index % len(sides)] if self.opponent else everyone
        key, step, began = seeds.of(index), 0, 0
        rng = stream(key, "played actions")
        failures = Failures(self.config.env_restarts, self.restarts.append)
        totals: dict[int, float] = {}
        memory: dict[int, Memory] = {}

        def begin(in_a_row: int) -> tuple[Game, dict[int, Observations]]:
            seed = seeds.after(in_a_row).of(index, step)
            with self.make_game(seed).closed_on_failure() as game:
                for call in rules.calls:
                    game.call(call)
                game.reset(seed)
                return game, _observed(game, roster)

        game, observed = failures.retry(begin, index, step)
        try:
            while game.acting and step < rules.max_steps:
                if watch:
                    watch(game.env.render())
                actions, step = {}, step + 1
                for agent, obs in observed.items():
                    player = self.team if agent in own else self.opponent or self.team
                    policy, sight = roster.policy_of[agent], Sight(game, agent, game.acting[agent])
                    codec = roster.specs[policy].codecs.action
                    noise = codec.noise(rng, 1, 1)[0] if rules.stochastic else None
                    draws = noise, key + step + agent * KEY_STRIDE, rng
                    turn = Turn(roster, policy, [sight], obs, [memory.get(agent)], *draws)
                    (actions[agent],), (memory[agent],), _ = player.move(turn)
                    totals.setdefault(agent, 0.0)
                self.pulse.beats += 1
                try:
                    outcome, observed = game.step(actions), _observed(game, roster)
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
        for agent, name in enumerate(self.roster.names):
            if not (played := [r.details for r in results if agent in r.details.own]):
                continue
            mean = sum(returns.own[agent] for returns in played) / len(played)
            agents[name] = figures = {"episodes": len(played), "mean_return": mean}
            if self.opponent:
                leads = [_mean(returns.own) - _mean(returns.others) for returns in played]
                figures |= {"wins": sum(lead > 0 for lead in leads), "draws": leads.count(0)}
                figures["losses"] = sum(lead < 0 for lead in leads)
        totals = [sum(result.details.own.values()) for result in results]
        against = {"opponent": hidden(self.opponent_name)} if self.opponent_name else {}
        return against | {"team_return": sum(totals) / len(results), "agents": agents}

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
    stored: StoredPolicy, config: Config, opponent: Any, rules: Rules, world: World
) -> Iterator[AgentsEvaluator]:
    """Collective. `opponent` is given as in training. With none, the run meets its own, if any."""
    if opponent is not None and len(stored.agents) < 2:
        raise AgreedUsageError("The run has one agent, so there is no seat for an opponent.")
    other = (
        world.together(lambda: Opponent.kept_in(stored))
        if opponent is None
        else Opponent.read(opponent, bool(stored.origin and stored.origin.trust), world)
    )

    def load() -> AgentsEvaluator:
        make, backends = GameFactory(config), SeparateBackends()
        with closing(first_game(make, Seeds(rules.seed, rules.purpose), config)) as game:
            roster, team = seated(game, stored, config, backends)
            player = other.player(game, config, backends, opponent is None) if other else None
        name = stored_name(other.named) if other else None
        return AgentsEvaluator(config, make, roster, team, player, rules, world.pulse, [], name)

    evaluator = world.together(load)
    yield evaluator
    warn_of_restarts(evaluator.restarts, world)


def _observed(game: Game, roster: Roster) -> dict[int, Observations]:
    """By acting agent."""
    return {
        agent: roster.encode_to_play(roster.policy_of[agent], [Sight(game, agent, seen)])
        for agent, seen in game.acting.items()
    }


def _mean(returns: dict[int, float]) -> float:
    return sum(returns.values()) / max(1, len(returns))
