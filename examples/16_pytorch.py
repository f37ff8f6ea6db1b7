"""A kernel as an operator of PyTorch: it allocates its result, has a gradient, and can be traced.

The operator is SwiGLU, ``silu(x) * y``, for float32 vectors of any length.
"""

import torch

import cute
from cute import tile

BLOCK = 1024


@cute.kernel
def swiglu_kernel(x, y, out):
    at = cute.arch.block_idx()[0] * BLOCK
    gate, values = tile.load(x, at, (BLOCK,)), tile.load(y, at, (BLOCK,))
    tile.store(out, gate / (1 + cute.exp(-gate)) * values, at)


@cute.jit
def swiglu(x, y, out):
    swiglu_kernel(x, y, out).launch(grid=cute.ceil_div(cute.size(x), BLOCK), block=256)


# One binary serves every length. The gradient will come as `y`, so that may have any stride.
n = cute.sym_int(symbol="n")
compact = cute.runtime.make_fake_compact_tensor(cute.Float32, (n,))
strided = cute.runtime.make_fake_tensor(cute.Float32, (n,), (cute.sym_int64(),))
compiled = cute.compile(swiglu, compact, strided, compact, out_idx="out")


def backward(ctx, gradient):
    x, y, _ = ctx.saved_tensors  # The arguments, then the result.
    sigmoid = x.sigmoid()
    return gradient * y * sigmoid * (1 + x * (1 - sigmoid)), operator(x, gradient)


operator = cute.pytorch.custom_op("example::swiglu", compiled, backward=backward)


@torch.compile(fullgraph=True, backend="aot_eager")  # The default backend needs a C++ compiler.
def loss(x, y):
    return operator(x, y).sum()


device = "cuda" if torch.cuda.is_available() else "cpu"
x, y = (torch.randn(3000, device=device, requires_grad=True) for _ in "xy")
expected = torch.nn.functional.silu(x) * y
torch.testing.assert_close(operator(x, y), expected)
gradients = torch.autograd.grad(loss(x, y), (x, y))
torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), (x, y)))
