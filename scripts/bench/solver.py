"""One update on 2 ranks, from gradients to new weights: MPISolver against DistributedDataParallel on gloo.

Both sides run the same model, optimiser and backward pass. That pass only hands over ready-made gradients,
since DistributedDataParallel does its work from inside it. Further rows show what SOAP gains from sharing.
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

from ppg_mpi import Config
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.models.build import build_model
from ppg_mpi.models.impala import ImpalaEncoder
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.parallel.solver import MPISolver
from ppg_mpi.parallel.world import World
from ppg_mpi.training.soap import REFRESH_UPDATES, Soap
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


def milliseconds(step: Callable[[], None], world: World, repeats: int) -> float:
    world.barrier()
    return 1000 * max(world.allgather(timed(step, repeats)))


def compare(
    model: nn.Module, world: World, repeats: int, target: float | None, share: bool
) -> dict[str, Any]:
    ours = ReadyGradients(model, world.rank)
    theirs = ReadyGradients(model, world.rank)
    solver = MPISolver(ours, torch.optim.Adam(ours.parameters(), fused=True), world, share_step=share)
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

    steps = {"ours": solver_step, "theirs": ddp_step}
    sides = {name: partial(milliseconds, step, world, repeats) for name, step in steps.items()}
    alternate(sides, rounds=1)  # Buffers and buckets are made in the first steps.
    times = alternate(sides, rounds=15)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    return {
        "work": f"solver step with Adam, {sum(w.numel() for w in model.parameters()):,} weights, 2 ranks"
        + ", share_step" * share,
        "against": "DistributedDataParallel on gloo",
        "unit": "ms",
        **times,
        "speedup": times["theirs"] / times["ours"],
        "target": target,
        "peak_mb": peak_mb(),
    }


def soap_models() -> dict[str, nn.Module]:
    """About those of the presets that use SOAP."""
    frames = ObservationSpec("image", (64, 64, 3), "uint8")
    vector = ObservationSpec("vector", (197,), "float32")
    choices = ActionSpec("discrete", (15,))
    joints = ActionSpec("box", (28,))
    spaces = {"rapid": (frames, choices), "mimic": (vector, joints)}
    return {name: build_model(Config.from_preset(name), *pair) for name, pair in spaces.items()}


def soap_sharing(preset: str, model: nn.Module, world: World) -> dict[str, Any]:
    def side(shares: bool) -> Callable[[], float]:
        own = ReadyGradients(model, world.rank)
        soap = Soap(dict(own.named_parameters()), 1e-3, (0.9, 0.99), 1e-8)
        soap.shares_its_step = shares
        solver = MPISolver(own, soap, world)
        return partial(milliseconds, lambda: solver.update(own.grads), world, REFRESH_UPDATES)

    sides = {"ours": side(True), "theirs": side(False)}
    alternate(sides, rounds=1)
    times = alternate(sides, rounds=7)
    work = {
        "work": f"solver step with SOAP, --preset {preset}, 2 ranks",
        "against": "each rank taking the whole step",
    }
    return work | times | {"unit": "ms", "speedup": times["theirs"] / times["ours"]}


def on_each_rank(store_file: str) -> None:
    torch.set_num_threads(1)
    world = World(timeout=120)
    dist.init_process_group("gloo", f"file://{store_file}", rank=world.rank, world_size=world.size)
    mlp = nn.Sequential(nn.Linear(17, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 6))
    rows = [
        *(compare(PhasicValueModel(ImpalaEncoder, 15), world, 12, 3, share) for share in (False, True)),
        compare(mlp, world, repeats=50, target=None, share=False),
        *(soap_sharing(name, model, world) for name, model in soap_models().items()),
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
