from types import SimpleNamespace

import pytest
import torch

from ppg_mpi.errors import InputError
from ppg_mpi.parallel import resources

V2 = {
    "own": "0::/job/step\n",
    "job/cpu.max": "600000 100000\n",
    "job/step/cpu.max": "max 100000\n",
    "job/memory.max": "9000\n",
    "job/memory.current": "4000\n",
    "job/memory.stat": "anon 3000\ninactive_file 600\nactive_file 400\n",
    "job/step/memory.max": "max\n",
    "job/step/memory.current": "10\n",
}
# As in a container, whose own cgroup is mounted as the root.
V1 = {
    "own": "4:memory:/box/1\n2:cpu,cpuacct:/box/1\n0::/\n",
    "cpu/cpu.cfs_quota_us": "600000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": "9000\n",
    "memory/memory.usage_in_bytes": "4000\n",
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 600\ntotal_active_file 400\n",
}


def host_of(ranks, *others):
    """Rank 0 of a host whose other ranks answer with `others`, where that fits, or else as it does."""

    def allgather(value):
        return [value, *others] if others and isinstance(value, set) else [value] * ranks

    return SimpleNamespace(rank=0, local_rank=0, local_ranks=range(ranks), allgather=allgather)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    for name in [name for name in resources.os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    return tmp_path


@pytest.mark.parametrize(
    "variables",
    [
        {"CPUS_ON_NODE": "6", "MEM_PER_NODE": "60"},
        {"CPUS_ON_NODE": "6", "CPUS_PER_TASK": "3", "MEM_PER_CPU": "10"},
        {"CPUS_PER_TASK": "6", "MEM_PER_NODE": "60"},
        {"CPUS_PER_TASK": "3", "STEP_NUM_TASKS": "4", "STEP_NUM_NODES": "2", "MEM_PER_CPU": "10"},
    ],
)
def test_slurms_limits_hold_without_cgroups(machine, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    in_use = SimpleNamespace(rss=5 * 2**20, vms=0)
    monkeypatch.setattr(resources.psutil.Process, "memory_info", lambda process: in_use)
    assert (resources.usable_cores(), resources.cores_per_rank(host_of(2))) == (6, 3)
    assert (resources.free_memory(), resources.memory_per_rank(host_of(2))) == (55 * 2**20, 25 * 2**20)


def test_slurms_memory_of_0_is_the_whole_host(machine, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert resources.free_memory() > 2**20


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_cgroup_limits_are_shared(machine, files):
    for name, text in files.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(text)
    assert resources.cores_per_rank(host_of(2)) == 3
    assert resources.memory_per_rank(host_of(2)) == 3000


def test_only_ranks_on_the_same_cores_share_them(machine):
    assert [resources.cores_per_rank(host_of(ranks)) for ranks in (1, 3, 5, 6, 20)] == [12, 4, 2, 2, 1]
    assert resources.cores_per_rank(host_of(2, set(range(12, 24)))) == 12
    assert resources.cores_per_rank(host_of(2, set(range(6, 24)))) == 9


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resources.pick_device("auto", host_of(1)) == torch.device("cpu")
    with pytest.raises(InputError, match="--device cpu"):
        resources.pick_device("cuda", host_of(1))
    with pytest.raises(InputError, match="auto, cpu or cuda"):
        resources.pick_device("gpu", host_of(1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_ranks_take_cuda_devices_in_turn():
    count = torch.cuda.device_count()
    for local_rank in range(count + 1):
        device = resources.pick_device("auto", SimpleNamespace(local_rank=local_rank))
        assert device.index == torch.cuda.current_device() == local_rank % count
