"""The one type in which experience travels: from a worker to every loss and to the auxiliary store."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models import fused_mlp
from ppg_mpi.models.phasic import ABSENT, Inputs, Outputs, PhasicValueModel


@dataclass(frozen=True, kw_only=True)
class Batch(Inputs):
    """Steps of one worker. Tensors begin with the axes (sequence, time), and are never modified.

    A rollout has one sequence for each environment. A minibatch has sequences of one step, unless something
    needs them whole. A field that does not apply, or is not known yet, is None.
    """

    worker: int
    phase: str = "policy"  # or "auxiliary"

    # From playing.
    action: Tensor = ABSENT
    log_prob: Tensor = ABSENT  # of the action, under the policy that took it
    value: Tensor = ABSENT  # as estimated then
    reward: Tensor = ABSENT
    timeout_value: Tensor = (
        ABSENT  # the final observation's value where a time limit ended an episode, else 0
    )
    running_return: Tensor = ABSENT  # the discounted reward so far, whose spread scales the rewards
    last_obs: Tensor = ABSENT  # (sequence, 1, ...): what follows the last step
    last_state: Tensor = ABSENT  # a recurrent model's, before `last_obs`
    start_states: list[bytes] | None = None  # of the environments, if `obs` can be rendered again from them

    # For learning.
    target: Tensor = ABSENT  # of the value heads
    advantage: Tensor = ABSENT
    proximal: Tensor = ABSENT  # the action's log-probability that PPO stays near, where it is not `log_prob`
    old_policy: Tensor = ABSENT  # the policy's output when the auxiliary phase began

    @property
    def steps(self) -> int:
        return self.action.shape[0] * self.action.shape[1]

    @property
    def after(self) -> Inputs:
        """What follows each sequence's last step, if the sequences are whole trajectories."""
        return Inputs(self.last_obs, state=self.last_state)

    @property
    def next_obs(self) -> Any:
        """What each action led to. After an episode's last step, that is the next episode's first
        observation.
        """
        if self.last_obs is None:
            raise AttributeError(
                "next_obs needs whole trajectories. A batch has them in reward(), and in the policy phase's "
                "loss() if the extension sets whole_trajectories = True."
            )
        if isinstance(self.obs, dict):  # As an extension gets named observations.
            return {name: torch.cat([part[:, 1:], self.last_obs[name]], 1) for name, part in self.obs.items()}
        return torch.cat([self.obs[:, 1:], self.last_obs], 1)

    def replace(self, **fields: Any) -> "Batch":
        """A batch with other values in these fields."""
        return replace(self, **fields)

    def as_steps(self) -> "Batch":
        """The same steps, each as a sequence of its own. Not for a recurrent model."""
        return self.replace(last_obs=None)._map(lambda tensor: tensor.flatten(0, 1).unsqueeze(1))

    def take(self, steps: Tensor) -> "Batch":
        """A copy of some steps. `steps` is (sequence, time), and numbers ours as sequence x length + time."""
        flat, length = steps.flatten(), self.obs.shape[1]
        taken: dict[str, Any] = {
            name: tensor.flatten(0, 1)
            .index_select(0, flat.to(tensor.device))
            .view(*steps.shape, *tensor.shape[2:])
            for name, tensor in self._tensors().items()
            if name not in ("state", "last_obs", "last_state")
        }
        if self.last_obs is not None and steps.shape[1] == length:
            rows = steps[:, 0] // length
            taken |= {
                "last_obs": self.last_obs[rows],
                "last_state": None if self.state is None else self.last_state[rows],
            }
        if self.state is not None:
            taken["state"] = self.state.flatten(0, 1)[steps[:, :1] // (length // self.state.shape[1])]
        return Batch(worker=self.worker, phase=self.phase, **taken)

    def rows(self, rows: slice) -> "Batch":
        """Some of the sequences, without copying them."""
        return self._map(lambda tensor: tensor[rows])

    def micro_batches(self, runtime: Runtime) -> Iterator["Batch"]:
        """Groups of whole sequences, on the device, each small enough for one pass through the model."""
        sequences, length = self.obs.shape[:2]
        for rows in runtime.micro_batches(sequences, length):
            piece = self if rows.stop - rows.start >= sequences else self.rows(rows)
            yield piece.to(runtime.device)

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu" and _is_aligned(self.obs):
            return self
        return self._map(lambda tensor: _copy_to(tensor, device))

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return self.replace(**{name: function(tensor) for name, tensor in self._tensors().items()})


class Minibatch(NamedTuple):
    """Steps of a batch, as `Batch.take` numbers them, or else all. The fused MLP needs no copy of them."""

    batch: Batch
    steps: Tensor | None = None


def infer(model: PhasicValueModel, inputs: Inputs, wanted: Set[str], runtime: Runtime) -> Outputs:
    """The model's outputs, on the device and without gradient, for inputs of any size."""
    if (fused := runtime.fused_mlp) and fused.model is model and wanted <= fused_mlp.OUTPUTS:
        runtime.world.tick()
        return fused.run(inputs, wanted)
    return _infer_in_passes(model, inputs, wanted, runtime)


@torch.no_grad()
def _infer_in_passes(model: PhasicValueModel, inputs: Inputs, wanted: Set[str], runtime: Runtime) -> Outputs:
    def run(tensors: Iterable[Any]) -> Outputs:
        return model.run(
            Inputs(*(ABSENT if one is None else _copy_to(one, runtime.device) for one in tensors)), wanted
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


def _is_aligned(tensor: Tensor) -> bool:
    """A matrix product's rounding can depend on where its input starts. Torch's own tensors start on 64
    bytes.
    """
    return not tensor.is_floating_point() or tensor.data_ptr() % 64 == 0


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":
        # Through pinned memory, so that the host need not wait for the device.
        return tensor if tensor.is_cuda else tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.clone() if tensor.is_floating_point() else tensor
