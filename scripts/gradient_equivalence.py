"""The whole batch, gradient accumulation and N ranks give the same gradient.

    mpirun -np 3 python scripts/gradient_equivalence.py

Prints each way's largest error against the whole batch, relative to the tensor that it is in.
"""

import sys
from collections.abc import Callable

import torch
from mpi4py import MPI
from torch import Tensor, nn

from ppg_mpi import MPISolver

PARTS = [slice(0, 3), slice(3, 14), slice(14, 19), slice(19, 32)]  # Uneven, so a plain mean would be wrong.
TOLERANCE = 1e-4
Loss = Callable[[slice], Tensor]


def problems() -> dict[str, tuple[nn.Module, Loss]]:
    """Models, each with a mean loss over some of 32 samples. The seed makes them the same on every rank."""
    torch.manual_seed(0)
    line = nn.Linear(10, 1)
    x = torch.randn(32, 10)
    y = torch.randn(32, 1)
    actor_critic = nn.Sequential(  # Six logits and a value.
        *(nn.Conv2d(4, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 9 * 9, 256), nn.ReLU(), nn.Linear(256, 7)),
    )
    frames = torch.rand(32, 4, 84, 84)
    action = torch.randint(6, (32,))
    advantage, target = torch.randn(2, 32)

    def squared_error(part: slice) -> Tensor:
        return (line(x[part]) - y[part]).square().mean()

    def policy_loss(part: slice) -> Tensor:
        policy = torch.distributions.Categorical(logits=actor_critic(frames[part])[:, :6])
        return -(policy.log_prob(action[part]) * advantage[part]).mean()

    def value_loss(part: slice) -> Tensor:
        return (actor_critic(frames[part])[:, 6] - target[part]).square().mean()

    return {
        "squared error": (line, squared_error),
        "policy loss": (actor_critic, policy_loss),
        "value loss": (actor_critic, value_loss),
    }


def error_of_solver(model: nn.Module, loss: Loss, comm: MPI.Intracomm) -> float:
    weights = list(model.parameters())
    whole = torch.autograd.grad(loss(slice(None)), weights)

    seen: list[Tensor] = []
    optimizer = torch.optim.SGD(weights, lr=0)
    optimizer.register_step_pre_hook(lambda *_: seen.extend(weight.grad.clone() for weight in weights))
    solver = MPISolver(model, optimizer, comm)
    for part in PARTS[comm.rank :: comm.size]:
        loss(part).backward()
        solver.accumulate(part.stop - part.start)
    solver.step()
    # Whole tensors, not their sums: a softmax head's gradient sums to zero, right or wrong.
    return max(float((a - b).abs().max() / b.abs().max()) for a, b in zip(seen, whole, strict=True))


def main() -> int:
    torch.set_num_threads(1)
    ways = [MPI.COMM_SELF, MPI.COMM_WORLD]
    errors = {
        name: [error_of_solver(*problem, comm) for comm in ways] for name, problem in problems().items()
    }
    if MPI.COMM_WORLD.rank == 0:
        print(f"{'':14}{'accumulated':>12}{f'{MPI.COMM_WORLD.size} ranks':>12}")
        for name, (accumulated, spread) in errors.items():
            print(f"{name:14}{accumulated:12.1e}{spread:12.1e}")
    return 0 if all(error < TOLERANCE for pair in errors.values() for error in pair) else 1


if __name__ == "__main__":
    sys.exit(main())
