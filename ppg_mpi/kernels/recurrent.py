"""Runs a GRU or an LSTM over sequences that may span several episodes, through csrc/recurrent.c.

Torch's own fast kernels cannot reset the recurrent state in the middle of a sequence.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.kernels import library
from ppg_mpi.kernels.encoder import is_plain, refuse_second_gradients


class _Recurrence(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("is_lstm", "length", "sequences", "size")),
        *((name, c_void_p) for name in ("done", "gates", "previous", "notes")),
    )


def can_read(tensors: Sequence[Tensor]) -> bool:
    """Return whether the kernel can read all of these tensors: plain float32 tensors on the CPU."""
    return all(is_plain(tensor, torch.float32) for tensor in tensors)


def unroll(gates: Tensor, state: Tensor, done: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Run the recurrence over all time steps. `can_read` must accept every argument except `done`.

    Args:
        gates: The inputs' contribution to the gates, (time, sequence, 3 * size) for a GRU or (time, sequence,
            4 * size) for an LSTM.
        state: The initial state, (1, sequence, size) for a GRU or (2, sequence, size) for an LSTM.
        done: Boolean flags of shape (time, sequence). The state is reset to zero after these steps.
        weight: The hidden-to-hidden weights, as in torch's `weight_hh`.
        bias: The hidden-to-hidden bias, as in torch's `bias_hh`.

    Returns:
        The outputs, (time, sequence, size).
    """
    if not can_read([gates, state, weight, bias]):
        raise ValueError(
            "The recurrent kernel takes float32 tensors on the CPU. Use kernel='torch' for others."
        )
    length, sequences, width = gates.shape
    parts, _, size = state.shape
    shapes = state.shape, done.shape, weight.shape, bias.shape
    expected = (parts, sequences, size), (length, sequences), (width, size), (width,)
    if shapes != expected or parts > 2 or width != (2 + parts) * size or not is_plain(done, torch.bool):
        raise ValueError(
            f"The recurrent kernel cannot take gates of shape {gates.shape} with a state, done flags, weight "
            f"and bias of shapes {shapes}. Give those of one GRU or LSTM, and done as bools."
        )
    return _Unroll.apply(gates, state, done.contiguous(), weight, bias)


class _Unroll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, state: Tensor, done: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # `gates` and `state` are copied, because the C kernel overwrites them.
        gates = gates.clone(memory_format=torch.contiguous_format)
        state = state.clone(memory_format=torch.contiguous_format)
        previous, notes, outputs = (gates.new_empty(*done.shape, state.shape[2]) for _ in range(3))
        record = done, gates, previous, notes
        scratch = torch.empty_like(gates[0])
        _call("recurrent_forward", record, weight.contiguous(), bias.contiguous(), state, scratch, outputs)
        ctx.save_for_backward(weight, *record)
        ctx.state_shape = state.shape
        return outputs

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_gradients("recurrent kernel")
        weight, *record = (tensor.contiguous() for tensor in ctx.saved_tensors)
        _, gates, previous, _ = record
        d_state = gates.new_zeros(ctx.state_shape)
        d_gates = torch.empty_like(gates)
        is_lstm = len(d_state) == 2
        d_recurrent = d_gates if is_lstm else torch.empty_like(gates)
        scratch = torch.empty_like(previous[0])
        given = weight.T.contiguous(), d_outputs.contiguous()
        _call("recurrent_backward", record, *given, d_state, scratch, d_gates, d_recurrent)
        rows = d_recurrent.flatten(0, 1)
        return d_gates, d_state, None, rows.T @ previous.flatten(0, 1), rows.sum(0)


def _call(name: str, record: Sequence[Tensor], *tensors: Tensor) -> None:
    _, gates, previous, _ = record
    is_lstm = gates.shape[2] == 4 * previous.shape[2]
    job = _Recurrence(is_lstm, *previous.shape, *map(Tensor.data_ptr, record))
    function = library.function(name, None, *[c_void_p] * (1 + len(tensors)))
    function(ctypes.byref(job), *map(Tensor.data_ptr, tensors))
