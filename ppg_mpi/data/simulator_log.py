"""Averaging the values that a simulator has logged during a rollout."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ppg_mpi.envs.protocol import Logged
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.parallel.moments import Moments


def averaged(
    logs: Sequence[Mapping[str, Logged]], ends: np.ndarray, counted: np.ndarray
) -> dict[str, Moments]:
    """Return the moments of each logged value, by its name.

    A value that describes episodes counts once for each episode, and any other value once for each step.

    Args:
        logs: The simulator's log of each step.
        ends: (time, environment), true where an episode ended.
        counted: (time, environment), true for the ended episodes that count in the logs.
    """
    series: dict[tuple[str, str, int], dict[int, Logged]] = defaultdict(dict)
    for time, log in enumerate(logs):
        for name, logged in log.items():
            series[name, logged.kind, getattr(logged.value, "ndim", 0)][time] = logged
    if not series:
        return {}
    is_quiet = ~ends.any(1)
    episodes = counted.sum(1)
    means: dict[str, Moments] = defaultdict(Moments)
    for (name, kind, axes), entries in series.items():
        times = list(entries)
        values = np.full(ends.shape if axes else len(ends), np.nan)
        values[times] = _on_the_host([entry.value for entry in entries.values()])
        weights = np.ones(len(ends))
        if kind == "report":
            weights[times] = [entry.weight for entry in entries.values()]
        elif axes:
            weights = counted
        elif kind == "episode" or _is_of_episodes(values, is_quiet, kind == "reset"):
            weights = episodes
        # NaN is left out of the mean: it marks a step that did not log this value, or a
        # mean over no episodes.
        used = (weights > 0) & ~np.isnan(values)
        if used.any():
            means[name] += Moments(float(weights[used].sum()), float((values[used] * weights[used]).sum()))
    return means


def _is_of_episodes(values: np.ndarray, is_quiet: np.ndarray, seems_so: bool) -> bool:
    """Guess whether a logged series describes episodes, from how it behaves while no episode ends.

    In those steps, which `is_quiet` flags, mjlab leaves such a value out and Isaac Lab repeats the last one.
    `seems_so` is the answer if the series gives no evidence.
    """
    is_given = ~np.isnan(values)
    is_new = is_given[1:] & (values[1:] != values[:-1])
    if (is_new & is_quiet[1:]).any():
        return False
    return seems_so or bool((is_quiet & ~is_given).any() or (is_new.any() and is_quiet[1:].any()))


def _on_the_host(values: list[object]) -> np.ndarray:
    """Convert the values to one NumPy array. Tensors on one device are transferred in a single copy."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if len(tensors) == len(values) and len({tensor.device for tensor in tensors}) == 1:
        return as_array(torch.stack(tensors).double())
    return np.array([as_array(value) for value in values])
