"""V-trace, forward and backward on one thread: the fused form against plain torch and against TorchRL."""

import argparse
import functools
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import threshold

from ppg_mpi.ops.vtrace import vtrace_loss
from scripts.bench.common import alternate, report, timed

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
CPU_TARGETS = {(128, 128, 128): 12.0 if HAS_AVX512 else 9.0, (256, 64, 15): 20.0}
GAMMA = 0.99
LAMBDA = 1.0  # TorchRL has no lambda. With 1, all sides compute the same numbers, which is checked.
GPU_TARGET = 24.0  # What DI-hpc publishes.
ROUNDS = int(os.environ.get("ROUNDS", 15))
REPEATS = 10

Loss = Callable[..., Sequence[Tensor]]


def torchrl_loss(
    target_logits: Tensor,
    behaviour_logits: Tensor,
    action: Tensor,
    value: Tensor,
    reward: Tensor,
    done: Tensor,
) -> Sequence[Tensor]:
    """The plain form's losses around TorchRL's recursion."""
    from torchrl.objectives.value.functional import vtrace_advantage_estimate

    action, value, reward, done = (x.unsqueeze(-1) for x in (action, value, reward, done))
    log_probs = target_logits.log_softmax(-1)
    log_prob = log_probs.gather(-1, action)
    with torch.no_grad():
        behaviour_log_prob = behaviour_logits.log_softmax(-1).gather(-1, action)
        advantage, target = vtrace_advantage_estimate(
            GAMMA, log_prob, behaviour_log_prob, value[:-1], value[1:], reward, done, time_dim=0
        )
    entropy = -(log_probs.exp() * threshold(log_probs, -math.inf, 0)).sum(-1)
    return -(advantage * log_prob).mean(), (value[:-1] - target).square().mean(), entropy.mean()


def window(steps: int, batch: int, choices: int, device: str) -> dict[str, Tensor]:
    torch.manual_seed(0)
    with torch.device(device):
        return dict(
            target_logits=torch.randn(steps, batch, choices, requires_grad=True),
            behaviour_logits=torch.randn(steps, batch, choices),
            action=torch.randint(choices, (steps, batch)),
            value=torch.randn(steps + 1, batch, requires_grad=True),
            reward=torch.randn(steps, batch),
            done=torch.rand(steps, batch) < 0.01,
        )


def gradients(loss: Loss, inputs: dict[str, Tensor]) -> Sequence[Tensor]:
    policy_loss, value_loss, entropy_loss = loss(**inputs)
    total = policy_loss + 0.5 * value_loss - 0.01 * entropy_loss
    grads = torch.autograd.grad(total, [inputs["target_logits"], inputs["value"]])
    if total.is_cuda:
        torch.cuda.synchronize()
    return grads


def milliseconds(loss: Loss, inputs: dict[str, Tensor]) -> float:
    return 1e3 * timed(lambda: gradients(loss, inputs), REPEATS)


def measure(device: str = "cpu") -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    ours = functools.partial(vtrace_loss, gamma=GAMMA, lambda_=LAMBDA, kernel="fused")
    rivals: dict[str, Loss] = {"plain torch": functools.partial(ours, kernel="torch")}
    if importlib.util.find_spec("torchrl"):
        rivals["TorchRL"] = torchrl_loss
    else:
        print("TorchRL is not installed, so its rows are left out; the bench extra has it.", file=sys.stderr)

    rows = []
    for shape, cpu_target in CPU_TARGETS.items():
        target = cpu_target if device == "cpu" else GPU_TARGET
        inputs = window(*shape, device)
        # This also warms every side up.
        for name, rival in rivals.items():
            for got, expected in zip(gradients(ours, inputs), gradients(rival, inputs), strict=True):
                if not (got - expected).norm() <= 1e-5 * expected.norm():
                    raise RuntimeError(f"The fused form and {name} disagree at {shape}.")
        sides = {"ours": ours, **rivals}
        times = alternate(
            {name: functools.partial(milliseconds, sides[name], inputs) for name in sides}, ROUNDS
        )
        rows += [
            {
                "work": f"V-trace with backward, T x B x N = {' x '.join(map(str, shape))}, {device}",
                "against": name,
                "unit": "ms",
                "ours": times["ours"],
                "theirs": times[name],
                "speedup": times[name] / times["ours"],
                "target": target if name == "plain torch" else None,
                "peak_mb": None,
            }
            for name in rivals
        ]
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    chosen = parser.parse_args().device
    if chosen == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    report(functools.partial(measure, chosen))
