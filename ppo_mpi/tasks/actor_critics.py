"""What the tasks with one agent and with several share: policies, their RAM, and restarts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ppo_mpi.base.files import RESTARTS
from ppo_mpi.base.messages import log
from ppo_mpi.base.ram import available_bytes
from ppo_mpi.base.secrets import hidden
from ppo_mpi.config.effects import check_effects
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import is_held_out
from ppo_mpi.config.recipe import SMALL_IMAGE, Spaces
from ppo_mpi.learn.hooks import RolloutHooks
from ppo_mpi.learn.rollout import Report
from ppo_mpi.learn.state import PolicyState, RunState, in_force
from ppo_mpi.nets.backend import Backend
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.network import ModelSpec, uniform_layers
from ppo_mpi.nets.user_modules import UserModules
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.evaluation import Evaluator, Result, Rules, evaluate
from ppo_mpi.tasks.footprint import Footprint, check_footprints
from ppo_mpi.tasks.health import diagnose
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tasks.restarts import DIVERGENCE, Restart
from ppo_mpi.tasks.warm_start import warm_start


class ActorCriticTask:
    """A subclass fills in specs and footprints, calls `_add_policies`, and sets `_evaluator`."""

    score_names: Sequence[str] = ("return",)
    _evaluator: Evaluator

    def __init__(self, config: Config, state: RunState, world: World) -> None:
        self.config, self._state, self._world = config, state, world
        self._available, self._resumed_at = 0, state.iteration
        self._rules = Rules(config.eval_episodes, config.seed, config.eval_max_steps)
        # Each agent's policy; empty with a single agent.
        self._agents: dict[str, str] = {}
        # By policy.
        self._specs: dict[str, ModelSpec] = {}
        self._footprints: dict[str, Footprint] = {}
        self._hooks: dict[str, RolloutHooks] = {}
        self.policies: dict[str, PolicyState] = {}
        # This rank's that are not yet logged. A simulation that diverges adds some unasked.
        self._restarts, self._may_diverge = list[Restart](), False
        self._restart_count, self._restart_rows = 0, list[dict[str, Any]]()

    def check_memory(self, plan: Config) -> None:
        if not self.policies:  # the libraries that load as they are built take their share
            self._available = available_bytes(self._world.host_size)
        each = list(self._footprints.values())
        plan = replace(plan, backend=self.config.backend, vector=self.config.vector)
        check_footprints(each, plan, self._available, self._world, self._resumed_at)

    def begin(self) -> None:
        if self.config.warm_start:
            path = Path(self.config.warm_start)
            warm_start(path, self.policies, self._specs, self._agents, self._world)
        elif not (self.config.orthogonal_init or self.config.model):
            for name, spec in self._specs.items():
                backend = self.policies[name].backend
                backend.load_tensors(uniform_layers(backend.tensors(), spec.config.seed))

    def evaluate(self) -> dict[str, float | None]:
        # A curriculum would move a held-out task, which is there to stand still.
        calls = () if is_held_out(self.config) else in_force(self._state.calls)
        rules = self._rules._replace(calls=calls)
        self._note_restarts("training")
        results = evaluate(replace(self._evaluator, rules=rules), self._world)  # type: ignore[type-var]
        self._note_restarts("evaluation")
        if not all(result.ended for result in results):
            log.warning(
                f"An evaluation episode did not end in {self._rules.max_steps:,} steps, and was "
                "cut off with its return so far. Give the environment a time limit, or set "
                "--eval-max-steps."
            )
        return self._scores(results)

    def end_iteration(self, report: Report) -> dict[str, Any]:
        self._note_restarts("training")
        is_shown = self.config.env_restarts or self._restart_count
        return {"env_restarts": self._restart_count} if is_shown else {}

    def diagnose(self, report: Report, figures: dict[str, Any]) -> str | None:
        return diagnose(
            self._state, report, figures, next(iter(self._specs.values())).codecs.action
        )

    def log_rows(self) -> list[tuple[str, dict[str, Any]]]:
        rows, self._restart_rows = self._restart_rows, []
        return [(RESTARTS, row) for row in rows]

    def state_dict(self) -> dict[str, Any]:
        return {"restarts": self._restart_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restart_count = state.get("restarts", 0)
        self._restarts.clear()  # these first resets are not the run's, which are restored

    def stored_policy(self) -> StoredPolicy:
        own = {name: StoredPolicy.of(self.policies[name], s) for name, s in self._specs.items()}
        stored = StoredPolicy.joined(own, self._agents) if self._agents else own[""]
        return replace(stored, calls=in_force(self._state.calls))

    def write_policy(self, policy: StoredPolicy, file: Path) -> None:
        policy.write(file)

    def _scores(self, results: list[Result]) -> dict[str, float | None]:
        return {"return": sum(result.total for result in results) / len(results)}

    def _add_policies(self, backends: dict[str, Backend]) -> None:
        config, state = self.config, self._state
        for name, backend in backends.items():
            self._footprints[name].weights = backend.size
            self._footprints[name].masked = self._specs[name].masked
            own = backend.module if self._specs[name].has_user_code else None
            if config.model and not state.iteration:
                from ppo_mpi.nets.probes import check_rows_apart

                check_rows_apart(backend.module)  # type: ignore[arg-type]
            normalised = backend if config.normalize_obs else None
            modules = UserModules.of(config, own)
            pooled = self._specs[name].pooled_columns
            self.policies[name] = PolicyState(
                backend, normalised, modules, config.unit_free, pooled
            )
            self._hooks[name] = RolloutHooks(config, state, self.policies[name])
        ranks, each = self._world.host_size, self._footprints.values()
        # The estimate counts these too. Games are made later, by the first rollout.
        envs = 0 if self._agents else state.plan.num_envs // self._world.size
        built = sum(own.backend(state.plan) + envs * own.env_bytes for own in each)
        self._available = min(self._available, available_bytes(ranks) + ranks * built)
        self.check_memory(state.plan)
        _check_effects_in_spaces(config, [spec.codecs for spec in self._specs.values()])
        for backend in backends.values() if state.iteration == 0 else ():
            for text in backend.optimizer.notices if backend.optimizer else ():
                log.warning(text)

    def _note_restarts(self, phase: str) -> None:
        """Collective. Log rows for all ranks' restarts since the last call."""
        if not (self.config.env_restarts or self._may_diverge):
            return
        restarts = sorted(self._world.allgather_shards(self._restarts))
        self._restarts.clear()
        self._restart_count += len(restarts)
        for error in sorted({restart.error for restart in restarts}):
            what = f"An environment failed with {error}. It was rebuilt, and its episode cut."
            if error == DIVERGENCE:
                what = "MuJoCo's simulation diverged. That step was dropped, and its episode ended."
            log.warning(f"{what} {RESTARTS} lists each such failure.")
        when = {"iteration": self._state.iteration, "phase": phase}
        self._restart_rows += [when | hidden(restart._asdict()) for restart in restarts]


def spaces_of(policies: list[Codecs], has_agents: bool) -> Spaces:
    seen = [codecs.observation for codecs in policies]
    sizes = [[image.size for image in own.flat_images.values()] for own in seen]
    return Spaces(
        features=max(own.features - sum(flat) for own, flat in zip(seen, sizes, strict=True)),
        has_images=any(own.images for own in seen) or max(chain([0], *sizes)) > SMALL_IMAGE,
        has_whole_numbers=any(
            leaf.space.dtype.kind != "f" for own in policies for leaf in own.observation.vectors
        ),
        has_continuous_actions=any(codecs.action.continuous for codecs in policies),
        has_agents=has_agents,
    )


def _check_effects_in_spaces(config: Config, policies: list[Codecs]) -> None:
    """An option that one of the policies uses has an effect."""
    seen = [codecs.observation for codecs in policies]
    vector = "observations other than images", any(own.features for own in seen)
    # An explicit encoder sets small_images, and answers for it.
    has_grid = any(own.has_grids for own in seen) or config.is_set("encoder")
    images = "an image observation", any(own.has_images for own in seen)
    if images[1] and config.encoder != "small":
        larger = f"an image of more than flat_images={config.flat_images} values"
        images = larger, any(own.images for own in seen)
    check_effects(
        config,
        encoder=images,
        small_images=("a small grid as the only image", has_grid),
        log_std=("continuous actions", any(codecs.action.continuous for codecs in policies)),
        bound_coef=("bounded Gaussian actions", any(own.action.is_clipped for own in policies)),
        hidden=vector,
        value_hidden=vector,
        activation=vector,
        layer_norm=vector,
        normalize_obs=vector,
        novelty=vector,
    )
