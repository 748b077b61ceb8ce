"""All that is needed to build a policy's network again, with no environment at hand."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ppo_mpi.base.encoding import decode, encode
from ppo_mpi.config.files import storable
from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import OPTIONS, Config, Named
from ppo_mpi.config.values import read_options
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.observations import ObservationCodec
from ppo_mpi.nets.spaces import space_from_json, space_to_json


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


OBSERVATION_CLIP = 10.0
_STORED = [name for name, option in OPTIONS.items() if option.builds]


@dataclass(frozen=True)
class ModelSpec:
    config: Config
    codecs: Codecs
    masked: bool = False

    @cached_property
    def network(self) -> Network:
        return describe_network(self.config, self.codecs)

    @cached_property
    def stored(self) -> dict[str, Any]:
        options = storable({name: getattr(self.config, name) for name in _STORED})
        return {
            "options": encode(options, {}),
            "observation_space": space_to_json(self.codecs.observation.space),
            "action_space": space_to_json(self.codecs.action.space),
            "masked": self.masked,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any], **given: Any) -> "ModelSpec":
        config = replace(Config(), **read_options(decode(saved["options"], {}) | given))
        seen, actions = (
            space_from_json(saved[f"{role}_space"]) for role in ("observation", "action")
        )
        return cls(config, Codecs.of(seen, actions, config), saved["masked"])
