"""Layers of the built-in network: an MLP, the image encoders, and the recurrent cell."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import ImageLeaf
from ppo_mpi.nets.network import (
    CONVOLUTION_CHANNELS,
    HIDDEN_GAIN,
    LAYER_NORM_EPSILON,
    Convolved,
    ModelSpec,
    Torso,
)
from ppo_mpi.nets.products import linear

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU, "gelu": nn.GELU}
_NATURE_MIN_SIDE = 36
# Pixels whose activations still fit in a CPU's cache. Larger passes are slower, not faster.
_PIXELS_AT_ONCE = {"nature": 2**20, "impala": 2**17}
# With its padding, a batch of episodes holds at most this many times the minibatch's steps.
_MOST_PADDED = 3


class Memory(nn.Module):
    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.is_lstm = kind == "lstm"
        self.state_size = size * (2 if self.is_lstm else 1)
        self.cell = (nn.LSTMCell if self.is_lstm else nn.GRUCell)(inputs, size)
        for name, parameter in self.cell.named_parameters():
            (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(parameter)
        # Both cells keep their old state through their second gate; it starts mostly open.
        self.cell.bias_hh.data[size : 2 * size] = 1.0

    def forward(
        self, features: Tensor, state: Tensor, first: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """`features` is [rows × steps, inputs], `state` [rows, state_size], `first` [rows, steps].

        With `first` None there is one step a row, and the next state is returned with the outputs.
        """
        if features.dtype == torch.float32 and not torch.is_autocast_enabled(state.device.type):
            return (
                self._step(features, state)
                if first is None
                else (self._sequences(features, state, first), None)
            )
        with torch.autocast(state.device.type, enabled=False):
            return self.forward(features.float(), state, first)

    def _step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_lstm:
            hidden = self.cell(features, state)
            return hidden, hidden
        hidden, cell = self.cell(features, state.chunk(2, -1))
        return hidden, torch.cat([hidden, cell], -1)

    def _step_by_step(self, features: Tensor, state: Tensor, first: Tensor) -> Tensor:
        outputs = []
        for inputs, is_new in zip(
            features.unflatten(0, first.shape).unbind(1), first.T, strict=True
        ):
            output, state = self._step(inputs, state.masked_fill(is_new[:, None], 0))
            outputs.append(output)
        return torch.stack(outputs, 1).flatten(0, 1)

    def _sequences(self, features: Tensor, state: Tensor, first: Tensor) -> Tensor:
        """Each episode becomes a row of its own, so that torch's layer can run the whole loop."""
        if not first.is_cpu:  # finding the episodes would wait for the device
            return self._step_by_step(features, state, first)
        layer = torch.lstm if self.is_lstm else torch.gru
        weights = self.cell.weight_ih, self.cell.weight_hh, self.cell.bias_ih, self.cell.bias_hh
        states = nn.functional.pad(state, (0, 0, 0, 1))
        batches, places = _episode_batches(first.numpy())
        outputs = []
        for steps, origins in batches:
            start: Any = _taken(states, origins)[None]
            start = [half.contiguous() for half in start.chunk(2, -1)] if self.is_lstm else start
            inputs = _taken(features, steps.ravel()).unflatten(0, steps.shape)
            found = layer(inputs, start, weights, True, 1, 0.0, True, False, False)
            outputs.append(found[0].flatten(0, 1))
        return _taken(torch.cat(outputs), places)


def _episode_batches(first: np.ndarray) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """Padded batches of episodes, and the place of each step among all their outputs.

    A batch has its steps' indices, [length, episodes], and the row whose state each episode starts
    from, which is one past the last for zeros.
    """
    rows, length = first.shape
    starts = np.flatnonzero(first | (np.arange(length) == 0))
    lengths = np.diff(starts, append=first.size)
    waiting, places = np.argsort(-lengths, kind="stable"), np.empty(first.size, np.int64)
    batches, done = [], 0
    while len(waiting):
        time = np.arange(lengths[waiting[0]])[:, None]
        taken, waiting = np.split(waiting, [_MOST_PADDED * first.size // len(time)])
        # Padding repeats an episode's last step, whose outputs there are dropped.
        steps, real = starts[taken] + np.minimum(time, lengths[taken] - 1), time < lengths[taken]
        places[steps[real]] = done + np.flatnonzero(real)
        batches.append((steps, np.where(first.flat[starts[taken]], rows, starts[taken] // length)))
        done += steps.size
    return batches, places


def _taken(tensor: Tensor, rows: np.ndarray) -> Tensor:
    return tensor.index_select(0, torch.from_numpy(rows))


class Encoder(nn.Module):
    """Takes `vector` [n, features] and each image as [n, channels, height, width]."""

    def __init__(self, torso: Torso, config: Config) -> None:
        super().__init__()
        codec, self._features, self._spans = torso.reads, torso.reads.features, torso.plain_columns
        self._keys = ["vector"] * bool(codec.features) + [image.key for image in codec.images]
        layers = [orthogonal(Convolution(image)) for image in torso.convolved]
        self.convolutions = nn.ModuleList(layers) if layers else None
        if codec.features:
            self.vector = mlp(torso, config)
        for image in codec.images:
            self.add_module(image.key, _image_encoder(image, config.encoder))

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        if self.convolutions:
            parts = [inputs["vector"][:, start:stop] for start, stop in self._spans]
            parts += [layer(inputs["vector"]).relu() for layer in self.convolutions]
            inputs = inputs | {"vector": torch.cat(parts, -1)}
        # The columns beyond its own are the critic's.
        elif self._features and inputs["vector"].shape[1] > self._features:
            inputs = inputs | {"vector": inputs["vector"][:, : self._features]}
        features = [getattr(self, key)(inputs[key]) for key in self._keys]
        return features[0] if len(features) == 1 else torch.cat(features, -1)


class Convolution(nn.Linear):
    """On an image that lies in the vector, in any layout. The result is flat, channels last."""

    patches: Tensor

    def __init__(self, image: Convolved) -> None:
        super().__init__(image.patches.shape[1], CONVOLUTION_CHANNELS)
        self.scale = image.scale
        self.register_buffer("patches", torch.tensor(image.patches), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward((x * self.scale)[:, self.patches]).flatten(1)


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


def mlp(torso: Torso, config: Config) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise([torso.dense_inputs, *torso.hidden]):
        layers.append(orthogonal(nn.Linear(inputs, outputs)))
        if config.layer_norm:
            layers.append(nn.LayerNorm(outputs, LAYER_NORM_EPSILON))
        layers.append(_ACTIVATIONS[config.activation]())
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


def keep_recurrent_layers_from_cudnn(module: nn.Module) -> None:
    """cuDNN refuses their backward pass in eval mode, which is the only mode that we use.

    It would also move their weights out of the flat vector, after which they would not train.
    """
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.register_forward_pre_hook(_switch_cudnn_off)
            layer.register_forward_hook(_restore_cudnn, always_call=True)
            vars(layer)["flatten_parameters"] = _leave_in_place


def _switch_cudnn_off(layer: nn.Module, inputs: Any) -> None:
    vars(layer)["_had_cudnn"], torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False


def _restore_cudnn(layer: nn.Module, inputs: Any, output: Any) -> None:
    torch.backends.cudnn.enabled = vars(layer).pop("_had_cudnn", torch.backends.cudnn.enabled)


def _leave_in_place() -> None:
    pass
