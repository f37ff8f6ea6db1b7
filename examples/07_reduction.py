"""A reduction: softmax, in which a block combines its threads' values with shuffles.

A shuffle hands a register from one lane of a warp to another. Between warps, values go through
shared memory.
"""

import math
import operator

import torch

import cute
from cute import arch

WARPS = 4
THREADS = WARPS * arch.WARP_SIZE


@cute.jit
def block_reduce(value, combine):
    """Every thread gives a value, and gets all of them combined."""
    # All 32 lanes must reach a shuffle. After five exchanges each has the warp's result.
    for distance in (16, 8, 4, 2, 1):
        value = combine(value, arch.shuffle_sync_bfly(value, distance))

    # Each call allocates its own array. If two shared one, a fast warp could overwrite it for the
    # second while a slow warp still read it for the first, unless another barrier came between.
    partials = cute.utils.SmemAllocator().allocate_tensor(cute.Float32, WARPS)
    if arch.lane_idx() == 0:
        partials[arch.warp_idx()] = value
    arch.sync_threads()
    result = partials[0]
    for warp in cute.range_constexpr(1, WARPS):
        result = combine(result, partials[warp])
    return result


@cute.kernel
def softmax_kernel(mX, mY):
    x, y = mX[arch.block_idx()[0], None], mY[arch.block_idx()[0], None]
    first, columns = arch.thread_idx()[0], cute.size(x)

    # A thread with no column still takes part, with a value that changes nothing.
    largest = -math.inf
    for i in range(first, columns, THREADS):
        largest = max(largest, x[i])
    largest = block_reduce(largest, lambda a, b: max(a, b))

    total = 0.0
    for i in range(first, columns, THREADS):
        total += cute.math.exp(x[i] - largest)
    total = block_reduce(total, operator.add)

    for i in range(first, columns, THREADS):
        y[i] = cute.math.exp(x[i] - largest) / total


@cute.jit
def softmax(mX, mY):
    assert mX.shape[0] == mY.shape[0] and mX.shape[1] == mY.shape[1]
    softmax_kernel(mX, mY).launch(grid=mX.shape[0], block=THREADS)


device = "cuda" if torch.cuda.is_available() else "cpu"
for columns in (50, 1000):
    x, y = 10 * torch.randn(2, 6, columns, device=device)
    with cute.testing.checked():
        softmax(x, y)
    torch.testing.assert_close(y, x.softmax(dim=1))
