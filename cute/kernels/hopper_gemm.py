"""A persistent, warp-specialized GEMM for sm_90a.

In each block a producer warp loads tiles of A and B with TMA into a multistage pipeline. Each
consumer warpgroup multiplies 64 rows with wgmma, and stores them with TMA while the pipeline fills
for the next tile. The blocks of a cluster work on neighbouring tiles, and share their loads by
multicast. TMA clips at the edges, so ragged shapes need no code.

Names say where a tensor is (m: whole matrix, g: global tile, s: shared, r: registers), and a
prefix such as `tC` says that it is one thread's partition.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import cute
from cute import arch, pipeline, utils
from cute.isa.nvidia.targets import WARP_SIZE
from cute.kernels.gemm_operands import as_mk_nk_mn, order_of, staged_layout
from cute.nvgpu import cpasync, warpgroup
from cute.utils import LayoutEnum, hopper_helpers

WARPGROUP = 128
WARPS_PER_GROUP = WARPGROUP // WARP_SIZE
MMA_ROWS = 64
STORE_TILE, STORE_STAGES = (MMA_ROWS, 64), 2
# Three warpgroups share 64K registers; the consumers need 128 each for the accumulator alone.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


@dataclass(frozen=True)
class HopperConfig:
    """`band` is the tile scheduler's swizzle size, in clusters."""

    tile: tuple[int, int, int] = (128, 256, 64)
    stages: int = 4
    cluster: tuple[int, int] = (2, 1)
    band: int = 8

    @property
    def consumers(self) -> int:
        return self.tile[0] // MMA_ROWS


class Operand(NamedTuple):
    """A matrix as TMA moves it: the atom, the coordinates to tile, and the shared layout."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor
    layout: Any


def describe(
    op: Any, matrix: cute.Tensor, tile: tuple[int, int], stages: int, blocks: int = 1
) -> Operand:
    layout = staged_layout(matrix, tile, stages)
    atom, coordinates = cpasync.make_tiled_tma_atom(op, matrix, layout, tile, blocks)
    return Operand(atom, coordinates, layout)


@cute.jit
def hopper_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    c: cute.Tensor,
    multiprocessors: cute.Int32,
    config: cute.Constexpr[HopperConfig],
) -> None:
    """``c = a @ b``, for 16-bit matrices whose rows or columns start on 16-byte boundaries."""
    mA, mB, mC = as_mk_nk_mn(a, b, c)
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = config.tile, config.cluster
    load = cpasync.CopyBulkTensorTileG2SOp()
    multicast = cpasync.CopyBulkTensorTileG2SMulticastOp()
    operands = (
        describe(
            multicast if cluster_n > 1 else load, mA, (tile_m, tile_k), config.stages, cluster_n
        ),
        describe(
            multicast if cluster_m > 1 else load, mB, (tile_n, tile_k), config.stages, cluster_m
        ),
        describe(cpasync.CopyBulkTensorTileS2GOp(), mC, STORE_TILE, STORE_STAGES),
    )
    mma = hopper_helpers.make_trivial_tiled_mma(
        mA.element_type,
        mB.element_type,
        order_of(mA).mma_major_mode(),
        order_of(mB).mma_major_mode(),
        cute.Float32,
        atom_layout_mnk=(1, 1, 1),
        tiler_mn=(MMA_ROWS, tile_n),
    )
    tiles = (*cute.ceil_div(mC.shape, (tile_m, tile_n)), 1)
    schedule = utils.PersistentTileSchedulerParams(tiles, (*config.cluster, 1), config.band)
    clusters: Any = max(multiprocessors // (cluster_m * cluster_n), 1)
    assert mA.shape[1] > 0, "K is 0, and this kernel never clears its accumulator"
    hopper_gemm_kernel(*operands, mma, schedule, config).launch(
        grid=utils.StaticPersistentTileScheduler.get_grid_shape(schedule, clusters),
        block=(1 + config.consumers) * WARPGROUP,
        cluster=config.cluster,
    )


@cute.kernel
def hopper_gemm_kernel(
    a: Operand, b: Operand, c: Operand, mma: cute.TiledMma, schedule: Any, config: HopperConfig
) -> None:
    warp_index = arch.make_warp_uniform(arch.warp_idx())
    if warp_index == 0:
        with arch.elect_one():
            for operand in (a, b, c):
                cpasync.prefetch_descriptor(operand.atom)

    smem, dtype = utils.SmemAllocator(), a.atom.value_type
    sA, sB = smem.allocate_tensor(dtype, a.layout), smem.allocate_tensor(dtype, b.layout)
    sC = smem.allocate_tensor(
        dtype, cute.tile_to_shape(c.layout, (*STORE_TILE, STORE_STAGES, config.consumers))
    )
    # A stage is refilled by the blocks of its row and column of the cluster: all release it.
    releases = (sum(config.cluster) - 1) * config.consumers * WARPS_PER_GROUP
    mainloop = pipeline.PipelineTmaAsync.create(
        num_stages=config.stages,
        producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread),
        consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, releases),
        tx_count=sum(cute.size_in_bytes(dtype, tile[None, None, 0].layout) for tile in (sA, sB)),
        barrier_storage=smem.allocate_array(cute.Int64, 2 * config.stages),
        cta_layout_vmnk=cute.make_layout((1, *config.cluster, 1)),
    )
    scheduler = utils.StaticPersistentTileScheduler.create(
        schedule, arch.block_idx(), arch.grid_dim()
    )

    if warp_index < WARPS_PER_GROUP:
        arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if warp_index == 0:
            load_tiles(a, b, sA, sB, mainloop, scheduler, config)
    else:
        arch.setmaxregister_increase(CONSUMER_REGISTERS)
        group = warp_index // WARPS_PER_GROUP - 1
        rows = cute.local_tile(sA, (MMA_ROWS, config.tile[2]), (group, 0, None))
        k_tiles = cute.ceil_div(a.coordinates.shape[1], config.tile[2])
        state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, config.stages)
        while (work := scheduler.get_current_work()).is_valid_tile:
            accumulator = multiply(mma, rows, sB, k_tiles, mainloop, state)
            tile_m, tile_n, _ = work.tile_idx
            at = (tile_m * config.consumers + group, tile_n)
            gC = cute.local_tile(c.coordinates, (MMA_ROWS, config.tile[1]), at)
            store(mma, accumulator, c.atom, sC[None, None, None, group], gC, warp_index)
            scheduler.advance_to_next_work()
        pipeline.PipelineTmaStore.create(num_stages=STORE_STAGES).producer_tail()


@cute.jit
def load_tiles(
    a: Operand,
    b: Operand,
    sA: cute.Tensor,
    sB: cute.Tensor,
    mainloop: pipeline.PipelineTmaAsync,
    scheduler: utils.StaticPersistentTileScheduler,
    config: HopperConfig,
) -> None:
    """The producer: keep the pipeline full, one output tile after another."""
    blocks = cute.make_layout(config.cluster)
    cluster_coord = blocks.get_flat_coord(arch.block_idx_in_cluster())

    def loader(operand: Operand, shared: cute.Tensor, shared_along: int) -> Any:
        tile = cute.product_each(shared.shape)[:2]
        source = cute.group_modes(cute.local_tile(operand.coordinates, tile, (None, None)), 0, 2)
        multicast_layout = cute.make_layout(config.cluster[shared_along])
        tXs, tXg = cpasync.tma_partition(
            operand.atom,
            cluster_coord[shared_along],
            multicast_layout,
            cute.group_modes(shared, 0, 2),
            source,
        )
        mask = cute.make_layout_image_mask(blocks, cluster_coord, shared_along)

        def load(row: Any, k: Any, stage: Any, barrier: cute.Pointer) -> None:
            cute.copy(
                operand.atom,
                tXg[None, row, k],
                tXs[None, stage],
                tma_bar_ptr=barrier,
                mcast_mask=mask,
            )

        return load

    load_a, load_b = loader(a, sA, shared_along=1), loader(b, sB, shared_along=0)
    state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, config.stages)
    while (work := scheduler.get_current_work()).is_valid_tile:
        tile_m, tile_n, _ = work.tile_idx
        for k in cute.range(cute.ceil_div(a.coordinates.shape[1], config.tile[2]), unroll=1):
            mainloop.producer_acquire(state)
            load_a(tile_m, k, state.index, mainloop.producer_get_barrier(state))
            load_b(tile_n, k, state.index, mainloop.producer_get_barrier(state))
            state.advance()
        scheduler.advance_to_next_work()
    mainloop.producer_tail(state)


@cute.jit
def multiply(
    mma: cute.TiledMma,
    sA: cute.Tensor,
    sB: cute.Tensor,
    k_tiles: cute.Int32,
    mainloop: pipeline.PipelineTmaAsync,
    state: pipeline.PipelineState,
) -> cute.Tensor:
    """Accumulate the next `k_tiles` stages.

    Each stage's wgmmas start before the previous ones end.
    """
    thr_mma = mma.get_slice(0)  # Every thread gives wgmma the same descriptors.
    tCrA, tCrB = (
        mma.make_fragment_A(thr_mma.partition_A(sA)),
        mma.make_fragment_B(thr_mma.partition_B(sB)),
    )
    accumulator = mma.make_fragment_C(mma.partition_shape_C(mma.shape_mnk[:2]))
    oldest = state.clone()
    for k in cute.range(k_tiles, unroll=1):
        mainloop.consumer_wait(state)
        mma.set(warpgroup.Field.ACCUMULATE, k > 0)
        warpgroup.fence()
        stage = (None, None, None, state.index)
        cute.gemm(mma, accumulator, tCrA[stage], tCrB[stage], accumulator)
        warpgroup.commit_group()
        state.advance()
        if k > 0:
            warpgroup.wait_group(1)
            mainloop.consumer_release(oldest)
            oldest.advance()
    warpgroup.wait_group(0)
    mainloop.consumer_release(oldest)
    return accumulator


@cute.jit
def store(
    mma: cute.TiledMma,
    accumulator: cute.Tensor,
    atom: cute.CopyAtom,
    sC: cute.Tensor,
    gC: cute.Tensor,
    warp_index: cute.Int32,
) -> None:
    """Write one warpgroup's rows in parts: to a stage with stmatrix, and from there with TMA."""
    stmatrix = hopper_helpers.get_smem_store_op(LayoutEnum.ROW_MAJOR, atom.value_type, cute.Float32)
    to_shared = cute.make_tiled_copy_C_atom(stmatrix, mma)
    tCsC = to_shared.get_slice(arch.thread_idx()[0] % WARPGROUP).partition_D(sC)
    tCrC = cute.make_rmem_tensor(tCsC.shape[:3], atom.value_type)
    parts = cute.logical_divide(cute.coalesce(accumulator), cute.size(tCrC))
    tXs, tXg = cpasync.tma_partition(
        atom, 0, cute.make_layout(1), cute.group_modes(sC, 0, 2), cute.zipped_divide(gC, STORE_TILE)
    )
    stores = pipeline.PipelineTmaStore.create(num_stages=STORE_STAGES)
    # Barrier 0 is the whole block's; the consumer warpgroups are numbers 1 and up.
    group = pipeline.NamedBarrier(warp_index // WARPS_PER_GROUP, WARPGROUP)
    is_issuer = warp_index % WARPS_PER_GROUP == 0
    for part in cute.range_constexpr(cute.size(parts, mode=[1])):
        stage = part % STORE_STAGES
        tCrC.store(parts[None, part].load().to(atom.value_type))
        if is_issuer:
            stores.producer_acquire()
        group.arrive_and_wait()
        cute.copy(to_shared, tCrC, tCsC[None, None, None, stage])
        arch.fence_proxy("async.shared", space="cta")
        group.arrive_and_wait()
        if is_issuer:
            cute.copy(atom, tXs[None, stage], tXg[None, part])
            stores.producer_commit()
