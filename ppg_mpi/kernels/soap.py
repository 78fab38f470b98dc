"""The SOAP optimiser's update as two C calls per parameter. It is not bit-identical to the torch version."""

from collections.abc import Mapping, Sequence
from ctypes import Array, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from ppg_mpi.kernels import library

# STATE lists a weight's SOAP state in the order in which soap.c reads it.
STATE = ("mean", "square", "step", "covariance0", "covariance1", "basis0", "basis1")


def can_step(weight: Tensor) -> bool:
    """Return whether the kernel can update this parameter."""
    return weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()


class SoapCalls:
    """SOAP's two kernels.

    Each takes a parameter, its contiguous gradient, and its state from training/soap.py.

    Args:
        largest_weight: The number of entries of the largest parameter, which sizes the scratch buffer.
    """

    def __init__(self, largest_weight: int) -> None:
        self._scratch = torch.empty(4 * largest_weight, dtype=torch.float32)
        self._update_covariances = library.function("soap_update_covariances", None, *[c_void_p] * 3)
        self._move = library.function("soap_move", None, *[c_void_p] * 3)
        self._settings: Array[c_double] | None = None

    def set(self, settings: Sequence[float]) -> None:
        """Set the hyperparameters, in the order of the fields of `Settings` in soap.c."""
        self._settings = (c_double * len(settings))(*settings)

    def update_covariances(self, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor]) -> None:
        """Update the running covariances of the gradient's rows and columns."""
        self._update_covariances(self._settings, _addresses(weight, grad, state), self._scratch.data_ptr())

    def move(self, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor]) -> None:
        """Take an Adam step in the covariances' eigenbases, and update the parameter in place."""
        self._move(self._settings, _addresses(weight, grad, state), self._scratch.data_ptr())


def _addresses(weight: Tensor, grad: Tensor, state: Mapping[str, Tensor]) -> Array[c_int64]:
    kept = [state[key].data_ptr() if key in state else 0 for key in STATE]
    return (c_int64 * 11)(*state["mean"].shape, weight.data_ptr(), grad.data_ptr(), *kept)
