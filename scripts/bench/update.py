"""The part of a Procgen update that more cores cannot shrink, against the release's. It needs git's history.

Each of 2 ranks has one worker, as on a cluster. An update is timed on 1 step and on 128, the minibatch of the
paper's run on 64 workers, and the fixed cost is where the line through both meets zero steps.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts import release
from scripts.bench.common import alternate, job, report

STEPS = 128


def milliseconds(steps: int, updates: int) -> float:
    from ppg_mpi import Config, Trainer

    sizes = {"num_envs": 1, "nstep": steps, "nminibatch": 1, "n_epoch_pi": updates, "n_epoch_vf": updates}
    trainer = Trainer(Config(**sizes, seed=0, threads=1, device="cpu", log_dir=None))
    rows = [trainer.step() for _ in range(4)][1:]
    return statistics.median(row["Time/policy"] + row["Time/communication"] for row in rows) * 1000 / updates


def measure() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        old = release.unpack(release.RELEASES[-1], Path(folder, "release"))
        if old is None:
            print("The release is not in git's history, so its row is left out.", file=sys.stderr)
            return []
        release.build(old)
        shutil.copy(__file__, old / "scripts" / "bench")
        shutil.copy(release.__file__, old / "scripts")

        def fixed_cost(tree: Path) -> float:
            one, many = job(2, "-m", "scripts.bench.update", "--here", cwd=tree)
            print(f"{tree.name}: {one:.1f} ms on 1 step, {many:.1f} ms on {STEPS}", file=sys.stderr)
            return one - (many - one) / (STEPS - 1)

        sides = {"ours": lambda: fixed_cost(release.ROOT), "theirs": lambda: fixed_cost(old)}
        times = alternate(sides, int(os.environ.get("ROUNDS", 3)))
    work = {
        "work": "fixed cost of a Procgen update, 2 ranks",
        "against": release.RELEASES[-1],
        "unit": "ms",
    }
    return [work | times | {"speedup": times["theirs"] / times["ours"], "target": 2}]


if __name__ == "__main__":
    if sys.argv[1:] == ["--here"]:
        times = [milliseconds(1, updates=32), milliseconds(STEPS, updates=2)]
        # In one write, or the two ranks' lines could run together.
        sys.stdout.write(json.dumps(times) + "\n")
    else:
        report(measure)
