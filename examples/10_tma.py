"""TMA: one instruction moves a whole tile between global and shared memory. It needs Hopper.

TMA works on its own, beside the threads, so each handover between the two must be ordered. It clips
tiles at the edges of a tensor, so there are no predicates.
"""

import torch

import cute
from cute import arch
from cute.nvgpu import cpasync
from cute.runtime import from_dlpack

TILE, THREADS = (32, 64), 128
LAYOUT = cute.make_ordered_layout(TILE, order=(1, 0))


@cute.struct
class Shared:
    tile: cute.struct.Align[cute.struct.MemRange[cute.Float32, cute.cosize(LAYOUT)], 128]
    loaded: cute.struct.MemRange[cute.Int64, 1]  # An mbarrier.


def for_tma(atom, shared, coordinates):
    """The tile in shared memory and this block's tile of the matrix, ordered as TMA moves them."""
    tile = cute.local_tile(coordinates, TILE, arch.block_idx()[:2])
    as_one_mode = cute.group_modes(shared, 0, 2), cute.group_modes(tile, 0, 2)
    return cpasync.tma_partition(atom, 0, cute.make_layout(1), *as_one_mode)


@cute.kernel
def relu_kernel(load, mX, store, mY):
    shared = cute.utils.SmemAllocator().allocate(Shared)
    sX, loaded = shared.tile.get_tensor(LAYOUT), shared.loaded.data_ptr()

    # An mbarrier's phase ends when its arrivals, and the bytes that it expects, are all in.
    if arch.thread_idx()[0] == 0:
        arch.mbarrier_init(loaded, 1)
    arch.mbarrier_init_fence()
    arch.sync_threads()  # No thread may use it before it is set up.

    if arch.warp_idx() == 0:
        with arch.elect_one():  # It counts one arrival, so only one lane may arrive.
            arch.mbarrier_arrive_and_expect_tx(loaded, cute.size_in_bytes(cute.Float32, LAYOUT))
        tXsX, tXgX = for_tma(load, sX, mX)
        cute.copy(load, tXgX, tXsX, tma_bar_ptr=loaded)
    arch.mbarrier_wait(loaded, 0)  # Until phase 0 has ended, the tile is not there.

    threads = cute.make_ordered_layout((2, 64), order=(1, 0))
    mine = cute.local_partition(sX, threads, arch.thread_idx()[0])
    values = mine.load()
    mine.store(cute.where(values > 0, values, 0.0))

    # A barrier orders threads with threads. For TMA to see a write, its writer must fence first.
    arch.fence_proxy("async.shared", space="cta")
    arch.sync_threads()
    if arch.warp_idx() == 0:
        cute.copy(store, *for_tma(store, sX, mY))
        arch.cp_async_bulk_commit_group()
        # The block's shared memory goes when it exits, so wait until the store has read it.
        arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def relu(x, y):
    assert x.shape == y.shape
    # The host describes each matrix to TMA. The kernel then tiles coordinates, not addresses.
    load, mX = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), x, LAYOUT, TILE)
    store, mY = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), y, LAYOUT, TILE)
    relu_kernel(load, mX, store, mY).launch(grid=cute.ceil_div(x.shape, TILE), block=THREADS)


has_tma = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
x, y = torch.randn(2, 70, 100, device="cuda" if has_tma else "cpu")  # Rows of 25 x 16 bytes.
with cute.testing.checked():
    relu(from_dlpack(x, assumed_align=16), from_dlpack(y, assumed_align=16))
assert torch.equal(y, x.relu())
