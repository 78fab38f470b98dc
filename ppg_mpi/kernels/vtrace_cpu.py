"""Calls the V-trace passes in csrc/vtrace.c. The docstring of vtrace.py describes them."""

from ctypes import c_double, c_float, c_int, c_int64, c_void_p

from torch import Tensor

from ppg_mpi.kernels import library, threads

# Each thread gets at least this many logits. With fewer, waking it takes as long as its work.
_LOGITS_PER_THREAD = 32_768
_SIZES = (c_int64, c_int64, c_int64, c_int)


def forward(
    target_logits: Tensor,
    behaviour_logits: Tensor,
    action: Tensor,
    value: Tensor,
    reward: Tensor,
    weight: Tensor | None,
    done: Tensor | None,
    settings: tuple[float, ...],
    notes: Tensor,
) -> tuple[Tensor, ...]:
    """Return the policy, value and entropy losses, and fill `notes`, (5, T, B), for `backward`."""
    run = library.function("vtrace_forward", None, *[c_void_p] * 9, *[c_float] * 5, *_SIZES)
    addresses = _addresses(target_logits, behaviour_logits, action, value, reward, weight, done, notes)
    losses = (c_double * 3)()
    run(*addresses, losses, *settings, *_sizes(target_logits))
    return tuple(notes.new_full((), loss) for loss in losses)


def backward(
    target_logits: Tensor,
    action: Tensor,
    weight: Tensor | None,
    notes: Tensor,
    upstream: tuple[Tensor, ...],
    logits_grad: Tensor,
    value_grad: Tensor,
) -> None:
    """Fill `logits_grad`, (T, B, N), and `value_grad`, (T + 1, B). `upstream` has the losses' gradients."""
    run = library.function("vtrace_gradient", None, *[c_void_p] * 9, *_SIZES)
    addresses = _addresses(target_logits, action, weight, notes, logits_grad, value_grad, *upstream)
    run(*addresses, *_sizes(target_logits))


def _addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _sizes(logits: Tensor) -> tuple[int, ...]:
    """Return T, B, N and the number of threads to use."""
    return *logits.shape, max(1, min(threads.available(), logits.numel() // _LOGITS_PER_THREAD))
