"""Small kernels for every atom."""

import torch

import cute
from cute import arch, pipeline, utils
from cute.nvgpu import CopyUniversalOp, MmaUniversalOp, cpasync, warp, warpgroup
from cute.nvgpu.warpgroup import OperandMajorMode, OperandSource, SmemLayoutAtomKind
from tests.language.case import TORCH_TYPES, Case, bare, case, distinct, launching, whole_numbers


@case(count=[0, 1, 1000])
def vector_add(count):
    @cute.kernel
    def add(a, b, c):
        i = arch.block_idx()[0] * arch.block_dim()[0] + arch.thread_idx()[0]
        if i >= cute.size(c):
            return
        c[i] = a[i] + b[i]

    @cute.jit
    def host(a, b, c):
        add(a, b, c).launch(grid=(cute.ceil_div(cute.size(c), 128), 1, 1), block=(128, 1, 1))

    a, b = (whole_numbers((count,), cute.Float32, seed) for seed in (0, 1))
    return Case(host, [a, b], a + b, bare)


@case(bits=[None, 16, 32, 64, 128])
def tiled_copy_with_ragged_edge(bits):
    @cute.kernel
    def copy(src, dst):
        atom = cute.make_copy_atom(CopyUniversalOp(), src.element_type, num_bits_per_copy=bits)
        threads = cute.make_ordered_layout((16, 4), order=(1, 0))
        tiled = cute.make_tiled_copy_tv(atom, threads, cute.make_layout((1, 8)))
        mine = tiled.get_slice(arch.thread_idx()[0])
        coords = mine.partition_S(cute.make_identity_tensor(src.shape))[(0, None), None, None]
        wanted = cute.make_rmem_tensor(coords.shape, cute.Boolean)
        for i in range(cute.size(wanted)):
            wanted[i] = cute.elem_less(coords[i], src.shape)
        cute.copy(tiled, mine.partition_S(src), mine.partition_D(dst), pred=wanted)

    src = distinct((37, 72))
    return Case(launching(copy, 64), [src], src)


@case(op=[(32, "ALWAYS"), (64, "ALWAYS"), (128, "ALWAYS"), (128, "GLOBAL")])
def cp_async_through_a_swizzle(op):
    @cute.kernel
    def copy(src, dst):
        swizzled = cute.make_composed_layout(cute.make_swizzle(3, 3, 3), 0, src.layout)
        shared = utils.SmemAllocator().allocate_tensor(src.element_type, swizzled)
        load = cpasync.CopyG2SOp(cpasync.LoadCacheMode[op[1]])
        atom = cute.make_copy_atom(load, src.element_type, num_bits_per_copy=op[0])
        threads = cute.make_ordered_layout((4, 8), order=(1, 0))
        thread = arch.thread_idx()[0]
        mine = cute.make_tiled_copy_tv(atom, threads, cute.make_layout((1, 8))).get_slice(thread)
        cute.copy(mine, mine.partition_S(src), mine.partition_D(shared))
        arch.cp_async_commit_group()
        arch.cp_async_wait_group(0)
        arch.sync_threads()
        cute.autovec_copy(shared[thread, None], dst[thread, None])

    src = distinct((32, 64))
    return Case(launching(copy, 32), [src], src)


@case()
def booleans_through_shared_memory():
    @cute.kernel
    def copy(src, dst):
        shared = utils.SmemAllocator().allocate_tensor(cute.Boolean, 8)
        registers = cute.make_rmem_tensor_like(src)
        cute.autovec_copy(src, shared)
        cute.basic_copy(shared, registers)
        dst.store(registers.load())

    src = torch.tensor([1, 0, 0, 1, 1, 0, 1, 0], dtype=torch.bool)
    return Case(launching(copy, 1), [src], src)


def _matrix_copy(op_class, count, transpose):
    """A tile goes through `op_class` into, or out of, the fragments of an MMA."""

    @cute.kernel
    def copy(src, dst):
        thread, dtype = arch.thread_idx()[0], src.element_type
        mma_op = warp.MmaF16BF16Op(dtype, cute.Float32, (16, 8, 16))
        mma = cute.make_tiled_mma(mma_op, (2, 1, 1))
        order = (0, 1) if transpose else (1, 0)
        shared = utils.SmemAllocator().allocate_tensor(
            dtype, cute.make_ordered_layout(src.shape, order)
        )
        tiled = cute.make_tiled_copy_A(cute.make_copy_atom(op_class(transpose, count), dtype), mma)
        mine, thr_mma = tiled.get_slice(thread), mma.get_slice(thread)
        fragment = mma.make_fragment_A(thr_mma.partition_A(src))
        if op_class is warp.LdMatrix8x8x16bOp:
            cute.autovec_copy(thr_mma.partition_A(src), thr_mma.partition_A(shared))
            arch.sync_threads()
            cute.copy(tiled, mine.partition_S(shared), mine.retile(fragment))
            cute.autovec_copy(fragment, thr_mma.partition_A(dst))
        else:
            cute.autovec_copy(thr_mma.partition_A(src), fragment)
            cute.copy(tiled, mine.retile(fragment), mine.partition_D(shared))
            arch.sync_threads()
            cute.autovec_copy(thr_mma.partition_A(shared), thr_mma.partition_A(dst))

    src = distinct((64, 32), torch.float16)
    return Case(launching(copy, 64), [src], src)


@case(count=[1, 2, 4], transpose=[False, True])
def ldmatrix(count, transpose):
    return _matrix_copy(warp.LdMatrix8x8x16bOp, count, transpose)


@case("sm_90", count=[1, 2, 4], transpose=[False, True])
def stmatrix(count, transpose):
    return _matrix_copy(warp.StMatrix8x8x16bOp, count, transpose)


def _gemm_case(function, record, m, n, k):
    a, b = whole_numbers((m, k), record.a), whole_numbers((n, k), record.b, seed=1)
    return Case(function, [a, b], (a.double() @ b.double().T).to(TORCH_TYPES[record.c]))


def _register_mma(op, atoms):
    @cute.kernel
    def multiply(a, b, c):
        mma = cute.make_tiled_mma(op, atoms)
        thr_mma = mma.get_slice(arch.thread_idx()[0])
        tCgA = thr_mma.partition_A(cute.recast_tensor(a, op.record.a))
        tCgB = thr_mma.partition_B(cute.recast_tensor(b, op.record.b))
        tCrA, tCrB = mma.make_fragment_A(tCgA), mma.make_fragment_B(tCgB)
        cute.autovec_copy(tCgA, tCrA)
        cute.autovec_copy(tCgB, tCrB)
        accumulator = mma.make_fragment_C(thr_mma.partition_C(c))
        accumulator.fill(7)
        for k in range(cute.size(tCrA, mode=[2])):
            mma.set(warpgroup.Field.ACCUMULATE, k > 0)
            cute.gemm(mma, accumulator, tCrA[None, None, k], tCrB[None, None, k], accumulator)
        cute.autovec_copy(accumulator, thr_mma.partition_C(c))

    threads = op.record.threads * cute.size(atoms)
    return _gemm_case(launching(multiply, threads), op.record, 32, 32, 2 * max(op.record.k, 4))


@case(dtype=[cute.Float32, cute.Float64, cute.Float16, cute.BFloat16, cute.Int32])
def fma(dtype):
    return _register_mma(MmaUniversalOp(dtype), (8, 8, 1))


@case(
    op=[
        (cute.Float16, cute.Float16, cute.Float16, (16, 8, 8)),
        (cute.Float16, cute.Float16, cute.Float32, (16, 8, 16)),
        (cute.BFloat16, cute.BFloat16, cute.Float32, (16, 8, 8)),
        (cute.BFloat16, cute.BFloat16, cute.Float32, (16, 8, 16)),
        (cute.TFloat32, cute.TFloat32, cute.Float32, (16, 8, 4)),
        (cute.TFloat32, cute.TFloat32, cute.Float32, (16, 8, 8)),
        (cute.Int8, cute.Int8, cute.Int32, (16, 8, 16)),
        (cute.Uint8, cute.Int8, cute.Int32, (16, 8, 32)),
        (cute.Float64, cute.Float64, cute.Float64, (8, 8, 4)),
    ]
)
def mma_sync(op):
    return _register_mma(warp.MmaOp(*op), (2, 2, 1))


@case("sm_89", accumulator=[cute.Float32, cute.Float16])
def mma_sync_fp8(accumulator):
    op = warp.MmaOp(cute.Float8E4M3FN, cute.Float8E5M2, accumulator, (16, 8, 32))
    return _register_mma(op, (2, 2, 1))


def _wgmma(types, n, source, kind):
    major = OperandMajorMode[kind.split("_")[0]]
    a_major = major if source == "SMEM" else OperandMajorMode.K
    depth = 256 // types[0].width
    op = warpgroup.MmaOp(*types, (64, n, depth), OperandSource[source], a_major, major)

    def to_shared(matrix, dtype, thread):
        atom = warpgroup.make_smem_layout_atom(SmemLayoutAtomKind[kind], dtype)
        shared = utils.SmemAllocator().allocate_tensor(
            dtype, cute.tile_to_shape(atom, matrix.shape)
        )
        source = cute.recast_tensor(matrix, dtype)
        for i in cute.range_constexpr(cute.size(matrix) // 256):
            shared[i * 256 + thread] = source[i * 256 + thread]
        return shared

    @cute.kernel
    def multiply(a, b, c):
        thread = arch.thread_idx()[0]
        mma = cute.make_tiled_mma(op, (2, 1, 1))
        thr_mma = mma.get_slice(thread)
        if source == "SMEM":
            tCrA = mma.make_fragment_A(thr_mma.partition_A(to_shared(a, types[0], thread)))
        else:
            tCgA = thr_mma.partition_A(cute.recast_tensor(a, types[0]))
            tCrA = mma.make_fragment_A(tCgA)
            cute.autovec_copy(tCgA, tCrA)
        tCrB = mma.make_fragment_B(thr_mma.partition_B(to_shared(b, types[1], thread)))
        arch.fence_proxy("async.shared", space="cta")
        arch.sync_threads()
        accumulator = mma.make_fragment_C(thr_mma.partition_C(c))
        accumulator.fill(0)
        warpgroup.fence()
        cute.gemm(mma, accumulator, tCrA, tCrB, accumulator)
        warpgroup.commit_group()
        warpgroup.wait_group(0)
        cute.autovec_copy(accumulator, thr_mma.partition_C(c))

    return _gemm_case(launching(multiply, 256), op.record, 128, max(n, 8) * 2, 4 * depth)


@case("sm_90a", source=["SMEM", "RMEM"], kind=list(SmemLayoutAtomKind.__members__))
def wgmma_layouts(source, kind):
    return _wgmma((cute.BFloat16, cute.BFloat16, cute.Float32), 64, source, kind)


@case(
    "sm_90a",
    types=[
        (cute.Float16, cute.Float16, cute.Float16),
        (cute.TFloat32, cute.TFloat32, cute.Float32),
        (cute.Int8, cute.Uint8, cute.Int32),
        (cute.Float8E4M3FN, cute.Float8E5M2, cute.Float32),
    ],
    source=["SMEM", "RMEM"],
)
def wgmma_types(types, source):
    return _wgmma(types, 8 if source == "SMEM" else 24, source, "K_SW64")


@case("sm_90", kind=[*SmemLayoutAtomKind.__members__, "plain"], blocks=[1, 2])
def tma_round_trip(kind, blocks):
    """Each block of a cluster gets the whole ragged tile, and stores it to its own batch."""
    tile = (64, 128)

    @cute.kernel
    def copy(load, src, store, dst, layout):
        smem, rank = utils.SmemAllocator(), arch.block_idx_in_cluster()
        barrier = smem.allocate(cute.Int64)
        shared = smem.allocate_tensor(cute.Int16, layout, byte_alignment=128)
        if arch.thread_idx()[0] == 0:
            arch.mbarrier_init(barrier, 1)
        pipeline.pipeline_init_arrive(blocks)
        pipeline.pipeline_init_wait(blocks)
        at = (arch.block_idx()[1], arch.block_idx()[2])
        flat = cute.group_modes(shared, 0, 2)
        tXs, tXg = cpasync.tma_partition(
            load, rank, cute.make_layout(blocks), flat, cute.zipped_divide(src, tile)
        )
        with arch.elect_one():
            arch.mbarrier_arrive_and_expect_tx(barrier, cute.size_in_bytes(cute.Int16, layout))
        mask = cute.make_layout_image_mask(cute.make_layout(blocks), rank, 0)
        cute.copy(load, tXg[None, at], tXs, tma_bar_ptr=barrier, mcast_mask=mask)
        arch.mbarrier_wait(barrier, 0)
        for i in range(arch.lane_idx(), cute.size(tile), 32):
            shared[i] = shared[i] * 2 + i % 64
        arch.fence_proxy("async.shared", space="cta")
        arch.sync_threads()
        tXs, tXg = cpasync.tma_partition(
            store, 0, cute.make_layout(1), flat, cute.zipped_divide(dst[None, None, rank], tile)
        )
        if arch.thread_idx()[0] == 0:
            cute.copy(store, tXs, tXg[None, at])
            arch.cp_async_bulk_commit_group()
            arch.cp_async_bulk_wait_group(0)
        pipeline.pipeline_init_arrive(blocks)
        pipeline.pipeline_init_wait(blocks)

    @cute.jit
    def host(src, dst):
        if kind == "plain":
            layout = cute.make_ordered_layout(tile, (1, 0))
        else:
            atom = warpgroup.make_smem_layout_atom(SmemLayoutAtomKind[kind], cute.Int16)
            layout = cute.tile_to_shape(atom, tile, (1, 0) if by_column else (0, 1))
        op = (
            cpasync.CopyBulkTensorTileG2SMulticastOp()
            if blocks > 1
            else cpasync.CopyBulkTensorTileG2SOp()
        )
        load = cpasync.make_tiled_tma_atom(op, src, layout, tile, blocks)
        store = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), dst, layout, tile)
        grid = (blocks, *cute.ceil_div(src.shape, tile))
        copy(*load, *store, layout).launch(grid=grid, block=32, cluster=(blocks, 1, 1))

    by_column = kind.startswith("MN")
    src = distinct((136, 72)).T if by_column else distinct((72, 136))
    result = src * 2 + (torch.arange(72) % 64)[:, None].short()
    if by_column:
        expected = result.T.expand(blocks, -1, -1).contiguous().permute(2, 1, 0)
    else:
        expected = result.expand(blocks, -1, -1).contiguous().permute(1, 2, 0)
    return Case(host, [src], expected)
