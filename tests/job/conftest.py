import pytest

from tests.tasks import CARTPOLE, outcome, train_fn


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    return outcome(train_fn(**CARTPOLE, log_dir=tmp_path_factory.mktemp("unbroken")).log_dir)
