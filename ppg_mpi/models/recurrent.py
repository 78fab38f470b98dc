"""The recurrent core between an encoder and the heads: a GRU or an LSTM, cleared when an episode starts."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ppg_mpi.kernels import recurrent
from ppg_mpi.models.init import make_unit_rows


class RecurrentCore(nn.Module):
    """A GRU or LSTM, whose state is one vector: its last output, followed for an LSTM by the cell state.

    Args:
        kind: "gru" or "lstm".
        size: The number of hidden units.
        inputs: The number of input features.
    """

    kernel = "torch"  # The trainer sets `kernel` to "fused" if machine/kernels.py chooses the C kernel.

    def __init__(self, kind: str, size: int, inputs: int) -> None:
        super().__init__()
        self.is_lstm = kind == "lstm"
        self.outsize = size
        self.state_size = 2 * size if self.is_lstm else size
        self.cell = (nn.LSTMCell if self.is_lstm else nn.GRUCell)(inputs, size)
        # Orthogonal initialisation is avoided, because the rounding of its QR decomposition depends on the
        # thread count.
        make_unit_rows(self.cell.weight_ih)
        make_unit_rows(self.cell.weight_hh)
        nn.init.zeros_(self.cell.bias_ih)
        nn.init.zeros_(self.cell.bias_hh)

    def forward(self, x: Tensor, state: Tensor, done: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the core along each sequence.

        Args:
            x: (sequence, time, inputs), the encoder's features.
            state: (sequence, state_size), the state before the first step.
            done: (sequence, time), true where the state is cleared after the step. None clears nothing.

        Returns:
            The (sequence, time, size) outputs and a state. For sequences of one step that is the next state.
            For longer sequences it is the given state, unchanged.
        """
        if x.shape[1] == 1:
            output, state = self._step(x[:, 0], state)
            return output.unsqueeze(1), state
        if done is None:
            done = x.new_zeros(x.shape[:2], dtype=torch.bool)
        # The recurrent layer falls back on torch if an extension calls it under autocast, or with tensors
        # that the C kernel cannot read.
        is_plain = recurrent.can_read([x, state, *self.cell.parameters()]) and not torch.is_autocast_enabled(
            "cpu"
        )
        if self.kernel == "fused" and is_plain:
            return self._unroll_in_c(x, state, done), state
        return self._unroll_in_torch(x, state, done), state

    def _step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_lstm:
            output = self.cell(x, state.contiguous())
            return output, output
        output, cell = self.cell(x, tuple(part.contiguous() for part in state.chunk(2, -1)))
        return output, torch.cat([output, cell], 1)

    def _unroll_in_torch(self, x: Tensor, state: Tensor, done: Tensor) -> Tensor:
        """Run step by step, because torch's whole-sequence kernels cannot clear the state in mid-sequence."""
        outputs = []
        for inputs, ends in zip(x.unbind(1), done.unsqueeze(2).unbind(1), strict=True):
            output, state = self._step(inputs, state)
            state = state.masked_fill(ends, 0)
            outputs.append(output)
        return torch.stack(outputs, 1)

    def _unroll_in_c(self, x: Tensor, state: Tensor, done: Tensor) -> Tensor:
        cell = self.cell
        gates = F.linear(x, cell.weight_ih, cell.bias_ih).transpose(0, 1)
        parts = state.unflatten(1, (-1, self.outsize)).transpose(0, 1)
        return recurrent.unroll(gates, parts, done.T, cell.weight_hh, cell.bias_hh).transpose(0, 1)
