"""The one type in which experience travels: from playing, through the store, to every loss."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.machine.inference import copy_to
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.models.phasic import ABSENT, Inputs

# These belong to a whole trajectory, and have no entry for each step.
OF_TRAJECTORY = ("last_obs", "last_state", "final_obs")


@dataclass(frozen=True, kw_only=True)
class Batch(Inputs):
    """Steps of one worker. Tensors begin with the axes (sequence, time), and are never modified.

    A rollout has one sequence for each environment. A minibatch has sequences of one step, unless something
    needs them whole. A field that does not apply, or is not known yet, is None.
    """

    worker: int
    phase: str = "policy"  # or "auxiliary", or the name of an extension's Phase

    # From playing.
    action: Tensor = ABSENT
    policy: Tensor = ABSENT  # the output from which the action was drawn
    log_prob: Tensor = ABSENT  # of the action, under that policy
    value: Tensor = ABSENT  # as estimated then
    reward: Tensor = ABSENT  # the environment's; in the policy phase, as returns.py has scaled it
    extension_reward: Tensor = ABSENT
    terminated: Tensor = ABSENT  # done, and not by a time limit
    real: Tensor = ABSENT  # false for a reset's step, an absent agent or padding. None: all are real
    timeout_value: Tensor = ABSENT  # the final observation's value where a time limit ended an episode, or 0
    info_keys: tuple[str, ...] = ()
    info_values: Tensor = ABSENT  # (sequence, time, key)
    last_obs: Tensor = ABSENT  # (sequence, 1, ...): what the next rollout begins with
    last_state: Tensor = ABSENT  # a recurrent model's, before `last_obs`
    final_obs: Tensor = ABSENT  # (sequence, K, ...): the last of each episode that ended, in order
    following_obs: Tensor = ABSENT  # `next_obs`, where the sequences are no whole trajectories
    start_states: list[bytes] | None = None  # of the environments, if `obs` can be rendered again from them

    # For learning.
    target: Tensor = ABSENT  # of the value heads
    advantage: Tensor = ABSENT
    proximal: Tensor = ABSENT  # the action's log-probability that PPO stays near, where it is not `log_prob`
    change: Tensor = ABSENT  # (sequence, time, place): how much of the picture the step changed there
    old_policy: Tensor = ABSENT  # the policy's output when the phase began, if a loss or rate needs it

    @property
    def steps(self) -> int:
        return self.action.shape[0] * self.action.shape[1]

    @property
    def real_steps(self) -> int:
        return self.steps if self.real is None else int(self.real.sum())

    @property
    def _steps_per_state(self) -> int:
        return self.action.shape[1] // self.state.shape[1]

    @property
    def info(self) -> dict[str, Tensor]:
        return {key: self.info_values[..., at] for at, key in enumerate(self.info_keys)}

    @property
    def after(self) -> Inputs:
        """What follows each sequence's last step, if the sequences are whole trajectories."""
        return Inputs(self.last_obs, state=self.last_state)

    @property
    def next_obs(self) -> Any:
        """What each action led to. Where an episode ends without showing that, as in Procgen, it is `obs`."""
        if self.following_obs is not None:
            return self.following_obs
        if self.last_obs is None:
            raise AttributeError(
                "next_obs needs whole trajectories. A batch has them in reward(), in a Phase, and in the "
                "policy phase's loss() if the extension sets whole_trajectories = True."
            )
        if isinstance(self.obs, dict):  # As an extension gets named observations.
            finals: Any = self.final_obs or {}
            return {
                key: self._next(obs, self.last_obs[key], finals.get(key)) for key, obs in self.obs.items()
            }
        return self._next(self.obs, self.last_obs, self.final_obs)

    def _next(self, obs: Tensor, last: Tensor, final: Tensor | None) -> Tensor:
        following = torch.cat([obs[:, 1:], last], 1)
        ended = sequence, _ = self.done.nonzero(as_tuple=True)
        following[ended] = obs[ended] if final is None else final[sequence, self.done.cumsum(1)[ended] - 1]
        return following

    def replace(self, **fields: Any) -> "Batch":
        """A batch with other values in these fields."""
        return replace(self, **fields)

    def only_real(self, values: Tensor) -> Tensor:
        """The entries of a (sequence, time, ...) tensor for the real steps, along one axis."""
        steps = values.flatten(0, 1)
        if self.real is not None and self.real.is_cpu and values.is_cpu:  # Several times as fast as a mask.
            return steps.index_select(0, torch.from_numpy(self.real.numpy().ravel().nonzero()[0]))
        return steps if self.real is None else values[self.real]

    def as_steps(self) -> "Batch":
        """The real steps, each as a sequence of its own. They keep a state only if each step has one."""
        state = self.state if self.state is None or self._steps_per_state == 1 else None
        steps = self.replace(state=state, real=None, **dict.fromkeys(OF_TRAJECTORY))
        return steps._map(lambda tensor: self.only_real(tensor).unsqueeze(1))

    def take(self, steps: Tensor) -> "Batch":
        """A copy of some steps. `steps` is (sequence, time), and numbers ours as sequence x length + time."""
        flat, length, taken = steps.flatten().to(self.action.device), self.action.shape[1], {}
        for name, tensor in self.tensors().items():
            if name == "state" and self._steps_per_state > 1:
                taken[name] = tensor.flatten(0, 1)[steps[:, :1] // self._steps_per_state]
            elif name not in OF_TRAJECTORY:
                rows = tensor.flatten(0, 1).index_select(0, flat.to(tensor.device))
                taken[name] = rows.view(*steps.shape, *tensor.shape[2:])
            elif steps.shape[1] == length:
                taken[name] = tensor[steps[:, 0] // length]
        fields: dict[str, Any] = {"obs": None, **taken}
        return Batch(worker=self.worker, phase=self.phase, info_keys=self.info_keys, **fields)

    def padded(self, length: int, steps_per_state: int) -> "Batch":
        """A rollout that ended early, filled up to `length` with steps that are not real."""
        if self.action.shape[1] == length:
            return self
        fields = self.tensors() | ({"real": torch.ones_like(self.done)} if self.real is None else {})
        for name in fields.keys() - OF_TRAJECTORY:
            own = fields[name]
            # The first of these observations is what the last real action led to.
            filler = self.last_obs if name == "obs" else torch.full_like(own[:, :1], name == "mask")
            missing = length // (steps_per_state if name == "state" else 1) - own.shape[1]
            fields[name] = torch.cat([own, filler.expand(-1, missing, *own.shape[2:])], 1)
        return self.replace(**fields)

    def rows(self, rows: slice | Tensor) -> "Batch":
        """Some of the sequences. A slice copies nothing."""
        return self._map(lambda tensor: tensor[rows])

    def micro_batches(self, runtime: Runtime) -> Iterator["Batch"]:
        """Groups of whole sequences, on the device, each small enough for one pass through the model."""
        sequences, length = self.obs.shape[:2]
        for rows in runtime.micro_batches(sequences, length):
            part = self if rows.stop - rows.start >= sequences else self.rows(rows)
            yield part.to(runtime.device)

    def to(self, device: torch.device) -> "Batch":
        # A matrix product's rounding can depend on where its input starts. Torch's tensors start on 64 bytes.
        if device.type == "cpu" and (not self.obs.is_floating_point() or self.obs.data_ptr() % 64 == 0):
            return self
        return self._map(lambda tensor: copy_to(tensor, device))

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return self.replace(**{name: function(tensor) for name, tensor in self.tensors().items()})


class Minibatch(NamedTuple):
    """Steps of a batch, as `Batch.take` numbers them, or else all. The fused MLP needs no copy of them."""

    batch: Batch
    steps: Tensor | None = None


def joined(batches: Sequence[Batch], order: Tensor) -> Batch:
    """The sequences of all these batches. `order` gives each one's place in the result."""
    if len(batches) == 1:
        return batches[0]
    if any(batch.real is not None for batch in batches):
        batches = [b if b.real is not None else b.replace(real=torch.ones_like(b.done)) for b in batches]
    shared = set.intersection(*(set(batch.tensors()) for batch in batches))
    picks, fields = order.argsort(), dict.fromkeys(batches[0].tensors(), ABSENT)
    for name in shared:
        fields[name] = torch.cat([getattr(batch, name) for batch in batches]).index_select(0, picks)
    return batches[0].replace(**fields)
