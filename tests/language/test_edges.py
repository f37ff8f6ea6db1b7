"""Numbers, vectors and copies at the edges of what they take."""

import numpy as np
import pytest
import torch

import cute
from cute import arch
from cute.nvgpu import cpasync
from cute.runtime import from_dlpack
from tests.helpers import compile_kernel, fake, refused
from tests.language.case import launching
from tests.language.copy_cases import finish_stores, new_barrier


def on_host(body, *arguments):
    return cute.jit(body)(*(from_dlpack(x) if hasattr(x, "shape") else x for x in arguments))


def test_a_python_number_takes_the_other_operands_type():
    assert on_host(lambda x: arch.mul_hi(x, 0xD2511F53), cute.Uint32(0xDEADBEEF)) == 3069253336
    assert on_host(lambda x: arch.mul_wide(x, 3), cute.Uint32(2**31)) == 3 * 2**31


@pytest.mark.parametrize("function", [cute.absf, cute.floor, lambda x: arch.fmax(x, 1)])
def test_integers_stay_exact(function):
    assert on_host(lambda x: function(x), 2**24 + 1) == 2**24 + 1


@pytest.mark.parametrize(
    ("dtype", "start"), [(np.int8, cute.Int32(0)), (np.float16, cute.Float32(0))]
)
def test_a_reduction_is_as_wide_as_its_start(dtype, start):
    x = np.full(1024, 100, dtype)
    assert on_host(lambda x: x.load().reduce(cute.ReductionOp.ADD, start), x) == 102400


def test_a_vector_has_bounds_and_may_have_no_modes():
    x = np.arange(4, dtype=np.int32)
    assert on_host(lambda x, one, i: (x.load() + one.load())[i], x, np.array(5, np.int32), 3) == 8
    with refused(cute.RunTimeCheckError, "no element 7"):
        on_host(lambda x, i: x.load()[i], x, 7)


@pytest.mark.parametrize(
    "dtype", [cute.Float8E4M3FN, cute.Float8E5M2, cute.Float4E2M1FN, cute.Int4]
)
def test_small_scalars_pass_in_and_out(device, dtype):
    def store(x, value):
        x[0] = cute.Float32(value)

    assert on_host(lambda x: x, dtype(-3)) == -3
    compiled = cute.compile(
        launching(cute.kernel(store), 1), x := torch.zeros(1, device=device), dtype(1)
    )
    compiled(x, -3)
    assert compiled.cubin and x.item() == -3


@pytest.mark.parametrize("count", [0, 4, 60])
def test_a_bulk_copy_of_a_run_time_size(device, count):
    @cute.kernel
    def copy(src, dst, count):
        memory, barrier = cute.utils.SmemAllocator().allocate_tensor(cute.Int32, 64), new_barrier(1)
        src, shared, dst = (
            cute.make_tensor(x.iterator, cute.assume(count, 4)) for x in (src, memory, dst)
        )
        load, store = (
            cute.make_copy_atom(op, cute.Int32)
            for op in (cpasync.CopyBulkG2SOp(), cpasync.CopyBulkS2GOp())
        )
        arch.mbarrier_arrive_and_expect_tx(barrier, 4 * count)
        cute.copy(load, src, shared, mbar_ptr=barrier)
        arch.mbarrier_wait(barrier, 0)
        cute.copy(store, shared, dst)
        finish_stores()

    src, dst = (torch.full((64,), n, dtype=torch.int32, device=device) for n in (1, 0))
    launching(copy, 1)(from_dlpack(src, 16), from_dlpack(dst, 16), count)
    assert dst.tolist() == [1] * count + [0] * (64 - count)


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "phrase"),
    [
        (cpasync.CopyBulkS2GOp(), cute.Float32, (6,), "4 values"),
        (cpasync.CopyReduceBulkS2GOp(cute.ReductionOp.MAX), cute.Int32, (8,), "reduces Int32"),
    ],
)
def test_bad_bulk_copies(op, dtype, shape, phrase):
    def body(x):
        shared = cute.utils.SmemAllocator().allocate_tensor(cute.Float32, shape)
        cute.copy(cute.make_copy_atom(op, dtype), shared, x)

    with refused(cute.CuteError, phrase, at="cute.copy"):
        compile_kernel(body, fake(shape, cute.Float32))


def test_packed_matrices_are_copied_whatever_their_layouts():
    @cute.jit
    def copy(a, b, c):
        cute.autovec_copy(a, registers := cute.make_fragment_like(a))
        cute.autovec_copy(registers, cute.make_tensor(b.iterator, a.layout))
        cute.autovec_copy(b, c)

    a, b, c = (torch.arange(n, 32 + n).byte().reshape(4, 8) for n in range(3))
    copy(
        from_dlpack(a.view(torch.float4_e2m1fn_x2)),
        *(x.view(torch.float4_e2m1fn_x2) for x in (b, c)),
    )
    assert torch.equal(a, c)
