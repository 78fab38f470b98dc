"""The steps of gpu_check.py that have no script of their own. Its arguments are STEP DEVICE SECONDS FOLDER.

With the device `cpu`, each is a rehearsal: the same code at a tiny size.
"""

import csv
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ppg_mpi import Config, Stop, Trainer, train_fn, vtrace_loss
from ppg_mpi.errors import RunStopped
from ppg_mpi.parallel.resources import usable_cores
from scripts.bench import batched_trainers, simulators, vtrace
from scripts.bench.batched_tasks import Joints
from scripts.bench.cycle import CYCLE

Row = dict[str, float]
ROOT = Path(__file__).parent.parent
STEPS = "Misc/InteractCount"
STARTING_SECONDS = 12  # Of a step's time, this much is left for starting Python, and for ending.
WARM_UP_ITERATIONS = 3  # By then the graphs are recorded, also those of `overlap`.
BENCHMARK = {"preset": "benchmark", "env_name": "starpilot"}
SIMULATOR = simulators.LARGE | {"num_envs": 4096, "compile": False}
TINY = {"num_envs": 4, "nstep": 8, "nminibatch": 2, "aux_mbsize": 2}


class Steps:
    def __init__(self, device: str, seconds: float, out: Path) -> None:
        self._device = device
        self._is_rehearsal = device == "cpu"
        self._seconds = 2 if self._is_rehearsal else max(1, seconds - STARTING_SECONDS)
        self._out = out

    def benchmark(self) -> None:
        """The preset with no flags: its speed, and its curve beside those from a CPU."""
        rows = self._train("benchmark", BENCHMARK)
        timed = rows[min(WARM_UP_ITERATIONS, len(rows) - 2) :]
        seconds = timed[-1]["now"] - timed[0]["now"]
        print(f"\n{(timed[-1][STEPS] - timed[0][STEPS]) / seconds:,.0f} steps/s; the goal is 50,000 or more")
        for name in (name for name in rows[0] if name.startswith("Time/")):
            print(f"{name}: {sum(row[name] for row in timed[1:]) / seconds:.0%}")
        print_curves(rows, sorted(ROOT.glob("docs/curves/benchmark-easy-run*/progress-starpilot.csv")), "CPU")

    def choices(self) -> None:
        """What the defaults of `kernel`, `precision`, `overlap` and `device` should be decided by."""
        variants = [{}, {"kernel": "fused"}, {"precision": "tf32"}, {"precision": "bf16"}, {"overlap": True}]
        work = [BENCHMARK | variant for variant in variants]
        for sizes in (64, 64), (512, 256, 128):
            work += [{"preset": "control", "hidden_sizes": sizes, "device": one} for one in self._devices()]
        self._print_speeds(work)

    def cores(self) -> None:
        counts = [count for count in (1, 2, 4, 8, 16) if count <= usable_cores()]
        self._print_speeds(
            [BENCHMARK | {"device": one, "threads": count} for one in self._devices() for count in counts]
        )

    def simulator(self) -> None:
        settings = self._sized(SIMULATOR)
        speeds = {}
        for name in ("ours", "rsl_rl"):
            with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
                trainer = getattr(batched_trainers, name)
                speeds[name] = batched_trainers.speed(trainer, settings, self._seconds / 6)
            print(f"{name}: {speeds[name]:,.0f} steps/s")
        print(f"{speeds['ours'] / speeds['rsl_rl']:.2f}x rsl_rl; the goal is 2x")

    def profiles(self) -> None:
        """Of one iteration of each kind of work, after its graphs have been recorded."""
        simulator = {name: value for name, value in SIMULATOR.items() if name != "task"}
        simulator["num_envs"] //= simulator["workers"]
        work = {"benchmark": (BENCHMARK, None), "cycle": (CYCLE, None), "simulator": (simulator, Joints)}
        for name, (settings, make_envs) in work.items():
            with self._trainer(self._sized(settings), vec_env_fn=make_envs) as trainer:
                self._print_profile(name, trainer.step)
        loss = partial(vtrace_loss, kernel="fused")
        self._print_profile(
            "V-trace", partial(vtrace.gradients, loss, vtrace.window(128, 128, 128, self._device))
        )

    def paper(self) -> None:
        """`ppg` on bigfish, through two auxiliary phases. PUBLISHED names a folder with the authors' runs."""
        settings = {"preset": "ppg", "env_name": "bigfish"}
        # The rate is constant, so these are the first steps of the paper's run.
        rows = self._train("paper", settings, iterations=5 if self._is_rehearsal else 2 * 32 + 2)
        print(f"\n{rows[-1][STEPS] / rows[-1]['Misc/TimeElapsed']:,.0f} steps/s over {len(rows)} iterations")
        folder = Path(os.environ.get("PUBLISHED", ROOT / "results"))
        published = sorted(folder.glob("ppg-run*/progress-bigfish.csv"))
        if not published:
            print(f"The authors' curves are not in {folder}, so they are left out.")
        print_curves(rows, published, "published")

    def _devices(self) -> list[str]:
        return list(dict.fromkeys([self._device, "cpu"]))

    def _sized(self, settings: dict[str, Any]) -> dict[str, Any]:
        """On the device that is being checked."""
        return settings | {"device": self._device} | (TINY if self._is_rehearsal else {})

    def _trainer(self, settings: dict[str, Any], **functions: Any) -> Trainer:
        settings = settings | {"seed": 0, "log_dir": None, "interacts_total": 10**9}
        return Trainer(Config.from_preset(settings.pop("preset", None), **settings), **functions)

    def _train(self, name: str, settings: dict[str, Any], iterations: float = float("inf")) -> list[Row]:
        """Until the time is up. The rows also go to NAME.csv, as they come."""
        rows: list[Row] = []
        deadline = time.perf_counter() + self._seconds
        sizes = TINY | {"n_pi": 2, "n_aux_epochs": int(name == "paper")} if self._is_rehearsal else {}
        with (self._out / f"{name}.csv").open("w", buffering=1) as file:
            writer = csv.writer(file)

            def note(row: Row) -> None:
                writer.writerows([row.values()] if rows else [row.keys(), row.values()])
                rows.append(row | {"now": time.perf_counter()})
                if len(rows) >= iterations or (rows[-1]["now"] > deadline and len(rows) > 4):
                    raise Stop

            # Without a rehearsal, `auto` must find the GPU by itself.
            device = "cpu" if self._is_rehearsal else "auto"
            with suppress(RunStopped):  # The time limit may fall within an auxiliary phase.
                train_fn(**settings, **sizes, seed=0, device=device, log_dir=None, callback=note)
        return rows

    def _print_speeds(self, work: list[dict[str, Any]]) -> None:
        for settings in work:
            with self._trainer(self._sized(settings) | settings) as trainer:
                for _ in range(WARM_UP_ITERATIONS):
                    trainer.step()
                start = time.perf_counter()
                before = trainer.interacts
                while time.perf_counter() - start < self._seconds / len(work) / 3:  # Starting takes the rest.
                    trainer.step()
                speed = (trainer.interacts - before) / (time.perf_counter() - start)
            print(f"{speed:>10,.0f} steps/s:", *(f"{name}={value}" for name, value in settings.items()))

    def _print_profile(self, name: str, work: Callable[[], object]) -> None:
        for _ in range(1 if self._is_rehearsal else WARM_UP_ITERATIONS):
            work()
        activities = {"self_cpu_time_total": ProfilerActivity.CPU}
        if not self._is_rehearsal:
            activities["self_device_time_total"] = ProfilerActivity.CUDA
        with profile(activities=list(activities.values())) as profiler:
            start = time.perf_counter()
            work()
            seconds = time.perf_counter() - start
        print(f"\n### {name}: {1000 * seconds:,.1f} ms under the profiler\n")
        for column in activities:
            print(profiler.key_averages().table(sort_by=column, row_limit=15))


def print_curves(rows: list[Row], others: list[Path], label: str) -> None:
    """The mean return in each eighth of the run, beside that of other runs over the same steps."""
    curves = [[(row[STEPS], row["EpRewMean"]) for row in rows]]
    for path in others:
        with path.open() as file:
            # The authors' files have no column of steps, and a row for each iteration.
            numbered = enumerate(csv.DictReader(file), 1)
            curves.append(
                [(float(row.get(STEPS, 65536 * n)), float(row["EpRewMean"])) for n, row in numbered]
            )
    print(f"\n| steps | here |{f' {label} |' * len(others)}")
    eighth = rows[-1][STEPS] / 8
    for end in range(1, 9):
        windows = ([score for steps, score in curve if end - 1 < steps / eighth <= end] for curve in curves)
        means = (f"{statistics.fmean(scores):.2f}" if scores else "" for scores in windows)
        print(f"| {end * eighth:,.0f} | {' | '.join(means)} |")


if __name__ == "__main__":
    step, device, seconds, folder = sys.argv[1:]
    torch.set_num_threads(1)
    getattr(Steps(device, float(seconds), Path(folder)), step)()
