"""What each check says, and what it lets pass."""

import os
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

import cute
from cute import arch
from cute.isa.instructions import INSTRUCTIONS
from tests.helpers import refused
from tests.language.case import launching


def run(body, *arrays, threads=64, **launch):
    launching(cute.kernel(body), threads, **launch)(*arrays)


def shared(count, dtype=cute.Int32):
    return cute.utils.SmemAllocator().allocate_tensor(dtype, count)


def ints(*shape):
    return np.zeros(shape, np.int32)


def thread():
    return arch.thread_idx()[0]


def reverse(x):
    s = shared(64)
    s[thread()] = 0
    arch.sync_threads()
    s[thread()] = x[thread()]
    x[thread()] = s[63 - thread()]


def test_a_race_names_both_lines_both_threads_and_the_element(checked):
    with pytest.raises(cute.RaceError) as caught:
        run(reverse, ints(64))
    text, lines = str(caught.value), [line.quote()[0] for line in caught.value.lines]
    assert "element 0 of a shared array of 64 Int32s" in text
    assert "thread (0,0,0) of block (0,0,0) writes" in text and "thread (63,0,0)" in text
    assert {"s[thread()] = x[thread()]", "x[thread()] = s[63 - thread()]"} <= set(lines)


@pytest.mark.parametrize(("writer", "reader"), [(0, 63), (63, 0), (3, 4)])
def test_a_race_is_found_whichever_thread_runs_first(checked, writer, reader):
    def body(x):
        s = shared(1)
        if thread() == 0:
            s[0] = 0
        arch.sync_threads()
        if thread() == writer:
            s[0] = 1
        if thread() == reader:
            x[0] = s[0]

    with refused(cute.RaceError, f"thread ({writer},0,0)", f"thread ({reader},0,0)"):
        run(body, ints(1))


def test_checks_end_with_their_context():
    with cute.testing.checked(), cute.testing.checked():
        pass
    x = ints(64)
    run(reverse, x)
    assert not x.any()


@pytest.mark.parametrize(("setting", "is_on"), [("1", True), ("0", False), ("", False)])
@pytest.mark.slow
def test_the_environment_turns_checks_on(setting, is_on):
    script = f"from {__name__} import *; run(reverse, ints(64))"
    environment = os.environ | {"CUTE_CHECK": setting}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, b"RaceError" in done.stderr) == (is_on, is_on)


def test_neighbouring_bytes_and_shared_reads_are_no_race(checked):
    def body(x):
        s = shared(64, cute.Int8)
        s[thread()] = thread()
        arch.sync_warp()
        x[thread()] = s[thread() ^ 1] + s[thread() & 32]

    run(body, x := ints(64))
    assert x.tolist() == [(i ^ 1) + (i & 32) for i in range(64)]


def test_a_warps_barrier_orders_no_other_warp(checked):
    def body(x):
        s = shared(64)
        s[thread()] = 1
        arch.sync_warp()
        x[thread()] = s[thread() % 32]

    with refused(cute.RaceError):
        run(body, ints(64))


def test_a_relaxed_flag_orders_nothing(checked):
    def body(x):
        flag, message = shared(1), shared(1)
        if thread() == 0:
            flag[0] = 0
        arch.sync_threads()
        if thread() == 32:
            message[0] = 1
            arch.store(flag.iterator, 1)
        if thread() == 0:
            while arch.load(flag.iterator, cute.Int32) == 0:
                pass
            x[0] = message[0]

    with refused(cute.RaceError, at="x[0] = message[0]"):
        run(body, ints(1))


def test_uninitialized_shared_memory():
    def body(x):
        s = shared(65)
        s[thread()] = 1
        arch.sync_threads()
        x[thread()] = s[thread() + 1]

    run(body, x := ints(64))
    assert x[-2:].tolist() == [1, -1]
    with (
        cute.testing.checked(),
        refused(cute.MemoryAccessError, "element 64", "nothing has written"),
    ):
        run(body, x)


@pytest.mark.parametrize("offset", [1, -1, 1 << 28])
def test_no_access_leaves_the_arrays_even_unchecked(offset):
    def body(x, offset):
        x[thread() + offset] = 1

    whole = ints(66)
    with refused(cute.MemoryAccessError, "out of bounds", "`arguments[0]`", "(64):(1)", at="x["):
        run(body, whole[1:65], offset)
    assert whole[0] == whole[65] == 0


def test_an_access_may_not_stray_into_another_array_or_a_gap(checked):
    def body(x, y, column):
        x[0, column] = 1

    whole = ints(4, 8)
    with refused(cute.MemoryAccessError, "offset 5", "(4,4):(8,1)"):
        run(body, whole[:, :4], ints(1), 5, threads=1)
    with refused(cute.MemoryAccessError, "offset 16", "(2,8):(8,1)"):
        run(body, whole[:2], whole[2:], 16, threads=1)


def test_a_shared_array_may_not_stray_into_the_next(checked):
    def body():
        first, _ = shared(60), shared(64)
        first[thread()] = 1

    with refused(cute.MemoryAccessError, "element 60 of a shared array of 60", at="first["):
        run(body)


def test_registers_have_bounds():
    def body(x):
        registers = cute.make_rmem_tensor(4, cute.Int32)
        registers[thread()] = 1

    with refused(cute.MemoryAccessError, "register tensor of 16 bytes"):
        run(body, ints(1))


def test_a_false_promise_of_alignment():
    def body(x):
        address = (x.iterator + thread()).toint()
        four = cute.make_tensor(cute.make_ptr(cute.Int32, address, assumed_align=16), 4)
        four.fill(1)

    with refused(cute.MemoryAccessError, "4 bytes past a 16-byte boundary", at="fill"):
        run(body, cute.runtime.from_dlpack(ints(16), assumed_align=16), threads=2)


def test_a_failed_assert_names_its_thread():
    def body(x):
        assert x[thread()] == 0, "100% zero"

    x = ints(64)
    x[9] = 1
    with refused(cute.RunTimeCheckError, "100% zero", "thread (9,0,0)", at="assert"):
        run(body, x)


def test_lanes_at_different_barriers(checked):
    def body(x):
        if thread() % 2:
            arch.sync_threads()
            x[0] = 1
        else:
            arch.sync_threads()

    with refused(cute.BarrierError, "diverged"):
        run(body, ints(1))


@pytest.mark.slow
def test_every_instruction_has_a_model():
    from cute.dialects.targets.cpu.calls import Calls
    from cute.dialects.targets.cpu.kernels import MODELLED_AS_PTX

    expanded = {"inline_ptx", *(name.removeprefix("isa.") for name in MODELLED_AS_PTX)}
    for name in INSTRUCTIONS.keys() - expanded:
        assert hasattr(Calls, f"_isa_{name}") or cute.executor.address_of(f"cute_{name}").value


def test_mbarriers_may_run_on_only_into_an_array_of_their_own_size(checked):
    def body(x, index, count):
        full, _, _ = (shared(each, cute.Int64) for each in (2, count, 2))
        arch.mbarrier_init(full.iterator + index, 1)

    run(lambda x: body(x, 3, 2), ints(1), threads=1)
    for index, count in [(4, 2), (2, 3)]:
        with refused(cute.MemoryAccessError, "out of bounds"):
            run(lambda x: body(x, index, count), ints(1), threads=1)  # noqa: B023


def test_an_access_may_not_stray_into_a_neighbouring_view(checked):
    def body(x, y, column):
        y[0, column] = 1

    whole = ints(2, 8)
    for x, y, column in [(whole[:1], whole[1:], -1), (whole[:, :4], whole[:, 4:], 4)]:
        with refused(cute.MemoryAccessError, "`arguments[1]`"):
            run(body, x, y, column, threads=1)


def test_a_sliding_window_has_no_gaps_to_fall_into(checked):
    def body(x, y):
        y[thread()] = x[thread()]

    window = np.lib.stride_tricks.as_strided(np.arange(64, dtype=np.int32), (15, 3), (16, 12))
    run(body, window, y := ints(15, 3), threads=45)
    assert np.array_equal(y, window)


def test_the_last_array_has_the_rest_of_the_launchs_memory(checked):
    def body(x):
        rest = cute.make_tensor(shared(1).iterator, arch.get_dyn_smem_size() // 4)
        rest[thread()] = thread()
        x[thread()] = rest[thread()] + cute.size(rest)

    run(body, x := ints(64), smem=256)
    assert x.tolist() == list(range(64, 128))
    with refused(cute.MemoryAccessError, "out of bounds"):
        run(body, x, smem=128)


def exchange(publish, offset=0):
    def body(x):
        own, _ = shared(64), shared(64)
        own[thread()] = 1
        publish()
        other = arch.map_dsmem_ptr(own.iterator, 1 - arch.block_idx_in_cluster())
        x[0] = cute.make_tensor(other, 128)[thread() + offset]
        arch.cluster_arrive()
        arch.cluster_wait()

    run(body, ints(1), grid=2, cluster=2)


@pytest.mark.parametrize(
    ("fence", "is_enough"),
    [
        (arch.fence_acq_rel_cluster, True),
        (arch.fence_acq_rel_cta, False),
        (arch.mbarrier_init_fence, False),
    ],
)
def test_a_relaxed_cluster_barrier_passes_on_what_a_wide_enough_fence_did(
    checked, fence, is_enough
):
    with nullcontext() if is_enough else refused(cute.RaceError, "a race on"):
        exchange(lambda: (fence(), arch.cluster_arrive_relaxed(), arch.cluster_wait()))


def test_another_blocks_memory_has_a_start_and_bounds(checked):
    with refused(cute.RaceError, "may not have started"):
        exchange(lambda: None)
    with refused(cute.MemoryAccessError, "element 64 of a shared array of 64"):
        exchange(lambda: (arch.cluster_arrive(), arch.cluster_wait()), offset=1)


def test_an_mbarrier_may_not_be_written_over():
    def body():
        barrier = shared(1, cute.Int64)
        arch.mbarrier_init(barrier.iterator, 1)
        barrier[0] = 0
        arch.mbarrier_arrive(barrier.iterator)

    with refused(cute.BarrierError, "written over", at="mbarrier_arrive"):
        run(body, threads=1)


def test_registers_come_from_the_blocks_own_pool():
    def body(given_up):
        if thread() < 128:
            arch.setmaxregister_decrease(given_up)
        else:
            arch.setmaxregister_increase(240)

    run(lambda: cute.jit(body)(24), threads=384)
    with refused(cute.DeadlockError, "240 registers"):
        run(lambda: cute.jit(body)(32), threads=384)
    with refused(cute.BarrierError, "from 168 registers to 200"):
        run(lambda: cute.jit(body)(200), threads=384)
