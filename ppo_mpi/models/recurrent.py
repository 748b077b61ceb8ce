"""An LSTM or GRU over sequences, whose state is zeroed wherever an episode starts."""

import torch
from torch import Tensor, nn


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
    ) -> tuple[Tensor, Tensor]:
        """`features` is [rows × steps, inputs], `state` [rows, state_size], `first` [rows, steps].

        With `first` None there is one step a row. Returns the outputs and the last state.
        """
        if first is None:
            return self._step(features, state)
        outputs = []
        for step, start in zip(
            features.unflatten(0, first.shape).unbind(1), first.unbind(1), strict=True
        ):
            output, state = self._step(step, state.masked_fill(start[:, None], 0))
            outputs.append(output)
        return torch.stack(outputs, 1).flatten(0, 1), state

    def _step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        features = features.float()
        if not self.is_lstm:
            hidden = self.cell(features, state).float()
            return hidden, hidden
        hidden, cell = self.cell(features, state.chunk(2, -1))
        return hidden, torch.cat([hidden, cell], -1).float()
