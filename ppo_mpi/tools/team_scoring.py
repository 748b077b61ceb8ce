"""Score a run with several agents: together, or against an opponent."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.observations import CENTRAL_KEY
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.agents.backends import Backends
from ppo_mpi.tasks.agents.games import Game, GameFactory
from ppo_mpi.tasks.agents.play import Contest, GamePlayed, Team
from ppo_mpi.tasks.agents.roster import Roster
from ppo_mpi.tasks.backends import choose_backend
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.play import Rules
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tools.same_spaces import check_spaces
from ppo_mpi.tools.video import DEFAULT_FPS, video_writer


def contest_of(
    config: Config,
    stored: StoredPolicy,
    opponent: str | os.PathLike[str] | None,
    seeds: Seeds,
    rules: Rules,
    world: World,
) -> Contest:
    """Collective. `opponent` is "random", a run folder or a policy file."""
    is_run = opponent not in (None, "random")
    theirs = world.broadcast(
        world.on_root(lambda: StoredPolicy.read(Path(str(opponent))) if is_run else None)
    )

    def build() -> Contest:
        if opponent is not None and len(stored.agents) < 2:
            raise UsageError("The run has one agent, so there is no seat for an opponent.")
        if theirs and not theirs.agents:
            raise UsageError(f"The opponent {opponent} has one agent. Name a run of this game.")
        make, backends = GameFactory(config), Backends()
        with closing((game := make()).env):
            game.reset(seeds.of(0))
            team = _team(game, stored, config, backends)
            other = None if opponent is None else Team(team.roster, None)
            if theirs:
                other = _team(game, theirs, theirs.members[0].model_spec().config, backends)
        return Contest(make, team, other, seeds, rules)

    return world.together(build)


def record(contest: Contest, config: Config, path: Path, world: World) -> None:
    """The first of the scored episodes, played again."""
    make = GameFactory(config, render_mode="rgb_array")
    try:
        game = make()
    except UsageError:  # a factory with no such parameter may set the mode itself
        game = contest.make_game()
    fps = getattr(game.env, "metadata", {}).get("render_fps") or DEFAULT_FPS
    with video_writer(path, float(fps)) as add:
        try:
            contest._replace(make_game=lambda: game).play(0, world, add)
        except NotImplementedError:
            add(None)


def team_figures(contest: Contest, games: list[GamePlayed]) -> dict[str, Any]:
    """For each agent, over the episodes in which the run played it. A win beats the rest's mean."""
    agents, everyone = {}, range(len(contest.team.roster.names))
    for agent, name in enumerate(contest.team.roster.names):
        if not (own := [game for game in games if agent in game.own and agent in game.returns]):
            continue
        figures = {
            "episodes": len(own),
            "mean_return": sum(g.returns[agent] for g in own) / len(own),
        }
        if contest.opponent:
            leads = [g.mean(g.own) - g.mean([a for a in everyone if a not in g.own]) for g in own]
            figures |= {"wins": sum(lead > 0 for lead in leads), "draws": leads.count(0)}
            figures["losses"] = sum(lead < 0 for lead in leads)
        agents[name] = figures
    totals = [sum(game.returns.get(agent, 0.0) for agent in game.own) for game in games]
    return {"team_return": sum(totals) / len(games), "agents": agents}


def _team(game: Game, stored: StoredPolicy, config: Config, backends: Backends) -> Team:
    names = [str(agent) for agent in game.agents]
    # One policy can play any agents, such as more of them than it trained with.
    if len(stored.members) > 1 and (
        unknown := [name for name in names if name not in stored.agents]
    ):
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
