"""Batch, the one type that carries experience from the rollout storage to every loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppg_mpi.models.phasic import Inputs, required

# PER_SEQUENCE_FIELDS describe what follows a sequence's last step, so a Batch has one entry of them for each
# sequence and not for each step.
PER_SEQUENCE_FIELDS = ("last_obs", "last_state")
OBSERVATIONS = ("obs", "final_obs", "last_obs")


@dataclass(frozen=True, kw_only=True)
class Batch(Inputs):
    """Steps of one worker, as an extension's methods and the built-in losses receive them.

    Tensors are on the model's device, and begin with the axes (sequence, time). Do not modify them. A rollout
    has one sequence for each environment. A minibatch has sequences of a single step, unless the model or a
    loss needs longer ones. A field that does not apply, or is not known yet, is None.

    The shapes of a rollout do not depend on what happened in it. A step that must not count is still there,
    and `real` is false for it.

    Attributes:
        obs: (sequence, time, ...), the observations, before augmentation and normalisation. An extension gets
            named observations as a dict of such tensors.
        mask: (sequence, time, choices), true for the legal actions, if the task has action masks.
        state: (sequence, K, state_size), the model's state before each of K equal spans of time, if the model
            is recurrent or reads the last action.
        done: (sequence, time), true where the step ended an episode.
        worker: The index of the worker that collected the steps.
        phase: "policy", "auxiliary", or the name of an extension's Phase.
        action: (sequence, time, ...), the actions taken. Discrete actions have no third axis.
        policy: (sequence, time, P), the policy's output from which each action was drawn.
        log_prob: (sequence, time), the action's log-probability under that policy.
        value: (sequence, time), the value as it was estimated during collection.
        reward: (sequence, time), the environment's reward. In the policy phase's loss it is the reward that
            is learned from: scaled, and at a time limit with the discounted value of the final observation
            added.
        task: (sequence, time), the index of the step's task, if `env_name` lists several tasks.
        extension_reward: (sequence, time), what the extension's `reward` returned. Only a Phase gets it.
        terminated: (sequence, time), true where the step ended an episode, other than by a time limit.
        real: (sequence, time), false for a step that must not count: one that was spent on a reset, one of an
            absent agent, or the padding after a preempted rollout. An extension gets None here if all steps
            are real.
        all_real: True if `real` is known to be true everywhere, without reading it from the device.
        timeout_value: (sequence, time), the final observation's value where a time limit ended an episode,
            and 0 elsewhere.
        info_keys: The names of the entries that were recorded from each step's info.
        info_values: (sequence, time, key), those entries. `info` gives them by name.
        channel_sizes: The name and size of each channel that the task sends beside its observations.
        channel_values: (sequence, time, total size), the channels concatenated. `channels` gives them by
            name.
        final_obs: (sequence, time, ...), the episode's last observation. It is valid only where `done` is
            true.
        last_obs: (sequence, 1, ...), the observation that follows each sequence.
        last_state: (sequence, 1, state_size), the model's state before it reads `last_obs`.
        target: (sequence, time), the target of the value heads.
        advantage: (sequence, time), the advantage, in the policy phase.
        proximal: (sequence, time), the action's log-probability under the policy that PPO stays close to, if
            that policy is not the one that collected the steps.
        change: (sequence, time, position), how much of each part of the image the step changed, for
            `change_coef`.
        old_policy: (sequence, time, P), the policy's output when the phase began. The auxiliary phase and the
            adaptive learning rate use it.
    """

    worker: int
    phase: str = "policy"

    # `action`, `policy`, `log_prob` and `value` are recorded while the rollout is collected.
    action: Tensor
    policy: Tensor | None = None
    log_prob: Tensor | None = None
    value: Tensor | None = None
    reward: Tensor | None = None
    task: Tensor | None = None
    extension_reward: Tensor | None = None
    terminated: Tensor | None = None
    real: Tensor | None = None
    all_real: bool = False
    timeout_value: Tensor | None = None
    info_keys: tuple[str, ...] = ()
    info_values: Tensor | None = None
    channel_sizes: tuple[tuple[str, int], ...] = ()
    channel_values: Tensor | None = None
    final_obs: Tensor | None = None
    last_obs: Tensor | None = None
    last_state: Tensor | None = None

    # The fields from `target` on are computed after collection, for the losses.
    target: Tensor | None = None
    advantage: Tensor | None = None
    proximal: Tensor | None = None
    change: Tensor | None = None
    old_policy: Tensor | None = None

    @property
    def steps(self) -> int:
        """The number of steps in the batch, real or not: sequences x time."""
        return self.action.shape[0] * self.action.shape[1]

    @property
    def info(self) -> dict[str, Tensor]:
        """A (sequence, time) float64 tensor for each name in the extension's `info_keys`.

        Where a step's info lacked the name, the entry is NaN, or the default that `info_keys` gives.
        """
        return {key: required(self.info_values)[..., at] for at, key in enumerate(self.info_keys)}

    @property
    def channels(self) -> dict[str, Tensor]:
        """A (sequence, time, size) tensor for each named channel that the task sends to extensions.

        The model never sees these channels.
        """
        sizes = dict(self.channel_sizes)
        parts = required(self.channel_values).split(list(sizes.values()), -1) if sizes else ()
        return dict(zip(sizes, parts, strict=True))

    @property
    def after(self) -> Inputs:
        """The model's inputs after each sequence's last step. The sequences must be whole trajectories."""
        return Inputs(required(self.last_obs), state=self.last_state)

    @property
    def next_obs(self) -> Any:
        """The observation that each action led to, shaped like `obs`.

        Where `done` is true, this is the episode's last observation. If the environment hides that
        observation, as Procgen does, the step's own `obs` stands in for it.

        Raises:
            AttributeError: The batch does not hold the observations that follow its sequences.
        """
        if self.last_obs is None:
            raise AttributeError(
                "next_obs needs whole trajectories. A batch has them in reward(), in a Phase, and in loss() "
                "if the extension sets whole_trajectories = True. The auxiliary phase never has them, so "
                'let loss() return {} unless batch.phase == "policy".',
                name="next_obs",  # With a name and no object, Python suggests no other attribute.
            )
        final = self.obs if self.final_obs is None else self.final_obs
        # In an extension's batch, observations with named parts are dicts of tensors.
        if isinstance(self.obs, dict):
            return {key: self._next(obs, self.last_obs[key], final[key]) for key, obs in self.obs.items()}
        return self._next(self.obs, self.last_obs, final)

    def _next(self, obs: Tensor, last: Tensor, final: Tensor) -> Tensor:
        done = required(self.done)
        done = done.reshape(*done.shape, *[1] * (obs.ndim - 2))
        return torch.where(done, final, torch.cat([obs[:, 1:], last], 1))

    def weights(self) -> Tensor:
        """Return (sequence, time) weights, so that `(values * weights).sum()` is the mean over real steps."""
        real = self._real_flags()
        return real / real.sum().clamp(min=1)

    def stops(self) -> Tensor:
        """Return (sequence, time) flags of the steps after which a return includes no more rewards.

        Those are the last step of an episode, and any step that is followed by one that is not real.
        """
        next_is_real = torch.nn.functional.pad(self._real_flags()[:, 1:], (0, 1), value=True)
        return required(self.done) | ~next_is_real

    def _real_flags(self) -> Tensor:
        """Return `real`, also for an extension's batch, in which None means that every step is real."""
        if self.real is None:
            return self.action.new_ones(self.action.shape[:2], dtype=torch.bool)
        return self.real

    def replace(self, **fields: Any) -> "Batch":
        """Return a batch with other values in the given fields, as in `batch.replace(obs=noisy_obs)`."""
        return replace(self, **fields)

    def take(self, steps: Tensor) -> "Batch":
        """Return a copy of some of the steps.

        Args:
            steps: (sequence, time) indices, in the shape that the result will have. This batch's step t of
                sequence s has the index s x length + t.
        """
        flat = steps.flatten()
        length = self.action.shape[1]
        taken = {}
        for name, tensor in self.tensors().items():
            if name in PER_SEQUENCE_FIELDS:
                taken[name] = tensor[steps[:, 0] // length] if steps.shape[1] == length else None
            elif name == "state" and self._steps_per_state > 1:
                taken[name] = tensor.flatten(0, 1)[steps[:, :1] // self._steps_per_state]
            else:
                rows = tensor.flatten(0, 1).index_select(0, flat)
                taken[name] = rows.view(*steps.shape, *tensor.shape[2:])
        return self.replace(**taken)

    def as_steps(self) -> "Batch":
        """Return the batch with each step as a sequence of its own, so with the axes (steps, 1).

        The result keeps `state` only if a state was recorded for every step.
        """
        if self.action.shape[1] == 1:
            return self
        state = self.state if self.state is None or self._steps_per_state == 1 else None
        last_obs = None if self.last_obs is None else self.next_obs
        steps = self.replace(state=state, last_obs=last_obs, last_state=None)
        return steps.map(lambda tensor: tensor.flatten(0, 1).unsqueeze(1))

    def rows(self, rows: slice | Tensor) -> "Batch":
        """Return the sequences that a slice or an index tensor selects. A slice copies nothing."""
        return self.map(lambda tensor: tensor[rows])

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that hold a tensor, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Return a batch in which `function` has been applied to every tensor."""
        return self.replace(**{name: function(tensor) for name, tensor in self.tensors().items()})

    @property
    def _steps_per_state(self) -> int:
        return self.action.shape[1] // required(self.state).shape[1]


class Minibatch(NamedTuple):
    """One worker's share of an update, as indices into a batch, which the fused update reads in place."""

    batch: Batch
    # `steps` holds indices into the batch, in the shape (sequence, time) that `Batch.take` expects.
    steps: Tensor
    # `real_steps` counts the steps that are not padding. It is a Python int, so reading it
    # never waits for a GPU.
    real_steps: int

    def gather(self) -> Batch:
        """Copy the minibatch's steps into a batch of their own."""
        return self.batch.take(self.steps).replace(all_real=self.real_steps == self.steps.numel())
