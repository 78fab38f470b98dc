"""This process's place in the job that mpirun or srun started. Only `start_mpi` starts MPI."""

import contextlib
import os
import sys
import time
from typing import Any, NoReturn

from ppg_mpi.errors import InputError

# What each family of launchers tells its processes: their number, and which of them this one is.
LAUNCHERS = {
    "Open MPI's": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    "an MPICH-style": ("PMI_SIZE", "PMI_RANK"),
}


def start_mpi() -> Any:
    """mpi4py's MPI module, once it is known to belong to the launcher that started this process."""
    import mpi4py

    if _running_mpi() is None:
        # mpi4py would ask for MPI_THREAD_MULTIPLE, which some clusters' networks cannot give.
        mpi4py.rc.thread_level = "serialized"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"No MPI library could be loaded: {error}\n"
            "Run `pip install mpich`, or set MPI4PY_LIBMPI to your own MPI's libmpi.so."
        ) from error

    for family, (size_variable, _) in LAUNCHERS.items():
        launched = os.environ.get(size_variable, "1")
        if MPI.COMM_WORLD.size == 1 and launched != "1":
            raise InputError(
                f"The launcher does not match the MPI library: {family} launcher started {launched} "
                f"processes, but the library is {MPI.get_vendor()[0]}, and each of them would run alone. "
                f"Use the library's own mpirun (a wheel's is in {os.path.dirname(sys.executable)}), "
                "or set MPI4PY_LIBMPI to the launcher's libmpi.so."
            )
    return MPI


def is_first_process() -> bool:
    """Whether this is the one process of the job that prints what all of them know."""
    mpi = _running_mpi()
    if mpi and mpi.COMM_WORLD.size > 1:
        return mpi.COMM_WORLD.rank == 0
    variables = [rank_variable for _, rank_variable in LAUNCHERS.values()]
    if not mpi:
        # Once MPI has found itself alone, srun's tasks are separate jobs, and each speaks for itself.
        variables += ["PMIX_RANK", "SLURM_PROCID"]
    return next((os.environ[name] for name in variables if name in os.environ), "0") == "0"


def abort(message: str) -> NoReturn:
    """Print the message and end every process of the job with status 1."""
    with contextlib.suppress(OSError, ValueError):  # A closed pipe must not keep the job alive.
        sys.stderr.write(f"{message.rstrip()}\n")
        sys.stderr.flush()
        sys.stdout.flush()
    mpi = _running_mpi()
    if mpi and mpi.COMM_WORLD.size > 1:
        time.sleep(0.2)  # The launcher drops output that it has not yet forwarded.
        mpi.COMM_WORLD.Abort(1)
    os._exit(1)


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None
