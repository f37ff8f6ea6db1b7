"""Inputs on which a kernel language easily goes wrong, each with others of its kind."""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import sys
import typing
from itertools import product

import pytest
import torch
import tvm_ffi.libinfo

import cute
from cute import Constexpr as Known
from cute import arch, utils
from cute.core.notation import parse as L
from cute.runtime import from_dlpack
from tests.core.random_layouts import values
from tests.fuzz.semantics import run_cell
from tests.helpers import compile_kernel, refused
from tests.language.case import aligned, launching


def per_thread(body, rows, device, *more, dtype=torch.int32):
    """``body(*row, *more)`` for each of `rows`, computed by one thread each."""
    traced = cute.jit(body)

    @cute.kernel
    def kernel(inputs, out, *rest):
        i = arch.thread_idx()[0]
        out[i] = traced(*(inputs[i, j] for j in range(len(rows[0]))), *rest)

    inputs = torch.tensor(rows, dtype=torch.int32, device=device)
    out = torch.full((len(rows),), -1, dtype=dtype, device=device)
    launching(kernel, len(rows))(inputs, out, *more)
    return out.tolist()


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("(4,3):(1,10)", "6:1"), ("(4,3):(1,10)", "(2,3):(1,2)"), ("(3,4):(1,10)", "3:2")],
)
def test_a_composition_is_never_cut_short(outer, inner):
    with refused(cute.LayoutError, outer, "no layout"):
        cute.composition(L(outer), L(inner))


@pytest.mark.parametrize(
    ("layout", "tiler", "expected"),
    [
        ("(10,6):(6,1)", (4, 3), "((4,3),(3,2)):((6,1),(24,3))"),
        ("(10,7):(1,10)", (4, 4), "((4,4),(3,2)):((1,10),(4,40))"),
    ],
)
def test_a_ragged_last_tile_rounds_up(layout, tiler, expected):
    assert cute.zipped_divide(L(layout), tiler) == L(expected)


def test_a_skipped_mode_stays_whole_wherever_it_is():
    layout = L("((2,5),6,3):((5,1),10,60)")
    tiles = cute.zipped_divide(layout, (None, 3, None))
    assert values(tiles[0]) == [0, 10, 20] and tiles[1] == L("((2,5),2,3):((5,1),30,60)")


def test_the_inverse_of_a_run_time_layout(device):
    def inverse(n, i):
        return cute.right_inverse(cute.make_layout((n, 4), stride=(4, 1)))(i)

    assert per_thread(inverse, [(3, i) for i in range(6)], device) == [0, 3, 6, 9, 1, 4]


@pytest.mark.parametrize("wrap", [lambda x: x, from_dlpack], ids=["dynamic", "static"])
def test_a_kernel_reaches_past_two_gigabytes_by_any_route(device, wrap):
    @cute.kernel
    def poke(x, i, j):
        x[i, j] = 1
        x[i, None][j - 1] = 2
        cute.local_tile(x, (100, 100), (i // 100, j // 100))[99, 97] = 3
        x[cute.size(x) - 1 - 3 * x.shape[0]] = 4

    huge = torch.empty((70_000, 40_000), dtype=torch.uint8, device=device)
    launching(poke, 1)(wrap(huge), 69_999, 39_999)
    assert huge[-1, -4:].tolist() == [4, 3, 2, 1]


def test_a_function_for_32_bit_offsets_refuses_a_larger_tensor(device):
    def poke(x):
        x[x.shape[0] - 1, x.shape[1] - 1] = 7

    small = torch.zeros((2, 4), dtype=torch.uint8, device=device)
    narrow = from_dlpack(small, use_32bit_stride=True).mark_layout_dynamic()
    compiled = cute.compile(launching(cute.kernel(poke), 1), narrow)
    huge = torch.empty((70_000, 40_000), dtype=torch.uint8, device=device)
    compiled(huge[:50_000])
    assert huge[49_999, -1] == 7
    with refused(cute.ArgumentError, "(70000,40000):(40000,1)", "32 bits"):
        compiled(huge)
    with refused(cute.ArgumentError, "2799960000"):
        compiled(huge[::69_999])


def test_ranges_of_any_step(device):
    def total(start, stop, step):
        s = 0
        for i in range(start, 0, -4):
            s += i
        for i in range(start, stop, step):
            s += 100 * i
        return s

    rows = list(product([9, 0, -7], [0, 9, -8], [-4, -1, 3, 100]))
    assert per_thread(total, rows, device) == [total(*row) for row in rows]


def guarded_by_a_conditional(i, n, x):
    return x[i] if i < n else 0.0


def guarded_by_and(i, n, x):
    return (i < n and x[i]) or 0.0


def guarded_by_a_chain(i, n, x):
    return x[i] if i < n < 9 + x[i] else 0.0


def guarded_by_a_return(i, n, x):
    if i >= n:
        return 0.0
    return x[i]


def guarded_by_a_filter(i, n, x):
    return sum(x[j] for j in (i,) if j < n)


def guarded_by_all(i, n, x):
    return x[i] if all(x[i] > 0 if reads else i < n for reads in (False, True)) else 0.0


GUARDED = [each for name, each in list(globals().items()) if name.startswith("guarded_by")]


@pytest.mark.parametrize("read", GUARDED, ids=lambda read: read.__name__)
def test_an_operand_that_is_not_needed_reads_nothing(device, read):
    x = torch.arange(1.0, 6.0, device=device)
    got = per_thread(read, [(i, 5) for i in range(32)], device, x, dtype=torch.float32)
    assert got == [1, 2, 3, 4, 5] + [0] * 27


def test_an_alias_sees_what_a_loop_changes(device):
    class Tally:
        count = cute.Int32(0)

    def through_aliases(iterations):
        a = Tally()
        b, held = a, {"key": [a]}
        for _ in range(iterations):
            a.count += 1
        assert b is a is held["key"][0]
        return b.count + 10 * held["key"][0].count

    assert per_thread(through_aliases, [(3,), (0,)], device) == [33, 0]


@cute.kernel
def copy_kernel(src, dst):
    cute.autovec_copy(src, dst)


copy = launching(copy_kernel, 1)


def test_each_call_copies_by_its_own_strides(device):
    wide = torch.arange(80.0, device=device).reshape(4, 20)
    views = [wide[:, :8].clone(), wide[:, :8], wide[:, :16:2], wide[:1, :8].expand(4, 8)]
    for wrap, view in product([lambda x: x, from_dlpack], views):
        out = torch.zeros(4, 8, device=device)
        copy(wrap(view), wrap(out))
        assert torch.equal(out, view)
    compiled = cute.compile(copy, from_dlpack(views[0]), from_dlpack(out))
    for view in views[1:] * 2:
        with refused(cute.ArgumentError, "(4,8):(8,1)"):
            compiled(view, out)


@pytest.mark.parametrize(("dtype", "skip"), [(torch.float32, 1), (torch.half, 3), (torch.int8, 8)])
def test_a_copy_from_an_odd_address_narrows_unless_more_was_promised(device, dtype, skip):
    buffer = torch.arange(80, device=device).to(dtype)
    view, out = buffer[skip : skip + 64], torch.zeros(64, dtype=dtype, device=device)
    copy(from_dlpack(view), aligned(out))
    assert torch.equal(out, view)
    promised = cute.compile(copy, aligned(buffer[:64]), aligned(out))
    with refused(cute.AlignmentError, "16-byte"):
        promised(view, out.zero_())
    assert not out.any()


@pytest.mark.parametrize(
    ("shape", "stride"),
    [
        ((6, 1), (1, 1)),
        ((1, 1), (1, 1)),
        ((1, 6), (1, 1)),
        ((6, 1), (1, 7)),
        ((2, 1, 3), (3, 1, 1)),
    ],
)
def test_the_stride_of_a_mode_of_extent_one_never_matters(device, shape, stride):
    view = torch.arange(6.0, device=device).as_strided(shape, stride)
    plain, out = (torch.zeros(shape, device=device) for _ in range(2))
    copy(from_dlpack(view).mark_layout_dynamic(), out)
    assert torch.equal(out, view)
    cute.compile(copy, from_dlpack(plain), from_dlpack(out))(view, out.zero_())
    assert torch.equal(out, view)


@pytest.mark.parametrize("axis", range(3))
def test_an_empty_grid_runs_nothing_and_the_next_launch_works(device, axis):
    @cute.kernel
    def count(x):
        arch.atomic_add(x.iterator, cute.Int32(1))

    @cute.jit
    def host(x, n):
        count(x).launch(grid=[cute.ceil_div(n, 128) if k == axis else 1 for k in (0, 1, 2)])

    x = torch.zeros(1, dtype=torch.int32, device=device)
    host(x, 0)
    assert x.item() == 0
    host(x, 129)
    assert x.item() == 2


def test_booleans_stay_bytes_through_vectors_and_logic(device):
    @cute.kernel
    def negate(src, dst):
        registers = cute.make_rmem_tensor(16, cute.Boolean)
        cute.autovec_copy(src, registers)
        dst.store(~registers.load())
        dst[3] = src[0] and not src[1]

    src = torch.tensor([1, 0, 0, 1, 1, 0, 1, 0] * 2, dtype=torch.bool, device=device)
    dst = torch.zeros_like(src)
    launching(negate, 1)(aligned(src), aligned(dst))
    assert dst.view(torch.uint8).tolist() == [0, 1, 1, 1, 0, 1, 0, 1, 0, 1, 1, 0, 0, 1, 0, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_floats_add_and_compare_by_value(device, dtype):
    @cute.kernel
    def compute(x, out):
        out[0], out[1], out[2] = x[0] + x[1], x[2] < x[3], max(x[2], x[3])
        out[3], out[4] = x[4] == -x[4], x[5] != x[5]

    x = torch.tensor([1.5, 2.25, -3, -1, 0, torch.nan], dtype=dtype, device=device)
    out = torch.zeros(5, device=device)
    launching(compute, 1)(x, out)
    assert out.tolist() == [3.75, 1, -1, 1, 1]


CELL = """\
import cute

@cute.kernel
def clip(x):
    i = cute.arch.thread_idx()[0]
    if x[i] > {limit}:  # \N{GREEK SMALL LETTER PI}
        x[i] = {limit}

class Clipper:
    @cute.jit
    def __call__(self, x):
        if cute.size(x) > 0:
            clip(x).launch(block=cute.size(x))"""


@pytest.mark.parametrize("name", ["<ipython-input-3-0f1e>", "/nowhere/ipykernel_7/123.py"])
def test_kernels_in_a_notebook_cell_that_is_edited_and_run_again(device, name):
    scopes = [run_cell(CELL.format(limit=k), name, {"__name__": "__main__"}) for k in (2, 1)]
    x = torch.arange(4, device=device)
    for scope, expected in zip(scopes, ([0, 1, 2, 2], [0, 1, 1, 1]), strict=True):
        scope["Clipper"]()(x)
        assert x.tolist() == expected


def test_a_branch_at_the_plain_prompt_works_or_says_what_to_do():
    typed = (
        "import cute\n@cute.jit\ndef f(n):\n  if n: return 7\n  return 8\n\nf(1)\nprint('alive')\n"
    )
    done = subprocess.run([sys.executable, "-i"], input=typed, text=True, capture_output=True)
    assert done.stdout.endswith("alive\n")
    assert done.stdout.startswith("7") or "source is in a file or a notebook cell" in done.stderr


def test_annotations_that_are_strings_still_say_what_is_known():
    import cute as renamed

    @cute.jit
    def kinds(
        a: cute.Constexpr,
        b: Known[int],
        c: renamed.Constexpr,
        d: typing.Optional[cute.Constexpr[int]],  # noqa: UP045
        e: cute.Int8,
        f: int,
    ):
        return [type(each).__name__ for each in (a, b, c, d, e, f)]

    assert kinds(1, 2, 3, 4, 5, 6) == ["int", "int", "int", "int", "Int8", "Int32"]


def test_shared_memory_counts_every_allocation_up_to_the_last_byte():
    def allocating(*sizes):
        def body():
            allocator = utils.SmemAllocator()
            for size in sizes:
                allocator.allocate_array(cute.Int8, size)

        return body

    assert compile_kernel(allocating(200_000, 32_448)).cubin
    with refused(cute.ArchitectureError, "232,449", "232,448"):
        compile_kernel(allocating(200_000, 32_449))
    with refused(cute.ArchitectureError, "200,000", "sm_80"):
        compile_kernel(allocating(200_000), arch="sm_80")


CALL_IN_A_THREAD = """
#define _GNU_SOURCE
#include <pthread.h>
#include <time.h>
struct any { int type, unused; long value; };
static int (*call)(void *, struct any *, int, struct any *);
static struct any arguments[2] = {{1, 0, 20}, {1, 0, 3}}, result;
static void *run(void *function) { call(function, arguments, 2, &result); return 0; }
long call_in_a_thread(void *how, void *function) {
    pthread_t thread;
    struct timespec deadline = {time(0) + 20, 0};
    call = how;
    pthread_create(&thread, 0, run, function);
    return pthread_timedjoin_np(thread, 0, &deadline) ? -1 : result.value;
}
"""


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs a C compiler")
def test_native_code_calls_a_compiled_function_while_python_holds_its_lock(tmp_path):
    @cute.jit
    def scaled(n, *, factor=2, offset: cute.Constexpr = 1):
        return n * factor + offset

    library = tmp_path / "caller.so"
    build = ["cc", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", library]
    subprocess.run(build, input=CALL_IN_A_THREAD, text=True, check=True)
    function = cute.compile(scaled, 1).tvm_ffi
    how = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi()).TVMFFIFunctionCall
    caller = ctypes.PyDLL(library).call_in_a_thread  # A PyDLL keeps the lock during a call.
    assert caller(how, ctypes.c_void_p(function.__chandle__())) == 61
