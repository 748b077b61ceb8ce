"""Estimate the RAM that a run in environments needs, and name the options that are to blame."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from ppo_mpi.base.ram import check_fits
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import Config
from ppo_mpi.config.values import flag_of
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.network import Torso, describe_network
from ppo_mpi.parallel.world import World

# Beside its observation and action, a step holds about this many bytes of scalars at the peak.
_SCALAR_BYTES = 160
# The weights, Adam's moments, the moving average, a gradient, and copies of them for a checkpoint.
_WEIGHT_VECTORS = 8
_OF_NETWORK = ("hidden", "value_hidden", "memory_size", "staleness", "shards")
_OF_SAMPLES = ("replay_iterations", "memory_size", "chunk_steps")


@dataclass
class Footprint:
    """Of one policy."""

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
        network = describe_network(config, self.codecs)
        torsos = filter(None, (network.policy, network.value))
        return sum(_torso_weights(torso, self.codecs.action.outputs) for torso in torsos)

    def _rollout_of_one_env(self, config: Config, plan: Config) -> float:
        codecs, steps = self.codecs, plan.rollout_steps
        step = codecs.observation.row_bytes + 16 * codecs.action.width + codecs.action.logits
        if config.recurrent:
            steps = -(-steps // config.chunk_steps) * config.chunk_steps
            step += 16 * config.memory_size // config.chunk_steps
        copies = 1 + (4 * config.replay_iterations if config.replay_iterations > 1 else 0)
        copies += 2 * plan.phase_iterations if config.has_auxiliary_phase else 0
        return steps * (step + _SCALAR_BYTES) * copies * self.samples_a_step


def _torso_weights(torso: Torso, outputs: int) -> int:
    weights, features = 0, 0
    if not torso.model:
        if torso.reads.features:
            weights += sum(a * b for a, b in pairwise([torso.reads.features, *torso.hidden]))
            features += (torso.reads.features, *torso.hidden)[-1]
        for image in torso.reads.images:
            # Either encoder's dense layer has at least about this many weights.
            weights += 128 * image.shape[0] * image.shape[1]
            features += 256
    if torso.cell:
        gates = 4 if torso.cell.kind == "lstm" else 3
        weights += gates * torso.cell.size * (features + torso.cell.size)
        features = torso.cell.size
    return weights + features * outputs


def _to_blame(names: tuple[str, ...], config: Config, cost: Callable[[Config], float]) -> list[str]:
    """The options whose default would at least halve the cost, the worst first."""
    usual = {name: cost(replace(config, **{name: getattr(Config(), name)})) for name in names}
    return sorted((n for n in names if 2 * usual[n] <= cost(config)), key=usual.__getitem__)


def _listed(names: list[str], config: Config) -> str:
    options = storable(config)
    return " and ".join(f"{name}={json.dumps(options[name])}" for name in names)
