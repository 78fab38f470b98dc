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
# In a game that scrolls, as coinrun does, this preset would skip its prediction of the picture's change.
BENCHMARK = {"preset": "benchmark", "env_name": "dodgeball", "interacts_total": 41 * 2048, "threads": 1}


def against_sb3(settings: dict[str, Any], goal: float) -> dict[str, Any]:
    """The row against the faster of its two thread counts."""
    return _rows(settings, goal, {})[0]


def _rows(settings: dict[str, Any], goal: float, others: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """`others` names further settings of ours, which take turns with the same rival."""
    alike = f"PPO on {settings['env_name']}, 2 ranks"
    ours = {name: training(2, **one) for name, one in ({alike: settings | {"threads": 1}} | others).items()}
    theirs = {
        f"Stable-Baselines3, {threads} thread(s)": lambda threads=threads: job(
            1, "-m", "scripts.bench.sb3_ppo", json.dumps(settings | {"threads": threads})
        )
        for threads in (1, 2)
    }
    rows = compare(ours | theirs, [(a, b, goal if a == alike else None) for a in ours for b in theirs])
    fastest = max(rows, key=lambda row: row["theirs"])["against"]
    return [row for row in rows if row["against"] == fastest]


def measure() -> list[dict[str, Any]]:
    return _rows(COINRUN, 4, {"--preset benchmark on dodgeball, 2 ranks: less work a step": BENCHMARK})


if __name__ == "__main__":
    report(measure)
