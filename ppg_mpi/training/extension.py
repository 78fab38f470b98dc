"""The public way to change the algorithm."""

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

BUILT_IN_NAMES = ("cloning", "policy", "value", "value_replay", "self_play", "auxiliary", "log")


@dataclass(frozen=True)
class Phase:
    """A training phase of your own. After every `every`-th iteration, `optimizer` makes `updates` steps.

    Each minimises `loss(model, batch)`, a dict of named scalar means, on `steps` steps of every worker, which
    are drawn from its last `keep` iterations. The terms are logged as Extra/<name>/<term>.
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
            raise InputError(f"Write Phase({self.name!r}, a function of (model, batch), a torch optimizer).")
        for name in ("keep", "every", "updates", "steps"):
            if not isinstance(count := getattr(self, name), numbers.Integral) or count < 1:  # type: ignore[operator]
                raise InputError(
                    f"The Phase {self.name} needs a whole number, 1 or more, as {name}, not {count!r:.60}."
                )
            object.__setattr__(self, name, int(count))


class _Progress:
    """Unlike a property, this gives way to an attribute that a subclass has of the same name."""

    def __get__(self, extension: "Extension | None", kind: type) -> float:
        return 0.0 if extension is None else extension._share_of_run


class Extension(nn.Module):
    """Your own reward, augmentation, loss terms, phases and choice of episodes. Override any of the methods.

    The trainer makes one on each rank, as `YourClass(model, **extension_kwargs)`. It is in training mode in
    `augment` and the losses, and otherwise in eval mode. Its weights are trained with the model's, or by the
    Phase whose optimiser holds them. Its buffers may change in those methods and in `reward`: each worker
    starts from the same values, and afterwards they become the mean over all workers. Each worker has its
    own copy of `worker_state` and of any other plain attribute. The global generators follow the seed.

    `model.channel_sizes` has the size of each entry that `batch.channels` will have.
    """

    __slots__ = ("_share_of_run",)  # Outside the attributes, of which each worker has a copy.
    _share_of_run: float

    progress = _Progress()
    """The share of `interacts_total` that has been trained on, from 0 to 1."""

    whole_trajectories = False
    """Set this to get unbroken trajectories in the policy phase's `loss`, and so `batch.next_obs`."""

    info_keys: Sequence[str] | Mapping[str, float] = ()
    """Numbers to record from each step's info, as `batch.info[key]`. A dict gives each one's default."""

    policy_is_new = True
    """The trainer sets this to False, after `__init__`, if the policy's head came from `init_from`."""

    worker_state: dict[Any, Any]
    """Tensors, numbers, text, lists and dicts. In every call it is that of the worker whose data this is."""

    def __new__(cls, *args: Any, **options: Any) -> "Extension":
        # So that a subclass can assign layers whether or not it calls super().__init__().
        extension = super().__new__(cls)
        nn.Module.__init__(extension)
        extension.worker_state = {}
        extension._share_of_run = 0.0
        return extension

    def __init__(self, model: PhasicValueModel | None = None) -> None:
        pass

    def phases(self) -> Sequence[Phase]:
        """Called once. They run in this order, after each iteration's policy phase."""
        return []

    def episode_options(self) -> dict[str, Any] | None:
        """For the `reset(options=...)` of an episode that one of the worker's environments is about to begin.
        Procgen takes "level".
        """
        return None

    def reward(self, batch: Batch) -> Tensor:
        """The reward to learn from, shaped like `batch.reward`. Called once on each new rollout, without
        gradient.
        """
        return required(batch.reward)

    def augment(self, obs: Any) -> Any:
        """The observations for a training pass, shaped like `obs`, which is (steps, ...). Acting never sees
        them.
        """
        return obs

    def loss(self, model: PhasicValueModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        """Named means over the batch. They are added to the loss, and logged as Extra/<name>."""
        return {}
