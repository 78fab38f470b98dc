"""PPO with small MLPs against Stable-Baselines3 and SBX, with the same network, batch and epochs."""

import json
import sys
from importlib.util import find_spec
from typing import Any

from scripts.bench.common import compare, job, report, training
from scripts.bench.peers import against_sb3

# Both sides have two 64 x 64 tanh networks and clip the gradient.
CARTPOLE = {
    "preset": "control",
    "env_name": "CartPole-v1",
    "normalize_obs": False,
    "workers": 2,
    "num_envs": 8,
    "nstep": 128,
    "nminibatch": 8,
    "n_epoch_pi": 10,
    "interacts_total": 21 * 2048,
}


CHEETAH = CARTPOLE | {"env_name": "HalfCheetah-v5", "interacts_total": 11 * 2048}


def against_sbx(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Its first iteration, in which it compiles, is shown apart."""
    if not find_spec("sbx"):
        print("SBX is not installed, so its row is left out. The bench extra has it.", file=sys.stderr)
        return []
    ours = f"PPO on {settings['env_name']}, 2 ranks"
    first = []

    def theirs() -> dict[str, Any]:
        result = job(1, "-m", "scripts.bench.sb3_ppo", json.dumps(settings | {"threads": 1, "sbx": True}))
        first.append(result["first_seconds"])
        return result

    (row,) = compare({ours: training(2, **settings, threads=1), "SBX": theirs}, [(ours, "SBX", None)])
    return [row | {"against": f"SBX, after {min(first):.1f} s for its first iteration"}]


def measure() -> list[dict[str, Any]]:
    return [against_sb3(CARTPOLE, 6), against_sb3(CHEETAH, 3), *against_sbx(CARTPOLE)]


if __name__ == "__main__":
    report(measure)
