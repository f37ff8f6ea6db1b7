"""Dropout that stores no mask: the backward pass makes the same one again from the seed."""

import torch

import cute
from cute import tile

WIDTH = 1024


@cute.kernel
def dropout_kernel(x, y, p, seed):
    start = cute.Int64(cute.arch.block_idx()[0]) * WIDTH
    values = tile.load(x, start, (WIDTH,))
    is_kept = tile.rand(seed, start + tile.iota(WIDTH)) >= p
    tile.store(y, tile.where(is_kept, values * (1 / (1 - p)), 0).to(y.element_type), start)


@cute.jit
def dropout(x, y, p: cute.Float32, seed: cute.Int64):
    dropout_kernel(tile.aligned(x), tile.aligned(y), p, seed).launch(
        grid=cute.ceil_div(x.shape[0], WIDTH), block=128
    )


if __name__ == "__main__":
    x = torch.rand(40_000, device="cuda" if torch.cuda.is_available() else "cpu") + 1
    y, mask, other = torch.empty(3, len(x), device=x.device)
    dropout(x, y, 0.25, 7)
    dropout(torch.ones_like(x), mask, 0.25, 7)
    dropout(x, other, 0.25, 8)
    torch.testing.assert_close(y, x * mask)
    assert abs(mask.mean() - 1) < 0.01 and abs((y == 0).float().mean() - 0.25) < 0.01
    assert abs(((y == 0) & (other == 0)).float().mean() - 0.25**2) < 0.01
    print("dropout is right")
