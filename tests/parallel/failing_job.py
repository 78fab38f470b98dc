"""A job in which something goes wrong: `failing_job.py SCENARIO RANK FOLDER`. See test_failure.py."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

from ppg_mpi.errors import SharedError
from ppg_mpi.parallel.failure import end_job_on_failure, stop_on_signals
from ppg_mpi.parallel.world import Stopped, World

TIMEOUT = 1.5


def work(world, seconds):
    for _ in range(int(seconds * 20)):
        world.heartbeat()
        time.sleep(0.05)


def stuck_in_an_environment(world):
    time.sleep(600)


def stuck_in_c(world):
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


SCENARIOS = {
    "exception": lambda world: 1 / 0,
    "exit": lambda world: sys.exit(0),
    "frozen": lambda world: os.kill(os.getpid(), signal.SIGSTOP),
    "stuck": stuck_in_an_environment,
    "stuck_in_c": stuck_in_c,
    "slow": lambda world: work(world, 2.5 * TIMEOUT),
    "brief": lambda world: work(world, 1),
    "endless": lambda world: work(world, 600),
}


def main(scenario, chosen, folder):
    world = World(timeout=60)  # The ranks may start seconds apart.
    try:
        with end_job_on_failure(world), stop_on_signals(world), world.stoppable():
            Path(folder, f"{os.getpid()}.pid").touch()
            world.barrier()
            world.timeout = TIMEOUT
            if chosen in ("all", str(world.rank)):
                SCENARIOS[scenario](world)
    except Stopped:
        outcome = f"stopped on {world.allgather(world.rank)}"
    except SharedError as error:
        outcome = f"raised {error}"
    else:
        outcome = "finished"
    if world.rank == 0:
        print(outcome)
    world.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
