"""Running the model without gradient, on inputs of any size."""

from collections.abc import Iterable, Set
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.fused import OUTPUTS
from ppg_mpi.models.phasic import ABSENT, Inputs, Outputs, PhasicValueModel


def infer(model: PhasicValueModel, inputs: Inputs, wanted: Set[str], runtime: Runtime) -> Outputs:
    """The model's outputs, on the device."""
    if (fused := runtime.fused_mlp) and fused.model is model and wanted <= OUTPUTS:
        runtime.world.tick()
        return fused.run(inputs, wanted)
    return _infer_in_passes(model, inputs, wanted, runtime)


@torch.no_grad()
def _infer_in_passes(model: PhasicValueModel, inputs: Inputs, wanted: Set[str], runtime: Runtime) -> Outputs:
    def run(tensors: Iterable[Any]) -> Outputs:
        return model.run(
            Inputs(*(ABSENT if one is None else copy_to(one, runtime.device) for one in tensors)), wanted
        )

    shape, tensors = inputs.obs.shape[:2], [inputs.obs, inputs.mask, inputs.state, inputs.done]
    if shape.numel() <= runtime.micro_batch:
        runtime.world.tick()
        return run(tensors)
    if not model.state_size:  # Then a pass need not hold whole sequences.
        tensors = [one if one is None else one.flatten(0, 1).unsqueeze(1) for one in tensors]
    passes = runtime.micro_batches(*tensors[0].shape[:2])
    parts = [run(one if one is None else one[rows] for one in tensors) for rows in passes]
    joined = [None if column[0] is None else torch.cat(column) for column in zip(*parts, strict=True)]
    return Outputs(*(ABSENT if one is None else one.view(*shape, *one.shape[2:]) for one in joined))


def copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":
        # Through pinned memory, so that the host need not wait for the device.
        return tensor if tensor.is_cuda else tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.clone() if tensor.is_floating_point() else tensor
