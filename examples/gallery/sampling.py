"""Top-k and top-p sampling: one block draws the next token from each row of logits.

Of the `k` likeliest tokens, it keeps the fewest whose share of their probability reaches `p`.
"""

import math

import torch

import cute
from cute import tile

WIDTH = 1024


@cute.kernel
def sample_kernel(logits, tokens, seed, p, k: cute.Constexpr):
    row = cute.arch.block_idx()[0]
    best, names = tile.full((k,), -math.inf), tile.zeros((k,), cute.Int32)
    for start in range(0, logits.shape[1], WIDTH):
        part = tile.load(logits, (row, start), (WIDTH,), fill=-math.inf).to(cute.Float32)
        if part.max() > best[-1]:
            values, places = tile.topk(part, k)
            best, order = tile.topk(tile.concatenate([best, values]), k)
            names = tile.take_along_axis(tile.concatenate([names, start + places]), order)

    weights = cute.exp(best - best[0])
    total = tile.cumsum(weights)
    last = (total >= p * total[-1]).argmax()
    drawn = tile.rand(seed, row) * tile.where(tile.iota(k) == last, total, 0).sum()
    choice = min((total > drawn).argmax(), last)
    tokens[row] = tile.where(tile.iota(k) == choice, names, 0).sum()


@cute.jit
def sample(logits, tokens, seed: cute.Int64, p: cute.Float32, k: cute.Constexpr):
    sample_kernel(tile.aligned(logits), tokens, seed, p, k).launch(grid=logits.shape[0], block=128)


if __name__ == "__main__":
    device, rows = "cuda" if torch.cuda.is_available() else "cpu", 4000
    logits = torch.randn(3000, generator=torch.Generator().manual_seed(0)).to(device) * 2
    tokens = torch.empty(rows, dtype=torch.int32, device=device)
    sample(logits.repeat(rows, 1), tokens, 1234, 0.8, 20)

    top = logits.topk(20)
    shares = top.values.softmax(0)
    shares *= shares.cumsum(0) - shares < 0.8
    expected = torch.zeros_like(logits).index_put((top.indices,), shares / shares.sum())
    frequencies = tokens.bincount(minlength=3000) / rows
    assert torch.equal(frequencies > 0, expected > 0)
    torch.testing.assert_close(frequencies, expected, atol=0.02, rtol=0)
    print("sampling is right")
