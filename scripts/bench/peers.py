"""PPO against Stable-Baselines3, with the same network, batch and epochs, on 2 cores."""

import json
from typing import Any

from scripts.bench.common import compare, job, report, training

# The paper's PPO baseline in a shorter rollout, with minibatches of 2,048 frames.
COINRUN = {
    "env_name": "coinrun",
    "arch": "shared",
    "workers": 2,
    "num_envs": 32,
    "nstep": 64,
    "nminibatch": 2,
    "n_epoch_pi": 3,
    "n_epoch_vf": 3,
    "n_aux_epochs": 0,
    "interacts_total": 2 * 4096,
}


def against_sb3(settings: dict[str, Any], goal: float) -> dict[str, Any]:
    """The row against the faster of its two thread counts."""
    ours = f"PPO on {settings['env_name']}, 2 ranks"
    theirs = {
        f"Stable-Baselines3, {threads} thread(s)": lambda threads=threads: job(
            1, "-m", "scripts.bench.sb3_ppo", json.dumps(settings | {"threads": threads})
        )
        for threads in (1, 2)
    }
    rows = compare(
        {ours: training(2, **settings, threads=1)} | theirs, [(ours, name, goal) for name in theirs]
    )
    return min(rows, key=lambda row: row["speedup"])


def measure() -> list[dict[str, Any]]:
    return [against_sb3(COINRUN, 4)]


if __name__ == "__main__":
    report(measure)
