"""The description of a policy's network, from which both backends build it. It needs no torch."""

from dataclasses import dataclass
from typing import NamedTuple

from ppo_mpi.config import OPTIONS, Config, Named
from ppo_mpi.options.naming import name_of
from ppo_mpi.spaces.codecs import Codecs
from ppo_mpi.spaces.observations import ObservationCodec


class Cell(NamedTuple):
    kind: str
    size: int


@dataclass(frozen=True)
class Torso:
    """From observations to features: the user's `model` or the built-in layers, then a cell."""

    reads: ObservationCodec
    model: Named | None
    # The dense layers for vectors, and the encoder for images.
    hidden: tuple[int, ...]
    activation: str
    layer_norm: bool
    encoder: str
    cell: Cell | None

    def parts(self) -> dict[str, str]:
        parts = {"images": "image observations"} if self.reads.images else {}
        if self.model:
            parts["model"] = "model"
        else:
            parts[self.activation] = f"activation={self.activation}"
            parts |= {"layer_norm": "layer_norm"} if self.layer_norm else {}
        return parts | ({self.cell.kind: f"recurrent={self.cell.kind}"} if self.cell else {})


@dataclass(frozen=True)
class Network:
    policy: Torso
    # None where the value head reads the policy's torso.
    value: Torso | None
    # "dual", "shared", or "detached": shared, but the value's gradient stops at the torso.
    sharing: str
    # The algo that also reads a value from the policy's features, if one does.
    auxiliary_value: str | None
    # Of the continuous actions.
    distribution: Named

    @property
    def has_user_code(self) -> bool:
        return bool(self.policy.model) or self.distribution not in OPTIONS["distribution"].choices

    def parts(self) -> dict[str, str]:
        """Each kind of part that a backend must cover, with the words that a user knows it by."""
        parts = self.policy.parts() | (self.value.parts() if self.value else {})
        if self.auxiliary_value:
            parts["auxiliary value"] = f"algo={self.auxiliary_value}"
        name = name_of(self.distribution)
        parts[f"{name} head"] = f"distribution={name}"
        return parts | {self.sharing: f"networks={self.sharing}"}


def describe_network(config: Config, codecs: Codecs) -> Network:
    cell = Cell(config.recurrent, config.memory_size) if config.recurrent else None

    def torso(reads: ObservationCodec, hidden: tuple[int, ...]) -> Torso:
        layers = hidden, config.activation, config.layer_norm, config.encoder
        return Torso(reads, config.model, *layers, cell)

    value_hidden = config.hidden if config.value_hidden is None else config.value_hidden
    sharing = _sharing(config, codecs.observation)
    return Network(
        policy=torso(codecs.observation.of_policy, config.hidden),
        value=torso(codecs.observation, value_hidden) if sharing == "dual" else None,
        sharing=sharing,
        auxiliary_value=config.algo if config.has_auxiliary_phase else None,
        distribution=config.distribution,
    )


def _sharing(config: Config, observation: ObservationCodec) -> str:
    if config.networks != "auto":
        return config.networks
    has_own_critic = config.critic_keys or (config.value_hidden is not None and not config.model)
    if (observation.images or config.model) and not has_own_critic:
        return "detached" if config.has_auxiliary_phase else "shared"
    return "dual"
