"""Habits from CUDA, Triton and NumPy raise Python's usual class of error, with a fix."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import cute
from cute import arch, tile
from cute.runtime import from_dlpack
from tests.helpers import compile_kernel, fake, refused

ARRAY = np.ones((4, 4), np.float32)


@cute.kernel
def kernel(x):
    pass


@cute.jit
def host(x, n: cute.Constexpr = 1):
    pass


class Owner:
    @cute.kernel
    def kernel(self):
        pass


def in_kernel(mistake):
    compile_kernel(lambda x: mistake(x) and None, fake((8, 8), cute.Float32))


def in_host(mistake):
    cute.compile(cute.jit(lambda x: mistake(x)), ARRAY)


def outside(mistake):
    mistake(from_dlpack(ARRAY))


MISSING = [
    (outside, lambda x: cute.thread_idx, "`cute.arch.thread_idx`"),
    (outside, lambda x: cute.float32, "`cute.Float32`"),
    (outside, lambda x: cute.make_layuot, "`make_layout`"),
    (outside, lambda x: cute.no_such_name, "reference"),
    (outside, lambda x: host.ptx, "cute.compile(f"),
    (outside, lambda x: cute.autotune({"n": [1, 2]})(host).ptx, "`.function`"),
    (outside, lambda x: x.numel(), "cute.size(x)"),
    (in_host, lambda x: kernel.launch(x), "kernel(*arguments).launch("),
    (in_host, lambda x: Owner().kernel.launch(), "kernel(*arguments).launch("),
    (in_host, lambda x: kernel(x).run(), "launch"),
    (in_kernel, lambda x: arch.blockIdx, "`cute.arch.block_idx`"),
    (in_kernel, lambda x: tile.exp, "`cute.exp`"),
    (in_kernel, lambda x: tile.arange, "`cute.tile.iota`"),
    (in_kernel, lambda x: tile.zeros(8).float(), "x.to(dtype)"),
    (in_kernel, lambda x: tile.sum, "`Tile.sum`"),
    (in_kernel, lambda x: arch.thread_idx().x, "x, y, z ="),
    (in_kernel, lambda x: arch.thread_idx.x, "call it"),
    (in_kernel, lambda x: x.numel(), "cute.size(x)"),
    (in_kernel, lambda x: x.sum(), "x.load().reduce("),
    (in_kernel, lambda x: x.load().sum(), "x.reduce("),
    (in_kernel, lambda x: x.layout.cosize(), "`cute.cosize(...)`"),
    (in_kernel, lambda x: x[0].exp(), "`cute.exp(...)`"),
    (in_kernel, lambda x: cute.ReductionOp.SUM, "ADD"),
]
MISCALLED = [
    (outside, lambda x: cute.gemm(ARRAY, ARRAY), "`cute.kernels.gemm`"),
    (outside, lambda x: cute.make_layout(4, strides=1), "stride"),
    (in_host, lambda x: kernel(x).launch(threads=128), "(*, grid, block, "),
    (in_host, lambda x: kernel(x).launch(1, 128), "(*, grid, block, "),
    (in_kernel, lambda x: arch.thread_idx(0), "nothing"),
    (in_kernel, lambda x: tile.zeros((8, 8), device="cuda"), "(shape, dtype"),
    (in_kernel, lambda x: tile.zeros(8).sum(dim=0), "(axis, keepdims)"),
    (in_kernel, lambda x: x.load(mask=None), "nothing"),
    (in_kernel, lambda x: x.load().reduce(axis=0), "(op, init_val, "),
    (in_kernel, lambda x: cute.utils.SmemAllocator(1024), "nothing"),
    (in_kernel, lambda x: np.exp(x[0]), "`cute.exp`"),
    (in_kernel, lambda x: np.sqrt(x.load()), "`cute.sqrt`"),
    (in_kernel, lambda x: np.maximum(x[0], 0), "`max`"),
    (in_kernel, lambda x: x[0] * None, "takes numbers"),
    (in_kernel, lambda x: x[0] < (1, 2), "takes numbers"),
    (in_kernel, lambda x: x[0][1], "have elements"),
    (in_kernel, lambda x: [*x[0]], "have elements"),
    (in_kernel, lambda x: [1, 2][x[0]], "have elements"),
    (in_kernel, lambda x: round(tile.zeros(8)), "takes numbers"),
]


@pytest.mark.parametrize(
    ("kind", "run", "mistake", "fix"),
    [(AttributeError, *each) for each in MISSING] + [(TypeError, *each) for each in MISCALLED],
)
def test_a_mistake_has_a_fix(kind, run, mistake, fix):
    with pytest.raises(kind) as caught:
        run(mistake)
    error = caught.value
    assert isinstance(error, cute.CuteError) and fix in error.fix
    assert (error.where.file, error.where.line) == (__file__, mistake.__code__.co_firstlineno)


def zeros(shape):
    """It has the name of one of ours."""


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: Owner().missing,
        lambda x: (1, 2).x,
        lambda x: np.missing,
        lambda x: zeros(8, dtype=None),
        lambda x: np.full(8),
        lambda x: np.exp("text"),
        lambda x: Owner() * None,
    ],
)
def test_errors_about_other_things_stay_pythons(mistake):
    with pytest.raises((AttributeError, TypeError)) as caught:
        in_kernel(mistake)
    assert not isinstance(caught.value, cute.CuteError)


def test_an_error_keeps_its_fix_in_another_process():
    with pytest.raises(AttributeError) as caught:
        _ = host.ptx
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_probing_works_and_loads_nothing():
    assert not hasattr(host, "ptx") and copy.copy(from_dlpack(ARRAY)).shape == (4, 4)
    script = (
        "import cute, sys; assert not hasattr(cute, 'thread_idx');"
        "assert not {'numpy', 'mlir', 'difflib'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"num_warps": 4}, "block=32 * num_warps"),
        ({"grid": lambda meta: 1}, "launch from a jit function"),
        ({"grid": 6 / 2}, "not the float"),
    ],
)
def test_a_launch_written_as_in_triton(options, fix):
    with refused(cute.CuteError, fix):
        cute.kernel(lambda x: None)(np.ones(1)).launch(**options)


def test_a_row_major_array_for_a_column_major_fake():
    fake = cute.runtime.make_fake_compact_tensor(cute.Float64, (2, 3))
    with refused(cute.ArgumentError, "stride_order"):
        cute.compile(cute.jit(lambda x: None), fake)(np.ones((2, 3)))
