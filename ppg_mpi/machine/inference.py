"""Running a model without gradient, on inputs of any size."""

from collections.abc import Iterable, Set
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.machine.kernels import Kernels
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.fused import OUTPUTS, FusedMlp, FusedModel, fused_form
from ppg_mpi.models.phasic import POLICY, VALUE, Inputs, Outputs, PhasicValueModel, required


class Inference:
    """Runs a model without gradients, in micro-batches, and in the fused kernels where the run uses them.

    Each instance has scratch memory of its own, so two instances can run at the same time.

    Args:
        model: The model to run.
        runtime: Gives the choice of kernels and the micro-batch size.
        may_fuse: False keeps the whole-model kernel from being used.
    """

    def __init__(self, model: PhasicValueModel, runtime: Runtime, may_fuse: bool = True) -> None:
        self._may_fuse = may_fuse
        self.model = model
        self._runtime = runtime
        # `_kernels` is the choice of kernels for which `_fused` was made.
        self._kernels: Kernels | None = None
        self._fused: FusedModel[Any] | None = None

    def __call__(self, inputs: Inputs, wanted: Set[str]) -> Outputs:
        """Compute the `wanted` outputs, as `PhasicValueModel.run` does."""
        runtime = self._runtime
        fused = self._fused_form() if wanted <= OUTPUTS else None
        sequences, length, *_ = inputs.obs.shape
        # The fused MLP needs no micro-batches, because its C kernel cuts any batch into blocks.
        if sequences * length <= runtime.micro_batch or isinstance(fused, FusedMlp):
            runtime.world.heartbeat()
            return fused.run(inputs, wanted) if fused else self._in_torch(inputs, wanted)

        if not self.model.recurrent_size:  # Without recurrence, a micro-batch need not hold whole sequences.
            inputs = inputs.map_inputs(lambda tensor: tensor.flatten(0, 1).unsqueeze(1))
        parts = []
        for rows in runtime.micro_batches(*inputs.obs.shape[:2]):
            part = inputs.map_inputs(itemgetter(rows))
            parts.append(fused.run(part, wanted) if fused else self._in_torch(part, wanted))
        return Outputs(*(_joined(column, sequences, length) for column in zip(*parts, strict=True)))

    def policy(self, inputs: Inputs) -> Tensor:
        """Return the policy's output, of shape (sequence, time, P)."""
        return required(self(inputs, POLICY).policy)

    def value(self, inputs: Inputs) -> Tensor:
        """Return the value estimates, of shape (sequence, time)."""
        return required(self(inputs, VALUE).value)

    def value_where(self, inputs: Inputs, wanted: Tensor) -> Tensor:
        """Return the value where `wanted` is true, and 0 elsewhere, whatever the observations there hold."""
        fused = self._fused_form()
        if isinstance(fused, FusedMlp):
            return fused.calls.some_values(inputs.obs, wanted)
        return self.value(inputs).where(wanted, 0)

    def _fused_form(self) -> FusedModel[Any] | None:
        if self._kernels is not self._runtime.kernels:
            self._kernels = self._runtime.kernels
            self._fused = fused_form(self.model) if self._may_fuse and self._kernels.acting.fused else None
        return self._fused

    @torch.no_grad()
    def _in_torch(self, inputs: Inputs, wanted: Set[str]) -> Outputs:
        return self.model.run(inputs.map_inputs(aligned), wanted)


def aligned(tensor: Tensor) -> Tensor:
    """Return a copy of a floating-point CPU tensor, and any other tensor as it is.

    On a CPU, the rounding of a matrix product can depend on its input's memory alignment. A copy always
    starts at a multiple of 64 bytes, so the result does not depend on which rank holds the worker.
    """
    return tensor.clone() if tensor.is_cpu and tensor.is_floating_point() else tensor


def _joined(parts: Iterable[Any], sequences: int, length: int) -> Tensor | None:
    """Concatenate one output's micro-batches as (sequences, length, ...), or return None if it is unused."""
    first, *others = parts
    return None if first is None else torch.cat([first, *others]).view(sequences, length, *first.shape[2:])
