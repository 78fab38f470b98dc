"""Training on a device that is not the CPU leaves no tensor on the host, and gives the CPU's weights."""

import pytest
import torch

from ppg_mpi import Config, Trainer, load_policy
from ppg_mpi.data.batch import Batch
from ppg_mpi.job.summary import summary
from ppg_mpi.machine.runtime import Runtime
from ppg_mpi.training import assembly
from tests.machine.pretend_device import OnDevice, pretend_device
from tests.tasks import CARTPOLE, CURIOUS, PROCGEN, STALE_EWMA
from tests.training.test_no_waiting import RUNS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")]

# A large epsilon keeps Adam from magnifying rounding errors.
STEADY = {"adam_eps": 1e-2, "kernel": "torch", "interacts_total": 10**6}
MORE = {
    "frames that are rendered again": PROCGEN | STALE_EWMA | {"aux_store": "replay", "aux_fraction": 0.5},
    "named parts": CARTPOLE | {"env_name": "tests.envs.toys:robot", "env_kwargs": {"side": 8}, "chans": (4,)},
    "adaptive rate": CARTPOLE | {"lr_schedule": "adaptive", "target_kl": 1, "env_name": "Pendulum-v1"},
    "extension": CURIOUS,
    "phase": CARTPOLE | {"extension": "tests.lessons:Copier", "env_kwargs": {"max_episode_steps": 5}},
}
# Clipping rounds differently on the two paths. SOAP magnifies that here, because a few steps cannot determine
# the bases of such wide layers. Other runs in this file compare the clipping.
MORE |= {name: RUNS[name] | {"max_grad_norm": None} for name in ("robot", "locomotion")}


@pytest.mark.parametrize("name", RUNS | MORE)
def test_it_trains_resumes_and_agrees_with_the_cpu(name, tmp_path, monkeypatch):
    config = Config(**(RUNS | MORE)[name] | STEADY)
    monkeypatch.setattr(assembly, "gpu_memory_per_rank", lambda device, world: 10**11)
    with pretend_device():
        with Trainer(config) as first:
            first.step()
            first.save(tmp_path / "run")
        with Trainer(config) as second:
            second.resume(tmp_path / "run")
            second.step()
            second.save()
        assert isinstance(second.model.value_head.weight, OnDevice)
        assert all(isinstance(field, OnDevice) for field in second.ring._fields.values())

    monkeypatch.setattr(Runtime, "on_gpu", True)  # A rank's workers then go through the model together.
    with Trainer(config) as plain:
        plain.step(), plain.step()
    found = load_policy(tmp_path / "run", trust=True).model.state_dict()
    torch.testing.assert_close(found, plain.model.state_dict(), atol=1e-4, rtol=0)


def test_beside_a_small_device_old_observations_lie_on_the_host():
    with pretend_device(), Trainer(Config(**MORE["phase"] | STEADY)) as trainer:
        trainer.step(), trainer.step()
        trainer.load_state_dict(trainer.state_dict())
        trainer.step()
        fields = trainer.ring._fields
        assert {name for name, field in fields.items() if field.is_cpu} == {"host_obs", "final_obs"}
        assert len(fields["obs"]) == 1


def test_a_tensor_that_is_left_on_the_host_is_found(monkeypatch):
    monkeypatch.setattr(Runtime, "tensor", lambda runtime, array: torch.as_tensor(array))
    with (
        pretend_device(),
        Trainer(Config(**CARTPOLE)) as trainer,
        pytest.raises(RuntimeError, match="on the host"),
    ):
        trainer.step()


@pytest.mark.parametrize(
    ("settings", "takes_it"),
    [
        ({}, False),
        ({"recurrent": "gru"}, False),
        ({"device": "cuda"}, True),
        ({"precision": "tf32"}, True),
        ({"hidden_sizes": (512, 512), "nstep": 128}, True),
        ({"extension": "tests.tasks:Witness"}, True),
        ({"encoder": "tests.tasks:NoisyEncoder"}, True),
        (RUNS["torch simulator"], True),
        (PROCGEN, True),
    ],
)
def test_auto_leaves_the_device_to_all_but_a_small_mlp_on_the_host(settings, takes_it):
    device = "cuda" if settings.get("device") == "cuda" else "auto"
    with pretend_device(), Trainer(Config(**CARTPOLE | settings | {"device": device})) as trainer:
        assert isinstance(trainer.model.value_head.weight, OnDevice) == takes_it
        assert ("--device cuda uses it" in summary(trainer, {}, None)) != takes_it


def test_benchmark_needs_no_flag_for_the_device_its_graphs_and_all_cores(monkeypatch):
    monkeypatch.setattr(assembly, "cores_per_rank", lambda world: 16)
    with pretend_device(), Trainer(Config.from_preset("benchmark")) as trainer:
        lines = summary(trainer, {}, None).splitlines()
    assert {"graphs    for acting and updates", "games     on 16 threads a rank"} <= set(lines)


def test_a_tensor_that_a_graph_would_fetch_from_the_host_is_found(monkeypatch):
    monkeypatch.setattr(Batch, "weights", lambda batch: batch.real / torch.tensor(batch.steps))
    with (
        pretend_device(),
        Trainer(Config(**CARTPOLE)) as trainer,
        pytest.raises(RuntimeError, match="Within a graph"),
    ):
        trainer.step()
