"""Register layouts, and what it costs to change one."""

import re
from itertools import product

import numpy as np
import pytest
import torch

import cute
from cute import tile
from cute.core.notation import parse
from cute.isa.target import named
from cute.tile.analysis import conversions, vectorization
from cute.tile.ir.register_layout import RegisterLayout, identity
from cute.tile.ir.shared_layout import SharedLayout
from tests.tile.support import TARGETS, compiled, instructions, numbers, run

BY_ROWS = "((8,16),8):((128,1),16)"
"""Of a 16x64 tile: each thread has 8 neighbours in a row."""


@pytest.mark.parametrize(
    ("shape", "threads"), [*product([(), (7,), (64, 48), (3, 40, 8)], [32, 96, 256])]
)
def test_a_register_layout_holds_each_element_and_can_be_inverted(shape, threads):
    layout = RegisterLayout.blocked(shape, threads, None, 4)
    assert RegisterLayout.of(layout.as_layout(), shape) == layout
    found = set()
    for thread, value in product(range(threads), range(layout.size)):
        assert layout.owner(layout(thread, value), thread) == (thread, value)
        found |= {tuple(layout(thread, value))} if layout.is_first(thread) else set()
    assert found == set(np.ndindex(shape))


@pytest.mark.parametrize(
    ("layout", "shuffles", "shared"),
    [
        (BY_ROWS, 0, False),
        ("((8,16),(4,2)):((128,1),(32,16))", 0, False),  # The same values in another order.
        ("((4,8,4),8):((1,128,4),16)", 4, False),  # The same in each warp; two go in a word.
        ("((16,8),8):((1,128),16)", 0, True),
    ],
)
def test_a_change_of_layout_takes_the_cheapest_way(device, layout, shuffles, shared):
    first, second = parse(BY_ROWS), parse(layout)

    def kernel(x, seen):
        values = tile.to_threads(tile.pin(tile.load(x, shape=(16, 64)), first), second)
        for each in cute.range_constexpr(8):
            seen[cute.arch.thread_idx()[0], each] = values[each]

    x, seen = torch.arange(1024).view(16, 64).half(), torch.zeros(128, 8).half()
    used = instructions(run(kernel, x, seen, device=device))
    assert seen.T.flatten().tolist() == [x.T.flatten()[second(i)] for i in range(1024)]
    assert used["shfl.sync.idx"] == shuffles + 1  # Every kernel has one for its warp's number.
    assert bool(used["st.shared"] + used["stmatrix"]) == shared


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "layout",
    ["((3,32),4):((1,12),3)", "((32,3),4):((12,4),1)", "((2,16,3),(12,2)):((0,24,0),(1,12))"],
)
def test_reductions_and_broadcasts_follow_from_any_layout(device, layout, axis):
    pinned = parse(layout)

    def kernel(x, out):
        values = tile.pin(tile.load(x, shape=(12, 32)), pinned)
        tile.store(
            out, values * values.sum(axis, keepdims=True) + values.argmax(axis, keepdims=True)
        )

    x, out = numbers(12, 32, dtype=torch.float32), torch.zeros(12, 32)
    run(kernel, x, out, device=device, block=96)
    assert torch.equal(out, x * x.sum(axis, keepdim=True) + x.argmax(axis, keepdim=True))


@pytest.mark.parametrize("arch", TARGETS)
def test_chained_gemms_stay_in_registers(arch):
    def kernel(q, k, out):
        keys = tile.load(k, shape=(64, 64))
        scores = tile.load(q, shape=(64, 64)) @ keys.T
        top = scores.max(1, keepdims=True)
        tile.store(out, (scores - top).to(cute.Float16) @ keys / top)

    x = numbers(64, 64)
    used = instructions(compiled(kernel, x, x, x.float().T.contiguous(), arch=arch))
    assert used["shfl.sync.bfly"] == 4 and not used["ld.shared"] + used["stmatrix"]


@pytest.mark.parametrize("item", [2, 4, 8])
def test_a_transpose_gets_a_swizzle_with_few_conflicts(item):
    rows, columns = (RegisterLayout.blocked((64, 64), 128, axis, 16 // item) for axis in (1, 0))

    target = named("sm_90a")

    def wavefronts(shared):
        tables = (x.table(vectorization.offsets_in(shared, x, identity)) for x in (rows, columns))
        return sum(
            conversions.wavefronts(each[:32], item, target, matrices=True) for each in tables
        )

    best = conversions.scratch_layout(item, rows, columns, identity, target)
    least = rows.size * item / 4 + columns.size * max(item / 4, 1)
    assert wavefronts(best) <= least < wavefronts(SharedLayout.row_major((64, 64), item)) / 2


def test_a_transpose_is_coalesced_on_both_sides(device):
    def kernel(x, out):
        tile.store(out, tile.load(x, shape=(64, 64)).T)

    x, out = torch.randn(60, 48), torch.zeros(48, 60)
    used = instructions(run(kernel, x, out, device=device))
    assert torch.equal(out, x.T)
    assert (
        used["ld.global"] == used["ld.global.v4"] + used["ld.global.v2"] == 8 == used["st.global"]
    )


@pytest.mark.parametrize("arch", TARGETS)
def test_shared_memory_is_reused(device, arch):
    def kernel(x, out):
        acc = tile.zeros((64, 64))
        for k in cute.range_constexpr(3):
            part = tile.load(x, (0, 128 * k), (64, 128))
            acc = tile.gemm(part, tile.load(x, (0, 128 * k), (64, 128)).T, acc)
        tile.store(out, acc)

    x, out = numbers(64, 384), torch.zeros(64, 64)
    function = run(kernel, x, out, device=device, arch=arch)
    assert torch.equal(out, x.float() @ x.float().T) and "shared_bytes = 32768" in function.mlir


@pytest.mark.parametrize("warps", [(4, 1), (2, 2), (1, 4)])
def test_the_split_among_warps_can_be_chosen(device, warps):
    def kernel(a, out):
        values = tile.load(a, shape=(64, 64))
        tile.store(out, tile.gemm(values, values, warps=warps).sum(1))

    a, out = numbers(64, 64), torch.zeros(64)
    used = instructions(run(kernel, a, out, device=device))
    assert torch.equal(out, (a.float() @ a.float()).sum(1))
    assert bool(used["wgmma"]) == (warps == (4, 1)) != bool(used["ld.shared"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_tile_that_is_widened_again_after_a_reduction_stays_narrow(device, dtype):
    def kernel(x, y):
        row = tile.load(x, None, (16384,))
        total = row.to(cute.Float32).sum() + row.max()
        tile.store(y, (row.to(cute.Float32) - total).to(y.element_type))

    x, y = numbers(16384, dtype=dtype), torch.zeros(16384, dtype=dtype)
    report = run(kernel, x, y, device=device).ptxas_report
    assert torch.equal(y, (x.double() - x.double().sum() - x.max()).to(dtype))
    assert int(re.search(r"Used (\d+) registers", report)[1]) < 128  # It has so many elements.
