"""A user's own network, from `factory(observation_space, action_space)`."""

import inspect
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo_mpi.errors import UsageError
from ppo_mpi.models.network import Torso
from ppo_mpi.options.naming import load_named, name_of
from ppo_mpi.spaces.nesting import nest
from ppo_mpi.spaces.observations import ObservationCodec


class UserEncoder(nn.Module):
    """Hands the user's module observations in the nesting of their space."""

    def __init__(self, torso: Torso, action_space: spaces.Space) -> None:
        super().__init__()
        assert torso.model
        self._codec = torso.reads
        factory = load_named(torso.model, "model")
        if isinstance(factory, nn.Module):
            raise UsageError(
                "model is a module, but it must be a factory, so that it is built from the seed. "
                "Pass a function of (observation_space, action_space) that returns the module."
            )
        name, both = name_of(torso.model), (self._codec.input_space, action_space)
        try:
            inspect.signature(factory).bind(*both)
        except TypeError as error:
            raise UsageError(
                f"model={name} must take (observation_space, action_space): {error}."
            ) from None
        self.network = factory(*both)
        if not isinstance(self.network, nn.Module):
            raise UsageError(
                f"model={name} returned a {type(self.network).__name__}. "
                "It must return a torch.nn.Module."
            )
        if any(p.requires_grad and p.dtype != torch.float32 for p in self.parameters()):
            raise UsageError(f"model={name} must train float32 parameters. Call .float() on it.")

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        return self.network(nested_inputs(self._codec, inputs))


def nested_inputs(codec: ObservationCodec, inputs: dict[str, Tensor]) -> Any:
    """Each leaf as float32: images channels-first in [0, 1], categories one-hot, others as is."""
    found = {image.path: inputs[image.key] for image in codec.images}
    for leaf in codec.vectors:
        columns = inputs["vector"][..., leaf.columns]
        keeps_shape = isinstance(leaf.space, (spaces.Box, spaces.MultiBinary)) and leaf.space.shape
        found[leaf.path] = columns.unflatten(-1, leaf.space.shape) if keeps_shape else columns
    return nest(codec.input_space, found.__getitem__)
