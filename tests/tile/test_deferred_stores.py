"""A persistent block stores its result during its next main loop, or as soon as that ends."""

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import compiled, instructions, numbers, run

DEPTHS = [5, 0, 1, 2, 3, 0, 4, 1]
"""For each block of the grid: fewer iterations than there are boxes to send, as many, and more."""
ROWS, STEP, UNWRITTEN = 128, 64, 7


def gemm_kernel(columns, *, is_transposed=False, skipped=None, with_copy=False, with_sums=False):
    def kernel(a, b, depths, c, copy):
        block = cute.arch.block_idx()[0]
        acc, sums = tile.zeros((ROWS, columns)), tile.zeros((ROWS, 1))
        for k in tile.pipelined(depths[block], stages=3):
            left = tile.load(a, (block * ROWS, k * STEP), (ROWS, STEP))
            acc = tile.gemm(left, tile.load(b, (0, k * STEP), (columns, STEP)).T, acc)
            if with_sums:
                sums += tile.load(copy, (block * ROWS, 0), (ROWS, 1))
        if skipped is None or block != skipped:
            result = (acc + sums if with_sums else acc).to(c.element_type)
            if is_transposed:
                tile.store(c, result.T, (0, block * ROWS))
            else:
                tile.store(c, result, (block * ROWS, 0))
        if with_copy:
            tile.store(copy, (-acc).to(cute.Float16), (block * ROWS, 0))

    return kernel


def operands(columns, dtype=torch.float16):
    """They end inside the last tiles. The last is the expected result."""
    rows, columns, depth = len(DEPTHS) * ROWS - 24, columns - 8, max(DEPTHS) * STEP
    a, b = numbers(rows, depth), numbers(columns, depth, seed=1)
    ends = torch.tensor(DEPTHS).repeat_interleave(ROWS)[:rows, None] * STEP
    expected = (a * (torch.arange(depth) < ends)).float() @ b.float().T
    c, copy = (torch.full((rows, columns), UNWRITTEN, dtype=x) for x in (dtype, torch.float16))
    return a, b, torch.tensor(DEPTHS, dtype=torch.int32), c, copy, expected.to(dtype)


def launch(persistent=2):
    return {"grid": len(DEPTHS), "block": 256, "persistent": persistent}


def boxes_staged(function):
    """A box of 16 x 64 takes four instructions."""
    return instructions(function)["stmatrix"] / 4


@pytest.mark.parametrize("persistent", [1, 2])
@pytest.mark.parametrize(
    ("columns", "dtype"),
    [(256, torch.float16), (256, torch.float32), (176, torch.float16), (192, torch.float16)],
    ids=str,
)
def test_every_tile_arrives_whatever_the_next_tiles_depth(device, columns, dtype, persistent):
    *arrays, c, copy, expected = operands(columns, dtype)
    function = run(gemm_kernel(columns), *arrays, c, copy, device=device, **launch(persistent))
    assert torch.equal(c, expected)
    assert " 0 bytes spill stores" in function.ptxas_report
    assert "serialized" not in function.ptxas_report


def test_a_transposed_result(device):
    *arrays, c, copy, expected = operands(256)
    c = c.T.contiguous()
    run(gemm_kernel(256, is_transposed=True), *arrays, c, copy, device=device, **launch())
    assert torch.equal(c.T, expected)


@pytest.mark.parametrize("skipped", [0, 3, 7])
def test_a_block_that_stores_nothing_leaves_nothing_to_send(device, skipped):
    *arrays, c, copy, expected = operands(256)
    run(gemm_kernel(256, skipped=skipped), *arrays, c, copy, device=device, **launch(1))
    expected[skipped * ROWS : (skipped + 1) * ROWS] = UNWRITTEN
    assert torch.equal(c, expected)


def test_a_second_result_is_stored_separately(device):
    *arrays, c, copy, expected = operands(128)
    run(gemm_kernel(128, with_copy=True), *arrays, c, copy, device=device, **launch())
    assert torch.equal(c, expected) and torch.equal(copy, -expected)


def test_boxes_wait_only_for_a_next_block_and_only_in_spare_registers():
    *arrays, _ = operands(256)
    boxes, waiting, sites = 4, 3, 3  # In the loop, after it, and at the kernel's end.
    assert boxes_staged(compiled(gemm_kernel(256), *arrays, **launch())) == 1 + waiting * sites
    assert boxes_staged(compiled(gemm_kernel(256), *arrays, **launch(False))) == boxes
    assert boxes_staged(compiled(gemm_kernel(256, with_sums=True), *arrays, **launch())) == boxes


@cute.jit
def under_an_if(acc, c, extra, row):
    result = acc + tile.load(extra, (row, 0), acc.shape)
    if row < extra.shape[0]:
        tile.store(c, result.to(c.element_type), (row, 0))


def with_sums_after(acc, c, extra, row):
    tile.store(c, acc.to(c.element_type), (row, 0))
    tile.store(extra, acc.sum(0, keepdims=True), (row, 0))


def plainly(acc, c, extra, row):
    tile.store(c, acc.to(c.element_type), (row, 0))


@pytest.mark.parametrize(
    ("finish", "columns", "dtype"),
    [
        (under_an_if, 192, torch.float32),
        (with_sums_after, 256, torch.float16),
        (plainly, 256, torch.int8),
    ],
    ids=["under an if", "with sums after", "bytes"],
)
def test_a_result_does_not_wait_in_registers_that_are_needed(finish, columns, dtype):
    def kernel(a, b, c, extra):
        row, acc = cute.arch.block_idx()[0] * ROWS, tile.zeros((ROWS, columns))
        for k in tile.pipelined(a.shape[1] // STEP, stages=3):
            left = tile.load(a, (row, k * STEP), (ROWS, STEP))
            acc = tile.gemm(left, tile.load(b, (0, k * STEP), (columns, STEP)).T, acc)
        finish(acc, c, extra, row)

    arrays = [torch.zeros(256, 256, dtype=x) for x in (*[torch.half] * 2, dtype, torch.float32)]
    assert " 0 bytes spill stores" in compiled(kernel, *arrays, **launch()).ptxas_report
