"""All that is needed to build a policy's network again, with no environment at hand."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ppo_mpi.config import OPTIONS, Config
from ppo_mpi.models.network import Network, describe_network
from ppo_mpi.options.files import storable
from ppo_mpi.options.values import read_options
from ppo_mpi.spaces.codecs import Codecs
from ppo_mpi.spaces.nesting import space_from_json, space_to_json
from ppo_mpi.storage.encoding import decode, encode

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
