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
    "MPICH's or Slurm's": ("PMI_SIZE", "PMI_RANK"),
}


def start_mpi() -> Any:
    """mpi4py's MPI module, once it is known to belong to the launcher that started this process."""
    mpi = _load_mpi()
    if not mpi.Is_initialized():
        # Started this way, an MPICH that cannot speak PMIx ends the process from C.
        by_open_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ and "PMI_SIZE" not in os.environ
        if by_open_mpi and mpi.get_vendor()[0] == "MPICH" and "pmix" not in mpi.Get_library_version():
            raise _mismatch(mpi, "Open MPI's")
        # mpi4py would ask for MPI_THREAD_MULTIPLE, which some clusters' networks cannot give.
        mpi.Init_thread(mpi.THREAD_SERIALIZED)
    for family, (size_variable, _) in LAUNCHERS.items():
        if mpi.COMM_WORLD.size == 1 and os.environ.get(size_variable, "1") != "1":
            raise _mismatch(mpi, family)
    return mpi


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


def _load_mpi() -> Any:
    import mpi4py

    mpi4py.rc.initialize = False
    if mpi4py.rc.finalize is None:
        mpi4py.rc.finalize = True
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"No MPI library could be loaded: {error}\n"
            "Run `pip install mpich`, or set MPI4PY_LIBMPI to your own MPI's libmpi.so."
        ) from error
    return MPI


def _mismatch(mpi: Any, family: str) -> InputError:
    return InputError(
        f"The launcher does not match the MPI library: this is {family} launcher, but the library is "
        f"{mpi.get_vendor()[0]}, so the ranks cannot find each other. Use the library's own mpirun "
        f"(a wheel's is in {os.path.dirname(sys.executable)}), "
        "or set MPI4PY_LIBMPI to the launcher's libmpi.so."
    )


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None
