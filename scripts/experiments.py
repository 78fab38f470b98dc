"""The small experiments of docs/results.md, 3 seeds each. Finished runs are not repeated.

    [mpirun -np 2] python scripts/experiments.py NAME... [--out runs]

Each run goes to OUT/NAME/VARIANT-SEED, ready for `ppg-mpi plot`.
"""

import argparse
from pathlib import Path
from typing import Any

from mpi4py import MPI

from ppg_mpi import DDPPO, Config, train_fn

SEEDS = (0, 1, 2)
SMALL = {
    "env_name": "CartPole-v1",
    "gamma": 0.99,
    "nstep": 32,
    "nminibatch": 4,
    "threads": 1,
    "device": "cpu",
}
# One worker throughout: EpRewMean covers 100 episodes of each, so with more workers it would lag further.
EWMA = SMALL | {"preset": "ppo-ewma", "arch": "dual", "workers": 1, "lr": 1e-3, "interacts_total": 200_000}
STALE = SMALL | {
    "workers": 2,
    "num_envs": 8,
    "n_pi": 0,
    "lr": 1e-3,
    "interacts_total": 200_000,
    "staleness": 8,
}
VTRACE = STALE | {"objective": "vtrace", "staleness": 2, "nminibatch": 2, "interacts_total": 600_000}
CONTROL = {"preset": "control", "device": "cpu"}

EXPERIMENTS: dict[str, dict[str, dict[str, Any]]] = {
    # Runs are whole iterations of 2,048 steps, so these totals are the most that stay within round budgets.
    "control": {
        "cartpole": CONTROL | {"env_name": "CartPole-v1", "interacts_total": 97 * 2048},
        "pendulum": CONTROL | {"env_name": "Pendulum-v1", "interacts_total": 146 * 2048},
    },
    "cheetah": {"cheetah": CONTROL | {"env_name": "HalfCheetah-v5", "interacts_total": 488 * 2048}},
    "vtrace": {"cartpole": VTRACE | {"lr": 3e-3, "lr_decay": True, "entcoef": 0.001}},
    "invariance": {
        "1": EWMA,
        "4-rules": EWMA | {"batch_divisor": 4},
        "16-rules": EWMA | {"batch_divisor": 16},
        "4-plain": EWMA | {"num_envs": 16},
        "16-plain": EWMA | {"num_envs": 4},
    },
    "staleness": {loss: STALE | {"staleness_loss": loss} for loss in ("decoupled", "behavior", "proximal")}
    | {"fresh": STALE | {"staleness": 0}},
}


def ddppo(seed: int) -> float:
    config = Config.from_preset("control", env_name="CartPole-v1", interacts_total=100_000, seed=seed)
    agent = DDPPO(config, 1024, num_sgd_iter=10, sgd_minibatch_size=128, standardize_fields={"advantages"})
    for _ in range(100_000 // 2048):
        agent.step()
    return agent.stats()["learner"]["EpRewMean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*EXPERIMENTS, "ddppo"])
    parser.add_argument("--out", type=Path, default=Path("runs"))
    args = parser.parse_args()
    scores = {"ddppo": list(map(ddppo, SEEDS))} if "ddppo" in args.names else {}
    for name in args.names:
        for variant, settings in EXPERIMENTS.get(name, {}).items():
            folders = {seed: args.out / name / f"{variant}-{seed}" for seed in SEEDS}
            runs = [train_fn(**settings, seed=seed, log_dir=folders[seed], resume=True) for seed in SEEDS]
            scores[f"{name}/{variant}"] = [run.stats["EpRewMean"] for run in runs]
    for name, values in scores.items() if MPI.COMM_WORLD.rank == 0 else ():
        each = ", ".join(f"{value:.2f}" for value in values)
        print(f"{name}: final EpRewMean {each}; mean {sum(values) / len(values):.2f}")


if __name__ == "__main__":
    main()
