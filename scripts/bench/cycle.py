"""The standard cycle: the paper's shapes and work per step, in one auxiliary phase and iteration."""

from typing import Any

from scripts.bench.common import compare, job, report, training

CYCLE = {
    "env_name": "coinrun",
    "workers": 2,
    "num_envs": 64,
    "nstep": 32,
    "nminibatch": 1,
    "aux_mbsize": 32,
    "n_pi": 1,
    "interacts_total": 2 * 4096,
    "threads": 1,
    "aux_store": "memory",
}


def measure() -> list[dict[str, Any]]:
    baseline = "plain PyTorch, OpenAI's way"
    fused = "cycle, 2 ranks"
    sides = {
        baseline: lambda: job(2, "-m", "scripts.bench.plain_ppg"),
        "cycle, kernel=torch": training(2, **CYCLE, kernel="torch"),
        fused: training(2, **CYCLE, kernel="fused"),
        "cycle, aux_store=replay": training(2, **CYCLE | {"aux_store": "replay"}),
        "cycle, ppg-fast (less work)": training(2, **CYCLE, preset="ppg-fast"),
        "cycle, 1 rank": training(1, **CYCLE),
        "cycle, 1 rank of 2 threads": training(1, **CYCLE | {"threads": 2}),
    }
    pairs: list[tuple[str, str, float | None]] = [
        (fused, baseline, 6),
        ("cycle, kernel=torch", baseline, 1.7),
        ("cycle, ppg-fast (less work)", baseline, None),
        ("cycle, aux_store=replay", fused, 1 / 1.1),
        (fused, "cycle, 1 rank", 1.85),
        ("cycle, 1 rank of 2 threads", "cycle, 1 rank", 1.7),
    ]
    return compare(sides, pairs)


if __name__ == "__main__":
    report(measure)
