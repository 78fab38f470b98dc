import math
import warnings

import pytest
import torch

from ppg_mpi import Config, Trainer, load_policy
from ppg_mpi.machine import graphs
from tests.features import FEATURES, stop_after_the_second_iteration
from tests.machine.test_graphs import Eager
from tests.support import run
from tests.tasks import ACTION_SPACES, CARTPOLE, PROCGEN, STALE_EWMA, command, rows, train_fn, trained
from tests.training.test_no_waiting import RUNS

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("error:The CUDA graph"),
]
# A large epsilon keeps Adam from magnifying rounding errors.
STEADY = {"adam_eps": 1e-2}
CUDA = STEADY | {"device": "cuda"}


def skip_without_its_simulator(settings):
    name = str(settings.get("env_name"))
    for word, module in ("mimic", "mujoco"), ("Cheetah", "mujoco"), ("ALE/", "ale_py"):
        if word in name:
            pytest.importorskip(module)


def assert_same_training(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0, check_device=False)


@pytest.mark.parametrize(
    "settings",
    [
        PROCGEN | STALE_EWMA | {"aux_store": "replay", "aux_fraction": 0.5, "max_grad_norm": 0.5},
        PROCGEN | {"objective": "vtrace", "staleness": 1, "arch": "shared"},
        CARTPOLE | {"env_name": "Pendulum-v1", "normalize_obs": True, "nstep": 64, "interacts_total": 2048},
        *(CARTPOLE | {"env_name": f"tests.tasks:Match{kind}-v0"} for kind in ACTION_SPACES),
    ],
)
def test_cuda_agrees_with_the_cpu(settings):
    model = trained(settings | CUDA).model
    assert model.value_head.weight.is_cuda
    assert_same_training(model, trained(settings | STEADY).model)


@pytest.mark.parametrize("name", RUNS)
def test_cuda_graphs_train_as_eager_calls_do(name, monkeypatch):
    settings = RUNS[name] | CUDA | {"lr_schedule": "linear", "lr_decay": False, "optimizer": "adam"}
    settings["interacts_total"] = 6 * settings["workers"] * settings["num_envs"] * settings["nstep"]
    skip_without_its_simulator(settings)
    captured = trained(settings)
    assert captured.runtime.acting_graphs._graphs and captured.runtime.learning_graphs._graphs
    monkeypatch.setattr(graphs, "Graphs", Eager)
    assert_same_training(captured.model, trained(settings).model)


@pytest.mark.parametrize("settings", [PROCGEN, CARTPOLE | {"env_kwargs": {"max_episode_steps": 20}}])
def test_cuda_overlap_trains_as_staleness_does(settings):
    """The time limit's graph is recorded late, while the other thread learns."""
    overlapped, in_turn = (trained(settings | CUDA | more) for more in ({"overlap": True}, {"staleness": 1}))
    assert_same_training(overlapped.model, in_turn.model)


def test_cuda_goes_on_after_a_recording_that_reads_from_the_device():
    """In a process of its own, in case the failure spoils CUDA for later tests."""
    program = """
import torch
from ppg_mpi.machine.graphs import CudaRecorder, Graphs
graphs, x = Graphs(CudaRecorder()), torch.ones(3, device="cuda")
for _ in range(2):
    x = graphs.call("reading", lambda x: [x + float(x.sum())], [x])[0].clone()
    x = graphs.call("doubling", lambda x: [2 * x], [x])[0].clone()
print(x.tolist())
"""
    job = run(None, "-c", program)
    assert job.stdout.strip() == "[64.0, 64.0, 64.0]" and "reading could not be recorded" in job.stderr


@pytest.mark.parametrize("more", [{"precision": "bf16"}, {"compile": True}])
def test_cuda_in_bf16_and_compiled(more):
    settings = PROCGEN | CUDA | {"arch": "detach", "chans": (4,), "interacts_total": 192}
    row, plain = trained(settings | more).stats(), trained(settings).stats()
    assert row["Opt/loss_vf"] == pytest.approx(plain["Opt/loss_vf"], rel=0.1)


def test_cuda_runs_the_encoder_in_triton_and_refuses_to_skip_a_hook():
    settings = PROCGEN | CUDA | {"kernel": "fused"}
    fused = trained(settings)
    plain = trained(settings | {"kernel": "torch"})
    assert fused.runtime.kernels.gpu_encoder.fused and not plain.runtime.kernels.gpu_encoder.fused
    assert_same_training(fused.model, plain.model)
    with Trainer(Config(**settings)) as trainer, pytest.raises(ValueError, match="hooks on a layer"):
        trainer.model.policy_encoder.stack1.entry.register_forward_hook(lambda *_: None)
        trainer.step()


def test_cuda_run_stops_resumes_and_loads_on_the_cpu(tmp_path):
    settings = PROCGEN | CUDA | STALE_EWMA | {"log_dir": tmp_path, "eval_every": 256, "eval_episodes": 2}
    with pytest.raises(SystemExit):
        train_fn(**settings, callback=stop_after_the_second_iteration)
    resumed = train_fn(**settings, resume=True)
    assert_same_training(resumed.model, trained(settings).model)
    assert 0 <= load_policy(tmp_path).act(torch.zeros(64, 64, 3, dtype=torch.uint8).numpy()) < 15


@pytest.mark.parametrize("name", FEATURES)
def test_cuda_trains_and_resumes_every_feature(name, tmp_path):
    settings = FEATURES[name] | CUDA | {"kernel": "torch"}
    skip_without_its_simulator(settings)
    with pytest.raises(SystemExit):
        train_fn(**settings, log_dir=tmp_path / "resumed", callback=stop_after_the_second_iteration)
    resumed = train_fn(**settings, log_dir=tmp_path / "resumed", resume=True).model
    assert resumed.value_head.weight.is_cuda
    assert_same_training(load_policy(tmp_path / "resumed").model, resumed)
    # SOAP's eigenvectors magnify rounding errors, which differ between any two runs on a GPU.
    # And there, a simulator without a state_dict starts new episodes.
    if settings.get("optimizer") != "soap" and name != "torch simulator":
        assert_same_training(resumed, train_fn(**settings, log_dir=tmp_path / "whole").model)


def test_cuda_resumes_within_an_auxiliary_epoch(tmp_path):
    from ppg_mpi.runs.trees import read_tree, write_tree

    first, second = Trainer(Config(**PROCGEN | CUDA)), Trainer(Config(**PROCGEN | CUDA))
    for _ in range(3):
        first.advance()
    write_tree(tmp_path / "state", first.state_dict())
    state = read_tree(tmp_path / "state")
    second.load_state_dict(state | {"workers": {int(index): own for index, own in state["workers"].items()}})
    assert [second.advance(), second.advance()][-1] == pytest.approx(
        [first.advance(), first.advance()][-1], abs=1e-5
    )


def test_cuda_micro_batches_do_not_wait_for_the_gpu():
    def waits(micro_batch):
        trainer = Trainer(Config(**PROCGEN | CUDA, micro_batch=micro_batch))
        trainer.step()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert waits(4) == waits(1000) > 0


def test_cuda_is_the_default_and_two_ranks_share_one_gpu(tmp_path):
    settings = PROCGEN | {"device": "auto", "log_dir": tmp_path / "gpu"}
    assert "cuda:0" in run(2, *command(settings)).stdout
    assert math.isfinite(float(rows(tmp_path / "gpu")[-1]["Opt/loss_vf"]))
    hidden = run(2, *command(settings | {"log_dir": "none"}), env={"CUDA_VISIBLE_DEVICES": ""})
    assert "cuda" not in hidden.stdout
