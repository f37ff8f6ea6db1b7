"""Mixture-of-experts routing: choose each token's experts, and then group the tokens by expert.

The permutation is stable, so it does not depend on the order in which blocks run.
"""

import math

import torch

import cute
from cute import tile

TOKENS, COLUMNS = 32, 64


@cute.kernel
def route_kernel(logits, weights, chosen, counts, experts: cute.Constexpr, k: cute.Constexpr):
    block = cute.arch.block_idx()[0]
    at = (block * TOKENS, 0)
    best, names = tile.topk(tile.load(logits, at, (TOKENS, experts), fill=-math.inf), k)
    shares = cute.exp(best - best[:, :1])
    tile.store(weights, shares / shares.sum(1, keepdims=True), at)
    tile.store(chosen, names, at)
    is_token = at[0] + tile.iota(TOKENS)[:, None] < logits.shape[0]
    tile.store(counts, tile.histogram(names, experts, mask=is_token), (block, 0))


@cute.kernel
def permute_kernel(x, chosen, counts, places, grouped, experts: cute.Constexpr, k: cute.Constexpr):
    block = cute.arch.block_idx()[0]
    total = before = tile.zeros((experts,), cute.Int32)
    for first in range(0, counts.shape[0], TOKENS):
        part = tile.load(counts, (first, 0), (TOKENS, experts))
        total += part.sum(0)
        before += tile.where(first + tile.iota(TOKENS)[:, None] < block, part, 0).sum(0)
    starts = tile.cumsum(total) - total + before

    names = tile.load(chosen, (block * TOKENS, 0), (TOKENS, k), fill=-1).reshape(-1, 1)
    is_routed = names == tile.iota(experts)
    rows = tile.where(is_routed, starts + tile.cumsum(is_routed, 0) - 1, -1).max(1)
    rows = rows.reshape(TOKENS, k)
    tile.store(places, rows, (block * TOKENS, 0))
    for column in range(0, x.shape[1], COLUMNS):
        tokens = tile.load(x, (block * TOKENS, column), (TOKENS, COLUMNS))
        for choice in cute.range_constexpr(k):
            tile.store(grouped, tokens, (rows[:, choice], column))


@cute.jit
def route(
    x, logits, weights, chosen, counts, places, grouped, experts: cute.Constexpr, k: cute.Constexpr
):
    blocks = counts.shape[0]
    route_kernel(logits, weights, chosen, counts, experts, k).launch(grid=blocks, block=128)
    x, grouped = map(tile.aligned, (x, grouped))
    permute_kernel(x, chosen, counts, places, grouped, experts, k).launch(grid=blocks, block=128)


if __name__ == "__main__":
    device, tokens, experts, k = "cuda" if torch.cuda.is_available() else "cpu", 100, 16, 2
    x, logits = torch.randn(tokens, 96, device=device), torch.randn(tokens, experts, device=device)
    weights, grouped = x.new_empty(tokens, k), x.new_empty(tokens * k, 96)
    chosen, places = x.new_empty(2, tokens, k, dtype=torch.int32)
    counts = chosen.new_empty(math.ceil(tokens / TOKENS), experts)
    route(x, logits, weights, chosen, counts, places, grouped, experts, k)

    top = logits.topk(k)
    order = top.indices.flatten().argsort(stable=True)
    torch.testing.assert_close(weights, top.values.softmax(1))
    assert torch.equal(chosen, top.indices) and torch.equal(places.flatten(), order.argsort())
    assert torch.equal(grouped, x[order // k])
    print("routing is right")
