"""The task with several agents: their policies, their games, and their opponents."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.base.messages import log
from ppo_mpi.base.ram import typical_growth
from ppo_mpi.config.effects import check_kind
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import check_plan, for_evaluation, plan_for
from ppo_mpi.config.recipe import fitted_to
from ppo_mpi.config.resolve import check_sizes
from ppo_mpi.config.trust import Origin
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.rollout import Report
from ppo_mpi.learn.state import Episode, RunState
from ppo_mpi.nets.backend import Backend
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.user_modules import hook_modules
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.actor_critics import ActorCriticTask, spaces_of
from ppo_mpi.tasks.agents.collector import AgentsCollector, Table
from ppo_mpi.tasks.agents.evaluator import AgentsEvaluator
from ppo_mpi.tasks.agents.games import Game, GameFactory, first_game
from ppo_mpi.tasks.agents.match import AGAINST_OPPONENT, AGAINST_POOL, return_column
from ppo_mpi.tasks.agents.opponents import OPPONENT, Opponent, Opponents
from ppo_mpi.tasks.agents.players import Networks, Player, RandomPlayer
from ppo_mpi.tasks.agents.roster import Roster, SeparateBackends, roster_for
from ppo_mpi.tasks.agents.trial import try_seeding
from ppo_mpi.tasks.backends import choose_backend
from ppo_mpi.tasks.evaluation import Result
from ppo_mpi.tasks.footprint import Footprint
from ppo_mpi.tasks.gym.checks import scale_warnings
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.held_out import naming_eval_env
from ppo_mpi.tasks.policy_file import StoredPolicy

# Less growth of the process, as one game is made, may be its allocator's.
_LARGE_GAME = 2**23


class AgentsTask(ActorCriticTask):
    _evaluator: AgentsEvaluator

    def __init__(
        self,
        config: Config,
        state: RunState,
        world: World,
        chosen: Mapping[str, Any] = {},
        origin: Origin | None = None,
    ) -> None:
        """`origin` is that of the run which is resumed."""
        super().__init__(config, state, world)
        self._origin = origin
        self._opponent: Opponent | None = None
        self._make, seeds = GameFactory(config), Seeds(config.seed, "spaces")
        made: list[Game] = []
        grown = typical_growth(lambda: made.append(self._make(seeds.of(0))), 1)
        game = first_game(lambda seed: made.pop() if made else self._make(seed), seeds, config)
        with closing(game):
            roster = Roster(game, replace(config, vector="pettingzoo"))
            spaces = spaces_of([spec.codecs for spec in roster.specs.values()], True)
            if fitted := fitted_to(spaces, config, chosen):
                self.config = config = replace(config, **fitted)
                state.plan = plan_for(config)
                roster = Roster(game, replace(config, vector="pettingzoo"))
        self._roster = roster
        # In one step of a turn-based game, only one agent moves.
        self._movers = 1 if game.is_turn_based else len(roster.names)
        _check_options(config, roster)
        check_sizes(config, state.plan, self._movers, is_new=not state.iteration)
        self._specs = roster.specs
        self._agents = dict(zip(roster.names, roster.policy_of, strict=True))
        counts = Counter(roster.policy_of)
        for policy, spec in roster.specs.items():
            samples = min(self._movers, counts[policy])
            self._footprints[policy] = Footprint(spec.config, spec.codecs, samples)
            self._footprints[policy].env_bytes = grown if grown > _LARGE_GAME else 0
        self.check_memory(state.plan)
        is_tried = config.check_env == "always" or (config.check_env == "auto" and game.unsaved)
        if is_tried and world.is_root and not state.iteration:
            try_seeding(self._viewed_game, roster, seeds.of(0), config.check_env == "auto")
        # Each trial builds a network, so policies with equal spaces share one.
        kinds = {repr(roster.spaces[agent]): p for agent, p in enumerate(roster.policy_of)}
        choices = [choose_backend(roster.specs[policy]) for policy in kinds.values()]
        name, self.why_this_backend = max(choices, key=lambda choice: choice[0] == "torch")
        self.config = config = replace(config, backend=name, vector="pettingzoo")
        self.check_memory(state.plan)

        self._maker = SeparateBackends(world.host_rank)
        self._backends = {policy: self._backend(policy) for policy in roster.specs}
        self._add_policies(self._backends)
        self._opponents = Opponents(config, self._backend)
        table = Table(
            *(config, state, roster, self._backends, self._hooks, self._opponents),
            *(self._viewed_game, world.pulse, self._restarts.append),
        )
        self.collectors = [
            AgentsCollector(table, shard) for shard in world.shards_of(config.shards)
        ]
        self._evaluator = self._new_evaluator()
        if roster.has_opponent:
            self.score_names = "return", *map(_win_score, self._evaluator.roster.names)
        self._is_contest = False
        kind = "turn-based" if game.is_turn_based else "parallel"
        policies = (f"policy {name} for {n} agent{'s' * (n > 1)}" for name, n in counts.items())
        self.title = f"{name_of(config.env)} ({kind}; {', '.join(policies)})"

    def check_memory(self, plan: Config) -> None:
        check_plan(plan, self._movers)
        super().check_memory(plan)

    def begin(self) -> None:
        super().begin()
        if self.config.self_play:
            self._opponents.add_to_pool(self._backends)
        if self._roster.has_opponent:
            self._seat(Opponent.read(self.config.opponent, self.config.trust, self._world))

    def begin_from_edits(self) -> None:
        """The pool's first opponent is the policy that training starts from."""
        if self.config.self_play and not self._state.iteration:
            self._opponents.load_state_dict({"added": 0, "slots": []})
            self._opponents.add_to_pool(self._backends)

    def evaluate(self) -> dict[str, float | None]:
        self._look_for_contest()
        if self._is_contest and not self._evaluator.opponent:
            self._evaluator = replace(self._evaluator, opponent=RandomPlayer())
        scores = super().evaluate()
        if self._evaluator.opponent and scores["return"] == self._state.best_return:
            self._state.best_return = None  # this opponent cannot part them, so take the later
        return scores

    def end_iteration(self, report: Report) -> dict[str, Any]:
        config, state = self.config, self._state
        columns = [return_column(agent) for agent in self._roster.names]
        columns += [AGAINST_POOL] if config.self_play else []
        columns += [AGAINST_OPPONENT] if config.self_play and self._opponent else []
        self._opponents.follow()
        if config.self_play and state.iteration % config.pool_every == 0:
            self._opponents.add_to_pool(self._backends)
        if self._world.is_root:
            self._warn_of_scales()
        self._look_for_contest()
        if self._is_contest and not state.plan.eval_every:
            state.best_return = None  # so the latest policy is the best
        figures = state.episodes.figures(columns)
        return {name: figures[name] for name in columns} | super().end_iteration(report)

    def diagnose(self, report: Report, figures: dict[str, Any]) -> str | None:
        # The mean return of a contest never rises, and one policy's signs are not the team's.
        is_plain = len(self._specs) == 1 and not self._is_contest
        return super().diagnose(report, figures) if is_plain else None

    def stored_policy(self) -> StoredPolicy:
        stored = super().stored_policy()
        return self._opponent.beside(stored) if self._opponent else stored

    def state_dict(self) -> dict[str, Any]:
        own = {"agents": self._roster.names, "pool": self._opponents.state_dict()}
        own |= {"opponent": self._opponent.state_dict()} if self._opponent else {}
        return super().state_dict() | own | {"is_contest": self._is_contest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._world.together(lambda: self._check_agents(state.get("agents")))
        super().load_state_dict(state)
        self._opponents.load_state_dict(state["pool"])
        if self.config.opponent is not None:
            self._seat(Opponent.restored(self.config.opponent, state["opponent"], self._origin))
        self._is_contest = state.get("is_contest", bool(self.config.self_play))

    def close(self) -> None:
        has_failed = any(collector.failures.has_given_up for collector in self.collectors)
        for collector in self.collectors:
            collector.close(quietly=has_failed)

    def _scores(self, results: list[Result]) -> dict[str, float | None]:
        scores = dict.fromkeys(self.score_names) | super()._scores(results)
        seats = self._evaluator.figures(results)["agents"] if self._opponent else {}
        return scores | {_win_score(a): own["wins"] / own["episodes"] for a, own in seats.items()}

    def _new_evaluator(self) -> AgentsEvaluator:
        """The live networks play its game, so that must show them what training's does."""
        config, make, roster = for_evaluation(self.config), self._make, self._roster
        if config is not self.config:
            with naming_eval_env(self.config):
                with closing(self._first_game(make := GameFactory(config))) as game:
                    roster = roster_for(game, config, self._agents, self._specs)
                for policy, spec in roster.specs.items():
                    _check_alike(self._specs[policy], spec)
        rest = self._rules, self._world.pulse, self._restarts
        return AgentsEvaluator(config, make, roster, Networks(self._backends), None, *rest)

    def _seat(self, opponent: Opponent) -> None:
        """Collective. In training's games, and in those of evaluations."""

        def player(make: Callable[[int], Game]) -> Player:
            with closing(self._first_game(make)) as game:
                return opponent.player(game, self.config, self._maker, always_samples=True)

        self._opponent, make = opponent, self._evaluator.make_game
        self._opponents.players[OPPONENT] = own = self._world.together(lambda: player(self._make))
        if make is not self._make or not opponent.policy:  # an object may have state of its own
            own = self._world.together(lambda: player(make))
        self._evaluator = replace(self._evaluator, opponent=own)
        if self._world.is_root:
            opponent.note_as_own(Path(self.config.out or "."))

    def _first_game(self, make: Callable[[int], Game]) -> Game:
        return first_game(make, Seeds(self.config.seed, "spaces"), self.config)

    def _warn_of_scales(self) -> None:
        for policy, (scales, latest) in self.collectors[0].scales.items():
            codec = self._specs[policy].codecs.observation
            for text in scale_warnings(scales, latest, self.policies[policy], self.config, codec):
                log.warning(text)

    def _look_for_contest(self) -> None:
        """Where one agent's gain is another's loss, their mean return says nothing of skill."""
        episodes, names = self._state.episodes.latest, self._roster.names
        if self._is_contest or (self._opponent and not self.config.self_play):
            return  # against a fixed opponent, only the learner's return counts
        if self.config.self_play or _are_opposed(names, episodes):
            self._is_contest, self._state.best_return = True, None

    def _backend(self, policy: str) -> Backend:
        return self._maker.make(self.config.backend, self._roster.specs[policy])

    def _viewed_game(self, seed: int) -> Game:
        game = self._make(seed)
        game.viewer, game.keeps_every_final = self._roster.central, self.config.has_rollout_hook
        game.info_keys = self.config.step_info_keys
        return game

    def _check_agents(self, saved: list[str] | None) -> None:
        if saved != self._roster.names:
            raise UsageError(
                f"The run has the agents {saved}, and the environment now has "
                f"{self._roster.names}. Resume with the run's own environment."
            )


def _win_score(agent: str) -> str:
    return f"win_rate/{agent}"


def _check_alike(trained: ModelSpec, found: ModelSpec) -> None:
    if trained.masked != found.masked:
        raise UsageError("Either it or the training game has action masks. Give them to both.")
    if trained.codecs.observation.features != found.codecs.observation.features:
        raise UsageError("Its central state has another size. Leave out central_critic.")


def _are_opposed(agents: list[str], episodes: Sequence[Episode]) -> bool:
    """Whether some agent's return falls as the others' sum rises, beyond what chance would give."""
    if len(episodes) < 10:
        return False
    columns = [return_column(agent) for agent in agents]
    own = np.array([[episode[4].get(column, 0.0) for column in columns] for episode in episodes])
    own -= own[0]  # so that a return that never changes is exactly 0
    own -= own.mean(axis=0)
    others = own.sum(axis=1, keepdims=True) - own
    spread = np.sqrt((own**2).sum(axis=0) * (others**2).sum(axis=0))
    # Four standard errors of a correlation; or among few episodes, returns that cancel exactly.
    least = min(4 / math.sqrt(len(episodes)), 1 - 1e-9)
    return bool(((own * others).sum(axis=0) < -least * spread).any())


def _check_options(config: Config, roster: Roster) -> None:
    check_kind(config, "agents")
    if config.vector not in ("auto", "sync", "pettingzoo"):
        raise UsageError(
            f"vector={config.vector} is not for a PettingZoo environment. Leave it out."
        )
    for name in "self_play", "opponent":
        if config.is_set(name) and len(roster.names) < 2:
            raise UsageError(f"{name} needs two agents or more. Leave it out.")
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
