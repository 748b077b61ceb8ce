"""The policy and value networks, with the observation normaliser that is saved with them."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppo_mpi.base.trees import Tree
from ppo_mpi.config.binding import load_bound
from ppo_mpi.config.naming import name_of
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import MASK_KEY
from ppo_mpi.nets.distributions import Distribution
from ppo_mpi.nets.layers import Encoder, Memory, orthogonal
from ppo_mpi.nets.network import POLICY_GAIN, VALUE_GAIN, ModelSpec, Torso


class Assessor(nn.Module, ABC):
    @abstractmethod
    def assess(self, batch: Tree) -> Tree:
        """What the losses need to know of a minibatch, each shaped like its `target`."""

    def as_user_sees(self, batch: Tree) -> Tree:
        """The minibatch for a user's loss."""
        return batch

    def constrain(self) -> None:
        """Called after each optimiser step."""


class UserEncoder(nn.Module):
    """Hands the user's module observations in the nesting of their space."""

    def __init__(self, torso: Torso, spec: ModelSpec) -> None:
        super().__init__()
        self._codec = torso.reads
        assert spec.config.model is not None
        if isinstance(spec.config.model, nn.Module):
            raise UsageError(
                "model is a module, but it must be a factory, so that it is built from the seed. "
                "Pass a function of (observation_space, action_space) that returns the module."
            )
        factory, name = load_bound(spec.config.model, "model"), name_of(spec.config.model)
        self.network = factory(self._codec.input_space, spec.codecs.action.space)
        if not isinstance(self.network, nn.Module):
            raise UsageError(
                f"model={name} returned a {type(self.network).__name__}. "
                "It must return a torch.nn.Module."
            )
        if any(p.requires_grad and p.dtype != torch.float32 for p in self.parameters()):
            raise UsageError(f"model={name} must train float32 parameters. Call .float() on it.")

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        return self.network(self._codec.nested(inputs))


class Outputs(NamedTuple):
    """One entry a step. But `memory` has one a row, and so have the `features` of sequences."""

    params: Tensor
    value: Tensor
    # The value as read from the policy's own features, for PPG's auxiliary phase.
    auxiliary_value: Tensor | None
    features: Tensor | None
    memory: Tensor | None
    # All of the critic's outputs, if it has several. `value` is the first.
    values: Tensor | None = None


class Trunk(nn.Module):
    """From observations to features: the user's `model` or the built-in layers, then a cell."""

    def __init__(
        self, torso: Torso, spec: ModelSpec, example: dict[str, Tensor], outputs: int
    ) -> None:
        super().__init__()
        config = spec.config
        self.encoder = UserEncoder(torso, spec) if config.model else Encoder(torso, config)
        with torch.no_grad():
            output = self.encoder.eval()(example)
        self.has_own_heads = isinstance(output, (tuple, list))
        _check_output(output, spec, outputs)
        self.width = 0 if self.has_own_heads else output.shape[1]
        self.memory = None
        if config.recurrent:
            self.memory = Memory(config.recurrent, self.width, config.memory_size)
            self.width = config.memory_size

    def forward(
        self, inputs: dict[str, Tensor], state: Tensor | None, first: Tensor | None
    ) -> tuple[Any, Tensor | None]:
        features = self.encoder(inputs)
        return self.memory(features, state, first) if self.memory else (features, None)


class ActorCritic(Assessor):
    obs_mean: Tensor
    obs_scale: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self._is_detached = spec, spec.sharing == "detached"
        codec, action = spec.codecs.observation, spec.codecs.action
        self._has_auxiliary_phase = spec.config.has_auxiliary_phase
        self._images = [(image.key, image.scale) for image in codec.images]
        self._may_autocast = spec.config.precision == "bf16"
        self.register_buffer("obs_mean", torch.zeros(codec.features))
        self.register_buffer("obs_scale", torch.ones(codec.features))

        example = {image.key: torch.zeros(2, *image.shape) for image in codec.images}
        example |= {"vector": torch.zeros(2, codec.features)} if codec.features else {}
        distribution = Distribution(action, spec.config.log_std, spec.config.distribution)
        inputs, outputs = self.inputs(example), distribution.outputs
        trunks = {name: Trunk(torso, spec, inputs, outputs) for name, torso in spec.torsos.items()}
        self.trunk, self.value_trunk = trunks["trunk"], trunks.get("value_trunk")
        self.auxiliary_head = None
        if not self.trunk.has_own_heads:
            self.policy_head = orthogonal(nn.Linear(self.trunk.width, outputs), POLICY_GAIN)
            value_width = (self.value_trunk or self.trunk).width
            value_head = nn.Linear(value_width, spec.config.value_outputs)
            self.value_head = orthogonal(value_head, VALUE_GAIN)
            if self._has_auxiliary_phase and self.value_trunk:
                self.auxiliary_head = orthogonal(nn.Linear(self.trunk.width, 1), VALUE_GAIN)
        self.distribution = distribution  # last, where the flat vector has its parameters
        self.memory_size = sum(t.memory.state_size for t in trunks.values() if t.memory)
        # Dropout or batch statistics would score a step differently from how it was collected.
        self.eval()

    def inputs(
        self, obs: dict[str, Tensor], pixel_type: torch.dtype = torch.float32
    ) -> dict[str, Tensor]:
        """Stored observations as the encoders take them."""
        inputs = dict(obs)
        if self.spec.config.normalize_obs and "vector" in obs:
            vector = (obs["vector"] - self.obs_mean) * self.obs_scale
            inputs["vector"] = vector.clamp(-self.spec.config.clip_obs, self.spec.config.clip_obs)
        for key, scale in self._images:
            # Not `to`: torch 2.6 cannot export a change in place to its result.
            pixels = torch.empty_like(obs[key], dtype=pixel_type).copy_(obs[key])
            inputs[key] = pixels.mul_(scale).permute(0, 3, 1, 2)
        return inputs

    def forward(
        self, obs: dict[str, Tensor], memory: Tensor | None = None, first: Tensor | None = None
    ) -> Outputs:
        """`obs` is flat, [rows × steps, ...]. For sequences, `first` is [rows, steps]."""
        is_autocast = self._may_autocast and torch.is_autocast_enabled(self.obs_mean.device.type)
        # Our own encoders would cast the pixels again at once.
        halved = is_autocast and not self.spec.config.model
        inputs = self.inputs(obs, torch.bfloat16 if halved else torch.float32)
        trunk, value_trunk = self.trunk, self.value_trunk
        state = value_state = memory
        if memory is not None and value_trunk:
            state, value_state = memory.chunk(2, -1)
        features, memory = trunk(inputs, state, first)
        sequences = None
        if first is not None and trunk.memory:  # a loss may differentiate the heads by these
            sequences = features.unflatten(0, first.shape)
            features = sequences.flatten(0, 1)
        value_features = features
        if value_trunk:
            value_features, value_state = value_trunk(inputs, value_state, first)
            memory = None if memory is None else torch.cat([memory, value_state], -1)
        if trunk.has_own_heads:
            params = self.distribution(features[0].float(), obs.get("mask"))
            value, values = _first_and_all(value_features[1].float())
            return Outputs(
                params, value, _first_and_all(features[1].float())[0], None, None, values
            )
        # The heads stay in float32: a probability ratio cannot bear bfloat16's three digits.
        with torch.autocast(features.device.type, enabled=False) if is_autocast else nullcontext():
            found = self._heads(features.float(), value_features.float(), obs.get("mask"), memory)
        return found if sequences is None else found._replace(features=sequences)

    def _heads(
        self, features: Tensor, value_features: Tensor, mask: Tensor | None, memory: Tensor | None
    ) -> Outputs:
        params, auxiliary = self.distribution(self.policy_head(features), mask), None
        if self._has_auxiliary_phase:
            auxiliary = (self.auxiliary_head or self.value_head)(features).squeeze(1)
        if self._is_detached:
            value_features = value_features.detach()
        value, values = _first_and_all(self.value_head(value_features))
        return Outputs(params, value, auxiliary, features, memory, values)

    def assess(self, batch: Tree) -> Tree:
        shape = batch["target"].shape
        obs = {key: tensor.flatten(0, len(shape) - 1) for key, tensor in batch["obs"].items()}
        outputs = self(obs, batch.get("memory"), batch.get("first"))._asdict()
        found = {k: t for k, t in outputs.items() if t is not None and k != "memory"}
        if len(shape) > 1:
            found |= {k: t.unflatten(0, shape) for k, t in found.items() if k != "features"}
        if "action" in batch:
            found["logp"] = self.distribution.log_prob(found["params"], batch["action"])
            found["entropy"] = self.distribution.entropy(found["params"])
            if self.spec.has_bound_loss:
                found["overshoot"] = self.distribution.overshoot(found["params"])
        if "old_params" in batch:
            found["clone_kl"] = self.distribution.kl(batch["old_params"], found["params"])
        return found

    def as_user_sees(self, batch: Tree) -> Tree:
        """Observations come as a user's network gets them."""
        shape, seen = batch["target"].shape, dict(batch)
        for name in batch.keys() & {"obs", "next_obs"}:
            obs = {key: tensor.flatten(0, len(shape) - 1) for key, tensor in batch[name].items()}
            inputs = {key: tensor.unflatten(0, shape) for key, tensor in self.inputs(obs).items()}
            seen[name] = self.spec.codecs.observation.nested(inputs, batch[name])
        return seen | ({MASK_KEY: batch["obs"]["mask"]} if "mask" in batch["obs"] else {})

    def log_prob(self, observations: Any, actions: Any) -> Tensor:
        """Of a batch of raw observations and the environment's actions, to train on yourself."""
        codecs, device = self.spec.codecs, self.obs_mean.device
        if self.memory_size:
            raise UsageError("log_prob takes single steps, which a recurrent policy cannot score.")
        rows = codecs.action.encode_batch(actions)
        seen = codecs.observation.of_policy.encode_batch(observations, len(rows))
        obs = {
            k: torch.tensor(a, device=device)
            for k, a in codecs.observation.with_blanks(seen).items()
        }
        config = self.spec.config
        if "vector" in obs and config.normalize_obs and config.unit_free and not config.warm_start:
            self._make_room_for(obs["vector"])
        return self.distribution.log_prob(self(obs).params, torch.tensor(rows, device=device))

    def _make_room_for(self, vectors: Tensor) -> None:
        """A normaliser that has had no data takes in these, if it would otherwise clip them."""
        is_blank = not self.obs_mean.any() and bool((self.obs_scale == 1).all())
        if is_blank and (vectors.abs() > self.spec.config.clip_obs).any():
            deviation, mean = torch.std_mean(vectors, 0, correction=0)
            self.obs_mean.copy_(mean)
            self.obs_scale.copy_(1 / deviation.where(deviation > 0, mean.abs().clamp(min=1)))

    def constrain(self) -> None:
        self.distribution.constrain()


def _first_and_all(values: Tensor) -> tuple[Tensor, Tensor | None]:
    if values.ndim == 1 or values.shape[1] == 1:
        return values.reshape(-1), None
    return values[:, 0], values


def _check_output(output: Any, spec: ModelSpec, wanted: int) -> None:
    parts = output if isinstance(output, (tuple, list)) else [output]
    shapes = [tuple(part.shape) if isinstance(part, Tensor) else type(part) for part in parts]
    is_features = isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2
    count = spec.config.value_outputs
    pairs = [[(2, wanted), (2, count)], *[[(2, wanted), (2,)]] * (count == 1)]
    if not is_features and shapes not in pairs:
        values = "[batch]" if count == 1 else f"[batch, {count}]"
        raise UsageError(
            f"For a batch of 2, the model returned {shapes}. It must return features [batch, any], "
            f"or a pair of policy outputs [batch, {wanted}] and values {values}."
        )
    recurrent = spec.config.recurrent
    if not is_features and (recurrent or spec.sharing == "detached"):
        option = f"recurrent={recurrent}" if recurrent else "networks=detached"
        raise UsageError(
            f"{option} cannot be combined with a model that has its own heads. "
            "Return features from the model, or choose another value."
        )
