"""A user's own network, from `factory(observation_space, action_space)`."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo_mpi.errors import UsageError
from ppo_mpi.models.network import Torso
from ppo_mpi.options.naming import check_signature, load_named, name_of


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
        name = name_of(torso.model)
        check_signature(factory, "model", "observation_space", "action_space")
        self.network = factory(self._codec.input_space, action_space)
        if not isinstance(self.network, nn.Module):
            raise UsageError(
                f"model={name} returned a {type(self.network).__name__}. "
                "It must return a torch.nn.Module."
            )
        if any(p.requires_grad and p.dtype != torch.float32 for p in self.parameters()):
            raise UsageError(f"model={name} must train float32 parameters. Call .float() on it.")

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        return self.network(self._codec.nested(inputs))
