"""The one type in which experience travels: from the ring of rollouts to every loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.models.phasic import Inputs, required

# These describe what follows a sequence, and have no entry for each step.
OF_SEQUENCE = ("last_obs", "last_state")
OBSERVATIONS = ("obs", "final_obs", "last_obs")


@dataclass(frozen=True, kw_only=True)
class Batch(Inputs):
    """Steps of one worker. Tensors are on the model's device, and begin with the axes (sequence, time).

    A rollout has one sequence for each environment. A minibatch has sequences of one step, unless something
    needs them whole. No shape depends on what happened: a step that must not count is there all the same,
    with `real` false. A field that does not apply, or is not known yet, is None.
    """

    worker: int
    phase: str = "policy"  # or "auxiliary", or the name of an extension's Phase

    # From collecting.
    action: Tensor
    policy: Tensor | None = None  # the output from which the action was drawn
    log_prob: Tensor | None = None  # of the action, under that policy
    value: Tensor | None = None  # as estimated then
    reward: Tensor | None = None  # the environment's; in the policy phase, as returns.py has scaled it
    task: Tensor | None = None  # the index of the step's task, if `env_name` lists several
    extension_reward: Tensor | None = None
    terminated: Tensor | None = None  # done, and not by a time limit
    real: Tensor | None = (
        None  # false for a reset's step, an absent agent, and the rest of a preempted rollout
    )
    all_real: bool = False  # True if the host knows that `real` is true everywhere, without reading it.
    timeout_value: Tensor | None = (
        None  # the final observation's value where a time limit ended an episode, or 0
    )
    info_keys: tuple[str, ...] = ()
    info_values: Tensor | None = None  # (sequence, time, key)
    channel_sizes: tuple[tuple[str, int], ...] = ()  # the environment's channels, by name
    channel_values: Tensor | None = None  # (sequence, time, all of those side by side)
    final_obs: Tensor | None = None  # where `done`, the episode's last observation
    last_obs: Tensor | None = None  # (sequence, 1, ...): the observation that follows the sequence
    last_state: Tensor | None = None  # the model's state before `last_obs`

    # For learning.
    target: Tensor | None = None  # of the value heads
    advantage: Tensor | None = None
    proximal: Tensor | None = (
        None  # the action's log-probability that PPO stays near, where it is not `log_prob`
    )
    change: Tensor | None = None  # (sequence, time, place): how much of the picture the step changed there
    old_policy: Tensor | None = None  # the policy's output when the phase began, if a loss or rate needs it

    @property
    def steps(self) -> int:
        return self.action.shape[0] * self.action.shape[1]

    @property
    def info(self) -> dict[str, Tensor]:
        return {key: required(self.info_values)[..., at] for at, key in enumerate(self.info_keys)}

    @property
    def channels(self) -> dict[str, Tensor]:
        """What the environment sends beside its observations. The model never sees it."""
        sizes = dict(self.channel_sizes)
        parts = required(self.channel_values).split(list(sizes.values()), -1) if sizes else ()
        return dict(zip(sizes, parts, strict=True))

    @property
    def after(self) -> Inputs:
        """What follows each sequence's last step, if the sequences are whole trajectories."""
        return Inputs(required(self.last_obs), state=self.last_state)

    @property
    def next_obs(self) -> Any:
        """What each action led to. Where an episode ends without showing that, as in Procgen, it is `obs`."""
        if self.last_obs is None:
            raise AttributeError(
                "next_obs needs whole trajectories. A batch has them in reward(), in a Phase, and in the "
                "policy phase's loss() if the extension sets whole_trajectories = True."
            )
        final = self.obs if self.final_obs is None else self.final_obs
        if isinstance(self.obs, dict):  # An extension gets named observations as dicts.
            return {key: self._next(obs, self.last_obs[key], final[key]) for key, obs in self.obs.items()}
        return self._next(self.obs, self.last_obs, final)

    def _next(self, obs: Tensor, last: Tensor, final: Tensor) -> Tensor:
        done = required(self.done)
        done = done.reshape(*done.shape, *[1] * (obs.ndim - 2))
        return torch.where(done, final, torch.cat([obs[:, 1:], last], 1))

    def weights(self) -> Tensor:
        """Each step's share in a mean over the real steps: `(values * weights).sum()` is that mean."""
        real = required(self.real)
        return real / real.sum().clamp(min=1)

    def stops(self) -> Tensor:
        """Where a return takes in no later step: at an episode's end, and at a preempted rollout's."""
        next_is_real = torch.nn.functional.pad(required(self.real)[:, 1:], (0, 1), value=True)
        return required(self.done) | ~next_is_real

    def replace(self, **fields: Any) -> "Batch":
        """A batch with other values in these fields."""
        return replace(self, **fields)

    def take(self, steps: Tensor) -> "Batch":
        """A copy of some steps. `steps` is (sequence, time), and numbers ours as sequence x length + time."""
        flat = steps.flatten()
        length = self.action.shape[1]
        taken = {}
        for name, tensor in self.tensors().items():
            if name in OF_SEQUENCE:
                taken[name] = tensor[steps[:, 0] // length] if steps.shape[1] == length else None
            elif name == "state" and self._steps_per_state > 1:
                taken[name] = tensor.flatten(0, 1)[steps[:, :1] // self._steps_per_state]
            else:
                rows = tensor.flatten(0, 1).index_select(0, flat)
                taken[name] = rows.view(*steps.shape, *tensor.shape[2:])
        return self.replace(**taken)

    def as_steps(self) -> "Batch":
        """Each step as a sequence of its own. They keep a state only if each step has one."""
        if self.action.shape[1] == 1:
            return self
        state = self.state if self.state is None or self._steps_per_state == 1 else None
        last_obs = None if self.last_obs is None else self.next_obs
        steps = self.replace(state=state, last_obs=last_obs, last_state=None)
        return steps.map(lambda tensor: tensor.flatten(0, 1).unsqueeze(1))

    def rows(self, rows: slice | Tensor) -> "Batch":
        """Some of the sequences. A slice copies nothing."""
        return self.map(lambda tensor: tensor[rows])

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return self.replace(**{name: function(tensor) for name, tensor in self.tensors().items()})

    @property
    def _steps_per_state(self) -> int:
        return self.action.shape[1] // required(self.state).shape[1]


class Minibatch(NamedTuple):
    """One worker's share of an update. It names steps of a batch, since the fused update copies none."""

    batch: Batch
    steps: Tensor  # (sequence, time), as `Batch.take` numbers them
    real_steps: int  # The host has counted them, from its own copy of `real`.

    def gather(self) -> Batch:
        return self.batch.take(self.steps).replace(all_real=self.real_steps == self.steps.numel())
