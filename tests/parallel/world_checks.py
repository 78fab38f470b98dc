"""Checks of World that every rank of a job runs; test_world.py starts them."""

import os
import random
import signal
import threading
import time

import numpy as np
import pytest

from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.parallel.failure import end_job_on_failure, stop_on_signals
from ppg_mpi.parallel.launcher import is_first_process, start_mpi
from ppg_mpi.parallel.resources import cores_per_rank, memory_per_rank
from ppg_mpi.parallel.world import NOTE_BYTES, SUM_ITEMS, Stopped, World

MPI = start_mpi()
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LAST = SIZE - 1


@pytest.fixture
def world():
    world = World(timeout=30)
    yield world
    world.close()


def heartbeat_for(world, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        world.heartbeat()
        time.sleep(0.001)


def test_places(world):
    assert (world.rank, world.size, world.local_rank, world.local_size) == (RANK, SIZE, RANK, SIZE)
    assert is_first_process() == (RANK == 0)
    assert MPI.Query_thread() < MPI.THREAD_MULTIPLE


def test_collectives(world):
    assert world.allgather("x" * 100_000 * RANK) == ["x" * 100_000 * rank for rank in range(SIZE)]
    assert world.broadcast({"from": RANK, "data": bytes(300_000)}) == {"from": 0, "data": bytes(300_000)}
    numbers = np.arange(2.0 * SUM_ITEMS + 5)
    total = numbers + RANK
    world.sum_in_place(total)
    np.testing.assert_array_equal(total, SIZE * numbers + sum(range(SIZE)))


def test_values_on_both_sides_of_the_headers_room(world):
    for length in range(NOTE_BYTES + 5):
        values = [bytes([rank, *[0] * (length - rank)]) for rank in range(SIZE)]
        assert world.allgather(values[RANK]) == values


def test_the_users_own_messages_are_left_alone():
    comm = MPI.COMM_WORLD.Dup()
    world = World(comm, timeout=30)
    request = comm.isend("mine", (RANK + 1) % SIZE, tag=0)
    heartbeat_for(world, 0.1)
    world.close()
    assert comm.recv() == "mine"
    request.wait()
    comm.Free()


def test_a_sub_communicator_is_a_world_of_its_own():
    comm = MPI.COMM_WORLD.Split(RANK % 2)
    world = World(comm)
    assert world.allgather(RANK) == list(range(RANK % 2, SIZE, 2))
    assert world.local_size == world.size
    comm.Free()


@pytest.mark.skipif(SIZE > 2, reason="a third rank adds nothing, and makes this slow on two cores")
def test_thousands_of_worlds_do_not_exhaust_communicators():
    worlds = [World() for _ in range(2100)]
    assert worlds[0].allgather(RANK) == worlds[-1].allgather(RANK) == list(range(SIZE))


@pytest.mark.skipif(SIZE > 1, reason="each rank would do the same alone")
def test_freeing_a_communicator_frees_its_copy():
    for _ in range(2100):
        comm = MPI.COMM_SELF.Dup()
        assert World(comm).size == 1
        comm.Free()


@pytest.mark.parametrize("arguments", [{"timeout": 0}, {"timeout": float("nan")}, {"comm": "world"}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        World(**arguments)


@pytest.mark.parametrize("kind", [InputError, SharedError])
def test_sharing_errors_raises_the_lowest_ranks_error(world, kind):
    lowest = min(1, LAST)
    with pytest.raises(kind, match=f"from {lowest}"), end_job_on_failure(world), world.sharing_errors():
        if lowest <= RANK:
            raise kind(f"from {RANK}")
    with world.sharing_errors():
        pass


def test_a_signal_to_one_rank_stops_ranks_far_from_a_collective(world):
    before = signal.getsignal(signal.SIGTERM)
    with stop_on_signals(world):
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            with pytest.raises(Stopped), world.stoppable():
                if RANK == LAST:
                    os.kill(os.getpid(), number)
                heartbeat_for(world, 20)
                pytest.fail("no heartbeat raised")
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_waiting_rank_passes_its_stop_on(world):
    with pytest.raises(Stopped), world.stoppable():
        if RANK == 0 and SIZE > 1:
            threading.Timer(0.1, world.request_stop).start()
            world.barrier()
        elif SIZE == 1:
            world.request_stop()
        heartbeat_for(world, 20)
        pytest.fail("no heartbeat raised")


def test_a_request_waits_for_a_stoppable_block_and_stops_only_one(world):
    if RANK == LAST:
        world.request_stop()
    heartbeat_for(world, 0.15)
    world.barrier()
    with pytest.raises(Stopped), world.stoppable():
        pass
    with world.stoppable():
        heartbeat_for(world, 0.15)


def test_all_stop_between_the_same_collectives(world):
    shared, own = random.Random(0), random.Random(RANK)
    for _ in range(60):
        askers, when = shared.sample(range(SIZE), shared.randint(1, SIZE)), shared.randrange(6)
        done = 0
        with pytest.raises(Stopped), world.stoppable():
            for position in range(6):
                if RANK in askers and position == when:
                    world.request_stop()
                if own.random() < 0.5:
                    time.sleep(own.random() / 1000)
                    world.heartbeat()
                assert world.allgather(position) == [position] * SIZE
                assert world.broadcast(position + RANK) == position
                done += 1
        assert world.allgather(done) == [when] * SIZE


def test_signal_handling_is_harmless_off_the_main_thread(world):
    seen = []

    def enter():
        with stop_on_signals(world), end_job_on_failure(world):
            seen.append(signal.getsignal(signal.SIGTERM))

    thread = threading.Thread(target=enter)
    thread.start()
    thread.join()
    assert seen == [signal.getsignal(signal.SIGTERM)]


def test_ranks_share_the_host(world):
    cores = os.sched_getaffinity(0)
    assert 1 <= cores_per_rank(world) <= len(cores)
    os.sched_setaffinity(0, {min(cores)})
    assert cores_per_rank(world) == 1
    os.sched_setaffinity(0, cores)
    assert 0 < memory_per_rank(world) <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / SIZE
