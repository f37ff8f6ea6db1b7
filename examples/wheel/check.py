"""Compares the installed package with PyTorch: `python check.py [cpu|cuda]`."""

import sys

import torch
from fused_swiglu import swiglu


def reference(x):
    gates, values = x.float().chunk(2, -1)
    return (torch.nn.functional.silu(gates) * values).to(x.dtype)


device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
# The default backend needs a C++ compiler.
compiled = torch.compile(lambda x: swiglu(x), fullgraph=True, dynamic=True, backend="aot_eager")
for dtype in (torch.float32, torch.bfloat16):
    for shape in [(2, 3, 4096), (5, 2, 2054)]:
        x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        expected = reference(x)
        dy = torch.randn_like(expected)
        for y in (swiglu(x), compiled(x)):
            torch.testing.assert_close(y, expected)
            gradients = (
                torch.autograd.grad(each, x, dy, retain_graph=True) for each in (y, expected)
            )
            torch.testing.assert_close(*gradients)
print(f"swiglu and its gradient are right on {device}")
