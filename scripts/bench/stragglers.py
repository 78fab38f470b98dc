"""`preempt` on 6 workers whose episodes each draw a step time, log-normal with sigma 1.

The environments sleep, so 6 ranks need no 6 cores. SEEDS says how many runs each side gets. A last return is
anywhere from 60 to 500 on either side, so learning is compared by the mean over the whole run.
"""

import json
import os
import statistics
import sys
import time
from typing import Any

import gymnasium
import numpy as np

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

    settings: dict[str, Any] = SETTINGS | {"preempt": preempt, "seed": seed}
    rows: list[dict[str, float]] = []
    result = train_fn(env_fn=Uneven, callback=rows.append, **settings)
    if MPI.COMM_WORLD.rank == 0:
        steps = np.diff([0, *(row["Misc/InteractCount"] for row in rows)])
        returns = np.nan_to_num([row["EpRewRecent"] for row in rows])
        print(json.dumps([result.stats["IPS_total"], np.average(returns, weights=steps)]))


def measure() -> list[dict[str, Any]]:
    def run(preempt: float | None, seed: int) -> list[float]:
        return job(6, "-m", "scripts.bench.stragglers", "train", json.dumps([preempt, seed]))

    pairs = [(run(0.6, seed), run(None, seed)) for seed in range(int(os.environ.get("SEEDS", 3)))]
    print(f"With and without, by seed: {np.round(pairs).tolist()}", file=sys.stderr)
    rows = []
    for at, (unit, target) in enumerate([("steps/s", 1.5), ("mean return over 24k steps", None)]):
        ours, theirs = (statistics.fmean(pair[side][at] for pair in pairs) for side in (0, 1))
        row = {"work": "6 uneven workers, preempt 0.6", "against": "none", "unit": unit, "target": target}
        rows.append(row | {"ours": ours, "theirs": theirs, "speedup": ours / theirs})
    return rows


if __name__ == "__main__":
    train(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["train"] else report(measure)
