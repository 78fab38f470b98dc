"""Finds each rank's share of its host's cores, memory and GPUs."""

import math
import os
import resource
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from ppg_mpi.errors import InputError
from ppg_mpi.parallel.world import World

if TYPE_CHECKING:
    import torch

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# For cgroup v2 and then v1: the file with the memory limit, the file with the usage, and the keys of
# memory.stat that count page cache, which the kernel can reclaim.
MEMORY_FILES = [
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
]


def cores_per_rank(world: World) -> int:
    """Return this rank's share of its host's cores, at least 1. All ranks must call this together."""
    own = _own_cores()
    masks = world.allgather(own)
    users = Counter(core for rank in world.local_ranks for core in masks[rank])
    share = min(sum(1 / users[core] for core in own), _share(world, _cpu_quotas()))
    return max(1, math.floor(share + 1e-6))


def memory_per_rank(world: World) -> int:
    """Return this rank's share of its host's free memory, in bytes. All ranks must call this together."""
    return max(0, int(_share(world, _memory_headroom(len(world.local_ranks)))))


def gpu_memory_per_rank(device: "torch.device", world: World) -> int:
    """Return this rank's share of its GPU's free memory, in bytes, or 0 if `device` is a CPU."""
    import torch

    if device.type != "cuda":
        return 0
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free // math.ceil(world.local_size / torch.cuda.device_count()) + cached


def usable_cores() -> int:
    """Return how many cores this process and its children may use."""
    return max(1, int(min([len(_own_cores()), *_cpu_quotas().values()])))


def free_memory() -> int:
    """Return how many bytes this process and its children can still allocate."""
    return max(0, int(min(_memory_headroom(1).values())))


def pick_device(name: str, world: World) -> "torch.device":
    """Return the device for "auto", "cpu" or "cuda". A host's GPUs are assigned to its ranks round-robin."""
    import torch

    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"device must be auto, cpu or cuda; got {name!r}.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build"
        raise InputError(
            f"device is cuda, but torch {torch.__version__} finds no GPU on rank {world.rank}: "
            f"{cause}, or use --device cpu."
        )
    device = torch.device("cuda", world.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _own_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _share(world: World, limits: dict[str, float]) -> float:
    """Divide each named limit among the local ranks that it applies to, and return the smallest share."""
    names = world.allgather(list(limits))
    users = Counter(name for rank in world.local_ranks for name in names[rank])
    return min((limit / users[name] for name, limit in limits.items()), default=math.inf)


def _cpu_quotas() -> dict[str, float]:
    quotas: dict[str, float] = {}
    if cores := _slurm_cores():
        quotas["Slurm"] = cores
    for folder in _cgroups("cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():  # A cgroup without a quota shows "max" or -1.
            quotas[str(folder)] = int(words[0]) / int(words[1])
    return quotas


def _slurm_cores() -> int:
    """Return the cores that Slurm gave the job on this host, or 0. Without cgroups, nothing enforces them."""
    return _slurm_number("SLURM_CPUS_ON_NODE") or _slurm_number("SLURM_CPUS_PER_TASK") * _slurm_tasks()


def _slurm_tasks() -> int:
    """Return how many tasks srun started per host, on average."""
    return max(1, _slurm_number("SLURM_STEP_NUM_TASKS") // max(1, _slurm_number("SLURM_STEP_NUM_NODES")))


def _slurm_memory() -> int:
    """Return the bytes that Slurm gave the job on this host, or 0. Slurm may kill a job that uses more."""
    per_core = _slurm_number("SLURM_MEM_PER_CPU")
    return 2**20 * (_slurm_number("SLURM_MEM_PER_NODE") or per_core * max(1, _slurm_cores()))


def _slurm_number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _memory_headroom(processes: int) -> dict[str, float]:
    """Return the bytes left under each memory limit, if the job has `processes` like this one on the host."""
    headroom: dict[str, float] = {"host": psutil.virtual_memory().available}
    if granted := _slurm_memory():
        headroom["Slurm"] = granted - processes * psutil.Process().memory_info().rss
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        headroom[f"ulimit of {os.getpid()}"] = limit - psutil.Process().memory_info().vms
    for folder in _cgroups("memory"):
        for limit_file, use_file, cache_keys in MEMORY_FILES:
            words = _words(folder / limit_file) + _words(folder / use_file)
            if len(words) == 2 and words[0].isdigit():
                stat = _words(folder / "memory.stat")
                cache = sum(int(stat[stat.index(key) + 1]) for key in cache_keys if key in stat)
                headroom[str(folder)] = int(words[0]) - int(words[1]) + cache
    return headroom


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors, whose limits also apply."""
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
