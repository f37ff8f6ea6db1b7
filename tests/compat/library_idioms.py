"""A program for `cute run`. Each check prints its name once it has passed."""

import gc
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

    for lacking in (converter._convert_single_arg, primitives.tcgen05_alloc):
        with pytest.raises(cute.TraceError, match="does not have"):
            lacking()


@check
def floats_take_their_modifiers():
    def body(x, dst):
        a, b, nan = x[0], x[1], x[2]
        results = [
            *(arch.fmax(a, b, abs=True), arch.fmin(b, b, abs=True), arch.fmax(a, nan)),
            *(arch.fmax(a, nan, nan=True), cute.math.abs(b), cute.math.sqrt(a + a, approx=True)),
            *arch.fma_packed_f32x2((a, b), (b, b), (1.0, cutlass.Float.zero)),
        ]
        for index, result in enumerate(results):
            dst[index] = result
        with pytest.raises(cute.TraceError, match="rnd='rz'"):
            arch.add_packed_f32x2((a, b), (a, b), rnd="rz")

    got = run(body, torch.tensor([2, -3, math.nan]), torch.zeros(8))
    torch.testing.assert_close(got, torch.tensor([-3, 3, 2, math.nan, 3, 2, -5, 9]), equal_nan=True)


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
        ring, state = Handover(*sides, 2, None, None), pipeline.PipelineState(0, 0, 0, 0)
        state._index += 1 % state.stages
        slot = utils.SmemAllocator().allocate_tensor(
            Int32, 1, partition=utils.SmemPartition.RESERVED
        )
        arch.sync_threads()
        if arch.thread_idx()[0] == 32:
            slot[0] = 7
            ring.producer_commit(state)
        elif arch.thread_idx()[0] == 0:
            ring.consumer_wait(state)
            dst[0] = slot[0]

    assert run(body, ints(1), block=64).item() == 7


@check
def tiles_move_by_nvvm_and_by_block_copy():
    layout = cute.make_ordered_layout((8, 32), (1, 0))

    @cute.kernel
    def move(load, store, places, room):
        smem = utils.SmemAllocator()
        tile, barrier = smem.allocate_tensor(Int32, layout, 128), smem.allocate(cutlass.Int64)
        with arch.elect_one():
            arch.mbarrier_init(barrier, 1)
            arch.mbarrier_init_fence()
            arch.mbarrier_arrive_and_expect_tx(barrier, 1024)
            cpasync.copy_tensormap(load, room.iterator)
        arch.sync_warp()
        cpasync.fence_tma_desc_release()
        cpasync.fence_tma_desc_acquire(room.iterator)
        generic = llvm.PointerType.get(cute.AddressSpace.generic)
        nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp(
            tile.iterator.llvm_ptr,
            llvm.addrspacecast(generic, room.iterator.llvm_ptr),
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
    def host(room, src, dst):
        load, _ = cpasync.make_tiled_tma_atom(
            cpasync.CopyBulkTensorTileG2SOp(), src, layout, (8, 32)
        )
        store = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), dst, layout, (8, 32))
        move(load, *store, room).launch(block=32)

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
        ring = pipeline.PipelineTmaAsync.create(
            num_stages=1, producer_group=one, consumer_group=one, tx_count=0
        )
        state = pipeline.PipelineState(0, 0, 0, 0)
        with arch.elect_one():
            ring.consumer_release(state)
        ring.sync_object_empty.wait(0, 0, loc=None, ip=None)
        dst[0] = ring.producer_try_acquire(state)

    assert run(body, ints(1), block=32).item() == 1


@check
def a_made_dataclass_reaches_a_kernel():
    holder = make_dataclass("Holder", ["tensor"])

    @cute.kernel
    def fill(held):
        held.tensor[0] = 6

    dst = ints(1).cuda()
    cute.jit(lambda x: fill(holder(x)).launch())(dst)
    assert dst.item() == 6
