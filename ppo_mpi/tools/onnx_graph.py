"""A policy as one torch module, from raw observations to the environment's actions."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppo_mpi.nets.actions import ActionLeaf
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.observations import MASK_KEY, VectorLeaf
from ppo_mpi.nets.spaces import Path, leaves

STATE, NEXT_STATE = "state", "next_state"


class Ports(NamedTuple):
    """The names of the graph's inputs and outputs, with the leaf that each stands for."""

    observations: dict[str, Path]
    actions: dict[str, Path]
    # A mask that is part of the observation needs no input of its own.
    takes_mask: bool
    state_size: int

    @property
    def inputs(self) -> list[str]:
        return [*self.observations, *[MASK_KEY] * self.takes_mask, *[STATE] * bool(self.state_size)]

    @property
    def outputs(self) -> list[str]:
        return [*self.actions, *[NEXT_STATE] * bool(self.state_size)]


class RawPolicy(nn.Module):
    """It must equal `Policy.predict` on a batch. Arguments and results are in the ports' order."""

    def __init__(self, spec: ModelSpec, network: Any) -> None:
        super().__init__()
        self.network, self._spec = network, spec
        observation, action = spec.codecs.observation.of_policy, spec.codecs.action
        self.ports = Ports(
            _port_names(observation.space, "observation"),
            _port_names(action.space, "action"),
            spec.masked and not observation.has_mask,
            network.memory_size,
        )
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        ports, named = self.ports, dict(zip(self.ports.inputs, inputs, strict=True))
        obs = self._encoded({path: named[name] for name, path in ports.observations.items()})
        if ports.takes_mask:
            obs["mask"] = named[MASK_KEY]
        outputs = self.network(self._with_blanks(obs), named.get(STATE))
        rows = self.network.distribution.sample(outputs.params, None)
        action_leaves = self._spec.codecs.action.leaves
        actions = [_decoded(rows, action_leaves[path]) for path in ports.actions.values()]
        return (*actions, outputs.memory) if ports.state_size else tuple(actions)

    def _with_blanks(self, seen: dict[str, Tensor]) -> dict[str, Tensor]:
        """As `ObservationCodec.with_blanks`."""
        codec, count = self._spec.codecs.observation, next(iter(seen.values())).shape[0]
        blanks = {i.key: torch.zeros(count, *i.shape) for i in codec.images if i.key not in seen}
        if missing := codec.features - codec.of_policy.features:
            parts = [seen["vector"]] if "vector" in seen else []
            blanks["vector"] = torch.cat([*parts, torch.zeros(count, missing)], 1)
        return seen | blanks

    def _encoded(self, raw: dict[Path, Tensor]) -> dict[str, Tensor]:
        """As `ObservationCodec.encode_batch`."""
        codec, obs = self._spec.codecs.observation.of_policy, {}
        if codec.features:
            obs["vector"] = torch.cat([_features(raw[x.path], x) for x in codec.vectors], 1)
        for image in codec.images:
            obs[image.key] = raw[image.path].float().permute(image.axes).reshape(-1, *image.shape)
        if codec.has_mask:
            stack = self._spec.config.frame_stack
            parts = [values for path, values in raw.items() if path[0] == MASK_KEY]
            newest = [part.float().reshape(part.shape[0], stack, -1)[:, -1] for part in parts]
            obs["mask"] = torch.cat(newest, 1) != 0
        return obs


def _features(values: Tensor, leaf: VectorLeaf) -> Tensor:
    values = values.reshape(values.shape[0], int(np.prod(leaf.space.shape)))
    if leaf.shift is None:
        return values.float()
    space = leaf.space
    sizes = np.ravel(space.nvec if hasattr(space, "nvec") else space.n).astype(np.int64)
    # A one-hot column is 1 where the value that it belongs to equals the column's own.
    owner = np.repeat(np.arange(len(sizes)), sizes)
    own_value = np.arange(len(owner)) - leaf.shift[owner].astype(np.int64)
    return (values.long().index_select(1, torch.tensor(owner)) == torch.tensor(own_value)).float()


def _decoded(rows: Tensor, leaf: ActionLeaf) -> Tensor:
    """As `ActionLeaf.decode`."""
    space, values, offset = leaf.space, rows[:, leaf.columns], torch.tensor(leaf.offset)
    if leaf.scale is None:
        values = values.long() + offset
    else:
        values = offset + torch.tensor(leaf.scale) * (values.tanh() if leaf.squashed else values)
        # Many runtimes have no float64, so only a space that needs it brings it into the graph.
        wide = torch.float64 if space.dtype == np.float64 else torch.float32
        low, high = (torch.tensor(np.ravel(bound)).to(wide) for bound in (space.low, space.high))
        values = torch.minimum(torch.maximum(values.to(wide), low), high)
    return values.to(getattr(torch, space.dtype.name)).reshape(-1, *space.shape)


def _port_names(space: Any, role: str) -> dict[str, Path]:
    names: dict[str, Path] = {}
    for path, _ in leaves(space, role):
        name = ".".join([role, *map(str, path)])
        while name in names:  # the key "a.b" beside the key "b" inside "a"
            name += "_"
        names[name] = path
    return names
