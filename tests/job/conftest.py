import pytest

from ppg_mpi import train_fn
from tests.tasks import CARTPOLE, outcome


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    return outcome(train_fn(**CARTPOLE, log_dir=tmp_path_factory.mktemp("unbroken")).log_dir)
