"""Learn what a user's model does, by running it on made-up observations."""

import copy
from contextlib import suppress

import torch
from torch import Tensor

from ppo_mpi.base.generators import Generators
from ppo_mpi.config.naming import name_of
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.actor_critic import ActorCritic


def draws_beyond_torch(network: ActorCritic) -> bool:
    generators = Generators(0)
    with torch.no_grad(), generators:
        _encoded(network, {key: 0 * rows for key, rows in _made_up(network, 2).items()})
    return bool(generators.state_dict().keys() - {"seed", "torch"})


def check_rows_apart(network: ActorCritic) -> None:
    """A step is scored in another batch than it was played in, so its neighbours must not count."""

    def middle_row(rows: list[int]) -> Tensor:
        with Generators(0):
            return _encoded(network, {key: part[rows] for key, part in obs.items()})[2]

    before, mixes = copy.deepcopy(network.state_dict()), False
    # A model may well reject what its environment would never give.
    with torch.no_grad(), Generators(0), suppress(Exception):
        obs = _made_up(network, 9)
        for weight in filter(torch.is_floating_point, network.parameters()):
            weight.add_(0.02 * torch.randn(weight.shape).to(weight.device))  # a zero would hide it
        first, again, other = map(middle_row, ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [5, 6, 2, 7, 8]))
        noise = 10 * (first - again).abs().max() + 1e-4 * first.abs().max()
        mixes = bool((other - again).abs().max() > noise)
    network.load_state_dict(before)
    if mixes:
        raise UsageError(
            f"model={name_of(network.spec.config.model)} mixes the rows of its batch, which are "
            "unrelated steps. nn.LSTM, nn.GRU and attention do so with [batch, n], which they read "
            "as one sequence, and so does any statistic over the batch. Give such a layer "
            "[batch, length, n] with batch_first=True. For memory across steps, use "
            "--recurrent lstm."
        )


def _made_up(network: ActorCritic, rows: int) -> dict[str, Tensor]:
    """A vector's values are below 2, since a model may take them for indices into a small table."""
    codec = network.spec.codecs.observation
    obs = {image.key: torch.rand(rows, *image.shape) / image.scale for image in codec.images}
    obs |= {"vector": 2 * torch.rand(rows, codec.features)} if codec.features else {}
    return {key: part.to(network.obs_mean.device) for key, part in obs.items()}


def _encoded(network: ActorCritic, obs: dict[str, Tensor]) -> Tensor:
    """The features, or the outputs of the model's own heads side by side."""
    output = (network.value_trunk or network.trunk).encoder(network.inputs(obs))
    return torch.column_stack(list(output)) if isinstance(output, (tuple, list)) else output
