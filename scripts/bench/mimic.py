"""Training the built-in biped on 2 cores. MIMIC_KWARGS, as JSON, names another character and motion.

The other sides are figures from a first trial with DeepMimic's humanoid, on one core of another machine.
"""

import os
from typing import Any

from scripts.bench.common import compare, report, training

GOAL = 6000
TRIAL = {"a first trial on MuJoCo (recorded)": 3150, "PyBullet's port, the environment alone (recorded)": 395}


def measure() -> list[dict[str, Any]]:
    name = "motion imitation, 2 ranks"
    ours = training(2, preset="mimic", env_kwargs=os.environ.get("MIMIC_KWARGS"), interacts_total=16 * 4096)
    recorded = {
        theirs: lambda speed=speed: {"speed": speed, "peak_mb": None} for theirs, speed in TRIAL.items()
    }
    return compare({name: ours} | recorded, [(name, theirs, GOAL / speed) for theirs, speed in TRIAL.items()])


if __name__ == "__main__":
    report(measure)
