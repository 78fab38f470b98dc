"""Data-parallel optimisation of any torch module."""

import math
import numbers
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppg_mpi.errors import InputError, did_you_mean
from ppg_mpi.parallel import replicas
from ppg_mpi.parallel.adam_step import AdamStep, is_plain_adam
from ppg_mpi.parallel.backends import BACKENDS, Backend
from ppg_mpi.parallel.flat_gradient import DesyncError, FlatGradient, Gradients, NonFiniteGradientError
from ppg_mpi.parallel.shared_step import SEPARABLE, SharedStep
from ppg_mpi.parallel.world import World

__all__ = ["DesyncError", "MPISolver", "NonFiniteGradientError"]


class MPISolver:
    """Runs a torch optimiser on several MPI ranks, with the mean gradient over all ranks' samples.

    Constructing a solver copies rank 0's weights, buffers and optimiser state to every rank. All ranks must
    construct it together and call its methods in the same order. The exceptions are `accumulate`, `discard`,
    `gradient_places` and `get_stepsize`, which involve no other rank.

    Args:
        model: The module to train. It must have the same structure on every rank.
        optimizer: An optimiser over some or all of the model's parameters.
        comm: An mpi4py communicator. The default is `MPI.COMM_WORLD`.
        check_sync_iters: Compare the ranks' weights before the first update and then at this interval in
            updates, and raise `DesyncError` if they differ. 0 disables the check.
        backend: The library that sums the gradients: "mpi", "gloo" or "nccl". nccl needs one GPU per rank.
        max_grad_norm: If given, the mean gradient is clipped to this global L2 norm.
        weight_decay: Decoupled weight decay. Before each step, every parameter that has a gradient and at
            least two dimensions is multiplied by `1 - lr * weight_decay`.
        share_step: Divide the optimiser step among the ranks of each host, instead of repeating it on every
            rank. The optimiser must be torch's Adam, AdamW, RMSprop or SGD.

    Attributes:
        iter: The number of updates so far.
        communication_seconds: The total time spent averaging gradients and waiting for other ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        comm: Any = None,
        check_sync_iters: int = 1000,
        backend: str = "mpi",
        *,
        max_grad_norm: float | None = None,
        weight_decay: float = 0.0,
        share_step: bool = False,
        # `_all_finite` is for the trainer's use only. See `all_finite` in FlatGradient.
        _all_finite: Tensor | None = None,
    ) -> None:
        self._all_finite = _all_finite
        self.model = model
        self.optimizer = optimizer
        self.check_sync_iters = check_sync_iters
        self.max_grad_norm = max_grad_norm
        self.weight_decay = weight_decay
        self.iter = 0
        self.communication_seconds = 0.0
        self._accumulated: bool = False
        self._world = comm if isinstance(comm, World) else World(comm)
        with self._world.sharing_errors():
            if backend not in BACKENDS:
                hint = did_you_mean(str(backend), BACKENDS)
                raise InputError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}.{hint}")
            if not isinstance(check_sync_iters, numbers.Integral) or check_sync_iters < 0:
                raise InputError(f"check_sync_iters must be an integer, 0 or more; got {check_sync_iters!r}.")
            if max_grad_norm is not None and not (
                isinstance(max_grad_norm, numbers.Real) and max_grad_norm > 0
            ):
                raise InputError(f"max_grad_norm must be a positive number, or None; got {max_grad_norm!r}.")
            if not (isinstance(weight_decay, numbers.Real) and 0 <= weight_decay < math.inf):
                raise InputError(f"weight_decay must be a number, 0 or more; got {weight_decay!r}.")
            if share_step and type(optimizer) not in SEPARABLE:
                kinds = ", ".join(kind.__name__ for kind in SEPARABLE)
                raise InputError(
                    f"share_step takes torch's {kinds}, not a {type(optimizer).__name__}. "
                    "Leave share_step out."
                )
            self._device: torch.device = optimizer.param_groups[0]["params"][0].device
            self._lay_out()
        settings = f"{type(optimizer).__name__} with backend={backend}, check_sync_iters={check_sync_iters}"
        settings += f", max_grad_norm={max_grad_norm and float(max_grad_norm)}, share_step={bool(share_step)}"
        settings += f", weight_decay={float(weight_decay)}"
        if share_step and is_plain_adam(optimizer):
            settings += " in C"
        replicas.require_same_layout(model, self._gradient.names, settings, self._world)
        self._backend: Backend = Backend(backend, self._world, self._device)
        self._share_step: bool = share_step
        self._shared: SharedStep = SharedStep(optimizer, self._world)
        self._adam: AdamStep = AdamStep(optimizer, self._world)
        self.sync()

    def gradient_places(self) -> Gradients:
        """Return buffers into which a custom kernel can write the next micro-batch's gradients.

        Returns:
            A dict from parameters to tensors of the same shape. `accumulate` need not copy gradients that
            were written there. A parameter whose dtype or memory layout differs from the buffer's is left
            out.
        """
        self._follow_optimizer()
        return self._gradient.places()

    def accumulate(self, count: float, *, kept: Gradients | None = None) -> None:
        """Add the gradients in `.grad` to the next step, and clear `.grad`.

        Call this after each micro-batch's `backward()`. Ranks may call it different numbers of times.

        Args:
            count: The number of samples over which the micro-batch's loss is a mean. The gradient is weighted
                by this count, and is ignored if the count is 0.
            kept: A dict from parameters to gradients, to use instead of `.grad`. It is meant for a custom
                kernel that always writes to the same tensors. Pass the same dict object each time.
        """
        if not 0 <= count < math.inf:
            raise ValueError(f"count must be a number of samples, 0 or more; got {count!r}.")
        self._follow_optimizer()
        if kept is None:
            self._gradient.add([weight.grad for weight in self._gradient.weights], float(count))
            self._clear_grads()
        else:
            self._gradient.add_kept(kept, float(count))
        self._accumulated = True

    def step(self) -> None:
        """Update the weights with the sample-weighted mean gradient of all ranks, and clear `.grad`.

        If `accumulate` was not called since the last step, this rank's `.grad` is used with a count of 1. A
        rank that has no gradient at all contributes nothing to the mean.

        Raises:
            NonFiniteGradientError: A gradient on some rank contains NaN or infinity.
            DesyncError: The ranks' weights or learning rates differ.
        """
        self._follow_optimizer()
        if [weight for weight in self._gradient.weights if weight.grad is not None]:
            if self._accumulated:
                raise ValueError(
                    "A gradient came after the last accumulate(). Call accumulate() again before step()."
                )
            self.accumulate(1)
        start = time.perf_counter()
        try:
            if self.check_sync_iters and self.iter % self.check_sync_iters == 0:
                self._require_synced()
            step_sizes = [float(group.get("lr") or 0) for group in self.optimizer.param_groups]
            means = self._gradient.meet(self._backend, step_sizes)
            self.communication_seconds += time.perf_counter() - start
            if not means:
                self._step_with(means)
            elif self._steps_in_c():
                self._shared.stop()
                self._decay(means)
                self._adam.step(means, self._gradient, self.max_grad_norm, self._communicating)
            else:
                self._step_in_torch(means)
            self.iter += 1
        finally:
            self._accumulated = False
            self._gradient.clear()

    def discard(self) -> None:
        """Discard this rank's accumulated gradients and `.grad`, for example after an interrupted update."""
        self._accumulated = False
        self._gradient.clear()
        self._clear_grads()

    @torch.no_grad()
    def _decay(self, gradients: Gradients) -> None:
        """Apply weight decay. Biases and log standard deviations are exempt: zero is not neutral for them."""
        if not self.weight_decay:
            return
        for group in self.optimizer.param_groups:
            if matrices := [weight for weight in group["params"] if weight.ndim > 1 and weight in gradients]:
                torch._foreach_mul_(matrices, 1 - float(group.get("lr") or 0) * self.weight_decay)

    def _steps_in_c(self) -> bool:
        is_asked = getattr(self.optimizer, "steps_in_c", False)
        return self._gradient.is_plain and (is_asked or (self._share_step and is_plain_adam(self.optimizer)))

    def _step_in_torch(self, means: Gradients) -> None:
        self._adam.stop()
        self._communicating(self._gradient.average)
        # Weight decay comes after averaging, which may raise for a non-finite gradient and must leave
        # the weights as they were.
        self._decay(means)
        if self.max_grad_norm is not None:
            _clip(list(means.values()), self.max_grad_norm, self._gradient.is_moderate)
        # This package's optimisers set `shares_its_step` when dividing their step among ranks saves time.
        if self._share_step or getattr(self.optimizer, "shares_its_step", False):
            self._step_with(self._shared.own_part(means))
            self._communicating(self._shared.exchange)
        else:
            self._step_with(means)

    def _communicating(self, call: Callable[[], None]) -> None:
        start = time.perf_counter()
        call()
        self.communication_seconds += time.perf_counter() - start

    def _step_with(self, gradients: Gradients) -> None:
        # ppg_mpi's own optimisers take the gradients as an argument, and do not read `.grad`.
        if hasattr(type(self.optimizer), "step_with_gradients"):
            self.optimizer.step_with_gradients(gradients, self._gradient.is_moderate)  # type: ignore[attr-defined]
            return
        try:
            for weight, gradient in gradients.items():
                weight.grad = gradient
            self.optimizer.step()
        finally:
            self._clear_grads()

    def update(self, grads: Iterable[Any] | None = None, grad_scale: float = 1.0) -> None:
        """Update the weights with explicit gradients instead of `.grad`, averaged equally over the ranks.

        Args:
            grads: One tensor, NumPy array or None per trained parameter, in the order of `model.parameters()`
                and with that parameter's shape. If `grads` itself is None, this rank contributes zeros and
                still counts in the mean.
            grad_scale: A factor that multiplies this rank's gradients.
        """
        self._follow_optimizer()
        weights = self._gradient.weights
        if grads is None:
            grads = [weight.new_zeros(()).expand(weight.shape) for weight in weights]
        tensors = [None if grad is None else _as_tensor(grad) for grad in grads]
        if len(tensors) != len(weights):
            raise ValueError(
                f"grads has {len(tensors)} entries, but {len(weights)} tensors are trained. "
                "Give one for each."
            )
        for name, weight, grad in zip(self._gradient.names, weights, tensors, strict=True):
            if grad is not None and grad.shape != weight.shape:
                raise ValueError(
                    f"grads has shape {tuple(grad.shape)} for {name}, not {tuple(weight.shape)}. "
                    "Give the gradients in the order of the trained weights."
                )
        self._gradient.add(tensors, 1.0, grad_scale)
        self._clear_grads()
        self.step()

    def update_flatgrad(self, flat: Any, grad_scale: float = 1.0) -> None:
        """Like `update`, with all gradients in one vector.

        Args:
            flat: A tensor or NumPy array of shape (number of trained weights,): the flattened gradients,
                concatenated in the order of `model.parameters()`.
            grad_scale: A factor that multiplies this rank's gradients.
        """
        self._follow_optimizer()
        vector = _as_tensor(flat)
        if vector.shape != (self._gradient.size,):
            raise ValueError(f"flat must have shape ({self._gradient.size},); got {tuple(vector.shape)}.")
        self.update(self._gradient.split(vector), grad_scale)

    def sync(self) -> None:
        """Give every rank the weights, buffers, optimiser state and `iter` of rank 0."""
        self._shared.stop()
        self._adam.stop()
        self.iter = self._world.broadcast(self.iter)
        replicas.copy_from_first_rank(self.model, self.optimizer, self._world)

    def check_synced(self) -> bool:
        """Return whether all ranks' weights are bit-identical. Every rank gets the same answer."""
        return replicas.first_difference(self.model, self._world) is None

    def get_stepsize(self) -> float:
        """Return the learning rate of the optimiser's first parameter group."""
        return float(self.optimizer.param_groups[0]["lr"])

    def _require_synced(self) -> None:
        if difference := replicas.first_difference(self.model, self._world):
            raise DesyncError(
                f"The ranks are out of sync before update {self.iter}: {difference}. Either the weights were "
                "changed outside the solver (call sync() after that), or the hosts compute differently "
                "(use one kind of CPU or GPU, and one torch version)."
            )

    def _trained_ids(self) -> list[int]:
        return [id(w) for group in self.optimizer.param_groups for w in group["params"] if w.requires_grad]

    def _lay_out(self) -> None:
        self._ids = self._trained_ids()
        ids = set(self._ids)
        weights = {name: weight for name, weight in self.model.named_parameters() if id(weight) in ids}
        if len(weights) != len(ids):
            raise InputError(
                "The optimizer has weights that the model lacks. Pass a module that has them all."
            )
        if any(weight.is_complex() for weight in weights.values()):
            raise InputError(
                "Complex weights are not supported. Store the real and imaginary parts as real parameters."
            )
        self._gradient = FlatGradient(dict(weights), self._world, self._device, self._all_finite)

    def _follow_optimizer(self) -> None:
        """Rebuild the flat gradient if parameters were frozen, unfrozen or added, so all are averaged."""
        if self._trained_ids() != self._ids:
            if self._accumulated:
                raise ValueError("Weights were frozen or unfrozen after accumulate(). Do that after step().")
            self._lay_out()

    def _clear_grads(self) -> None:
        for weight in self._gradient.weights:
            weight.grad = None


def _clip(grads: list[Tensor], max_norm: float, is_moderate: bool) -> None:
    """Clip the gradients in place to the global L2 norm `max_norm`.

    Torch's `clip_grad_norm_` is slower on a small model, and turns a gradient whose squares overflow into
    zeros.
    """
    if not grads:
        return
    wide = [grad.float() if grad.element_size() < 4 else grad for grad in grads]
    # The gradient norms are computed in float64, unless the entries are too small for
    # their squares to overflow.
    norms = torch._foreach_norm(wide) if is_moderate else torch._foreach_norm(wide, 2, torch.float64)
    scale = max_norm / (torch.linalg.vector_norm(torch.stack(norms)) + 1e-6)
    torch._foreach_mul_(grads, scale.clamp_(max=1).to(wide[0].dtype))


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    # `torch.from_numpy` needs a writable array without negative strides, so any other array is copied.
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))
