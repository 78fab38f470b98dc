"""This process's place in the job that mpirun or srun started. Only `start_mpi` starts MPI."""

import contextlib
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
# What each family of launchers tells its processes: their number, and which of them this one is.
LAUNCHERS = {
    OPEN_MPI: ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    PMI: ("PMI_SIZE", "PMI_RANK"),
}
SHARED_MEMORY = "/dev/shm"
# What each rank puts there: MPICH's queues, and those of UCX, its network layer, which can do without.
MPICH_BYTES = 1_100_000
UCX_BYTES = 4_500_000


def start_mpi() -> Any:
    """mpi4py's MPI module, once it is known to belong to the launcher that started this process."""
    mpi = _load_mpi()
    if not mpi.Is_initialized():
        _refuse_pmix(mpi)
        if family := _foreign_launcher(mpi):
            raise _mismatch(mpi, family)
        if mpi.get_vendor()[0] == "MPICH" and os.path.isdir(SHARED_MEMORY):
            _fit_into_shared_memory()
        # mpi4py would ask for MPI_THREAD_MULTIPLE, which some clusters' networks cannot give.
        mpi.Init_thread(mpi.THREAD_SERIALIZED)
    for family, (size_variable, _) in LAUNCHERS.items():
        if mpi.COMM_WORLD.size == 1 and os.environ.get(size_variable, "1") != "1":
            raise _mismatch(mpi, family)
    return mpi


def require_one_job(size: int) -> None:
    """Refuse if srun started several tasks that did not find each other. `size` is MPI's rank count."""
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
            with contextlib.suppress(FileNotFoundError):  # Another rank was quicker.
                os.unlink(path)


def launched_processes() -> int:
    """How many copies of this command the launcher says that it started."""
    variables = [*(size_variable for size_variable, _ in LAUNCHERS.values()), "SLURM_STEP_NUM_TASKS"]
    return max(int(os.environ.get(name) or 1) for name in variables)


def is_first_process() -> bool:
    """Whether this is the job's first process, which alone prints messages that all would repeat."""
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
        raise _refusal(
            f"No MPI library could be loaded: {error}\n"
            "Run `pip install mpich`, or set MPI4PY_LIBMPI to your own MPI's libmpi.so."
        ) from error
    return MPI


def _fit_into_shared_memory() -> None:
    """MPICH does not look at the room there, and dies of a bus error when that runs out."""
    usage = shutil.disk_usage(SHARED_MEMORY)
    if not usage.total:  # It has no limit.
        return
    hosts = int(os.environ.get("SLURM_STEP_NUM_NODES") or 1)
    ranks = int(os.environ.get("MPI_LOCALNRANKS") or -(-launched_processes() // hosts))
    if usage.free < ranks * MPICH_BYTES:
        message = (
            f"{SHARED_MEMORY} has {usage.free / 1e6:.1f} MB free on {socket.gethostname()}, and MPI needs "
            f"{ranks * MPICH_BYTES / 1e6:.1f} MB of it for {ranks} rank(s). Delete what old jobs left there, "
            "or enlarge it, as with docker run --shm-size=1g."
        )
        if ranks < launched_processes():
            # Other hosts may have room. Their ranks wait in MPI until a signal makes the launcher end them.
            print(message, file=sys.stderr, flush=True)
            signal.raise_signal(signal.SIGKILL)
        raise InputError(message)
    if usage.free < ranks * (MPICH_BYTES + UCX_BYTES):
        os.environ.setdefault("UCX_TLS", "^posix")


def _foreign_launcher(mpi: Any) -> str | None:
    """The launcher's family, if this MPI cannot work with it. Starting MPI would then abort from C."""
    vendor, version = mpi.get_vendor()
    by_open_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ
    if vendor == "MPICH" and by_open_mpi and "PMI_SIZE" not in os.environ:
        return None if "pmix" in mpi.Get_library_version() else OPEN_MPI
    if vendor == "Open MPI" and version >= (5,) and not by_open_mpi and "PMIX_RANK" not in os.environ:
        return None if os.environ.get("PMI_SIZE", "1") == "1" else PMI
    return None


def _refuse_pmix(mpi: Any) -> None:
    """Refuse a PMIx launch if MPICH was built without PMIx, as its wheel is: it would abort from C."""
    by_srun = "PMIX_RANK" in os.environ and not any(name in os.environ for name, _ in LAUNCHERS.values())
    if by_srun and mpi.get_vendor()[0] == "MPICH" and "pmix" not in mpi.Get_library_version():
        raise InputError(
            "This job was started with PMIx, which this MPICH does not speak. Use srun --mpi=pmi2, "
            "or set MPI4PY_LIBMPI to the cluster's own libmpi.so."
        )


def _refusal(message: str) -> InputError:
    # Without MPI nothing makes the ranks exit together, and Open MPI's launcher kills all when one fails.
    if "OMPI_COMM_WORLD_SIZE" in os.environ and not is_first_process():
        time.sleep(2)  # Gives the first process time to print the message.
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
