"""`ppg-mpi doctor`: check in seconds for set-up problems that would otherwise end a queued job."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppg_mpi.errors import InputError
from ppg_mpi.parallel.failure import end_job_on_failure
from ppg_mpi.parallel.launcher import is_first_process, start_mpi
from ppg_mpi.parallel.resources import cores_per_rank, memory_per_rank, pick_device
from ppg_mpi.parallel.world import World

USAGE = """usage: [mpirun -np N] ppg-mpi doctor

Checks MPI, cores, GPUs, the native kernel and Procgen. Start it in the way that you start training.
The exit status is 1 if a check fails."""
OK = "ok"
WARN = "warn"
FAIL = "FAIL"
PROBE_SECONDS = 120
GRADIENT_SIZE = 1_250_000  # GRADIENT_SIZE is about the number of weights in the PPG paper's model.
KERNEL_FIX = "Install ppg_mpi again on this kind of host, or train with --kernel torch."
PROCGEN_FIX = "Reinstall the Procgen package with pip install --force-reinstall."


class Finding(NamedTuple):
    """The result of one check: a verdict of OK, WARN or FAIL, and the text to print."""

    verdict: str
    text: str


def main(argv: list[str]) -> int:
    """Run `ppg-mpi doctor`, and return 1 if a check failed, or else 0."""
    if argv in (["-h"], ["--help"]):
        if is_first_process():
            print(USAGE)
        return 0
    if argv:
        raise InputError(f"doctor takes no arguments, but got {' '.join(argv)}.")
    try:
        world = World(timeout=2 * PROBE_SECONDS)
    except InputError as error:
        if is_first_process():
            _show("MPI", [Finding(FAIL, str(error))])
        return 1

    checks: dict[str, Callable[[World], Finding | None]] = {
        "MPI": _launcher,
        "Allreduce": _allreduce,
        "cores": _cores,
        "GPU": _gpu,
        "kernel": lambda world: _in_child(world, "_kernel", KERNEL_FIX),
        "Procgen": lambda world: _in_child(world, "_procgen", PROCGEN_FIX),
    }
    failed = False
    with end_job_on_failure(world):
        for topic, check in checks.items():
            findings = world.allgather(check(world))
            failed |= any(finding and finding.verdict == FAIL for finding in findings)
            if world.rank == 0:
                _show(topic, findings)
    world.close()
    return int(failed)


def _show(topic: str, findings: list[Finding | None]) -> None:
    """Print each different finding once, with its ranks if they do not all agree."""
    different = [finding for finding in dict.fromkeys(findings) if finding]
    for finding in different:
        ranks = ", ".join(str(rank) for rank, own in enumerate(findings) if own == finding)
        whose = f"rank {ranks}: " if len(different) > 1 else ""
        print(
            f"{finding.verdict:6}{topic:11}{whose}{finding.text}".replace("\n", "\n" + " " * 17), flush=True
        )


def _launcher(world: World) -> Finding:
    vendor, version = start_mpi().get_vendor()
    hosts = len(set(world.allgather(socket.gethostname())))
    text = f"{vendor} {'.'.join(map(str, version))}, {_many(world.size, 'rank')} on {_many(hosts, 'host')}"
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if world.size == 1 and tasks != "1":
        return Finding(
            WARN,
            f"{text}, but srun started {tasks} tasks. If they should be one job, use srun --mpi=pmi2 with "
            "MPICH or --mpi=pmix with Open MPI, or set MPI4PY_LIBMPI to the cluster's libmpi.so.",
        )
    return Finding(OK, text)


def _allreduce(world: World) -> Finding:
    expected = np.arange(float(GRADIENT_SIZE)) * sum(range(1, world.size + 1))
    seconds = []
    right = True
    for _ in range(3):
        values = np.arange(float(GRADIENT_SIZE)) * (world.rank + 1)
        world.barrier()
        start = time.perf_counter()
        world.sum_in_place(values)
        seconds.append(time.perf_counter() - start)
        right &= np.array_equal(values, expected)
    slowest = max(world.allgather(min(seconds)))
    if not right:
        return Finding(FAIL, "The sum is wrong. Set MPI4PY_LIBMPI to another MPI, and use that one's mpirun.")
    if world.size == 1:
        return Finding(OK, "nothing to send with one rank; to try it: mpirun -np 2 ppg-mpi doctor")
    return Finding(OK, f"{GRADIENT_SIZE:,} float64 numbers in {1000 * slowest:.1f} ms")


def _cores(world: World) -> Finding:
    cores = cores_per_rank(world)
    memory = min(world.allgather(memory_per_rank(world)))
    text = f"{_many(cores, 'core')} a rank; {memory / 1e9:.1f} GB free a rank"
    on_host = os.cpu_count() or 1
    if world.local_size > on_host:
        return Finding(WARN, f"{text}. {world.local_size} ranks share {_many(on_host, 'core')}: start fewer.")
    if 4 * cores * world.local_size <= on_host:
        return Finding(
            WARN,
            f"{text}. Most of the host's {on_host} cores go unused. If they are yours, start more ranks, "
            "or use mpirun --bind-to none or srun --cpus-per-task.",
        )
    return Finding(OK, text)


def _gpu(world: World) -> Finding:
    import torch

    try:
        device = pick_device("auto", world)
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        return Finding(FAIL, f"{error}\nInstall a torch built for this GPU and driver, or use --device cpu.")
    if device.type == "cuda":
        return Finding(OK, f"{torch.cuda.get_device_name(device)} as {device}")
    if os.path.exists("/dev/nvidiactl"):
        return Finding(
            WARN,
            f"The host has an NVIDIA driver, but torch {torch.__version__} finds no GPU. Install a CUDA "
            "build of torch that suits the driver, and check CUDA_VISIBLE_DEVICES.",
        )
    return Finding(OK, f"none for torch {torch.__version__}, so training runs on the CPU")


def _in_child(world: World, probe: str, fix: str) -> Finding | None:
    """Run the function named `probe` once on each host, in a child process, since its C code may crash."""
    if world.local_rank:
        return None
    # The probe prints its result on a new line with NUL separators, to tell it from the libraries' output.
    code = f"from ppg_mpi.cli import doctor; print(); print(*doctor.{probe}(), sep='\\0')"
    try:
        child = subprocess.run(
            [sys.executable, "-c", code],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Finding(FAIL, f"No answer in {PROBE_SECONDS} s. {fix}")
    before, answered, text = child.stdout.rpartition("\0")
    if answered and child.returncode == 0:
        return Finding(before.splitlines()[-1], text.strip())
    how = signal.strsignal(-child.returncode) if child.returncode < 0 else f"status {child.returncode}"
    last_words = (child.stderr.strip() or child.stdout.strip()).splitlines()[-1:]
    return Finding(FAIL, f"The check's process exited ({': '.join([str(how), *last_words])}). {fix}")


def _kernel() -> Finding:
    import torch

    from ppg_mpi.kernels import library
    from ppg_mpi.models.impala import ImpalaEncoder

    if reason := library.why_unavailable():
        return Finding(WARN, f"Training on CPUs takes the slower torch path: {reason}.")
    try:
        instruction_set = library.instruction_set()
    except InputError as error:
        return Finding(FAIL, str(error))
    outputs = []
    for kernel in ("fused", "torch"):
        torch.manual_seed(0)
        outputs.append(ImpalaEncoder(kernel=kernel)(torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)))
    if not torch.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-3):
        return Finding(FAIL, f"On {instruction_set} it disagrees with torch. {KERNEL_FIX}")
    return Finding(OK, f"runs on {instruction_set}, and agrees with torch")


def _procgen() -> Finding:
    from ppg_mpi.envs import make_envs
    from ppg_mpi.envs.procgen_packages import procgen_package

    try:
        make_envs("coinrun", num_envs=1, seed=0).step(np.zeros(1, np.int64))
    except InputError as error:
        return Finding(FAIL, str(error))
    return Finding(OK, f"{' '.join(procgen_package() or ['envpool'])} plays coinrun")


def _many(count: int, thing: str) -> str:
    return f"{count} {thing}{'' if count == 1 else 's'}"
