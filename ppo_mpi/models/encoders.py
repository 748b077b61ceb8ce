"""From observations to features: an MLP for vectors, a Nature or IMPALA network for each image."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ppo_mpi.errors import UsageError
from ppo_mpi.models.graph import HIDDEN_GAIN, LAYER_NORM_EPSILON
from ppo_mpi.models.network import Torso
from ppo_mpi.models.products import linear
from ppo_mpi.models.spec import ModelSpec
from ppo_mpi.spaces.observations import ImageLeaf

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU, "gelu": nn.GELU}
_NATURE_MIN_SIDE = 36
# Pixels whose activations still fit in a CPU's cache. Larger passes are slower, not faster.
_PIXELS_AT_ONCE = {"nature": 2**20, "impala": 2**17}


class Encoder(nn.Module):
    """Takes `vector` [n, features] and each image as [n, channels, height, width]."""

    def __init__(self, torso: Torso) -> None:
        super().__init__()
        codec, self._features = torso.reads, torso.reads.features
        if codec.features:
            self.vector = mlp(torso)
        for image in codec.images:
            self.add_module(image.key, _image_encoder(image, torso.encoder))

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        if (
            self._features and inputs["vector"].shape[1] > self._features
        ):  # the rest is the critic's
            inputs = inputs | {"vector": inputs["vector"][:, : self._features]}
        features = [part(inputs[key]) for key, part in self.named_children()]
        return features[0] if len(features) == 1 else torch.cat(features, -1)


def steps_at_once(spec: ModelSpec) -> int | None:
    """How many steps a gradient pass should take. None sets no limit."""
    config, images = spec.config, spec.codecs.observation.images
    if not images or config.model or config.device != "cpu":
        return None
    load = sum(i.shape[0] * i.shape[1] / _PIXELS_AT_ONCE[_kind(i, config.encoder)] for i in images)
    return max(1, int(1 / load))


def orthogonal(layer: Any, gain: float = HIDDEN_GAIN) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(torso: Torso) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise([torso.reads.features, *torso.hidden]):
        layers.append(orthogonal(nn.Linear(inputs, outputs)))
        if torso.layer_norm:
            layers.append(nn.LayerNorm(outputs, LAYER_NORM_EPSILON))
        layers.append(_ACTIVATIONS[torso.activation]())
    return layers


def nature(height: int, width: int, channels: int) -> nn.Sequential:
    layers = nn.Sequential()
    for outputs, kernel, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
        layers.append(orthogonal(nn.Conv2d(channels, outputs, kernel, stride)))
        layers.append(nn.ReLU(inplace=True))
        height, width = ((side - kernel) // stride + 1 for side in (height, width))
        channels = outputs
    return layers.extend([orthogonal(_Dense(height * width * channels, 512)), nn.ReLU()])


def impala(height: int, width: int, channels: int) -> nn.Sequential:
    layers = nn.Sequential()
    for outputs in 16, 32, 32:
        layers.append(orthogonal(nn.Conv2d(channels, outputs, 3, padding=1), 1.0))
        layers.extend([nn.MaxPool2d(3, 2, 1), _Residual(outputs), _Residual(outputs)])
        height, width, channels = (height + 1) // 2, (width + 1) // 2, outputs
    return layers.extend([nn.ReLU(), orthogonal(_Dense(height * width * channels, 256)), nn.ReLU()])


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        # A small gain keeps the sum of six blocks near the size of their input.
        self.first = orthogonal(nn.Conv2d(channels, channels, 3, padding=1), 0.6)
        self.second = orthogonal(nn.Conv2d(channels, channels, 3, padding=1), 0.6)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu_())


class _Dense(nn.Linear):
    """Reads a whole feature map, in the order of channels-last memory so that none is copied."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.permute(0, 2, 3, 1).flatten(1), self.weight, self.bias)


def _image_encoder(image: ImageLeaf, name: str) -> nn.Module:
    side = min(image.shape[:2])
    if name == "nature" and side < _NATURE_MIN_SIDE:
        raise UsageError(
            f"encoder=nature needs images of at least {_NATURE_MIN_SIDE} pixels a side, and the "
            f"space is {image.space}. Use --encoder impala."
        )
    return (nature if _kind(image, name) == "nature" else impala)(*image.shape)


def _kind(image: ImageLeaf, asked: str) -> str:
    if asked == "auto":
        return "nature" if min(image.shape[:2]) > 64 else "impala"
    return asked
