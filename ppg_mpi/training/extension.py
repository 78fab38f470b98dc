"""Extension and Phase, the public classes with which users change the algorithm."""

import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ppg_mpi.data.batch import Batch
from ppg_mpi.errors import InputError
from ppg_mpi.models.phasic import Outputs, PhasicValueModel, required

# A user's Phase may not take the name of a built-in phase or learner.
BUILT_IN_NAMES = ("cloning", "policy", "value", "value_replay", "self_play", "auxiliary", "log")


@dataclass(frozen=True)
class Phase:
    """A training phase with its own loss and optimiser, which `Extension.phases` returns.

    The phase runs after the policy phase. Its gradients are averaged over all workers, and a run can stop and
    resume between its updates. `lr_schedule`, `max_grad_norm` and `Extension.augment` do not apply to it.

    Args:
        name: The phase's name. Its loss terms are logged as `Extra/<name>/<term>`. It cannot be "cloning",
            "policy", "value", "value_replay", "self_play", "auxiliary" or "log".
        loss: A function `loss(model, batch)` that returns a dict of named scalar tensors, each a mean over
            the batch. Their sum is minimised. The batch has the axes (steps, 1), or longer sequences for a
            recurrent model.
        optimizer: A torch optimiser of the extension's weights, the model's weights, or both. The built-in
            phases do not train those of the extension's weights that it holds.
        keep: The steps are drawn from the rollouts of this many latest iterations.
        every: The phase runs in every `every`-th iteration.
        updates: The number of optimiser steps each time that the phase runs.
        steps: The number of steps that each worker draws at random for one update.
    """

    name: str
    loss: Callable[[PhasicValueModel, Batch], dict[str, Tensor]]
    optimizer: torch.optim.Optimizer
    _: KW_ONLY
    keep: int = 1
    every: int = 1
    updates: int = 1
    steps: int = 256

    def __post_init__(self) -> None:
        if (
            not (isinstance(self.name, str) and re.fullmatch(r"\w[\w .-]*", self.name))
            or self.name in BUILT_IN_NAMES
        ):
            raise InputError(
                f"A Phase cannot be named {self.name!r:.60}. "
                f"Give it a word other than {', '.join(BUILT_IN_NAMES)}."
            )
        if not callable(self.loss) or not isinstance(self.optimizer, torch.optim.Optimizer):
            raise InputError(
                "A Phase's loss or optimizer has the wrong type. "
                f"Write Phase({self.name!r}, a function of (model, batch), a torch optimizer)."
            )
        for name in ("keep", "every", "updates", "steps"):
            if not isinstance(count := getattr(self, name), numbers.Integral) or count < 1:  # type: ignore[operator]
                raise InputError(
                    f"The Phase {self.name} needs a whole number, 1 or more, as {name}, not {count!r:.60}."
                )
            object.__setattr__(self, name, int(count))


class _Progress:
    """The descriptor behind `Extension.progress`.

    Unlike a property, it lets a subclass assign an attribute of its own under the same name.
    """

    def __get__(self, extension: "Extension | None", kind: type) -> float:
        return 0.0 if extension is None else extension._share_of_run


class Extension(nn.Module):
    """The base class for your own reward, augmentation, loss terms, phases and choice of episodes.

    Override any of the methods. The trainer makes one object on each rank, as `YourClass(model,
    **extension_kwargs)`, and calls its methods for one worker at a time. The following rules keep a run's
    results the same for any number of ranks and across a resume.

    An extension is a torch module. Its weights are trained with the model's, unless the optimiser of one of
    its phases holds them. It is in training mode in `augment` and in the losses, and in eval mode otherwise.

    Its buffers may change in `reward`, `augment` and the losses. Every worker's call starts from the same
    values, and afterwards the buffers become the mean of all workers' results.

    Each worker has its own copy of `worker_state` and of every other plain attribute. Draw random numbers
    from the global generators of torch, NumPy or Python, which the trainer seeds from the run's seed.

    Args:
        model: The run's model. `model.channel_sizes` gives the size of each entry of `batch.channels`.
    """

    # `__slots__` keeps `_share_of_run` out of `__dict__`, which is copied for each worker.
    __slots__ = ("_share_of_run",)
    _share_of_run: float

    progress = _Progress()
    """The share of `interacts_total` that has been trained on, from 0 to 1."""

    whole_trajectories = False
    """Set this to True to get whole trajectories, and so `batch.next_obs`, in the policy phase's `loss`."""

    info_keys: Sequence[str] | Mapping[str, float] = ()
    """The numeric entries of each step's info to record as `batch.info[key]`. A dict also gives defaults."""

    policy_is_new = True
    """The trainer sets this to False, after `__init__`, if the policy's head came from `init_from`."""

    worker_state: dict[Any, Any]
    """A dict for your own tensors, numbers, text, lists and dicts, which checkpoints save.

    Each worker has its own copy, and every call sees the copy of the worker whose data it has been given.
    """

    def __new__(cls, *args: Any, **options: Any) -> "Extension":
        # nn.Module is initialised in `__new__`, so that a subclass can assign layers without
        # calling super().__init__().
        extension = super().__new__(cls)
        nn.Module.__init__(extension)
        extension.worker_state = {}
        extension._share_of_run = 0.0
        return extension

    def __init__(self, model: PhasicValueModel | None = None) -> None:
        pass

    def phases(self) -> Sequence[Phase]:
        """Return the extension's own training phases. The trainer calls this once, when the run is built.

        Returns:
            A list of Phase objects, which run in this order after the policy phase.
        """
        return []

    def episode_options(self) -> dict[str, Any] | None:
        """Choose the options of an episode that one of the worker's environments is about to begin.

        This needs Procgen or single Gymnasium environments. Evaluation does not call it.

        Returns:
            A dict of numbers, text and arrays for `reset(options=...)`, or None for no options. Procgen takes
            `{"level": n}`.
        """
        return None

    def reward(self, batch: Batch) -> Tensor:
        """Return the reward to learn from. This is called once on each new rollout, without gradients.

        The result is clipped and scaled like any reward. The episode returns in the logs do not change.

        Args:
            batch: One worker's rollout, with the axes (`num_envs`, `nstep`). `batch.reward` is the
                environment's reward, or the result of the previous extension in a list.

        Returns:
            A tensor of the same shape as `batch.reward`.
        """
        return required(batch.reward)

    def augment(self, obs: Any) -> Any:
        """Transform the observations before a training pass of the built-in phases.

        The policy that collects rollouts sees the original observations, and so does `batch.obs` in `loss`.

        Args:
            obs: A (steps, ...) tensor, or a dict of such tensors if the observations have named parts. It is
                a copy, so it may be changed in place.

        Returns:
            Observations of the same shape and dtype.
        """
        return obs

    def loss(self, model: PhasicValueModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        """Return extra loss terms for one micro-batch of the policy phase or the auxiliary phase.

        Args:
            model: The model that is trained. `model.run(batch.replace(obs=...))` runs it on other
                observations.
            batch: One worker's steps. The axes are (steps, 1), unless a recurrent model, V-trace or
                `whole_trajectories` needs sequences. `batch.phase` names the phase.
            outputs: The model's `policy`, `value`, `aux_value` and `features` for the augmented observations,
                with gradients and with the same leading axes as the batch.

        Returns:
            A dict of named scalar tensors, each a mean over the batch. They are added to the loss, and logged
            as `Extra/<name>`. Detach a term to log it without training on it.
        """
        return {}
