"""What an update sends between two hosts, and how long it takes over a slow link.

The hosts are the tests' network namespaces, so this needs root and the dev extra. Eight workers share the
ranks, and each has a gradient of the paper's 1.25M weights.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from scripts.bench.common import report

WEIGHTS = 1_250_000
WORKERS = 8
UPDATES = 5
RATE = "100mbit"


def on_each_rank(link: str) -> None:
    import psutil
    import torch

    from ppg_mpi import MPISolver
    from ppg_mpi.parallel.world import World

    torch.set_num_threads(1)
    world = World(timeout=300)
    model = torch.nn.ParameterList([torch.zeros(WEIGHTS)])
    solver = MPISolver(model, torch.optim.SGD(model.parameters()), world, check_sync_iters=0)
    marks = []
    for _ in range(1 + UPDATES):  # The first one opens the connections.
        for worker in range(world.rank, WORKERS, world.size):
            model[0].grad = torch.full((WEIGHTS,), float(worker))
            solver.accumulate(1)
        solver.step()
        counters = psutil.net_io_counters(pernic=True)[link]
        marks.append((counters.bytes_sent + counters.bytes_recv, time.perf_counter()))
    world.close()
    if world.rank == 0:
        (bytes_before, start) = marks[0]
        (bytes_after, end) = marks[-1]
        print(
            json.dumps(
                {"kB": (bytes_after - bytes_before) / 1e3 / UPDATES, "ms": (end - start) * 1e3 / UPDATES}
            )
        )


def measure() -> list[dict[str, Any]]:
    from tests.parallel.two_hosts import LINK, two_hosts

    with tempfile.TemporaryDirectory() as folder, two_hosts(Path(folder)) as hosts:
        hosts.limit_rate(RATE)
        many, one = (
            json.loads(hosts.run("-m", "scripts.bench.hosts", "--link", LINK, ranks_each=ranks).stdout)
            for ranks in (WORKERS // 2, 1)
        )
    work = {
        "work": f"an update on 2 hosts of {WORKERS // 2} ranks, at {RATE}/s",
        "against": "2 hosts of 1 rank",
    }
    return [
        work | {"unit": unit, "ours": many[unit], "theirs": one[unit], "speedup": one[unit] / many[unit]}
        for unit in many
    ]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--link"]:
        on_each_rank(sys.argv[2])
    else:
        report(measure)
