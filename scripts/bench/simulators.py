"""PPO on batched environments against rsl_rl, PufferLib and our last release, on 2 cores.

All get the same environment, networks, batch and epochs. PARTS, such as "small solved", picks some parts.
"""

import json
import os
import statistics
import sys
from importlib.util import find_spec
from typing import Any

from scripts import release
from scripts.bench.common import alternate, job, report

Row = dict[str, Any]
SHARED = {
    "preset": "control",
    "lr_decay": False,
    "normalize_obs": False,
    "normalize_reward": False,
    "adam_eps": 1e-8,
    "lr": 1e-3,
}
SHARED |= {
    "workers": 2,
    "num_envs": 4096,
    "nstep": 24,
    "nminibatch": 4,
    "seed": 0,
    "threads": 1,
    "device": "cpu",
}
# rsl_rl's defaults.
SMALL = SHARED | {"task": "joints", "hidden_sizes": [64, 64], "activation": "elu", "lr_schedule": "adaptive"}
SMALL |= {
    "n_epoch_pi": 5,
    "n_epoch_vf": 5,
    "entcoef": 0.01,
    "vfcoef": 1,
    "clip_value": 0.2,
    "max_grad_norm": 1,
}
LARGE = SMALL | {"hidden_sizes": [512, 256, 128], "num_envs": 1024}
# One epoch is PufferLib's default. The release has a kernel for tanh, and none for ELU.
NATIVE = SHARED | {"task": "cartpole", "hidden_sizes": [64, 64], "activation": "tanh", "nstep": 32}
NATIVE |= {"n_epoch_pi": 1, "n_epoch_vf": 1}
SECONDS = 2  # of timed iterations for each side
# The mean reward of an iteration's steps.
SOLVED = -0.005
MOST_ITERATIONS = 80
RIVALS = {"rsl_rl": "rsl_rl", "pufferlib": "PufferLib"}
EAGER, COMPILED, ONE_THREAD = ({"threads": n, "compile": on} for n, on in [(2, False), (2, True), (1, False)])


def run(trainer: str, **work: Any) -> dict[str, Any]:
    ranks = 2 if trainer == "ours" else 1
    return job(ranks, "-m", "scripts.bench.batched_trainers", trainer, json.dumps(work), cwd=release.ROOT)


def is_installed(rival: str) -> bool:
    if not find_spec(rival):
        print(
            f"{RIVALS[rival]} is not installed, so its rows are left out. See docs/benchmarks.md.",
            file=sys.stderr,
        )
    return bool(find_spec(rival))


def last_release() -> str:
    """The folder that RELEASE names; or else a copy from git's history, which is built once."""
    folder = release.ROOT / "build" / release.RELEASES[-1]
    if "RELEASE" not in os.environ and not folder.exists():
        release.build(release.unpack(release.RELEASES[-1], folder) or sys.exit("Fetch git's whole history."))
    return os.path.abspath(os.environ.get("RELEASE", folder))


def speeds(work: str, settings: Row, goals: dict[str, float | None], variants: list[Row]) -> list[Row]:
    """A row for each side in `goals`. A rival's figure is that of the fastest of its `variants`."""
    labels = {"release": f"release {release.RELEASES[-1]}"}
    peaks = {}

    def speed_of(side: str) -> float:
        runs = [settings | variant for variant in variants] if side in RIVALS else [settings]
        tree = {"tree": last_release()} if side == "release" else {}
        measured = run(side if side in RIVALS else "ours", runs=runs, seconds=SECONDS, **tree)
        results = measured["results"]
        peaks[side] = measured["peak_mb"]
        print(f"{work}, {side}: {', '.join(f'{one:,.0f}' for one in results)} steps/s", file=sys.stderr)
        if side in RIVALS:
            best = runs[results.index(max(results))]
            labels[side] = f"{RIVALS[side]}, {best['threads']} thread(s)" + ", compiled" * best["compile"]
        return max(results)

    others = [side for side in goals if side not in RIVALS or is_installed(side)]
    sides = {side: lambda side=side: speed_of(side) for side in ["ours", *others]}
    speed = alternate(sides, int(os.environ.get("ROUNDS", 1)))
    return [
        {
            "work": work,
            "against": labels[side],
            "unit": "steps/s",
            "ours": speed["ours"],
            "theirs": speed[side],
        }
        | {"speedup": speed["ours"] / speed[side], "target": goals[side], "peak_mb": peaks["ours"]}
        for side in others
    ]


def solved() -> list[Row]:
    """From making the trainer, over 3 seeds."""
    if not is_installed("rsl_rl"):
        return []
    results = {}
    for side, variant in {"ours": {}, "rsl_rl": EAGER}.items():
        runs = [SMALL | variant | {"num_envs": 1024, "seed": seed} for seed in range(3)]
        results[side] = run(side, runs=runs, goal=SOLVED, most=MOST_ITERATIONS)["results"]
        print(f"to a reward of {SOLVED}, {side}: {results[side]}", file=sys.stderr)
    missed = [side for side, runs in results.items() for one in runs if one["reward"] < SOLVED]
    work = f"joints to a reward of {SOLVED}, median of 3 seeds" + "".join(
        f"; UNSOLVED by {side}" for side in missed
    )
    rows = []
    for name, unit in {"seconds": "s", "steps": "steps"}.items():
        ours, theirs = (statistics.median(one[name] for one in runs) for runs in results.values())
        row = {"work": work, "against": "rsl_rl, 2 threads", "unit": unit, "ours": ours, "theirs": theirs}
        rows.append(row | {"speedup": theirs / ours})
    return rows


def measure() -> list[Row]:
    every = [EAGER, COMPILED, ONE_THREAD]
    wide = [EAGER, COMPILED]
    parts = {
        "small": lambda: speeds("joints, 64-64", SMALL, {"rsl_rl": 3, "pufferlib": None}, every),
        "large": lambda: speeds("joints, 512-256-128", LARGE, {"rsl_rl": 1.5, "pufferlib": None}, wide),
        "native": lambda: speeds("batched CartPole, tanh", NATIVE, {"release": 2, "pufferlib": None}, every),
        "elu": lambda: speeds("batched CartPole, ELU", NATIVE | {"activation": "elu"}, {"release": 2}, []),
        "solved": solved,
    }
    return [row for name in os.environ.get("PARTS", " ".join(parts)).split() for row in parts[name]()]


if __name__ == "__main__":
    report(measure)
