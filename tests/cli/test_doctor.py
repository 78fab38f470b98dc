from types import SimpleNamespace

import pytest

from ppg_mpi.cli import doctor
from ppg_mpi.errors import InputError
from ppg_mpi.kernels import library
from tests.support import run

DOCTOR = ["-c", "import sys; from ppg_mpi.cli.doctor import main; sys.exit(main([]))"]
ONE_RANK = SimpleNamespace(
    rank=0, size=1, local_rank=0, allgather=lambda value: [value], barrier=lambda: None
)


@pytest.mark.slow
def test_a_healthy_job_is_reported_once():
    result = run(2, *DOCTOR)
    lines = result.stdout.splitlines()
    assert [line.split()[1] for line in lines if "rank 1: " not in line] == [
        *("MPI", "Allreduce", "cores", "GPU", "kernel", "Procgen")
    ]
    assert "2 ranks on 1 host" in lines[0]
    assert "plays coinrun" in lines[-1]
    assert result.stderr == ""


@pytest.mark.slow
def test_failures_come_with_their_fixes_and_a_crash_in_c_is_survived(tmp_path):
    for module in ("procgen", "procgen_gym"):
        (tmp_path / f"{module}.py").write_text("import os; os.abort()")
    env = {"PPG_MPI_ISA": "sse", "SLURM_STEP_NUM_TASKS": "4"}
    lines = run(None, *DOCTOR, status=1, env=env, cwd=tmp_path).stdout.splitlines()
    assert lines[0].startswith("warn  MPI") and "--mpi=pmi2" in lines[0]
    assert lines[-1].startswith("FAIL  Procgen") and "Abort" in lines[-1] and "Reinstall" in lines[-1]
    assert (
        "Set the variable to one of those, or unset it" if library.instruction_sets() else "C compiler"
    ) in lines[-2]


def test_a_missing_system_library_is_named(tmp_path, monkeypatch):
    for module in ("procgen", "procgen_gym"):
        (tmp_path / f"{module}.py").write_text("raise OSError('libGL.so.1: cannot open shared object file')")
    monkeypatch.chdir(tmp_path)
    verdict, text = doctor._in_child(ONE_RANK, "_procgen", "")
    assert verdict == doctor.FAIL
    assert "apt install libgl1" in text


def test_an_mpi_that_cannot_start_is_a_failure(tmp_path):
    stdout = run(None, *DOCTOR, status=1, env={"MPI4PY_LIBMPI": str(tmp_path / "none.so")}).stdout
    assert stdout.startswith("FAIL  MPI")
    assert "pip install mpich" in stdout


def test_a_wrong_sum_is_a_failure():
    world = SimpleNamespace(**vars(ONE_RANK), sum_in_place=lambda values: values.fill(0))
    assert doctor._allreduce(world).verdict == doctor.FAIL


def test_a_missing_kernel_is_only_a_warning(monkeypatch):
    monkeypatch.setattr(library, "why_unavailable", lambda: "not built")
    assert doctor._kernel().verdict == doctor.WARN


def test_an_unknown_flag_is_bad_input():
    with pytest.raises(InputError, match="--fix"):
        doctor.main(["--fix"])
