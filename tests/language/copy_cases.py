"""Small kernels for bulk, reducing and hinted copies."""

import torch

import cute
from cute import arch, utils
from cute.nvgpu import CopyUniversalOp, cpasync
from tests.language.case import TORCH_TYPES, Case, case, distinct, launching, whole_numbers


@cute.jit
def new_barrier(arrivals):
    barrier = utils.SmemAllocator().allocate(cute.Int64)
    if arch.thread_idx()[0] == 0:
        arch.mbarrier_init(barrier, arrivals)
    arch.mbarrier_init_fence()
    arch.sync_threads()
    return barrier


def finish_stores():
    arch.cp_async_bulk_commit_group()
    arch.cp_async_bulk_wait_group(0)


@case()
def cp_async_arrives_at_an_mbarrier():
    @cute.kernel
    def copy(src, dst):
        shared, lane = (
            utils.SmemAllocator().allocate_tensor(cute.Int32, src.layout),
            arch.lane_idx(),
        )
        barrier = new_barrier(32)
        if arch.warp_idx() == 0:
            atom = cute.make_copy_atom(cpasync.CopyG2SOp(), cute.Int32, num_bits_per_copy=128)
            cute.copy(atom, src[lane, None], shared[lane, None])
            arch.cp_async_mbarrier_arrive_noinc(barrier)
        else:
            arch.mbarrier_wait(barrier, 0)
            cute.autovec_copy(shared[31 - lane, None], dst[lane, None])

    src = distinct((32, 8), torch.int32)
    return Case(launching(copy, 64), [src], src.flip(0))


@case("sm_90", bits=[None, 384], blocks=[1, 2])
def bulk_round_trip(bits, blocks):
    @cute.kernel
    def copy(src, dst):
        shared, barrier = utils.SmemAllocator().allocate_tensor(cute.Int16, 72), new_barrier(1)
        arch.cluster_arrive()
        arch.cluster_wait()
        op = cpasync.CopyBulkG2SMulticastOp() if blocks > 1 else cpasync.CopyBulkG2SOp()
        load, store = (
            cute.make_copy_atom(each, cute.Int16, num_bits_per_copy=bits)
            for each in (op, cpasync.CopyBulkS2GOp())
        )
        first = cute.CacheEvictionPriority.EVICT_FIRST
        arch.mbarrier_arrive_and_expect_tx(barrier, 144)
        if arch.block_idx()[0] == 0:
            cute.copy(
                load, src[1, None], shared, mbar_ptr=barrier, mcast_mask=3, cache_policy=first
            )
        arch.mbarrier_wait(barrier, 0)
        cute.copy(store, shared, dst[arch.block_idx()[0], None], cache_policy=first)
        finish_stores()
        arch.cluster_arrive()
        arch.cluster_wait()

    src = distinct((2, 72))
    return Case(launching(copy, 1, grid=blocks, cluster=blocks), [src], src[1].repeat(blocks, 1))


REDUCTIONS = {
    "ADD": torch.add,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "AND": torch.bitwise_and,
    "OR": torch.bitwise_or,
    "XOR": torch.bitwise_xor,
    "INC": lambda old, new: torch.where(old >= new, 0, old + 1),
    "DEC": lambda old, new: torch.where((old == 0) | (old > new), new, old - 1),
}


@case(
    "sm_90",
    how=[
        *(("ADD", dtype) for dtype in (cute.Float32, cute.Float16, cute.BFloat16, cute.Uint64)),
        *(("MIN", cute.Int32), ("MAX", cute.Int64), ("MAX", cute.BFloat16), ("MIN", cute.Float16)),
        *((name, cute.Uint32) for name in ("AND", "OR", "XOR", "INC", "DEC")),
    ],
    by=["tile", "run"],
)
def tma_reduces(how, by):
    (name, dtype), layout = how, cute.make_ordered_layout((8, 32), (1, 0))

    @cute.kernel
    def reduce(old, new, dst, atom, target):
        shared = utils.SmemAllocator().allocate_tensor(dtype, layout, byte_alignment=128)
        for i in range(arch.lane_idx(), 256, 32):
            dst[i], shared[i] = old[i], new[i]
        arch.fence_proxy("async")
        arch.sync_threads()
        if by == "tile":
            tiles = (cute.group_modes(each, 0, 2) for each in (shared, target))
            cute.copy(atom, *cpasync.tma_partition(atom, 0, cute.make_layout(1), *tiles))
        elif arch.lane_idx() < 8:
            cute.copy(atom, shared[arch.lane_idx(), None], target[arch.lane_idx(), None])
        finish_stores()

    @cute.jit
    def host(old, new, dst):
        kind = cute.ReductionOp[name]
        if by == "tile":
            op = cpasync.CopyReduceBulkTensorTileS2GOp(kind)
            store = cpasync.make_tiled_tma_atom(op, dst, layout, (8, 32))
        else:
            store = cute.make_copy_atom(cpasync.CopyReduceBulkS2GOp(kind), dtype), dst
        reduce(old, new, dst, *store).launch(block=32)

    low = 0 if name in ("INC", "DEC") else -3
    old, new = (whole_numbers((8, 32), cute.Int64, seed, low) for seed in (0, 1))
    arrays = [x.to(TORCH_TYPES[dtype]) for x in (old, new, REDUCTIONS[name](old, new))]
    return Case(host, arrays[:2], arrays[2])


@case("sm_90")
def tma_prefetches():
    layout = cute.make_ordered_layout((8, 32), (1, 0))

    @cute.kernel
    def copy(atom, src, dst):
        shared = utils.SmemAllocator().allocate_tensor(cute.Int32, layout, byte_alignment=128)
        barrier = new_barrier(1)
        tiles = cute.group_modes(shared, 0, 2), cute.zipped_divide(src, (8, 32))
        tXs, tXg = cpasync.tma_partition(atom, 0, cute.make_layout(1), *tiles)
        cute.prefetch(atom, tXg)
        with arch.elect_one():
            arch.mbarrier_arrive_and_expect_tx(barrier, 1024)
        last = cute.CacheEvictionPriority.EVICT_LAST
        cute.copy(atom, tXg[None, 1], tXs, tma_bar_ptr=barrier, cache_policy=last)
        arch.mbarrier_wait(barrier, 0)
        cute.autovec_copy(shared[None, arch.lane_idx()], dst[None, arch.lane_idx()])

    @cute.jit
    def host(src, dst):
        op = cpasync.CopyBulkTensorTileG2SOp()
        copy(*cpasync.make_tiled_tma_atom(op, src, layout, (8, 32)), dst).launch(block=32)

    src = distinct((16, 32), torch.int32)
    return Case(host, [src], src[8:])


@case(priority=list(cute.CacheEvictionPriority)[1:])
def tiled_copy_with_a_hint(priority):
    @cute.kernel
    def copy(src, dst):
        for row, bits in enumerate((8, 16, 32, 64, 128)):
            atom = cute.make_copy_atom(
                CopyUniversalOp(), cute.Int8, num_bits_per_copy=bits, l1c_evict_priority=priority
            )
            cute.copy(atom, src[row, None], dst[row, None])
        cute.autovec_copy(src[5, None], dst[5, None], l1c_evict_priority=priority)

    src = -distinct((6, 16), torch.int8)
    return Case(launching(copy, 1), [src], src)


@case()
def tiled_copy_by_addresses():
    """Each thread has four neighbours in memory, wherever they are in the tile."""

    @cute.kernel
    def copy(src, dst):
        atom = cute.make_atom(CopyUniversalOp(), cute.Int32, num_bits_per_copy=128)
        tiled = cute.make_cotiled_copy(atom, cute.make_layout((32, 4), stride=(4, 1)), src.layout)
        mine = tiled.get_slice(arch.thread_idx()[0])
        cute.copy(tiled, mine.partition_S(src), mine.partition_D(dst))

    src = distinct((32, 16), torch.int32)
    return Case(launching(copy, 32), [src], src)


@case(order=list(cute.nvgpu.MemoryOrder)[1:])
def tiled_copy_with_an_order(order):
    @cute.kernel
    def copy(src, dst):
        atom = cute.make_copy_atom(
            CopyUniversalOp(),
            cute.Int32,
            num_bits_per_copy=64,
            memory_order=order,
            memory_scope=cute.nvgpu.MemoryScope.GPU,
        )
        registers = cute.make_rmem_tensor(4, cute.Int32)
        cute.copy(atom, src[arch.lane_idx(), None], registers)
        cute.copy(atom, registers, dst[arch.lane_idx(), None])

    src = distinct((32, 4), torch.int32)
    return Case(launching(copy, 32), [src], src)


@case("sm_90", arrives=[False, True])
def bulk_bytes_are_expected_by_another_block(arrives):
    @cute.kernel
    def copy(src, dst):
        shared = utils.SmemAllocator().allocate_tensor(cute.Int32, 32)
        barrier, rank = new_barrier(1), arch.block_idx_in_cluster()
        arch.cluster_arrive()
        arch.cluster_wait()
        with arch.elect_one():
            if arrives:
                arch.mbarrier_arrive_and_expect_tx(barrier, 128, 1 - rank)
            else:
                arch.mbarrier_expect_tx(barrier, 128, 1 - rank)
                arch.mbarrier_arrive(barrier, 1 - rank)
            atom = cute.make_copy_atom(cpasync.CopyBulkG2SOp(), cute.Int32)
            cute.copy(atom, src[rank, None], shared, mbar_ptr=barrier)
        arch.mbarrier_wait(barrier, 0)
        dst[rank, arch.lane_idx()] = shared[arch.lane_idx()]
        arch.cluster_arrive()
        arch.cluster_wait()

    src = distinct((2, 32), torch.int32)
    return Case(launching(copy, 32, grid=2, cluster=(2, 1, 1)), [src], src)
