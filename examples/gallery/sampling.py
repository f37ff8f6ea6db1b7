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


@cute.kernel
def uniform_kernel(out, seed):
    """The number that each row draws, for the check below."""
    tile.store(out, tile.rand(seed, tile.iota(32)), 0)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = torch.randn(12, 3000, generator=torch.Generator().manual_seed(0)).to(device) * 2
    sample(logits, tokens := logits.new_empty(12, dtype=torch.int32), 1234, 0.8, 20)

    uniform = logits.new_empty(12)
    cute.jit(lambda out: uniform_kernel(out, 1234).launch(block=128))(uniform)
    top = logits.topk(20)
    shares = top.values.softmax(1)
    total = (shares * (shares.cumsum(1) - shares < 0.8)).cumsum(1)
    choices = torch.searchsorted(total, uniform[:, None] * total[:, -1:], right=True)
    assert torch.equal(tokens, top.indices.gather(1, choices)[:, 0])
    print("sampling is right")
