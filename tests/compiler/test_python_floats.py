"""Python's floats keep a double's precision wherever a float64 result could need it."""

import math
import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import cute
from cute import arch, tile

COUNT = 32


@cute.jit
def merged(i, scale):
    value = 0.1
    if i % 2 == 0:
        value = 1e-50
    return value


@cute.jit
def carried(i, scale):
    total = 0
    for _ in range(i):
        total += 0.1
    return total


def of_indices(lib):
    """Each takes an index and a Python float. `lib` is cute, or NumPy for the expected values."""
    return {
        "argument": lambda i, scale: i + scale,
        "product": lambda i, scale: i * 0.1,
        "quotient": lambda i, scale: 1 / (i + 1),
        "choice": lambda i, scale: lib.where(i % 2 == 0, 1e40, 0.1),
        "constant root": lambda i, scale: i + lib.sqrt(2.0),
        "root": lambda i, scale: lib.sqrt(i),
        "comparison": lambda i, scale: lib.where(i + 2**24 > 2**24 + 0.5, scale, 0),
    }


def expected(scale):
    return [f(np.arange(COUNT), scale).tolist() for f in of_indices(np).values()]


@cute.jit
def fill(out, i, scale):
    for row, function in enumerate((*of_indices(cute).values(), merged, carried)):
        out[row, i] = function(i, scale)


@cute.kernel
def by_threads(out, scale):
    fill(out, arch.thread_idx()[0], scale)


@cute.jit
def on_host(out, scale):
    for i in range(out.shape[1]):
        fill(out, i, scale)


@cute.kernel
def by_tiles(out, scale):
    for row, function in enumerate(of_indices(cute).values()):
        tile.store(out, function(tile.iota(COUNT), scale), (row, 0))


def launching(kernel):
    return cute.jit(lambda *arguments: kernel(*arguments).launch(block=COUNT))


@pytest.mark.parametrize("host", [on_host, launching(by_threads)], ids=["host", "kernel"])
def test_scalars(host):
    out = np.zeros((9, COUNT))
    compiled = cute.compile(host, out, 1.0)
    for scale in (0.1, 1e40, 1e-50):
        compiled(out, scale)
        assert out[:7].tolist() == expected(scale)
    for row, function in ((7, merged), (8, carried)):
        assert out[row].tolist() == [function.__wrapped__(i, 0) for i in range(COUNT)]


@pytest.mark.parametrize("way", [nullcontext, cute.testing.checked], ids=["loops", "checked"])
def test_tiles(way):
    out = np.zeros((7, COUNT))
    with way():
        launching(by_tiles)(out, 0.1)
    assert out.tolist() == expected(0.1)


def test_the_mean_of_integers():
    @cute.kernel
    def mean(out):
        out[0] = (tile.iota(3) // 2).mean()

    launching(mean)(out := np.zeros(1))
    assert out[0] == 1 / 3


@pytest.mark.parametrize("kernel", [by_threads, by_tiles])
def test_a_kernel_with_no_float64_argument_has_no_doubles(kernel):
    @cute.kernel
    def scaled(out, scale):
        i = arch.thread_idx()[0]
        out[0, i] = cute.where(i > 3, i * 0.1, cute.sqrt(i) / (i + 1)) * scale + 1 / i

    @cute.kernel
    def scaled_tiles(out, scale):
        tile.store(out, tile.iota(COUNT) * scale + tile.full(COUNT, 0.1) + tile.zeros(1), (0, 0))

    @cute.jit
    def host(out, unused, scale):
        (scaled if kernel is by_threads else scaled_tiles)(out, scale * 2).launch(block=COUNT)

    assert "f64" not in cute.compile(host, np.zeros((1, COUNT), np.float32), np.zeros(1), 0.1).ptx


def test_typed_floats_decide_the_type_beside_a_float64_argument(device):
    @cute.kernel
    def kernel(wide, narrow, halves, scale):
        x, h = tile.load(narrow, 0, COUNT), tile.load(halves, (0, 0), (16, 16))
        assert (x * scale).dtype is (h * scale).dtype is (narrow[0] * scale).dtype is cute.Float32
        total, accumulator, precise = tile.zeros(COUNT), tile.zeros((16, 16)), tile.full(COUNT, 0.1)
        for _ in range(halves.shape[0] // 8):
            total += x
            accumulator = tile.gemm(h, h, accumulator)
            precise += tile.load(wide, 0, COUNT)
        assert (total.dtype, accumulator.dtype) == (cute.Float32, cute.Float32)
        assert scale.bitcast(cute.Int32).dtype is cute.Int32
        tile.store(wide, precise, 0)
        tile.store(narrow, total + accumulator.max(), 0)
        tile.store(narrow, tile.iota(COUNT) * scale, COUNT)

    wide, narrow = torch.ones(COUNT, dtype=torch.float64), torch.ones(2 * COUNT)
    arrays = [x.to(device) for x in (wide, narrow, torch.ones(16, 16, dtype=torch.float16))]
    launching(kernel)(*arrays, 0.1)
    assert arrays[0].tolist() == [0.1 + 1 + 1] * COUNT
    assert arrays[1].tolist() == [34] * COUNT + np.float32(np.arange(COUNT) * 0.1).tolist()


def test_vectors_are_stored_into_either_width():
    @cute.jit
    def f(whole, wide, narrow):
        wide.store(whole.load() * 0.1)
        narrow.store(whole.load() / 3)

    arrays = np.arange(4, dtype=np.int32), np.zeros(4), np.zeros(4, np.float32)
    f(*map(cute.runtime.from_dlpack, arrays))
    assert arrays[1].tolist() == (arrays[0] * 0.1).tolist()
    assert arrays[2].tolist() == np.float32(arrays[0] / 3).tolist()


def test_host_code_computes_as_python_does():
    assert cute.jit(lambda x, n: cute.sqrt(x) + 1 / n)(0.1, 3) == math.sqrt(0.1) + 1 / 3
    assert cute.jit(lambda x: cute.Float32(x) * 1)(0.1) == float(np.float32(0.1))


def test_an_argument_is_an_f32_if_it_and_all_that_it_is_merged_with_are_used_as_one():
    @cute.jit
    def f(narrow, wide, a, b, c, d, e):
        narrow[0] = a if narrow[0] > 0 else (b if narrow[1] > 0 else 0.1)
        narrow[1] = cute.where(narrow[1] > 0, c, d)
        narrow[2], wide[0] = e * 0.1, d

    narrow, wide = np.zeros(3, np.float32), np.zeros(1)
    compiled = cute.compile(f, narrow, wide, *[1.0] * 5)
    assert re.findall(r'cute.element = "(f\d+)"', compiled.mlir) == ["f32"] * 2 + ["f64"] * 3
    compiled(narrow, wide, 0.2, 0.3, 0.4, 0.7, 1e39)
    assert (narrow == np.float32([0.1, 0.7, 1e38])).all() and wide[0] == 0.7
    compiled(narrow, wide, 0.2, 0.3, 0.4, 0.7, 0.0)
    assert (narrow == np.float32([0.2, 0.4, 0])).all()


def test_a_kernel_parameter_that_is_annotated_float64():
    @cute.kernel
    def kernel(out, scale: cute.Float64):
        out[0] = scale.bitcast(cute.Int64)

    out = np.zeros(1, np.int64)
    launching(kernel)(out, 0.1)
    assert out.view(np.float64)[0] == 0.1


def test_an_operator_of_pytorch_and_the_library():
    @cute.jit
    def scale_first(x, scale):
        x[0] *= scale

    x = torch.ones(1, dtype=torch.float64)
    cute.pytorch.custom_op("floats::scale_first", cute.compile(scale_first, x, 1.0))(x, 1e-50)
    assert x.item() == 1e-50
    normalised = cute.kernels.rmsnorm(np.full((1, 4), 1e-30), eps=1e-50)
    np.testing.assert_allclose(normalised, 1e-30 / math.sqrt(1e-60 + 1e-50), rtol=1e-14)
