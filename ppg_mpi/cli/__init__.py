"""The `ppg-mpi` command."""

import gc
import importlib
import io
import os
import sys
import threading
from importlib import metadata
from typing import Any

from ppg_mpi.cli.flags import read_flags, train_parser
from ppg_mpi.config import DEFAULTS
from ppg_mpi.errors import InputError, SharedError, did_you_mean, discard_output
from ppg_mpi.parallel.launcher import is_first_process
from ppg_mpi.parallel.world import World
from ppg_mpi.runs.printing import printable_lines

USAGE = """usage: [mpirun -np N] ppg-mpi COMMAND [flags]

  train    train a policy, or resume a run
  sweep    train once for each combination of some settings
  tune     search for good settings
  watch    follow a run or a sweep, with hints on what is wrong
  eval     evaluate a run's policy, on training levels and on unseen ones
  match    play runs, snapshots and a random player against each other
  export   write a run's policy as ONNX
  deploy   test a robot's exported ONNX policy in its original scene
  plot     draw learning curves and print final scores
  motion   play a motion clip, or convert one from BVH
  doctor   check this machine and the MPI set-up

Each command has its own --help.
Exit status: 0 finished, 1 failed, 2 bad input, 75 stopped with a checkpoint."""
# At exit, the command waits this many seconds for threads that an environment left running.
THREAD_SECONDS = 3.0
# Each command's module is imported only when the command runs, since each needs different slow imports.
TOOLS = {
    "export": "ppg_mpi.cli.export",
    "deploy": "ppg_mpi.cli.deploy",
    "sweep": "ppg_mpi.cli.sweep",
    "tune": "ppg_mpi.cli.tune",
    "watch": "ppg_mpi.cli.watch",
    "eval": "ppg_mpi.cli.eval",
    "match": "ppg_mpi.cli.match",
    "plot": "ppg_mpi.cli.plot",
    "motion": "ppg_mpi.cli.motion",
    "doctor": "ppg_mpi.cli.doctor",
}


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv` (default: the process's arguments), and return its exit status."""
    command, *flags = (sys.argv[1:] if argv is None else argv) or [""]
    if isinstance(sys.stdout, io.TextIOWrapper) and argv is None:
        # Escape what stdout cannot encode, so that a non-ASCII label does not crash a run in an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    status: Any = 1
    try:
        status = _run(command, flags)
        sys.stdout.flush()
    except (InputError, SharedError) as error:
        # InputError and SharedError are raised on every rank alike, so only one rank prints the message.
        _print_once(f"ppg-mpi: error: {error}", to_stderr=True)
        status = 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # A broken pipe means that the reader of stdout, such as `head`, has exited.
        discard_output()
        status = 1
    except SystemExit as error:
        status = error.code
        raise
    finally:
        # Prepare for exit only on the command line. If `argv` is given, the caller is a program that goes on.
        if argv is None:
            # gc.freeze saves the half second that Python takes to collect torch's objects at exit. It is
            # skipped for Atari, whose emulator would print a long report about each uncollected object.
            if "ale_py" not in sys.modules:
                gc.freeze()
            _exit_despite_threads(status if isinstance(status, int) else 1)
    return status


def _exit_despite_threads(status: int) -> None:
    """Force the process to exit after THREAD_SECONDS if non-daemon threads are still running.

    Python waits for such threads at exit, and an environment may have left one running.
    """
    if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.current_thread()):
        timer = threading.Timer(THREAD_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()


def _run(command: str, flags: list[str]) -> int:
    if command == "train":
        _train(flags)
    elif command in TOOLS:
        return importlib.import_module(TOOLS[command]).main(flags)
    elif command in ("-h", "--help"):
        _print_once(USAGE)
    elif command == "--version":
        _print_once(f"ppg-mpi {metadata.version('ppg_mpi')}")
    else:
        problem = f"There is no command {command!r}." if command else "Give a command."
        raise InputError(f"{problem}{did_you_mean(command, ['train', *TOOLS])}\n{USAGE}")
    return 0


def _train(flags: list[str]) -> None:
    from ppg_mpi.job.launch import train_fn

    if {"-h", "--help"} & set(flags):
        return _print_once(train_parser().format_help())
    # Errors in the flags are shared among the ranks, since a config file may be missing on one host only.
    with World(timeout=DEFAULTS["timeout"]).sharing_errors():
        settings = read_flags(flags)
    train_fn(**settings)


def _print_once(text: str, to_stderr: bool = False) -> None:
    if is_first_process():
        print(printable_lines(text), file=sys.stderr if to_stderr else sys.stdout, flush=True)
