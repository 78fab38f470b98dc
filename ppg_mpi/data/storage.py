"""Batches at rest: without the frames that can be rendered again, and as a checkpoint holds them.

The keys here are those of format 1. They stay as they are, whatever Batch calls its fields.
"""

from collections.abc import Callable
from typing import Any

import torch

from ppg_mpi.data.batch import Batch
from ppg_mpi.envs import Replayable, VecEnv
from ppg_mpi.errors import InputError
from ppg_mpi.models.phasic import ABSENT

Tick = Callable[[], None]
# A waiting rollout's keys, and the fields that they hold.
ROLLOUT_KEYS = {
    "log_prob": "log_prob",
    "value": "value",
    "reward": "reward",
    "done": "done",
    "timeout_value": "timeout_value",
    "running_return": "running_return",
}
OPTIONAL_KEYS = {"mask": "mask", "state": "state", "last_state": "last_state", "done": "done"}


def without_frames(batch: Batch) -> Batch:
    """Without `obs`, if that can be rendered again. The batch is then about 250 times smaller."""
    return batch if batch.start_states is None else batch.replace(obs=None)


def with_frames(batch: Batch, envs: VecEnv, tick: Tick) -> Batch:
    if batch.obs is not None:
        return batch
    assert isinstance(envs, Replayable) and batch.start_states is not None
    return batch.replace(obs=torch.from_numpy(envs.replay(batch.start_states, batch.action.numpy(), tick)))


def save_frames(batch: Batch) -> dict[str, Any]:
    """The observations, or the means to render them; the actions; and what else the model reads."""
    obs = batch.obs.numpy() if batch.start_states is None else None
    optional = {
        key: tensor.numpy()
        for key, field in OPTIONAL_KEYS.items()
        if (tensor := getattr(batch, field)) is not None
    }
    return {"obs": obs, "start_states": batch.start_states, "action": batch.action.numpy(), **optional}


def load_frames(state: dict[str, Any], worker: int, envs: VecEnv, tick: Tick) -> Batch:
    """Raises InputError now if `with_frames` would fail later."""
    obs, start_states, action = state["obs"], state["start_states"], state["action"]
    if obs is None:
        if not isinstance(envs, Replayable):
            raise InputError("The checkpoint holds Procgen states. Install the Procgen package in run.json.")
        envs.replay(start_states[:1], action[:1, :1], tick)
    obs = ABSENT if obs is None else torch.from_numpy(obs)
    optional: dict[str, Any] = {
        field: torch.from_numpy(state[key]) for key, field in OPTIONAL_KEYS.items() if key in state
    }
    return Batch(obs, worker=worker, start_states=start_states, action=torch.from_numpy(action), **optional)


def save_rollout(batch: Batch) -> dict[str, Any]:
    arrays = {key: getattr(batch, field).numpy() for key, field in ROLLOUT_KEYS.items()}
    return {"footage": save_frames(batch), "last_obs": batch.last_obs[:, 0].numpy(), **arrays}


def load_rollout(state: dict[str, Any], worker: int, envs: VecEnv, tick: Tick) -> Batch:
    tensors = {field: torch.from_numpy(state[key]) for key, field in ROLLOUT_KEYS.items()}
    last_obs = torch.from_numpy(state["last_obs"]).unsqueeze(1)
    return load_frames(state["footage"], worker, envs, tick).replace(last_obs=last_obs, **tensors)
