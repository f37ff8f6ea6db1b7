"""Checks that are deferred or relaxed, because existing programs rely on that."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cute
from cute import arch, pipeline
from cute.nvgpu import cpasync, warp, warpgroup
from tests.helpers import compile_kernel, fake, refused
from tests.language.copy_cases import new_barrier


def test_local_tile_keeps_the_coordinates_past_proj():
    batches, coord = cute.make_layout((8, 6, 3)), (1, 0, None, 2)
    tile = cute.local_tile(cute.make_identity_tensor(batches.shape), (4, 5, 2), coord, (1, None, 1))
    assert tile.shape == (4, 2, 3) and tile[1, 1, 2] == (5, 5, 2)


def test_a_group_may_be_counted_by_a_whole_float():
    assert repr(pipeline.CooperativeGroup(pipeline.Agent.Thread, 128 / 32).size) == "4"


def test_the_host_checks_run_time_strides_for_tma():
    @cute.kernel
    def kernel(atom):
        cpasync.prefetch_descriptor(atom)

    @cute.jit
    def host(x):
        op, tile = cpasync.CopyBulkTensorTileG2SOp(), cute.make_layout((8, 8), stride=(8, 1))
        kernel(cpasync.make_tiled_tma_atom(op, x, tile, (8, 8))[0]).launch()

    def rows_of(width):
        memory = np.zeros(8 * width + 4, np.float32)
        rows = memory[-memory.ctypes.data % 16 // 4 :][: 8 * width].reshape(8, width)
        return cute.runtime.from_dlpack(rows, assumed_align=16).mark_layout_dynamic()

    compiled = cute.compile(host, rows_of(8))
    compiled(rows_of(12))
    with refused(cute.AlignmentError, "byte strides are (40)"):
        compiled(rows_of(10))


def test_a_matrix_atom_that_splits_elements_has_a_shape_but_cannot_copy():
    def body(x):
        atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(True, 4), cute.Float32)
        assert cute.size(atom.layout_src_tv, 1) == 8
        cute.copy(atom, cute.make_rmem_tensor(8, cute.Float32), x)

    with refused(cute.ArgumentError, "whole elements", at="cute.copy"):
        compile_kernel(body, fake((8,), cute.Float32))


def test_threads_start_with_no_more_registers_than_any_asks_for():
    @cute.kernel
    def kernel(x):
        if arch.warp_idx() < 4:
            arch.setmaxregister_decrease(40)
        else:
            arch.setmaxregister_increase(232)
        x[arch.thread_idx()[0]] = 1

    @cute.jit
    def host(x):
        kernel(x).launch(block=256)

    host(x := np.zeros(256, np.int32))
    assert x.all() and "Used 232 registers" in cute.compile(host, x).ptxas_report


def test_a_loop_that_advances_a_pipeline_is_traced_twice(capfd, monkeypatch):
    monkeypatch.setenv("CUTE_CACHE_MB", "0")

    def body(x, iterations):
        state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, 3)
        for _ in range(iterations):
            os.write(1, b"traced")  # The loop would carry a counter, and `print` prints once.
            state.advance()
        x[0] = state.phase

    compile_kernel(body, fake((1,), cute.Int32), 5)
    assert capfd.readouterr().out.count("traced") == 2


def run(body, *arrays, device="cpu", **launch):
    kernel = cute.kernel(body)
    given = [each.to(device) for each in arrays]
    wrapped = (cute.runtime.from_dlpack(each, assumed_align=16) for each in given)
    cute.jit(lambda *tensors: kernel(*tensors).launch(**launch))(*wrapped)
    return given[-1].tolist()


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def test_a_register_tensor_of_a_whole_tile_can_be_partitioned():
    def part_of(stride):
        whole = cute.make_rmem_tensor(cute.make_layout((128, 256), stride=stride), cute.Int32)
        return cute.local_partition(whole, cute.make_layout((32, 32)), arch.thread_idx()[0])

    def body(dst):
        dst[0], dst[1] = cute.size(part_of((1, 128))), cute.size(part_of((0, 1)))
        broadcast = cute.make_rmem_tensor(cute.make_layout((128, 256), stride=(1, 0)), cute.Int32)
        broadcast[5, 0] = 7
        dst[2] = broadcast[5, 255]

    assert run(body, ints(3)) == [32, 32, 7]
    for use in (lambda x: x[0], lambda x: x.fill(0), lambda x: cute.autovec_copy(x, x)):
        with refused(cute.LayoutError, "(128,256):(1,128) cannot be kept in registers"):
            compile_kernel(lambda use=use: use(part_of((1, 128))) and None)


def test_a_predicate_of_one_entry_guards_every_access(device):
    def body(src, dst):
        row, pred = arch.thread_idx()[0], cute.make_rmem_tensor(1, cute.Boolean)
        pred[0] = row == 1
        atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), cute.Int32, num_bits_per_copy=32)
        cute.copy(atom, src[row, None], dst[row, None], pred=pred)

    assert run(body, ints(2, 3) + 5, ints(2, 3), device=device, block=2) == [[0] * 3, [5] * 3]


def test_an_attribute_of_two_layouts_is_refused_only_if_it_is_read():
    def body(x, reads=False):
        holder = SimpleNamespace(part=x[0, None])
        if arch.thread_idx()[0] == 0:
            holder.part = x
            holder.part[1, 0] = 3
        if reads:
            holder.part[0] = 1

    assert run(body, ints(2, 2)) == [[0, 0], [3, 0]]
    with refused(cute.TraceError, "`holder.part` has no value here"):
        compile_kernel(lambda x: cute.jit(body)(x, True), fake((2, 2), cute.Int32))


@pytest.mark.parametrize(
    "dividend", [cute.Int64(-(2**40) - 3), cute.Uint32(2**32 - 1), cute.Uint64(2**63 + 5)]
)
def test_a_fast_divisor_takes_wide_dividends(dividend):
    assert [*map(int, divmod(dividend, cute.FastDivmodDivisor(7)))] == [*divmod(int(dividend), 7)]


def test_a_in_registers_has_one_layout():
    def op(major):
        source = warpgroup.OperandSource.RMEM
        return warpgroup.MmaF16BF16Op(cute.Float16, cute.Float32, (64, 8, 16), source, major)

    assert op(warpgroup.OperandMajorMode.MN).record == op(warpgroup.OperandMajorMode.K).record


def test_a_jit_function_has_a_functions_attributes():
    def plain(x=1, *, y=2):
        pass

    traced = cute.jit(plain)
    assert (traced.__defaults__, traced.__kwdefaults__) == ((1,), {"y": 2})
    assert traced.__code__ is plain.__code__ and traced.__globals__ is globals()


def test_tma_leaves_out_modes_of_extent_one_past_five(device):
    layout = cute.make_layout((4, 2), stride=(1, 4))

    @cute.kernel
    def load(atom, places, dst):
        shared = cute.utils.SmemAllocator().allocate_tensor(cute.Int32, layout, byte_alignment=128)
        barrier = new_barrier(1)
        for index in cute.range_constexpr(2):  # The second is out of bounds, and reads zeros.
            tile = cute.domain_offset((0, 0, index, 1, 2, 1), places)[None, None, 0, 0, 0, 0]
            tiles = (cute.group_modes(each, 0, 2) for each in (shared, tile))
            to, source = cpasync.tma_partition(atom, 0, cute.make_layout(1), *tiles)
            with arch.elect_one():
                arch.mbarrier_arrive_and_expect_tx(barrier, 32)
            cute.copy(atom, source, to, tma_bar_ptr=barrier)
            arch.mbarrier_wait(barrier, index)
            if arch.lane_idx() < 8:
                dst[index, arch.lane_idx()] = shared[arch.lane_idx()]
            arch.fence_view_async_shared()
            arch.sync_warp()

    @cute.jit
    def host(src, dst):
        view = cute.make_tensor(src.iterator, cute.make_layout((4, 2, 1, 2, 3, 2)))
        op = cpasync.CopyBulkTensorTileG2SOp()
        load(*cpasync.make_tiled_tma_atom(op, view, layout, (4, 2)), dst).launch(block=32)

    src, dst = torch.arange(96, dtype=torch.int32, device=device), ints(2, 8).to(device) - 1
    host(cute.runtime.from_dlpack(src, assumed_align=16), dst)
    assert dst.tolist() == [[*range(88, 96)], [0] * 8]


def test_a_cluster_of_sixteen_blocks(device):
    def body(dst):
        rank, own = arch.block_idx_in_cluster(), cute.utils.SmemAllocator().allocate(cute.Int32)
        cute.make_tensor(own, 1)[0] = rank
        arch.cluster_arrive()
        arch.cluster_wait()
        dst[arch.block_idx()[0]] = cute.make_tensor(arch.map_dsmem_ptr(own, 15 - rank), 1)[0]
        arch.cluster_arrive()
        arch.cluster_wait()

    assert run(body, ints(32), device=device, grid=32, cluster=16) == [*range(15, -1, -1)] * 2
