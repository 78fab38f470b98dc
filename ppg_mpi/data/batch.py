"""The one type in which experience travels: from a worker to every loss and to the auxiliary store."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ppg_mpi.machine.runtime import Runtime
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
    done: Tensor = ABSENT  # true on an episode's last step
    timeout_value: Tensor = (
        ABSENT  # the final observation's value where a time limit ended an episode, else 0
    )
    running_return: Tensor = ABSENT  # the discounted reward so far, whose spread scales the rewards
    last_obs: Tensor = ABSENT  # (sequence, 1, ...): what follows the last step
    start_states: list[bytes] | None = None  # of the environments, if `obs` can be rendered again from them

    # For learning.
    target: Tensor = ABSENT  # of the value heads
    advantage: Tensor = ABSENT
    proximal: Tensor = ABSENT  # the action's log-probability that PPO stays near, where it is not `log_prob`
    old_policy: Tensor = ABSENT  # the policy's output when the auxiliary phase began

    @property
    def steps(self) -> int:
        return self.obs.shape[0] * self.obs.shape[1]

    @property
    def next_obs(self) -> Tensor:
        """What each action led to. After an episode's last step, that is the next episode's first
        observation.
        """
        if self.last_obs is None:
            raise AttributeError(
                "next_obs needs whole trajectories. A batch has them in reward(), and in the policy phase's "
                "loss() if the extension sets whole_trajectories = True."
            )
        return torch.cat([self.obs[:, 1:], self.last_obs], 1)

    def replace(self, **fields: Any) -> "Batch":
        """A batch with other values in these fields."""
        return replace(self, **fields)

    def as_steps(self) -> "Batch":
        """The same steps, each as a sequence of its own."""
        return self.replace(last_obs=None)._map(lambda tensor: tensor.flatten(0, 1).unsqueeze(1))

    def take(self, steps: Tensor) -> "Batch":
        """A copy of some steps. `steps` is (sequence, time), and numbers ours as sequence x length + time."""
        flat, length = steps.flatten(), self.obs.shape[1]
        taken: dict[str, Any] = {
            name: tensor.flatten(0, 1)
            .index_select(0, flat.to(tensor.device))
            .view(*steps.shape, *tensor.shape[2:])
            for name, tensor in self._tensors().items()
            if name != "last_obs"
        }
        if self.last_obs is not None and steps.shape[1] == length:
            taken["last_obs"] = self.last_obs[steps[:, 0] // length]
        return Batch(worker=self.worker, phase=self.phase, **taken)

    def micro_batches(self, runtime: Runtime) -> Iterator["Batch"]:
        """Groups of whole sequences, on the device, each small enough for one pass through the model."""
        sequences, length = self.obs.shape[:2]
        for rows in runtime.micro_batches(sequences, length):
            piece = self if rows.stop - rows.start >= sequences else self._map(lambda tensor: tensor[rows])  # noqa: B023
            yield piece.to(runtime.device)

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu" and (self.obs is None or _is_aligned(self.obs)):
            return self
        return self._map(lambda tensor: _copy_to(tensor, device))

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return self.replace(**{name: function(tensor) for name, tensor in self._tensors().items()})


@torch.no_grad()
def infer(model: PhasicValueModel, obs: Tensor, wanted: Set[str], runtime: Runtime) -> Outputs:
    """The model's outputs, on the device and without gradient, for (sequence, time) observations of any
    number.
    """
    shape = obs.shape[:2]
    if shape.numel() <= runtime.micro_batch:
        runtime.world.tick()
        return model.run(Inputs(_copy_to(obs, runtime.device)), wanted)
    steps = obs.flatten(0, 1).unsqueeze(1)
    parts = [
        model.run(Inputs(_copy_to(steps[rows], runtime.device)), wanted)
        for rows in runtime.micro_batches(len(steps), 1)
    ]
    joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in wanted}
    return Outputs(**{name: tensor.view(*shape, *tensor.shape[2:]) for name, tensor in joined.items()})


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
