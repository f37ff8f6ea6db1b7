"""One kernel at both levels: tiles multiply, and threads rotate the pairs that they then hold.

This is a projection with a rotary embedding. A rotation mixes neighbouring columns, which is
awkward for whole tiles, and easy for a thread that is known to have both.
"""

import torch

import cute
from cute import tile
from cute.nvgpu import warp

ROWS, COLUMNS, DEPTH = 64, 64, 32


@cute.kernel
def project_kernel(x, weights, out, mma: cute.TiledMma):
    first = cute.arch.block_idx()[0] * ROWS
    acc = tile.zeros((ROWS, COLUMNS))
    for step in tile.pipelined(cute.ceil_div(x.shape[1], DEPTH), stages=3):
        rows = tile.load(x, (first, step * DEPTH), (ROWS, DEPTH))
        acc = tile.gemm(rows, tile.load(weights, (step * DEPTH, 0), (DEPTH, COLUMNS)), acc)

    # This layout is the one that `acc` has already, so nothing moves.
    thr_mma = mma.get_slice(cute.arch.thread_idx()[0])
    coordinates = thr_mma.partition_C(cute.make_identity_tensor(acc.shape))
    values = cute.make_rmem_tensor(coordinates.shape, cute.Float32)
    values.store(tile.to_threads(acc, mma))
    for even in cute.range_constexpr(0, cute.size(values), 2):
        row, column = coordinates[even]
        angle = (first + row) * cute.exp2(-0.25 * column)
        a, b, cos, sin = values[even], values[even + 1], cute.cos(angle), cute.sin(angle)
        values[even], values[even + 1] = a * cos - b * sin, a * sin + b * cos

    rotated = tile.from_threads(values, acc.shape, mma)
    length = cute.sqrt((rotated * rotated).sum(1, keepdims=True))
    tile.store(out, rotated / length, (first, 0))


@cute.jit
def project(x, weights, out):
    atom = warp.MmaF16BF16Op(cute.Float16, cute.Float32, (16, 8, 16))
    project_kernel(
        *map(tile.aligned, (x, weights, out)), cute.make_tiled_mma(atom, (4, 1, 1))
    ).launch(grid=cute.ceil_div(x.shape[0], ROWS), block=128)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weights = (torch.randn(size, device=device).half() for size in [(150, 200), (200, COLUMNS)])
    project(x, weights, out := torch.empty(150, COLUMNS, device=device))
    angles = torch.outer(torch.arange(150.0), torch.exp2(-0.25 * torch.arange(0, COLUMNS, 2)))
    pairs = torch.view_as_complex((x.float() @ weights.float()).view(150, -1, 2)).cpu()
    rotated = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(1)
    torch.testing.assert_close(
        out.cpu(), rotated / rotated.norm(dim=1, keepdim=True), atol=1e-4, rtol=1e-3
    )
    print("the projection is right")
