"""A row softmax in the tile layer: one block for each row, and no word about its threads."""

import math

import torch

import cute
from cute import tile


@cute.kernel
def softmax_kernel(x, y, width: cute.Constexpr):
    at = (cute.arch.block_idx()[0], 0)
    row = tile.load(x, at, (width,), fill=-math.inf).to(cute.Float32)
    weights = cute.exp(row - row.max(), fastmath=True)
    tile.store(y, (weights * (1 / weights.sum())).to(y.element_type), at)


@cute.jit
def softmax(x, y, width: cute.Constexpr):
    assert x.shape[1] <= width
    softmax_kernel(tile.aligned(x), tile.aligned(y), width).launch(grid=x.shape[0], block=256)


if __name__ == "__main__":
    x = torch.randn(20, 3000, device="cuda" if torch.cuda.is_available() else "cpu")
    softmax(x, y := torch.empty_like(x), 4096)
    torch.testing.assert_close(y, x.softmax(1))
    print("softmax is right")
