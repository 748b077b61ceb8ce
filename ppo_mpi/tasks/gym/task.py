"""The usual task: an actor-critic in Gymnasium environments."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ppo_mpi.base.generators import Generators
from ppo_mpi.base.messages import log
from ppo_mpi.base.ram import typical_growth
from ppo_mpi.config.effects import check_effects, check_kind
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import is_held_out, plan_for
from ppo_mpi.config.recipe import fitted_to
from ppo_mpi.config.resolve import check_sizes
from ppo_mpi.config.sb3_model import Sb3Model
from ppo_mpi.errors import spelled
from ppo_mpi.learn.rollout import Collector, Report, envs_of
from ppo_mpi.learn.state import RunState
from ppo_mpi.nets.backend import Actor
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.actor_critics import ActorCriticTask, spaces_of
from ppo_mpi.tasks.backends import choose_backend, make_backend, may_share_passes
from ppo_mpi.tasks.compiled.source import choose_compiled, own_env
from ppo_mpi.tasks.footprint import Footprint
from ppo_mpi.tasks.from_sb3 import with_its_frames
from ppo_mpi.tasks.gym.adapters import check_borrowing
from ppo_mpi.tasks.gym.checks import scale_warnings
from ppo_mpi.tasks.gym.collector import EnvCollector
from ppo_mpi.tasks.gym.evaluator import EnvEvaluator
from ppo_mpi.tasks.gym.group import EnvGroup, Seeds
from ppo_mpi.tasks.gym.held_out import held_out_source
from ppo_mpi.tasks.gym.source import EnvSource, SeedTrial
from ppo_mpi.tasks.warm_start import sb3_model_of

_ENVS_MEASURED = 5


class EnvTask(ActorCriticTask):
    def __init__(
        self,
        config: Config,
        state: RunState,
        world: World,
        given: Collection[str] | None = None,
        chosen: Mapping[str, Any] = {},
    ) -> None:
        """A new run was `given` some options, and the recipe has `chosen` others."""
        super().__init__(config, state, world)
        self.collectors: list[Collector] = []
        self._groups: list[EnvGroup] = []
        self._held_out = ExitStack()
        self._seeds, model = Seeds(config.seed, "env", state.generation), None
        self._may_fit = given is not None and "shards" not in given
        if config.warm_start and not state.iteration:
            model = world.from_root(lambda: sb3_model_of(config.warm_start, config.normalize_obs))
        self._source = self._new_source()
        try:
            if model:
                self._stack_frames_for(model)
            self._change(**fitted_to(spaces_of([self._source.codecs], False), self.config, chosen))
            self._adopt_normalizer(given or ())
            if self._may_fit:
                self._fit_shards_to_size("num_envs" not in (given or ()))
            self._build()
        except BaseException:
            self.close()
            raise

    def _new_source(self) -> EnvSource:
        config, count = self.config, self._state.plan.num_envs
        if config.adopt_normalizer is None and not self._state.iteration:
            config = replace(config, adopt_normalizer=True)
        sizes = [count // config.shards]
        # A factory that takes num_envs may insist on the size that it had with fewer shards.
        sizes += [n for n in range(sizes[0] + 1, count + 1) if self._may_fit and count % n == 0]
        return EnvSource(config, sizes, self._seeds.of(self._world.shards_of(config.shards).start))

    def _stack_frames_for(self, model: Sb3Model) -> None:
        config = with_its_frames(self.config, model, self._source.codecs.observation)
        if config is not self.config:
            self._source.close()
            self.config, self._state.plan = config, plan_for(config)
            self._source = self._new_source()

    def _adopt_normalizer(self, given: Collection[str]) -> None:
        clip = self._source.adopted_clip
        if clip is not None and not self._state.iteration:
            own = {"clip_obs": float(clip)} if clip < math.inf and "clip_obs" not in given else {}
            self._change(adopt_normalizer=True, normalize_obs=True, **own)
            log.info(
                "normalize_obs takes the place of the wrapper that normalises observations, so "
                "that the policy holds the statistics. The policy takes raw observations."
            )

    def _fit_shards_to_size(self, may_round: bool) -> None:
        """A vector environment of a fixed size is one shard, so num_envs gives their count."""
        count, factory = self.config.num_envs, self._source.factory
        if factory and (size := factory.fixed_size):
            if may_round and not factory.is_borrowed:
                count = -(-count // size) * size
            shards = max(1 if factory.is_borrowed else count // size, self._world.size)
            self._change(shards=shards, num_envs=count)

    def _change(self, **options: Any) -> None:
        self.config = replace(self.config, **options)
        self._source.config = replace(self._source.config, **options)
        self._state.plan = plan_for(self.config)

    def _build(self) -> None:
        config, state, world, source = self.config, self._state, self._world, self._source
        check_sizes(config, state.plan, movers=1, is_new=not state.iteration)
        check_kind(config, "one agent")
        if source.factory and source.factory.is_borrowed:
            check_borrowing(config)
        self._footprints[""] = Footprint(config, source.codecs)
        self.check_memory(state.plan)
        spec = ModelSpec(config, source.codecs)
        name, self.why_this_backend = choose_backend(spec)
        self.env_params = tuple(getattr(own_env(source), "params", ()))
        self._compiled = choose_compiled(source, bool(state.iteration))
        shards = world.shards_of(config.shards)
        # A fused row's bits do not depend on its neighbours, nor do a single environment's.
        is_joint = source.vector == "sync" and (name == "fused" or may_share_passes(spec))
        together = [shards] if is_joint else [range(shard, shard + 1) for shard in shards]
        indices = [envs_of(own, config.shards, state.plan.num_envs) for own in together]
        seeds_are_untried = self._make_groups(indices)
        vector = "compiled" if self._compiled else source.vector
        self.config = config = replace(config, backend=name, vector=vector)
        self._check_lives()
        check_effects(config, stagger=("environments that reset singly", source.vector == "sync"))
        self._specs[""] = spec = ModelSpec(config, source.codecs, "mask" in self._groups[0].obs)
        joint = shards if is_joint else None
        backend = make_backend(name, spec, world.host_rank, joint)
        self._add_policies({"": backend})
        self.policy = self.policies[""]
        self.collectors += self._collectors(together, backend)
        played = source
        if is_held_out(config):  # last, so that training's environments are made as without it
            played = self._held_out.enter_context(held_out_source(spec, source))
        self._restarts = source.restarts
        self._may_diverge = source.may_diverge or played.may_diverge
        self._evaluator = EnvEvaluator(played, backend, self._rules, world.pulse)
        untried = spelled("; --check-env always tests its seeding") if seeds_are_untried else ""
        self.title = f"{name_of(config.env)} ({vector} environments{untried})"

    def _collectors(self, together: list[range], actor: Actor) -> Sequence[Collector]:
        shared = actor, self.config, self._state, self._hooks[""], self._world.pulse
        parts = [(envs, own, *shared) for envs, own in zip(self._groups, together, strict=True)]
        if not self._compiled:
            return [EnvCollector(*part) for part in parts]
        from ppo_mpi.tasks.compiled import collector  # which imports Numba

        own = [collector.CompiledCollector(*part) for part in parts]
        return [collector.AuditedCollector(own, self._compiled, self._world, self._group)]

    @property
    def vector(self) -> str:
        """How the environments are stepped now, which the audit may have changed."""
        return getattr(self.collectors[0], "vector", self.config.vector)

    def _group(self, make: Callable[..., EnvGroup], indices: Sequence[int]) -> EnvGroup:
        envs = make(indices, self._seeds)
        envs.keeps_every_final = self.config.has_rollout_hook
        envs.info_keys = self.config.step_info_keys
        self._groups.append(envs)
        return envs

    def _make_groups(self, indices: Sequence[list[int]]) -> bool:
        """Returns whether a trial of the seeding was due, but too slow or not safe."""
        config, state, world, source = self.config, self._state, self._world, self._source
        self.check_memory(state.plan)
        is_sync = source.vector == "sync"
        if is_sync:
            ahead = min(_ENVS_MEASURED, state.plan.num_envs // config.shards - 1)
            later = (Generators(self._seeds.of(index)) for index in indices[0][1:])
            self._footprints[""].env_bytes = typical_growth(
                lambda: source.make_ahead(generators=next(later)), ahead
            )
            self.check_memory(state.plan)
        trial = SeedTrial(source, indices[0], sum(map(len, indices)) if is_sync else len(indices))
        trial.is_due &= world.is_root and not state.iteration
        # Compiled code can reach no generator but its own, and no other instance.
        trial.is_due &= not self._compiled or config.check_env == "always"
        trial.before_training_envs()
        for own in indices:
            self._group((self._compiled or source).group, own)
        trial.after_training_envs()
        return trial.is_due

    def check_memory(self, plan: Config) -> None:
        self._source.check_size(plan.num_envs)
        super().check_memory(plan)

    def evaluate(self) -> dict[str, float | None]:
        try:
            return super().evaluate()
        except Exception as error:
            if isinstance(episode := getattr(error, "evidence", None), dict):
                episode["is_evaluation"] = True  # so that it is replayed in the task that failed
            raise

    def end_iteration(self, report: Report) -> dict[str, Any]:
        if self._world.is_root:
            self._warn_of_doubts(report)
        if self._state.iteration == 1:
            self._world.on_root(lambda: self._check_lives(has_played=True))
        return super().end_iteration(report)

    def close(self) -> None:
        self.collectors.clear()
        self._held_out.close()
        while self._groups:
            self._groups.pop().close()
        self._source.close()

    def _warn_of_doubts(self, report: Report) -> None:
        config = self.config
        if report.extra or config.normalize_obs:
            codec, latest = self._source.codecs.observation, report.observations
            for text in scale_warnings(report.extra, latest, self.policy, config, codec):
                log.warning(text)

    def _check_lives(self, has_played: bool = False) -> None:
        """Compiled tasks and Gymnasium's own have none. Of others, only the first steps tell."""
        checks, factory = self._source.checks, self._source.factory
        has_none = self._compiled or (factory and factory.is_from_library and not factory.is_ale)
        if has_played and checks.steps:
            has_none = has_none or "lives" not in checks.info_keys
        check_effects(self.config, episodic_life=("info['lives']", not has_none))
