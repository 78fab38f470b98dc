"""What a run leaves to the machine either stays out of its bits, or is kept when it resumes."""

import json

import pytest
import torch

from ppg_mpi import Config, ImpalaEncoder, Trainer
from ppg_mpi.envs import ObservationSpec
from ppg_mpi.kernels import library, threads
from tests.machine import presets_job
from tests.support import run
from tests.tasks import PROCGEN, fingerprint, trained
from tests.training.made_up import make_model, make_runtime

FRAMES = ObservationSpec("image", (64, 64, 3), "uint8")
FLOATS = ObservationSpec("image", (64, 64, 3), "float32")
VECTOR = ObservationSpec("vector", (4,), "float32")
ON_TORCH = [
    (FRAMES, {"kernel": "torch"}),
    (FRAMES, {"encoder": "tests.machine.test_runtime:small"}),
    (FLOATS, {}),
]


def runtime_on(cores, observation=FRAMES, **settings):
    config = Config(**{"workers": 2} | settings)
    return make_runtime(config, make_model(config, observation), observation, cores)


def choices(runtime):
    """The kernel, torch's threads, the native kernels' threads, and the micro-batch."""
    with runtime.active():
        return (
            runtime.kernels.encoder.kernel,
            torch.get_num_threads(),
            threads.available(),
            runtime.micro_batch,
        )


def stored(**entries):
    """What a checkpoint says of its machine."""
    return dict.fromkeys(runtime_on(1, VECTOR).rounding()) | {"device": "cpu"} | entries


def small(shape):
    return ImpalaEncoder(shape, (2,), 2)


@pytest.mark.slow
def test_every_preset_has_the_same_bits_on_one_rank_and_two():
    quiet = {"OMP_WAIT_POLICY": "passive"}  # A waiting thread would spin while other tests hold the cores.
    one, two = (json.loads(run(ranks, presets_job.__file__, env=quiet).stdout) for ranks in (1, 2))
    assert one == two and one.keys() == presets_job.RUNS.keys()


@pytest.mark.parametrize("workers", [1, 2])
def test_the_fused_encoder_gets_all_cores_and_torch_one(workers):
    assert choices(runtime_on(1, workers=workers)) == ("fused", 1, 1, 96)
    assert choices(runtime_on(6, workers=workers)) == ("fused", 1, 6, 96)
    assert choices(runtime_on(6, workers=workers, threads=3)) == ("fused", 1, 3, 96)


def test_a_small_encoder_goes_in_larger_passes():
    assert runtime_on(6, arch="shared", chans=(16, 16, 32), blocks=(0, 1, 2)).micro_batch == 256


@pytest.mark.parametrize("shape", [(128, 128, 3), (512, 512, 3)])
def test_large_frames_go_in_smaller_passes(shape):
    assert runtime_on(6, ObservationSpec("image", shape, "uint8"), outsize=1).micro_batch == 96


@pytest.mark.parametrize(("observation", "settings"), ON_TORCH)
def test_torch_gets_all_cores_only_where_no_other_rank_count_is_possible(observation, settings):
    alone = choices(runtime_on(1, observation, **settings))
    assert choices(runtime_on(6, observation, **settings)) == alone
    assert choices(runtime_on(6, observation, **settings, workers=1)) == ("torch", 6, 6, alone[-1])
    assert choices(runtime_on(6, observation, **settings, threads=3)) == ("torch", 3, 3, alone[-1])


@pytest.mark.parametrize(
    ("observation", "settings", "began", "expected", "unmet"),
    [
        (FRAMES, {}, ("fused", 2, 192), ("fused", 1, 6, 192), {}),
        (FRAMES, {}, ("torch", 2, 32), ("torch", 2, 2, 32), {}),
        (FLOATS, {"workers": 1}, ("torch", 2, 32), ("torch", 2, 2, 32), {}),
        (VECTOR, {}, ("torch", 1, 4096), ("torch", 1, 1, 4096), {}),
        (FRAMES, {"threads": 3}, ("fused", 2, 96), ("fused", 1, 3, 96), {}),
        (FRAMES, {"threads": 3}, ("torch", 2, 32), ("torch", 3, 3, 32), {"threads": 2}),
        (FRAMES, {"micro_batch": 5}, ("fused", 1, 96), ("fused", 1, 6, 5), {"micro_batch": 96}),
        (FRAMES, {"kernel": "fused"}, ("torch", 2, 32), ("fused", 1, 6, 96), {"kernel": "torch"}),
        (FRAMES, {"kernel": "torch"}, ("fused", 4, 256), ("torch", 1, 1, 32), {"kernel": "fused"}),
    ],
)
def test_a_resume_keeps_what_shows_in_the_bits(observation, settings, began, expected, unmet):
    runtime = runtime_on(6, observation, **settings)
    machine = stored(**dict(zip(("kernel", "threads", "micro_batch"), began, strict=True)))
    assert runtime.continue_as(machine) == unmet
    assert choices(runtime) == expected


@pytest.mark.parametrize("work", ["vtrace", "recurrent"])
def test_a_resume_keeps_the_other_kernels_on_torch_too(work):
    runtime = runtime_on(1, objective="vtrace", recurrent="gru")
    assert getattr(runtime.kernels, work).fused
    assert runtime.continue_as(stored(**{f"{work}_kernel": "torch"})) == {}
    assert getattr(runtime.kernels, work).describe() == "torch (the run began on torch)"


def test_a_resume_takes_nothing_that_cannot_run_here(monkeypatch):
    runtime = runtime_on(6)
    from_gpu = {"device": "cuda", "kernel": "torch", "threads": 1, "micro_batch": 2048}
    assert runtime.continue_as(from_gpu) == {"device": "cuda"}
    assert choices(runtime) == ("fused", 1, 6, 96)
    monkeypatch.setattr(library, "why_unavailable", lambda: "not built")
    assert runtime_on(6).continue_as(stored(kernel="fused", threads=6)) == {"kernel": "fused"}


def test_models_that_are_already_built_follow_a_resume_to_torch():
    settings = PROCGEN | {"kl_ewma_decay": 0.5, "interacts_total": 192}
    expected = trained(settings | {"kernel": "torch"})
    trainer = Trainer(Config(**settings))
    trainer.runtime.continue_as(stored(kernel="torch", micro_batch=expected.runtime.micro_batch))
    while not trainer.finished:
        trainer.step()
    assert fingerprint(trainer.model) == fingerprint(expected.model)
