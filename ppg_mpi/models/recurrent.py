"""Memory between an encoder and the heads: a GRU or an LSTM, cleared at each episode's start."""

import torch
from torch import Tensor, nn


class RecurrentCore(nn.Module):
    """Its state is one vector for each sequence: the output, and for an LSTM the cell after it."""

    def __init__(self, kind: str, size: int, inputs: int) -> None:
        super().__init__()
        self.is_lstm = kind == "lstm"
        self.outsize, self.state_size = size, size * (1 + self.is_lstm)
        self.cell = (nn.LSTMCell if self.is_lstm else nn.GRUCell)(inputs, size)
        with torch.no_grad():
            for weight in (self.cell.weight_ih, self.cell.weight_hh):
                # Not orthogonal: the rounding of its QR would depend on the thread count.
                weight /= torch.linalg.vector_norm(weight, dim=1, keepdim=True)
            self.cell.bias_ih.zero_()
            self.cell.bias_hh.zero_()

    def forward(self, x: Tensor, state: Tensor, done: Tensor | None) -> tuple[Tensor, Tensor]:
        """Outputs for (sequence, time, features); and the next state, which is right only after one step."""
        if x.shape[1] == 1:
            after = self.cell(x[:, 0], self._parts(state) if self.is_lstm else state.contiguous())
            output = after[0] if self.is_lstm else after
            return output.unsqueeze(1), torch.cat(after, 1) if self.is_lstm else after
        if done is None or not done[:, :-1].any():
            return self._unroll(x, state), state
        # torch's fast kernels cannot clear a state on the way. So each episode gets a padded row of its own.
        sequences, length, _ = x.shape
        begins = torch.cat([done.new_ones(sequences, 1), done[:, :-1]], 1).flatten()
        row = begins.cumsum(0) - 1
        first_steps = begins.nonzero()[:, 0]
        time = torch.arange(len(row), device=x.device) - first_steps[row]
        padded = x.new_zeros(len(first_steps), int(time.max()) + 1, x.shape[2]).index_put_(
            (row, time), x.flatten(0, 1)
        )
        states = state.new_zeros(len(first_steps), self.state_size).index_put_((row[::length],), state)
        return self._unroll(padded, states)[row, time].unflatten(0, (sequences, length)), state

    def _parts(self, state: Tensor) -> tuple[Tensor, ...]:
        return tuple(part.contiguous() for part in state.chunk(2, -1))

    def _unroll(self, x: Tensor, state: Tensor) -> Tensor:
        # Not through nn.LSTM, whose eval() mode has no backward pass on a GPU.
        weights = [self.cell.weight_ih, self.cell.weight_hh, self.cell.bias_ih, self.cell.bias_hh]
        has_biases, layers, dropout, both_ways, batch_first = True, 1, 0.0, False, True
        options = (has_biases, layers, dropout, torch.is_grad_enabled(), both_ways, batch_first)
        if self.is_lstm:
            return torch.lstm(x, self._parts(state.unsqueeze(0)), weights, *options)[0]
        return torch.gru(x, state.unsqueeze(0).contiguous(), weights, *options)[0]
