"""Batch size-invariance (arXiv 2110.00641): a smaller batch with the same learning curve per step."""

import math
from dataclasses import replace
from typing import Any

from ppg_mpi.config.settings import Config
from ppg_mpi.errors import InputError


def apply_batch_divisor(config: Config) -> Config:
    """Return the settings with the batch divided by `batch_divisor`, and other settings adjusted to match.

    The result has `batch_divisor=1`, so applying this function to it again changes nothing.
    """
    workers = config.workers or 1
    divisor = config.batch_divisor
    if divisor == 1:
        return config
    if config.n_epoch_pi != 1:
        raise InputError(
            f"batch_divisor's rules hold for one policy epoch, not n_epoch_pi={config.n_epoch_pi}. "
            "Set it to 1, as the presets ppg-ewma and ppo-ewma do."
        )
    worker_cut = math.gcd(workers, divisor)
    if config.num_envs % (divisor // worker_cut):
        raise InputError(
            f"batch_divisor={divisor} does not divide {workers} workers x "
            f"{config.num_envs} environments. Choose a divisor of {workers * config.num_envs}."
        )
    changes: dict[str, Any] = {
        "batch_divisor": 1,
        "workers": workers // worker_cut,
        "num_envs": config.num_envs // (divisor // worker_cut),
        "lr": config.lr / math.sqrt(divisor),
        "n_pi": config.n_pi * divisor,
        # An auxiliary minibatch has aux_mbsize trajectories from each worker, so its size, and with it
        # aux_lr, depends only on how far the number of workers is cut.
        "aux_lr": config.aux_lr / math.sqrt(worker_cut),
    }
    if config.kl_ewma_decay is not None and config.kl_ewma_decay < 1:
        centre_of_mass = divisor * (1 / (1 - config.kl_ewma_decay) - 1)
        changes["kl_ewma_decay"] = centre_of_mass / (centre_of_mass + 1)
    if config.objective == "ppo" and config.adv_ewma_decay < 1:
        span = divisor * (2 / (1 - config.adv_ewma_decay) - 1)
        changes["adv_ewma_decay"] = (span - 1) / (span + 1)
    return replace(config, **changes)
