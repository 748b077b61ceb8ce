"""What the tasks with one agent and with several share: policies, their RAM, and notices."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from ppo_mpi.base.messages import log
from ppo_mpi.base.ram import available_bytes, check_fits
from ppo_mpi.config.effects import check_effects
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import Config
from ppo_mpi.config.values import flag_of
from ppo_mpi.learn.hooks import RolloutHooks
from ppo_mpi.learn.state import PolicyState, RunState
from ppo_mpi.nets.backend import Backend
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.network import ModelSpec, Torso
from ppo_mpi.nets.user_modules import UserModules
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.evaluation import Evaluator, Rules, evaluate
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tasks.warm_start import warm_start

# Beside its observation and action, a step holds about this many bytes of scalars at the peak.
_SCALAR_BYTES = 160
# The weights, Adam's moments, the moving average, a gradient, and copies of them for a checkpoint.
_WEIGHT_VECTORS = 8
_OF_NETWORK = ("hidden", "value_hidden", "memory_size", "staleness", "shards")
_OF_SAMPLES = ("replay_iterations", "memory_size", "chunk_steps")


@dataclass
class Footprint:
    """Estimates the RAM that one policy needs, and names the options that are to blame."""

    config: Config
    codecs: Codecs
    samples_a_step: int = 1
    # Measured: one environment, and the weights of a network that has been built.
    env_bytes: int = 0
    weights: int | None = None

    def check(self, plan: Config, available: int, world: World) -> None:
        config, own_envs = self.config, plan.num_envs * world.host_size / world.size

        def network_of(config: Config) -> float:
            shards = max(config.shards, world.size) / world.size
            vectors = _WEIGHT_VECTORS + config.staleness + 2 * shards
            return 4 * self._weights(config) * vectors * world.host_size

        def rollout_of(config: Config) -> float:
            return own_envs * self._rollout_of_one_env(config, plan)

        envs, network, rollout = own_envs * self.env_bytes, network_of(config), rollout_of(config)
        if envs + network + rollout <= available:
            return
        if network >= max(envs, rollout):
            names = _to_blame(_OF_NETWORK, config, network_of) or [
                "model" if config.model else "hidden"
            ]
            what = f"Training a network with {_listed(names, config)}"
            remedy = f"Lower {' or '.join(map(flag_of, names))}."
        elif envs > rollout:
            what, remedy = f"num_envs={plan.num_envs}", "Lower it, or use more hosts."
        else:
            names = _to_blame(_OF_SAMPLES, config, rollout_of)
            names += ["phase_iterations"] if config.has_auxiliary_phase else []
            what = f"The rollout (num_envs={plan.num_envs} × rollout_steps={plan.rollout_steps})"
            what += f", with {_listed(names, config)}," if names else ""
            remedy = "Lower one of these, or use more hosts."
        check_fits(what, envs + network + rollout, available, remedy)

    def _weights(self, config: Config) -> int:
        """Without the convolutions and the biases, which are few."""
        if self.weights:
            return self.weights
        torsos = ModelSpec(config, self.codecs).torsos.values()
        return sum(_torso_weights(torso, config, self.codecs.action.outputs) for torso in torsos)

    def _rollout_of_one_env(self, config: Config, plan: Config) -> float:
        codecs, steps = self.codecs, plan.rollout_steps
        step = codecs.observation.row_bytes + 16 * codecs.action.width + codecs.action.logits
        if config.recurrent:
            steps = -(-steps // config.chunk_steps) * config.chunk_steps
            step += 16 * config.memory_size // config.chunk_steps
        copies = 1 + (4 * config.replay_iterations if config.replay_iterations > 1 else 0)
        copies += 2 * plan.phase_iterations if config.has_auxiliary_phase else 0
        return steps * (step + _SCALAR_BYTES) * copies * self.samples_a_step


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
            own = backend.module if self._specs[name].has_user_code else None
            normalised = backend if config.normalize_obs else None
            self.policies[name] = PolicyState(backend, normalised, UserModules.of(config, own))
            self._hooks[name] = RolloutHooks(config, state, self.policies[name])
        _check_effects_in_spaces(config, [spec.codecs for spec in self._specs.values()])
        for backend in backends.values() if state.iteration == 0 else ():
            for text in backend.optimizer.notices if backend.optimizer else ():
                log.warning(text)


def _check_effects_in_spaces(config: Config, policies: list[Codecs]) -> None:
    """An option that one of the policies uses has an effect."""
    seen = [codecs.observation for codecs in policies]
    vector = "observations other than images", any(own.features for own in seen)
    # An explicit encoder sets small_images, and answers for it.
    has_grid = any(own.has_grids for own in seen) or config.is_set("encoder")
    check_effects(
        config,
        encoder=("an image observation", any(own.images for own in seen)),
        small_images=("a small grid as the only image", has_grid),
        log_std=("continuous actions", any(codecs.action.continuous for codecs in policies)),
        hidden=vector,
        value_hidden=vector,
        activation=vector,
        layer_norm=vector,
        normalize_obs=vector,
    )


def _torso_weights(torso: Torso, config: Config, outputs: int) -> int:
    weights, features = 0, 0
    if not config.model:
        if torso.reads.features:
            weights += sum(a * b for a, b in pairwise([torso.reads.features, *torso.hidden]))
            features += (torso.reads.features, *torso.hidden)[-1]
        for image in torso.reads.images:
            # Either encoder's dense layer has at least about this many weights.
            weights += 128 * image.shape[0] * image.shape[1]
            features += 256
    if config.recurrent:
        gates = 4 if config.recurrent == "lstm" else 3
        weights += gates * config.memory_size * (features + config.memory_size)
        features = config.memory_size
    return weights + features * outputs


def _to_blame(names: tuple[str, ...], config: Config, cost: Callable[[Config], float]) -> list[str]:
    """The options whose default would at least halve the cost, the worst first."""
    usual = {name: cost(replace(config, **{name: getattr(Config(), name)})) for name in names}
    return sorted((n for n in names if 2 * usual[n] <= cost(config)), key=usual.__getitem__)


def _listed(names: list[str], config: Config) -> str:
    options = storable(config)
    return " and ".join(f"{name}={json.dumps(options[name])}" for name in names)
