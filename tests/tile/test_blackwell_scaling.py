"""Block-scaled GEMMs in Blackwell's MMA warp, on the executor. None of this has run on a card."""

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import instructions, run
from tests.tile.test_block_scaling import FORMATS, quantized

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("checked")]


@cute.jit
def product(name, tensors, corner, shape, stages=3):
    (a, b, scale_a, scale_b), (dtype, scale, block), (m, n, k) = tensors, FORMATS[name], shape
    span, count, acc = k * dtype.width // 8, k // block, tile.zeros((m, n))
    for step in tile.pipelined(cute.ceil_div(a.shape[1], span), stages=stages):
        x = tile.load(a, (corner[0], step * span), (m, span))
        y = tile.load(b, (corner[1], step * span), (n, span))
        if dtype.width == 4:
            x, y = x.bitcast(dtype), y.bitcast(dtype)
        p = tile.load(scale_a, (corner[0], step * count), (m, count)).bitcast(scale)
        q = tile.load(scale_b, (corner[1], step * count), (n, count)).bitcast(scale)
        acc = tile.gemm(x, y.T, acc, scale_a=p, scale_b=q.T)
    return acc


def operands(name, rows, columns, depth):
    """The kernel's arguments, with scale factors as bytes that it casts; and the product."""
    a, scale_a, x = quantized(name, rows, depth, 1, seed=0)
    b, scale_b, y = quantized(name, columns, depth, 1, seed=2)
    if name == "mxfp8":
        a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
    return [a, b, scale_a, scale_b], x @ y.T


def multiply(name, shape, stages=3, **launch):
    m, n, _ = shape

    def kernel(a, b, scale_a, scale_b, c):
        i, j, _ = cute.arch.block_idx()
        corner = i * m, j * n
        tile.store(c, product(name, (a, b, scale_a, scale_b), corner, shape, stages), corner)

    tensors, exact = operands(name, 2 * m - 8, 2 * n - 4, 1024)
    c = torch.full(exact.shape, torch.nan)
    function = run(kernel, *tensors, c, arch="sm_100a", grid=(2, 2), **launch)
    assert torch.equal(c, exact) and " 0 bytes spill stores" in function.ptxas_report
    return instructions(function)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("nvfp4", (128, 128, 256), {"persistent": 1}),
        ("mxfp4", (128, 96, 128), {"stages": 2}),
        ("mxfp8", (128, 256, 128), {"block": 256, "persistent": 3}),
        ("mxfp8", (256, 64, 128), {"block": 256, "cluster": (1, 2)}),
    ],
)
def test_the_mma_warp_copies_the_factors(name, shape, options):
    used = multiply(name, shape, **options)
    assert used["tcgen05.cp.cta_group::1"] and not used["tcgen05.st"]


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("nvfp4", (128, 128, 256), {"persistent": 2}),
        ("mxfp8", (128, 192, 128), {"block": 256}),
    ],
)
def test_two_blocks_that_share_b_become_a_pair(name, shape, options):
    used = multiply(name, shape, cluster=(2, 1), **options)
    assert used["tcgen05.mma.cta_group::2"] == 4 and used["tcgen05.cp.cta_group::2"]


@pytest.mark.parametrize("columns", [64, 256])
def test_two_gemms_move_only_if_they_fit_in_tensor_memory_together(columns):
    def kernel(a, b, scale_a, scale_b, c):
        for row in (0, 128):
            acc = product("mxfp4", (a, b, scale_a, scale_b), (row, 0), (128, columns, 128), 2)
            tile.store(c, acc, (row, 0))

    tensors, exact = operands("mxfp4", 256, columns, 512)
    function = run(kernel, *tensors, c := torch.zeros(256, columns), arch="sm_100a", block=256)
    assert torch.equal(c, exact) and bool(instructions(function)["tcgen05.cp"]) == (columns == 64)
