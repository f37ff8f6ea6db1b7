"""Tiled copies: 128-bit accesses, with predicates for the tiles that hang over an edge.

Names say where a tensor is (m: whole matrix, g: global tile, r: registers, c: coordinates), and the
prefix `tX` says that it is one thread's partition.
"""

import torch

import cute
from cute.runtime import from_dlpack

VECTOR = 4  # Float32s in 128 bits.


@cute.kernel
def square_kernel(mX, mY, copy):
    tile_n, tile_m, _ = cute.arch.block_idx()
    thr_copy = copy.get_slice(cute.arch.thread_idx()[0])

    def partition(matrix):
        """((values in an access, accesses), rows, columns) of this thread in this block's tile."""
        return thr_copy.partition_S(cute.local_tile(matrix, copy.tiler_mn, (tile_m, tile_n)))

    tXgX, tXgY = partition(mX), partition(mY)

    # Coordinates that are partitioned as the data is say where each value lies. An access is all
    # inside or all outside, so the coordinate of its first value decides.
    tXcX = partition(cute.make_identity_tensor(mX.shape))[(0, None), None, None]
    inside = cute.make_rmem_tensor(tXcX.shape, cute.Boolean)
    for access in range(cute.size(inside)):
        inside[access] = cute.elem_less(tXcX[access], mX.shape)

    tXrX = cute.make_fragment_like(tXgX)
    tXrX.fill(0)  # An access that is skipped leaves its registers as they were.
    cute.copy(copy, tXgX, tXrX, pred=inside)
    values = tXrX.load()  # All of a thread's values at once; operators act on each.
    tXrX.store(values * values)
    cute.copy(copy, tXrX, tXgY, pred=inside)


@cute.jit
def square(mX, mY):
    assert mX.shape[0] == mY.shape[0] and mX.shape[1] == mY.shape[1]
    # An atom is one instruction. A tiled copy spreads it over threads: here 8 rows of 16, so that
    # neighbouring threads read neighbouring memory. Each has 2 rows of one vector.
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), cute.Float32, num_bits_per_copy=128)
    threads = cute.make_ordered_layout((8, 16), order=(1, 0))
    values = cute.make_ordered_layout((2, VECTOR), order=(1, 0))
    copy = cute.make_tiled_copy_tv(atom, threads, values)
    tiles_m, tiles_n = cute.ceil_div(mX.shape, copy.tiler_mn)
    square_kernel(mX, mY, copy).launch(grid=(tiles_n, tiles_m), block=cute.size(threads))


def aligned(matrix):
    """A wide access needs an aligned address. Promise that of each row; every call checks it."""
    wrapped = from_dlpack(matrix, assumed_align=16).mark_compact_shape_dynamic(0)
    return wrapped.mark_compact_shape_dynamic(1, divisibility=VECTOR)


device = "cuda" if torch.cuda.is_available() else "cpu"
x, y = torch.randn(2, 37, 100, device=device)  # The tile is 16 x 64, so both edges are ragged.
with cute.testing.checked():
    square(aligned(x), aligned(y))
assert torch.equal(y, x * x)
