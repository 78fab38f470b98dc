"""Running a file of checks on every rank of one job."""

from pathlib import Path

from tests.support import run

HERE = Path(__file__).parent


def run_checks(ranks, file, *options):
    """Run pytest on `file` under mpirun. A job takes seconds to start, so one serves a whole file."""
    pytest = ["-m", "pytest", "-xq", "--noconftest", "-p", "no:cacheprovider", "-W", "ignore", *options]
    result = run(ranks, *pytest, HERE / file, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, timeout=200)
    assert result.stdout.count(" passed") == ranks, result.stdout
