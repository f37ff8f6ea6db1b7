"""Arguments, and when a call compiles again."""

from __future__ import annotations

import gc
import math
import os
import threading
import weakref

import numpy as np
import pytest

import cute
from cute.runtime import from_dlpack
from tests.fake_gpu import OnGpu
from tests.helpers import refused

GAIN = 2


def gain():
    return GAIN


@cute.jit
def layout_of(x):
    return str(x.layout)


@cute.jit
def copy(src, dst):
    cute.autovec_copy(src, dst)


def test_what_each_wrapper_fixes():
    x = np.zeros((4, 6, 8), np.float32)
    assert layout_of(x) == "(?,?,?):(?{i64},?{i64},1)"
    assert layout_of(x.T) == "(?,?,?):(1,?{i64},?{i64})"
    assert layout_of(x[:, 0, ::2]) == "(?,?):(?{i64},?{i64})"
    assert layout_of(from_dlpack(x)) == "(4,6,8):(48,8,1)"
    assert (
        layout_of(from_dlpack(x, use_32bit_stride=True).mark_layout_dynamic(-1))
        == "(?,?,?):(?,?,1)"
    )
    compact = from_dlpack(x).mark_compact_shape_dynamic(1, divisibility=2)
    assert layout_of(compact) == "(4,?{div=2},8):(?{i64 div=16},8,1)"
    for shape in [(6, 1), (1, 1), (0, 3), ()]:
        assert from_dlpack(np.zeros(shape)).mark_layout_dynamic().layout is not None


def test_wrappers_refuse_what_is_untrue():
    x = np.zeros((4, 8), np.float32)
    with refused(cute.LayoutError, "stride 8"):
        from_dlpack(x).mark_layout_dynamic(leading_dim=0)
    with refused(cute.LayoutError, "not a multiple of 3"):
        from_dlpack(x).mark_compact_shape_dynamic(0, divisibility=3)
    with refused(cute.LayoutError, "not compact"):
        from_dlpack(x[:, :4]).mark_compact_shape_dynamic(0)
    with refused(cute.AlignmentError, "16-byte"):
        from_dlpack(x[0, 1:], assumed_align=16)
    with refused(cute.ArgumentError, "complex64"):
        from_dlpack(np.zeros(4, np.complex64))
    with refused(cute.ArgumentError, "`src` is on the CPU", "`dst` is on GPU 0"):
        copy(x, OnGpu(x))
    with refused(cute.ArgumentError, "no memory"):
        copy(*[cute.runtime.make_fake_compact_tensor(cute.Float32, (0,))] * 2)


@pytest.mark.parametrize("wrap", [np.asarray, from_dlpack], ids=["dynamic", "static"])
def test_copies_of_strided_reversed_and_unaligned_views(wrap):
    wide = np.arange(80, dtype=np.float32).reshape(4, 20)
    for view in (
        wide[:, :8].copy(),
        wide[:, :8],
        wide[:, 1:9],
        wide[::-1, 15::-2],
        wide[:1, :8],
        wide[:0],
    ):
        out = np.zeros(view.shape, np.float32)
        copy(wrap(view), wrap(out))
        np.testing.assert_array_equal(out, view)
    with refused(cute.LayoutError, "differ in shape", "(4,20):(20,1)", "(20,4):(1,20)"):
        copy(wrap(wide), wrap(wide.T))


def test_new_sizes_and_values_do_not_trace_again(capsys):
    @cute.jit
    def fill(x, value, power: cute.Constexpr[int] = 1):
        print("traced", power)
        x[0] = value**power

    for size, value, power in [(3, 2, 1), (5, 7, 1), (5, 7, 2), (9, 3, 2)]:
        x = np.zeros(size, np.int32)
        fill(x, power=power, value=value)
        assert x[0] == value**power
    assert capsys.readouterr().out == "traced 1\ntraced 2\n"


def test_a_changed_global_closure_or_attribute_is_seen(monkeypatch):
    class Settings:
        def __init__(self):
            self.offsets = [10]

    settings, factor = Settings(), 1

    @cute.jit
    def compute(n):
        return n * gain() * factor + settings.offsets[0]

    results = [compute(1)]
    monkeypatch.setitem(globals(), "GAIN", 5)
    results.append(compute(1))
    factor = 3
    results.append(compute(1))
    settings.offsets[0] = 20
    assert [*results, compute(1)] == [12, 15, 25, 35]


@pytest.mark.parametrize("read", [lambda: os.environ.get("GAIN", 1), lambda: os.getenv("GAIN", 1)])
def test_a_changed_environment_is_seen(read, monkeypatch):
    monkeypatch.delenv("GAIN", raising=False)
    compute = cute.jit(lambda n: n * int(read()))
    results = [compute(2), compute(2)]
    for gain in "343":
        monkeypatch.setenv("GAIN", gain)
        results.append(compute(2))
    assert results == [2, 2, 6, 8, 6]


def test_a_compiled_function_takes_keywords_defaults_tuples_and_none():
    @cute.jit
    def compute(pair, scale: cute.Constexpr, bias=None, shift: cute.Int64 = 1):
        return (pair[0][0] + pair[1]) * scale + shift

    x = np.array([4], np.int32)
    compiled = cute.compile(compute, (x, 1), 10)
    assert compiled((x, 2)) == 61
    assert compiled((x, 2), None, 1 << 40) == 60 + (1 << 40)
    assert compiled(shift=5, pair=(x, 0), scale=10) == 45
    with refused(cute.ArgumentError, "`scale` was compiled as", "11"):
        compiled((x, 2), scale=11)
    with refused(cute.ArgumentError, "`pair`", "2 items"):
        compiled((x,))
    with refused(cute.ArgumentError, "missing"):
        compiled()
    with refused(cute.ArgumentError, "`shift` is annotated Int64", "1.5"):
        compute((x, 1), 10, shift=1.5)


@pytest.mark.slow
def test_threads_may_make_the_first_call_together():
    @cute.jit
    def fill(x, value):
        for i in range(cute.size(x)):
            x[i] = value

    arrays = np.zeros((8, 100), np.int32)
    threads = [threading.Thread(target=fill, args=(row, i)) for i, row in enumerate(arrays)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (arrays == np.arange(8)[:, None]).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_compile():
    assert cute.jit(lambda n: n + 1)(1) == 2
    if (child := os.fork()) == 0:
        os._exit(cute.jit(lambda n: n + 2)(40))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42


def test_compiling_keeps_no_array_alive():
    x = np.zeros(4)
    compiled, alive = cute.compile(layout_of, x), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None and compiled(np.zeros(2)) == "(?):(1)"


@pytest.mark.parametrize("base", [list, tuple])
def test_a_sequence_of_another_class_keeps_its_attributes(base):
    given = type("Scaled", (base,), {"scale": 1})([3])
    given.scale = 5
    assert cute.jit(lambda x: x[0] * x.scale)(given) == 15


def test_host_code_stays_inside_its_arrays():
    @cute.jit
    def move(x, source, target):
        value = x[source]
        x[target] = value

    move(x := np.arange(6)[4:0:-1], 0, 3)
    assert x.tolist() == [4, 3, 2, 4]
    for source in (-1, 4, 10**9):
        with refused(cute.MemoryAccessError, "8 bytes", at="x[source]"):
            move(x, source, 0)
    with refused(cute.MemoryAccessError, at="x[target]"):
        move(x, 0, 4)
    with refused(cute.MemoryAccessError, at="x[source]"):
        move(x[:0], 0, 0)
    clear = cute.jit(lambda x, row: x[row, None].fill(0))
    clear(rows := from_dlpack(np.ones((2, 4))), 1)
    with refused(cute.MemoryAccessError, "32 bytes", at="fill(0)"):
        clear(rows, 2)


def test_no_run_time_arguments():
    assert cute.jit(lambda: cute.Int32(6) * 7)() == 42


def test_an_object_that_changes_itself_is_traced_again():
    class Ticket:
        number = 0

        @cute.jit
        def take(self, n):
            self.number += 1
            return n + self.number

    ticket = Ticket()
    assert [ticket.take(10) for _ in range(3)] == [11, 12, 13]


def test_globals_of_special_methods_and_signed_zeros_are_seen(monkeypatch):
    class Table:
        def __getitem__(self, index):
            return GAIN + index

    @cute.jit
    def compute(n, table, zero: cute.Constexpr):
        return (n + table[1]) * math.copysign(1, zero)

    table = Table()
    results = [compute(1, table, np.float32(0)), compute(1, table, np.float32(-0.0))]
    monkeypatch.setitem(globals(), "GAIN", 5)
    assert [*results, compute(1, table, np.float32(0))] == [4, -4, 7]


def test_optional_annotations_and_edge_scalars():
    @cute.jit
    def double(n: cute.Int64 | None, flag=False):
        return n * 2 + flag

    @cute.jit
    def invert(n: cute.Uint64):
        return ~n

    assert double(2**30, np.True_) == 2**31 + 1
    assert invert(1) == 2**64 - 2
    assert [invert(2**64 - 2), invert(np.uint64(2**63))] == [1, 2**63 - 1]
    low_bit = cute.compile(cute.jit(lambda seed: seed & 1 == 1), cute.Uint64(0))
    assert [low_bit(seed) for seed in (2, 2**63 + 1, np.uint64(2**64 - 1))] == [False, True, True]
    with refused(cute.ArgumentError, "does not fit in Uint64"):
        cute.compile(invert, 1)(-1)


@pytest.mark.parametrize("dtype", [cute.Int8, cute.Uint8, cute.Int32, cute.Uint32, cute.Int64])
def test_floats_saturate_to_integers(dtype):
    convert = cute.compile(cute.jit(lambda x: x.to(dtype)), 0.0)
    low, high = dtype.limits.low, dtype.limits.high
    for x, expected in [(1e30, high), (-math.inf, low), (math.nan, 0), (3.9, 3)]:
        assert convert(x) == dtype(x).value == expected


def test_what_cannot_be_traced_is_refused():
    def generator():
        yield

    with refused(cute.ArgumentError, "generator"):
        cute.jit(generator)
    compiled = cute.compile(cute.jit(lambda n: n), 1)
    with refused(cute.TraceError, "while a function is traced"):
        cute.jit(lambda n: compiled(1))(1)
