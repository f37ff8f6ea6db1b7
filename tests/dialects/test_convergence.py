"""A warp that is split between two copies of one collective instruction hangs."""

import pytest

import cute
from cute import Float16, Float32, Int32, arch
from cute.dialects.ir import raw
from cute.nvgpu import warp
from tests.helpers import compile_kernel, fake


def row():
    return cute.make_tensor(cute.utils.SmemAllocator().allocate_array(Float16, 8, 16), 8)


def pair(value):
    held = cute.make_rmem_tensor(2, Float16)
    held.fill(Float16(value))
    return held


def load_matrix(x):
    cute.copy(cute.make_copy_atom(warp.LdMatrix8x8x16bOp(), Float16), row(), pair(0))


def store_matrix(x):
    cute.copy(cute.make_copy_atom(warp.StMatrix8x8x16bOp(), Float16), pair(1), row())


def multiply(x):
    a, sums = cute.make_rmem_tensor(4, Float16), cute.make_rmem_tensor(4, Float32)
    a.fill(1)
    sums.fill(0)
    atom = cute.make_mma_atom(warp.MmaF16BF16Op(Float16, Float32, (16, 8, 8)))
    cute.gemm(atom, sums, a, pair(1), sums)


def upstream_assembly(x):
    raw.build(raw.upstream("dialects.llvm").inline_asm, None, [], "bar.sync 2;", "")


COLLECTIVES = {
    "ldmatrix": load_matrix,
    "stmatrix": store_matrix,
    "mma.sync": multiply,
    "redux.sync": lambda x: arch.warp_redux_sync(Int32(1), "add"),
    "setmaxnreg": lambda x: arch.setmaxregister_decrease(40),
    "bar.sync 1": lambda x: arch.inline_ptx("bar.sync 1, 32;"),
    "barrier.cluster.arrive.aligned": lambda x: arch.inline_ptx("barrier.cluster.arrive.aligned;"),
    "bar.sync 2": upstream_assembly,
    "bar.sync \t0": lambda x: arch.sync_threads(),
    "bar.warp.sync": lambda x: arch.sync_warp(),
    "bar.arrive": lambda x: arch.barrier_arrive(barrier_id=1, number_of_threads=64),
    "barrier.cluster.arrive;": lambda x: arch.cluster_arrive(),
    "barrier.cluster.wait": lambda x: arch.cluster_wait(),
    "wgmma.fence": lambda x: cute.nvgpu.warpgroup.fence(),
    "wgmma.commit_group": lambda x: cute.nvgpu.warpgroup.commit_group(),
    "wgmma.wait_group": lambda x: cute.nvgpu.warpgroup.wait_group(0),
}


def between_like_branches(together):
    def kernel(x):
        is_first = arch.thread_idx()[0] == 0
        if is_first:
            arch.nanosleep(sleep_time=1)
        together(x)
        if is_first:
            arch.nanosleep(sleep_time=2)

    return kernel


def in_a_loop_that_has_a_branch(together):
    def kernel(x):
        is_first = arch.thread_idx()[0] == 0
        for _ in cute.range(x[0], unroll=1):
            if is_first:
                arch.nanosleep(sleep_time=1)
            together(x)

    return kernel


def alone_after_two_sides(together):
    def kernel(x):
        if x[0] == 0:
            if arch.thread_idx()[0] == 0:
                arch.nanosleep(sleep_time=1)
            else:
                x[1] = 1
            together(x)
        else:
            arch.nanosleep(sleep_time=2)
        arch.nanosleep(sleep_time=3)
        x[2], x[3] = 2, x[1]

    return kernel


@pytest.mark.parametrize("instruction", COLLECTIVES)
@pytest.mark.parametrize(
    "shape", [between_like_branches, in_a_loop_that_has_a_branch, alone_after_two_sides]
)
def test_it_is_not_copied_into_the_sides_of_a_branch(shape, instruction):
    compiled = compile_kernel(shape(COLLECTIVES[instruction]), fake((4,), Int32))
    assert compiled.ptx.count(instruction) == 1
