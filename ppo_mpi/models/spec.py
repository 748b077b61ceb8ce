"""All that is needed to build a policy's network again, with no environment at hand."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ppo_mpi.config import Config
from ppo_mpi.options.files import storable
from ppo_mpi.options.values import read_options
from ppo_mpi.spaces.actions import ActionCodec
from ppo_mpi.spaces.codecs import Codecs
from ppo_mpi.spaces.nesting import space_from_json, space_to_json
from ppo_mpi.spaces.observations import ObservationCodec
from ppo_mpi.storage.encoding import decode, encode

OBSERVATION_CLIP = 10.0
# The options that shape the network, and those that make its environment.
_STORED = (
    "model hidden activation encoder networks recurrent memory_size algo normalize_obs log_std "
    "env env_kwargs wrappers atari_preprocessing frame_stack episodic_life vector"
)


@dataclass(frozen=True)
class ModelSpec:
    config: Config
    codecs: Codecs
    masked: bool = False

    @property
    def networks(self) -> str:
        if self.config.networks != "auto":
            return self.config.networks
        if self.codecs.observation.images or self.config.model:
            return "detached" if self.config.has_auxiliary_phase else "shared"
        return "dual"

    @property
    def is_two_mlps(self) -> bool:
        config = self.config
        plain = not (config.model or config.recurrent or self.codecs.observation.images)
        return plain and self.networks == "dual" and not config.has_auxiliary_phase

    @cached_property
    def stored(self) -> dict[str, Any]:
        options = storable({name: getattr(self.config, name) for name in _STORED.split()})
        return {
            "options": encode(options, {}),
            "observation_space": space_to_json(self.codecs.observation.space),
            "action_space": space_to_json(self.codecs.action.space),
            "masked": self.masked,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any], **given: Any) -> "ModelSpec":
        config = replace(Config(), **read_options(decode(saved["options"], {}) | given))
        codecs = Codecs(
            ObservationCodec(space_from_json(saved["observation_space"]), config.frame_stack),
            ActionCodec(space_from_json(saved["action_space"])),
        )
        return cls(config, codecs, saved["masked"])
