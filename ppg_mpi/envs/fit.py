"""Checks whether weights trained on one task's spaces mean the same on another's.

Equal shapes are not enough.
"""

from typing import Any

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.observations import ObservationSpec, Part
from ppg_mpi.errors import InputError


def same_actions(trained: ActionSpec, other: ActionSpec, model_version: int) -> bool:
    """Whether a model trained on `trained` has outputs that mean the same for `other`."""
    if (trained.kind, trained.sizes, trained.keys) != (other.kind, other.sizes, other.keys):
        return False
    # Box action spaces must also have equal bounds from model_version 2 on, where the bounds set the actions'
    # centre and scale.
    if trained.kind == "box":
        ours, theirs = (one.centers_and_scales(model_version) for one in (trained, other))
        return model_version == 1 or bool(np.allclose(ours, theirs, rtol=1e-6, atol=0))
    parts = zip(trained.parts, other.parts, strict=True)
    return all(same_actions(*pair, model_version) for pair in parts)


def require_masks(trained: ActionSpec, other: ActionSpec, whose: str) -> None:
    """Raise InputError if the policy was trained with action masks and the other task has none.

    Such a policy has learned nothing about illegal actions. `whose` names the other task in the message.
    """
    if trained.masked and not other.masked:
        raise InputError(
            f"The policy takes only legal actions, and {whose} offers no action mask. Add a mask to that "
            "environment."
        )


def same_observations(
    trained: ObservationSpec, other: ObservationSpec, model_version: int, any_image_size: bool = False
) -> bool:
    """Whether a model trained on `trained` has inputs that mean the same for `other`.

    With `any_image_size`, images may differ in height and width.
    """

    def as_seen(spec: ObservationSpec) -> Any:
        """Return what the model sees of a spec, which excludes the environment's own order of image axes."""
        parts = [
            (part.path, part.options, as_seen(part.image) if part.image else part.size)
            for part in (() if spec.kind == "image" else spec.parts or (Part((), spec.shape),))
        ]
        shape = spec.shape[-1:] if spec.kind == "image" and any_image_size else spec.shape
        scaling = model_version > 1 and spec.brightest, model_version > 2 and spec.lacks_a_scale
        return spec.kind, spec.dtype, shape, parts, scaling

    return as_seen(trained) == as_seen(other)


def describe_spaces(observation: ObservationSpec, action: ActionSpec) -> str:
    """Describe a task's observations and actions, for an error message."""
    names = [part.name or "a choice" for part in observation.parts if part.path or part.options]
    parts = f" of {', '.join(names):.200}" if names else ""
    bounds = f" from {min(action.low):g} to {max(action.high):g}" if action.kind == "box" else ""
    return (
        f"{observation.dtype} observations {list(observation.shape)}{parts} and "
        f"{action.kind} actions {list(action.sizes)}{bounds}"
    )
