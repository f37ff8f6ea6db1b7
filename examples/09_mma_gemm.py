"""A GEMM on tensor cores: cp.async to shared memory, ldmatrix to registers, then mma.sync.

It computes C = A @ B.T for row-major A (M, K) and B (N, K) of whole tiles. Names say where a tensor
is (m: whole matrix, g: global tile, s: shared, r: registers), and a prefix whose partition it is
(`tX`: a thread's in the load, `tC`: a thread's in the MMA).
"""

import torch

import cute
from cute import arch
from cute.nvgpu import cpasync, warp
from cute.runtime import from_dlpack

TILE, DEPTH, STAGES = 64, 32, 2


def from_shared(fragment, shared, copy):
    """Fill an MMA's fragment. `retile` regroups the same registers as ldmatrix writes them."""
    source = copy.get_slice(arch.thread_idx()[0]).partition_S(shared)
    cute.copy(copy, source, copy.retile(fragment))


@cute.kernel
def gemm_kernel(mA, mB, mC, load, mma):
    thread, (tile_m, tile_n, _) = arch.thread_idx()[0], arch.block_idx()
    gA = cute.local_tile(mA, (TILE, DEPTH), (tile_m, None))  # (TILE, DEPTH, steps)
    gB = cute.local_tile(mB, (TILE, DEPTH), (tile_n, None))
    gC = cute.local_tile(mC, (TILE, TILE), (tile_m, tile_n))

    # The swizzle moves 16-byte pieces, so that the 8 rows of an ldmatrix are in different banks.
    plain = cute.make_ordered_layout((TILE, DEPTH, STAGES), order=(1, 0, 2))
    staged = cute.make_composed_layout(cute.make_swizzle(2, 3, 3), 0, plain)
    sA, sB = (cute.utils.SmemAllocator().allocate_tensor(cute.Float16, staged) for _ in "AB")

    def start_loading(step):
        thr_copy = load.get_slice(thread)
        for source, stages in ((gA, sA), (gB, sB)):
            tXg, tXs = thr_copy.partition_S(source), thr_copy.partition_D(stages)
            cute.copy(load, tXg[None, None, None, step], tXs[None, None, None, step % STAGES])
        arch.cp_async_commit_group()

    # The tiled MMA knows which values of A, B and C each thread must hold.
    thr_mma = mma.get_slice(thread)
    tCrA = mma.make_fragment_A(thr_mma.partition_A(sA[None, None, 0]))
    tCrB = mma.make_fragment_B(thr_mma.partition_B(sB[None, None, 0]))
    tCgC = thr_mma.partition_C(gC)
    tCrC = mma.make_fragment_C(tCgC)
    tCrC.fill(0)
    ldmatrix = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), cute.Float16)

    steps = cute.size(gA, mode=[2])
    start_loading(0)
    for step in range(steps):
        # The wait covers only this thread's copies; the barrier then covers everyone's. It also
        # says that all are done with the other stage, which the next load overwrites.
        arch.cp_async_wait_group(0)
        arch.sync_threads()
        if step + 1 < steps:
            start_loading(step + 1)  # It runs while this step multiplies.
        from_shared(tCrA, sA[None, None, step % STAGES], cute.make_tiled_copy_A(ldmatrix, mma))
        from_shared(tCrB, sB[None, None, step % STAGES], cute.make_tiled_copy_B(ldmatrix, mma))
        cute.gemm(mma, tCrC, tCrA, tCrB, tCrC)
    cute.autovec_copy(tCrC, tCgC)


@cute.jit
def gemm(mA, mB, mC):
    (m, n), k = mC.shape, mA.shape[1]
    assert mA.shape == (m, k) and mB.shape == (n, k)
    assert m % TILE == n % TILE == k % DEPTH == 0 and k > 0, "this kernel has no predicates"
    atom = cute.make_copy_atom(cpasync.CopyG2SOp(), cute.Float16, num_bits_per_copy=128)
    threads = cute.make_ordered_layout((32, 4), order=(1, 0))
    load = cute.make_tiled_copy_tv(atom, threads, cute.make_layout((1, 8)))
    # 2 x 2 warps, each with a 16 x 8 x 16 instruction. Two of those in N fill one ldmatrix.
    op = warp.MmaF16BF16Op(cute.Float16, cute.Float32, (16, 8, 16))
    mma = cute.make_tiled_mma(op, (2, 2, 1), permutation_mnk=(32, 32, 16))
    gemm_kernel(mA, mB, mC, load, mma).launch(grid=(m // TILE, n // TILE), block=mma.size)


device = "cuda" if torch.cuda.is_available() else "cpu"
a, b = (torch.randn(rows, 160, device=device).half() for rows in (128, 192))
c = torch.empty(128, 192, device=device)
with cute.testing.checked():
    gemm(*(from_dlpack(matrix, assumed_align=16) for matrix in (a, b, c)))
torch.testing.assert_close(c.double(), a.double() @ b.double().T, rtol=0, atol=1e-3)
