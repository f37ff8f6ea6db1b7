"""Control flow: what happens at compile time, and what happens when the kernel runs.

A traced function is run once by Python, to record it. Loops and branches on run-time values become
part of the kernel; everything else is over before the kernel starts.
"""

import torch

import cute


@cute.jit
def collatz_steps(n, limit):
    """How many steps take `n` to 1, or -1 if `limit` are too few. A jit function is inlined."""
    steps = 0  # The loop changes it, so it becomes a run-time Int32.
    while n != 1:
        if steps == limit:
            return -1  # `return`, `break` and `continue` work as in Python.
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@cute.kernel
def collatz_kernel(starts, out, limit, verbose):
    print("tracing with limit =", limit, "and verbose =", verbose)  # Once, at compile time.
    # A run-time loop: the kernel holds one copy of its body.
    for i in range(cute.arch.thread_idx()[0], cute.size(starts), cute.arch.block_dim()[0]):
        out[i] = collatz_steps(starts[i], limit)
        if cute.const_expr(verbose):  # Decided now. If it is false, this leaves no code.
            for wanted in (6, 27):  # A loop over a Python tuple is unrolled.
                if starts[i] == wanted:
                    cute.printf("{} gives {}", wanted, out[i])  # At run time.


@cute.jit
def collatz(starts, out, limit: cute.Int32, verbose: cute.Constexpr):
    collatz_kernel(starts, out, limit, verbose).launch(block=32)


device = "cuda" if torch.cuda.is_available() else "cpu"
starts = torch.arange(1, 101, dtype=torch.int32, device=device)
out = torch.empty_like(starts)

# A new `limit` reuses the compiled code. A new `verbose`, being a Constexpr, traces again.
for limit, verbose in [(20, False), (100, False), (200, True)]:
    with cute.testing.checked():
        collatz(starts, out, limit, verbose)
    # `__wrapped__` is the undecorated function, and plain Python gives the same answers.
    assert out.tolist() == [collatz_steps.__wrapped__(n, limit) for n in starts.tolist()]
