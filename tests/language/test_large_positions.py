"""A position that would overflow an Int32 refuses the call; one that would not is left alone."""

import numpy as np
import pytest

import cute
from cute import Int32, Int64, Uint32, arch, tile
from cute.runtime import driver
from tests.fake_gpu import FakeDriver, OnGpu

HUGE = 2**31 + 2048
LAST_BLOCKS = HUGE // 1024 - 2


def refused():
    return pytest.raises(cute.ArgumentError, match="overflows the Int32")


def ones(*shape):
    """An array of any size that takes no memory."""
    return np.broadcast_to(np.int8(1), shape)


def bytes_at(address):
    return cute.make_ptr(cute.Int8, address, cute.AddressSpace.gmem)


def launcher(body, grid=2, block=32):
    kernel = cute.kernel(body)
    return cute.jit(lambda *given: kernel(*given).launch(grid=grid, block=block))


def by_start(x, out, first):
    block = arch.block_idx()[0]
    tile.store(out, tile.load(x, (first + block) * 1024, 1024).sum(), block)


def by_offsets(x, out, first):
    block = arch.block_idx()[0]
    at = ((first + block) << 10) + tile.iota(1024)
    tile.store(out, tile.load(x, at, mask=at < cute.size(x)).sum(), block)


def by_thread(x, out, first):
    i = (first + arch.block_idx()[0]) * 1024 + arch.thread_idx()[0]
    if i >= cute.size(x):
        return
    cute.arch.atomic_add(out.iterator + arch.block_idx()[0], Int32(x[i]) * 32)


@pytest.mark.parametrize("body", [by_start, by_offsets, by_thread])
def test_the_end_of_a_huge_array_needs_64_bits(body):
    run, out = launcher(body), np.zeros(2, np.int32)
    run(ones(HUGE), out, 2**21 - 2)  # The last blocks that an Int32 can reach.
    assert out.tolist() == [1024, 1024]
    with refused():
        run(ones(HUGE), out, LAST_BLOCKS)
    out[:] = 0
    run(ones(HUGE), out, np.int64(LAST_BLOCKS))
    assert out.tolist() == [1024, 1024]


def test_the_executor_refuses_and_reaches_the_same(checked):
    run, out = launcher(by_start), np.zeros(2, np.int32)
    with refused() as error:
        run(ones(HUGE), out, LAST_BLOCKS)
    assert "test_large_positions.py" in str(error.value)
    run(ones(HUGE), out, np.int64(LAST_BLOCKS))
    assert out.tolist() == [1024, 1024]


def test_a_position_does_not_wrap_back_into_a_small_array():
    with refused():
        launcher(by_start)(ones(4096), np.zeros(2, np.int32), 2**22)


def test_a_wrapped_position_does_not_pass_its_bounds_check():
    def guarded(x, first):
        if (i := (first + arch.block_idx()[0]) * 1024) < cute.size(x):
            x[i] = 1

    with refused():
        launcher(guarded, block=1)(np.zeros(4096, np.int8), 2**22)


def test_offsets_that_loops_carry():
    def counted(x, out, count):
        at = 0
        for _ in range(count):
            tile.store(out, tile.load(x, at, 32).sum(), 0)
            at += 2**29

    def until_the_end(x, out, first):
        i = first + arch.thread_idx()[0]
        while i < cute.size(x):
            out[arch.thread_idx()[0]] += x[i]
            i += 2**20

    run, out = launcher(counted, grid=1), np.zeros(32, np.int32)
    run(ones(HUGE), out, 4)
    assert out[0] == 32
    with refused():
        run(ones(HUGE), out, 5)
    run, out = launcher(until_the_end, grid=1), np.zeros(32, np.int32)
    (x := np.zeros(2**31 - 1, np.int8))[2**30 - 2**20 + 5] = 7
    run(x[: 2**30], out, 0)
    assert out[5] == out.sum() == 7
    with refused():  # The last step passes 2^31, and the loop would go on from a negative index.
        run(x, out, 0)


def test_a_row_times_a_stride_into_a_raw_pointer():
    @cute.kernel
    def kernel(x, address, rows, stride):
        pointer = cute.make_ptr(cute.Int8, address, cute.AddressSpace.gmem)
        if (row := arch.thread_idx()[0]) < rows:
            cute.make_tensor(pointer + row * stride, 1)[0] = 1

    run = cute.jit(lambda *given: kernel(*given).launch(block=1024))
    x = np.zeros(2**23 + 1, np.int8)
    run(x, np.int64(x.ctypes.data), 3, 2**22)  # Only threads that the guard stops would overflow.
    assert x[:: 2**22].tolist() == [1, 1, 1]
    with refused():
        run(x, np.int64(x.ctypes.data), 513, 2**22)


@pytest.mark.parametrize(
    "moved",
    [
        lambda start, row: bytes_at(start) + (row * 1024 + 1),
        lambda start, row: bytes_at(start) + (row << 10) + 1,
        lambda start, row: bytes_at(start + row * 1024 + 1),
    ],
)
@pytest.mark.parametrize("row", [2**22 + 1, -(2**22) - 1])
def test_a_raw_pointer_moved_by_a_row_from_memory(moved, row):
    def body(x, start, rows):
        cute.make_tensor(moved(start, rows[0]), 1)[0] = 1

    x = np.zeros(4, np.int8)
    launcher(body, 1, 1)(x, np.int64(x.ctypes.data - row * 1024), np.int32([row]))
    assert x.tolist() == [0, 1, 0, 0]


def test_a_raw_pointer_moved_by_a_uint32_from_memory():
    def body(x, starts, words):
        row, large, back, head, tail = (words[i] for i in range(5))
        offsets = row * 1024 + 1, large * 4, row * 1024 + back, (head - tail) * 4
        for at, offset in enumerate(offsets):
            cute.make_tensor(bytes_at(starts[at]) + offset, 1)[0] = 1

    x, words = np.zeros(4, np.int8), np.uint32([2**22, 2**31 + 1, 2**32 - 8, 1, 2**32 - 1])
    starts = x.ctypes.data + np.arange(4) - [2**32 + 1, 2**33 + 4, 2**32 - 8, 8]
    launcher(body, 1, 1)(x, starts, words)
    assert x.tolist() == [1, 1, 1, 1]


def test_a_raw_pointer_moved_by_a_shuffled_offset():
    def body(x, start, rows):
        offset = arch.shuffle_sync(rows[arch.thread_idx()[0]] * 1024, 5)
        cute.make_tensor(bytes_at(start) + offset, 1)[0] = 1

    x, rows = np.zeros(1, np.int8), np.arange(32, dtype=np.int32) * 2**22 + 1
    launcher(body, 1)(x, np.int64(x.ctypes.data - int(rows[5]) * 1024), rows)
    assert x[0] == 1


def test_a_product_of_extents_does_not_wrap():
    def body(x, out):
        out[0] = 1 / (x.shape[0] * x.shape[1])

    for run in (cute.jit(body), launcher(body, 1, 1)):
        run(ones(2**15, 2**15), out := np.zeros(1))
        assert out[0] == 2.0**-30
        with refused():
            run(ones(2**16, 2**16 + 1), out)


@cute.jit
def summed_in_a_for_loop(row, count):
    offset = cute.Int32(0)
    for _ in range(count):
        offset += row * 256
    return offset


@cute.jit
def summed_in_a_while_loop(row, count):
    offset, other = row * 256, row * 256
    while count > 1:
        offset, other, count = other + row * 256, offset + row * 256, count - 1
    return offset


@cute.jit
def set_in_a_branch_in_a_loop(row, count):
    offset = cute.Int32(0)
    for i in range(count):
        if i == 1:
            offset = row * 1024
    return offset


@cute.jit
def clamped(row, count):
    return max(row * 1024, count)


@pytest.mark.parametrize(
    "offset_of",
    [
        summed_in_a_for_loop,
        summed_in_a_while_loop,
        set_in_a_branch_in_a_loop,
        lambda row, count: cute.where(count > 0, row * 1024, 0),
        clamped,
    ],
)
def test_a_raw_pointer_moved_by_an_offset_from_control_flow(offset_of):
    def body(x, start, rows, count, low):
        low[0] = offset = offset_of(rows[0], count)
        cute.make_tensor(bytes_at(start) + offset, 1)[0] = 1
        cute.make_tensor(bytes_at(start) + (offset + 2), 1)[0] = 2

    x, row, low = np.zeros(4, np.int8), 2**22 + 1, np.zeros(1, np.int32)
    launcher(body, 1, 1)(x, np.int64(x.ctypes.data - row * 1024), np.int32([row]), 4, low)
    assert x.tolist() == [1, 0, 2, 0] and low[0] == 1024


def test_a_raw_pointer_moved_in_a_pipelined_loop():
    def body(x, start, rows, a, out):
        offset, total = rows[0] * 1024, tile.zeros((16, 64))
        for k in tile.pipelined(3, stages=2):
            total += tile.load(a, (k, 0, 0), (16, 64))
            total += cute.make_tensor(bytes_at(start) + offset, 1)[0]
            offset += 1
        tile.store(out, total)

    x, row, out = np.int8([1, 2, 4]), 2**22 + 1, np.zeros((16, 64), np.float32)
    a = np.ones((3, 16, 64), np.float32)
    launcher(body, 1, 128)(x, np.int64(x.ctypes.data - row * 1024), np.int32([row]), a, out)
    assert (out == 10).all()


def test_a_hash_that_moves_a_raw_pointer_still_wraps():
    def body(x, start, keys):
        mixed = keys[0] * 1_000_003
        cute.make_tensor(bytes_at(start) + (mixed - (mixed >> 2) * 4), 1)[0] = 1

    x = np.zeros(4, np.int8)
    launcher(body, 1, 1)(x, np.int64(x.ctypes.data), np.int32([2**20 + 1]))
    assert x.tolist() == [0, 0, 0, 1]


def test_a_row_that_is_read_from_memory():
    def flat(x, rows, out):
        out[0] = x[rows[0] * 1024 + 1]

    def by_modes(x, rows, out):
        out[0] = x[rows[0] * 64 + 1, rows[0] + 1]

    given = np.int32([5]), np.zeros(1, np.int8)
    with refused():
        launcher(flat, 1, 1)(np.zeros(HUGE, np.int8), *given)
    (x := np.zeros((2**16, 2**15 + 1), np.int8))[321, 6] = 9
    launcher(by_modes, 1, 1)(x, *given)
    assert given[1][0] == 9


def test_sizes_that_host_code_computes():
    @cute.kernel
    def kernel(x, out, count):
        if (i := arch.thread_idx()[0]) < count:
            out[i] = 1

    @cute.jit
    def as_a_grid(x, out):
        kernel(x, out, 1).launch(grid=cute.ceil_div(x.shape[0] * x.shape[1], 2**30))

    @cute.jit
    def as_a_bound(x, out):
        kernel(x, out, x.shape[0] * x.shape[1]).launch(block=32)

    @cute.jit
    def as_an_extent(x, out):
        flat = cute.make_tensor(x.iterator, x.shape[0] * x.shape[1])
        kernel(flat, out, 1).launch()

    for run in (as_a_grid, as_a_bound, as_an_extent):
        run(ones(2**15, 2**15), out := np.zeros(32, np.int8))
        assert out[0] == 1
        with refused():
            run(ones(2**16, 2**16), out)


def test_an_index_in_host_code():
    read = cute.jit(lambda x, row, stride: x[row * stride])
    assert read(np.arange(8), 2, 3) == 6
    with refused():
        read(np.arange(8), 2**16, 2**16)


def test_a_function_for_symbolic_sizes_checks_each_call():
    @cute.kernel
    def kernel(x, out):
        i = arch.block_idx()[0] * 2**20
        if i < cute.size(x):
            out[arch.block_idx()[0]] = x[i // x.shape[1], i % x.shape[1]]

    @cute.jit
    def sample(x, out):
        kernel(x, out).launch(grid=cute.ceil_div(cute.size(x), 2**20))

    compiled = cute.compile(sample, ones(2, 2), out := np.zeros(4096, np.int8))
    compiled(ones(2**16, 2**15), out)
    assert out.sum() == 2048
    with refused():
        compiled(ones(2**16, 2**16), out)


def test_a_hash_still_wraps():
    def scramble(table, out):
        i = arch.block_idx()[0] * 32 + arch.thread_idx()[0]
        h = (i + 7) * 1664525 * 22695477 + 1013904223
        if h < 2**30:
            out[i] = table[h % 100] + table[h & 63] + table[(h >> 26) + 32] + h

    table, out = np.arange(100, dtype=np.int32), np.zeros(64, np.int32)
    launcher(scramble)(table, out)
    h = (np.arange(64, dtype=np.int32) + 7) * 1664525 * 22695477 + 1013904223
    assert out.tolist() == np.where(h < 2**30, h % 100 + (h & 63) + (h >> 26) + 32 + h, 0).tolist()


def test_an_offset_that_wraps_only_where_it_is_not_used():
    def first_rows(x, rows, stride):
        row = arch.thread_idx()[0]
        at = row * stride
        if row + 1 <= rows:
            x[at] = 1

    launcher(first_rows, 1, 1024)(x := np.zeros(2**22 + 1, np.int8), 2, 2**22)
    assert x.sum() == 2


@pytest.fixture
def launch_on_fake_gpu(monkeypatch):
    """Launch a thread for each element of a huge array, with a driver that runs nothing."""
    fake = FakeDriver()
    monkeypatch.setattr(driver, "library", lambda: fake.library)
    driver.device.cache_clear()

    def launch(access, shape=(HUGE,), grid=HUGE // 1024):
        def body(x):
            access(x, arch.block_idx()[0], arch.thread_idx()[0])

        launcher(body, grid, 1024)(OnGpu(np.zeros(shape, np.int8)))
        return len(fake.launches)

    yield launch
    driver.device.cache_clear()


def storing_at(position):
    def access(x, block, thread):
        x[position(x, block, thread)] = 1

    return access


@cute.jit
def clamped(i, last):
    return min(i, last)


def through_a_register(i):
    held = cute.make_rmem_tensor(2, Int32)
    held[1] = i
    return held[1]


OVERFLOWING = {
    "shuffled": lambda x, b, t: arch.make_warp_uniform(b * 1024),
    "kept in a register": lambda x, b, t: through_a_register(b * 1024),
    "summed over a tile": lambda x, b, t: tile.full((1024,), b).sum(),
    "widened too late": lambda x, b, t: Int64(b * 1024) + t,
    "joined by or": lambda x, b, t: (b << 10) | t,
    "aligned by a mask": lambda x, b, t: (b * 1024 + t) & ~3,
    "cyclic": lambda x, b, t: (b * 1024) % cute.size(x),
    "clamped": lambda x, b, t: clamped(b * 1024, cute.size(x) - 1),
    "from the end": lambda x, b, t: cute.size(x) - 1 - b * 1024,
}
FITTING = {
    "widened": lambda x, b, t: Int64(b) * 1024 + t,
    "shuffled": lambda x, b, t: arch.make_warp_uniform(Int64(b) * 4096) // 4,
    "unsigned": lambda x, b, t: Uint32(b) * 1024 + Uint32(t),
    "neighbour": lambda x, b, t: ((b + t) ^ 1) + 5,
    "hash and mask": lambda x, b, t: ((b * 1664525 + t) * 22695477) & 0xFFFFFF,
    "hash and shift": lambda x, b, t: Uint32(b + t) * 2654435761 >> 1,
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_other_ways_to_overflow(launch_on_fake_gpu, name):
    with refused():
        launch_on_fake_gpu(storing_at(OVERFLOWING[name]))


@pytest.mark.parametrize("name", FITTING)
def test_valid_positions_in_a_huge_array(launch_on_fake_gpu, name):
    assert launch_on_fake_gpu(storing_at(FITTING[name])) == 1


def test_an_unsigned_position_overflows_at_2_to_the_32(launch_on_fake_gpu):
    with refused():
        launch_on_fake_gpu(storing_at(FITTING["unsigned"]), grid=2**22 + 1)


def test_an_unsigned_product_of_a_value_from_memory(launch_on_fake_gpu):
    access = storing_at(lambda x, b, t: Uint32(x[0]) * 1024)
    assert launch_on_fake_gpu(access) == 1
    with refused():
        launch_on_fake_gpu(access, shape=(2**32 + 1,))


def test_a_flat_index_into_a_matrix(launch_on_fake_gpu):
    with refused():
        launch_on_fake_gpu(storing_at(lambda x, b, t: b * 1024 + t), shape=(HUGE // 1024, 1024))


def test_an_address_as_an_integer(launch_on_fake_gpu):
    def access(x, block, thread):
        address = x.iterator.toint() + block * 1024
        cute.make_tensor(cute.make_ptr(cute.Int8, address, cute.AddressSpace.gmem), 1)[0] = 1

    with refused():
        launch_on_fake_gpu(access)


def test_a_loop_that_ends_with_break(launch_on_fake_gpu):
    @cute.jit
    def access(x, block, i):
        while True:
            if i >= cute.size(x):
                break
            x[i] = 1
            i += 1024

    with refused():
        launch_on_fake_gpu(access, grid=1)
