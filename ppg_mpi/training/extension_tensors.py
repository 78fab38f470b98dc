"""An extension's own weights and buffers: saving them, and keeping the buffers the same on every rank."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.parallel.moments import gather_parts
from ppg_mpi.parallel.solver import DesyncError
from ppg_mpi.parallel.world import World
from ppg_mpi.training.training_mode import mean_of_workers

CHANGED_A_WEIGHT = (
    "changed a weight or a learning rate. It is called for each worker, so the result would depend on the "
    "rank count. Train in a Phase, and do anything else in its optimizer's step(). A target network whose "
    "weights need no gradient may also be updated in reward()"
)


class ExtensionTensors:
    """Weights that need no gradient, such as a target network's, may change in `reward` as buffers may."""

    def __init__(self, with_model: nn.ModuleDict, workers: int) -> None:
        self._with_model = with_model
        self._has_others = workers > 1
        self._agreed_buffers: dict[str, Tensor] = {}
        self._own_weights = self._not_the_models(with_model.named_parameters())
        self._weights = list(with_model.parameters())
        self._calls: Counter[str] = Counter()
        self._kept_weights: dict[str, Tensor] = {}  # by method: whether all of its calls did
        self._taken_weights: dict[str, np.ndarray] = {}

    @contextmanager
    def guarding_weights(self, method: str) -> Iterator[None]:
        """Around one worker's call. torch counts no change made through `.data`, so this also compares
        values: always the extension's own, and the model's in `reward` and ever more rarely elsewhere.
        """
        if not self._has_others:
            yield
            return
        self._calls[method] += 1
        is_reward = method.endswith(".reward")
        frozen = {name: one for name, one in self._own_weights.items() if is_reward and not one.requires_grad}
        frozen_before = {name: weight.detach().clone() for name, weight in frozen.items()}
        fixed = [weight for weight in self._weights if not any(weight is one for one in frozen.values())]
        is_thorough = is_reward or self._calls[method].bit_count() == 1
        compared = fixed if is_thorough else list(self._own_weights.values())
        versions = [weight._version for weight in fixed]
        before = _bytes_of(compared)
        yield
        if versions != [weight._version for weight in fixed]:
            raise SharedError(f"{method} {CHANGED_A_WEIGHT}.")
        if compared:
            self._kept_weights[method] = (_bytes_of(compared) == before).all() & self._kept_weights.get(
                method, True
            )
        for name, weight in frozen.items():
            if not torch.equal(weight, frozen_before[name]):
                self._taken_weights[name] = weight.detach().to("cpu", torch.float64, copy=True).numpy()
                weight.detach().copy_(frozen_before[name])

    def require_kept_weights(self) -> None:
        """Raise if a call has changed a weight since the last check. This waits for the device."""
        for name in (
            self._not_the_models(self._with_model.named_parameters()).keys() - self._own_weights.keys()
        ):
            raise SharedError(
                f"{self._owner(name)} made its weight {name} after the optimisers, so nothing would train "
                "it. Make it in __init__."
            )
        flags = self._kept_weights
        self._kept_weights = {}
        for method, has_kept in flags.items():
            if not has_kept:
                raise SharedError(f"{method} {CHANGED_A_WEIGHT}.")

    def take_buffers(self) -> dict[str, np.ndarray]:
        """As one worker's `reward` has left them. They go back to the agreed values, for the next worker."""
        taken = {name: self._as_array(name, buffer) for name, buffer in self._buffers().items()}
        self._set_buffers(self._agreed_buffers)
        weights = self._taken_weights
        self._taken_weights = {}
        return taken | weights

    def agree_on_mean(self, taken: list[dict[str, np.ndarray]], world: World) -> None:
        """Of what `take_buffers` gave for every worker. Collective."""
        everyone = gather_parts(world, taken)
        self._set_buffers(
            {name: mean_of_workers([own[name] for own in everyone]) for name in self._agreed_buffers}
        )
        for name in self._own_weights.keys() & {name for own in everyone for name in own}:
            weight = self._own_weights[name].detach()
            unchanged = weight.to("cpu", torch.float64).numpy()
            weight.copy_(mean_of_workers([own.get(name, unchanged) for own in everyone]))
        self.note_buffers()

    def note_buffers(self, which: Sequence[Tensor] | None = None) -> None:
        """Call where the buffers, or these among them, are known to be the same on every rank."""
        if which is None:
            self._agreed_buffers = {}
        for name, buffer in self._buffers().items():
            if which is None or any(buffer is one for one in which):
                self._agreed_buffers[name] = buffer.clone()

    def require_unchanged_buffers(self) -> None:
        buffers = self._buffers()
        agreed = self._agreed_buffers
        for name in buffers | agreed:
            if name not in buffers or name not in agreed or not torch.equal(buffers[name], agreed[name]):
                raise DesyncError(
                    f"{self._owner(name)}'s buffer {name} changed outside reward() and training mode, "
                    "so the ranks would drift apart. Change it there, where the workers' values are pooled."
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

    def _owner(self, name: str) -> str:
        """The class of the extension that has this tensor."""
        extension = self._with_model["extension"]
        is_list = isinstance(extension, nn.ModuleList)
        return type(extension.get_submodule(name.partition(".")[0]) if is_list else extension).__name__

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
                f"{self._owner(name)}.reward made or reshaped the buffer {name}. "
                "Register it in __init__, at its full size."
            )
        if not buffer.isfinite().all():
            raise SharedError(f"{self._owner(name)}.reward left NaN or infinity in the buffer {name}.")
        return buffer.detach().to("cpu", torch.float64, copy=True).numpy()


def _bytes_of(weights: Sequence[Tensor]) -> Any:
    """Unlike their numbers, these are equal to themselves where a weight is NaN."""
    return torch.cat([weight.detach().flatten().view(torch.uint8) for weight in weights]) if weights else None
