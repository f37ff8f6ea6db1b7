"""A GEMM in the tile layer.

On Hopper it becomes a persistent kernel in which one warp loads with TMA, for both blocks of a
cluster, and two warpgroups multiply with wgmma. On Ampere it uses cp.async and mma.sync.
"""

import torch

import cute
from cute import tile


@cute.kernel
def matmul_kernel(a, b, c, shape: cute.Constexpr, stages: cute.Constexpr):
    (m, n, k), (i, j, _) = shape, cute.arch.block_idx()
    acc = tile.zeros((m, n), cute.Float32)
    for step in tile.pipelined(cute.ceil_div(a.shape[1], k), stages=stages):
        left = tile.load(a, (i * m, step * k), (m, k))
        right = tile.load(b, (step * k, j * n), (k, n))
        acc = tile.gemm(left, right, acc)
    tile.store(c, acc.to(c.element_type), (i * m, j * n))


@cute.jit
def matmul(a, b, c, shape: cute.Constexpr = None, stages: cute.Constexpr = 4):
    target = cute.arch.target()  # GPUs with less shared memory get smaller tiles or fewer stages.
    shape = shape or (128, 256 if target.shared_bytes > 160_000 else 128, 64)
    stages = stages if target.shared_bytes > 200_000 else min(stages, 2)
    pair = 2 if target.max_cluster_blocks > 1 else 1
    rows, columns = cute.ceil_div(c.shape, shape[:2])
    matmul_kernel(*map(tile.aligned, (a, b, c)), shape, stages).launch(
        grid=(cute.round_up(rows, pair), columns),
        block=256,
        cluster=pair,
        swizzle=16,
        persistent=True,
    )


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.randn(size, device=device).bfloat16() for size in [(300, 328), (328, 264)])
    matmul(a, b, c := a.new_empty(300, 264))
    torch.testing.assert_close(c, (a.double() @ b.double()).bfloat16())
    print("matmul is right")
