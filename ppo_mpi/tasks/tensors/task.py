"""An actor-critic in simulators: by default one for each rank, on that rank's device."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppo_mpi.base.bundles import TORCH_CHECKPOINT, kind_of_file
from ppo_mpi.base.messages import log
from ppo_mpi.config.effects import check_effects, check_kind
from ppo_mpi.config.naming import EPOCH_COLUMNS, METRIC_COLUMNS
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import for_evaluation, is_held_out, plan_for
from ppo_mpi.config.recipe import envs_in_simulators, fitted_to
from ppo_mpi.config.resolve import check_sizes, implied_evaluations
from ppo_mpi.config.schedule import batch_sizes_passed
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.rollout import Collector, Report, envs_of
from ppo_mpi.learn.state import RunState
from ppo_mpi.nets.devices import pick_device
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.actor_critics import ActorCriticTask, spaces_of
from ppo_mpi.tasks.backends import choose_backend, make_backend
from ppo_mpi.tasks.footprint import Footprint
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.held_out import naming_eval_env
from ppo_mpi.tasks.tensors.collector import SimulatorCollector
from ppo_mpi.tasks.tensors.evaluator import SimulatorEvaluator
from ppo_mpi.tasks.tensors.simulator import Maker, Simulator, codecs_of

_FOR_GYMNASIUM = "wrappers frame_stack atari_preprocessing episodic_life env_restarts".split()  # noqa: SIM905
_OWN_COLUMNS = METRIC_COLUMNS | EPOCH_COLUMNS | {"explained_variance"}


class SimulatorTask(ActorCriticTask):
    def __init__(
        self,
        config: Config,
        state: RunState,
        world: World,
        given: Collection[str] | None = None,
        chosen: Mapping[str, Any] = {},
        resharded: bool = False,
    ) -> None:
        """A new run was `given` some options, and the recipe has `chosen` others."""
        super().__init__(config, state, world)
        self.collectors: list[Collector] = []
        self._simulators: list[Simulator] = []
        _check_options(config)
        # Before any is made, so that a simulator on "cuda" is on this rank's.
        self._device = pick_device(config.device, world.host_rank)
        self._maker = Maker(config, self._device)
        try:
            self._make_simulators(given, chosen, resharded)
            if given is not None:
                self._fit(given, chosen)
            self._build()
        except BaseException:
            self.close()
            raise

    def _change(self, **options: Any) -> None:
        self.config = replace(self.config, **options)
        self._state.plan = plan_for(self.config)

    def _make_simulators(
        self, given: Collection[str] | None, chosen: Mapping[str, Any], resharded: bool
    ) -> None:
        is_free = {name: given is not None and name not in given for name in ("shards", "num_envs")}
        self._change(vector="tensors", **{"shards": self._world.size} if is_free["shards"] else {})
        if "num_envs" in chosen and "num_envs" not in self.config.schedule:
            self._change(num_envs=envs_in_simulators(self.config, chosen))
        config, seeds = self.config, Seeds(self.config.seed, "env", self._state.generation)
        for shard in self._world.shards_of(config.shards):
            count = len(range(shard, self._state.plan.num_envs, config.shards))
            made = Simulator(self._maker, count, seeds, shard)
            self._simulators.append(made)
            self._check(made)
        if self._maker.takes_size:
            return
        if is_free["num_envs"] or resharded:
            self._change(num_envs=(total := config.shards * made.size))
            if resharded:
                log.info(f"num_envs changes from {config.num_envs} to {total}, with the shards.")
        elif given is None and made.size != count:
            raise UsageError(
                f"env={self._maker.name} has {made.size} environments, and the run's simulator "
                f"had {count}. Build it with as many."
            )

    def _check(self, made: Simulator) -> None:
        if sum(own.env is made.env for own in self._simulators) > 1:
            raise UsageError(
                f"env={self._maker.name} is one simulator, and this rank has several of the "
                f"{self.config.shards} shards. Start as many ranks, pass --shards "
                f"{self._world.size}, or pass a function of num_envs that makes new ones."
            )
        found, own = made.device, self._device
        if found.type != own.type or (own.type != "cpu" and found.index not in (None, own.index)):
            remedy = f"Pass --device {found.type}, or make" if found.type != own.type else "Make"
            raise UsageError(
                f"The simulator is on {found}, and rank {self._world.rank} trains on {own}. "
                f"{remedy} it with device={own.type!r}."
            )

    def _fit(self, given: Collection[str], chosen: Mapping[str, Any]) -> None:
        """Which groups are read, and what the recipe makes of those."""
        config, groups = self.config, list(self._simulators[0].observation_space)
        if not config.obs_keys:
            own = [name for name in ("policy", "actor") if name in groups][:1]
            if not own and len(groups) > 1:
                raise UsageError(
                    f"The simulator has no group named policy or actor, only {groups}. Name those "
                    "that the policy reads with --obs-keys."
                )
            self._change(obs_keys=tuple(own or groups))
        # A run's own file says which it read, and rsl_rl's does not.
        has_choice = (
            "critic_keys" in given
            or config.critic_keys
            or (config.warm_start and kind_of_file(Path(config.warm_start)) != TORCH_CHECKPOINT)
            or config.networks in ("shared", "detached")
        )
        if "critic" in groups and "critic" not in self.config.obs_keys and not has_choice:
            self._change(critic_keys=("critic",))
        spaces = spaces_of([codecs_of(self._simulators[0], self.config)], False)
        fitted = fitted_to(spaces._replace(is_simulator=True), self.config, chosen)
        # Under invariant scaling, a batch other than the reference would resize the simulators.
        if config.batch_scaling == "invariant" and "batch_size" in fitted:
            if "reference_batch_size" in given or batch_sizes_passed(config, 0):
                del fitted["batch_size"]
            else:
                fitted["reference_batch_size"] = fitted["batch_size"]
        self._change(**fitted)
        if config.device != "cpu" and "reduce" not in given:  # ordered sums cross the host
            self._change(reduce="native")
        self._change(**implied_evaluations(self.config, given))

    def _build(self) -> None:
        config, state, world = self.config, self._state, self._world
        check_sizes(config, state.plan, movers=1, is_new=not state.iteration)
        codecs = codecs_of(self._simulators[0], config)
        self._footprints[""] = Footprint(config, codecs)
        self.check_memory(state.plan)
        name, self.why_this_backend = choose_backend(ModelSpec(config, codecs))
        self.config = config = replace(config, backend=name)
        self._specs[""] = spec = ModelSpec(config, codecs)
        backend = make_backend(name, spec, world.host_rank)
        self._add_policies({"": backend})
        has_clock = hasattr(self._simulators[0].env, "episode_length_buf")
        check_effects(config, stagger=("the simulator's episode_length_buf", has_clock))
        for shard, simulator in zip(world.shards_of(config.shards), self._simulators, strict=True):
            own = range(shard, shard + 1)
            simulator.read(
                codecs, envs_of(own, config.shards, state.plan.num_envs), config.stagger > 0
            )
            parts = own, backend, config, state, self._hooks[""], world.pulse
            self.collectors.append(SimulatorCollector(simulator, *parts))  # type: ignore[arg-type]
        self.title = f"{self._maker.name} (a simulator of tensors)"
        if self._maker.is_borrowed and config.eval_every and config.eval_env is None:
            raise UsageError(
                "A built simulator cannot be combined with eval_every: that takes making another. "
                "Pass one as --eval-env, or pass a function of num_envs as env."
            )
        with naming_eval_env(config) if is_held_out(config) else nullcontext():
            maker = Maker(for_evaluation(config), self._device)
        self._evaluator = evaluator = SimulatorEvaluator(
            maker, spec, backend, self._rules, world.pulse
        )
        if is_held_out(config):
            with naming_eval_env(config), evaluator.simulator():
                pass

    def check_memory(self, plan: Config) -> None:
        size = self._simulators[0].size
        if not self._maker.takes_size and plan.num_envs != size * plan.shards:
            raise UsageError(
                f"env={self._maker.name} has a fixed size of {size} environments, so with "
                f"shards={plan.shards}, num_envs must be {size * plan.shards}, not "
                f"{plan.num_envs}. Leave it out, or pass a function of num_envs."
            )
        super().check_memory(plan)

    def end_iteration(self, report: Report) -> dict[str, Any]:
        config, columns = self.config, {}
        taken = {*_OWN_COLUMNS, *config.info_keys, *config.schedule, *(report.reward_terms or ())}
        for key, (total, count) in sorted(report.extra.items()):
            own = key.strip("/")
            is_taken = own in taken or (config.advantages and own.startswith("mean_"))
            columns[f"log/{own}" if is_taken else own] = float(total / count) if count else None
        return columns

    def close(self) -> None:
        self.collectors.clear()
        while self._simulators:
            self._simulators.pop().close()


def _check_options(config: Config) -> None:
    check_kind(config, "one agent")
    unfit = [name for name in _FOR_GYMNASIUM if config.is_set(name)]
    for name in unfit + [f"vector={config.vector}"] * (config.vector not in ("auto", "tensors")):
        raise UsageError(f"{name} is not for a simulator of tensors. Leave it out.")
