"""Each mistake in a kernel or its launch is refused at the user's line, while tracing."""

import math
import operator

import pytest

import cute
from cute import arch, pipeline, utils
from cute.nvgpu import CopyUniversalOp, cpasync, warp, warpgroup
from tests.helpers import compile_kernel, fake, refused

F16, F32 = cute.Float16, cute.Float32
WIDE = cute.make_copy_atom(CopyUniversalOp(), F16, num_bits_per_copy=128)
MMA = cute.make_tiled_mma(warp.MmaF16BF16Op(F16, F32, (16, 8, 16)))
WGMMA = cute.make_tiled_mma(warpgroup.MmaF16BF16Op(F16, F32, (64, 64, 16)))
LOAD, STORE = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()


def registers(shape, dtype=F16):
    return cute.make_rmem_tensor(shape, dtype)


def shared(layout, dtype=F16):
    return utils.SmemAllocator().allocate_tensor(dtype, layout)


def columns(x):
    return cute.select(cute.local_tile(x, (64, 8), (0, 0)), [1, 0])


def ldmatrix():
    return cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), F16)


def make_pipeline(blocks):
    group = pipeline.CooperativeGroup(pipeline.Agent.Thread)
    return pipeline.PipelineTmaAsync.create(
        num_stages=2,
        producer_group=group,
        consumer_group=group,
        tx_count=128,
        barrier_storage=utils.SmemAllocator().allocate_array(cute.Int64, 4),
        cta_layout_vmnk=blocks,
    )


def swizzled(layout, swizzle):
    return utils.SmemAllocator().allocate_tensor(F16, layout, swizzle=swizzle)


def backwards(x):
    return cute.make_tensor(x.iterator + 8, cute.make_layout(4, stride=-1))


SW128 = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, F16)
TWO_WIDE = cute.make_tiled_mma(MMA.op, permutation_mnk=(16, 16, 16))
IN_KERNELS = [
    (cute.LayoutError, "(64,0) is outside the shape (64,100)", lambda x: x[64, 0]),
    (cute.LayoutError, "6400 is outside", lambda x: operator.setitem(x, 6400, 1)),
    (cute.LayoutError, "(?,100) is outside", lambda x: x[arch.thread_idx()[0], 100]),
    (cute.LayoutError, "(64,_) is outside", lambda x: operator.setitem(x, (64, None), 0)),
    (cute.LayoutError, "(_,3) is outside", lambda x: shared((8, 3))[None, 3]),
    (cute.LayoutError, "(_,4) is outside", lambda x: cute.slice_(registers((4, 4)), (None, 4))),
    (
        cute.LayoutError,
        "(2,0)) is outside",
        lambda x: cute.local_tile(registers((4, 4)), (2, 2), (2, 0)),
    ),
    (cute.LayoutError, "(-1,0)) is outside", lambda x: cute.local_tile(x, (2, 2), (-1, 0))),
    (cute.LayoutError, "(?,9) is outside", lambda x: registers((4, 4)).load()[arch.lane_idx(), 9]),
    (cute.LayoutError, "no thread 32", lambda x: cute.local_partition(x, (4, 8), 32)),
    (cute.TraceError, "cute.size(x)", lambda x: len(x)),
    (cute.TraceError, "has no len()", lambda x: len(registers(4).load())),
    (cute.TraceError, "`add` takes values", lambda x: x + 1),
    (cute.TraceError, "`mul` takes values", lambda x: registers(4).load() * registers(4)),
    (cute.TraceError, "`eq` takes values", lambda x: x == 0),
    (cute.TraceError, "cute.gemm", lambda x: x @ x),
    (cute.TraceError, "not one number", lambda x: float(x)),
    (cute.TraceError, "cannot be changed", lambda x: operator.setitem(registers(4).load(), 0, 1)),
    (
        cute.LayoutError,
        "backwards within elements of Float32",
        lambda x: cute.recast_tensor(backwards(x), F32),
    ),
    (
        cute.LayoutError,
        "backwards within elements of Int8",
        lambda x: cute.recast_tensor(backwards(x), cute.Int8),
    ),
    (
        cute.LayoutError,
        "cannot address",
        lambda x: cute.make_tensor(x.iterator, cute.make_identity_layout((4, 4))),
    ),
    (cute.ArgumentError, "has no element type", lambda x: cute.make_rmem_tensor_like(x.layout)),
    (
        cute.LayoutError,
        "move 16 values of a fragment that has 12",
        lambda x: cute.make_tiled_copy_B(ldmatrix(), TWO_WIDE).retile(registers((4, 3, 1))),
    ),
    (
        cute.LayoutError,
        "not a permutation of M",
        lambda x: cute.make_tiled_mma(MMA.op, 1, cute.make_layout(16, stride=0)),
    ),
    (cute.LayoutError, "no mode [1]", lambda x: cute.size(MMA, mode=[1])),
    (cute.ArgumentError, "its own swizzle", lambda x: swizzled(SW128, cute.make_swizzle(2, 4, 3))),
    (
        cute.ArgumentError,
        "leave the allocation",
        lambda x: swizzled(4096, cute.make_swizzle(3, 9, 3)),
    ),
    (cute.ArgumentError, "index cannot be 2", lambda x: pipeline.PipelineState(2, 0, 2, 0)),
    (
        cute.AlignmentError,
        "(8,64):(1,100)",
        lambda x: cute.copy(WIDE, columns(x), registers((8, 64))),
    ),
    (cute.LayoutError, "neighbours", lambda x: cute.copy(WIDE, x[None, 0], registers(64))),
    (cute.LayoutError, "differ in shape", lambda x: cute.autovec_copy(x[0, None], registers(64))),
    (cute.LayoutError, "first mode has 4", lambda x: cute.copy(WIDE, registers(4), registers(4))),
    (
        cute.ArgumentError,
        "holds Float32",
        lambda x: cute.copy(WIDE, registers(8), registers(8, F32)),
    ),
    (cute.ArgumentError, "must be in smem", lambda x: cute.copy(ldmatrix(), x, registers(8))),
    (cute.ArgumentError, "expected a CopyAtom", lambda x: cute.copy(x, x, x)),
    (
        cute.LayoutError,
        "`pred` needs",
        lambda x: cute.basic_copy_if(registers(3, cute.Boolean), x[0, None], x[1, None]),
    ),
    (cute.ArgumentError, "`.to(Float16)`", lambda x: registers(4).store(registers(4, F32).load())),
    (cute.LayoutError, "differ", lambda x: registers(4).load() + registers(8).load()),
    (cute.LayoutError, "outside the shape", lambda x: registers(4)[4]),
    (cute.LayoutError, "from the end", lambda x: x[-1, 0]),
    (cute.LayoutError, "compile-time size", lambda x: registers(arch.block_idx()[0])),
    (cute.LayoutError, "2048", lambda x: registers(10**9)[0]),
    (cute.LayoutError, "whole, contiguous", lambda x: cute.recast_tensor(registers(3), F32)),
    (cute.AlignmentError, "4-byte", lambda x: cute.recast_ptr(x.iterator + 1, dtype=F32)),
    (
        cute.ArchitectureError,
        "300,000 bytes of shared memory, but a block on sm_90a can have 232,448",
        lambda x: shared(150_000),
    ),
    (
        cute.LayoutError,
        "takes 8 values of `a`",
        lambda x: cute.gemm(MMA, *[registers(4, t) for t in (F32, F16, F16, F32)]),
    ),
    (cute.ArgumentError, "make_fragment_A", lambda x: cute.gemm(WGMMA, *[registers(32, F32)] * 4)),
    (
        cute.LayoutError,
        "wgmma cannot read",
        lambda x: WGMMA.make_fragment_A(WGMMA.get_slice(0).partition_A(shared((64, 64)))),
    ),
    (cute.ArgumentError, "(16, 8, 16)", lambda x: warp.MmaF16BF16Op(F16, F32, (16, 16, 16))),
    (
        cute.ArgumentError,
        "only 128",
        lambda x: cute.make_copy_atom(cpasync.CopyG2SOp(cpasync.LoadCacheMode.GLOBAL), F32),
    ),
    (cute.LayoutError, "takes 8 values", lambda x: cute.make_tiled_copy_tv(WIDE, 32, 4)),
    (
        cute.ArgumentError,
        "multiple of 32",
        lambda x: arch.barrier(barrier_id=1, number_of_threads=33),
    ),
    (cute.ArgumentError, "pointer into smem", lambda x: arch.mbarrier_wait(x.iterator, 0)),
    (
        cute.TraceError,
        "is for host code",
        lambda x: cpasync.make_tiled_tma_atom(LOAD, x, x.layout, (8, 8)),
    ),
    (cute.TraceError, "no arithmetic", lambda x: registers(1, cute.Float8E5M2)[0] + 1),
]


@pytest.mark.parametrize(("kind", "phrase", "body"), IN_KERNELS, ids=[row[1] for row in IN_KERNELS])
def test_in_a_kernel(kind, phrase, body):
    with refused(kind, phrase):
        compile_kernel(body, fake((64, 100)))


def tma(op, x, order=(1, 0), tile=(8, 8)):
    return cpasync.make_tiled_tma_atom(op, x, cute.make_ordered_layout((8, 8), order), tile)


def narrowed(x):
    return cute.make_tensor(x.iterator, cute.make_layout((8, 9), stride=(200, 1)))


def upside_down(x):
    return cute.make_tensor(x.iterator + 800, cute.make_layout((8, 8), stride=(-8, 1)))


def grid(tiles, cluster=(1, 1, 1), active=1):
    params = utils.PersistentTileSchedulerParams(tiles, cluster)
    return utils.StaticPersistentTileScheduler.get_grid_shape(params, active)


EMPTY = cute.kernel(lambda: None)
ON_THE_HOST = [
    (cute.LayoutError, "step backwards", lambda x: tma(LOAD, upside_down(x))),
    (cute.ArgumentError, "no tile would be computed", lambda x: grid((4, 4, 1), active=0)),
    (cute.ArgumentError, "cannot be -1 tiles", lambda x: grid((-1, -1, 1))),
    (cute.ArgumentError, "clusters of (-1, 1, 1)", lambda x: grid((4, 4, 1), (-1, 1, 1))),
    (cute.AlignmentError, "but 8 is all", lambda x: tma(LOAD, x)),
    (cute.LayoutError, "same mode", lambda x: tma(LOAD, narrowed(x), order=(0, 1))),
    (cute.LayoutError, "does not hold the tile", lambda x: tma(LOAD, narrowed(x), tile=(8, 16))),
    (cute.AlignmentError, "overrun rows of 9", lambda x: tma(STORE, narrowed(x))),
    (cute.TraceError, "only on the GPU", lambda x: arch.thread_idx()),
    (cute.TraceError, "only on the GPU", lambda x: arch.sync_threads()),
    (cute.LaunchError, "never launched", lambda x: EMPTY() and None),
    (cute.LaunchError, "too many threads", lambda x: EMPTY().launch(block=(64, 32))),
    (cute.LaunchError, "grid (1,70000)", lambda x: EMPTY().launch(grid=(1, 70000))),
    (cute.LaunchError, "in clusters of", lambda x: EMPTY().launch(grid=3, cluster=2)),
    (cute.ArchitectureError, "300,000", lambda x: EMPTY().launch(smem=300_000)),
    (cute.ArgumentError, "too many positional", lambda x: EMPTY(x)),
    (cute.TraceError, "returns 1", lambda x: cute.kernel(lambda: 1)().launch()),
    (cute.TraceError, "to Python", lambda x: x),
]


@pytest.mark.parametrize(
    ("kind", "phrase", "body"), ON_THE_HOST, ids=[row[1] for row in ON_THE_HOST]
)
def test_on_the_host(kind, phrase, body):
    with refused(kind, phrase):
        cute.compile[cute.GPUArch("sm_90a")](cute.jit(body), fake((64, 100)))


def rows(shape):
    return cute.make_ordered_layout(shape, (1, 0))


@pytest.mark.parametrize(
    ("kind", "phrase", "layout", "dtype", "block"),
    [
        (cute.LayoutError, "do not start with the TMA box", rows((8, 128)), F16, 0),
        (cute.ArgumentError, "cannot convert", rows((8, 64)), cute.BFloat16, 0),
        (cute.LayoutError, "1 is outside", rows((8, 64)), F16, 1),
    ],
)
def test_a_tile_that_is_not_the_tma_atoms(kind, phrase, layout, dtype, block):
    @cute.kernel
    def store(atom, coordinates):
        tiles = shared(layout, dtype), cute.local_tile(coordinates, layout.shape, (0, 0))
        grouped = [cute.group_modes(tile, 0, 2) for tile in tiles]
        cute.copy(atom, *cpasync.tma_partition(atom, block, cute.make_layout(1), *grouped))

    @cute.jit
    def host(x):
        store(*cpasync.make_tiled_tma_atom(STORE, x, rows((8, 64)), (8, 64))).launch(block=32)

    with refused(kind, phrase):
        cute.compile[cute.GPUArch("sm_90a")](host, fake((64, 256)))


@pytest.mark.parametrize("stride", [(1, 0, 0, 0), (0, 0, 0, 0)])
def test_a_pipeline_whose_blocks_would_miss_arrivals(stride):
    blocks = cute.make_layout((2, 1, 1, 1) if any(stride) else (1, 2, 1, 1), stride=stride)
    with refused(cute.LayoutError, "2 blocks in M and N"):
        compile_kernel(lambda: make_pipeline(blocks) and None, grid=2, cluster=2)


def test_instructions_that_the_target_lacks():
    with refused(cute.ArchitectureError, "needs sm_90a, but the target is sm_120a", at="fence()"):
        compile_kernel(lambda: warpgroup.fence(), arch="sm_120a")
    with refused(cute.ArchitectureError, "a cluster needs sm_90 or later"):
        compile_kernel(lambda: None, arch="sm_80", grid=2, cluster=2)
    with refused(cute.ArchitectureError, "'sm_75'", "sm_80"):
        cute.GPUArch("sm_75")


def test_traced_things_outside_a_trace():
    with refused(cute.TraceError, "no function is being compiled"):
        registers(4)
    with refused(cute.ArgumentError, "not a @cute.jit function"):
        cute.compile(EMPTY)


def test_a_launch_in_brackets_is_shown_ours():
    with refused(cute.LaunchError, "no grid in brackets"):
        cute.kernel(lambda: None)[4, 256]()


def test_pythons_math_on_a_run_time_value_names_ours():
    def kernel():
        math.exp(F32(arch.thread_idx()[0]))

    with pytest.raises(cute.TraceError, match=r"use cute\.math"):
        cute.compile(cute.jit(lambda: cute.kernel(kernel)().launch(block=32)))


def test_a_python_slice_is_shown_what_to_write():
    def kernel():
        registers(8)[0:4]

    with pytest.raises(cute.LayoutError, match="local_tile"):
        cute.compile(cute.jit(lambda: cute.kernel(kernel)().launch(block=32)))
