"""In host code, a loop's index and the Python ints that a loop changes never wrap."""

import numpy as np
import pytest

import cute
from tests.helpers import refused


def constant_bounds(x, n):
    total = 0
    for i in range(100_000):
        total += i
    return total


def squares(x, n):
    total = 0
    for i in reversed(range(n)):
        total -= i * i + abs(-i) ** 2 + i * np.int64(2**20)
    return total


def arguments_and_extents(x, n: int):
    a = b = c = d = 0
    for i in range(n):
        a += n
        b += x.shape[0]
        c += cute.ceil_div(x.shape[0], 2)
        d += (x[i] > 0) * 2**20
    return a + b + c + d


def under_a_branch(x, n):
    totals = {"odd": 0}
    for i in range(n):
        if i % 2:
            totals["odd"] += 2**20
        if i > 90_000:
            break
    return totals["odd"]


def modular_hash(x, n):
    h = 7
    for i in range(n):
        h = (h * 1_000_003 + (i << 20)) % 1_000_000_007
    return h


def collatz_peak(x, n):
    n, peak = n + 59_487, 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        peak = max(peak, n)
    return peak


def generator_expression(x, n):
    return sum(i * 3 for i in range(n)) / n


def typed_values_still_wrap(x, n):
    h = 0
    for i in range(40):
        h = h * 31 + x[i] + i
    return h


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    "function",
    [
        constant_bounds,
        squares,
        arguments_and_extents,
        under_a_branch,
        modular_hash,
        collatz_peak,
        generator_expression,
        typed_values_still_wrap,
    ],
)
def test_gives_what_python_gives(function):
    x = np.ones(100_000, np.int32)
    assert cute.jit(function)(x, len(x)) == function(x, len(x))


@pytest.mark.parametrize(
    ("step", "most"),
    [
        (lambda k: k + k, 62),
        (lambda k: k - 2**62, 2),
        (lambda k: k * -3, 39),
        (lambda k: k << 9, 6),
        (lambda k: (k + 1) ** 2, 5),
    ],
)
def test_an_overflow_of_64_bits_is_an_error(step, most):
    def repeated(n):
        k = 1
        for _ in range(n):
            k = step(k)
        return k

    traced = cute.jit(repeated)
    assert traced(most) == repeated(most)
    with pytest.raises(cute.RunTimeCheckError, match="does not fit in 64 bits"):
        traced(most + 1)


def test_a_conversion_opts_into_wrapping():
    @cute.jit
    def function(n):
        total = cute.Int32(0)
        for i in range(n):
            total += cute.Int32(i) * 2**30
        return total

    assert function(3) == -(2**30)


def test_a_kernel_gets_an_int32_that_is_known_to_fit():
    @cute.kernel
    def store(x, value):
        assert type(value) is cute.Int32
        x[0] = value

    @cute.jit
    def function(x, n):
        total = 0
        for i in range(n):
            total += i
        store(x, total).launch()

    x = np.zeros(1, np.int64)
    function(x, 1000)
    assert x[0] == 499_500
    with refused(cute.RunTimeCheckError, "4999950000", "Int32"):
        function(x, 100_000)


def test_beside_an_int32_it_must_fit_as_in_numpy(capfd):
    @cute.jit
    def function(x, n):
        total = 0
        for i in range(n):
            total += i
        cute.printf("%d {}", total, total)
        x.store(x.load() + total)
        return x[0] + total + 0 * (100 // cute.FastDivmodDivisor(total))

    x = cute.runtime.from_dlpack(np.zeros(2, np.int32))
    assert function(x, 4) == 12
    assert capfd.readouterr().out == "6 6\n"
    with refused(cute.RunTimeCheckError, "4999950000"):
        function(x, 100_000)
