"""The alias's meaning is confined to functions that its own decorators mark."""

import cutlass
import numpy as np
import pytest

import cute
from cute import Int32


def widen(x):
    return Int32(x) + 2**40


def truth(x):
    return Int32(bool(cute.make_rmem_tensor(1, Int32)))


def location(x):
    return x.to(Int32, loc=None, ip=None)


def attribute(x):
    return x.ir_value()


def past_the_end(x):
    cute.make_rmem_tensor(1, Int32)[1]
    return x


def loop_hint(x):
    cute.range(4, vectorize=True)
    return x


def calling(jit, helper):
    @jit
    def function(x: Int32):
        return helper(x)

    return function


@pytest.mark.parametrize(
    ("helper", "expected"),
    [
        (widen, 2**40 + 3),
        (truth, 1),
        (location, 3),
        (attribute, 3),
        (past_the_end, 3),
        (loop_hint, 3),
    ],
)
def test_the_innermost_decorator_decides(helper, expected):
    native, aliased = calling(cute.jit, helper), calling(cutlass.cute.jit, helper)
    assert aliased(3) == calling(cute.jit, aliased)(3) == expected
    assert calling(cute.jit, cutlass.dsl_user_op(helper))(3) == expected
    for function in (native, calling(cutlass.cute.jit, native)):
        with pytest.raises((cute.CuteError, TypeError, AttributeError)):
            function(3)


def test_a_native_kernel_that_an_aliased_function_launches_is_native():
    @cute.kernel
    def kernel(x):
        widen(x)

    @cutlass.cute.jit
    def host(x: Int32):
        kernel(x).launch()

    with pytest.raises(cute.TraceError, match="does not fit in Int32"):
        host(3)


def test_code_outside_any_trace_keeps_the_native_members():
    array = np.zeros((4, 2), np.int32)
    native = cute.runtime.from_dlpack(array).mark_layout_dynamic()
    aliased = cutlass.cute.runtime.from_dlpack(array).mark_layout_dynamic()
    assert native.shape == native.layout.shape != aliased.shape == (4, 2)
    aliased.element_type = cute.Float32
    assert aliased.element_type is cute.Float32
    viewed = aliased.array
    aliased.element_type = cute.Float32
    assert aliased.array is viewed
    with pytest.raises(AttributeError, match="cannot be changed"):
        native.element_type = cute.Float32


def test_a_librarys_patch_of_tensors_is_confined_too(monkeypatch):
    kind, store = cutlass.cute.tensor._Tensor, cute.Tensor.__setitem__
    monkeypatch.setattr(cute.Tensor, "__setitem__", store)  # To have it restored.
    monkeypatch.setattr(kind, "__setitem__", lambda x, at, value: store(x, at, 2 * value))

    def stored(x):
        (held := cute.make_rmem_tensor(1, Int32))[0] = x
        assert isinstance(held, kind)
        return held[0]

    assert [calling(jit, stored)(3) for jit in (cute.jit, cutlass.cute.jit)] == [3, 6]
