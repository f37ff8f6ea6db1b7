"""CuTe DSL's API in kernels. test_run.py runs this with the alias, on the CPU."""

import math
from functools import partial

import cutlass
import numpy as np
import pytest
from cutlass import Float32, cute
from cutlass import cutlass_dsl as dsl
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, vector
from cutlass.cute.nvgpu import tcgen05

from tests import helpers
from tests.helpers import fake, refused

compile_kernel = partial(helpers.compile_kernel, decorator=cute.kernel)


def run(body, x, threads=1):
    kernel = cute.kernel(body)

    @cute.jit
    def host(x):
        kernel(x).launch(block=threads)

    with cute.testing.checked():
        host(x := np.array(x, np.float32))
    return x.tolist()


def test_an_unsupported_name_imports_and_fails_on_use():
    assert not hasattr(cutlass.utils, "nothing") and not isinstance(1, tcgen05.SM103MmaMXF4Op)
    with refused(cute.TraceError, "cutlass.cute.nvgpu.tcgen05.SM103MmaMXF4Op"):
        tcgen05.SM103MmaMXF4Op((128, 128, 96))


def test_users_ops_and_generated_control_flow():
    @dsl.dsl_user_op
    def twice(value, *, loc=None, ip=None):
        pair = vector.from_elements(ir.VectorType.get([2], dsl.T.f32()), [value.ir_value()] * 2)
        both = cute.TensorSSA(pair, 2, Float32)
        return Float32(arith.addf(both[0].ir_value(), both[1].ir_value(), loc=loc, ip=ip))

    def grown(value, is_first):
        for _, carried, total in dsl.for_generate(0, 3, 1, [value]):  # noqa: B007
            dsl.yield_out([carried + 1])
        loop = dsl.while_generate([total], lambda now: now < 100)
        with loop as (now,):
            dsl.yield_out([twice(now)])
        return dsl.if_generate(is_first, lambda: loop.results[0], lambda: total, None, [Float32])

    def body(x):
        thread = cute.arch.thread_idx(loc=None, ip=None)[0]
        x[thread] = grown(x[thread], thread == 0)

    assert run(body, [1, 2], threads=2) == [128, 5]


def test_inline_assembly_with_tied_and_constant_operands_and_several_results():
    def body(x):
        pair = llvm.inline_asm(
            llvm.StructType.get_literal([dsl.T.f32(), dsl.T.i32()]),
            [x[0].ir_value(), x.iterator.llvm_ptr, cutlass.Int32(4).ir_value()],
            "ex2.approx.ftz.f32 $0, $0; ld.global.b32 ${1}, [$3+$4]; // mine",
            "=f,=&r,0,l,n,~{memory}",
        )
        x[0] = llvm.extractvalue(dsl.T.f32(), pair, [0])
        x[1] = cutlass.Int32(llvm.extractvalue(dsl.T.i32(), pair, [1])) >> 23

    compiled = compile_kernel(body, fake((2,), Float32))
    assert "// mine" in compiled.ptx and compiled.cubin
    assert run(body, [3, 1]) == [8, 127]


def test_a_structs_scalar_has_a_pointer_which_reads_nothing():
    @cute.struct
    class Storage:
        flag: cutlass.Int8
        value: Float32

    def body(x):
        storage = cutlass.utils.SmemAllocator().allocate(Storage)
        pointer = storage.value.ptr
        if cute.arch.thread_idx()[0] == 0:
            pointer.store(x[0] * 2)
        cute.arch.sync_threads()
        if cute.arch.thread_idx()[0] == 33:
            x[0], x[1] = storage.value, pointer.load() + 1

    assert run(body, [2, 0], threads=64) == [4, 5]


def test_float_extremes_take_one_instruction_and_keep_nan():
    def body(x):
        for i in cutlass.range(1, vectorize=True, prefetch_stages=2):
            x[i], x[2] = cutlass.max(x[i], x[1], 0.5), cutlass.min(x[1], x[2])

    most, _, least = run(body, [1, 2, math.nan])
    assert most == 2 and math.isnan(least)
    assert "max.NaN.f32" in compile_kernel(body, fake((3,), Float32)).ptx


@pytest.mark.parametrize(
    ("shape", "stride", "run_length"),
    [(8, 1, 8), (8, 2, 1), ((4, 6), (6, 1), 24), ((8, 3), (1, 12), 4), ((8, 3), (1, 0), 8)],
)
def test_max_alignment(shape, stride, run_length):
    assert cute.make_layout(shape, stride=stride).max_alignment == run_length


def test_a_kernel_takes_a_prefix():
    kernel = cute.kernel(lambda: None)
    kernel.set_name_prefix("mine", keep_mangled_name=False)

    @cute.jit
    def host():
        kernel().launch()

    assert ".entry mine" in cute.compile(host).ptx


def test_an_unsupported_name_is_not_compared_with_a_number():
    assert cutlass.Float8E4M3B11FNUZ not in (Float32, None)
    with refused(cute.TraceError, "Float8E4M3B11FNUZ.width"):
        assert cutlass.Float8E4M3B11FNUZ.width != 8


def test_a_name_imports_from_its_packages_modules():
    from cutlass.cute.nvgpu.warpgroup.mma import MmaI8Op
    from cutlass.utils.layout import LayoutEnum

    assert LayoutEnum is cutlass.utils.LayoutEnum
    MmaI8Op(cutlass.Int8, cutlass.Uint8, cutlass.Int32, (64, 8, 32))


def test_an_atomic_takes_an_llvm_pointer_as_the_type_of_its_value():
    def body(x):
        x[1] = cute.arch.atomic_add(x.iterator.llvm_ptr, Float32(2), sem="relaxed", scope="gpu")
        cute.arch.atomic_or((x.iterator + 2).llvm_ptr, val=cutlass.Uint32(1 << 31))

    assert run(body, [1, 0, 5]) == [3, 1, -5]
