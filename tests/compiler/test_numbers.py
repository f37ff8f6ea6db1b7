"""Constants, run-time scalars and vectors must all compute what NumPy does."""

import operator
from itertools import product

import numpy as np
import pytest

import cute
from cute.runtime import from_dlpack
from tests.helpers import refused

COMMON = ["add", "sub", "mul", "floordiv", "mod", "lt", "ge", "eq", "ne"]
INTEGER = [*COMMON, "and_", "or_", "xor", "lshift", "rshift"]
TYPES = ["Int8", "Uint8", "Int32", "Uint32", "Int64", "Uint64", "Float32", "Float64"]


def samples(dtype):
    if dtype.kind == "f":
        return np.array([-9.5, -4, -0.25, 0.1, 1, 4, 9, 1000], dtype)
    limits = np.iinfo(dtype)
    ordinary = np.array([-9, -4, -1, 1, 3, 4, 9, 70]).astype(dtype)
    return np.concatenate([ordinary, np.array([limits.min or 2, limits.max], dtype)])


@pytest.mark.parametrize("name", TYPES)
def test_operators(name):
    dtype, scalar = np.dtype(name.lower()), getattr(cute, name)
    operators = [
        getattr(operator, n) for n in ([*COMMON, "truediv"] if dtype.kind == "f" else INTEGER)
    ]
    a, b = map(np.array, zip(*product(samples(dtype), repeat=2), strict=True))
    with np.errstate(all="ignore"):
        expected = np.array([apply(a, b).astype(dtype) for apply in operators])

    @cute.jit
    def scalars(a, b, out):
        for i in range(cute.size(a)):
            for row, apply in enumerate(operators):
                out[row, i] = apply(a[i], b[i])

    @cute.jit
    def vectors(a, b, out):
        for tile in range(cute.size(a) // 4):
            x, y = (cute.local_tile(each, 4, tile).load() for each in (a, b))
            for row, apply in enumerate(operators):
                cute.local_tile(out[row, None], 4, tile).store(apply(x, y).to(scalar))

    for function in (scalars, vectors):
        out = np.zeros_like(expected)
        function(a, b, out)
        np.testing.assert_array_equal(out, expected)
    folded = [
        [scalar(apply(scalar(x), scalar(y))).value for x, y in zip(a, b, strict=True)]
        for apply in operators
    ]
    np.testing.assert_array_equal(np.array(folded, dtype), expected)


def test_division_by_constants_floors_and_uses_shifts():
    @cute.jit
    def divide(n):
        return n // 8 * 1000 + n % 8 * 100 + n // -3 * 10 + n % 5

    assert all(divide(n) == divide.__wrapped__(n) for n in range(-20, 20))
    assert "arith.div" not in cute.compile(cute.jit(lambda n: n // 8 + n % 16), 1).mlir


def test_half_precision():
    torch = pytest.importorskip("torch")

    @cute.jit
    def compute(x, out):
        out.store(x.load() * 1.5 + 2.25)
        return x[0] < x[1]

    for dtype in (torch.float16, torch.bfloat16):
        x = torch.tensor([-3, -1, 0.1, 1000], dtype=dtype)
        out = torch.zeros_like(x)
        assert compute(from_dlpack(x), from_dlpack(out)) is True
        assert torch.equal(out, x * 1.5 + 2.25)
    for value in (0.1, 1e-7, 65519.0, 65520.0, -1e38, 3.0039):
        assert cute.Float16(value).value == torch.tensor(value).half().item()
        assert cute.BFloat16(value).value == torch.tensor(value).bfloat16().item()


def test_a_16_bit_floor_division_rounds_once():
    @cute.jit
    def divide(x):
        x.store(x.load() // 0.001)

    x = np.array([2.25, -5, 0.5, -0.0], np.float16)
    expected = x // 0.001
    divide(from_dlpack(x))
    np.testing.assert_array_equal(x, expected)


def test_promotion():
    i8, u8, i32, u32, f16, bf16 = (
        dtype(1)
        for dtype in (cute.Int8, cute.Uint8, cute.Int32, cute.Uint32, cute.Float16, cute.BFloat16)
    )
    results = [i8 + 1, i8 + u8, i32 + u32, i32 + f16, f16 + bf16, i32 / 2, i32 * 0.5, (i8 < 2) + 1]
    names = "Int8 Int16 Int64 Float16 Float32 Float32 Float32 Int32"
    assert [str(type(result)) for result in results] == names.split()
    with refused(cute.TraceError, "300 does not fit in Int8"):
        i8 + 300


@pytest.mark.parametrize(
    "name",
    ["Float4E2M1FN", "Float8E4M3FN", "Float8E5M2", "Float16", "BFloat16", "Float32", "Float64"],
)
def test_constants_and_run_time_values_have_the_same_bits(name):
    dtype = getattr(cute, name)
    unsigned = getattr(cute, f"Uint{dtype.width}")

    @cute.jit
    def read(patterns, values):
        for i in range(cute.size(patterns)):
            values[i] = cute.Float64(unsigned(patterns[i]).bitcast(dtype))

    patterns = np.arange(4096) << max(dtype.width - 12, 0) | np.arange(4096) % 2
    read(patterns, values := np.zeros(4096))
    for pattern, value in list(zip(patterns.tolist(), values.tolist(), strict=True))[
        :: 7 if dtype.width > 8 else 1
    ]:
        constant = unsigned(pattern).bitcast(dtype)
        assert repr(float(constant)) == repr(value)
        assert value != value or constant.bitcast(unsigned) == unsigned(pattern)
