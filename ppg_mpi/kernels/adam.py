"""Clipping and Adam's step as one native call. It rounds differently from torch's."""

import math
from collections.abc import Sequence
from ctypes import c_double, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from ppg_mpi.kernels import library
from ppg_mpi.kernels.encoder import is_plain


class AdamCall:
    """Steps the tensors it was given. An entry is a weight, its gradient, two moments and a step count."""

    def __init__(self, entries: Sequence[Sequence[Tensor]]) -> None:
        numbers = []
        for entry in entries:
            size = entry[0].numel()
            is_sound = all(is_plain(tensor, torch.float32) and tensor.is_contiguous() for tensor in entry)
            if not is_sound or [tensor.numel() for tensor in entry] != [size, size, size, size, 1]:
                raise ValueError("The native Adam needs contiguous float32 tensors of one size on the CPU.")
            numbers += [size, *map(Tensor.data_ptr, entry)]
        self._kept = [tensor.detach() for entry in entries for tensor in entry]
        self._entries = len(entries), (c_int64 * len(numbers))(*numbers)
        self._call = library.function("adam_step", None, c_int, c_void_p, *[c_double] * 5)

    def __call__(self, lr: float, betas: tuple[float, float], eps: float, max_norm: float | None) -> None:
        self._call(*self._entries, lr, *betas, eps, max_norm or math.inf)
