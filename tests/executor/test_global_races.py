"""Races in global memory, and the orders that atomics and fences make."""

import mmap

import numpy as np
import pytest

import cute
from cute import Int32, arch, tile
from cute.nvgpu import cpasync
from cute.utils import SmemAllocator
from tests.helpers import refused
from tests.language.case import aligned, launching

pytestmark = pytest.mark.usefixtures("checked")


def run(body, *arrays, threads=32, **launch):
    launching(cute.kernel(body), threads, **launch)(*arrays)


def ints(*shape):
    return np.zeros(shape, np.int32)


def thread():
    return arch.thread_idx()[0]


def block():
    return arch.block_idx()[0]


def racing(*phrases):
    return refused(cute.RaceError, "a race on global memory", *phrases)


@pytest.mark.parametrize(("threads", "grid"), [(2, 1), (1, 2)])
def test_a_sum_needs_atomics(threads, grid):
    def body(total):
        total[0] += thread() + block()

    with racing("element offset 0", "reads it", "writes it"):
        run(body, ints(1), threads=threads, grid=grid)


def test_a_race_names_both_lines_and_both_threads():
    def body(x, out):
        if block() == 0 and thread() == 3:
            x[5] = 1
        if block() == 2 and thread() == 7:
            out[0] = x[5]

    with pytest.raises(cute.RaceError) as caught:
        run(body, ints(8), ints(1), grid=3)
    assert {"x[5] = 1", "out[0] = x[5]"} <= {line.quote()[0] for line in caught.value.lines}
    for phrase in ("(3,0,0) of block (0,0,0) writes", "(7,0,0) of block (2,0,0) reads", "offset 5"):
        assert phrase in str(caught.value)


USES = ["load", "store", "atomic load", "atomic store", "atomic sum", "vector load", "byte store"]


@cute.jit
def use(x, out, number, value):
    if number == 0:
        out[value] = x[1]
    elif number == 1:
        x[1] = value
    elif number == 2:
        out[value] = arch.load(x.iterator + 1, Int32, sem="relaxed", scope="gpu")
    elif number == 3:
        arch.store(x.iterator + 1, value, sem="relaxed", scope="gpu")
    elif number == 4:
        arch.atomic_add(x.iterator + 1, value)
    elif number == 5:
        out[value] = x.load().reduce(cute.ReductionOp.ADD, 0, 0)
    else:
        cute.recast_tensor(x, cute.Int8)[6] = cute.Int8(value)


@pytest.mark.parametrize("between", ["threads", "blocks", "threads with a barrier"])
def test_every_pair_of_accesses(between):
    def body(x, out, numbers):
        for who in range(2):
            if thread() + block() == who:
                use(x, out, numbers[who], who + 1)
            if cute.const_expr("barrier" in between):
                arch.sync_threads()

    sizes = {"threads": 1, "grid": 2} if between == "blocks" else {"threads": 2}
    launch = launching(cute.kernel(body), **sizes)
    for a, first in enumerate(USES):
        for b, second in enumerate(USES):
            arguments = aligned(ints(4)), ints(3), np.array([a, b], np.int32)
            commute = any(word in first and word in second for word in ("load", "atomic"))
            if commute or "barrier" in between:
                launch(*arguments)
            else:
                with racing():
                    launch(*arguments)


@pytest.mark.parametrize(("scope", "most_blocks"), [("cta", 1), ("cluster", 2)])
def test_atomics_race_outside_their_scope(scope, most_blocks):
    def body(total):
        arch.atomic_add(total.iterator, Int32(1), scope=scope)

    run(body, total := ints(1), grid=most_blocks, cluster=most_blocks)
    assert total[0] == 32 * most_blocks
    with racing("a scope that includes both blocks"):
        run(body, total, grid=2 * most_blocks, cluster=2)


def test_tile_stores_of_two_blocks_that_overlap():
    def body(y, step):
        tile.store(y, tile.full((128,), 1.0) * block(), block() * step[0])

    launch, y = launching(cute.kernel(body), 128, grid=2), np.zeros(256, np.float32)
    launch(y, ints(1) + 128)
    assert y.sum() == 128
    with racing("give each block its own elements"):
        launch(y, ints(1) + 90)


def test_neighbouring_bytes_do_not_race():
    def body(x):
        x[32 * block() + thread()] += cute.Int8(thread())

    x = np.ones(96, np.int8)
    run(body, x, grid=3)
    assert np.array_equal(x, np.arange(96) % 32 + 1)


@pytest.mark.parametrize("writer", [0, 17, 63])
def test_a_write_races_with_any_of_many_readers(writer):
    def body(x, out):
        out[thread()] = x[0]
        arch.sync_warp()
        if thread() == writer:
            x[0] = 1

    with racing():
        run(body, ints(1), ints(64), threads=64)


def test_stores_of_one_value_do_not_race():
    def body(flag, out):
        flag[0] = 7
        arch.shuffle_sync(thread(), 0)  # This lets the other lanes store, and orders nothing.
        out[block(), thread()] = flag[0]

    out = ints(4, 64)
    run(body, ints(1), out, threads=64, grid=4)
    assert (out == 7).all()


@pytest.mark.parametrize("writes", [False, True])
def test_stores_of_one_value_race_with_other_accesses(writes):
    def body(flag, out):
        if thread() < 32:
            flag[0] = 7
        elif cute.const_expr(writes):
            flag[0] = 8
        else:
            out[thread()] = flag[0]

    with racing():
        run(body, ints(1), ints(64), threads=64)


def test_arguments_that_overlap():
    def body(x, y):
        y[thread()] = x[thread()]

    x = ints(33)
    run(body, x[:32], x[:32])
    with racing():
        run(body, x[:32], x[1:])


def test_successive_kernels_are_ordered():
    @cute.kernel
    def step(x, y):
        arch.griddepcontrol_wait()
        y[block()] = x[3 - block()] + 1
        arch.griddepcontrol_launch_dependents()

    @cute.jit
    def host(x, y):
        step(x, y).launch(grid=4, block=1)
        step(y, x).launch(grid=4, block=1, use_pdl=True)

    x = np.arange(4, dtype=np.int32)
    host(x, ints(4))
    assert x.tolist() == [2, 3, 4, 5]


def test_a_huge_array_costs_only_what_is_touched():
    def body(x):
        x[block(), thread()] = 1

    x = np.frombuffer(mmap.mmap(-1, 2**31), np.int32).reshape(16, -1)
    launch = launching(cute.kernel(body), 32, grid=16)
    launch(x)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # This resets the peak.
    before = peak_kilobytes()
    launch(x)
    assert peak_kilobytes() - before < 20_000 and x[:, :33].sum() == 16 * 32


def peak_kilobytes():
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("VmHWM"))


@cute.jit
def wait_for(flag, value, sem="acquire", scope="gpu"):
    while arch.load(flag, Int32, sem=sem, scope=scope) < value:
        pass


def passing_a_message(write, read, *, within_a_block=False):
    def body(data, flags, out):
        place = SmemAllocator().allocate_tensor(Int32, 1) if within_a_block else data
        if thread() + block() == 1:
            place[0] = 5
            write(flags.iterator)
        else:
            read(flags.iterator)
            out[0] = place[0]

    out, sizes = ints(1), {"threads": 2} if within_a_block else {"threads": 1, "grid": 2}
    run(body, ints(1), ints(2), out, **sizes)
    assert out[0] == 5


def signal(flag, sem="release", scope="gpu"):
    arch.store(flag, Int32(1), sem=sem, scope=scope)


def acquire(flag):
    wait_for(flag, 1)


def fenced_signal(flag, fence=arch.fence_acq_rel_gpu):
    fence()
    arch.atomic_add(flag, Int32(1))


def fenced_wait(flag, fence=arch.fence_acq_rel_gpu):
    wait_for(flag, 1, "relaxed")
    fence()


@pytest.mark.parametrize(("write", "read"), [(signal, fenced_wait), (fenced_signal, acquire)])
@pytest.mark.parametrize("within_a_block", [False, True])
def test_a_flag_passes_data_on(write, read, within_a_block):
    passing_a_message(write, read, within_a_block=within_a_block)


UNORDERED = {
    "a relaxed write": (lambda flag: signal(flag, "relaxed"), acquire),
    "a relaxed read": (signal, lambda flag: wait_for(flag, 1, "relaxed")),
    "a release of another flag": (
        lambda flag: (signal(flag + 1), signal(flag, "relaxed")),
        acquire,
    ),
    "a fence before the read": (
        signal,
        lambda flag: (arch.fence_acq_rel_gpu(), wait_for(flag, 1, "relaxed")),
    ),
}
TOO_NARROW = {
    "a release": (lambda flag: signal(flag, scope="cta"), acquire),
    "the writer's fence": (lambda flag: fenced_signal(flag, arch.fence_acq_rel_cta), acquire),
    "the reader's fence": (signal, lambda flag: fenced_wait(flag, arch.fence_acq_rel_cluster)),
}


@pytest.mark.parametrize("mistake", UNORDERED)
@pytest.mark.parametrize("within_a_block", [False, True])
def test_an_acquire_follows_only_the_release_that_it_observes(mistake, within_a_block):
    with refused(cute.RaceError, "a race on", "reads it"):
        passing_a_message(*UNORDERED[mistake], within_a_block=within_a_block)


@pytest.mark.parametrize("mistake", TOO_NARROW)
def test_a_scope_must_hold_both_blocks(mistake):
    with racing():
        passing_a_message(*TOO_NARROW[mistake])


@pytest.mark.parametrize("middle", ["sum", "store"])
def test_a_release_sequence_continues_through_atomic_adds_but_not_stores(middle):
    def body(data, flag, out):
        if block() == 0:
            data[0] = 5
            signal(flag.iterator)
        elif block() == 1:
            wait_for(flag.iterator, 1, "relaxed")
            if cute.const_expr(middle == "sum"):
                arch.atomic_add(flag.iterator, Int32(1))
            else:
                arch.store(flag.iterator, Int32(2), sem="relaxed", scope="gpu")
        else:
            wait_for(flag.iterator, 2, "relaxed")
            wait_for(flag.iterator, 2)
            out[0] = data[0]

    if middle == "sum":
        run(body, ints(1), ints(1), out := ints(1), threads=1, grid=3)
        assert out[0] == 5
    else:
        with racing():
            run(body, ints(1), ints(1), ints(1), threads=1, grid=3)


@pytest.mark.parametrize("fencing", ["one thread", "every thread", "no thread"])
def test_the_last_block_sums_the_others_parts(fencing):
    blocks = 300

    def body(parts, count, out):
        is_last = SmemAllocator().allocate_tensor(Int32, 1)
        parts[block(), thread()] = block()
        if cute.const_expr(fencing == "every thread"):
            arch.fence_acq_rel_gpu()
        arch.sync_threads()
        if thread() == 0:
            sem = "acq_rel" if fencing == "one thread" else "relaxed"
            is_last[0] = Int32(arch.atomic_add(count.iterator, Int32(1), sem=sem) == blocks - 1)
        arch.sync_threads()
        if is_last[0]:
            if cute.const_expr(fencing == "every thread"):
                arch.fence_acq_rel_gpu()
            for other in range(blocks):
                out[thread()] += parts[other, 63 - thread()]
            if thread() == 0:
                count[0] = 0

    arguments = (ints(blocks, 64), count := ints(1), out := ints(64))
    if fencing == "no thread":
        with racing():
            run(body, *arguments, threads=64, grid=blocks)
    else:
        run(body, *arguments, threads=64, grid=blocks)
        assert (out == sum(range(blocks))).all() and count[0] == 0


@pytest.mark.parametrize("cluster", [1, 2])
def test_order_passes_along_a_chain_of_flags(cluster):
    """As in serial split-K. Each block also reads what the first wrote."""

    def body(sums, first, flags):
        if block() == 0:
            first[thread()] = thread()
        elif thread() == 0:
            wait_for(flags.iterator + block() - 1, 1)
        arch.sync_threads()
        sums[(thread() + block()) % 32] += first[(thread() + block()) % 32]
        arch.sync_threads()
        if thread() == 5:
            signal(flags.iterator + block())

    run(body, sums := ints(32), ints(32), ints(40), grid=40, cluster=cluster)
    assert np.array_equal(sums, 40 * np.arange(32))


@pytest.mark.parametrize("sem", ["acquire", "relaxed"])
def test_a_scan_with_decoupled_look_back(sem):
    """A block's status becomes 1 once its own sum is written, and 2 once its prefix sum is."""

    def body(x, sums, prefixes, status):
        total, other = x[block()], block() - 1
        sums[block()] = total
        signal(status.iterator + block())
        while other >= 0:
            wait_for(status.iterator + other, 1, "relaxed")
            if arch.load(status.iterator + other, Int32, sem=sem) == 2:
                total += prefixes[other]
                break
            total += sums[other]
            other -= 1
        prefixes[block()] = total
        arch.store(status.iterator + block(), Int32(2), sem="release")

    x, prefixes = np.arange(500, dtype=np.int32), ints(500)
    if sem == "relaxed":
        with racing():
            run(body, x, ints(500), prefixes, ints(500), threads=1, grid=500)
    else:
        run(body, x, ints(500), prefixes, ints(500), threads=1, grid=500)
        assert np.array_equal(prefixes, x.cumsum())


def test_a_lock():
    def body(lock, total):
        while arch.atomic_cas(lock.iterator, cmp=Int32(0), val=Int32(1), sem="acquire") != 0:
            pass
        total[0] += 1
        arch.store(lock.iterator, Int32(0), sem="release", scope="gpu")

    run(body, ints(1), total := ints(1), grid=6)
    assert total[0] == 6 * 32


def test_a_barrier_of_the_whole_grid():
    def body(x, count):
        for step in range(4):
            x[(step + 1) % 2, block(), thread()] = x[step % 2, (block() + 1) % 5, thread()] + 1
            arch.sync_threads()
            if thread() == 0:
                fenced_signal(count.iterator)
                wait_for(count.iterator, 5 * (step + 1), "relaxed")
                arch.fence_acq_rel_gpu()
            arch.sync_threads()

    run(body, x := ints(2, 5, 32), ints(1), grid=5)
    assert (x[0] == 4).all()


@pytest.mark.parametrize("is_relaxed", [False, True])
def test_a_clusters_barrier(is_relaxed):
    def body(x, out):
        x[block()] = block()
        arch.cluster_arrive_relaxed() if is_relaxed else arch.cluster_arrive()
        arch.cluster_wait()
        out[block()] = x[block() ^ 1]

    if is_relaxed:
        with racing():
            run(body, ints(4), ints(4), threads=1, grid=4, cluster=2)
    else:
        run(body, ints(4), out := ints(4), threads=1, grid=4, cluster=2)
        assert out.tolist() == [1, 0, 3, 2]


def copy(op, source, target, **options):
    cute.copy(cute.make_copy_atom(op, Int32, num_bits_per_copy=128), source, target, **options)


@pytest.mark.parametrize("engine", ["cp.async", "a TMA load"])
def test_a_source_is_in_use_until_its_copy_is_waited_for(engine):
    def body(x, is_early):
        smem = SmemAllocator()
        stage, full = smem.allocate_tensor(Int32, 4, 16), smem.allocate_array(cute.Int64, 1)
        arch.mbarrier_init(full, 1)
        if cute.const_expr(engine == "cp.async"):
            copy(cpasync.CopyG2SOp(), x, stage)
            arch.cp_async_mbarrier_arrive_noinc(full)
        else:
            arch.mbarrier_arrive_and_expect_tx(full, 16)
            copy(cpasync.CopyBulkG2SOp(), x, stage, mbar_ptr=full)
        if is_early[0]:
            x[2] = 1
        arch.mbarrier_wait(full, 0)
        x[2] = 2

    launch = launching(cute.kernel(body), 1)
    launch(aligned(ints(4)), ints(1))
    with racing(f"reads it with {engine}"):
        launch(aligned(ints(4)), ints(1) + 1)


def storing(op, value, *, waits_for_writes=True, reads_back=False):
    def body(x, out):
        stage = SmemAllocator().allocate_tensor(Int32, 4, 16)
        stage.fill(value())
        arch.fence_view_async_shared()
        copy(op, stage, x)
        arch.cp_async_bulk_commit_group()
        arch.cp_async_bulk_wait_group(0, read=not waits_for_writes)
        if cute.const_expr(reads_back):
            out[0] = x[1]

    run(body, aligned(x := ints(4)), out := ints(1), threads=1, grid=1 if reads_back else 3)
    return out[0] if reads_back else x[1]


def test_tma_stores_of_several_blocks():
    assert storing(cpasync.CopyBulkS2GOp(), lambda: 4) == 4
    with racing("writes it with a TMA store"):
        storing(cpasync.CopyBulkS2GOp(), block)


def test_a_tma_store_is_complete_only_after_a_wait_for_its_writes():
    assert storing(cpasync.CopyBulkS2GOp(), lambda: 4, reads_back=True) == 4
    with racing("writes it with a TMA store", "without read=True"):
        storing(cpasync.CopyBulkS2GOp(), lambda: 4, waits_for_writes=False, reads_back=True)
