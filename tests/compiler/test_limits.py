"""What is too large or too deep is refused soon, and what is just within the limits works."""

import resource
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

import cute
from cute.core.notation import parse
from cute.dialects.ir import limits
from tests.fuzz.invalid_inputs import nested
from tests.fuzz.semantics import run_cell
from tests.helpers import compile_kernel, fake, refused


def written_out(*lines):
    source = "def f(n):\n" + "".join(f"    {line}\n" for line in lines)
    return cute.jit(run_cell(source, "<written out>", {"__name__": __name__})["f"])


@pytest.mark.parametrize("word", ["if", "elif"])
def test_a_chain_of_exits_may_be_as_long_as_the_limit(word):
    def chain(length):
        cases = (f"{word if k else 'if'} n == {k}: return {k * k}" for k in range(length))
        return written_out(*cases, "return -1")

    longest = chain(limits.MAX_NESTING)
    assert [longest(n) for n in (0, 127, 128)] == [0, 127**2, -1]
    with pytest.raises(cute.TraceError, match="nested over 128 deep"):
        chain(limits.MAX_NESTING + 1)(0)
    with pytest.raises(cute.TraceError, match="nested too deeply"):
        chain(900)(0)


@cute.jit
def loops(n, depth: cute.Constexpr):
    if depth == 0:
        return n
    total = 0
    for _ in range(n):
        total += loops(n, depth - 1) + 1
    return total


def test_loops_may_be_as_deep_as_the_limit():
    assert loops(1, limits.MAX_LOOP_NESTING) == 33
    with refused(cute.TraceError, "loops are nested over 32 deep", at="range(n)"):
        loops(1, limits.MAX_LOOP_NESTING + 1)


def test_an_error_inside_many_constant_loops_is_soon_reported():
    headers = [f"{' ' * depth}for i{depth} in range(2):" for depth in range(19)]
    with pytest.raises(KeyError, match="missing"):
        written_out(*headers, f"{' ' * 19}n += {{}}['missing']")(0)


@cute.jit
def on_a_run_time_value(n):
    return on_a_run_time_value(n - 1) + 1 if n > 0 else 0


@cute.jit
def without_end(n):
    return without_end(n)


@cute.jit
def too_many_iterations(n):
    for _ in cute.range_constexpr(10**9):
        n += 1


@cute.jit
def endless_while(n):
    while True:
        pass


@cute.jit
def endless_for(n):
    for _ in count():
        pass


@cute.jit
def too_many_operations(n):
    for _ in cute.range_constexpr(1000):
        for _ in cute.range_constexpr(1000):
            n *= n


@cute.jit
def too_many_calls(n):
    def fibonacci(k):
        return k if k < 2 else fibonacci(k - 1) + fibonacci(k - 2)

    return fibonacci(80)


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (on_a_run_time_value, "nested"),
        (without_end, "nested too deeply"),
        (too_many_iterations, "over 65,536 iterations"),
        (endless_while, "over 65,536 times"),
        (endless_for, "over 500,000 branches and iterations"),
        (too_many_operations, "over 100,000 operations"),
        (too_many_calls, "over 500,000 branches and iterations"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_function_that_would_not_end_is_refused(function, phrase):
    with refused(cute.TraceError, phrase):
        function(1)


def test_the_ops_that_lowering_expands_count_too(monkeypatch):
    def copy(src, dst):
        cute.basic_copy(src, dst)

    monkeypatch.setattr(limits, "MAX_LOWERED_OPERATIONS", 1000)
    compiled = compile_kernel(copy, *[fake((2000,))] * 2)
    with refused(cute.TraceError, "over 1,000 operations", at="basic_copy"):
        _ = compiled.ptx


def test_an_argument_may_be_a_large_object_graph():
    web = [SimpleNamespace(gain=3) for _ in range(30)]
    for each in web:
        each.neighbours = list(web)

    def scale(x, node):
        x[0] *= node.neighbours[7].gain

    x = np.ones(1, np.int32)
    compile_kernel(scale, x, web[0], block=1)(x, web[0])
    assert x[0] == 3


def test_tuples_may_be_as_deep_as_the_limit():
    deepest = cute.make_layout(nested(64))
    assert parse(str(deepest)) == deepest and cute.size(deepest) == 1
    endless = []
    endless.append(endless)
    for shape in (nested(65), nested(5000), endless):
        with refused(cute.LayoutError, "nested over 64 deep"):
            cute.make_layout(shape)
    with refused(cute.LayoutError, "nested over 64 deep"):
        parse("(" * 65 + "1" + ")" * 65)


def test_a_layout_may_be_as_long_as_the_limit():
    assert parse("8:1".ljust(16_384)) == cute.make_layout(8)
    with refused(cute.LayoutError, "over 16,384 characters"):
        parse("8:1".ljust(16_385))


def test_calls_map_no_memory_at_any_depth_of_a_trace():
    def descend(depth):
        for _ in range(20):
            (lambda: None)()
        return depth and descend(depth - 1)

    def faults():
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt

    counts = []

    def host():
        for _ in range(20):
            before = faults()
            descend(500)
            counts.append(faults() - before)

    cute.compile(cute.jit(host))
    assert min(counts) == 0
