"""Action masks: finding them in what an environment returns, and checking them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.errors import InputError, SharedError

MASK_KEY = "action_mask"


class Masks:
    """The legal choices of several environments."""

    def __init__(self, spec: ActionSpec, num_envs: int) -> None:
        self._spec = spec
        self.legal = np.ones((num_envs, sum(spec.sizes)), bool)

    def read(self, index: int, obs: Any, info: Any, env: Any) -> None:
        """Note one environment's mask, after its step or reset."""
        self.legal[index] = as_masks(find_mask(obs, info, env), self._spec, 1)[0]


def find_mask(obs: Any, info: Any, env: Any) -> Any:
    for table in (info, obs):
        if isinstance(table, Mapping) and MASK_KEY in table:
            return table[MASK_KEY]
    layer = env
    while layer is not None:  # Gymnasium's wrappers do not pass other methods on.
        if hasattr(layer, "action_masks"):
            return layer.action_masks()
        if hasattr(layer, "call") and hasattr(layer, "num_envs"):
            try:
                return list(layer.call("action_masks"))
            except AttributeError:
                break
        layer = getattr(layer, "env", None)
    name = type(getattr(env, "unwrapped", env)).__name__
    raise InputError(
        f'action_mask is set, but {name} has no info["{MASK_KEY}"], no such entry in its observation, and no '
        "action_masks(). Add one, at resets too, or set action_mask=false."
    )


def as_masks(mask: Any, spec: ActionSpec, count: int) -> np.ndarray:
    """(count, choices of all components). MultiDiscrete's may come as one flat mask, or as one for each
    component.
    """
    if spec.kind not in ("discrete", "multidiscrete", "multibinary"):
        raise InputError(f"Action masks are for Discrete and MultiDiscrete actions, not {spec.kind} ones.")
    if isinstance(mask, tuple) and np.ndim(mask[0]) == 2:  # A batch for each component.
        mask = np.concatenate(mask, 1)
    flags = _flattened(mask)
    if (
        len(flags) != count * sum(spec.sizes)
        or flags.dtype.kind not in "biuf"
        or ((flags != 0) & (flags != 1)).any()
    ):
        raise InputError(
            f"An action mask must have {sum(spec.sizes)} entries for each environment, 1 or true where the "
            f"action is legal and else 0 or false. For {count} it was {mask!r:.100}."
        )
    return flags.astype(bool).reshape(count, -1)


def require_a_legal_action(
    masks: np.ndarray, spec: ActionSpec, whose: str, error: type[Exception] = SharedError
) -> None:
    possible = np.logical_or.reduceat(masks, np.cumsum([0, *spec.sizes[:-1]]), axis=1).all(1)
    if not possible.all():
        raise error(
            f"Environment {possible.argmin()} {whose} has no legal action. It must end the episode, or allow "
            "one."
        )


def _flattened(mask: Any) -> np.ndarray:
    is_nested = isinstance(mask, list | tuple) or getattr(mask, "dtype", None) == np.dtype(object)
    return (
        np.concatenate([_flattened(part) for part in mask])
        if is_nested and len(mask)
        else as_array(mask).ravel()
    )
