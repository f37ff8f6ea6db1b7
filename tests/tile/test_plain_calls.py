"""Launching a kernel from plain Python, and the variants that a plain call compiles."""

import numpy as np
import pytest
import torch

import cute
from cute import tile
from cute.compiler import variants
from tests.tile.support import instructions, numbers


@pytest.fixture
def ran(monkeypatch):
    """The code that each call which missed the call cache has chosen, on the executor."""
    found, choose = [], variants.Variant.__init__

    def recording(self, *arguments):
        choose(self, *arguments)
        found.append(self.compiled)

    monkeypatch.setattr(variants.Variant, "__init__", recording)
    with cute.testing.checked():
        yield found


def scales(x, y, start=0, grid: cute.Constexpr = 2):
    at = (cute.arch.block_idx()[0], start)
    tile.store(y, tile.load(x, at, (256,)) * grid, at)


def test_a_kernel_is_launched_from_python_and_a_new_grid_is_not_traced(capsys):
    @cute.kernel
    def counts(x, step: cute.Constexpr, *, stream=1):
        print("traced")
        x[cute.arch.block_idx()[0]] += step * stream * cute.arch.grid_dim()[1]

    x = np.zeros(4, np.int32)
    for grid in (1, 3, 4, 0):
        counts(x, 1).launch(grid=grid, block=1)
    assert x.tolist() == [3, 2, 2, 1] and capsys.readouterr().out == "traced\n"
    counts(x, step=10, stream=2).launch(grid=[2, 1], block=[1, 1, 1])
    assert x.tolist() == [23, 22, 2, 1]


def test_launches_with_other_options_do_not_share_a_stored_trace():
    @cute.kernel
    def measures(x):
        x[cute.arch.thread_idx()[0]] = cute.arch.block_dim()[0]

    for block in (1, 2, (3, 1)):
        measures(x := np.zeros(3, np.int32)).launch(block=block)
        assert x[0] == np.count_nonzero(x) == np.prod(block)


def test_a_repeated_launch_takes_the_call_cache(ran):
    kernel, x, y = cute.kernel(scales), numbers(3, 256), numbers(3, 256)
    for rows in (1, 2, 3):
        kernel(x, y, grid=3).launch(grid=rows, block=32)
    assert len(ran) == 1 and torch.equal(y, x * 3)


def test_mistakes_in_a_launch_from_python():
    kernel, x = cute.kernel(scales), numbers(1, 256)
    with pytest.raises(cute.ArgumentError, match=r"\(x, y, start, grid\)"):
        kernel(x).launch(block=32)
    with pytest.raises(cute.LaunchError):
        kernel(x, x).launch(grid=-1, block=32)
    with pytest.raises(cute.CuteError, match="threads"):
        kernel(x, x).launch(threads=32)
    with pytest.warns(RuntimeWarning, match="scales is called but never launched"):
        kernel(x, x)


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.as_tensor])
def test_a_call_is_specialized_for_its_alignment(ran, convert):
    kernel, memory = cute.kernel(scales), numbers(2, 320)
    cases = [  # The columns of `x`, the start, and whether the load can be a vector.
        (slice(0, 256), 0, True),
        (slice(1, 257), 0, False),
        (slice(8, 264), 16, True),
        (slice(0, 256), 3, False),
        (slice(0, 250), 0, False),
        (slice(16, 216), 32, True),
    ]
    for columns, start, is_wide in cases:
        x, y, calls = memory[:, columns], torch.zeros(2, 256, dtype=memory.dtype), len(ran)
        kernel(convert(x), convert(y), start).launch(grid=2, block=32)
        assert torch.equal(y[:, start : x.shape[1]], x[:, start:] * 2)
        if len(ran) > calls:
            assert bool(instructions(ran[-1])["ld.global.v4"]) == is_wide
    assert len(ran) == 5 and len(set(ran)) == 4


def test_alignment_is_followed_through_slices_and_host_arithmetic(ran):
    @cute.jit
    def host(x, y, chunk):
        cute.kernel(scales)(x[1, None, None], y, chunk * 2 + x.shape[2]).launch(block=32)

    x, y = numbers(2, 1, 256), torch.zeros(1, 256, dtype=torch.float16)
    host(x, y, -64)
    assert torch.equal(y[:, 128:], x[1, :, 128:] * 2) and instructions(ran[0])["ld.global.v4"]


def test_the_number_of_variants_is_limited(ran, monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 1)
    kernel, x, y = cute.kernel(scales), numbers(1, 264), numbers(1, 264, seed=1)
    for a, b in ((0, 1), (0, 0), (1, 0)):
        kernel(x[:, a : a + 256], y[:, b : b + 256]).launch(block=32)
        assert torch.equal(y[:, b : b + 256], x[:, a : a + 256] * 2)
    assert ran[0] is ran[1] and ran[2]._program.specialized is None


def test_cpu_loops_have_one_variant():
    kernel, x, y = cute.kernel(scales), numbers(1, 256), numbers(1, 256)
    kernel(x, y).launch(block=32)
    (function,) = kernel._launching.values()
    assert torch.equal(y, x * 2) and not any(x.variants for x in function._by_module.values())


@cute.kernel
def multiplies(a, b, c):
    acc, row = tile.zeros((64, 64)), cute.arch.block_idx()[0] * 64
    tile.store(c, 7, (row, 0), (64, 64))  # A producer warp passes this store; cp.async does not.
    for k in tile.pipelined(cute.ceil_div(a.shape[1], 64), stages=2):
        left, right = tile.load(a, (row, k * 64), (64, 64)), tile.load(b, (k * 64, 0), (64, 64))
        acc = tile.gemm(left, right, acc)
    tile.store(c, acc.to(cute.Float16), (row, 0))


@pytest.mark.slow
def test_a_plain_call_gets_tma_unless_that_would_refuse_its_arrays(ran):
    both, b, apart = numbers(128, 192), numbers(128, 64), numbers(128, 192, seed=1)
    a = both[:, :128]
    for c in (apart[:, 128:], both[:, 128:]):  # The second call finds the first in the call cache.
        multiplies(a, b, c).launch(grid=2, block=128)
        assert torch.equal(c, (a.float() @ b.float()).half())
    assert len(ran) == 1 and instructions(ran[0])["cp.async.bulk.tensor"]
    multiplies(a[:64], b, both[:64, 128:]).launch(grid=1, block=128)
    assert ran[1]._program.specialized is None


def test_the_tuner_times_specialized_code_under_the_key_of_the_trace(ran, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_TUNING_DIR", str(tmp_path))

    @cute.jit
    def host(x, y, threads: cute.Constexpr):
        cute.kernel(scales)(x, y).launch(block=threads)

    x, y = numbers(1, 264), numbers(1, 256)
    for start in (0, 1):
        cute.autotune({"threads": [32]})(host)(x[:, start : start + 256], y)
        assert torch.equal(y, x[:, start : start + 256] * 2)
    timed, called, unaligned = ran
    assert timed is called and instructions(timed)["ld.global.v4"]
    assert not instructions(unaligned)["ld.global.v4"] and len(list(tmp_path.rglob("*.json"))) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("shift", [0, 1, 8])
def test_plain_launches_on_the_gpu(shift):
    a, b = numbers(256, 264).cuda()[:, shift : shift + 256], numbers(256, 64).cuda()
    for grid, stream in ((4, None), ((4, 1), torch.cuda.current_stream())):
        c = torch.zeros(256, 64, dtype=a.dtype, device="cuda")
        multiplies(a, b, c).launch(grid=grid, block=128, stream=stream)
        assert torch.equal(c, (a.float() @ b.float()).half())
