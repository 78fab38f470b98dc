"""Starts MPI and checks that it matches the launcher (mpirun or srun). Only `start_mpi` initialises MPI."""

import contextlib
import math
import os
import re
import shutil
import signal
import socket
import sys
import time
from typing import Any, NoReturn

from ppg_mpi.errors import InputError

OPEN_MPI = "Open MPI's"
PMI = "MPICH's or Slurm's"
# LAUNCHERS names the environment variables in which each kind of MPI launcher gives the rank count and rank.
LAUNCHERS = {
    OPEN_MPI: ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    PMI: ("PMI_SIZE", "PMI_RANK"),
}
SHARED_MEMORY = "/dev/shm"
# The bytes that each rank needs in /dev/shm: for MPICH's queues, and for those of its network layer UCX. UCX
# can be told to work without /dev/shm.
MPICH_BYTES = 1_100_000
UCX_BYTES = 4_500_000


def start_mpi() -> Any:
    """Initialise MPI and return mpi4py's `MPI` module. Raise InputError if the launcher does not match it."""
    mpi = _load_mpi()
    if not mpi.Is_initialized():
        _refuse_pmix(mpi)
        if family := _foreign_launcher(mpi):
            raise _mismatch(mpi, family)
        if mpi.get_vendor()[0] == "MPICH" and os.path.isdir(SHARED_MEMORY):
            _fit_into_shared_memory()
        # MPI starts with THREAD_SERIALIZED, since some clusters' networks lack mpi4py's
        # default, THREAD_MULTIPLE.
        mpi.Init_thread(mpi.THREAD_SERIALIZED)
    for family, (size_variable, _) in LAUNCHERS.items():
        if mpi.COMM_WORLD.size == 1 and os.environ.get(size_variable, "1") != "1":
            raise _mismatch(mpi, family)
    return mpi


def require_one_job(size: int) -> None:
    """Raise InputError if srun started several tasks but MPI's rank count, `size`, is only 1."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if size == 1 and tasks != "1" and not any(name in os.environ for name, _ in LAUNCHERS.values()):
        raise InputError(
            f"srun started {tasks} tasks without telling MPI, so each would run alone. Use srun --mpi=pmi2, "
            "or with Open MPI --mpi=pmix. For separate jobs on purpose, start each with env -u "
            "SLURM_STEP_NUM_TASKS."
        )


def unlink_shared_memory() -> None:
    """Remove the name of MPICH's shared memory, which stays usable. Call once all ranks have started MPI.

    MPICH names that memory after the job, and removes it only at a clean exit. A job that Slurm kills and
    requeues keeps its name, so it would find its own old messages there, and crash as it starts.
    """
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        for path in set(re.findall(r"(/dev/shm/mpich_shm_\w+)$", maps.read(), re.MULTILINE)):
            # Another rank may have deleted MPICH's shared-memory file already.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def launched_processes() -> int:
    """Return how many copies of this command the launcher says that it started."""
    variables = [*(size_variable for size_variable, _ in LAUNCHERS.values()), "SLURM_STEP_NUM_TASKS"]
    return max(int(os.environ.get(name) or 1) for name in variables)


def is_first_process() -> bool:
    """Return whether this is the job's first process, which prints the messages common to all ranks."""
    mpi = _running_mpi()
    if mpi and mpi.COMM_WORLD.size > 1:
        return mpi.COMM_WORLD.rank == 0
    variables = [rank_variable for _, rank_variable in LAUNCHERS.values()]
    if not mpi:
        # PMIX_RANK and SLURM_PROCID count only before MPI starts. If MPI then has one rank, srun's tasks are
        # separate jobs, and each prints its own messages.
        variables += ["PMIX_RANK", "SLURM_PROCID"]
    return next((os.environ[name] for name in variables if name in os.environ), "0") == "0"


def abort(message: str) -> NoReturn:
    """Print the message and end every process of the job with status 1."""
    # Errors in printing are ignored, so that a closed pipe cannot keep the job from aborting.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"{message.rstrip()}\n")
        sys.stderr.flush()
        sys.stdout.flush()
    mpi = _running_mpi()
    if mpi and mpi.COMM_WORLD.size > 1:
        # Wait before aborting, because the MPI launcher drops any output that it has not yet forwarded.
        time.sleep(0.2)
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
        raise _refusal(
            f"No MPI library could be loaded: {error}\n"
            "Run `pip install mpich`, or set MPI4PY_LIBMPI to your own MPI's libmpi.so."
        ) from error
    return MPI


def _fit_into_shared_memory() -> None:
    """Check the free space in /dev/shm, because MPICH does not and crashes with a bus error without it."""
    usage = shutil.disk_usage(SHARED_MEMORY)
    if not usage.total:  # /dev/shm reports a total size of zero if it has no limit.
        return
    hosts = int(os.environ.get("SLURM_STEP_NUM_NODES") or 1)
    ranks = int(os.environ.get("MPI_LOCALNRANKS") or math.ceil(launched_processes() / hosts))
    if usage.free < ranks * MPICH_BYTES:
        message = (
            f"{SHARED_MEMORY} has {usage.free / 1e6:.1f} MB free on {socket.gethostname()}, and MPI needs "
            f"{ranks * MPICH_BYTES / 1e6:.1f} MB of it for {ranks} rank(s). Delete what old jobs left there, "
            "or enlarge it, as with docker run --shm-size=1g."
        )
        if ranks < launched_processes():
            # Ranks on hosts with enough /dev/shm would wait in MPI for ever. This rank kills itself with a
            # signal, which makes the launcher end them too.
            print(message, file=sys.stderr, flush=True)
            signal.raise_signal(signal.SIGKILL)
        raise InputError(message)
    if usage.free < ranks * (MPICH_BYTES + UCX_BYTES):
        os.environ.setdefault("UCX_TLS", "^posix")


def _foreign_launcher(mpi: Any) -> str | None:
    """Return the launcher's family if this MPI library would abort when started under it, or else None."""
    vendor, version = mpi.get_vendor()
    by_open_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ
    if vendor == "MPICH" and by_open_mpi and "PMI_SIZE" not in os.environ:
        return None if "pmix" in mpi.Get_library_version() else OPEN_MPI
    if vendor == "Open MPI" and version >= (5,) and not by_open_mpi and "PMIX_RANK" not in os.environ:
        return None if os.environ.get("PMI_SIZE", "1") == "1" else PMI
    return None


def _refuse_pmix(mpi: Any) -> None:
    """Raise InputError for a PMIx launch if MPICH lacks PMIx, as its wheel does. MPICH itself would abort."""
    by_srun = "PMIX_RANK" in os.environ and not any(name in os.environ for name, _ in LAUNCHERS.values())
    if by_srun and mpi.get_vendor()[0] == "MPICH" and "pmix" not in mpi.Get_library_version():
        raise InputError(
            "This job was started with PMIx, which this MPICH does not speak. Use srun --mpi=pmi2, "
            "or set MPI4PY_LIBMPI to the cluster's own libmpi.so."
        )


def _refusal(message: str) -> InputError:
    # Open MPI's launcher kills all ranks when one fails, so the others wait for the first to print the error.
    if "OMPI_COMM_WORLD_SIZE" in os.environ and not is_first_process():
        time.sleep(2)
    return InputError(message)


def _mismatch(mpi: Any, family: str) -> InputError:
    return _refusal(
        f"The launcher does not match the MPI library: this is {family} launcher, but the library is "
        f"{mpi.get_vendor()[0]}, so the ranks cannot find each other. Use the library's own mpirun "
        f"(a wheel's is in {os.path.dirname(sys.executable)}), "
        "or set MPI4PY_LIBMPI to the launcher's libmpi.so."
    )


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None
