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
    """Guards, pools and saves the weights and buffers that belong to a run's extensions.

    An extension's methods are called once for each worker, so a change that they made to a shared tensor
    would depend on how many workers a rank holds. Changes to weights are therefore refused, and changes to
    buffers are averaged over the workers. A weight that needs no gradient, such as a target network's, may
    change in `reward` and is then averaged like a buffer.

    Args:
        with_model: The model under the key "model", and the extensions under "extension".
        workers: The number of workers in the whole run.
    """

    def __init__(self, with_model: nn.ModuleDict, workers: int) -> None:
        self._with_model = with_model
        self._has_others = workers > 1
        self._agreed_buffers: dict[str, Tensor] = {}
        self._own_weights = self._not_the_models(with_model.named_parameters())
        self._weights = list(with_model.parameters())
        self._calls: Counter[str] = Counter()
        # `_weights_unchanged` flags each extension method whose calls have all left the weights unchanged.
        self._weights_unchanged: dict[str, Tensor] = {}
        self._taken_weights: dict[str, np.ndarray] = {}

    @contextmanager
    def guarding_weights(self, method: str) -> Iterator[None]:
        """Check that the block, which is one worker's call of `method`, changes no weight.

        torch's version counters miss a change that is made through `.data`, so values are compared too. The
        extension's weights are compared in every call. The model's are compared in every call of `reward`,
        and in the calls of other methods whose count is a power of two.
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
            self._weights_unchanged[method] = (
                _bytes_of(compared) == before
            ).all() & self._weights_unchanged.get(method, True)
        for name, weight in frozen.items():
            if not torch.equal(weight, frozen_before[name]):
                self._taken_weights[name] = weight.detach().to("cpu", torch.float64, copy=True).numpy()
                weight.detach().copy_(frozen_before[name])

    def require_unchanged_weights(self) -> None:
        """Raise if a call has changed a weight since the last check. This waits for the device."""
        for name in (
            self._not_the_models(self._with_model.named_parameters()).keys() - self._own_weights.keys()
        ):
            raise SharedError(
                f"{self._owner(name)} made its weight {name} after the optimisers, so nothing would train "
                "it. Make it in __init__."
            )
        flags = self._weights_unchanged
        self._weights_unchanged = {}
        for method, has_kept in flags.items():
            if not has_kept:
                raise SharedError(f"{method} {CHANGED_A_WEIGHT}.")

    def take_buffers(self) -> dict[str, np.ndarray]:
        """Return the buffers as one worker's `reward` has left them, and reset them for the next worker.

        The result also has any frozen weights that the call has changed.
        """
        taken = {name: self._as_array(name, buffer) for name, buffer in self._buffers().items()}
        self._set_buffers(self._agreed_buffers)
        weights = self._taken_weights
        self._taken_weights = {}
        return taken | weights

    def agree_on_mean(self, taken: list[dict[str, np.ndarray]], world: World) -> None:
        """Set the buffers to the mean of every worker's `take_buffers`. All ranks must call this together."""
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
        """Record the values of all buffers, or of those in `which`, as the ones that all ranks agree on."""
        if which is None:
            self._agreed_buffers = {}
        for name, buffer in self._buffers().items():
            if which is None or any(buffer is one for one in which):
                self._agreed_buffers[name] = buffer.clone()

    def require_unchanged_buffers(self) -> None:
        """Raise DesyncError if a buffer differs from the value that the ranks last agreed on."""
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
        """Return the class name of the extension that has this tensor."""
        extension = self._with_model["extension"]
        is_list = isinstance(extension, nn.ModuleList)
        return type(extension.get_submodule(name.partition(".")[0]) if is_list else extension).__name__

    def _own_tensors(self) -> dict[str, Tensor]:
        return self._not_the_models(self._with_model.named_parameters()) | self._buffers()

    def _buffers(self) -> dict[str, Tensor]:
        return self._not_the_models(self._with_model.named_buffers())

    @staticmethod
    def _not_the_models(named: Any) -> dict[str, Tensor]:
        """Select the named tensors that belong to the extensions and not to the model.

        An extension may hold the model too, but torch lists a shared tensor only under its first name.
        """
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
            raise SharedError(
                f"{self._owner(name)}.reward left NaN or infinity in the buffer {name}. Check how it "
                "computes that buffer."
            )
        return buffer.detach().to("cpu", torch.float64, copy=True).numpy()


def _bytes_of(weights: Sequence[Tensor]) -> Any:
    """Return the weights' raw bytes, which compare as equal even where a weight is NaN."""
    return torch.cat([weight.detach().flatten().view(torch.uint8) for weight in weights]) if weights else None
