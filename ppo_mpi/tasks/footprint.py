"""Estimate the RAM that a run's policies need at the peak, and name what is to blame.

It counts what is allocated, as `ulimit -v` does. The factors are from measured peaks.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ppo_mpi.base.ram import check_fits
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import Config
from ppo_mpi.config.values import flag_of
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.network import ModelSpec, Torso
from ppo_mpi.parallel.world import World

# Beside its observation and action, a step holds about this many bytes of scalars at the peak.
_SCALAR_BYTES = 80
# Copies of the weights: in a backend; and at a save or a resume, with the best policy.
_IN_BACKEND, _WHILE_SAVING = 8, 9
# A backend keeps this many rows of each layer's output, and its Python objects.
_KEPT_ROWS, _BACKEND_BYTES = 400, 2**17
# A backward pass in torch holds this many copies of each layer's output, and more of the logits.
_IN_AUTOGRAD, _OF_LOGITS = 2, 3
_WIDE_SPACE = 10_000
_OF_NETWORK = ("hidden", "value_hidden", "memory_size", "staleness", "shards")
_OF_SAMPLES = ("replay_iterations", "memory_size", "chunk_steps")


@dataclass
class Footprint:
    """Of one policy. Sizes are bytes on one rank."""

    config: Config
    codecs: Codecs
    samples_a_step: int = 1
    masked: bool = False
    # Measured: one environment, and the weights of a network that has been built.
    env_bytes: int = 0
    weights: int | None = None

    def vector(self, plan: Config) -> int:
        """One copy of the weights, without the convolutions and the biases, which are few."""
        return 4 * (self.weights or sum(a * b for a, b in self._layers(plan)))

    def backend(self, plan: Config) -> int:
        return _IN_BACKEND * self.vector(plan) + _KEPT_ROWS * self._row(plan) + _BACKEND_BYTES

    def network(self, plan: Config, ranks: int) -> float:
        shards = max(plan.shards, ranks)
        vectors = _WHILE_SAVING + plan.staleness + shards / ranks + 2
        rows, row = _KEPT_ROWS, self._row(plan)
        if plan.backend == "torch" and plan.device == "cpu":
            rows = max(plan.batch_size // shards, plan.num_envs // ranks)
            row = _IN_AUTOGRAD * row + _OF_LOGITS * 4 * self.codecs.action.outputs
        return self.backend(plan) + vectors * self.vector(plan) + rows * row

    def rollout(self, plan: Config, ranks: int) -> float:
        codecs, steps = self.codecs, plan.rollout_steps
        step = codecs.observation.row_bytes + 16 * codecs.action.width
        step += codecs.action.logits * self.masked + 32 * (plan.value_outputs - 1)
        if plan.recurrent:
            steps = -(-steps // plan.chunk_steps) * plan.chunk_steps
            step += 16 * plan.memory_size // plan.chunk_steps
        kept = 1 + (4 * plan.replay_iterations if plan.replay_iterations > 1 else 0)
        kept += 2 * plan.phase_iterations if plan.has_auxiliary_phase else 0
        # Compiled code records in another order. One shard at a time is laid out, or normalised.
        of_a_shard = 3 if plan.vector == "pettingzoo" else 2 if plan.normalize_obs else 0.5
        passing = (plan.vector == "compiled") + of_a_shard * ranks / max(plan.shards, ranks)
        samples = plan.num_envs / ranks * steps * self.samples_a_step
        return samples * ((step + _SCALAR_BYTES) * kept + step * passing)

    def _row(self, plan: Config) -> int:
        """One sample's input, and its output of every layer."""
        return 4 * (self.codecs.observation.features + sum(b for _, b in self._layers(plan)))

    def _layers(self, plan: Config) -> list[tuple[int, int]]:
        config = replace(plan, critic_keys=self.config.critic_keys)
        torsos = ModelSpec(config, self.codecs).torsos.values()
        heads = zip(torsos, (self.codecs.action.outputs, plan.value_outputs), strict=False)
        return [layer for torso, outputs in heads for layer in _layers(torso, plan, outputs)]


def check_footprints(
    each: Sequence[Footprint], plan: Config, available: int, world: World, resumed_at: int
) -> None:
    """`resumed_at` is the iteration of a checkpoint that was read before `available` was found."""

    def network_of(plan: Config) -> float:
        return sum(own.network(plan, world.size) for own in each)

    def rollout_of(plan: Config) -> float:
        return sum(own.rollout(plan, world.size) for own in each)

    vector, slots, stored = sum(own.vector(plan) for own in each), 0, 0
    if plan.self_play:
        slots, stored = plan.pool_size, min(plan.pool_size, 1 + resumed_at // plan.pool_every)
        # No resume can lower pool_size. So a new run needs room for all, and others as they fill.
        if resumed_at and plan.total_steps:
            iterations = plan.total_steps // (plan.num_envs * plan.rollout_steps)
            slots = min(slots, max(stored, 2 + iterations // plan.pool_every))
    # A past policy has a backend and a copy, and a resume also maps its file and sends it.
    pool = slots * (sum(own.backend(plan) for own in each) + 3 * vector)
    envs = plan.num_envs / world.size * max(own.env_bytes for own in each)
    network, rollout = network_of(plan), rollout_of(plan)
    needed = (network + pool + envs + rollout) * world.host_size
    if resumed_at:  # the checkpoint has taken its room already, and a run that fitted must go on
        needed = 0.95 * needed - (_WHILE_SAVING + 2 * stored) * vector * world.host_size
    if needed <= available:
        return
    largest = max(network, pool, envs, rollout)
    if largest == pool:
        what, remedy = f"A pool of pool_size={plan.pool_size} past policies", "Lower --pool-size"
    elif largest == network:
        names = _to_blame(_OF_NETWORK, plan, network_of) or ["model" if plan.model else "hidden"]
        count = f"{len(each)} networks" if each[1:] else "a network"
        what = f"Training {count} with {_listed(names, plan)}"
        remedy = f"Lower {' or '.join(map(flag_of, names))}"
        remedy += ", or let agents share networks with --policies" if each[1:] else ""
    elif largest == envs:
        what, remedy = f"num_envs={plan.num_envs}", "Lower it, or use more hosts"
    else:
        names = _to_blame(_OF_SAMPLES, plan, rollout_of)
        names += ["phase_iterations"] if plan.has_auxiliary_phase else []
        what = f"The rollout (num_envs={plan.num_envs} × rollout_steps={plan.rollout_steps})"
        what += f", with {_listed(names, plan)}," if names else ""
        remedy = "Lower one of these, or use more hosts"
    check_fits(what, needed, available, f"{remedy}.{_wide_space(each)}")


def _layers(torso: Torso, config: Config, outputs: int) -> list[tuple[int, int]]:
    """The inputs and outputs of each dense layer."""
    layers: list[tuple[int, int]] = []
    features = 0
    if not config.model:
        if torso.reads.features:
            layers += pairwise([torso.dense_inputs, *torso.hidden])
            features += (torso.dense_inputs, *torso.hidden)[-1]
        for image in torso.reads.images:
            # Either encoder's dense layer has at least about this many weights.
            layers.append((image.shape[0] * image.shape[1] // 2, 256))
            features += 256
    if config.recurrent:
        gates = 4 if config.recurrent == "lstm" else 3
        layers.append((features + config.memory_size, gates * config.memory_size))
        features = config.memory_size
    return [*layers, (features, outputs)]


def _wide_space(each: Sequence[Footprint]) -> str:
    width, role = max(
        max((own.codecs.observation.features, "observation"), (own.codecs.action.outputs, "action"))
        for own in each
    )
    text = f" Or make the {role} space smaller: it takes {width:,} numbers for each sample."
    return text if width >= _WIDE_SPACE else ""


def _to_blame(names: tuple[str, ...], config: Config, cost: Callable[[Config], float]) -> list[str]:
    """The options whose default would at least halve the cost, the worst first."""
    usual = {name: cost(replace(config, **{name: getattr(Config(), name)})) for name in names}
    return sorted((n for n in names if 2 * usual[n] <= cost(config)), key=usual.__getitem__)


def _listed(names: list[str], config: Config) -> str:
    options = storable(config)
    return " and ".join(f"{name}={json.dumps(options[name])}" for name in names)
