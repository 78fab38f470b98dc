"""Demonstrated episodes, and their conversion to the form of a model's observations and actions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.envs.masks import MASK_KEY
from ppg_mpi.errors import InputError

# The values of a Dict or Tuple space are a flat dict of arrays, whose names are the nested keys joined by
# "/".
Arrays = np.ndarray | dict[str, np.ndarray]
# A demonstrated action may exceed its bounds by this much, since saving it may have rounded it.
BOUNDS_TOLERANCE = 1e-5


class Demonstration(NamedTuple):
    """One demonstrated episode of T steps.

    Attributes:
        observations: T + 1 observations. If the last is unknown, the one before it is repeated.
        actions: T actions, in the form that the environment takes.
        rewards: T rewards, or None if they were not recorded.
        terminated: True if the episode ended by itself, and False if it was cut short.
        action_masks: Each step's legal actions, or None if they were not recorded.
    """

    observations: Arrays
    actions: Arrays
    rewards: np.ndarray | None
    terminated: bool
    action_masks: np.ndarray | None = None


class Shown(NamedTuple):
    """The steps of all demonstrated episodes, concatenated and encoded for the model."""

    obs: np.ndarray
    action: np.ndarray
    mask: np.ndarray | None
    lengths: np.ndarray  # `lengths` holds the number of steps in each demonstrated episode.


def as_table(arrays: Arrays) -> dict[str, np.ndarray]:
    """Return the arrays as a dict, in which a single array has the empty name."""
    return arrays if isinstance(arrays, dict) else {"": arrays}


def require_each(is_sound: np.ndarray, episode: int, fault: str) -> None:
    """Raise InputError with the text `fault` at the first step where the array `is_sound` is false."""
    if not is_sound.all():
        raise InputError(f"episode {episode}, step {np.argwhere(~is_sound)[0, 0]}: {fault}")


def for_model(episodes: Sequence[Demonstration], observation: ObservationSpec, action: ActionSpec) -> Shown:
    """Encode demonstrated episodes for the model of a task with these spaces.

    Raises:
        InputError: The episodes do not fit the task. The message names the first such episode and step, both
            counted from 0.
    """
    observations = []
    actions = []
    masks = []
    for number, episode in enumerate(episodes):
        chosen = _encoded_actions(as_table(episode.actions), action, "", number)
        observations.append(_encoded_observations(episode.observations, observation, number)[: len(chosen)])
        masks.append(_legal_choices(episode, chosen, action, number))
        chosen = chosen.astype(np.float32 if action.numbers else np.int64)
        actions.append(chosen[:, 0] if action.kind == "discrete" else chosen)
    mask = np.concatenate(masks) if action.masked else None
    return Shown(
        np.concatenate(observations), np.concatenate(actions), mask, np.array(list(map(len, actions)))
    )


def _encoded_observations(given: Arrays, spec: ObservationSpec, episode: int) -> np.ndarray:
    """Encode one episode's observations for the model. Those that `eval` recorded are encoded already."""
    table = as_table(given)
    shapes = {part.name: part.shape for part in spec.parts} or {"": spec.shape}
    found = {name: array.shape[1:] for name, array in table.items()}
    if found != shapes:
        if found != {"": spec.shape} or (spec.dtype == "uint8" and table[""].dtype != np.uint8):
            raise InputError(
                f"episode {episode}, step 0: the observation has the shape {_in_words(found)}, and this "
                f"task's has {_in_words(shapes)}. Give demonstrations of this task."
            )
        return table[""].astype(spec.dtype, copy=False)
    by_name = replace(spec, parts=tuple(replace(part, path=(part.name,)) for part in spec.parts))

    def encode(steps: slice) -> np.ndarray:
        own = {name: array[steps] for name, array in table.items()}
        return spec.encode(own[""]) if "" in own else by_name.encode(own)

    try:
        return encode(slice(None))
    except ValueError:
        for step in range(len(next(iter(table.values())))):
            try:
                encode(slice(step, step + 1))
            except ValueError as error:
                raise InputError(f"episode {episode}, step {step}: {error}") from None
        raise


def _encoded_actions(table: dict[str, np.ndarray], spec: ActionSpec, name: str, episode: int) -> np.ndarray:
    """Invert `ActionSpec.decode`. Each row has one step's discrete indices, then its continuous values."""
    if spec.parts:
        names = (f"{name}/{key}".removeprefix("/") for key in spec.keys)
        parts = [
            _encoded_actions(table, part, own, episode) for part, own in zip(spec.parts, names, strict=True)
        ]
        halves = [np.split(one, [len(part.choices)], 1) for one, part in zip(parts, spec.parts, strict=True)]
        return np.hstack([half[side] for side in (0, 1) for half in halves])
    what = f"the action's part {name}" if name else "the action"
    width = len(spec.choices) + spec.numbers
    if name not in table or math.prod(table[name].shape[1:]) != width:
        found = _in_words({key: array.shape[1:] for key, array in table.items()})
        raise InputError(
            f"episode {episode}, step 0: {what} should have {width} number(s), and the actions have the "
            f"shape {found}. Give demonstrations of this task."
        )
    values = table[name].reshape(-1, width).astype(np.float64)
    if spec.kind == "box":
        slack = BOUNDS_TOLERANCE * (1 + np.abs(values))
        is_inside = (values + slack >= spec.low) & (values - slack <= (spec.high or np.inf))
        require_each(is_inside, episode, f"{what} is outside the task's bounds. Clip it to them.")
        return values.clip(spec.low, spec.high or np.inf)
    values -= spec.low
    is_a_choice = (values == values.round()) & (values >= 0) & (values < spec.sizes)
    require_each(is_a_choice, episode, f"{what} is none of the task's {max(spec.sizes)} choices. Correct it.")
    return values


def _legal_choices(episode: Demonstration, chosen: np.ndarray, spec: ActionSpec, number: int) -> np.ndarray:
    """Return the episode's (step, choices) action masks, and check that each action taken is legal.

    If the episode has no masks, every choice counts as legal.
    """
    shape = len(chosen), sum(spec.choices)
    masks = episode.action_masks
    if masks is None and spec.masked:
        masks = as_table(episode.observations).get(MASK_KEY)
    if masks is None:
        return np.ones(shape, bool)
    if math.prod(masks.shape[1:]) != shape[1]:
        raise InputError(
            f"episode {number}, step 0: the action mask has the shape {masks.shape[1:]}, and this task has "
            f"{shape[1]} choices. Give one entry for each."
        )
    legal = masks[: len(chosen)].reshape(shape) != 0
    places = chosen[:, : len(spec.choices)].astype(int) + np.cumsum([0, *spec.choices[:-1]])
    require_each(
        np.take_along_axis(legal, places, 1), number, "the action is illegal by its mask. Correct it."
    )
    return legal


def _in_words(shapes: dict[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{name} {shape}".strip() for name, shape in shapes.items())[:300]
