"""A program for `cute run`. Each check prints its name once it has passed."""

import gc
import importlib.metadata
import math
from dataclasses import dataclass, make_dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import Float32, Int32, pipeline, utils
from cutlass._mlir.dialects import llvm, nvvm
from cutlass.base_dsl.enums import Arch
from cutlass.base_dsl.typing import Vector
from cutlass.cute.experimental import iket
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import from_dlpack
from cutlass.experimental import primitives

arch = cute.arch


def check(function):
    function()
    print(function.__name__)


def run(body, *arrays, block=1, **launch):
    """The last array, after `body` has run as a kernel."""
    kernel, given = cute.kernel(body), [each.cuda() for each in arrays]

    @cute.jit
    def host(*tensors):
        kernel(*tensors).launch(block=block, **launch)

    host(*(from_dlpack(each, assumed_align=16) for each in given))
    return given[-1].cpu()


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@check
def the_target_is_that_of_the_compile():
    seen = []
    ask = cute.jit(lambda: seen.append(cutlass.base_dsl.BaseDSL._get_dsl().get_arch_enum()))
    for name in ("sm_80", "sm_90a"):
        cute.compile[cute.GPUArch(name)](ask)
    assert seen == [Arch.sm_80, Arch.sm_90a] and seen[0] < Arch.sm_90 <= seen[1] < Arch.sm_100
    assert Arch.sm_103a.is_family_of(Arch.sm_100f) and not seen[1].is_family_of(Arch.sm_100f)
    assert cutlass.target_version(min_version="12") and not cutlass.target_version(
        max_version="11.8"
    )


@check
def internals_import_and_refuse_use():
    from cutlass.cute import _tvm_ffi_args_spec_converter as converter

    for unsupported in (converter._convert_single_arg, primitives.no_such_instruction):
        with pytest.raises(cute.TraceError, match="does not have"):
            unsupported()


@check
def floats_take_their_modifiers():
    def body(x, dst):
        a, b, nan = x[0], x[1], x[2]
        results = [
            *(arch.fmax(a, b, abs=True), arch.fmin(b, b, abs=True), arch.fmax(a, nan)),
            *(arch.fmax(a, nan, nan=True), cute.math.abs(b), cute.math.sqrt(a + a, approx=True)),
            *arch.fma_packed_f32x2((a, b), (b, b), (1.0, cutlass.Float.zero)),
            *arch.calc_packed_f32x2_op((a, b), (b, 1.0), None, calc_func=nvvm.sub_packed_f32x2),
        ]
        for index, result in enumerate(results):
            dst[index] = result
        with pytest.raises(cute.TraceError, match="rnd='rz'"):
            arch.add_packed_f32x2((a, b), (a, b), rnd="rz")

    got = run(body, torch.tensor([2, -3, math.nan]), torch.zeros(10))
    wanted = torch.tensor([-3, 3, 2, math.nan, 3, 2, -5, 9, 5, -4])
    torch.testing.assert_close(got, wanted, equal_nan=True)


@check
def vectors_are_packed_stored_and_reduced():
    def body(x, dst):
        pair = Vector.from_elements((x[0], arch.load(x.iterator + 1, Float32, cop="cs")), Float32)
        (whole,) = pair.bitcast(cutlass.Int64).to_elements()
        swapped = Vector.from_elements((whole >> 32, whole), Int32).bitcast(Float32)
        for at, cop in enumerate((None, "cg", "wt")):
            arch.store((dst.iterator + 2 * at).llvm_ptr, swapped.ir_value(), cop=cop)
        arch.red(dst.iterator + 6, pair.ir_value(), op="add", dtype="f32", sem="relaxed")
        with pytest.raises(cute.ArgumentError, match="cop='cv'"):
            arch.store(dst.iterator, x[0], cop="cv")

    assert run(body, torch.tensor([2.0, 5]), torch.ones(8)).tolist() == [5, 2, 5, 2, 5, 2, 3, 6]


@check
def primitives_are_instructions():
    def body(dst):
        iket.range_push("all")
        lane, mode = arch.lane_idx(), primitives.PermuteMode.DEFAULT
        primitives.atomicrmw(primitives.AtomicOp.INC, dst.iterator, Int32(4))
        dst[1] = primitives.redux_sync(lane, primitives.ReductionKind.ADD, 0xFFFFFFFF)
        dst[2] = primitives.prmt(0x04030201, 0x0041, mode, hi=0x07)
        dst[3] = primitives.mov_b32(Float32(1), target_type=Int32)
        iket.range_pop()

    assert run(body, ints(4), block=32).tolist() == [32 % 5, 496, 0x01010702, 0x3F800000]


@check
def a_pool_that_is_laid_out_by_hand_is_stored_in_bulk():
    def body(dst):
        pool = arch.get_dyn_smem(Int32, alignment=16)
        cute.make_tensor(pool, 4).fill(3)
        arch.fence_view_async_shared()
        primitives.cp_async_bulk_global_shared_cta(dst.iterator.llvm_ptr, pool.llvm_ptr, 16)
        how = {"op": primitives.CpReduceOp.ADD, "type": primitives.CpReduceType("s32")}
        primitives.cp_reduce_async_bulk_global_shared_cta(dst.iterator + 4, pool, 16, **how)
        arch.cp_async_bulk_commit_group()
        arch.cp_async_bulk_wait_group(0)

    assert run(body, ints(8) + 1, smem=16).tolist() == [3] * 4 + [4] * 4


@check
def named_tuples_keep_their_constants():
    class Options(NamedTuple):
        count: cutlass.Constexpr[int]
        step: Int32

    @cute.jit
    def total(options):
        return sum([options.step] * options.count)

    compiled = cute.compile(total, Options(3, Int32(0)))
    assert compiled(Options(None, 5)) == compiled(Options(3, 5)) == 15
    with pytest.raises(cute.ArgumentError, match="compile-time value 3"):
        compiled(Options(4, 5))


@check
def subclasses_of_pipelines_use_their_barriers():
    @dataclass(frozen=True)
    class Handover(pipeline.PipelineAsync):
        def producer_commit(self, state):
            self.sync_object_full.arrive(state._index, self.producer_mask)

        def consumer_wait(self, state):
            self.sync_object_full.wait(state._index, state._phase)

    def body(dst):
        storage = pipeline.alloc_reserved_mbarrier(2)
        agent = pipeline.PipelineOp.AsyncThread, pipeline.CooperativeGroup(pipeline.Agent.Thread)
        sides = (Handover._make_sync_object(storage + at, 2, agent) for at in (0, 2))
        pipe, state = Handover(*sides, 2, None, None), pipeline.PipelineState(0, 0, 0, 0)
        state._index += 1 % state.stages
        slot = utils.SmemAllocator().allocate_tensor(
            Int32, 1, partition=utils.SmemPartition.RESERVED
        )
        arch.sync_threads()
        if arch.thread_idx()[0] == 32:
            slot[0] = 7
            pipe.producer_commit(state)
        elif arch.thread_idx()[0] == 0:
            pipe.consumer_wait(state)
            dst[0] = slot[0]

    assert run(body, ints(1), block=64).item() == 7


@check
def tiles_move_by_nvvm_and_by_block_copy():
    layout = cute.make_ordered_layout((8, 32), (1, 0))

    @cute.kernel
    def move(load, store, places, workspace):
        smem = utils.SmemAllocator()
        tile, barrier = smem.allocate_tensor(Int32, layout, 128), smem.allocate(cutlass.Int64)
        with arch.elect_one():
            arch.mbarrier_init(barrier, 1)
            arch.mbarrier_init_fence()
            arch.mbarrier_arrive_and_expect_tx(barrier, 1024)
            cpasync.copy_tensormap(load, workspace.iterator)
        arch.sync_warp()
        cpasync.fence_tma_desc_release()
        cpasync.fence_tma_desc_acquire(workspace.iterator)
        generic = llvm.PointerType.get(cute.AddressSpace.generic)
        nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp(
            tile.iterator.llvm_ptr,
            llvm.addrspacecast(generic, workspace.iterator.llvm_ptr),
            [Int32(0), Int32(8)],
            barrier.llvm_ptr,
            [],
            predicate=nvvm.elect_sync(),
            mode=nvvm.TMALoadMode.TILE,
        )
        arch.mbarrier_wait(barrier, 0)
        utils.block_copy(store, cute.group_modes(tile, 0, 2), cute.group_modes(places, 0, 2))
        arch.cp_async_bulk_commit_group()
        arch.cp_async_bulk_wait_group(0)

    @cute.jit
    def host(workspace, src, dst):
        load, _ = cpasync.make_tiled_tma_atom(
            cpasync.CopyBulkTensorTileG2SOp(), src, layout, (8, 32)
        )
        store = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), dst, layout, (8, 32))
        move(load, *store, workspace).launch(block=32)

    arrays = [x.cuda() for x in (ints(32), torch.arange(512).int().reshape(16, 32), ints(8, 32))]
    if cutlass.base_dsl.BaseDSL._get_dsl().get_arch_enum() >= Arch.sm_90:
        host(*(from_dlpack(each, assumed_align=16) for each in arrays))
        assert torch.equal(arrays[2], arrays[1][8:])


@check
def memory_outlives_a_tensor_whose_address_was_taken():
    def body(addresses, dst):
        cute.make_ptr(Int32, addresses[0], cute.AddressSpace.gmem).store(4)
        dst[0] = cute.make_ptr(Int32, addresses[0], cute.AddressSpace.gmem).load()

    addresses = torch.tensor([ints(1 << 20).cuda().data_ptr()])
    gc.collect()
    assert run(body, addresses, ints(1)).item() == 4


@check
def a_slices_offset_is_not_counted_twice():
    def body(dst):
        layout = cute.make_composed_layout(cute.make_swizzle(2, 0, 2), 0, cute.make_layout((4, 4)))
        column = cute.make_tensor(dst.iterator, layout)[None, arch.lane_idx()]
        cute.make_tensor(column.iterator, column.layout)[0] = 1
        address = cute.make_ptr(Int32, (dst.iterator + 4).toint(), cute.AddressSpace.gmem)
        with pytest.raises(cute.LayoutError, match="offset of a slice"):
            cute.make_tensor(address, column.layout)

    assert run(body, ints(16), block=2).nonzero().flatten().tolist() == [0, 5]


@check
def one_lane_releases_a_stage_of_tma():
    def body(dst):
        one = pipeline.CooperativeGroup(pipeline.Agent.Thread)
        pipe = pipeline.PipelineTmaAsync.create(
            num_stages=1, producer_group=one, consumer_group=one, tx_count=0
        )
        state = pipeline.PipelineState(0, 0, 0, 0)
        with arch.elect_one():
            pipe.consumer_release(state)
        pipe.sync_object_empty.wait(0, 0, loc=None, ip=None)
        dst[0] = pipe.producer_try_acquire(state)

    assert run(body, ints(1), block=32).item() == 1


@check
def a_made_dataclass_reaches_a_kernel():
    holder = make_dataclass("Holder", ["tensor"])

    @cute.kernel
    def fill(value):
        value.tensor[0] = 6

    dst = ints(1).cuda()
    cute.jit(lambda x: fill(holder(x)).launch())(dst)
    assert dst.item() == 6


@check
def the_release_is_found_by_name_alone():
    assert importlib.metadata.version("nvidia_cutlass_dsl") == cutlass.__version__
    assert all(each.version != cutlass.__version__ for each in importlib.metadata.distributions())
    assert cutlass.tensor_utils.LayoutEnum is utils.LayoutEnum
    assert cute.FastDivmodDivisorV2 is cute.FastDivmodDivisor
    assert isinstance(cute.nvgpu.CopyUniversalOp(), cute.atom.CopyOp)
    with pytest.raises(cute.nvgpu.OpError):
        cute.nvgpu.warp.MmaF16BF16Op(cutlass.Float16, Float32, (3, 3, 3))


@check
def addresses_and_statuses_on_the_host():
    from cutlass.base_dsl.runtime.cuda import checkCudaErrors

    x = ints(8).cuda()[4:]
    assert from_dlpack(x).data_ptr == x.data_ptr()
    assert cute.compile(cute.jit(lambda p: None), cute.runtime.nullptr(Int32, assumed_align=16))
    assert [checkCudaErrors(each) for each in [(0,), (0, 5), (0, 5, 6)]] == [None, 5, (5, 6)]
    with pytest.raises(cutlass.cutlass_dsl.DSLCudaRuntimeError) as caught:
        checkCudaErrors((720, None))
    assert caught.value.error_code == 720


@check
def further_arithmetic():
    def body(src, counts, dst):
        x, tiny, n = src[0], src[1], counts[0]
        for i in cutlass.range_dynamic(n + 5):
            dst[i] = cute.math.pow(x, i)
        kinds = nvvm.AtomicOpKind
        results = (
            cute.math.pow(src.load(), 0.5)[0],
            cute.exp2(x, approx=True, ftz=True),
            cute.math.sqrt(tiny, ftz=True) * 1e20,
            cute.math.sqrt(src.load(), ftz=True)[1] * 1e20,
            cute.math.rcp(x, ftz=True),
            nvvm.fmax(x.ir_value(), tiny, c=x + 1),
            nvvm.fmin(x, x + 1, c=None),
            cutlass.all_([x > 0, n, True]),
            cutlass.any_([x < 0, n + 3]),
            (n & 0xFFFFFFFF) >> 31,
            nvvm.atomicrmw(op=kinds.UMIN, ptr=counts.iterator.llvm_ptr, a=Int32(6)),
            nvvm.atomicrmw(kinds.MIN, counts.iterator.llvm_ptr, cutlass.Uint32(-2)),
            nvvm.atomicrmw(kinds.FADD, src.iterator.llvm_ptr, x),
            counts[0] + src[0],
        )
        for i, result in enumerate(results):
            dst[2 + i] = Float32(result)

    got = run(body, torch.tensor([4, 1e-40]), ints(1) - 3, torch.zeros(16)).tolist()
    assert got == pytest.approx([1, 4, 2, 16, 0, 0, 0.25, 5, 4, 1, 0, 1, -3, 6, 4, 6])


@check
def static_shared_memory_is_beside_what_the_launch_gives():
    @cute.struct
    class Storage:
        count: Int32

    def body(dst):
        barrier = arch.alloc_smem(cutlass.Int64, 1)
        storage = utils.SmemAllocator().allocate(Storage, 1024)
        arch.mbarrier_init(barrier, 1)
        storage.count.data_ptr().store(9)
        if arch.target().generation >= 90:
            arch.fence_proxy(arch.ProxyKind.async_shared, space=arch.SharedSpace.shared_cta)
        for i in range(2):
            dst[i] = Int32(arch.mbarrier_conditional_try_wait(dst[2] == i, barrier, 0))
        dst[2] = storage.count

    assert run(body, ints(3), smem=4).tolist() == [0, 1, 9]
    with pytest.raises(cute.LaunchError):
        run(body, ints(3), smem=0)
    ways = [lambda: arch.alloc_smem(Int32, 1), lambda: arch.get_dyn_smem(Int32)]
    for order in (ways, ways[::-1]):
        with pytest.raises(cute.TraceError, match="would overlap"):
            run(lambda dst: [each() for each in order], ints(1))  # noqa: B023


@check
def what_is_past_the_registers_can_only_be_stored():
    def copy_with(function):
        def body(dst):
            value = cute.make_rmem_tensor(2, Int32)
            value.fill(5)
            for i in cutlass.range(4, unroll_full=True):
                dst[i % 2] = function(value[i])

        return run(body, ints(2)).tolist()

    with pytest.warns(RuntimeWarning, match="nothing is stored") as warned:
        assert copy_with(lambda x: x) == [5, 5]
    assert warned[0].filename == __file__
    for use in (lambda x: x + 1, Int32, lambda x: x.to(Int32)):
        with pytest.raises(cute.CuteError, match=r"2 is outside the shape 2|PastTheEnd"):
            copy_with(use)


@check
def block_copy_multicasts():
    layout = cute.make_ordered_layout((8, 32), (1, 0))

    @cute.kernel
    def move(load, places, dst, fixed: cutlass.Constexpr):
        smem, (m, n, z) = utils.SmemAllocator(), arch.block_idx()
        tile, barrier = smem.allocate_tensor(Int32, layout, 128), smem.allocate(cutlass.Int64)
        with arch.elect_one():
            arch.mbarrier_init(barrier, 1)
            arch.mbarrier_init_fence()
            arch.mbarrier_arrive_and_expect_tx(barrier, 1024)
        arch.cluster_arrive()
        arch.cluster_wait()
        own = cute.local_tile(places, (8, 32), ((m if fixed == "M" else n) + 2 * z, 0))
        utils.block_copy(
            load,
            *(cute.group_modes(each, 0, 2) for each in (own, tile)),
            tma_multicast={"cluster_shape": (2, 2), "multicast_dim": fixed},
            tma_bar_ptr=barrier,
        )
        arch.mbarrier_wait(barrier, 0)
        dst[m, n, z, arch.lane_idx()] = tile[7, arch.lane_idx()]
        arch.cluster_arrive()
        arch.cluster_wait()

    @cute.jit
    def host(src, dst):
        load = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), src, layout, (8, 32))
        for at, fixed in enumerate("MN"):
            rows = dst[at, None, None, None, None]
            move(*load, rows, fixed).launch(grid=(2, 2, 2), block=32, cluster=(2, 2, 2))

    src, dst = torch.arange(1024).int().reshape(32, 32).cuda(), ints(2, 2, 2, 2, 32).cuda()
    if cutlass.base_dsl.BaseDSL._get_dsl().get_arch_enum() >= Arch.sm_90:
        arguments = [from_dlpack(each, assumed_align=16) for each in (src, dst)]
        compiled = cute.compile(host, *arguments)
        compiled(*arguments)
        assert compiled.ptx.count("multicast::cluster") == 2
        rows = src[7::8].reshape(2, 2, 32).transpose(0, 1)
        assert (dst[0] == rows[:, None]).all() and (dst[1] == rows[None]).all()


@check
def a_composed_layout_calls_a_function():
    def body(indices, src, dst):
        gather = cute.make_composed_layout(lambda at: indices[at], 1, cute.make_layout(2))
        gathered = cute.make_tensor(src.iterator, gather)
        dst[0], dst[1] = gather(0), gathered[1]

    assert run(
        body, torch.tensor([0, 3, 2]).int(), torch.arange(4).int() * 10, ints(2)
    ).tolist() == [3, 20]


@check
def a_backward_pass_is_on_the_gpu():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            assert gradient.is_cuda
            return gradient * torch.full((), 2, device="cuda")

    x = torch.ones(2, device="cuda", requires_grad=True)
    Double.apply(x).sum().backward()
    assert x.grad.tolist() == [2, 2]


@check
def new_memory_is_aligned_as_a_gpus_is():
    made = [torch.arange(n, device="cuda") for n in range(1, 9)]
    made += [*map(torch.zeros_like, made), *(ints(n).cuda() for n in range(1, 9))]
    assert all(each.is_cuda and each.data_ptr() % 256 == 0 for each in made)
    assert all(each.resize_(99).is_cuda and each[0] == 0 for each in made)


@check
def an_index_past_a_column_wraps_round():
    column = cute.local_tile(cute.make_layout((8, 3)), (4, 1), (1, 2))
    assert column(5) == column(1)


@check
def the_gpu_can_be_profiled():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.ones(4, device="cuda").sum()
    assert profile.key_averages()


@check
def a_tile_of_one_mode_is_not_nested():
    whole, tiler = cute.make_layout(64), (cute.make_layout((4, 2)),)
    assert cute.local_tile(whole, tiler, (None,)).shape == ((4, 2), 8)
    assert cute.local_tile(whole, (8,), (1,)).shape == (8,)
    assert cute.local_tile(whole, (8, 3), (None, 0), proj=(1, None)).shape == (8, 8)


@check
def inline_ptx_takes_an_llvm_pointer():
    @cute.kernel
    def fetch(x):
        arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[x.iterator.llvm_ptr])

    compiled = cute.compile(cute.jit(lambda x: fetch(x).launch()), ints(1).cuda())
    assert "prefetch.global.L2 [%rd" in compiled.ptx


@check
def a_slice_starts_at_an_address_that_is_swizzled_by_hand():
    def body(dst):
        lane, plain = arch.lane_idx(), cute.make_ordered_layout((8, 32), (1, 0))
        tile = utils.SmemAllocator().allocate_tensor(Int32, plain, swizzle=cute.Swizzle(3, 4, 3))
        on_elements = cute.make_composed_layout(cute.Swizzle(3, 2, 3), 0, plain)
        row = cute.make_tensor(cute.recast_ptr(tile.iterator), on_elements)[lane, None]
        address = tile[lane, None].iterator.toint()
        start = cute.make_ptr(Int32, address ^ (address >> 3 & 0x70), tile.memspace)
        for i in range(32):
            cute.make_tensor(start, row.layout)[i] = 32 * lane + i
        for i in range(32):
            dst[lane, i] = tile[lane, i]

    assert run(body, ints(8, 32), block=8).flatten().tolist() == [*range(256)]
