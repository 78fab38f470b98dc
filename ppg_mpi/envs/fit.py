"""Whether weights that were trained on some spaces mean the same on others. Equal shapes do not show it."""

from typing import Any

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.observations import ObservationSpec, Part
from ppg_mpi.errors import InputError


def same_actions(trained: ActionSpec, other: ActionSpec, model_version: int) -> bool:
    if (trained.kind, trained.sizes, trained.keys) != (other.kind, other.sizes, other.keys):
        return False
    if trained.kind == "box":  # From version 2 on, its bounds set the centre and scale of the actions.
        ours, theirs = (one.centers_and_scales(model_version) for one in (trained, other))
        return model_version == 1 or bool(np.allclose(ours, theirs, rtol=1e-6, atol=0))
    parts = zip(trained.parts, other.parts, strict=True)
    return all(same_actions(*pair, model_version) for pair in parts)


def require_masks(trained: ActionSpec, other: ActionSpec, whose: str) -> None:
    """A policy that has only ever chosen among legal actions knows nothing about the others."""
    if trained.masked and not other.masked:
        raise InputError(f"The policy takes only legal actions, and {whose} offers no action mask. Add one.")


def same_observations(
    trained: ObservationSpec, other: ObservationSpec, model_version: int, any_image_size: bool = False
) -> bool:
    def as_seen(spec: ObservationSpec) -> Any:
        """Without the environment's own order of axes, which the model never sees."""
        parts = [
            (part.path, part.options, as_seen(part.image) if part.image else part.size)
            for part in (() if spec.kind == "image" else spec.parts or (Part((), spec.shape),))
        ]
        shape = spec.shape[-1:] if spec.kind == "image" and any_image_size else spec.shape
        scaling = model_version > 1 and spec.brightest, model_version > 2 and spec.lacks_a_scale
        return spec.kind, spec.dtype, shape, parts, scaling

    return as_seen(trained) == as_seen(other)


def describe_spaces(observation: ObservationSpec, action: ActionSpec) -> str:
    names = [part.name or "a choice" for part in observation.parts if part.path or part.options]
    parts = f" of {', '.join(names):.200}" if names else ""
    bounds = f" from {min(action.low):g} to {max(action.high):g}" if action.kind == "box" else ""
    return (
        f"{observation.dtype} observations {list(observation.shape)}{parts} and "
        f"{action.kind} actions {list(action.sizes)}{bounds}"
    )
