"""One update on 2 ranks, from gradients to new weights: MPISolver against DistributedDataParallel on gloo.

Both sides run the same model, optimiser and backward pass. That pass only hands over ready-made gradients,
since DistributedDataParallel does its work from inside it.
"""

import copy
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.solver import MPISolver
from ppg_mpi.parallel.world import World
from scripts.bench.common import alternate, job, peak_mb, report, timed


class HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.grads = grads
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad.detach() for grad in ctx.grads)  # Autograd keeps a fresh alias without copying.


class ReadyGradients(nn.Module):
    def __init__(self, model: nn.Module, rank: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(copy.deepcopy(model).parameters())
        torch.manual_seed(rank)
        self.grads = [torch.randn_like(weight) for weight in self.weights]

    def forward(self) -> Tensor:
        return HandOver.apply(self.grads, *self.weights)


def compare(model: nn.Module, world: World, repeats: int, target: float | None) -> dict[str, Any]:
    ours, theirs = ReadyGradients(model, world.rank), ReadyGradients(model, world.rank)
    solver = MPISolver(ours, torch.optim.Adam(ours.parameters(), fused=True), world)
    ddp = nn.parallel.DistributedDataParallel(theirs, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(theirs.parameters(), fused=True)

    def solver_step() -> None:
        ours().backward()
        solver.accumulate(512)
        solver.step()

    def ddp_step() -> None:
        ddp().backward()
        optimizer.step()
        optimizer.zero_grad()

    def milliseconds(step: Callable[[], None]) -> float:
        world.barrier()
        return 1000 * max(world.allgather(timed(step, repeats)))

    sides = {"ours": partial(milliseconds, solver_step), "theirs": partial(milliseconds, ddp_step)}
    alternate(sides, rounds=1)  # Buffers and buckets are made in the first steps.
    times = alternate(sides, rounds=15)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    return {
        "work": f"solver step with Adam, {sum(w.numel() for w in model.parameters()):,} weights, 2 ranks",
        "against": "DistributedDataParallel on gloo",
        "unit": "ms",
        **times,
        "speedup": times["theirs"] / times["ours"],
        "target": target,
        "peak_mb": peak_mb(),
    }


def on_each_rank(store_file: str) -> None:
    torch.set_num_threads(1)
    world = World(timeout=120)
    dist.init_process_group("gloo", f"file://{store_file}", rank=world.rank, world_size=world.size)
    mlp = nn.Sequential(nn.Linear(17, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 6))
    rows = [
        compare(PhasicValueModel(ImpalaEncoder, 15), world, repeats=12, target=2.5),
        compare(mlp, world, repeats=50, target=None),
    ]
    dist.destroy_process_group()
    world.close()
    if world.rank == 0:
        print(json.dumps(rows))


def measure() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        return job(2, "-m", "scripts.bench.solver", "--store", f"{folder}/store")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--store"]:
        on_each_rank(sys.argv[2])
    else:
        report(measure)
