"""Waiting, deadlocks, interrupts, and the executor's life in a process."""

import multiprocessing
import os
import signal
import threading
import time

import pytest

import cute
from cute import arch
from tests.executor.test_checks import ints, run, shared, thread
from tests.helpers import refused


def test_warps_at_different_barriers():
    def body():
        if thread() < 64:
            arch.barrier(barrier_id=1, number_of_threads=96)
        else:
            arch.barrier(barrier_id=2, number_of_threads=64)

    first = "warps 0 to 1 of block (0,0,0): waiting on barrier 1 in phase 0, where 64 of 96"
    second = "warp 2 of block (0,0,0): waiting on barrier 2"
    with refused(cute.DeadlockError, first, second, "barrier_id=2", at="barrier_id=1"):
        run(body, threads=96)


@pytest.mark.parametrize("polls", [False, True])
def test_a_phase_that_never_ends(polls):
    def body():
        barrier = shared(1, cute.Int64).iterator
        if thread() == 0:
            arch.mbarrier_init(barrier, 64)
        arch.sync_threads()
        arch.mbarrier_arrive(barrier)
        arch.mbarrier_wait(barrier, 0)
        if polls:
            while not arch.mbarrier_try_wait(barrier, 1):
                pass
        else:
            arch.mbarrier_wait(barrier, 1)

    with refused(cute.DeadlockError, "polls" if polls else "phase 1 (parity 1)", "(barrier, 1)"):
        run(body)


def grid_barrier(x):
    if thread() == 0:
        arch.atomic_add(x.iterator, 1)
        tries = 0
        while arch.load(x.iterator, cute.Int32) < arch.grid_dim()[0]:
            tries += 1
    arch.sync_threads()


def test_a_grid_can_wait_for_itself_only_if_it_fits():
    run(grid_barrier, x := ints(1), threads=1024, grid=2 * 132)
    assert x[0] == 2 * 132
    with refused(cute.DeadlockError, "Only 264 blocks fit on the 132 multiprocessors"):
        run(grid_barrier, ints(1), threads=1024, grid=2 * 132 + 1)


def test_each_block_waits_for_the_next():
    def body(x):
        block = arch.block_idx()[0]
        while x[block + 1] == 0:
            pass
        x[block] = x[block + 1] + 1

    x = ints(201)
    x[200] = 1
    run(body, x, threads=1, grid=200)
    assert x.tolist() == list(range(201, 0, -1))


def test_a_warp_that_flips_one_shared_bit_flips_it_once():
    """So does a GPU's warp that has not diverged. It is still a race, which the checker reports."""

    def body(x):
        bit = cute.utils.SmemAllocator().allocate_tensor(cute.Int32, 1)
        if thread() == 0:
            bit[0] = 0
        arch.sync_warp()
        bit[0] ^= 1
        arch.sync_warp()
        x[thread()] = bit[0]

    run(body, x := ints(32), threads=32)
    assert x.tolist() == [1] * 32
    with cute.testing.checked(), refused(cute.RaceError):
        run(body, x, threads=32)


def test_a_long_loop_is_no_deadlock():
    def body(x):
        while x[0] < 100_000:
            x[0] += 1
        steps = 0
        while steps * steps < 10**9:
            steps += 1
        x[1] = steps

    run(body, x := ints(2), threads=1)
    assert x.tolist() == [100_000, 31623]


def test_ctrl_c_stops_an_endless_kernel(interruptible):
    def body(x):
        while x[0] == 0:
            x[1 + thread()] += 1

    def interrupt_once_running():
        while not x[1]:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    x = ints(65)
    threading.Thread(target=interrupt_once_running, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        run(body, x, grid=4)
    assert count_blocks(8) == 8


def count_blocks(blocks):
    run(grid_barrier, x := ints(1), grid=blocks)
    return x[0]


def test_threads_launch_at_once():
    results = {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: count_blocks(n)}))
        for n in range(1, 5)
    ]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert results == {n: n for n in range(1, 5)}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_launch():
    count_blocks(2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count_blocks, [5]).get(60) == 5


def test_long_work_under_a_lock_is_no_deadlock():
    def body(lock, x, total):
        done = arch.lane_idx() > 0
        while not done:
            if arch.atomic_cas(lock.iterator, cmp=0, val=1, sem="acquire") == 0:
                part = 0
                for i in range(cute.size(x)):
                    part += x[i]
                total[0] += part
                arch.store(lock.iterator, 0, sem="release")
                done = True

    run(body, ints(1), ints(200_000) + 1, total := ints(1), grid=3)
    assert total[0] == 6 * 200_000


@pytest.mark.parametrize("counts_in", ["register", "memory"])
def test_blocks_start_while_others_count_their_tries(counts_in):
    def body(x):
        arch.atomic_add(x.iterator, 1)
        tries = 0
        while arch.load(x.iterator, cute.Int32) < 40:
            tries += 1
            assert tries < 10**8
            if counts_in == "memory":
                x[1 + arch.block_idx()[0]] = tries

    run(body, x := ints(41), threads=1, grid=40)
    assert x[0] == 40


def test_a_poll_with_a_delay_or_an_untaken_branch_is_still_a_deadlock():
    def body(x):
        while arch.load(x.iterator + arch.block_idx()[0], cute.Int32) == 0:
            delay = 0
            while delay < x[0] + 8:
                delay += 1
            if delay < 0:
                cute.printf("never")

    x = ints(5)
    x[0] = 1
    with refused(cute.DeadlockError, "block (1,0,0)", "first of 4 blocks", at="while arch.load"):
        run(body, x, grid=5)
