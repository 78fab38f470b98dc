"""The weight files that a run writes beside its checkpoints. Each records its settings and task."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ppg_mpi.config import SETTINGS
from ppg_mpi.envs.credentials import for_a_file, with_texts_replaced
from ppg_mpi.envs.identity import Identity
from ppg_mpi.errors import InputError
from ppg_mpi.runs.sources import normalizer_steps_in, steps_in
from ppg_mpi.runs.weights import BEST_FILE, LATEST_FILE, MODEL_FILE, SNAPSHOTS, read_weights, save_weights
from ppg_mpi.training.loop import TrainingLoop

# latest.safetensors is written at most once in SECONDS_BETWEEN_LATEST, and writing it may take at most
# SHARE_OF_TIME_FOR_LATEST of the run's time.
SECONDS_BETWEEN_LATEST = 1.0
SHARE_OF_TIME_FOR_LATEST = 0.005


class WeightFiles:
    """Writes the model, latest, best and snapshot weight files. Only rank 0 has an instance.

    A resumed run writes the same files again, so checkpoints store no state for this class.
    """

    def __init__(
        self, loop: TrainingLoop, folder: Path, task: Identity, without_secrets: Callable[[str], str]
    ) -> None:
        self._loop = loop
        self._folder = folder
        self.task = task
        self._without_secrets = without_secrets
        self._next_latest = 0.0
        try:
            self._best_return = read_weights(folder / BEST_FILE)[0].get("return", -math.inf)
        except InputError:
            self._best_return = -math.inf

    def checkpointed(self, shared: dict[str, Any] | None = None) -> None:
        """Write model.safetensors after a checkpoint, and delete latest.safetensors.

        Args:
            shared: The checkpoint's "shared" part, whose weights are written. None writes the loop's current
                weights.
        """
        if shared is None:
            self._save(MODEL_FILE, finished=self._loop.finished)
        else:
            self._save(
                MODEL_FILE,
                shared["weights"],
                steps=steps_in(shared),
                finished=self._loop.finished and steps_in(shared) == self._loop.interacts,
                wrappers=shared.get("wrappers"),
                normalizer_steps=normalizer_steps_in(shared),
            )
        (self._folder / LATEST_FILE).unlink(missing_ok=True)

    def iterated(self, held_out_return: float | None) -> None:
        """Write the snapshot, best and latest weights if they are due. Call after each policy iteration."""
        loop = self._loop
        if loop.is_due(loop.config.snapshot_every):
            (self._folder / SNAPSHOTS).mkdir(exist_ok=True)
            self._save(f"{SNAPSHOTS}/{loop.interacts:012d}.safetensors")
        if held_out_return is not None and held_out_return > self._best_return:
            self._save(BEST_FILE, None, **{"return": held_out_return})
            self._best_return = held_out_return
        if (start := time.monotonic()) >= self._next_latest:
            self._save(LATEST_FILE)
            self._next_latest = start + max(
                SECONDS_BETWEEN_LATEST, (time.monotonic() - start) / SHARE_OF_TIME_FOR_LATEST
            )

    def _save(self, name: str, weights: dict[str, Any] | None = None, **more: Any) -> None:
        loop = self._loop
        settings = {key: value for key, value in asdict(loop.config).items() if not SETTINGS[key].may_change}
        about: dict[str, Any] = {
            "steps": loop.interacts,
            "settings": for_a_file(settings),
            "task": asdict(self.task),
            "wrappers": with_texts_replaced(loop.wrapper_state, self._without_secrets),
            "normalizer_steps": loop.policy_phase.obs_statistics.moments.count,
        } | more
        specs = (loop.observation_spec, loop.action_spec)
        save_weights(self._folder / name, weights or loop.model.state_dict(), *specs, **about)
