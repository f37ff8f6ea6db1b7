"""A first kernel: `@cute.kernel` runs in each thread, and `@cute.jit` launches it from the host.

The arrays decide where it runs: on their GPU, or else on the CPU.
"""

import torch

import cute

THREADS = 256


@cute.kernel
def axpy_kernel(alpha, x, y):
    i = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    if i < cute.size(y):  # The last block has threads to spare.
        y[i] += alpha * x[i]


@cute.jit
def axpy(alpha: cute.Float32, x: cute.Tensor, y: cute.Tensor):
    # The host function checks this at each call, before it launches.
    assert cute.size(x) == cute.size(y), "x and y must be as long as each other"
    blocks = cute.ceil_div(cute.size(y), THREADS)
    axpy_kernel(alpha, x, y).launch(grid=blocks, block=THREADS)


device = "cuda" if torch.cuda.is_available() else "cpu"
x, y = torch.randn(2, 1000, device=device)
expected = y + 2 * x

# On the CPU, `checked` looks for stray accesses and races. On a GPU it does nothing.
with cute.testing.checked():
    axpy(2.0, x, y)  # The first call compiles.
    torch.testing.assert_close(y, expected)

    # Compiling ahead gives the cheapest calls. Sizes and scalars are not compiled in.
    compiled = cute.compile(axpy, 1.0, x, y)
    compiled(-2.0, x[:10], y[:10])
    torch.testing.assert_close(y[:10], expected[:10] - 2 * x[:10])

print(compiled.ptx)
microseconds = cute.testing.benchmark(compiled, kernel_arguments=cute.testing.JitArguments(0, x, y))
print(f"a call takes {microseconds:.1f} us on {device}")
