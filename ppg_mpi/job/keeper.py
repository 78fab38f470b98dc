"""The weights that a run keeps beside its checkpoints: the latest, the best, and snapshots."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ppg_mpi.config import SETTINGS
from ppg_mpi.errors import InputError
from ppg_mpi.runs.weights import BEST_FILE, LATEST_FILE, MODEL_FILE, SNAPSHOTS, read_weights, save_weights
from ppg_mpi.training.loop import TrainingLoop

SECONDS_BETWEEN_LATEST, SHARE_OF_TIME_FOR_LATEST = 1.0, 0.005


class Keeper:
    """For rank 0 alone. A resumed run writes the same files again, so this needs no state in a checkpoint."""

    def __init__(self, loop: TrainingLoop, folder: Path) -> None:
        self._loop, self._folder = loop, folder
        self._next_latest = 0.0
        try:
            self._best_return = read_weights(folder / BEST_FILE)[0].get("return", -math.inf)
        except InputError:
            self._best_return = -math.inf

    def checkpointed(self, weights: dict[str, Any]) -> None:
        save_weights(self._folder / MODEL_FILE, weights, self._loop.observation_spec, self._loop.action_spec)
        (self._folder / LATEST_FILE).unlink(missing_ok=True)

    def iterated(self, held_out_return: float | None) -> None:
        """Call after each policy iteration."""
        loop = self._loop
        if loop.is_due(loop.config.snapshot_every):
            (self._folder / SNAPSHOTS).mkdir(exist_ok=True)
            self._save(f"{SNAPSHOTS}/{loop.interacts:012d}.safetensors")
        if held_out_return is not None and held_out_return > self._best_return:
            self._save(BEST_FILE, **{"return": held_out_return})
            self._best_return = held_out_return
        if (start := time.monotonic()) >= self._next_latest:
            self._save(LATEST_FILE)
            self._next_latest = start + max(
                SECONDS_BETWEEN_LATEST, (time.monotonic() - start) / SHARE_OF_TIME_FOR_LATEST
            )

    def _save(self, name: str, **more: Any) -> None:
        """With the settings that make it usable away from its run."""
        loop = self._loop
        settings = {key: value for key, value in asdict(loop.config).items() if not SETTINGS[key].may_change}
        specs = (loop.observation_spec, loop.action_spec)
        save_weights(
            self._folder / name,
            loop.model.state_dict(),
            *specs,
            steps=loop.interacts,
            settings=settings,
            **more,
        )
