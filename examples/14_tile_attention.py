"""Flash attention in the tile layer, for tensors of (batch, heads, length, head dimension).

The scores of a block of keys never leave the registers: the first GEMM's layout is inferred for
them, for their row statistics, and for the A operand of the second.
"""

import math

import torch

import cute
from cute import tile


@cute.kernel
def attention_kernel(q, k, v, out, size: cute.Constexpr, causal: cute.Constexpr, m: cute.Constexpr):
    block, head, batch = cute.arch.block_idx()
    n = 128 if cute.arch.target().shared_bytes > 160_000 else 64  # Keys per iteration.
    scale = math.log2(math.e) / math.sqrt(size)
    first = (cute.arch.grid_dim()[0] - 1 - block) * m  # Causal blocks with the most work go first.
    queries = tile.load(q, (batch, head, first, 0), (m, size))
    end = min(k.shape[2], first + m) if causal else k.shape[2]
    unmasked = min(end, first + 1) if causal else end

    row_max, row_sum = tile.full((m, 1), -math.inf), tile.zeros((m, 1))
    acc, offset = tile.zeros((m, size)), row_max
    for step in tile.pipelined(cute.ceil_div(end, n), stages=2):
        at = (batch, head, step * n, 0)
        scores = tile.gemm(queries, tile.load(k, at, (n, size)).T)
        if step * n + n > unmasked:
            last = tile.minimum(first + tile.iota(m)[:, None], end - 1) if causal else end - 1
            scores = tile.where(tile.iota(n) <= last - step * n, scores, -math.inf)
        row_max = tile.maximum(row_max, scores.max(1, keepdims=True))
        # A weight takes one FMA. The offset's rounding error cancels, unless it is so large that
        # weights overflow. There only the maximum counts, and a power of two scales it exactly.
        factor = tile.where(abs(row_max) < 2**27 / scale, scale, 2.0 ** math.ceil(math.log2(scale)))
        new_offset = row_max * factor
        weights = cute.exp2(scores * factor - new_offset, fastmath=True)
        rescale = cute.exp2(offset - new_offset, fastmath=True)
        offset, row_sum = new_offset, row_sum * rescale + weights.sum(1, keepdims=True)
        acc = tile.gemm(weights.to(v.element_type), tile.load(v, at, (n, size)), acc * rescale)
    tile.store(out, (acc * (1 / row_sum)).to(out.element_type), (batch, head, first, 0))


@cute.jit
def attention(
    q, k, v, out, size: cute.Constexpr, causal: cute.Constexpr = False, m: cute.Constexpr = 128
):
    batch, heads, length, _ = q.shape
    assert q.shape[3] == size
    attention_kernel(*map(tile.aligned, (q, k, v, out)), size, causal, m).launch(
        grid=(cute.ceil_div(length, m), heads, batch), block=2 * m
    )


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = torch.randn(3, 1, 2, 300, 128, device=device).bfloat16()
    for causal in (False, True):
        attention(q, k, v, out := torch.empty_like(q), 128, causal)
        wide = (each.float() for each in (q, k, v))
        expected = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=causal)
        torch.testing.assert_close(out.float(), expected, atol=1e-2, rtol=1e-2)
    print("attention is right")
