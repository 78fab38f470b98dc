import gc
import os
import signal

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# A shell's background jobs ignore Ctrl-C, and the jobs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# By default an idle thread spins, and takes a core from the test beside it. OpenMP reads this as torch loads.
os.environ["OMP_WAIT_POLICY"] = "passive"
# At the default of 700, collecting garbage is about 7% of the time of the tests that train or export.
gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Training notes there which code the user trusts, and the tests must not add to the real one."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def one_thread():
    """Tests run side by side, and exact comparisons hold at equal thread counts."""
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # All that has been imported stays, and each full collection would walk through it.


def pytest_collection_modifyitems(items):
    """The golden tests train too. They are marked here, since their files never change."""
    for item in items:
        if item.path.name == "test_golden.py":
            item.add_marker(pytest.mark.slow)
