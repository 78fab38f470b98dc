"""Reads a task's original rewards, before wrappers scale, clip or shape them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppg_mpi.envs.layers import Tap, is_from_a_library, layers_of, members_of
from ppg_mpi.envs.spaces import as_array


class OwnRewards(Tap):
    """Sums the innermost layer's rewards, since one step of a wrapper may take several steps of the task."""

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self._total: Any = None
        self._is_in_use = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self.step(*args, **kwargs)
        if isinstance(results, tuple) and len(results) in (4, 5):
            self._total = _sum(self._total, results[1])
            self._is_in_use |= self._total is not None
        return results

    def clear(self) -> None:
        """Reset the sum.

        Call this before each step, so that rewards from a wrapper's reset are not counted.
        """
        self._total = None

    def total(self, wrapped: Any) -> Any:
        """Return the task's reward since `clear`.

        If no reward has ever passed through the task's `step`, return `wrapped`, the outermost layer's
        reward.
        """
        if not self._is_in_use:
            return wrapped
        return _zero_like(wrapped) if self._total is None else self._total


def tap_rewards(env: Any) -> OwnRewards | None:
    """Start recording the task's original rewards. Return None if no wrapper can change them."""
    *wrappers, task = layers_of(env)
    # Do not hook the task's `step` twice: a multi-agent `Team` has already hooked it to record the rewards.
    has_one = isinstance(vars(task).get("step"), Tap) if wrappers else False
    return OwnRewards(task) if any(map(_may_change_rewards, wrappers)) and not has_one else None


class OwnBatchRewards:
    """Reads a vector environment's original rewards.

    They are read inside each member environment if its wrappers may change them, and otherwise inside the
    wrappers of the vector environment itself.
    """

    def __init__(self, env: Any) -> None:
        members = list(map(layers_of, members_of(env)))
        are_wrapped = any(_may_change_rewards(wrapper) for layers in members for wrapper in layers[:-1])
        self._of_members = [OwnRewards(layers[-1]) for layers in members if are_wrapped]
        self._of_all = None if are_wrapped else tap_rewards(env)

    def clear(self) -> None:
        """Reset the sums. Call this before each step."""
        for tap in filter(None, [self._of_all, *self._of_members]):
            tap.clear()

    def total(self, wrapped: Any) -> Any:
        """Return the (N,) original rewards, or None if no wrapper can change them.

        `wrapped` is the outermost layer's rewards. The result is an array or a tensor, as `wrapped` is.
        """
        if self._of_members:
            pairs = zip(self._of_members, wrapped.tolist(), strict=True)
            own = np.array([as_one_number(tap.total(one), one) for tap, one in pairs])
        elif self._of_all:
            own = self._of_all.total(wrapped)
        else:
            return None
        # Fall back to the wrapped rewards if a wrapper changed the batch size, since the task's no longer
        # line up.
        if math.prod(getattr(own, "shape", ())) != len(wrapped):
            return wrapped
        if isinstance(wrapped, np.ndarray):
            own = as_array(own).astype(np.float32).reshape(-1)
            return np.where(np.isfinite(own), own, wrapped)
        own = (own.detach().to(wrapped) if hasattr(own, "detach") else wrapped.new_tensor(own)).reshape(-1)
        return own.where(own.isfinite(), wrapped)


def as_one_number(own: Any, wrapped: float) -> float:
    """Return the task's reward `own` if it is one finite number, or else the wrapper's, `wrapped`.

    A wrapper may have removed a NaN, or combined several objectives into one.
    """
    if not isinstance(own, float):
        own = math.nan if isinstance(own, Mapping) or as_array(own).size != 1 else as_array(own).item()
    return own if math.isfinite(own) else wrapped


def _may_change_rewards(wrapper: Any) -> bool:
    return "Reward" in type(wrapper).__name__ or not is_from_a_library(wrapper)


def _sum(total: Any, reward: Any) -> Any:
    """Add a reward to a total. Multi-agent rewards come as a dict by agent.

    The result shares no memory with `reward`, since a wrapper may change that in place.
    """
    if type(reward) is float and total is None:
        return reward
    if reward is None:  # A task returns None as its reward if it leaves the reward to a wrapper.
        return total
    if isinstance(reward, Mapping):
        total = total or {}
        return total | {agent: _sum(total.get(agent), own) for agent, own in reward.items()}
    if isinstance(reward, list | tuple):
        reward = np.array(reward)
    return reward + (0.0 if total is None else total)


def _zero_like(reward: Any) -> Any:
    return {} if isinstance(reward, Mapping) else 0.0 * reward
