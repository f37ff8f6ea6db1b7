"""Sectors and bank conflicts: the rules, the addresses that they are given, and the remedies."""

import numpy as np
import pytest

import cute
from benchmarks import explain as benchmark
from cute import Float16, Float32, Int32, Layout, arch
from cute.explain import hardware
from cute.explain.report import Remedy
from cute.isa.nvidia.targets import DEFAULT
from cute.nvgpu import cpasync, warp
from cute.runtime import from_dlpack, make_fake_compact_tensor, make_fake_tensor
from tests.explain.support import at, explained, floats, launching, word_wavefronts


def shared(layout, dtype=Float32):
    return cute.utils.SmemAllocator().allocate_tensor(dtype, layout)


def test_the_benchmarks_patterns():
    compiled = cute.compile(benchmark.run_patterns, benchmark.pointer(0), 1, 0)
    found = [tuple(each.values()) for each in benchmark.predictions(compiled)]
    assert found[:5] == [(2, 1), (32, 31), (1, 0), (1, 0), (4, 3)]
    assert found[5:12] == [(4, 2), (1, 0), (2, 0), (4, 0), (8, 4), (32, 28), (4, 0)]
    assert found[12:] == [(16,), (12,), (5,), (32,)]


@pytest.mark.parametrize("width", [1, 2, 4])
def test_the_rules_for_narrow_accesses(width):
    random = np.random.default_rng(0)
    addresses = random.integers(0, 300, (200, 32)) * width
    addresses[:, 1:][random.random((200, 31)) < 0.3] = hardware.IDLE
    rows = [[x for x in row if x >= 0] for row in addresses.tolist()]
    wavefronts, least = hardware.wavefronts(addresses, width, DEFAULT, is_load=True)
    assert wavefronts.tolist() == [word_wavefronts([x // 4 for x in row]) for row in rows]
    assert (least == 1).all()
    touched, _ = hardware.sectors(addresses, width, DEFAULT)
    assert touched.tolist() == [len({x // 32 for x in row}) for row in rows]


def divergent(lane, n):
    index = lane
    if lane % 3 == 0:
        index = lane * 32 + n
    elif lane > 20:
        index = (n - lane) // 3 % 7 * 64
    return index


def uneven_loops(lane, n):
    index = Int32(0)
    for step in range(lane % 5, n, 2):
        index += step * 8
    while index > 40:
        index = index // 2 + lane % 2
    return index * 16


def through_registers(lane, n):
    table = cute.make_rmem_tensor(4, Int32)
    for step in range(4):
        table[step] = lane * step
    if lane < n:
        table[2] = lane * 32
    return (table.load() * 2)[2] + table[n % 4]


def through_shuffles(lane, n):
    index = arch.shuffle_sync_bfly(lane * lane, 5) + arch.shuffle_sync_up(lane * 8, 3)
    return (index + arch.shuffle_sync(lane, n) + arch.shuffle_sync_down(lane, 9)) * 4


def wrapping(lane, n):
    hashed = cute.Uint32(lane + n) * cute.Uint32(2654435761) >> 20
    return Int32(hashed) + Int32(cute.Uint8(lane * 77)) - Int32(cute.Int8(lane * 50)) + 128


@pytest.mark.parametrize(
    "index_of", [divergent, uneven_loops, through_registers, through_shuffles, wrapping]
)
def test_addresses_are_those_of_a_run(index_of):
    traced = cute.jit(index_of)

    @cute.kernel
    def kernel(indices, x, n):
        thread = arch.thread_idx()[0]
        indices[thread] = index = traced(thread % 32, n + thread // 32)
        shared(8192)[index] = x[index]

    arguments = np.zeros(96, np.int32), floats(8192), 9
    compiled = cute.compile(launching(kernel, block=96), *arguments)
    compiled(*arguments)
    warps, (found,) = arguments[0].reshape(3, 32).tolist(), compiled.explain().kernels
    store, load = at(found, "shared(8192)[index]"), at(found, "x[index]")
    assert store.banks.wavefronts == np.mean([word_wavefronts(each) for each in warps]) > 1
    assert load.sectors.touched == np.mean([len({x // 8 for x in each}) for each in warps])
    assert not load.is_upper_bound


@cute.kernel
def add_rows(x, y):
    lane, row = arch.thread_idx()[0], arch.block_idx()[0]
    if lane < y.shape[0]:
        y[lane] = x[row, lane] + x[lane, row]


def test_strides_extents_and_offsets_are_those_of_the_arguments():
    found = explained(launching(add_rows), floats(64, 64)[:, 1:], floats(20))
    along, down = at(found, "x[row, lane]"), at(found, "x[lane, row]")
    assert (along.sectors.touched, down.sectors.touched, down.sectors.needed) == (3, 20, 3)
    assert "256 bytes apart" in down.notes[0]
    found = explained(launching(add_rows), floats(64, 64)[:, 1:], floats(32))
    assert at(found, "x[row, lane]").sectors.touched == 5
    assert "boundary" in at(found, "x[row, lane]").notes[0]


@pytest.mark.parametrize(("grid", "axis"), [(1000, 0), ((3, 1000), 1), ((9, 9, 1000), 2), (4, 0)])
def test_figures_are_means_over_several_blocks(grid, axis):
    @cute.kernel
    def kernel(x):
        lane, row = arch.thread_idx()[0], arch.block_idx()[axis]
        shared(1024)[lane * (row % 4)] = x[row, lane]

    load, store = explained(launching(kernel, grid=grid), floats(1000, 33)).accesses
    assert load.sectors.touched == (4.75 if grid == 4 else 4.875) and "boundary" in load.notes[0]
    assert (store.banks.wavefronts, store.banks.ways) == (1.25, 2)


def test_symbolic_strides_and_extents_are_not_guessed():
    x = make_fake_tensor(Float32, (64, 64), (cute.sym_int64(), 1))
    found = explained(launching(add_rows), x, make_fake_compact_tensor(Float32, (cute.sym_int(),)))
    along, down = at(found, "x[row, lane]"), at(found, "x[lane, row]")
    assert along.sectors.touched == 4 and along.is_upper_bound
    assert down.sectors is None and ".stride[0]" in down.unknown


def test_what_depends_on_data_is_not_guessed():
    @cute.kernel
    def kernel(indices, x, wide):
        lane, row = arch.thread_idx()[0], indices[0]
        total = x[indices[lane]] + x[row + lane] + wide[row, lane]
        if total > 0:
            shared(1024)[lane * 2] = total
        if row > 0:
            shared(1024)[row + lane * 4] = total
        shared(1024)[Int32(cute.sqrt(Float32(lane)))] = total

    arguments = np.zeros(32, np.int32), floats(64), from_dlpack(floats(8, 64))
    found = explained(launching(kernel), *arguments)
    gather, shifted = at(found, "x[indices[lane]]"), at(found, "x[row + lane]")
    assert (
        gather.sectors is None and f"test_accesses.py:{gather.place.line} reads" in gather.unknown
    )
    assert (shifted.sectors.touched, shifted.is_upper_bound) == (5, True)
    for expression, cost, is_upper_bound in [
        ("wide[row, lane]", 4, False),
        ("shared(1024)[lane * 2]", 2, True),
        ("shared(1024)[row + lane * 4]", 4, False),
    ]:
        access = at(found, expression)
        assert (access.banks.wavefronts if access.banks else access.sectors.touched) == cost
        assert access.is_upper_bound == is_upper_bound
    assert "floating-point" in found.accesses[-1].unknown


def test_loops_are_sampled_however_long_and_deep():
    @cute.kernel
    def kernel(x, n):
        lane, stage, drift = arch.thread_idx()[0], Int32(0), Int32(0)
        stages = shared(
            cute.make_composed_layout(cute.make_swizzle(5, 0, 5), 0, Layout((32, 32, 3)))
        )
        for i in range(n):
            for _ in range(n):
                for _ in range(n):
                    stage, drift = (stage + 1) % 3, drift + lane
            if i == 1000:
                x[lane * 2] = 0.0
        stages[0, lane, stage] = x[drift]
        if arch.block_idx()[0] == 69:
            x[lane * 4] = 0.0

    found = explained(launching(kernel, grid=70), floats(4096), 10**9)
    assert at(found, "stages[0, lane, stage]").banks.wavefronts == 1
    assert "later iterations" in at(found, "x[drift]").unknown
    assert "do not reach" in at(found, "x[lane * 2]").unknown
    assert at(found, "x[lane * 4]").sectors.touched == 16


def test_figures_are_means_over_iterations_and_active_lanes():
    @cute.kernel
    def kernel(x):
        lane, stride, sums = arch.thread_idx()[0], Int32(1), shared(2048)
        while stride < 8:
            if lane * stride < 64:
                sums[lane * stride * 2] = x[0]
            stride *= 2

    banks = at(explained(launching(kernel), floats(1)), "sums[lane * stride * 2]").banks
    assert (banks.wavefronts, banks.ways) == ((2 + 4 + 4) / 3, 4)


@cute.kernel
def transpose(x, layout: cute.Constexpr):
    lane, row, _ = arch.thread_idx()
    tile = shared(layout, x.element_type)
    tile[row, lane] = x[row, lane]
    x[row, lane] = tile[lane, row]


@cute.kernel
def fragments(x, layout: cute.Constexpr):
    lane, tile = arch.thread_idx()[0], shared(layout, x.element_type)
    copy = cute.make_copy_atom(cpasync.CopyG2SOp(), Float16, num_bits_per_copy=128)
    load = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), Float16)
    source, pieces = (cute.zipped_divide(each, (1, 8)) for each in (x, tile))
    for row in range(0, 32, 4):
        piece = (0, None), (row + lane // 8, lane % 8)
        cute.copy(copy, source[piece], pieces[piece])
    cute.copy(load, pieces[(0, None), (lane % 16, lane // 16)], cute.make_rmem_tensor(8, Float16))


@pytest.mark.parametrize(
    ("kernel", "dtype", "row", "block", "swizzle", "padding"),
    [
        (transpose, Float32, 32, (32, 32), (5, 0, 5), (32, 1)),
        (transpose, Float16, 128, (32, 32), (5, 1, 6), (128, 2)),
        (transpose, cute.Float64, 48, (32, 32), None, (48, 1)),
        (fragments, Float16, 64, 32, (3, 3, 3), (64, 8)),
    ],
)
def test_a_remedy_removes_the_conflicts(kernel, dtype, row, block, swizzle, padding):
    x = make_fake_tensor(dtype, (32, 64), (64, 1), assumed_align=16)

    def conflicted(layout):
        @cute.jit
        def launch(x):
            kernel(x, layout).launch(block=block)

        found = [each for each in explained(launch, x).accesses if each.space == "shared"]
        assert len(found) == 2
        return [each for each in found if each.banks.conflicts]

    plain = Layout((32, row), (row, 1))
    (access,) = conflicted(plain)
    assert access.remedy.padding == padding and swizzle in (None, access.remedy.swizzle)
    assert not conflicted(Layout((32, row), (sum(padding), 1)))
    if found := access.remedy.swizzle:
        assert not conflicted(cute.make_composed_layout(cute.make_swizzle(*found), 0, plain))


@pytest.mark.parametrize(
    ("kernel", "dtype", "row", "block", "wrong", "right"),
    [
        (transpose, Float32, 32, (32, 32), (3, 0, 5), Remedy((5, 0, 5), (32, 1))),
        (fragments, Float16, 64, 32, (2, 3, 3), Remedy((3, 3, 3), (64, 8))),
        (transpose, Float32, 33, (32, 32), (5, 0, 5), None),
    ],
)
def test_a_remedy_replaces_a_wrong_swizzle(kernel, dtype, row, block, wrong, right):
    layout = cute.make_composed_layout(cute.make_swizzle(*wrong), 0, Layout((32, row), (row, 1)))
    launch = cute.jit(lambda x: kernel(x, layout).launch(block=block))
    found = explained(launch, make_fake_tensor(dtype, (32, 64), (64, 1), assumed_align=16))
    access = [each for each in found.accesses if each.banks and each.banks.conflicts][-1]
    assert access.remedy == right and ("replaces" if right else "without") in access.notes[0]


def test_no_remedy_is_given_that_would_only_move_the_conflict():
    @cute.kernel
    def kernel(x):
        lane, tile = arch.thread_idx()[0], shared(4096)
        for step in range(1, 33):
            tile[lane * lane * step % 4096] = x[0]

    access = explained(launching(kernel), floats(1)).accesses[-1]
    assert access.banks.conflicts and access.remedy is None and "no swizzle" in access.notes[0]


def test_accesses_that_the_compiler_may_merge_are_marked():
    @cute.kernel
    def kernel(x):
        lane, tile = arch.thread_idx()[0], shared(128)
        for part in cute.range_constexpr(4):
            tile[lane * 4 + part] = x[lane + 32 * part]

    found = explained(launching(kernel), floats(128))
    assert "merge" in at(found, "tile[lane * 4 + part]").notes[-1]
    assert not at(found, "x[lane + 32 * part]").notes
