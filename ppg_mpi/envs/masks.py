"""Action masks: finding them in what an environment returns, and checking them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.errors import InputError, SharedError

MASK_KEY = "action_mask"


class Masks:
    """The current action masks of several environments. `legal` is bool (num_envs, sum(spec.sizes))."""

    def __init__(self, spec: ActionSpec, num_envs: int) -> None:
        self._spec = spec
        self.legal = np.ones((num_envs, sum(spec.sizes)), bool)

    def read(self, index: int, obs: Any, info: Any, env: Any) -> None:
        """Store one environment's mask, after its step or reset."""
        self.legal[index] = as_masks(find_mask(obs, info, env), self._spec, 1)[0]


def with_masks(spec: ActionSpec, wanted: bool | None, obs: Any, info: Any, env: Any) -> ActionSpec:
    """Return `spec` with `masked` set, for an environment that has just been reset.

    `wanted` is the setting `action_mask`. If it is None, masks are used if the environment offers one.
    """
    if wanted is None:
        wanted = bool(spec.choices) and _offered(obs, info, env, may_lack=True) is not None
    return replace(spec, masked=wanted)


def refuse_a_late_mask(info: Any) -> None:
    """Raise SharedError if a step's info has a mask. Call this for environments whose reset gave none."""
    if isinstance(info, Mapping) and MASK_KEY in info:
        raise SharedError(
            f'The environment\'s step gives info["{MASK_KEY}"], but its reset gives none. Add it there too, '
            "or set action_mask=false."
        )


def find_mask(obs: Any, info: Any, env: Any) -> Any:
    """Return the mask from the info, the observation or `action_masks()`.

    Raise InputError if there is none.
    """
    if (mask := _offered(obs, info, env)) is not None:
        return mask
    name = type(getattr(env, "unwrapped", env)).__name__
    raise InputError(
        f'The run takes only legal actions, but {name} has no info["{MASK_KEY}"], no such entry in its '
        "observation, and no action_masks(). Give one at every step and reset, or set action_mask=false."
    )


def _offered(obs: Any, info: Any, env: Any, may_lack: bool = False) -> Any:
    for table in (info, obs):
        if isinstance(table, Mapping) and MASK_KEY in table:
            return table[MASK_KEY]
    layer = env
    # Look for `action_masks` on every wrapper, since Gymnasium's wrappers do not forward it.
    while layer is not None:
        if callable(getattr(layer, "action_masks", None)):
            return layer.action_masks()
        if hasattr(layer, "call") and hasattr(layer, "num_envs"):
            # Check that `action_masks` exists before calling it: an AsyncVectorEnv shuts down if asked for a
            # missing method.
            if (
                may_lack
                and hasattr(layer, "processes")
                and not all(layer.call("has_wrapper_attr", "action_masks"))
            ):
                return None
            with suppress(AttributeError):
                return list(layer.call("action_masks"))
        layer = getattr(layer, "env", None)
    return None


def as_masks(mask: Any, spec: ActionSpec, count: int) -> np.ndarray:
    """Check the masks of `count` environments, and return them as bool (count, sum(spec.sizes)).

    A MultiDiscrete's mask may be one flat mask, or one mask for each component.
    """
    if spec.kind not in ("discrete", "multidiscrete", "multibinary"):
        raise InputError(
            f"Action masks are for Discrete and MultiDiscrete actions, not {spec.kind} ones. Set "
            "action_mask=false."
        )
    # A tuple of 2-D arrays holds one batch of masks per action component, so join them side by side.
    if isinstance(mask, tuple) and np.ndim(mask[0]) == 2:
        mask = np.concatenate(mask, 1)
    flags = _flattened(mask)
    if (
        len(flags) != count * sum(spec.sizes)
        or flags.dtype.kind not in "biuf"
        or ((flags != 0) & (flags != 1)).any()
    ):
        raise InputError(
            f"An action mask must have {sum(spec.sizes)} entries for each environment, 1 or true where the "
            f"action is legal and else 0 or false. The mask for {count} environment(s) was {mask!r:.100}."
        )
    return flags.astype(bool).reshape(count, -1)


def require_a_legal_action(
    masks: np.ndarray, spec: ActionSpec, whose: str, error: type[Exception] = SharedError
) -> None:
    """Raise `error` if any action component of any environment has no legal choice.

    `masks` is bool (N, sum(spec.sizes)), and `whose` follows the environment's number in the message.
    """
    possible = np.logical_or.reduceat(masks, np.cumsum([0, *spec.sizes[:-1]]), axis=1).all(1)
    if not possible.all():
        raise error(
            f"Environment {possible.argmin()} {whose} has no legal action. It must end the episode, or allow "
            "one in its action mask."
        )


def _flattened(mask: Any) -> np.ndarray:
    is_nested = isinstance(mask, list | tuple) or getattr(mask, "dtype", None) == np.dtype(object)
    if is_nested and len(mask):
        return np.concatenate([_flattened(part) for part in mask])
    return as_array(mask).ravel()
