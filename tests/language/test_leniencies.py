"""Checks that are deferred or relaxed, because existing programs rely on that."""

import numpy as np

import cute
from cute import arch, pipeline
from cute.nvgpu import cpasync, warp
from tests.helpers import compile_kernel, fake, refused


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


def test_a_loop_that_advances_a_pipeline_is_traced_twice():
    hidden = Exception()  # A loop would carry a plain counter, but does not look into this.
    hidden.traces = 0

    def body(x, iterations):
        state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, 3)
        for _ in range(iterations):
            hidden.traces += 1
            state.advance()
        x[0] = state.phase

    compile_kernel(body, fake((1,), cute.Int32), 5)
    assert hidden.traces == 2
