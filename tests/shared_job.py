"""Many cases in one MPI job, since a job takes seconds to start, with a crash blamed on its case alone.

Each rank sends its stderr to a file for each case. If the job dies, the case that it had begun gets those
files as its failure, and a new job takes the remaining cases.
"""

import faulthandler
import os
import pkgutil
import sys
import traceback
from pathlib import Path

from tests.support import run


def run_cases(ranks, function, names, folder, seconds=120):
    """Call `function(name, folder)`, given as module:name, on every rank for each of the names.

    Returns what each case that failed wrote to stderr, by name. A case that takes `seconds` has failed.
    """
    logs = Path(folder, f"logs of {function.partition(':')[2]}")
    logs.mkdir(parents=True)
    failures = {}
    remaining = list(names)
    while remaining:
        arguments = [function, folder, logs, seconds, *remaining]
        job = run(ranks, "-m", __name__, *arguments, status=None, timeout=60 + seconds * len(remaining))
        remaining = [name for name in remaining if not (logs / name / "done").exists()]
        ending = f"The job of {ranks} ranks ended with status {job.returncode}.\n{job.stderr}"
        if not remaining:
            assert job.returncode == 0, ending
            break
        assert (logs / remaining[0]).exists(), f"No case is to blame. {ending}"
        crashed = remaining.pop(0)
        outputs = [f"{path.stem}:\n{path.read_text()}" for path in sorted((logs / crashed).glob("*.txt"))]
        failures[crashed] = "\n".join([*outputs, ending])
    return failures


def main(function_name, folder, logs, seconds, *names):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    function = pkgutil.resolve_name(function_name)
    launchers_stderr = os.dup(2)
    faulthandler.enable()  # For a traceback after a crash in C.
    for name in names:
        log = Path(logs, name)
        log.mkdir(exist_ok=True)
        with (log / f"rank {world.rank}.txt").open("w") as file:
            os.dup2(file.fileno(), 2)
        faulthandler.dump_traceback_later(float(seconds), exit=True)
        try:
            function(name, Path(folder))
        except BaseException:
            traceback.print_exc()
            world.Abort(1)
            os._exit(1)  # Abort may return before the launcher has ended this rank.
        world.Barrier()
        if world.rank == 0:
            (log / "done").touch()
        world.Barrier()  # No rank may crash in the next case before this one is marked as done.
    faulthandler.cancel_dump_traceback_later()
    os.dup2(launchers_stderr, 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
