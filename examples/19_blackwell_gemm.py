"""A Blackwell GEMM on a pair of blocks: TMA loads, tcgen05 multiplies, and four warps store.

It computes C = A @ B.T for A (M, K) and B (N, K). Each block of a pair loads half of the tile's
rows of both operands, and gets half of the rows of C in its tensor memory. It is assembled for
sm_100a and runs on the CPU's model of that GPU. It has never run on a card.
"""

import torch

import cute
from cute import arch, pipeline
from cute.nvgpu import cpasync, tcgen05
from cute.runtime import from_dlpack
from cute.utils import LayoutEnum, TmemAllocator, blackwell_helpers

TILE_M, TILE_N, TILE_K = TILE = (256, 128, 64)
STAGES, PAIR = 3, 2
EPILOGUE_WARPS, LOAD_WARP, MMA_WARP = 4, 4, 5


@cute.jit
def load_tiles(producer, operands, steps):
    for step in range(steps):
        stage = producer.acquire_and_advance()
        for atom, stages, tiles in operands:
            as_one_mode = cute.group_modes(stages, 0, 3), cute.group_modes(tiles, 0, 3)
            tXs, tXg = cpasync.tma_partition(atom, 0, cute.make_layout(1), *as_one_mode)
            # Both blocks report their bytes to the first one's barrier.
            cute.copy(atom, tXg[None, step], tXs[None, stage.index], tma_bar_ptr=stage.barrier)
    producer.tail()


@cute.jit
def multiply(consumer, results, mma, tCtC, sA, sB, steps):
    """One lane issues each MMA for both blocks. Nothing here waits for an MMA to end."""
    tCrA, tCrB = mma.make_fragment_A(sA), mma.make_fragment_B(sB)
    accumulator = results.acquire_and_advance()
    for step in range(steps):
        stage = consumer.wait_and_advance()
        at = (None, None, None, stage.index)
        mma.set(tcgen05.Field.ACCUMULATE, step > 0)  # Tensor memory starts undefined.
        cute.gemm(mma, tCtC, tCrA[at], tCrB[at], tCtC)
        stage.release()  # The stage is empty once these MMAs have read it.
    accumulator.commit()
    results.tail()


@cute.jit
def store_results(results, tCtC, tCgC):
    # A warp can reach only its own 32 of the 128 lanes. Each thread loads its row, 32 columns at
    # a time.
    atom = cute.make_copy_atom(tcgen05.Ld32x32bOp(tcgen05.Repetition.x32), cute.Float32)
    load = tcgen05.make_tmem_copy(atom, tCtC).get_slice(arch.thread_idx()[0])
    source, destination = load.partition_S(tCtC), load.partition_D(tCgC)
    values = cute.make_rmem_tensor(destination[None, 0, 0, 0].shape, cute.Float32)
    accumulator = results.wait_and_advance()
    for part in range(cute.size(source, mode=[1])):
        cute.copy(load, source[None, part, 0, 0], values)
        cute.autovec_copy(values, destination[None, part, 0, 0])
    accumulator.release()


@cute.kernel
def gemm_kernel(a, b, mC, mma):
    smem, cluster = cute.utils.SmemAllocator(), cute.make_layout((PAIR, 1, 1, 1))
    sA, sB = (smem.allocate_tensor(cute.BFloat16, each.smem_layout) for each in (a, b))
    tmem = TmemAllocator(is_two_cta=True)
    one_warp = pipeline.CooperativeGroup(pipeline.Agent.Warp, 1)
    operands = pipeline.PipelineTmaUmma.create(
        num_stages=STAGES,
        producer_group=one_warp,
        consumer_group=one_warp,
        tx_count=(TILE_M + TILE_N) * TILE_K * cute.BFloat16.width // 8,
        cta_layout_vmnk=cluster,
    )
    results = pipeline.PipelineUmmaAsync.create(
        num_stages=1,
        producer_group=one_warp,
        consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Warp, PAIR * EPILOGUE_WARPS),
        cta_layout_vmnk=cluster,
    )
    fragment = mma.make_fragment_C(mma.partition_shape_C((TILE_M, TILE_N)))
    tmem.allocate(cute.utils.get_num_tmem_alloc_cols(fragment))
    tmem.relinquish_alloc_permit()
    tmem.wait_for_alloc()
    tCtC = cute.make_tensor(tmem.retrieve_ptr(cute.Float32), fragment.layout)

    # A "thread" of this MMA is a whole block.
    rank, warp = arch.block_idx_in_cluster(), arch.make_warp_uniform(arch.warp_idx())
    own, tile_m, tile_n = mma.get_slice(rank), arch.block_idx()[0] // PAIR, arch.block_idx()[1]
    steps = cute.ceil_div(a.tma_tensor.shape[1], TILE_K)
    if warp == LOAD_WARP:
        gA = own.partition_A(cute.local_tile(a.tma_tensor, (TILE_M, TILE_K), (tile_m, None)))
        gB = own.partition_B(cute.local_tile(b.tma_tensor, (TILE_N, TILE_K), (tile_n, None)))
        load_tiles(operands.make_producer(), [(a.atom, sA, gA), (b.atom, sB, gB)], steps)
    elif warp == MMA_WARP and rank == 0:
        multiply(operands.make_consumer(), results.make_producer(), mma, tCtC, sA, sB, steps)
    elif warp < EPILOGUE_WARPS:
        gC = cute.local_tile(mC, (TILE_M, TILE_N), (tile_m, tile_n))
        store_results(results.make_consumer(), tCtC, own.partition_C(gC))
    arch.sync_threads()
    tmem.free(tCtC.iterator)


@cute.jit
def gemm(a, b, c):
    (m, n), k, dtype = c.shape, a.shape[1], cute.BFloat16
    assert a.shape == (m, k) and b.shape == (n, k) and k > 0
    assert m % TILE_M == n % TILE_N == 0, "TMA pads K with zeros, but the store has no predicates"
    majors = (LayoutEnum.from_tensor(each).mma_major_mode() for each in (a, b))
    mma = blackwell_helpers.make_trivial_tiled_mma(
        dtype, dtype, *majors, cute.Float32, tcgen05.CtaGroup.TWO, (TILE_M, TILE_N)
    )
    layout_a = blackwell_helpers.make_smem_layout_a(mma, TILE, dtype, STAGES)
    layout_b = blackwell_helpers.make_smem_layout_b(mma, TILE, dtype, STAGES)
    op = cpasync.CopyBulkTensorTileG2SOp(tcgen05.CtaGroup.TWO)
    load_a = cute.nvgpu.make_tiled_tma_atom_A(op, a, layout_a, TILE, mma)
    load_b = cute.nvgpu.make_tiled_tma_atom_B(op, b, layout_b, TILE, mma)
    gemm_kernel(load_a, load_b, c, mma).launch(
        grid=(m // TILE_M * PAIR, n // TILE_N), cluster=PAIR, block=(MMA_WARP + 1) * arch.WARP_SIZE
    )


a, b = (torch.randn(shape).bfloat16() for shape in ((256, 264), (264, 128)))
c = torch.empty(256, 128)
tensors = [from_dlpack(matrix, assumed_align=16) for matrix in (a, b.T, c)]
compiled = cute.compile[cute.GPUArch("sm_100a")](gemm, *tensors)
assert "tcgen05.mma.cta_group::2" in compiled.ptx and compiled.cubin
with cute.testing.checked():
    compiled(*tensors)
torch.testing.assert_close(c.double(), a.double() @ b.double(), rtol=0, atol=2e-3)
