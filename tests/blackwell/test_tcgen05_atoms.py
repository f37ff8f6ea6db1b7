import numpy as np
import pytest
import torch

import cute
from cute import arch, pipeline, utils
from cute.nvgpu import tcgen05
from cute.nvgpu.tcgen05 import Repetition
from tests.blackwell.gemms import WARP, Gemm, launch, run
from tests.helpers import compile_kernel, refused

E4M3, E5M2, E2M1, E8M0 = cute.Float8E4M3FN, cute.Float8E5M2, cute.Float4E2M1FN, cute.Float8E8M0FNU
BF16, TF32 = cute.BFloat16, cute.TFloat32
GEMMS = {
    "64 rows, negated": Gemm(tile=(64, 24, 32), negate=True),
    "transposed": Gemm(BF16, BF16, majors=("MN", "MN")),
    "transposed tf32": Gemm(TF32, TF32, tile=(128, 32, 32), majors=("MN", "MN")),
    "f16 accumulator": Gemm(c=cute.Float16),
    "int8": Gemm(cute.Int8, cute.Uint8, cute.Int32, (128, 32, 64), majors=("K", "MN")),
    "mixed fp8": Gemm(E4M3, E5M2, tile=(128, 16, 128)),
    "unpacked fp4 by fp6": Gemm(E2M1, cute.Float6E3M2FN, tile=(128, 16, 128)),
    "A in tensor memory": Gemm(a_in_tmem=True),
    "pair of 64 rows": Gemm(tile=(128, 64, 64), blocks=2),
    "pairs with multicast": Gemm(tile=(256, 32, 64), blocks=2, tiles=2),
    "mxfp8": Gemm(E4M3, E4M3, tile=(128, 64, 128), scale=E8M0),
    "mxfp6 by mxfp8": Gemm(cute.Float6E2M3FN, E5M2, tile=(128, 128, 128), scale=E8M0),
    "mxfp4 with multicast": Gemm(E2M1, E2M1, tile=(128, 128, 256), scale=E8M0, tiles=2),
    "nvfp4 on a pair": Gemm(E2M1, E2M1, tile=(256, 256, 128), blocks=2, scale=E4M3, block=16),
}


def test_gemm():
    ptx = Gemm(tile=(128, 16, 32)).check().ptx
    assert ptx.count("tcgen05.mma.cta_group::1.kind::f16") in (2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", GEMMS)
def test_each_kind_of_gemm(name):
    GEMMS[name].check()


def tensor_memory(shape):
    tmem = utils.TmemAllocator()
    tmem.allocate(32)
    tmem.wait_for_alloc()
    return tmem, cute.make_tensor(tmem.retrieve_ptr(), cute.make_layout(shape, stride=(1 << 16, 1)))


def tiled(op, tensor):
    atom = cute.make_copy_atom(op, tensor.element_type)
    return tcgen05.make_tmem_copy(atom, tensor).get_slice(arch.thread_idx()[0])


def put(op, x, tensor):
    store = tiled(op, tensor)
    values = cute.make_fragment_like(store.partition_S(x))
    cute.autovec_copy(store.partition_S(x), values)
    cute.copy(store, values, store.partition_D(tensor))
    arch.fence_view_async_tmem_store()
    arch.sync_warp()


@pytest.mark.slow
def test_each_shape_of_store_and_load_agrees_with_the_next():
    shapes = ["32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b", "32x32b"]

    @cute.kernel
    def exchange(x, y):
        tmem, tensor = tensor_memory((128, 16))
        for i in cute.range_constexpr(5):
            put(getattr(tcgen05, f"St{shapes[i]}Op")(Repetition.x2), x[i, None, None], tensor)
            load = tiled(getattr(tcgen05, f"Ld{shapes[i + 1]}Op")(Repetition.x2), tensor)
            values = cute.make_fragment_like(load.partition_D(y[i, None, None]))
            cute.copy(load, load.partition_S(tensor), values)
            cute.autovec_copy(values, load.partition_D(y[i, None, None]))
            arch.sync_threads()
        tmem.free(tensor.iterator)

    x, y = torch.randn(5, 128, 16), torch.zeros(5, 128, 16)
    launch(exchange, x, y)
    assert torch.equal(x, y)


@pytest.mark.slow
def test_a_load_that_reduces():
    @cute.kernel
    def largest(x, y, maxima):
        tmem, tensor = tensor_memory((128, 16))
        put(tcgen05.St32x32bOp(Repetition.x16), x, tensor)
        load = tiled(tcgen05.LdRed32x32bOp(Repetition.x8), tensor)
        values, found = (
            cute.make_fragment_like(load.partition_D(y)),
            cute.make_rmem_tensor(2, cute.Float32),
        )
        cute.copy(load, load.partition_S(tensor), (values, found))
        cute.autovec_copy(values, load.partition_D(y))
        cute.autovec_copy(found, maxima[arch.thread_idx()[0], None])
        arch.sync_threads()
        tmem.free(tensor.iterator)

    x, y, maxima = torch.randn(128, 16), torch.zeros(128, 16), torch.zeros(128, 2)
    launch(largest, x, y, maxima, arch="sm_103a")
    assert torch.equal(x, y) and torch.equal(maxima, x.view(128, 2, 8).amax(2))


@pytest.mark.slow
@pytest.mark.parametrize(("swizzle", "along_m"), [(1, True), (2, False)])
def test_cluster_launch_control_hands_out_each_tile_once(swizzle, along_m):
    @cute.kernel
    def count(visits, params):
        response = utils.SmemAllocator().allocate_array(cute.Int32, 4, 16)
        queries = pipeline.PipelineClcFetchAsync.create(
            num_stages=1,
            producer_group=WARP,
            consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Warp, 2),
            cta_layout_vmnk=cute.make_layout((1, 2, 1, 1)),
        )
        producer, consumer = queries.make_participants()
        scheduler = utils.ClcDynamicPersistentTileScheduler.create(
            params, arch.block_idx(), arch.grid_dim(), response
        )
        work, is_first = scheduler.initial_work_tile_info(), arch.block_idx_in_cluster() == 0
        while work.is_valid_tile:
            if is_first:
                scheduler.advance_to_next_work(producer.acquire_and_advance().barrier)
            with arch.elect_one():
                arch.atomic_add(visits.iterator + visits.layout(work.tile_idx), 1)
            stage = consumer.wait_and_advance()
            work = scheduler.get_current_work()
            stage.release()
        if is_first:
            producer.tail()

    @cute.jit
    def host(visits):
        params = utils.ClcDynamicPersistentTileSchedulerParams(
            visits.shape, (2, 1, 1), swizzle, along_m
        )
        count(visits, params).launch(grid=params.get_grid_shape(), cluster=2, block=32)

    run(host, visits := torch.zeros(14, 5, 3, dtype=torch.int32))
    assert visits.unique().tolist() == [1]


def test_a_pointer_counts_lanes_columns_and_bytes():
    @cute.kernel
    def addresses(out):
        start = cute.make_ptr(cute.Uint8, 32, cute.AddressSpace.tmem)
        lane, steps = 1 << 18, arch.thread_idx()[0] + 3
        out[0], out[1] = (start + 2 * lane + 8).toint(), (start + steps + 3).toint()
        out[2] = cute.recast_ptr((start + steps + 5).align(1), dtype=cute.Int8).toint()

    launch(addresses, out := torch.zeros(3, dtype=torch.int32), block=1)
    assert out.numpy().view(np.uint32).tolist() == [2 << 16 | 34, 2 << 30 | 33, 34]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((cute.Float16, BF16, cute.Float32, (128, 64, 16)), "by the same type"),
        ((BF16, BF16, cute.Float16, (128, 64, 16)), "accumulate in"),
        ((BF16, BF16, cute.Float32, (256, 64, 16)), "use an M in [64, 128]"),
        ((BF16, BF16, cute.Float32, (256, 8, 16), tcgen05.CtaGroup.TWO), "multiple of 16"),
        ((E4M3, E4M3, cute.Float32, (128, 64, 16)), "K = 32"),
    ],
)
def test_an_mma_that_does_not_exist(arguments, phrase):
    with refused(cute.ArgumentError, phrase):
        tcgen05.MmaOp(*arguments)


def accumulator_of(mma):
    return mma.make_fragment_C(mma.partition_shape_C(mma.shape_mnk[:2]))


def operands_of(gemm):
    mma, smem = gemm.mma(), utils.SmemAllocator()
    a = smem.allocate_tensor(gemm.a, utils.sm100.make_smem_layout_a(mma, gemm.tile, gemm.a, 1))
    b = smem.allocate_tensor(gemm.b, utils.sm100.make_smem_layout_b(mma, gemm.tile, gemm.b, 1))
    a, b = a[None, None, None, 0], b[None, None, None, 0]
    return mma, accumulator_of(mma), mma.make_fragment_A(a), mma.make_fragment_B(b)


def indexes_tensor_memory():
    accumulator_of(Gemm().mma())[0] = 1.0


def loads_32_lanes_of_16():
    tiled(tcgen05.Ld32x32bOp(), accumulator_of(Gemm(tile=(64, 64, 64)).mma()))


def accumulates_in_registers():
    mma, _, a, b = operands_of(Gemm())
    registers = cute.make_rmem_tensor((32, 1, 1), cute.Float32)
    cute.gemm(mma, registers, a, b, registers)


def accumulates_with_another_layout():
    mma, d, a, b = operands_of(Gemm())
    d = cute.make_tensor(d.iterator, d.shape)
    cute.gemm(mma, d, a, b, d)


def shares_one_scale_factor():
    mma, d, a, b = operands_of(GEMMS["mxfp8"])
    cute.gemm(mma, d, a, b, d)


def scales_a_plain_mma():
    Gemm().mma().set(tcgen05.Field.SFA, 0)


def allocates_96_columns():
    utils.TmemAllocator().allocate(96)


@pytest.mark.parametrize(
    ("body", "kind", "phrase"),
    [
        (indexes_tensor_memory, cute.TraceError, "make_tmem_copy"),
        (loads_32_lanes_of_16, cute.LayoutError, "use a 16-lane op"),
        (accumulates_in_registers, cute.ArgumentError, "make_fragment_C"),
        (accumulates_with_another_layout, cute.LayoutError, "(128,64):(65536,1)"),
        (shares_one_scale_factor, cute.LayoutError, "[tCrA, tCrSFA]"),
        (scales_a_plain_mma, cute.ArgumentError, "no field SFA"),
        (allocates_96_columns, cute.ArgumentError, "power of 2"),
    ],
)
def test_mistakes(body, kind, phrase):
    with refused(kind, phrase):
        assert compile_kernel(body, arch="sm_100a").ptx


def test_other_targets_have_no_tcgen05():
    def multiplies():
        mma, d, a, b = operands_of(Gemm())
        cute.gemm(mma, d, a, b, d)

    with refused(cute.ArchitectureError, "sm_100a", "sm_120a"):
        compile_kernel(multiplies, arch="sm_120a")


@pytest.mark.parametrize(
    ("gemm", "opcode", "instruction", "descriptors", "steps"),
    [
        (
            Gemm(BF16, BF16, tile=(256, 128, 64), blocks=2, majors=("K", "MN")),
            "tcgen05.mma.cta_group::2.kind::f16",
            270599312,
            [0x4000404000010000, 0x4000404000000000],
            [2, 128],
        ),
        (
            Gemm(TF32, TF32, tile=(128, 64, 32), majors=("MN", "K")),
            "tcgen05.mma.cta_group::1.kind::tf32",
            135301392,
            [0x2000402001000000, 0x4000404000010000],
            [64, 2],
        ),
    ],
)
def test_the_main_loop_is_what_nvcc_makes_of_cute(gemm, opcode, instruction, descriptors, steps):
    """The figures are from the PTX that nvcc 13.0 gives for the same loop in CuTe's C++."""

    def multiplies():
        mma, d, *operands = operands_of(gemm)
        assert [each.iterator.type.descriptor for each in operands] == descriptors
        assert [each.stride[2] for each in operands] == steps
        cute.gemm(mma, d, *operands, d)

    ptx = compile_kernel(multiplies, arch="sm_100a", cluster=gemm.blocks, grid=2).ptx
    assert ptx.count(opcode) == 4 and f" {instruction};" in ptx
