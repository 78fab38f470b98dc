"""What a run does differently on a GPU, as far as a CPU can show it."""

import math
import os
import signal
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ppg_mpi import Config, ImpalaEncoder, Trainer, load_policy, vtrace_loss
from ppg_mpi.envs import ObservationSpec
from ppg_mpi.errors import SharedError
from ppg_mpi.job import job
from ppg_mpi.kernels import games, vtrace, vtrace_cpu
from ppg_mpi.machine.memory import frames_that_fit
from ppg_mpi.machine.runtime import Runtime
from tests.tasks import CARTPOLE, PROCGEN, outcome, rows, train_fn, trained

pytestmark = pytest.mark.slow

# A large epsilon keeps Adam from magnifying rounding errors.
STEADY = {"adam_eps": 1e-2, "kernel": "torch", "workers": 4, "micro_batch": 512, "interacts_total": 384}


@pytest.fixture
def offload(monkeypatch):
    return lambda: monkeypatch.setattr(Runtime, "on_gpu", True)


@pytest.mark.parametrize(
    "settings",
    [
        PROCGEN | {"aux_store": "replay"},
        CARTPOLE | {"recurrent": "gru", "env_kwargs": {"max_episode_steps": 5}},
        CARTPOLE | {"env_name": "tests.envs.toys:Picky", "env_kwargs": {"way": "obs"}, "action_mask": True},
        # At a spherical joint's torque limit, the last bit of an action can change the whole step.
        CARTPOLE | {"env_name": "mimic", "env_kwargs": {"episode_seconds": 0.1, "torque_limits": False}},
    ],
)
def test_workers_that_play_together_train_the_same_model(settings, offload, tmp_path):
    settings = settings | STEADY
    apart = trained(settings)
    offload()
    together = trained(settings)
    torch.testing.assert_close(together.model.state_dict(), apart.model.state_dict(), atol=1e-5, rtol=0)
    saved = load_policy(together.save(tmp_path / "run")).model
    torch.testing.assert_close(saved.state_dict(), together.model.state_dict(), atol=0, rtol=0)


def test_a_step_is_one_round_trip_and_one_native_loop_over_all_games(offload, monkeypatch):
    offload()
    events = []
    step_games = games.step_games

    def noted(table, threads):
        events.append(("groups", len(table), threads))
        step_games(table, threads)

    monkeypatch.setattr(games, "step_games", noted)
    trainer = Trainer(Config(**PROCGEN | STEADY | {"threads": 3}))
    encoder = trainer.model.policy_encoder
    encoder.register_forward_pre_hook(lambda _, frames: events.append(("policy", len(frames[0]))))
    with trainer.runtime.active():
        trainer._collect()
    assert events == [("policy", 16), ("groups", 16, 3)] * 8
    assert encoder.stack1.entry.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("settings", "quick_seconds", "is_finished"),
    [(PROCGEN, math.inf, True), (PROCGEN, 0, False), (CARTPOLE, math.inf, False)],
)
def test_a_signal_lets_a_quick_iteration_of_procgen_finish(
    settings, quick_seconds, is_finished, offload, monkeypatch, tmp_path
):
    offload()
    monkeypatch.setattr(job, "QUICK_SECONDS", quick_seconds)
    steps = settings["workers"] * settings["num_envs"] * settings["nstep"]
    settings = settings | {"n_aux_epochs": 0, "interacts_total": 6 * steps}
    train_fn(**settings, log_dir=tmp_path / "whole")
    collect = Trainer._collect

    def collect_with_a_signal(trainer):
        if trainer.iteration == 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        collect(trainer)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="75"):
        patch.setattr(Trainer, "_collect", collect_with_a_signal)
        train_fn(**settings, log_dir=tmp_path / "stopped")
    assert len(rows(tmp_path / "stopped")) == 3 + is_finished
    train_fn(**settings, log_dir=tmp_path / "stopped", resume=True)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(("precision", "switch"), [("float32", "ieee"), ("tf32", "tf32")])
def test_cudnn_is_tuned_and_tf32_follows_the_setting(precision, switch, offload):
    def switches():
        backends = torch.backends
        return (
            backends.cudnn.benchmark,
            backends.cudnn.conv.fp32_precision,
            backends.cuda.matmul.fp32_precision,
        )

    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has the older switches")
    offload()
    before = switches()
    with Trainer(Config(**CARTPOLE, precision=precision)).runtime.active():
        assert switches() == (True, switch, switch)
    assert switches() == before


@pytest.mark.parametrize(("side", "chans"), [(64, (16, 32, 32)), (96, (16, 32, 32)), (32, (64, 128, 128))])
def test_the_micro_batch_follows_what_autograd_keeps(side, chans):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() * (len(tensor) == 2)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        ImpalaEncoder((side, side, 3), chans, kernel="torch")(
            torch.zeros(2, side, side, 3, dtype=torch.uint8)
        )
    spec, config = ObservationSpec("image", (side, side, 3), "uint8"), Config(chans=chans, arch="shared")
    assert 0.2 < frames_that_fit(config, spec, 10**9, 10**6) * sum(kept.values()) / 2 / 10**9 < 0.5
    assert frames_that_fit(config, spec, 10**12, 2048) == 2048


def test_running_out_of_memory_names_the_fix():
    def fill(*_):
        raise torch.OutOfMemoryError

    trainer = Trainer(Config(**CARTPOLE, micro_batch=64))
    trainer.model.policy_head.register_forward_hook(fill)
    with pytest.raises(SharedError, match="Resume with --micro_batch 16"):
        trainer.step()


def test_vtrace_reads_nothing_back_when_the_actions_are_trusted():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("tolist", "item", "cpu", "__bool__", "__float__")
            return function(*args, **kwargs or {})

    inputs = (
        *torch.zeros(2, 4, 3, 5),
        torch.zeros(4, 3, dtype=torch.int64),
        torch.zeros(5, 3),
        torch.zeros(4, 3),
    )
    for trusted in True, False:
        with Reads() as reads:
            vtrace_loss(*inputs, _trust_actions=trusted)
        assert reads.count == (not trusted)


def test_a_kernel_that_cannot_compile_is_given_up():
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    assert vtrace.why_not_compiling(vtrace_cpu, "cpu") is None
    assert "C compiler" in vtrace.why_not_compiling(
        SimpleNamespace(forward=vtrace_cpu.forward, backward=fail), "cpu"
    )
