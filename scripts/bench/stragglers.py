"""`preempt` on 6 workers whose episodes each draw a step time, log-normal with sigma 1.

The environments sleep, so 6 ranks need no 6 cores. SEEDS says how many runs each side gets.
"""

import json
import os
import statistics
import sys
import time
from typing import Any

import gymnasium

from scripts.bench.common import job, report

MEDIAN_STEP_SECONDS = 0.004
SETTINGS = {"preset": "control", "workers": 6, "num_envs": 1, "nstep": 64, "nminibatch": 2, "lr": 2e-3}
SETTINGS |= {"n_epoch_pi": 4, "n_epoch_vf": 4, "interacts_total": 24_000, "log_dir": None, "quiet": True}


class Uneven(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def reset(self, **options: Any) -> Any:
        first = super().reset(**options)
        self.seconds = MEDIAN_STEP_SECONDS * self.np_random.lognormal(0, 1)
        return first

    def step(self, action: Any) -> Any:
        time.sleep(self.seconds)
        return super().step(action)


def train(preempt: float | None, seed: int) -> None:
    from mpi4py import MPI

    from ppg_mpi import train_fn
    from ppg_mpi.config import Config
    from ppg_mpi.evaluation.episodes import held_out_row
    from ppg_mpi.parallel.world import World

    settings: dict[str, Any] = SETTINGS | {"preempt": preempt, "seed": seed}
    result = train_fn(env_fn=Uneven, **settings)
    score = held_out_row(result.model, Config(env_name="CartPole-v1", eval_episodes=48), World())
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps([result.stats["IPS_total"], score["Eval/EpRewMean"]]))


def measure() -> list[dict[str, Any]]:
    rows = []
    for preempt in (None, 0.6):
        seeds = range(int(os.environ.get("SEEDS", 3)))
        runs = [
            job(6, "-m", "scripts.bench.stragglers", "train", json.dumps([preempt, seed])) for seed in seeds
        ]
        speeds, returns = zip(*runs, strict=True)
        rows.append(
            {
                "preempt": str(preempt),
                "steps/s": statistics.median(speeds),
                "return after 24k steps, by seed": ", ".join(f"{one:.0f}" for one in returns),
            }
        )
    return [row | {"ratio": row["steps/s"] / rows[0]["steps/s"]} for row in rows]


if __name__ == "__main__":
    train(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["train"] else report(measure)
