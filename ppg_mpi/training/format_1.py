"""A checkpoint of format 1, as the loop of today would have written it."""

from typing import Any

import numpy as np
import torch

from ppg_mpi.config import Config
from ppg_mpi.data.episodes import EPISODES_TO_STOP


def upgrade(state: dict[str, Any], config: Config) -> dict[str, Any]:
    old, workers = state["shared"], state["workers"]
    idle = {"due": False, "columns": {}}
    learners = dict(old["policy_phase"]["learners"])
    phases = {"policy": idle | {"returns": old["returns"], "ewma": old["policy_phase"]["ewma"]}, "log": idle}
    phases["policy"]["obs_moments"] = old["obs_moments"]
    if aux := old["aux_phase"]:
        due = len(next(iter(workers.values()))["aux_store"]["targets"]) == config.n_pi
        learners["auxiliary"], phases["auxiliary"] = aux["learner"], idle | aux | {"due": due}
    shared = {"stopped_under": None, "extension": None, **old} | {
        "phases": phases,
        "learners": learners,
        "schedule": {"total": old["settings"]["interacts_total"], "cap": None},
    }
    return {"shared": shared, "workers": {index: _worker(own, config) for index, own in workers.items()}}


def _worker(old: dict[str, Any], config: Config) -> dict[str, Any]:
    episodes, aux, queue = old["episodes"], old.get("aux_store"), old["queue"]
    # It summed the discounted rewards when a rollout was played. That now happens when it is trained on.
    running_return = episodes["running"][2] * config.reward_gamma
    if queue:
        running_return = queue[0]["running_return"][:, 0] - queue[0]["reward"][:, 0]
    waiting = [
        one["footage"]
        | {name: one[name] for name in ("log_prob", "value", "reward", "done", "timeout_value")}
        | {"last_obs": one["last_obs"][:, None], "terminated": one["done"] & (one["timeout_value"] == 0)}
        for one in queue
    ]
    kept = (
        [one | {"target": target} for one, target in zip(aux["footage"], aux["targets"], strict=True)]
        if aux
        else []
    )
    returns = {
        "running": episodes["running"][:2],
        "returns": np.zeros((config.num_envs, EPISODES_TO_STOP)),
        "counts": np.zeros((2, config.num_envs), np.int64),
    }
    return {"recurrent_state": None, **old} | {
        "episodes": {"info": [], **episodes, **returns},
        "running_return": running_return,
        "store": {"waiting": list(map(_with_tensors, waiting)), "kept": list(map(_with_tensors, kept))},
        "metrics": {"auxiliary": old["aux_log"]} if aux else {},
        "extension": {},
    }


def _with_tensors(rollout: dict[str, Any]) -> dict[str, Any]:
    return {name: torch.tensor(one) if isinstance(one, np.ndarray) else one for name, one in rollout.items()}
