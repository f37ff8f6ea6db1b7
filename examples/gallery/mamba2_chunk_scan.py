"""Mamba-2's state-space scan, in chunks: attention inside each, and a recurrence between them.

For each token, ``state = exp(dt * a) * state + dt * outer(x, b)`` and ``y = state @ c``. `x` is
(batch, length, heads, head dimension); `b` and `c` are (batch, length, state size).
"""

import torch

import cute
from cute import tile

CHUNK = 64


@cute.kernel
def chunk_scan_kernel(x, dt, a, b, c, y, head_dim: cute.Constexpr, state_size: cute.Constexpr):
    head, batch, _ = cute.arch.block_idx()
    state, dtype = tile.zeros((head_dim, state_size)), x.element_type
    is_causal = tile.iota(CHUNK)[:, None] >= tile.iota(CHUNK)
    for chunk in tile.pipelined(cute.ceil_div(x.shape[1], CHUNK), stages=2):
        at = (batch, chunk * CHUNK, head)
        inputs = tile.load(x, (*at, 0), (CHUNK, None, head_dim))
        keys, queries = (tile.load(m, (*at[:2], 0), (CHUNK, state_size)) for m in (b, c))
        step = tile.load(dt, at, (CHUNK, None))
        gate = tile.cumsum(step * a[head])

        decay = tile.where(is_causal, cute.exp(gate[:, None] - gate), 0)
        earlier = queries @ state.to(dtype).T * cute.exp(gate)[:, None]
        result = tile.gemm((queries @ keys.T * decay * step).to(dtype), inputs, earlier)
        tile.store(y, result.to(dtype), (*at, 0), (CHUNK, None, head_dim))
        kept = (inputs.T * (step * cute.exp(gate[-1] - gate))).to(dtype)
        state = tile.gemm(kept, keys, state * cute.exp(gate[-1]))


@cute.jit
def chunk_scan(x, dt, a, b, c, y, head_dim: cute.Constexpr, state_size: cute.Constexpr):
    x, b, c, y = map(tile.aligned, (x, b, c, y))
    chunk_scan_kernel(x, dt, a, b, c, y, head_dim, state_size).launch(
        grid=(x.shape[2], x.shape[0]), block=128
    )


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, (b, c) = (torch.randn(s, device=device).half() for s in ((1, 150, 2, 64), (2, 1, 150, 64)))
    dt, a = torch.rand(1, 150, 2, device=device) * 0.1, -torch.rand(2, device=device)
    chunk_scan(x, dt, a, b, c, y := torch.empty_like(x), 64, 64)

    state = torch.zeros(2, 64, 64, device=device)
    for t, step in enumerate(dt[0, :, :, None, None]):
        state = (step * a[:, None, None]).exp() * state + step * x[0, t, :, :, None] * b[0, t]
        torch.testing.assert_close(y[0, t].float(), state @ c[0, t].float(), atol=1e-2, rtol=1e-2)
    print("the chunk scan is right")
