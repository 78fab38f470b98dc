"""This tree's speed against the last release's, on 2 ranks. It needs git's history.

A shared host's speed drifts within seconds. So both jobs stay alive, and take turns of about one iteration.
PARTS, such as "cycle CartPole", picks some of the work, and RELEASE names a built copy of the release.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

from scripts import release
from scripts.bench import recurrent, simulators, small
from scripts.bench.common import report
from scripts.bench.cycle import CYCLE

RANKS = 2
BATCHED = {"num_envs": 2048}
# The settings, the iterations in a turn, and the number of turns.
WORK: dict[str, tuple[dict[str, Any], int, int]] = {
    "starpilot": ({"preset": "benchmark", "env_name": "starpilot"}, 5, 8),  # SOAP repeats itself after five.
    "dodgeball": ({"preset": "benchmark", "env_name": "dodgeball"}, 5, 8),
    "cycle": (CYCLE, 1, 2),
    "CartPole": (small.CARTPOLE, 2, 60),
    "HalfCheetah": (small.CHEETAH, 1, 60),
    "recurrent": (recurrent.SETTINGS, 1, 12),
    "mimic": ({"preset": "mimic"}, 1, 25),
    "joints": (simulators.SMALL | BATCHED, 1, 16),
    "batched_CartPole": (simulators.NATIVE | BATCHED, 1, 60),
}


def start(tree: Path, settings: dict[str, Any], stack: ExitStack) -> list[Connection]:
    """Start a job on the package in `tree`, and return a connection to each of its ranks."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    listener = stack.enter_context(Listener(f"{folder}/socket", backlog=RANKS))
    script = Path(__file__).with_name("in_turns.py")
    command = ["mpirun", "-np", str(RANKS), sys.executable, script, listener.address, json.dumps(settings)]
    stack.enter_context(subprocess.Popen(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}))
    return [stack.enter_context(listener.accept()) for _ in range(RANKS)]


def seconds_of_a_turn(ranks: list[Connection], iterations: int) -> float:
    for rank in ranks:
        rank.send(iterations)
    return max(rank.recv() for rank in ranks)


def measure() -> list[dict[str, Any]]:
    trees = {"ours": release.ROOT.resolve(), "theirs": Path(simulators.last_release())}
    rows = []
    for name in os.environ.get("PARTS", " ".join(WORK)).split():
        settings, iterations, turns = WORK[name]
        times: dict[str, list[float]] = {side: [] for side in trees}
        with ExitStack() as stack:
            jobs = {side: start(tree, settings, stack) for side, tree in trees.items()}
            for job in jobs.values():
                seconds_of_a_turn(job, 1)  # The first iteration allocates.
            for turn in range(turns):
                for side in sorted(jobs, reverse=turn % 2 == 1):
                    times[side].append(seconds_of_a_turn(jobs[side], iterations))
        ratios = [theirs / ours for ours, theirs in zip(times["ours"], times["theirs"], strict=True)]
        each = {side: 1000 * statistics.median(own) / iterations for side, own in times.items()}
        about = {"work": name, "against": release.RELEASES[-1], "unit": "ms"}
        rows.append(about | each | {"speedup": statistics.median(ratios)})
    return rows


if __name__ == "__main__":
    report(measure)
