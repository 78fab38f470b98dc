import os
import time

import pytest

from tests.shared_job import run_cases

pytestmark = pytest.mark.slow


def fail_on_the_last_rank(name, folder):
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 1:
        if name == "raises":
            raise KeyError("the case broke")
        if name == "crashes":
            os.abort()
        if name == "hangs":
            time.sleep(600)
        (folder / name).touch()


def test_a_failure_is_blamed_on_its_case_and_the_others_still_run(tmp_path):
    names = ["first", "raises", "crashes", "second", "third"]
    failures = run_cases(2, "tests.test_shared_job:fail_on_the_last_rank", names, tmp_path)
    assert list(failures) == ["raises", "crashes"]
    assert "KeyError: 'the case broke'" in failures["raises"]
    assert all("in fail_on_the_last_rank" in failure for failure in failures.values())
    assert [name for name in names if (tmp_path / name).exists()] == ["first", "second", "third"]


def test_a_case_that_hangs_is_ended(tmp_path):
    failures = run_cases(2, "tests.test_shared_job:fail_on_the_last_rank", ["hangs"], tmp_path, seconds=1)
    assert "Timeout" in failures["hangs"]
