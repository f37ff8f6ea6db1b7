"""A GEMM whose first operand is pruned to 2:4 sparsity: the larger two of each four along K."""

import torch

import cute
from cute import tile


@cute.kernel
def sparse_gemm_kernel(values, metadata, b, c, shape: cute.Constexpr, stages: cute.Constexpr):
    (m, n, k), (i, j, _) = shape, cute.arch.block_idx()
    acc = tile.zeros((m, n))
    for step in tile.pipelined(cute.ceil_div(b.shape[1], k), stages=stages):
        left = tile.load(values, (i * m, step * (k // 2)), (m, k // 2))
        places = tile.load(metadata, (i * m, step * (k // 16)), (m, k // 16))
        acc = tile.gemm(left, tile.load(b, (j * n, step * k), (n, k)).T, acc, metadata=places)
    tile.store(c, acc.to(c.element_type), (i * m, j * n))


@cute.jit
def sparse_gemm(values, metadata, b, c, shape: cute.Constexpr, stages: cute.Constexpr = 2):
    """``c = a @ b.T``, for the `a` that `prune` has made `values` and `metadata` of."""
    grid = cute.ceil_div(c.shape[0], shape[0]), cute.ceil_div(c.shape[1], shape[1])
    arrays = map(tile.aligned, (values, metadata, b, c))
    sparse_gemm_kernel(*arrays, shape, stages).launch(grid=grid, block=min(2 * shape[0], 256))


def prune(a):
    """The kept elements, their places, and the pruned matrix with its zeros."""
    groups = a.unflatten(1, (-1, 4))
    places = groups.abs().topk(2).indices.sort().values
    values = groups.gather(2, places)
    words = (places.view(len(a), -1, 8) << torch.arange(0, 16, 2, device=a.device)).sum(2)
    pruned = torch.zeros_like(groups).scatter(2, places, values)
    return values.flatten(1), words.to(torch.int16), pruned.flatten(1)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.randn(rows, 384, dtype=torch.float16, device=device) for rows in (100, 80))
    values, metadata, pruned = prune(a)
    sparse_gemm(values, metadata, b, c := torch.empty(100, 80, device=device), (64, 64, 128))
    torch.testing.assert_close(c, pruned.float() @ b.float().T, atol=1e-3, rtol=1e-3)
    print("the sparse GEMM is right")
