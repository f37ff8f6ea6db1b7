"""Pure tile kernels as loops on the CPU: their numbers, their faults and their threads."""

import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch

import cute
from cute import tile
from cute.dialects.targets import native
from cute.runtime import cpus
from cute.tile.backends.cpu import processor
from cute.tile.backends.cpu.kernel import BlockEmitter
from tests.helpers import refused
from tests.tile.support import numbers


def built(body, *arrays, **launch):
    kernel = cute.kernel(body)

    @cute.jit
    def host(*given):
        kernel(*given).launch(**{"block": 128, **launch})

    function = cute.compile(host, *arrays)
    assert function._program.has_pure_kernels
    return function


def loop(body, *arrays, **launch):
    built(body, *arrays, **launch)(*arrays)


@pytest.fixture
def threads():
    yield cute.runtime.set_num_threads
    cute.runtime.set_num_threads(None)


FUNCTIONS = {
    "exp": (cute.exp, torch.exp, 2),
    "fast exp": (lambda x: cute.exp(x, fastmath=True), torch.exp, 4),
    "exp2": (cute.exp2, torch.exp2, 2),
    "log": (cute.log, torch.log, 3),
    "log2": (cute.log2, torch.log2, 4),
    "log10": (cute.log10, torch.log10, 4),
    "tanh": (cute.tanh, torch.tanh, 4),
    "erf": (cute.erf, torch.erf, 6),
    "rsqrt": (cute.rsqrt, torch.rsqrt, 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_a_few_ulps(name):
    function, reference, ulps = FUNCTIONS[name]

    def kernel(x, y):
        at = cute.arch.block_idx()[0] * 1024
        tile.store(y, function(tile.load(x, at, 1024)), at)

    spread = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    edges = torch.tensor([0.0, -0.0, 1, math.inf, -math.inf, math.nan, 88.7, 88.8, -103.9, 128])
    x = torch.cat([spread, edges, torch.linspace(-10, 10, 200_001)])
    loop(kernel, x, y := torch.empty_like(x), grid=cute.ceil_div(len(x), 1024))
    exact, tiny = reference(x.double()), torch.finfo().tiny
    if "fast" in name:  # It overflows a little early, and flushes what is not normal.
        y, exact = y[~((x > 88) & (x < 89))], exact[~((x > 88) & (x < 89))]
    exact = torch.where(exact.float().isinf(), exact.float(), exact)
    floor = tiny if "fast" in name else tiny * 2**-22
    torch.testing.assert_close(y.double(), exact, rtol=ulps * 2**-23, atol=floor, equal_nan=True)


def test_a_store_through_a_computed_address_may_reach_any_load():
    def kernel(x, out):
        address = cute.Int64(out.shape[0]) * 4 + x.iterator.toint()
        pointer = cute.make_ptr(cute.Float32, address, cute.AddressSpace.gmem)
        later = cute.make_tensor(pointer, cute.make_layout(97))
        for iteration in cute.range(3):
            old = tile.load(x, 0, 128)
            tile.store(later, tile.full(128, cute.Float32(iteration + 1)), 0)
            tile.store(out, old, (iteration, 0))

    loop(kernel, torch.zeros(100), out := torch.zeros(3, 128))
    assert out[:, 5].tolist() == out[:, 98].tolist() == [0, 1, 2]


def test_a_swizzled_view_is_loaded_again_after_a_store_to_it():
    def kernel(x, alias, out):
        layout = cute.make_composed_layout(cute.make_swizzle(2, 0, 2), 128, cute.make_layout(32))
        for iteration in cute.range(3):
            tile.store(out, tile.load(cute.make_tensor(x.iterator, layout), 0, 32), (iteration, 0))
            tile.store(alias, tile.full(128, cute.Float32(iteration + 1)), 0)

    whole, out = np.zeros(256, np.float32), np.zeros((3, 32), np.float32)
    loop(kernel, whole[:160], whole[:127:-1], out)
    assert out[:, 5].tolist() == [0, 1, 2]


def test_a_sum_of_a_hundred_million_is_as_accurate_as_numpys():
    size, chunk = 10**8, 1 << 16

    def kernel(x, sums):
        block = cute.arch.block_idx()[0]
        tile.store(sums, tile.load(x, block * chunk, chunk).sum(keepdims=True), block)

    x = np.random.default_rng(0).random(size, np.float32)
    sums, total = np.empty(cute.ceil_div(size, chunk), np.float32), np.empty(1, np.float32)
    loop(kernel, x, sums, grid=len(sums))
    loop(kernel, sums, total)
    exact = x.sum(dtype=np.float64)
    assert abs(total[0] - exact) <= max(abs(x.sum() - exact), np.spacing(total[0]))


@pytest.mark.parametrize("axis", [0, 1])
def test_argmax_takes_the_first_of_equals_and_of_nans(axis):
    def kernel(x, most, least):
        values = tile.load(x, (0, 0), (133, 133))
        tile.store(most, values.argmax(axis))
        tile.store(least, values.argmin(axis))

    x = numbers(133, 133, dtype=torch.float32).numpy()
    x[5, 130] = x[5, 7] = x[132, 7] = math.nan
    x[9], x[:, 9] = -math.inf, -math.inf
    loop(kernel, x, *(found := np.empty((2, 133), np.int32)))
    assert np.array_equal(found, [x.argmax(axis), x.argmin(axis)])


def test_integers_are_rounded_to_bfloat16_once():
    def kernel(x, y):
        tile.store(y, tile.load(x, 0, 64).to(cute.BFloat16))

    for dtype, top in {torch.int32: 30, torch.int64: 60}.items():
        x = torch.tensor([2**top + 2 ** (top - 8) + each for each in (-1, 0, 1)], dtype=dtype)
        loop(kernel, torch.cat([x, -x]), y := torch.zeros(6, dtype=torch.bfloat16))
        assert (y.double() / 2**top).tolist() == [1, 1, 1 + 2**-7, -1, -1, -1 - 2**-7]


def test_a_load_keeps_its_values_when_another_argument_overwrites_them():
    def kernel(x, y):
        tile.store(y, tile.load(x, (0, 0), (64, 64)).T + 1)

    x = numbers(64, 64, dtype=torch.float32)
    wanted, function = x.T + 1, built(kernel, x, x)
    function(x, y := torch.empty(64, 64))
    function(x, x)
    assert torch.equal(y, wanted) and torch.equal(x, wanted)


def test_a_load_keeps_its_values_when_tensors_reach_past_their_arguments():
    @cute.kernel
    def kernel(*rows):
        source, target = (cute.make_tensor(x.iterator, cute.make_layout(192)) for x in rows)
        tile.store(target, tile.load(source))

    @cute.jit
    def shift_down(x):
        kernel(x[0, None], x[1, None]).launch(block=32)

    before = numbers(4, 64, dtype=torch.float32)
    shift_down(x := before.clone())
    assert torch.equal(x, before[[0, 0, 1, 2]])


def test_a_sum_of_one_row_keeps_its_values_when_the_row_is_overwritten():
    def kernel(x):
        total = tile.load(x, (0, 0), (1, 32)).sum(0)
        tile.store(x, tile.zeros(32), (0, 0))
        tile.store(x, total, (1, 0))

    before = numbers(2, 32, dtype=torch.float32)
    loop(kernel, x := before.clone())
    assert torch.equal(x, torch.stack([torch.zeros(32), before[0]]))


def test_a_reduction_that_reads_nothing_does_not_leave_a_tile_to_a_branch():
    def kernel(x, y):
        values = cute.sqrt(tile.load(x, (0, 0), (1, 32)))
        same, _ = values.max(0), values.min(1, keepdims=True)
        if x[0, 0] > 0:
            tile.store(y, values.sum(1))
        tile.store(y, same)

    loop(kernel, torch.arange(32.0)[None] ** 2, y := torch.zeros(32))
    assert torch.equal(y, torch.arange(32.0))


def test_a_tensor_that_leaves_its_array_is_refused_at_the_line():
    def kernel(x):
        longer = cute.make_tensor(x.iterator, cute.make_layout(4096))
        tile.store(longer, tile.full(4096, 1.0))

    whole = torch.zeros(4096)
    with pytest.raises(cute.MemoryAccessError, match="out of bounds") as caught:
        loop(kernel, whole[:100])
    assert "tile.store(longer" in str(caught.value) and not whole[100:].any()


def test_one_function_runs_both_ways_and_beside_a_kernel_of_threads():
    @cute.kernel
    def doubling(x):
        tile.store(x, 2 * tile.load(x, 0, 64))

    @cute.kernel
    def counting(x):
        x[cute.arch.thread_idx()[0]] += cute.arch.thread_idx()[0]

    @cute.jit
    def both(x):
        counting(x).launch(block=64)
        doubling(x).launch(block=32)

    function = cute.compile(both, x := torch.zeros(64))
    function(x)
    with cute.testing.checked():
        function(x)
    assert torch.equal(x, 6 * torch.arange(64.0))
    assert [each.as_loops for each in function._hosts] == [True, False]


def test_a_tile_too_large_for_a_gpu_is_refused_only_when_it_is_checked():
    def kernel(x):
        values = tile.load(x, 0, 1 << 17)
        tile.store(x, values - values.max())

    loop(kernel, x := torch.arange(5.0))
    assert x.tolist() == [-4, -3, -2, -1, 0]
    with cute.testing.checked(), pytest.raises(cute.CuteError, match="registers"):
        loop(kernel, x)


@pytest.mark.parametrize("shape", [(16, 16), (16, 32), (32, 16, 4), (64, 32, 1)])
def test_every_length_of_vector_gives_the_same(monkeypatch, shape):
    def kernel(a, b, c):
        product = tile.load(a, (0, 0), (37, 50)) @ tile.load(b, (0, 0), (45, 50)).T
        tile.store(c, (product - product.max(1, keepdims=True)).T)

    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    monkeypatch.setattr(processor, "this_machine", lambda: processor.Processor(*shape))
    a, b = (numbers(rows, 50, dtype=torch.float32, seed=rows) for rows in (37, 45))
    loop(kernel, a, b, c := torch.zeros(45, 37))
    assert torch.equal(c, b @ a.T - (b @ a.T).amax(0))


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_that_share_a_sweep_keep_their_own_types_and_orders(axis):
    def kernel(x, transposed, counts, out):
        values, across = (
            tile.load(x, (0, 0), (19, 1100)),
            tile.load(transposed, (0, 0), (1100, 19)).T,
        )
        grown, whole = cute.exp2(values), tile.load(counts, (0, 0), (19, 1100))
        found = [across.sum(axis), whole.min(axis), values.max(axis), grown.sum(axis)]
        for row, each in enumerate([*found, (grown * 2).max(axis)]):
            tile.store(out, each.to(cute.Float32), (row, 0))

    x, transposed = (torch.randint(0, 9, shape).float() for shape in [(19, 1100), (1100, 19)])
    counts = torch.randint(-(2**20), 2**20, (19, 1100))
    loop(kernel, x, transposed, counts, out := torch.zeros(5, x.shape[1 - axis]))
    grown = x.exp2()
    wanted = [transposed.T.sum(axis), counts.amin(axis), x.amax(axis), grown.sum(axis)]
    assert torch.equal(out, torch.stack([*wanted, 2 * grown.amax(axis)]))


def test_a_cores_cached_bounds_checks_do_not_outlive_the_call():
    def kernel(x, y):
        at = cute.arch.block_idx()[0], 0
        row = tile.load(x, at, 256)
        tile.store(y, tile.zeros(256), at)
        tile.store(y, row + 1, at)

    x, y = torch.ones(2, 50, 256)
    function = built(kernel, x, y, grid=50)
    function(x, y)
    function(y, y)
    assert (y == 3).all()


def test_a_copy_that_a_core_keeps_sees_the_writes_to_its_tensor():
    def kernel(x, y, seen):
        for iteration in cute.range(3):
            tile.store(seen, tile.load(x, 0, 128, fill=-1), (iteration, 0))
            tile.store(y, tile.full(128, cute.Float32(iteration + 1)))

    x, y, seen = torch.zeros(100), torch.zeros(100), torch.zeros(3, 128)
    function = built(kernel, x, y, seen)
    function(x, y, seen)
    assert not seen[:, :100].any() and (seen[:, 100:] == -1).all()
    function(x, x, seen)
    assert torch.equal(seen[:, :100], torch.arange(3.0)[:, None].expand(3, 100))


def test_a_core_checks_each_tensor_once(monkeypatch):
    def kernel(x, y):
        at = cute.arch.block_idx()[0], 0
        tile.store(y, tile.load(x, at, 256) + 1, at)

    answers, ask = [], BlockEmitter.persistent_flag
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    monkeypatch.setattr(
        BlockEmitter, "persistent_flag", lambda *x: answers.append(ask(*x)) or answers[-1]
    )
    loop(kernel, *torch.ones(2, 3, 256), grid=3)
    assert sum(each is not None for each in answers) == 3  # Each is safe, and they are disjoint.


@pytest.mark.parametrize("shape", [(70, 45), (1030, 520)], ids=["cached", "large"])
def test_a_transposed_store_stays_inside_its_tensor(shape):
    def kernel(x, y):
        i, j, _ = (24 * each - 5 for each in cute.arch.block_idx())
        tile.store(y, tile.load(x, (i, j), (24, 24)).T, (j, i))

    x, padded = torch.randn(shape), torch.zeros(shape[1] + 16, shape[0] + 16)
    loop(kernel, x, padded[8:-8, 8:-8], grid=[cute.ceil_div(n + 5, 24) for n in shape])
    assert torch.equal(padded, torch.nn.functional.pad(x.T, [8] * 4))


@pytest.mark.parametrize("count", [2, 5, 64])
def test_every_block_runs_once_with_any_number_of_threads(threads, count):
    def kernel(x):
        tile.atomic_add(x, tile.full(1 << 16, 1, cute.Int32), (cute.arch.block_idx()[0], 0))

    threads(count)
    for blocks in (3, 7, 66):
        loop(kernel, x := torch.zeros(blocks, 1 << 16, dtype=torch.int32), grid=blocks)
        assert (x == 1).all()


def counter(blocks):
    def kernel(counts):
        tile.atomic_add(counts, tile.full(4, 1, cute.Int32))

    function = built(kernel, torch.zeros(4, dtype=torch.int32), grid=(blocks // 6, 2, 3))

    def count(_=None):
        function(counts := torch.zeros(4, dtype=torch.int32))
        return counts.tolist()

    return count


def test_blocks_run_once_from_many_callers_and_in_a_forked_child(threads):
    threads(3)
    count = counter(60_000)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(12))) == [[60_000] * 4] * 12
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(count() != [60_000] * 4)
    assert os.waitpid(child, 0)[1] == 0


def test_threads_start_only_for_a_large_job_and_only_as_many_as_are_set(threads):
    small, large = counter(6), counter(600_000)
    small()
    if not (child := os.fork()):
        signal.alarm(20)
        seen = []
        for setting, count in [(1, large), (4, large), (2, large)]:
            threads(setting)
            count()
            seen.append(len(os.listdir("/proc/self/task")))
        os._exit(seen != [1, 4, 4])
    assert os.waitpid(child, 0)[1] == 0
    with refused(cute.ArgumentError, "cannot use 0 threads"):
        threads(0)


def test_ctrl_c_stops_a_kernel_that_never_ends(interruptible):
    def kernel(x):
        while tile.load(x, 0, 8).sum() == 0:
            tile.store(x, tile.zeros(8))

    function = built(kernel, x := torch.zeros(8), grid=4)
    function(torch.ones(8))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        function(x)


def test_streaming_stores_fill_aligned_misaligned_and_ragged_rows(monkeypatch):
    def kernel(x, y):
        at = cute.arch.block_idx()[0] * 2, 0
        tile.store(y, tile.load(x, at, (2, 208)) + 1, at)

    streamed, stream = [], native.stream
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    monkeypatch.setattr(cpus, "caches", lambda: cpus.Caches(1024, 2048, 4096))
    monkeypatch.setattr(native, "stream", lambda *given: streamed.append(stream(*given)))
    x = torch.randn(41, 200)
    function = built(kernel, x, x.clone(), grid=21)
    for start, stride in [(0, 208), (1, 208), (0, 201)]:
        memory = torch.zeros(42 * 208)
        function(x, y := memory.as_strided(x.shape, (stride, 1), start))
        assert torch.equal(y, x + 1) and memory.count_nonzero() == y.count_nonzero()
    assert bool(streamed) == processor.this_machine().streams


def test_the_caches_are_read_from_linux(monkeypatch, tmp_path):
    listed = [
        ("Data", 1, "48K"),
        ("Instruction", 1, "64K"),
        ("Unified", 2, "2048K"),
        ("Data", 3, ""),
    ]
    for number, fields in enumerate(listed):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, text in zip(("type", "level", "size"), fields, strict=True):
            (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(cpus, "_CACHES", tmp_path)
    assert cpus.caches.__wrapped__() == (48 << 10, 2 << 20, cpus.Caches().l3)


def test_a_row_may_end_anywhere_in_its_tile():
    def kernel(x, out):
        row = tile.load(x, (0, 0), (2, 300), fill=-1)
        tile.store(out, row + row.sum(1, keepdims=True), (0, 0))

    function = built(kernel, torch.zeros(2, 5), out := torch.zeros(2, 300))
    for rows, columns in product((1, 2), (2, 63, 64, 65, 191, 192, 255, 256, 257, 299, 300, 400)):
        function(x := torch.randint(9, (rows, columns)).float(), out)
        wanted = torch.nn.functional.pad(x, (0, 300 - columns, 0, 2 - rows), value=-1)
        assert torch.equal(out, wanted + wanted.sum(1, keepdims=True)), (rows, columns)
