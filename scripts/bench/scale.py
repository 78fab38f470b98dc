"""Whether a step costs the same with ten times the environments, or ten times the iterations."""

from typing import Any

from scripts.bench.common import compare, report, training

SMALL = {
    "workers": 2,
    "threads": 1,
    "num_envs": 16,
    "nstep": 16,
    "nminibatch": 1,
    "n_pi": 1,
    "n_aux_epochs": 1,
}


def measure() -> list[dict[str, Any]]:
    # The minibatches keep their size, and the first of the iterations is not timed.
    def run(envs: int, iterations: int) -> Any:
        sizes = {"num_envs": 16 * envs, "nminibatch": envs, "interacts_total": 512 * envs * (iterations + 1)}
        return training(2, **SMALL | sizes, aux_mbsize=16)

    base = "16 environments a worker, 3 iterations"
    larger = {"160 environments a worker": run(10, 3), "30 iterations": run(1, 30)}
    return compare({base: run(1, 3)} | larger, [(name, base, None) for name in larger])


if __name__ == "__main__":
    report(measure)
