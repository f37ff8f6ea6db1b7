"""Finding a race: a kernel that lacks a barrier may give right answers for months on a GPU.

On the CPU, `checked()` reports any two accesses that nothing orders, whichever ran first. So the
faulty kernel here always runs on the CPU, and only the fixed one on a GPU.
"""

import torch

import cute
from cute import arch

THREADS = 64


@cute.kernel
def prefix_sum_kernel(x, fixed):
    i = arch.thread_idx()[0]
    sums = cute.utils.SmemAllocator().allocate_tensor(cute.Int32, THREADS)
    sums[i] = x[i]
    for distance in (1, 2, 4, 8, 16, 32):
        arch.sync_threads()  # The obvious barrier: read only after the others have written.
        earlier = sums[i - distance] if i >= distance else 0
        if cute.const_expr(fixed):
            arch.sync_threads()  # The forgotten one: overwrite only after the others have read.
        sums[i] += earlier
    x[i] = sums[i]


@cute.jit
def prefix_sum(x, fixed: cute.Constexpr):
    prefix_sum_kernel(x, fixed).launch(block=THREADS)


numbers = torch.randint(100, (THREADS,), dtype=torch.int32)
with cute.testing.checked():  # Setting CUTE_CHECK=1 does this for a whole program.
    try:
        prefix_sum(numbers.clone(), fixed=False)
    except cute.RaceError as error:
        print(error)  # It names the element, both threads and both lines.
    else:
        raise AssertionError("the race was not found")

    x = numbers.to("cuda" if torch.cuda.is_available() else "cpu", copy=True)
    prefix_sum(x, fixed=True)
assert x.tolist() == numbers.cumsum(0).tolist()
