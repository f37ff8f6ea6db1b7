"""One decoding step of multi-head latent attention over a paged cache, for Hopper or MI300X."""

import math

import torch

import cute
from cute import tile

HEADS, PAGE, KEY, VALUE = 64, 64, 576, 512  # A block takes HEADS heads.
SCALE = math.log2(math.e) / math.sqrt(KEY)


@cute.kernel
def decode_kernel(q, cache, table, lengths, parts, stats):
    group, split, request = cute.arch.block_idx()
    length = lengths[request]
    n = PAGE if cute.arch.target().shared_bytes > 200_000 else PAGE // 2  # Keys per iteration.
    steps, splits = cute.ceil_div(length, n), cute.arch.grid_dim()[1]
    queries = tile.load(q, (request, group * HEADS, 0), (HEADS, KEY))
    row_max, row_sum = tile.full((HEADS, 1), -math.inf), tile.zeros((HEADS, 1))
    acc = tile.zeros((HEADS, VALUE))
    for step in tile.pipelined(steps * split // splits, steps * (split + 1) // splits, stages=2):
        # The last page's tile starts early, where it reads zeros, and ends at the request's length.
        early = max((step + 1) * n - length, 0)
        page, row = table[request, step // (PAGE // n)], step % (PAGE // n) * n - early
        keys = tile.load(cache, (page, row, 0), (n, KEY))
        scores = tile.where(tile.iota(n) >= early, tile.gemm(queries, keys.T), -math.inf)

        new_max = tile.maximum(row_max, scores.max(1, keepdims=True))
        weights = cute.exp2((scores - new_max) * SCALE, fastmath=True)
        rescale = cute.exp2((row_max - new_max) * SCALE, fastmath=True)
        row_max, row_sum = new_max, row_sum * rescale + weights.sum(1, keepdims=True)
        acc = tile.gemm(weights.to(keys.dtype), keys[:, :VALUE], acc * rescale)

    inverse = tile.where(row_sum == 0, 0.0, 1 / row_sum)  # A split may have no page.
    tile.store(parts, acc * inverse, (request, split, group * HEADS, 0))
    tile.store(stats, row_max, (request, split, group * HEADS, 0))
    tile.store(stats, row_sum, (request, split, group * HEADS, 1))


@cute.kernel
def combine_kernel(parts, stats, out, splits: cute.Constexpr):
    head, request, _ = cute.arch.block_idx()
    results = tile.load(parts, (request, 0, head, 0), (splits, None, VALUE))
    maxima, sums = (tile.load(stats, (request, 0, head, i), (splits, None, 1)) for i in (0, 1))
    weights = cute.exp2((maxima - maxima.max()) * SCALE) * sums
    result = tile.where(sums.max() == 0, 0.0, (weights * results).sum(0) / weights.sum())
    tile.store(out, result.to(out.element_type), (request, head, 0))


@cute.jit
def mla_decode(q, cache, table, lengths, parts, stats, out, splits: cute.Constexpr):
    """`parts` is scratch of (batch, splits, heads, VALUE) floats; `stats` has two for each row."""
    (batch, heads, _), (q, cache, parts, out) = q.shape, map(tile.aligned, (q, cache, parts, out))
    grid = cute.ceil_div(heads, HEADS), splits, batch
    decode_kernel(q, cache, table, lengths, parts, stats).launch(grid=grid, block=256)
    combine_kernel(parts, stats, out, splits).launch(grid=(heads, batch), block=128)


if __name__ == "__main__":
    is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    with torch.device("cuda" if is_hopper else "cpu"):
        batch, heads, splits = 3, 72, 2
        lengths = torch.tensor([270, 5, 0], dtype=torch.int32)
        table = torch.randperm(batch * 5, dtype=torch.int32).view(batch, 5)
        q, cache = torch.randn(batch, heads, KEY), torch.full((batch * 5, PAGE, KEY), math.nan)
        q, cache, expected = q.bfloat16(), cache.bfloat16(), torch.zeros(batch, heads, VALUE)
        for request, length in enumerate(lengths.tolist()):
            keys, at = torch.randn(length, KEY).bfloat16(), torch.arange(length)
            cache[table[request, at // PAGE], at % PAGE] = keys  # All else stays NaN.
            scores = q[request].float() @ keys.float().T / math.sqrt(KEY)
            expected[request] = scores.softmax(1) @ keys[:, :VALUE].float()
        parts, stats = (torch.empty(batch, splits, heads, size) for size in (VALUE, 2))
    mla_decode(q, cache, table, lengths, parts, stats, out := q.new_empty(expected.shape), splits)
    torch.testing.assert_close(out.float(), expected, atol=1e-2, rtol=1e-2)
    print("MLA decoding is right")
