"""Steps a recurrent layer while acting, and runs it over episode segments while learning."""

from typing import Any

import torch
from torch import Tensor, nn

from solorl.errors import UserError


class Memory(nn.Module):
    """Wraps an `nn.LSTM`, `nn.GRU` or `nn.RNN` of any depth, and packs its state into one vector of `state_size`."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        if rnn.bidirectional or rnn.batch_first or rnn.proj_size:
            raise UserError("Memory needs a recurrent layer without bidirectional, batch_first or proj_size.")
        self.rnn, self._is_lstm = rnn, isinstance(rnn, nn.LSTM)
        self.state_size = (1 + self._is_lstm) * rnn.num_layers * rnn.hidden_size

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Advance each row by one step from `state`, or from zeros if None. Cells do this three times as fast."""
        state = x.new_zeros(x.shape[0], self.state_size) if state is None else state
        cell: Any = getattr(torch, f"{self.rnn.mode.lower()}_cell")
        parts = state.split(self.rnn.hidden_size, -1)
        after: list[Tensor] = []
        for i, weights in enumerate(self.rnn.all_weights):
            x = nn.functional.dropout(x, self.rnn.dropout, self.training) if i else x
            after += cell(x, parts[2 * i : 2 * i + 2], *weights) if self._is_lstm else [cell(x, parts[i], *weights)]
            x = after[-1 - self._is_lstm]
        return x, torch.cat(after, -1)

    def over_segments(self, x: Tensor, state: Tensor, first: Tensor) -> Tensor:
        """Run the layer over many segments in one call, and return its output for each row of `x`.

        The rows of `x` are the segments, concatenated. `first` marks each segment's first row, and that row of `state`
        is its initial state.
        """
        segment = first.cumsum(0) - 1
        time = torch.arange(len(x), device=x.device) - first.nonzero()[segment, 0]
        padded = x.new_zeros(int(time.max()) + 1, int(first.sum()), x.shape[-1]).index_put_((time, segment), x)
        by_kind = state[first].unflatten(-1, (self.rnn.num_layers, -1, self.rnn.hidden_size)).transpose(0, 2)
        start = tuple(by_kind.contiguous())
        return self.rnn(padded, start if self._is_lstm else start[0])[0][time, segment]
