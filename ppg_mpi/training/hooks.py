"""Calling a user's Extension: checking what it returns, and keeping its buffers the same on every rank."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppg_mpi.config.functions import import_function
from ppg_mpi.config.setup import Setup
from ppg_mpi.data.batch import Batch
from ppg_mpi.data.randomness import Purpose, seed_torch
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import EVERYTHING, Outputs, PhasicValueModel
from ppg_mpi.parallel.moments import gather_parts
from ppg_mpi.parallel.solver import DesyncError
from ppg_mpi.training.extension import Extension
from ppg_mpi.training.objectives import Objective, Terms


class Hooks(Objective):
    """An extension, as the trainer sees it. Its `loss` is one more objective."""

    def __init__(self, name: str, setup: Setup, model: PhasicValueModel, runtime: Runtime) -> None:
        self._seed, self._model, self._runtime = setup.seed, model, runtime
        seed_torch(setup.seed, Purpose.EXTENSION)
        self.extension = _make(name, setup, model).to(runtime.device).eval()
        self.with_model = nn.ModuleDict({"model": model, "extension": self.extension})
        self.needs = EVERYTHING if self._overrides("loss") else frozenset()
        self.whole_trajectories = self.extension.whole_trajectories
        self._agreed_buffers: dict[str, Tensor] = {}

    def rewarded(self, rollouts: list[Batch], number: int) -> list[Batch]:
        """This rank's rollouts, each its worker's `number`-th, with the extension's rewards. Collective."""
        if not self._overrides("reward"):
            return rollouts
        results, buffers = [], []
        with self._runtime.world.sharing_errors(), torch.no_grad():
            self.require_unchanged_buffers()
            for rollout in rollouts:
                self._set_buffers(self._agreed_buffers)
                seed_torch(self._seed, Purpose.REWARD, rollout.worker, number)
                reward = self.extension.reward(self._for_user(rollout.to(self._runtime.device)))
                reward = self._checked("reward", reward, rollout.reward.shape)
                results.append(
                    rollout.replace(reward=reward.detach().to("cpu", torch.float32, copy=True).contiguous())
                )
                buffers.append(
                    {name: self._as_array(name, buffer) for name, buffer in self._buffers().items()}
                )
        everyone = gather_parts(self._runtime.world, buffers)
        self._set_buffers({name: _mean([own[name] for own in everyone]) for name in self._agreed_buffers})
        self.note_buffers()
        return results

    def augment(self, batch: Batch) -> Batch:
        if not self._overrides("augment"):
            return batch
        # A copy, so that the losses still get the true observations if it works in place.
        obs, named = batch.obs.flatten(0, 1).clone(), self._model.named
        if named:
            given = named.unpack(obs)
            result = self.extension.augment(dict(given))
            if not isinstance(result, Mapping):
                raise self._error(
                    "augment", f"must return a dict, as it was given, not a {type(result).__name__}"
                )
            changed = named.pack(
                {name: self._augmented(result.get(name), given[name], f" for {name!r}") for name in given}
            )
        else:
            changed = self._augmented(self.extension.augment(obs), obs)
        return batch.replace(obs=changed.unflatten(0, batch.obs.shape[:2]))

    def __call__(self, batch: Batch, outputs: Outputs, log: bool) -> Terms:
        terms = self.extension.loss(self._model, self._for_user(batch), outputs)
        if not isinstance(terms, Mapping) or not all(isinstance(n, str) and n.isprintable() for n in terms):
            raise self._error("loss", f'must return a dict such as {{"name": tensor}}, not {terms!r:.60}')
        zero, logged = torch.zeros((), device=self._runtime.device), {}
        for name, term in terms.items():
            term = zero + term if isinstance(term, numbers.Real) else term
            logged[f"Extra/{name}"] = self._checked("loss", term, torch.Size(), f" for {name!r}").to(zero)
        return Terms(sum(logged.values(), zero), logged)

    def note_buffers(self) -> None:
        """Call where the buffers are known to be the same on every rank."""
        self._agreed_buffers = {name: buffer.clone() for name, buffer in self._buffers().items()}

    def require_unchanged_buffers(self) -> None:
        buffers, agreed = self._buffers(), self._agreed_buffers
        for name in buffers | agreed:
            if name not in buffers or name not in agreed or not torch.equal(buffers[name], agreed[name]):
                raise DesyncError(
                    f"{type(self.extension).__name__}'s buffer {name} changed outside reward(), so the ranks "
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

    def _for_user(self, batch: Batch) -> Batch:
        """With named observations as dicts of tensors."""
        if not (named := self._model.named):
            return batch
        return batch.replace(
            obs=named.unpack(batch.obs),
            last_obs=None if batch.last_obs is None else named.unpack(batch.last_obs),
        )

    def _augmented(self, result: Any, given: Tensor, which: str = "") -> Tensor:
        if self._checked("augment", result, given.shape, which).dtype != given.dtype:
            raise self._error(
                "augment", f"must return {given.dtype}{which}, as it was given, not {result.dtype}"
            )
        return result

    def _own_tensors(self) -> dict[str, Tensor]:
        return self._not_the_models(self.with_model.named_parameters()) | self._buffers()

    def _buffers(self) -> dict[str, Tensor]:
        return self._not_the_models(self.with_model.named_buffers())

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
            raise self._error(
                "reward", f"made or reshaped the buffer {name}. Register it in __init__, at its full size"
            )
        if not buffer.isfinite().all():
            raise self._error("reward", f"left NaN or infinity in the buffer {name}")
        return buffer.detach().to("cpu", torch.float64, copy=True).numpy()

    def _checked(self, method: str, result: Any, shape: torch.Size, which: str = "") -> Tensor:
        if not isinstance(result, Tensor) or result.shape != shape:
            wanted = f"a tensor of shape {tuple(shape)}" if shape else "a scalar, such as a mean,"
            got = (
                f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            )
            raise self._error(method, f"must return {wanted}{which}, not {got}")
        if result.is_floating_point() and not result.isfinite().all():
            raise self._error(
                method, f"returned NaN or infinity{which}. Check it for division by 0 and overflow"
            )
        return result

    def _error(self, method: str, problem: str) -> SharedError:
        return SharedError(f"{type(self.extension).__name__}.{method} {problem}.")

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self.extension, method), "__func__", None) is not getattr(Extension, method)


def _make(name: str, setup: Setup, model: PhasicValueModel) -> Extension:
    function = setup.functions.get("extension") or import_function("extension", name)
    if isinstance(function, Extension):
        raise InputError(f"Pass the class {type(function).__name__} as extension, not an object of it.")
    contract = f"The extension {name} must take the model and return a ppg_mpi.Extension"
    try:
        extension = function(model)
    except Exception as error:
        raise InputError(f"{contract}: {error!r}") from error
    if not isinstance(extension, Extension):
        raise InputError(f"{contract}, not a {type(extension).__name__}.")
    return extension


def _mean(values: list[np.ndarray]) -> Tensor:
    """In worker order. Taken around the first, so that a value on which all agree stays exactly as it is."""
    return torch.as_tensor(values[0] + sum(value - values[0] for value in values) / len(values))
