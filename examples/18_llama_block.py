"""A decoder block of Llama, from `cute.kernels` and two small kernels, beside a PyTorch reference.

On a GPU it has the sizes of Llama 3 8B. Tokens are the rows of every matrix, a sequence at a time.
"""

from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch.nn import functional

import cute
from cute import kernels, tile

HEAD_DIM, EPS = 128, 1e-5
ROWS, HALF = 32, HEAD_DIM // 2


class Weights(NamedTuple):
    """Matrices are (outputs, inputs), as in `nn.Linear`. Those with one input are stacked."""

    attention_norm: torch.Tensor
    qkv: torch.Tensor
    output: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


@cute.kernel
def rotate_kernel(x, cos, sin):
    block, head, batch = cute.arch.block_idx()
    first, shape = block * ROWS, (ROWS, HALF)
    low, high = (batch, head, first, 0), (batch, head, first, HALF)
    a, b = tile.load(x, low, shape), tile.load(x, high, shape)
    c, s = tile.load(cos, (first, 0), shape), tile.load(sin, (first, 0), shape)
    tile.store(x, (a * c - b * s).to(x.element_type), low)
    tile.store(x, (b * c + a * s).to(x.element_type), high)


@cute.jit
def rotate(x, cos, sin):
    """The rotary embedding, in place. Column i of a head is paired with column i + HALF."""
    batch, heads, length, _ = x.shape
    grid = cute.ceil_div(length, ROWS), heads, batch
    rotate_kernel(*map(tile.aligned, (x, cos, sin))).launch(grid=grid, block=256)


@cute.kernel
def swiglu_kernel(gate, up, out):
    column, row, _ = cute.arch.block_idx()
    at, shape = (row * ROWS, column * HEAD_DIM), (ROWS, HEAD_DIM)
    x, y = tile.load(gate, at, shape).to(cute.Float32), tile.load(up, at, shape)
    tile.store(out, (x / (1 + cute.exp(-x, fastmath=True)) * y).to(out.element_type), at)


@cute.jit
def swiglu(gate, up, out):
    rows, columns = cute.ceil_div(out.shape, (ROWS, HEAD_DIM))
    swiglu_kernel(*map(tile.aligned, (gate, up, out))).launch(grid=(columns, rows), block=256)


def by_heads(qkv, length, heads):
    """Views of (batch, heads, length, HEAD_DIM): the queries and keys together, and the values."""
    qkv = qkv.view(-1, length, qkv.shape[1] // HEAD_DIM, HEAD_DIM).transpose(1, 2)
    return qkv.tensor_split([(qkv.shape[1] + heads) // 2], 1)


def block(x, w, cos, sin):
    heads = x.shape[1] // HEAD_DIM
    qkv = kernels.gemm(kernels.rmsnorm(x, w.attention_norm, eps=EPS), w.qkv.T)
    qk, v = by_heads(qkv, len(cos), heads)
    rotate(qk, cos, sin)
    attended = kernels.attention(qk[:, :heads], qk[:, heads:], v, causal=True)
    # As a bias, the residual is added before the accumulator leaves the registers.
    x = kernels.gemm(attended.transpose(1, 2).reshape(x.shape), w.output.T, bias=x)

    gate, up = kernels.gemm(kernels.rmsnorm(x, w.mlp_norm, eps=EPS), w.gate_up.T).chunk(2, 1)
    swiglu(gate, up, hidden := gate.new_empty(gate.shape))
    return kernels.gemm(hidden, w.down.T, bias=x)


def reference(x, w, cos, sin):
    heads = x.shape[1] // HEAD_DIM
    qkv = functional.rms_norm(x, x.shape[1:], w.attention_norm, EPS) @ w.qkv.T
    qk, v = by_heads(qkv, len(cos), heads)
    (a, b), cos, sin = qk.chunk(2, -1), cos.to(x.dtype), sin.to(x.dtype)
    qk = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    attended = functional.scaled_dot_product_attention(
        qk[:, :heads], qk[:, heads:], v, is_causal=True, enable_gqa=True
    )
    x = torch.addmm(x, attended.transpose(1, 2).reshape(x.shape), w.output.T)

    gate, up = (functional.rms_norm(x, x.shape[1:], w.mlp_norm, EPS) @ w.gate_up.T).chunk(2, 1)
    return torch.addmm(x, functional.silu(gate) * up, w.down.T)


def random_inputs(batch, length, heads, key_heads, hidden):
    width = heads * HEAD_DIM

    def matrix(outputs, inputs):
        return (torch.randn(outputs, inputs) * inputs**-0.5).bfloat16()

    weights = Weights(
        attention_norm=(torch.rand(width) + 0.5).bfloat16(),
        qkv=matrix(width + 2 * key_heads * HEAD_DIM, width),
        output=matrix(width, width),
        mlp_norm=(torch.rand(width) + 0.5).bfloat16(),
        gate_up=matrix(2 * hidden, width),
        down=matrix(width, hidden),
    )
    angles = torch.arange(length)[:, None] * 500_000 ** (-torch.arange(HALF) / HALF)
    return torch.randn(batch * length, width).bfloat16(), weights, angles.cos(), angles.sin()


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        sizes = (2, 2048, 32, 8, 14336) if on_gpu else (2, 8, 2, 1, 256)
        x, weights, cos, sin = inputs = random_inputs(*sizes)

    exact = reference(x.float(), Weights(*(each.float() for each in weights)), cos, sin)
    ours, theirs = (float((f(*inputs) - exact).norm() / exact.norm()) for f in (block, reference))
    print(f"against float32, the error is {ours:.1e}, and PyTorch's is {theirs:.1e}")
    assert ours < 1.5 * theirs

    # The two alternate, so that both see the same clocks.
    rounds, calls = (5, 10) if on_gpu else (1, 1)
    time = partial(cute.testing.benchmark, warmup_iterations=calls // 5, iterations=calls)
    arguments = cute.testing.JitArguments(*inputs)
    times = [
        [time(f, kernel_arguments=arguments) for f in (block, reference)] for _ in range(rounds)
    ]
    ours, theirs = map(median, zip(*times, strict=True))
    place = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"on {place} a block takes {ours:.0f} us, and eager PyTorch {theirs:.0f} us")
