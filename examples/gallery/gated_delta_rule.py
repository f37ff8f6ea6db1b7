"""The forward pass of the gated delta rule, the linear attention of Gated DeltaNet, in chunks.

For each token, the state S is multiplied by exp(g), and then moves a step beta towards mapping the
key to the value: ``S += beta * outer(k, v - k @ S)``. The output is ``q @ S / sqrt(head_dim)``.
Tensors are (batch, length, heads, head dimension); `g` and `beta` lack the last axis.
"""

import torch

import cute
from cute import tile

CHUNK, VALUES = 64, 64


def unit_lower_inverse(a):
    """(I + a)^-1 for a strictly lower triangular tile, by doubling its diagonal blocks."""
    apart = tile.iota(CHUNK)[:, None] ^ tile.iota(CHUNK)
    inverse, a = tile.where(apart == 1, -a, (apart == 0).to(cute.Float32)), (-a).to(cute.Float16)
    for level in range(1, CHUNK.bit_length() - 1):
        blocks = inverse.to(cute.Float16)
        corners = tile.where(apart >> level == 1, blocks @ a, 0)
        inverse = tile.gemm(corners.to(cute.Float16), blocks, inverse)
    return inverse


@cute.kernel
def chunk_kernel(q, k, g, beta, gates, solved, scores, head_dim: cute.Constexpr):
    """Everything that does not depend on the state, for all chunks in parallel."""
    head, chunk, batch = cute.arch.block_idx()
    at, own = (batch, chunk * CHUNK, head), (batch, head, chunk * CHUNK)
    queries, keys = (tile.load(x, (*at, 0), (CHUNK, None, head_dim)) for x in (q, k))
    step = tile.load(beta, at, (CHUNK, None)).to(cute.Float32)
    gate = tile.cumsum(tile.load(g, at, (CHUNK, None)))
    tile.store(gates, gate, own)

    row, column = tile.iota(CHUNK)[:, None], tile.iota(CHUNK)
    decay = tile.where(row >= column, cute.exp(gate[:, None] - gate, fastmath=True), 0)
    tile.store(scores, (queries @ keys.T * decay).to(q.element_type), (*own, 0))
    overlap = tile.where(row > column, keys @ keys.T * decay * step[:, None], 0)
    tile.store(solved, (unit_lower_inverse(overlap) * step).to(q.element_type), (*own, 0))


@cute.kernel
def recurrence_kernel(q, k, v, gates, solved, scores, out, head_dim: cute.Constexpr):
    """Some columns of one head's state. All is transposed, so that it stays in registers."""
    part, head, batch = cute.arch.block_idx()
    state, dtype = tile.zeros((VALUES, head_dim)), q.element_type
    for chunk in tile.pipelined(cute.ceil_div(q.shape[1], CHUNK), stages=3):
        at, own = (batch, chunk * CHUNK, head), (batch, head, chunk * CHUNK)
        queries, keys = (tile.load(x, (*at, 0), (CHUNK, None, head_dim)) for x in (q, k))
        values = tile.load(v, (*at, part * VALUES), (CHUNK, None, VALUES))
        solve, score = (tile.load(x, (*own, 0), (CHUNK, CHUNK)) for x in (solved, scores))
        gate = tile.load(gates, own, (CHUNK,))

        recalled, read = state.to(dtype) @ keys.T, state.to(dtype) @ queries.T
        since_start = cute.exp(gate, fastmath=True)
        updates = (values.T - recalled * since_start).to(dtype) @ solve.T
        result = tile.gemm(updates.to(dtype), score.T, read * since_start)
        kept = (updates * cute.exp(gate[-1] - gate, fastmath=True)).to(dtype)
        state = tile.gemm(kept, keys, state * cute.exp(gate[-1], fastmath=True))
        result = (result * head_dim**-0.5).to(dtype).T
        tile.store(out, result, (*at, part * VALUES), (CHUNK, None, VALUES))


@cute.jit
def launch(q, k, v, g, beta, gates, solved, scores, out, head_dim: cute.Constexpr):
    batch, length, heads, _ = q.shape
    q, k, v, out, *work = map(tile.aligned, (q, k, v, out, gates, solved, scores))
    chunk_kernel(q, k, g, beta, *work, head_dim).launch(
        grid=(heads, cute.ceil_div(length, CHUNK), batch), block=128
    )
    recurrence_kernel(q, k, v, *work, out, head_dim).launch(
        grid=(cute.ceil_div(v.shape[3], VALUES), heads, batch), block=128
    )


def gated_delta_rule(q, k, v, g, beta):
    batch, length, heads, head_dim = q.shape
    gates = q.new_empty((batch, heads, length + -length % CHUNK), dtype=torch.float32)
    solved, scores = q.new_empty((2, *gates.shape, CHUNK))
    launch(q, k, v, g, beta, gates, solved, scores, out := torch.empty_like(v), head_dim)
    return out


def random_inputs(batch, length, heads, head_dim, device):
    q, k, v = torch.randn(3, batch, length, heads, head_dim, device=device)
    q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
    g, beta = torch.rand(2, batch, length, heads, device=device)
    return q.bfloat16(), k.bfloat16(), v.bfloat16(), g * -0.05, beta.bfloat16()


def reference(q, k, v, g, beta):
    state, outputs = torch.zeros(*k[:, 0].shape, v.shape[3], device=q.device), []
    tokens = (x.float().unbind(1) for x in (q, k, v, g[..., None], beta[..., None]))
    for query, key, value, gate, step in zip(*tokens, strict=True):
        state = state * gate.exp()[..., None]
        error = value - (key[..., None] * state).sum(2)
        state = state + key[..., None] * (step * error)[:, :, None]
        outputs.append((query[..., None] * state).sum(2) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1)


if __name__ == "__main__":
    inputs = random_inputs(1, 150, 2, 128, "cuda" if torch.cuda.is_available() else "cpu")
    out = gated_delta_rule(*inputs)
    torch.testing.assert_close(out.float(), reference(*inputs), atol=1e-3, rtol=2e-2)
    print("the gated delta rule is right")
