"""An fp8 GEMM with a scale factor for each 1 x 128 block of A and each 128 x 128 block of B."""

import torch

import cute
from cute import tile

BLOCK = 128


@cute.kernel
def scaled_gemm_kernel(a, b, scale_a, scale_b, c, shape: cute.Constexpr, stages: cute.Constexpr):
    (m, n), (i, j, _) = shape, cute.arch.block_idx()
    acc = tile.zeros((m, n))
    for k in tile.pipelined(scale_a.shape[1], stages=stages):
        left = tile.load(a, (i * m, k * BLOCK), (m, BLOCK))
        right = tile.load(b, (j * n, k * BLOCK), (n, BLOCK))
        of_rows = tile.load(scale_a, (i * m, k), (m, 1))
        of_blocks = tile.load(scale_b, (j * (n // BLOCK), k), (n // BLOCK, 1))
        acc = tile.gemm(left, right.T, acc, scale_a=of_rows, scale_b=of_blocks.T)
    tile.store(c, acc.to(c.element_type), (i * m, j * n))


@cute.jit
def scaled_gemm(
    a,
    b,
    scale_a,
    scale_b,
    c,
    shape: cute.Constexpr = (128, 128),
    stages: cute.Constexpr = 4,
    options: cute.Constexpr = (),
):
    """``c = a @ b.T``. `options` has pairs of a launch option and its value."""
    a, b, c = map(tile.aligned, (a, b, c))
    kernel = scaled_gemm_kernel(a, b, scale_a, scale_b, c, shape, stages)
    kernel.launch(grid=cute.ceil_div(c.shape, shape), block=256, **dict(options))


def dequantized(x, scale):
    rows = scale.repeat_interleave(len(x) // len(scale), 0)
    return x.float() * rows.repeat_interleave(BLOCK, 1)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.randn(rows, 384, device=device).to(torch.float8_e4m3fn) for rows in (200, 256))
    scale_a, scale_b = (torch.rand(rows, 3, device=device) for rows in (200, 2))
    scaled_gemm(a, b, scale_a, scale_b, c := torch.empty(200, 256, device=device))
    expected = dequantized(a, scale_a) @ dequantized(b, scale_b).T
    torch.testing.assert_close(c, expected, atol=2e-2, rtol=1e-2)
    print("the block-scaled fp8 GEMM is right")
