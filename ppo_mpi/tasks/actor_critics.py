"""What the tasks in environments share, with one agent or several: a policy is an actor-critic."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ppo_mpi.base.messages import log
from ppo_mpi.base.ram import available_bytes
from ppo_mpi.config.options import Config
from ppo_mpi.config.resolve import find_preset
from ppo_mpi.learn.hooks import RolloutHooks
from ppo_mpi.learn.state import PolicyState, RunState
from ppo_mpi.nets.backend import Backend
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.user_modules import UserModules
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.evaluation import Evaluator, Rules, evaluate
from ppo_mpi.tasks.footprint import Footprint
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tasks.warm_start import warm_start


class ActorCriticTask:
    """A subclass fills in specs and footprints, calls `_add_policies`, and sets `_evaluator`."""

    score_names: Sequence[str] = ("return",)
    _evaluator: Evaluator

    def __init__(self, config: Config, state: RunState, world: World) -> None:
        self.config, self._state, self._world = config, state, world
        self._available = available_bytes(world.host_size)
        self._rules = Rules(config.eval_episodes, config.seed, config.eval_max_steps)
        # Each agent's policy; empty with a single agent.
        self._agents: dict[str, str] = {}
        # By policy.
        self._specs: dict[str, ModelSpec] = {}
        self._footprints: dict[str, Footprint] = {}
        self._hooks: dict[str, RolloutHooks] = {}
        self.policies: dict[str, PolicyState] = {}

    def check_memory(self, plan: Config) -> None:
        for footprint in self._footprints.values():
            footprint.check(plan, self._available, self._world)

    def begin(self) -> None:
        if self.config.warm_start:
            path = Path(self.config.warm_start)
            warm_start(path, self.policies, self._specs, self._agents, self._world)

    def evaluate(self) -> dict[str, float | None]:
        results = evaluate(self._evaluator, self._world)
        if not all(result.ended for result in results):
            log.warning(
                f"An evaluation episode did not end in {self._rules.max_steps:,} steps, and was "
                "cut off with its return so far. Give the environment a time limit, or set "
                "--eval-max-steps."
            )
        return {"return": sum(result.total for result in results) / len(results)}

    def stored_policy(self) -> StoredPolicy:
        own = {name: StoredPolicy.of(self.policies[name], s) for name, s in self._specs.items()}
        return StoredPolicy.joined(own, self._agents) if self._agents else own[""]

    def write_policy(self, policy: StoredPolicy, file: Path) -> None:
        policy.write(file)

    def _add_policies(self, backends: dict[str, Backend]) -> None:
        config, state = self.config, self._state
        for name, backend in backends.items():
            if config.model:  # only now is its size known
                self._footprints[name].weights = backend.size
                self.check_memory(state.plan)
            own = backend.module if self._specs[name].network.has_user_code else None
            normalised = backend if config.normalize_obs else None
            self.policies[name] = PolicyState(backend, normalised, UserModules.of(config, own))
            self._hooks[name] = RolloutHooks(config, state, self.policies[name])
        if state.iteration == 0:
            notices = [notice for backend in backends.values() for notice in backend.notices]
            # An option that one of the policies uses has an effect.
            inert = [list(_inert_in_spaces(config, spec.codecs)) for spec in self._specs.values()]
            for text in notices + [text for text in inert[0] if all(text in i for i in inert)]:
                log.warning(text)


def _inert_in_spaces(config: Config, codecs: Codecs) -> Iterator[str]:
    seen = codecs.observation
    no_vector = "observations other than images", seen.features
    return inert_without(
        config,
        encoder=("an image observation", seen.images),
        log_std=("continuous actions", codecs.action.continuous),
        hidden=no_vector,
        value_hidden=no_vector,
        activation=no_vector,
        layer_norm=no_vector,
        normalize_obs=no_vector,
        # An explicit encoder sets it, and answers for it.
        small_images=("a small grid as the only image", seen.has_grids or config.is_set("encoder")),
    )


def inert_without(config: Config, **needs: tuple[str, object]) -> Iterator[str]:
    """Warnings for options that have no effect here, which the config alone cannot tell.

    Each of `needs` is what an option needs, and whether this environment has it. A preset serves
    many environments, so what it sets is not held against the user.
    """
    task = config.env if isinstance(config.env, str) else ""
    for name, (what, present) in needs.items():
        if present or not config.is_set(name) or name in config.inert_options():
            continue
        if find_preset(config.preset, task)[1].get(name) != getattr(config, name):
            yield f"{name} has no effect without {what}, which this environment does not have."
