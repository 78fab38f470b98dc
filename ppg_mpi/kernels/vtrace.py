"""The fused V-trace loss: one autograd function over C (vtrace_cpu.py) or Triton (vtrace_triton.py).

Both modules have a `forward` and a `backward` for contiguous float32 tensors. `forward` returns the three
losses, and saves five numbers in `notes` for each of the T x B rows of logits:

1. the largest logit, called `top`;
2. log sum exp(logit - top);
3. the entropy;
4. the derivative of the policy loss by the action's log-probability;
5. the derivative of the value loss by the value.

`backward` recomputes the probabilities from these as it writes the gradient, so no other tensor of shape
(T, B, N) is needed. `top` is stored separately, because adding a large `top` to the log-sum would round the
log-sum away.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ppg_mpi.kernels import library, vtrace_cpu


def why_unavailable(target_logits: Tensor, behaviour_logits: Tensor, value: Tensor) -> str | None:
    """Return why the fused loss cannot take these tensors and how to fix that, or None if it can."""
    tensors = {"target_logits": target_logits, "behaviour_logits": behaviour_logits, "value": value}
    for name, tensor in tensors.items():
        if tensor.dtype != torch.float32:
            return f"{name} is {tensor.dtype}; convert it to torch.float32"
    passes = _passes(value.device.type)
    return passes if isinstance(passes, str) else None


def losses(
    target_logits: Tensor,
    behaviour_logits: Tensor,
    action: Tensor,
    value: Tensor,
    reward: Tensor,
    weight: Tensor | None,
    done: Tensor | None,
    *,
    gamma: float,
    lambda_: float,
    rho_clip_ratio: float,
    c_clip_ratio: float,
    rho_pg_clip_ratio: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the policy, value and entropy losses. The arguments are as for `ppg_mpi.vtrace_loss`.

    The kernels trust their input, so the caller must have checked the shapes, devices, actions and dtypes.
    """
    return _FusedVTrace.apply(
        target_logits.contiguous(),
        value.contiguous(),
        _constant(behaviour_logits),
        action.long().contiguous(),
        _constant(reward),
        _constant(weight),
        _constant(done),
        tuple(map(float, (gamma, lambda_, rho_clip_ratio, c_clip_ratio, rho_pg_clip_ratio))),
    )


def _constant(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().float().contiguous()


def _empty_like(logits: Tensor) -> Tensor:
    if logits.is_cpu and logits.nbytes >= 4 * 2**20:
        # Large gradients are allocated by NumPy, which uses huge pages. Mapping torch's small pages would
        # take as long as computing the loss.
        return torch.from_numpy(np.empty(logits.shape, np.float32))
    return logits.new_empty(logits.shape)


@functools.cache
def _passes(device_type: str) -> ModuleType | str:
    """Return the kernel module for this device type, or the reason why there is none."""
    if device_type == "cpu":
        return library.why_unavailable() or vtrace_cpu
    if device_type != "cuda":
        return f"there is no fused form for {device_type}; move the tensors to a CPU or to CUDA"
    try:
        passes = importlib.import_module("ppg_mpi.kernels.vtrace_triton")
    except ImportError as error:
        return f"Triton does not import ({error}); install the triton package that suits your torch"
    return why_not_compiling(passes, "cuda") or passes


def why_not_compiling(passes: Any, device: str) -> str | None:
    """Run the kernels on a tiny input, and return why that failed, or None.

    Triton compiles at the first call, which needs a C compiler, a cache folder and a recent GPU.
    """
    logits, value, reward, notes = (
        torch.zeros(shape, dtype=torch.float32, device=device)
        for shape in [(2, 2, 2), (3, 2), (2, 2), (5, 2, 2)]
    )
    try:
        losses = passes.forward(logits, logits, reward.long(), value, reward, None, None, (1.0,) * 5, notes)
        passes.backward(logits, reward.long(), None, notes, losses, logits.clone(), value.clone())
    except Exception as error:
        return f"Triton cannot compile here ({error!r:.200}); it needs a C compiler and a writable cache"
    return None


class _FusedVTrace(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        target_logits: Tensor,
        value: Tensor,
        behaviour_logits: Tensor,
        action: Tensor,
        reward: Tensor,
        weight: Tensor | None,
        done: Tensor | None,
        settings: tuple[float, ...],
    ) -> tuple[Tensor, ...]:
        ctx.passes = _passes(value.device.type)
        notes = value.new_empty(5, *action.shape)
        ctx.save_for_backward(target_logits, action, weight, notes)
        return ctx.passes.forward(
            target_logits, behaviour_logits, action, value, reward, weight, done, settings, notes
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        # The saved tensors are made contiguous again, since a saved-tensor hook, such as
        # offloading, may change that.
        saved: list[Any] = [tensor if tensor is None else tensor.contiguous() for tensor in ctx.saved_tensors]
        target_logits, action, weight, notes = saved
        steps, batch = action.shape
        logits_grad = _empty_like(target_logits)
        value_grad = notes.new_empty(steps + 1, batch)
        ctx.passes.backward(target_logits, action, weight, notes, upstream, logits_grad, value_grad)
        return logits_grad, value_grad, None, None, None, None, None, None
