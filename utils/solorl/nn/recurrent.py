"""Stepping a recurrent layer while acting, and running it over episodes' segments while learning."""

from typing import Any

import torch
from torch import Tensor, nn

from solorl.errors import UserError


class Memory(nn.Module):
    """An `nn.LSTM`, `nn.GRU` or `nn.RNN` of any depth, whose whole state is one row of `state_size` numbers."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        if rnn.bidirectional or rnn.batch_first or rnn.proj_size:
            raise UserError("Memory takes a layer that runs forwards, with time as its first axis and no proj_size.")
        self.rnn, self._is_lstm = rnn, isinstance(rnn, nn.LSTM)
        self.state_size = (1 + self._is_lstm) * rnn.num_layers * rnn.hidden_size

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """One step of each row, from `state` or else from zeros. For that, cells are three times as quick."""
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
        """The rows are segments laid end to end, and `first` marks each one's start. One call runs them all."""
        segment = first.cumsum(0) - 1
        time = torch.arange(len(x), device=x.device) - first.nonzero()[segment, 0]
        padded = x.new_zeros(int(time.max()) + 1, int(first.sum()), x.shape[-1]).index_put_((time, segment), x)
        by_kind = state[first].unflatten(-1, (self.rnn.num_layers, -1, self.rnn.hidden_size)).transpose(0, 2)
        start = tuple(by_kind.contiguous())
        return self.rnn(padded, start if self._is_lstm else start[0])[0][time, segment]
