"""An agent's legal actions, where its observation does not hold them."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from ppo_mpi.base.trees import on_host
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import ActionCodec

_NAMES = "action_masks", "action_mask"


class GameMasks:
    """Those that a method or an attribute of the game gives: one agent's, or all agents'."""

    def __init__(self, layer: Any, name: str, is_turn_based: bool) -> None:
        self._layer, self._name = layer, name
        self._is_of_another = not is_turn_based and hasattr(layer, "agent_iter")
        self._takes_agent = callable(method := getattr(layer, name)) and _takes_agent(method)

    @classmethod
    def find(cls, layers: list[Any], is_turn_based: bool) -> "GameMasks | None":
        """In the outermost layer that has any. True or False under such a name is a setting."""
        for layer, name in product(layers, _NAMES):
            if not isinstance(inspect.getattr_static(layer, name, False), bool):
                return cls(layer, name, is_turn_based)
        return None

    def of(self, agent: Any, action: ActionCodec) -> np.ndarray:
        layer = self._layer
        if self._takes_agent:
            return action.flat_mask(on_host(getattr(layer, self._name)(agent)))
        masks = self._given
        if isinstance(masks, Mapping) and not masks.keys().isdisjoint(layer.possible_agents):
            return action.flat_mask(masks.get(agent))
        if len(whole := action.flat_mask(masks)) != action.logits:
            for agents in layer.possible_agents, layer.agents:
                if len(masks) == len(agents) and not np.isscalar(masks[0]):
                    return action.flat_mask(masks[list(agents).index(agent)])
        elif self._is_of_another and agent != layer.agent_selection:
            raise UsageError(
                f"{self._name} gives only the mask of the agent whose turn it is, but all agents "
                "move at once. Give it an `agent` parameter, or use the game's turn-based form."
            )
        return whole

    def forget(self) -> None:
        """After anything that may have changed the game."""
        vars(self).pop("_given", None)

    @cached_property
    def _given(self) -> Any:
        given = getattr(self._layer, self._name)
        return on_host(given() if callable(given) else given)


def _takes_agent(method: Any) -> bool:
    return any(
        "agent" in name or "player" in name or one.default is one.empty
        for name, one in inspect.signature(method).parameters.items()
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
    )
