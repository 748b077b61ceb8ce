"""The task with several agents: their policies, their games, and the pool for self-play."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppo_mpi.base.messages import log
from ppo_mpi.base.ram import available_bytes
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.config.plan import check_plan
from ppo_mpi.config.resolve import check_sizes
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.hooks import RolloutHooks
from ppo_mpi.learn.rollout import Report
from ppo_mpi.learn.state import PolicyState, RunState
from ppo_mpi.nets.backend import Backend
from ppo_mpi.nets.user_modules import UserModules, hook_modules
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.agents.backends import Backends
from ppo_mpi.tasks.agents.collector import AGAINST_POOL, AgentsCollector, Table, return_column
from ppo_mpi.tasks.agents.games import Game, GameFactory
from ppo_mpi.tasks.agents.play import Contest, Team
from ppo_mpi.tasks.agents.pool import Pool
from ppo_mpi.tasks.agents.roster import Roster
from ppo_mpi.tasks.backends import choose_backend
from ppo_mpi.tasks.gym.footprint import Footprint
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.inert import inert_in_spaces
from ppo_mpi.tasks.gym.warm_start import warm_start
from ppo_mpi.tasks.play import Rules, mean_return
from ppo_mpi.tasks.policy_file import StoredPolicy


class AgentsTask:
    score_names: Sequence[str] = ("return",)

    def __init__(self, config: Config, state: RunState, world: World) -> None:
        self._state = state
        self._world, self._available = world, available_bytes(world.host_size)
        self._make = GameFactory(config)
        with closing((game := self._make()).env):
            game.reset(Seeds(config.seed, "spaces").of(0))
            self._roster = roster = Roster(game, replace(config, vector="pettingzoo"))
        # In one step of a turn-based game, only one agent moves.
        self._movers = 1 if game.is_turn_based else len(roster.names)
        _check_options(config, roster)
        choices = [choose_backend(spec) for spec in roster.specs.values()]
        name, self.why_this_backend = max(choices, key=lambda choice: choice[0] == "torch")
        self.config = config = replace(config, backend=name, vector="pettingzoo")
        check_sizes(config, state.plan, self._movers, is_new=not state.iteration)
        self.check_memory(state.plan)

        self._maker = Backends(world.host_rank)
        self._backends = {policy: self._backend(policy) for policy in roster.specs}
        self.policies = {policy: self._policy(policy) for policy in roster.specs}
        self._pool = Pool(config.pool_size, self._backend)
        hooks = {
            name: RolloutHooks(config, state, policy) for name, policy in self.policies.items()
        }
        table = Table(
            *(config, state, roster, self._backends, hooks, self._pool),
            *(self._training_game, world.pulse),
        )
        self.collectors = [
            AgentsCollector(table, shard) for shard in world.shards_of(config.shards)
        ]
        for notice in self._notices() if state.iteration == 0 else ():
            log.warning(notice)
        kind = "turn-based" if game.is_turn_based else "parallel"
        self.title = f"{name_of(config.env)} ({kind}; {self._described_policies()})"

    def check_memory(self, plan: Config) -> None:
        check_plan(plan, self._movers)
        for policy, spec in self._roster.specs.items():
            footprint = Footprint(
                spec.codecs, self._available, self._world.size, self._world.host_size
            )
            footprint.samples_a_step = min(self._movers, self._roster.policy_of.count(policy))
            footprint.check(spec.config, plan)

    def begin(self) -> None:
        path, world = self.config.warm_start, self._world
        if path:
            stored = world.broadcast(world.on_root(lambda: StoredPolicy.read(Path(path))))
            world.together(lambda: self._warm_start(stored))
        if self.config.self_play:
            self._pool.add(self._backends)

    def end_iteration(self, report: Report) -> dict[str, Any]:
        config, state = self.config, self._state
        columns = [
            *map(return_column, self._roster.names),
            *[AGAINST_POOL] * bool(config.self_play),
        ]
        row = {
            name: mean for name, mean in state.episodes.figures(columns).items() if name in columns
        }
        if config.self_play and state.iteration % config.pool_every == 0:
            self._pool.add(self._backends)
        return row

    def log_rows(self) -> list[tuple[str, dict[str, Any]]]:
        return []

    def stored_policy(self) -> StoredPolicy:
        roster = self._roster
        members = {
            name: StoredPolicy.of(self.policies[name], spec) for name, spec in roster.specs.items()
        }
        return StoredPolicy.joined(members, dict(zip(roster.names, roster.policy_of, strict=True)))

    def write_policy(self, policy: StoredPolicy, file: Path) -> None:
        policy.write(file)

    def state_dict(self) -> dict[str, Any]:
        return {"agents": self._roster.names, "pool": self._pool.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._world.together(lambda: self._check_agents(state.get("agents")))
        self._pool.load_state_dict(state["pool"])

    def close(self) -> None:
        for collector in self.collectors:
            collector.close()

    def _backend(self, policy: str) -> Backend:
        return self._maker.make(self.config.backend, self._roster.specs[policy])

    def _policy(self, policy: str) -> PolicyState:
        config, backend = self.config, self._backends[policy]
        own = backend.module if self._roster.specs[policy].network.has_user_code else None
        return PolicyState(
            backend, backend if config.normalize_obs else None, UserModules.of(config, own)
        )

    def _training_game(self) -> Game:
        game = self._make()
        game.viewer, game.keeps_every_final = self._roster.central, self.config.has_rollout_hook
        return game

    def evaluate(self) -> dict[str, float | None]:
        """In self-play the agents' returns can cancel, so there the opponent is a random player."""
        config, team = self.config, Team(self._roster, self._backends)
        opponent = Team(self._roster, None) if config.self_play else None
        rules = Rules(max_steps=config.eval_max_steps)
        contest = Contest(self._make, team, opponent, Seeds(config.seed, "evaluation"), rules)
        games = contest.play_all(config.eval_episodes, self._world)
        return {"return": mean_return([game.played for game in games], rules)}

    def _warm_start(self, stored: StoredPolicy | None) -> None:
        assert stored
        roster = self._roster
        for name, policy in self.policies.items():
            agents = [a for a, p in zip(roster.names, roster.policy_of, strict=True) if p == name]
            known = [agent for agent in agents if agent in stored.agents]
            if not known and len(stored.members) > 1:
                raise UsageError(
                    f"warm_start has several policies, and none played {agents[0]!r}. Name a run "
                    "with this game's agents, or one with a single policy."
                )
            if len({stored.agents[agent] for agent in known}) > 1:
                log.warning(
                    f"In warm_start, {', '.join(known)} had several policies. Here they share "
                    f"one, which starts from {known[0]}'s. --policies separate keeps them all."
                )
            warm_start(stored.of_agent(known[0] if known else None), roster.specs[name], policy)

    def _check_agents(self, saved: list[str] | None) -> None:
        if saved != self._roster.names:
            raise UsageError(
                f"The run has the agents {saved}, and the environment now has "
                f"{self._roster.names}. Resume with the run's own environment."
            )

    def _notices(self) -> Iterator[str]:
        specs = self._roster.specs.values()
        yield from sorted(
            set.intersection(*(set(inert_in_spaces(self.config, s.codecs)) for s in specs))
        )
        yield from (notice for backend in self._backends.values() for notice in backend.notices)

    def _described_policies(self) -> str:
        counts = {policy: self._roster.policy_of.count(policy) for policy in self._roster.specs}
        return ", ".join(
            f"policy {name} for {n} agent{'s' * (n > 1)}" for name, n in counts.items()
        )


def _check_options(config: Config, roster: Roster) -> None:
    for name, option in OPTIONS.items():
        if option.task == "one agent" and config.is_set(name):
            raise UsageError(f"{name} is not for a PettingZoo environment. Leave it out.")
    if config.vector not in ("auto", "sync", "pettingzoo"):
        raise UsageError(
            f"vector={config.vector} is not for a PettingZoo environment. Leave it out."
        )
    if config.self_play and len(roster.names) < 2:
        raise UsageError("self_play needs two agents or more. Leave it out.")
    trains_hooks = config.has_loss_hook and any(
        parameter.requires_grad
        for hook in hook_modules(config).values()
        for parameter in hook.parameters()
    )
    if trains_hooks and (len(roster.specs) > 1 or config.self_play):
        raise UsageError(
            "A hook with weights of its own trains with one network, so it cannot be combined "
            "with several policies or with self_play. Freeze it, or share one policy."
        )
    if config.batch_auto and len(roster.specs) > 1:
        raise UsageError(
            "batch_auto follows one policy's noise, and there are several. Leave it out."
        )
