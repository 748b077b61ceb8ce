"""What a callback did to a model beyond its weights, as checkpoints and policy files keep it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import prune

from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.flat import FlatWeights, Places

# As in `layer.config.encoder.depth`.
_DEPTH = 3


class ModelEdits:
    """Frozen and thawed parameters, pruning, and layers' modes and settings. Not code."""

    def __init__(self, network: nn.Module, flat: FlatWeights) -> None:
        self._network, self._flat = network, flat
        self._built, self._keys = list(flat.trained), set(network.state_dict())
        self._first: dict[str, Any] | None = None

    def note_settings(self) -> None:
        """From now on, plain attributes of the layers and of their configs count as well."""
        self._first = {name: holder[key] for name, holder, key in self._settings()}

    def state_dict(self) -> dict[str, Any]:
        """Empty for a model that is as it was built."""
        trained = self._flat.trained
        frozen = [name for name, parameter in trained.items() if not parameter.requires_grad]
        state = {
            "trained": list(trained) if frozen or list(trained) != self._built else [],
            "frozen": frozen,
            "masks": {key: mask.cpu() for key, mask in self._masks().items()},
            "settings": self._changed_settings(),
        }
        return {name: part for name, part in state.items() if part}

    def load_state_dict(self, state: dict[str, Any]) -> Places | None:
        """Returns the parameters' places, if those changed."""
        layers = dict(self._network.named_modules())
        for key in state.get("masks", {}).keys() - self._masks().keys():
            path, _, name = key.rpartition(".")
            prune.custom_from_mask(layers[path], name, state["masks"][key].to(self._flat.device))
        settings = dict(state.get("settings", {}))
        for name, holder, key in list(self._settings()) if settings else ():
            holder[key] = settings.pop(name, holder[key])
        if settings:
            log.warning(
                f"The run had changed {', '.join(settings)}, which the network does not have, so "
                "that change is left out. If layers were renamed or renumbered, undo that."
            )
        if self._first:  # they stay changes, even if the model was built with them this time
            self._first |= dict.fromkeys(self._first.keys() & state.get("settings", ()), ...)
        if not (trained := state.get("trained")):
            return None
        named = self._flat.named()
        for name in (name for name in trained if name not in named):
            raise UsageError(
                f"The checkpoint trains {name}, which the network does not have. If a callback "
                "added it, resume with a model that has it from the start."
            )
        for name, parameter in named.items():
            parameter.requires_grad_(name in trained and name not in state.get("frozen", ()))
        return self._flat.arrange(trained)

    def tensors(self) -> dict[str, Tensor]:
        """The network's state, with pruned weights as the network that is built anew has them."""
        state = self._network.state_dict()
        for key in self._masks():
            state[key] = state.pop(f"{key}_orig") * state.pop(f"{key}_mask")
        return state

    def _changed_settings(self) -> dict[str, Any]:
        if (first := self._first) is None:
            return {}
        now = {name: holder[key] for name, holder, key in self._settings()}
        return {name: value for name, value in now.items() if value != first.get(name, value)}

    def _settings(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        for path, layer in self._network.named_modules():
            yield from _plain_values(path, vars(layer), _DEPTH)

    def _masks(self) -> dict[str, Tensor]:
        """Those of `torch.nn.utils.prune`, by the name of what they prune."""
        found = {
            name.removesuffix("_mask"): mask
            for name, mask in self._network.named_buffers()
            if name.endswith("_mask") and name not in self._keys
        }
        return {key: mask for key, mask in found.items() if key in self._keys}


def _plain_values(path: str, holder: Any, depth: int) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each one's name, and where it is held."""
    for key, value in holder.items():
        if not isinstance(key, str) or key.startswith("_") or key == "spec":
            continue
        if type(value) in (bool, int, float, str, type(None)):
            yield f"{path}.{key}", holder, key
        elif depth > 1 and not callable(value):
            inner = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from _plain_values(f"{path}.{key}", inner, depth - 1)
