"""A few rows of bfloat16 activations times MXFP4 weights, as in decoding.

The weights are the first operand, which the tensor cores can take from registers. So they are
dequantized there, and never return to shared memory.
"""

import torch

import cute
from cute import tile

BLOCK = 32


@cute.kernel
def mxfp4_kernel(x, weights, scales, y, shape: cute.Constexpr, stages: cute.Constexpr):
    (m, n, k), (j, i, _) = shape, cute.arch.block_idx()
    acc = tile.zeros((n, m))
    for step in tile.pipelined(cute.ceil_div(x.shape[1], k), stages=stages):
        w = tile.load(weights, (j * n, step * k // 2), (n, k // 2)).bitcast(cute.Float4E2M1FN)
        factors = tile.load(scales, (j * n, step * (k // BLOCK)), (n, k // BLOCK))
        rows = tile.load(x, (i * m, step * k), (m, k))
        acc = tile.gemm(w, rows.T, acc, scale_a=factors.bitcast(cute.Float8E8M0FNU))
    tile.store(y, acc.T.to(y.element_type), (i * m, j * n))


@cute.jit
def mxfp4_gemm(
    x,
    weights,
    scales,
    y,
    shape: cute.Constexpr,
    stages: cute.Constexpr = 3,
    options: cute.Constexpr = (),
):
    """``y = x @ weights.T``. The weights and their scale factors are given as bytes."""
    grid = cute.ceil_div(y.shape[1], shape[1]), cute.ceil_div(y.shape[0], shape[0])
    kernel = mxfp4_kernel(x, weights, scales, y, shape, stages)
    kernel.launch(grid=grid, block=2 * shape[1], **dict(options))


def dequantized(weights, scales):
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=weights.device)
    codes = torch.stack([weights & 15, weights >> 4], -1).flatten(1).int()
    factors = torch.exp2(scales.float() - 127).repeat_interleave(BLOCK, 1)
    return torch.cat([sizes, -sizes])[codes] * factors


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(16, 512, dtype=torch.bfloat16, device=device)
    weights = torch.randint(256, (128, 256), dtype=torch.uint8, device=device)
    scales = torch.randint(120, 128, (128, 16), dtype=torch.uint8, device=device)
    mxfp4_gemm(x, weights, scales, y := torch.empty(16, 128, device=device), (16, 64, 256))
    expected = x.float() @ dequantized(weights, scales).T
    torch.testing.assert_close(y, expected, atol=1e-3, rtol=1e-3)
    print("the MXFP4 GEMM is right")
