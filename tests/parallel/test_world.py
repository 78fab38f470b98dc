import pytest

from tests.parallel.jobs import run_checks
from tests.support import run


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_world(ranks):
    run_checks(ranks, "world_checks.py")


def test_importing_starts_no_mpi_and_needs_no_torch():
    code = (
        "import sys; from ppg_mpi.parallel import failure, launcher, resources, world;"
        "print(launcher.is_first_process(), {'mpi4py.MPI', 'torch'} & set(sys.modules))"
    )
    assert run(None, "-c", code).stdout == "True set()\n"
