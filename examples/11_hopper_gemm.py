"""A pipelined Hopper GEMM: one warp loads with TMA while two warpgroups multiply with wgmma.

It computes C = A @ B.T for A (M, K) and B (N, K). `cute/kernels/hopper_gemm.py` goes on from here
with a persistent grid, multicast in clusters, and stores through TMA.
"""

import torch

import cute
from cute import arch, pipeline
from cute.nvgpu import cpasync, warpgroup
from cute.runtime import from_dlpack
from cute.utils import LayoutEnum, hopper_helpers

TILE_M, TILE_N, TILE_K = TILE = (128, 128, 64)
STAGES = 3
WARPGROUP = 128
CONSUMER_WARPS = 8  # A wgmma is 64 rows high and takes four warps. The ninth is the producer.


@cute.jit
def load_tiles(producer, operands, steps):
    for step in range(steps):
        stage = producer.acquire_and_advance()  # It waits until the consumers have released it.
        for atom, stages, tiles in operands:
            as_one_mode = cute.group_modes(stages, 0, 2), cute.group_modes(tiles, 0, 2)
            tXs, tXg = cpasync.tma_partition(atom, 0, cute.make_layout(1), *as_one_mode)
            # The stage is full once TMA has reported all its bytes to this barrier.
            cute.copy(atom, tXg[None, step], tXs[None, stage.index], tma_bar_ptr=stage.barrier)
    producer.tail()


@cute.jit
def multiply(consumer, mma, sA, sB, steps):
    # wgmma reads shared memory itself. Its fragments of A and B are descriptors, which all the
    # threads of a warpgroup must agree on.
    thr_mma = mma.get_slice(arch.thread_idx()[0] // WARPGROUP * WARPGROUP)
    tCrA = mma.make_fragment_A(thr_mma.partition_A(sA))
    tCrB = mma.make_fragment_B(thr_mma.partition_B(sB))
    tCrC = mma.make_fragment_C(mma.partition_shape_C((TILE_M, TILE_N)))
    tCrC.fill(0)

    trailing = consumer.clone()
    for step in range(steps):
        at = (None, None, None, consumer.wait_and_advance().index)
        warpgroup.fence()  # wgmma must see the accumulator as the threads left it.
        cute.gemm(mma, tCrC, tCrA[at], tCrB[at], tCrC)
        warpgroup.commit_group()
        # Those wgmmas have only started, and still read their stage. Leave them running; wait
        # for the group before, and release that one's stage.
        if step > 0:
            warpgroup.wait_group(1)
            trailing.release()
            trailing.advance()
    warpgroup.wait_group(0)  # Only now may the accumulator be read.
    trailing.release()
    return tCrC


@cute.kernel
def gemm_kernel(load_a, mA, layout_a, load_b, mB, layout_b, mC, mma):
    smem = cute.utils.SmemAllocator()
    sA, sB = (smem.allocate_tensor(cute.BFloat16, layout) for layout in (layout_a, layout_b))
    # Every thread makes the pipeline, before the warps go their own ways: it has a barrier inside.
    producer, consumer = pipeline.PipelineTmaAsync.create(
        num_stages=STAGES,
        producer_group=pipeline.CooperativeGroup(pipeline.Agent.Warp, 1),
        consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Warp, CONSUMER_WARPS),
        tx_count=(TILE_M + TILE_N) * TILE_K * cute.BFloat16.width // 8,
    ).make_participants()

    tile_m, tile_n, _ = arch.block_idx()
    steps = cute.ceil_div(mA.shape[1], TILE_K)
    if arch.make_warp_uniform(arch.warp_idx()) == CONSUMER_WARPS:
        gA = cute.local_tile(mA, (TILE_M, TILE_K), (tile_m, None))
        gB = cute.local_tile(mB, (TILE_N, TILE_K), (tile_n, None))
        load_tiles(producer, [(load_a, sA, gA), (load_b, sB, gB)], steps)
    else:
        tCrC = multiply(consumer, mma, sA, sB, steps)
        gC = cute.local_tile(mC, (TILE_M, TILE_N), (tile_m, tile_n))
        cute.autovec_copy(tCrC, mma.get_slice(arch.thread_idx()[0]).partition_C(gC))


@cute.jit
def gemm(a, b, c):
    (m, n), k, dtype = c.shape, a.shape[1], cute.BFloat16
    assert a.shape == (m, k) and b.shape == (n, k) and k > 0
    assert m % TILE_M == n % TILE_N == 0, "TMA pads K with zeros, but the store has no predicates"
    # Either operand may be row- or column-major. The helpers pick swizzled layouts to suit.
    order_a, order_b = LayoutEnum.from_tensor(a), LayoutEnum.from_tensor(b)
    layout_a = hopper_helpers.make_smem_layout_a(order_a, TILE, dtype, STAGES)
    layout_b = hopper_helpers.make_smem_layout_b(order_b, TILE, dtype, STAGES)
    majors = order_a.mma_major_mode(), order_b.mma_major_mode()
    mma = hopper_helpers.make_trivial_tiled_mma(
        dtype, dtype, *majors, cute.Float32, atom_layout_mnk=(2, 1, 1), tiler_mn=(64, TILE_N)
    )
    op = cpasync.CopyBulkTensorTileG2SOp()
    load_a, mA = cpasync.make_tiled_tma_atom(op, a, layout_a, (TILE_M, TILE_K))
    load_b, mB = cpasync.make_tiled_tma_atom(op, b, layout_b, (TILE_N, TILE_K))
    gemm_kernel(load_a, mA, layout_a, load_b, mB, layout_b, c, mma).launch(
        grid=(m // TILE_M, n // TILE_N), block=(CONSUMER_WARPS + 1) * arch.WARP_SIZE
    )


is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
device = "cuda" if is_hopper else "cpu"
a, b = (torch.randn(shape, device=device).bfloat16() for shape in ((256, 328), (328, 128)))
c = torch.empty(256, 128, device=device)
with cute.testing.checked():
    gemm(*(from_dlpack(matrix, assumed_align=16) for matrix in (a, b.T, c)))
torch.testing.assert_close(c.double(), a.double() @ b.double(), rtol=0, atol=2e-3)
