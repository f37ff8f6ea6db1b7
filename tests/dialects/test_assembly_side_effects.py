"""What LLVM must not do to inline assembly, as seen in the PTX. The CPU runs none of that."""

import re

import pytest

import cute
from cute import Float16, Float32, Int32, arch
from cute.dialects.ir import raw
from cute.nvgpu import warp
from tests.helpers import compile_kernel, fake


def row():
    return cute.make_tensor(cute.utils.SmemAllocator().allocate_array(Float16, 8, 16), 8)


def pair(value):
    fragment = cute.make_rmem_tensor(2, Float16)
    fragment.fill(Float16(value))
    return fragment


def load_matrix(x):
    cute.copy(cute.make_copy_atom(warp.LdMatrix8x8x16bOp(), Float16), row(), pair(0))


def store_matrix(x):
    cute.copy(cute.make_copy_atom(warp.StMatrix8x8x16bOp(), Float16), pair(1), row())


def multiply(x):
    a, acc = cute.make_rmem_tensor(4, Float16), cute.make_rmem_tensor(4, Float32)
    a.fill(1)
    acc.fill(0)
    atom = cute.make_mma_atom(warp.MmaF16BF16Op(Float16, Float32, (16, 8, 8)))
    cute.gemm(atom, acc, a, pair(1), acc)


def upstream_assembly(x):
    raw.build(raw.upstream("dialects.llvm").inline_asm, None, [], "bar.sync 2;", "")


def upstream_ptx(x):
    raw.build(raw.upstream("dialects.nvvm").inline_ptx, [], [], [], "bar.sync 3;")


def upstream_arrival(x):
    raw.build(raw.upstream("dialects.nvvm").barrier_arrive, Int32(64), barrier_id=Int32(4))


COLLECTIVES = {
    "ldmatrix": load_matrix,
    "stmatrix": store_matrix,
    "mma.sync": multiply,
    "redux.sync": lambda x: arch.warp_redux_sync(Int32(1), "add"),
    "setmaxnreg": lambda x: arch.setmaxregister_decrease(40),
    "bar.sync 1": lambda x: arch.inline_ptx("bar.sync 1, 32;"),
    "barrier.cluster.arrive.aligned": lambda x: arch.inline_ptx("barrier.cluster.arrive.aligned;"),
    "bar.sync 2": upstream_assembly,
    "bar.sync 3": upstream_ptx,
    "bar.arrive 4": upstream_arrival,
    "bar.sync \t0": lambda x: arch.sync_threads(),
    "bar.warp.sync": lambda x: arch.sync_warp(),
    "bar.arrive": lambda x: arch.barrier_arrive(barrier_id=1, number_of_threads=64),
    "barrier.cluster.arrive;": lambda x: arch.cluster_arrive(),
    "barrier.cluster.wait": lambda x: arch.cluster_wait(),
    "wgmma.fence": lambda x: cute.nvgpu.warpgroup.fence(),
    "wgmma.commit_group": lambda x: cute.nvgpu.warpgroup.commit_group(),
    "wgmma.wait_group": lambda x: cute.nvgpu.warpgroup.wait_group(0),
}


def between_identical_branches(together):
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
    "shape", [between_identical_branches, in_a_loop_that_has_a_branch, alone_after_two_sides]
)
def test_it_is_not_copied_into_the_sides_of_a_branch(shape, instruction):
    compiled = compile_kernel(shape(COLLECTIVES[instruction]), fake((4,), Int32))
    assert compiled.ptx.count(instruction) == 1


def test_it_is_not_copied_after_a_branch_that_llvm_inlines(tmp_path):
    (source := tmp_path / "nap.ll").write_text("""
        define void @nap_if_zero(i32 %number) {
            %is_zero = icmp eq i32 %number, 0
            br i1 %is_zero, label %nap, label %end
        nap:
            call void @llvm.nvvm.nanosleep(i32 1)
            br label %end
        end:
            ret void
        }""")
    nap_if_zero = cute.ffi(name="nap_if_zero", params_types=[Int32], source=str(source))

    def kernel(x):
        store_matrix(x)
        nap_if_zero(thread := arch.thread_idx()[0])
        load_matrix(x)
        if thread == 0:
            arch.nanosleep(sleep_time=2)

    assert compile_kernel(kernel, fake((4,), Int32)).ptx.count("ldmatrix") == 1


@pytest.mark.parametrize("barrier", [upstream_assembly, upstream_ptx, upstream_arrival])
def test_a_load_stays_before_a_users_barrier(barrier):
    def kernel(x):
        value = x[0]
        barrier(x)
        if arch.thread_idx()[0] == 3:
            x[1] = value

    ptx = compile_kernel(kernel, fake((4,), Int32)).ptx
    assert ptx.index("ld.global") < ptx.index("bar.")


def untied(value):
    text = "add.s32 {$w0}, {$r0}, 1; mul.lo.s32 {$w0}, {$w0}, {$r0};"
    return arch.inline_ptx(text, write_only_types=[Int32], read_only_args=[value])


def tied(value):
    text, assembly = "add.s32 $0, $0, 1; mul.lo.s32 $0, $0, $2;", raw.upstream("dialects.llvm")
    return raw.build(assembly.inline_asm, raw.mlir_type(Int32), [value, value], text, "=r,0,r")


@pytest.mark.parametrize("step", [untied, tied])
def test_a_result_does_not_overwrite_an_input_that_is_read_later(step):
    def kernel(x):
        value = x[0]
        for _ in cute.range(x[1], unroll=1):
            value = step(value)
        x[2] = value

    ptx = compile_kernel(kernel, fake((4,), Int32)).ptx
    ((result, given),) = re.findall(r"mul\.lo\.s32 (%r\d+), %r\d+, (%r\d+);", ptx)
    assert result != given


def test_a_store_that_declares_no_effects_is_kept():
    def kernel(x):
        assembly, address = raw.upstream("dialects.llvm").inline_asm, x.iterator.toint()
        raw.build(assembly, None, [address], "st.global.b32 [$0], 7;", "l")

    assert "st.global.b32" in compile_kernel(kernel, fake((4,), Int32)).ptx
