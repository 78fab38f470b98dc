"""Sizes that cannot fit, and surroundings that a caller has changed."""

import resource
import tracemalloc
from unittest import mock

import pytest
import torch

from ppg_mpi import cli
from ppg_mpi.errors import InputError
from tests import support
from tests.shared_job import run_cases
from tests.tasks import CARTPOLE, command, train_fn, trained

pytestmark = pytest.mark.slow
PART = CARTPOLE | {"interacts_total": 192}
TOO_LARGE = {
    "Lower num_envs": {"env_name": "coinrun", "num_envs": 16000, "nstep": 1, "aux_mbsize": 1, "workers": 1},
    "lower hidden_sizes": {"hidden_sizes": (16384,) * 8},
    "lower hidden_sizes, chans": {"env_name": "coinrun", "chans": (2048,) * 4},
    "Lower eval_episodes": {"eval_every": 64, "eval_episodes": 10**9},
}


def train_with_8_gigabytes(fix, folder):
    """Runs in a process of its own, since the limit cannot be lifted again."""
    resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9,) * 2)
    with pytest.raises(InputError, match=f"(?s)This run needs about.*{fix}"):
        train_fn(**CARTPOLE | TOO_LARGE[fix], log_dir=folder / fix)


def test_what_cannot_fit_is_refused_before_it_is_made(tmp_path):
    failures = run_cases(1, "tests.job.test_limits:train_with_8_gigabytes", TOO_LARGE, tmp_path, seconds=60)
    assert not failures, "\n".join(failures.values())


def test_plot_does_not_hold_a_whole_log(tmp_path):
    header = "Misc/InteractCount,EpRewMean" + "".join(f",c{n}" for n in range(30))
    (tmp_path / "progress.csv").write_text(
        "\n".join([header, *(f"{n},1.5" + ",0.123456789" * 30 for n in range(20_000)), ""])
    )
    cli.main(["plot", str(tmp_path), "--until=1"])
    tracemalloc.start()
    try:
        assert cli.main(["plot", str(tmp_path)]) == 0
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "progress.csv").stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_a_caller_may_have_set_torchs_precision():
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        assert trained(PART).finished
    finally:
        conv.fp32_precision = before


def test_compile_does_not_fall_back_on_eager_code():
    compiled = []

    class Noting(torch.nn.Linear):
        def forward(self, obs):
            return super().forward(obs) + (
                0 if torch.compiler.is_compiling() else compiled.append(False) or 0
            )

    with (
        torch._dynamo.config.patch(recompile_limit=1),
        mock.patch.object(
            Noting,
            "compile",
            lambda self, **options: torch.nn.Module.compile(self, backend="eager", **options),
        ),
    ):
        trained(PART | {"compile": True, "arch": "shared"}, encoder=lambda shape: Noting(shape[0], 4))
    assert len(compiled) == 2  # Two trials before training: of the encoder's size, and of its buffers.


def test_a_mode_in_the_place_of_comm_is_refused_with_its_keyword():
    with pytest.raises(ValueError, match="give distribution_mode='easy'"):
        train_fn("coinrun", "easy", log_dir=None)


def test_a_label_that_the_locale_lacks_ends_no_run():
    words = command(PART | {"log_dir": "none", "label": "Zo\xeb"})
    assert "Finished" in support.run(None, *words, env={"PYTHONIOENCODING": "ascii"}).stdout
