"""A device that is not the CPU, for tests on machines without a GPU.

Its tensors call themselves "meta", and hold real numbers. As on a GPU, an operator refuses a mixture of them
and the host's tensors, and NumPy cannot read them.
"""

from contextlib import contextmanager

import pytest
import torch
from torch.optim import adam
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)

from ppg_mpi.machine import device, graphs, memory
from ppg_mpi.models import build
from ppg_mpi.models.build import count_weights
from ppg_mpi.training import assembly

DEVICE = torch.device("meta")
CPU = torch.device("cpu")
# CUDA lets these take the host's tensors too: a copy's source, and indices.
MAY_MIX = {"copy_", "index", "index_put_", "index_put", "_index_put_impl_"}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, numbers.shape, dtype=numbers.dtype, device=DEVICE, **layout)
        tensor.numbers = numbers
        return tensor

    def __repr__(self):
        return f"OnDevice({self.numbers})"

    def tolist(self):
        return self.numbers.tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_weight = getattr(self, "_is_param", False)
        return torch.nn.Parameter(copy, self.requires_grad) if is_weight else copy

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


class PretendGraphs:
    """It calls each function eagerly, and refuses what a graph could not do: take a tensor from the host."""

    is_recording = False

    def __init__(self, recorder):
        pass

    def call(self, name, function, inputs=(), reads=(), changes=()):
        PretendGraphs.is_recording = True
        try:
            return function(*inputs)
        finally:
            PretendGraphs.is_recording = False


def _run(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    tensors = []

    def unwrapped(tensor):
        tensors.append(tensor)
        return tensor.numbers if isinstance(tensor, OnDevice) else tensor

    plain_args = _mapped(unwrapped, args)
    plain_kwargs = {key: _mapped(unwrapped, value) for key, value in kwargs.items()}
    if PretendGraphs.is_recording and not all(isinstance(tensor, OnDevice) for tensor in tensors):
        raise RuntimeError(f"Within a graph, {name} got a tensor that is on the host.")
    uses_device = any(isinstance(tensor, OnDevice) for tensor in tensors)
    target = kwargs.get("device")
    if not uses_device and target != DEVICE:
        return operator(*args, **kwargs)
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim]
    may_mix = name == "copy_" or (name in MAY_MIX and isinstance(args[0], OnDevice))
    if uses_device and on_host and not may_mix:
        raise RuntimeError(
            f"{name} got a tensor of shape {tuple(on_host[0].shape)} that was left on the host."
        )
    result = operator(*plain_args, **plain_kwargs | ({"device": CPU} if target else {}))
    if target == CPU or (name == "copy_" and not isinstance(args[0], OnDevice)):
        return result
    result = _mapped(OnDevice, result)
    has_alias = uses_device and (operator.is_view or operator._schema.is_mutable)
    return return_and_correct_aliasing(operator, args, kwargs, result) if has_alias else result


def _mapped(function, value):
    """Torch's `tree_map` would take most of these tests' time."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, one) for one in value])
    return function(value) if isinstance(value, torch.Tensor) else value


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """For what makes a tensor from Python's numbers without passing the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if (
            function is torch.Tensor.__setitem__
            and isinstance(args[0], OnDevice)
            and not torch.is_tensor(args[2])
        ):
            args = args[0], args[1], torch.tensor(args[2], dtype=args[0].dtype).to(DEVICE)
        return function(*args, **kwargs)


def _outside(function):
    """For a function that uses the true meta device."""

    def call(*arguments):
        with _disable_current_modes(), _pop_mode_temporarily():
            return function(*arguments)

    return call


@contextmanager
def pretend_device():
    """Within the block, a Trainer puts its model on that device."""
    with pytest.MonkeyPatch.context() as patch, _Functions(), _Operators():
        patch.setattr(assembly, "pick_device", lambda name, world: DEVICE)
        patch.setitem(memory.SHARE_FOR_FRAMES, "meta", memory.SHARE_FOR_FRAMES["cuda"])
        for module in build, device:
            patch.setattr(module, "count_weights", _outside(count_weights))
        patch.setattr(adam, "_device_dtype_check_for_fused", lambda weight: None)
        patch.setattr(graphs, "recorder_for", lambda device: object())
        patch.setattr(graphs, "Graphs", PretendGraphs)
        yield
