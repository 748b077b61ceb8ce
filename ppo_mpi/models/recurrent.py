"""An LSTM or GRU over sequences, whose state is zeroed wherever an episode starts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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

    def _sequences(self, features: Tensor, state: Tensor, first: Tensor) -> Tensor:
        """Each episode becomes a row of its own, so that torch's layer can run the whole loop."""
        layer = torch.lstm if self.is_lstm else torch.gru
        weights = self.cell.weight_ih, self.cell.weight_hh, self.cell.bias_ih, self.cell.bias_hh
        states = nn.functional.pad(state, (0, 0, 0, 1))
        batches, places = _episode_batches(first.cpu().numpy())
        outputs = []
        # cuDNN would warn that the weights are not in a buffer of its own.
        had_cudnn, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            for steps, origins in batches:
                start: Any = _taken(states, origins)[None]
                start = (
                    [half.contiguous() for half in start.chunk(2, -1)] if self.is_lstm else start
                )
                inputs = _taken(features, steps.ravel()).unflatten(0, steps.shape)
                found = layer(inputs, start, weights, True, 1, 0.0, True, False, False)
                outputs.append(found[0].flatten(0, 1))
        finally:
            torch.backends.cudnn.enabled = had_cudnn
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
    return tensor.index_select(0, torch.from_numpy(rows).to(tensor.device, non_blocking=True))
