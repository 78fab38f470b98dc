"""An extension's own weights and buffers: saving them, and keeping the buffers the same on every rank."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.parallel.moments import gather_parts
from ppg_mpi.parallel.solver import DesyncError
from ppg_mpi.parallel.world import World


class ExtensionTensors:
    def __init__(self, with_model: nn.ModuleDict) -> None:
        self._with_model, self._name = with_model, type(with_model["extension"]).__name__
        self._agreed_buffers: dict[str, Tensor] = {}

    def take_buffers(self) -> dict[str, np.ndarray]:
        """As one worker's `reward` has left them. They go back to the agreed values, for the next worker."""
        taken = {name: self._as_array(name, buffer) for name, buffer in self._buffers().items()}
        self._set_buffers(self._agreed_buffers)
        return taken

    def agree_on_mean(self, taken: list[dict[str, np.ndarray]], world: World) -> None:
        """Of what `take_buffers` gave for every worker. Collective."""
        everyone = gather_parts(world, taken)
        self._set_buffers({name: _mean([own[name] for own in everyone]) for name in self._agreed_buffers})
        self.note_buffers()

    def note_buffers(self) -> None:
        """Call where the buffers are known to be the same on every rank."""
        self._agreed_buffers = {name: buffer.clone() for name, buffer in self._buffers().items()}

    def require_unchanged_buffers(self) -> None:
        buffers, agreed = self._buffers(), self._agreed_buffers
        for name in buffers | agreed:
            if name not in buffers or name not in agreed or not torch.equal(buffers[name], agreed[name]):
                raise DesyncError(
                    f"{self._name}'s buffer {name} changed outside reward(), so the ranks "
                    "would drift apart. Update it in reward(), where the workers' values are pooled."
                )

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self._own_tensors().items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        own = self._own_tensors()
        saved, ours = ({(name, tensor.shape) for name, tensor in one.items()} for one in (state, own))
        if differing := sorted(name for name, _ in saved ^ ours):
            raise InputError(
                f"The checkpoint does not fit the extension, first at {differing[0]}. "
                "Resume with the extension that the run began with."
            )
        with torch.no_grad():
            for name, tensor in own.items():
                tensor.copy_(state[name])
        self.note_buffers()

    def _own_tensors(self) -> dict[str, Tensor]:
        return self._not_the_models(self._with_model.named_parameters()) | self._buffers()

    def _buffers(self) -> dict[str, Tensor]:
        return self._not_the_models(self._with_model.named_buffers())

    @staticmethod
    def _not_the_models(named: Any) -> dict[str, Tensor]:
        """An extension may hold the model too. torch lists a shared tensor once, under its first name."""
        return {
            name.removeprefix("extension."): tensor for name, tensor in named if name.startswith("extension.")
        }

    @torch.no_grad()
    def _set_buffers(self, values: dict[str, Tensor]) -> None:
        for name, buffer in self._buffers().items():
            buffer.copy_(values[name] if buffer.is_floating_point() else values[name].double().round())

    def _as_array(self, name: str, buffer: Tensor) -> np.ndarray:
        if name not in self._agreed_buffers or buffer.shape != self._agreed_buffers[name].shape:
            raise SharedError(
                f"{self._name}.reward made or reshaped the buffer {name}. "
                "Register it in __init__, at its full size."
            )
        if not buffer.isfinite().all():
            raise SharedError(f"{self._name}.reward left NaN or infinity in the buffer {name}.")
        return buffer.detach().to("cpu", torch.float64, copy=True).numpy()


def _mean(values: list[np.ndarray]) -> Tensor:
    """In worker order. Taken around the first, so that a value on which all agree stays exactly as it is."""
    return torch.as_tensor(values[0] + sum(value - values[0] for value in values) / len(values))
