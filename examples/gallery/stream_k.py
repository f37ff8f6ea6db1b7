"""A stream-K GEMM: every block takes an equal share of all the tiles' steps along K.

A tile belongs to the block that has its last step. Any other block that works on it publishes a
partial sum, which the owner adds. The blocks must all be resident: launch one per multiprocessor.

A block takes its tiles from the last, and rotates the steps of a share that lies inside one tile.
All blocks then read the same few ranges of K at any time, which stay in L2.
"""

import torch

import cute
from cute import tile


@cute.kernel
def stream_k_kernel(a, b, c, partials, done, shape: cute.Constexpr, stages: cute.Constexpr):
    (m, n, k), block = shape, cute.arch.block_idx()[0]
    rows, steps = cute.ceil_div(c.shape[0], m), cute.ceil_div(a.shape[1], k)
    total = rows * cute.ceil_div(c.shape[1], n) * steps
    share = cute.ceil_div(total, partials.shape[0])
    start, end = min(block * share, total), min((block + 1) * share, total)
    acc, first = tile.zeros((m, n)), start // steps
    for number in range(cute.ceil_div(end, steps) - 1, first - 1, -1):
        row, column, acc = number % rows * m, number // rows * n, tile.zeros((m, n))
        low, high = max(start - number * steps, 0), min(end - number * steps, steps)
        rotation = -low % share if high - low == share else 0
        for count in tile.pipelined(high - low, stages=stages):
            step = low + (count + rotation) % (high - low)
            left = tile.load(a, (row, step * k), (m, k))
            acc = tile.gemm(left, tile.load(b, (column, step * k), (n, k)).T, acc)
        if high < steps:
            tile.store(partials, acc, (block, 0, 0))
            tile.atomic_exch(done, 1, (block,), sem="release")
        elif number > first:
            tile.store(c, acc.to(c.element_type), (row, column))
    if (first + 1) * steps <= end:
        for peer in range(first * steps // share, block):
            while tile.atomic_exch(done, 0, (peer,), sem="acquire") == 0:  # This also resets it.
                pass
            acc += tile.load(partials, (peer, 0, 0), (m, n))
        tile.store(c, acc.to(c.element_type), (first % rows * m, first // rows * n))


@cute.jit
def stream_k(a, b, c, partials, done, shape: cute.Constexpr, stages: cute.Constexpr = 4):
    """``c = a @ b.T``. Each block has a tile in `partials`, and a zero in `done`."""
    arrays = map(tile.aligned, (a, b, c, partials))
    stream_k_kernel(*arrays, done, shape, stages).launch(grid=partials.shape[0], block=2 * shape[0])


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.randn(rows, 448, dtype=torch.float16, device=device) for rows in (120, 192))
    done = torch.zeros(20, dtype=torch.int32, device=device)
    for blocks in (4, 20):
        c = torch.zeros(120, 192, device=device)
        stream_k(a, b, c, torch.empty(blocks, 64, 64, device=device), done, (64, 64, 64))
        torch.testing.assert_close(c, a.float() @ b.float().T, atol=1e-3, rtol=1e-3)
    print("the stream-K GEMM is right")
