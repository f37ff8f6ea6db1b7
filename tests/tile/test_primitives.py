"""Scans, sorts, joins and random numbers, on the executor, as CPU loops and on a GPU."""

import math
import operator
import re

import numpy as np
import pytest
import torch

import cute
from cute import tile
from cute.isa.target import named
from cute.tile.compiler import lower_tiles, run_through
from tests.fuzz.tile_model import philox
from tests.tile.support import TARGETS, compiled, instructions, numbers, run

slow = pytest.mark.slow


@pytest.fixture(
    params=[
        "loops",
        pytest.param("sm_90a", marks=slow),
        pytest.param("gfx942", marks=slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def results(request):
    """Runs a function of whole tiles, and returns its tiles as tensors like those in `like`."""

    def results(function, *inputs, like, block=128):
        outputs = [torch.zeros_like(each, memory_format=torch.contiguous_format) for each in like]
        shapes = [tuple(each.shape) for each in inputs]

        def body(*tensors):
            made = function(*(tile.load(x, None, s) for x, s in zip(tensors, shapes, strict=False)))
            made = made if isinstance(made, tuple) else (made,)
            for target, x in zip(tensors[len(shapes) :], made, strict=True):
                tile.store(target, x.to(target.element_type))

        is_aligned = all(x.shape[-1] * x.itemsize % 16 == 0 for x in (*inputs, *outputs))
        options = {"block": block, "aligned": is_aligned}
        if request.param == "loops":
            kernel = cute.kernel(body)
            host = cute.jit(lambda *given: kernel(*given).launch(block=block))
            program = cute.compile(host, *inputs, *outputs)
            assert program._program.has_pure_kernels
            program(*inputs, *outputs)
        elif request.param == "cuda":
            run(body, *inputs, *outputs, device="cuda", **options)
        else:
            options["block"] *= 2 if request.param == "gfx942" else 1  # Its warps have 64 lanes.
            with cute.testing.checked():
                run(body, *inputs, *outputs, arch=request.param, **options)
        return outputs

    return results


@pytest.fixture
def check(results):
    def check(function, inputs, expected, block=128, **tolerance):
        found = results(function, *inputs, like=expected, block=block)
        for got, wanted in zip(found, expected, strict=True):
            limits = {"rtol": 0, "atol": 0} | tolerance
            torch.testing.assert_close(got, wanted, equal_nan=True, **limits)
        return found

    return check


def affine(p, q):
    """The composition of two maps ``h -> a h + b``, which is not commutative."""
    return p[0] * q[0], p[1] * q[0] + q[1]


@pytest.mark.parametrize(
    ("shape", "axis", "reverse", "block"),
    [
        ((1024,), 0, False, 128),
        pytest.param((2048,), 0, True, 64, marks=slow),
        pytest.param((32, 64), 0, False, 128, marks=slow),
        pytest.param((3, 20, 8), 1, True, 96, marks=slow),
        pytest.param((4, 384), 1, False, 96, marks=slow),
    ],
)
def test_scans_and_reductions_keep_their_order(check, shape, axis, reverse, block):
    a = numbers(*shape, dtype=torch.int32) | 1  # Odd factors never wrap to zero.
    b = numbers(*shape, dtype=torch.int64, seed=1)
    steps = range(shape[axis])[:: -1 if reverse else 1]
    h, state, forward = torch.zeros_like(b), 0, 0
    for at, t in enumerate(steps):
        state = a.select(axis, t) * state + b.select(axis, t)
        forward = a.select(axis, at) * forward + b.select(axis, at)
        h.select(axis, t).copy_(state)

    def function(a, b):
        total = tile.reduce(affine, (a, b), axis, keepdims=True)[1]
        return tile.scan(affine, (a, b), axis, reverse=reverse)[1], total

    expected = [h.int(), forward.unsqueeze(axis).int()]
    check(function, [a, b], expected, block)


@slow
def test_cumsum_of_a_gemm_and_of_narrow_types(check):
    a, b = numbers(64, 32), numbers(32, 64, seed=1)
    c = a.float() @ b.float()
    check(
        lambda a, b: (
            tile.cumsum(a @ b, 0),
            tile.cumsum(a @ b, 1),
            tile.cumsum(a > 0),
            tile.cumprod(a[:, :8]),
        ),
        [a, b],
        [c.cumsum(0), c.cumsum(1), (a > 0).cumsum(1).int(), a[:, :8].float().cumprod(1)],
    )


@slow
def test_a_combine_may_branch_and_use_the_kernels_scalars(check):
    @cute.jit
    def saturated(a, b, limit):
        total = a + b
        if total > limit:
            total = limit
        return total

    def function(x):
        limit = x.max() * 40
        return tile.scan(lambda a, b: saturated(a, b, limit), x)

    x = numbers(256, dtype=torch.int32).abs()
    check(function, [x], [x.cumsum(0).clamp(max=120).int()])


@slow
def test_python_floats_stay_doubles_beside_a_float64_argument(check):
    def function(x):
        tenths = tile.iota(4) * -0.1 + 0.1
        return tile.sort(tenths), tile.topk(tenths, 4)[0], tile.scan(max, x)

    x, tenths = numbers(4, dtype=torch.float64), torch.arange(4).double() * -0.1 + 0.1
    check(function, [x], [tenths.flip(0), tenths, x.cummax(0)[0]], atol=1e-15)


def scans_in_a_pipeline(lengths, x, out):
    """Each iteration's address comes from a scan, and its tile is scanned from shared memory."""
    for step in tile.pipelined(3, stages=2):
        ends = tile.cumsum(tile.load(lengths, step, (256,)))
        part = tile.load(x, (ends[-1] % 4 * 8, 0), (8, 64))
        _, total = tile.scan(affine, (part | 1, part))
        tile.store(out, tile.sort(total, 0), (step * 8, 0))


@slow
@pytest.mark.parametrize("arch", TARGETS)
def test_scans_in_a_pipelined_loop(arch, device):
    lengths, x = numbers(260, dtype=torch.int32), numbers(32, 64, dtype=torch.int32)
    states = x.clone()
    for t in range(1, 64):
        states[:, t] += states[:, t - 1] * (x[:, t] | 1)
    parts = [states.view(4, 8, 64)[lengths[n : n + 256].sum() % 4].sort(0)[0] for n in range(3)]
    run(scans_in_a_pipeline, lengths, x, out := x[:24] * 0, arch=arch, device=device)
    assert torch.equal(out, torch.cat(parts))


@slow
def test_regions_and_several_results_survive_printing_after_each_pass():
    arrays = [numbers(*shape, dtype=torch.int32) for shape in ((260,), (32, 64), (24, 64))]
    function, target = compiled(scans_in_a_pipeline, *arrays, arch="sm_80"), named("sm_80")
    last = run_through(function.tile_mlir, target, "lower-to-cute", report=lambda *_: None)
    direct = lower_tiles(function.tile_mlir, target)
    assert re.sub(r'loc\("-".*?\)', "", last) == re.sub(r'loc\("-".*?\)', "", direct)


def with_ties(shape, dtype):
    x = torch.randint(-40, 40, shape, generator=torch.Generator().manual_seed(0))
    if not dtype.is_floating_point:
        return (x * 0x0101_0101_0101_0101 + x.flip(-1) % 3).to(dtype)
    x = x.to(dtype) / 3
    for at, special in enumerate((math.nan, -math.nan, math.inf, -math.inf, -0.0, 0.0)):
        x.view(-1)[at * 5 :: 37] = special
    return x


@pytest.mark.parametrize(
    ("shape", "axis", "k", "dtype", "descending"),
    [
        ((256,), 0, 8, torch.float32, True),
        pytest.param((1024,), 0, 50, torch.bfloat16, True, marks=slow),
        pytest.param((8, 24), 1, 3, torch.float16, False, marks=slow),
        pytest.param((16, 32), 0, 1, torch.uint8, True, marks=slow),
        pytest.param((2, 32), 1, 32, torch.float64, False, marks=slow),
        pytest.param((5, 4), 0, 2, torch.int64, True, marks=slow),
    ],
)
def test_sorts_agree_with_a_stable_sort(check, shape, axis, k, dtype, descending):
    x = with_ties(shape, dtype)
    values, order = x.sort(dim=axis, descending=descending, stable=True)
    expected = [values, order.int(), values.narrow(axis, 0, k), order.narrow(axis, 0, k).int()]

    def function(x):
        top = tile.topk(x, k, axis, largest=descending)
        return tile.sort(x, axis, descending), tile.argsort(x, axis, descending), *top

    top = check(function, [x], expected)[2]
    assert torch.equal(top.signbit()[top == 0], expected[2].signbit()[top == 0])


@slow
def test_a_sort_leaves_its_warps_for_few_steps():
    def body(x):
        tile.store(x, tile.sort(tile.load(x, 0, (1024,))), 0)

    function = compiled(body, torch.zeros(1024))
    assert instructions(function)["bar"] <= 8
    assert "by 200 shuffles" in str(function.explain())


def test_joining_and_splitting(check):
    a, b = numbers(8, 32), numbers(8, 16, seed=1)
    order = numbers(8, 8, dtype=torch.int32, seed=2) + 3

    def function(a, b, order):
        left, right = tile.split(a, 2, 1)
        return (
            tile.concatenate([a, b, tile.flip(b)], 1),
            tile.stack([left, right], -1).reshape(8, 32),
            tile.take_along_axis(a, order, 1),
            tile.histogram(order - 1, 4, mask=order != 2),
        )

    expected = [
        torch.cat([a, b, b.flip(0, 1)], 1),
        torch.stack(a.chunk(2, 1), -1).reshape(8, 32),
        a.take_along_dim(order.long(), 1),
        torch.tensor([(order == n).sum() * (n != 2) for n in (1, 2, 3, 4)]).int(),
    ]
    check(function, [a, b, order], expected)


@slow
def test_arithmetic(check):
    x, big = numbers(4, 32) * 30, numbers(32, dtype=torch.int64) * 0x1234_5678_9ABC_DEF1
    high = [torch.tensor([int(n) * -77 >> w for n in v]) for v, w in ((big, 64), (big.int(), 32))]

    def function(x, big):
        products = tile.mul_hi(big, -77), tile.mul_hi(big.to(cute.Int32), -77)
        return tile.mean(x, 1), tile.sigmoid(x / 30), tile.sigmoid(x), *products

    expected = [x.float().mean(1), (x / 30).sigmoid(), x.sigmoid(), *high]
    check(function, [x, big], expected, atol=1e-3)


@slow
def test_inline_ptx(device):
    def body(x):
        text = "add.s32 {$w0}, {$r0}, {$r1}; setp.lt.s32 {$w1}, {$r0}, 0;"
        types, operands = [cute.Int32, cute.Boolean], [tile.load(x, 0, (256,)), 10]
        total, is_negative = tile.inline_ptx(text, write_only_types=types, read_only_args=operands)
        tile.store(x, tile.where(is_negative, total, 0), 0)

    x = numbers(256, dtype=torch.int32)
    expected = (x + 10) * (x < 0)
    run(body, x, device=device)
    assert torch.equal(x, expected)


def test_philox_gives_the_published_words(check):
    """Random123's known answer for a key and a counter of zeros."""
    words = [torch.tensor([each]) for each in (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)]
    check(lambda offsets: tile.philox(0, offsets), [torch.zeros(1, dtype=torch.int32)], words)


def test_random_numbers_do_not_depend_on_the_integers_types(check):
    offsets = torch.arange(-2, 2, dtype=torch.int32)
    words = torch.tensor(np.asarray(philox(2**64 - 1, offsets.numpy().astype("u8"))[0]))
    check(lambda x: tile.randint(cute.Int32(-1), x), [offsets], [words])


@slow
def test_random_numbers_have_the_same_bits_everywhere(results):
    seed, offsets = 0x1234_5678_9ABC, torch.arange(512) * 0x0100_0001
    words = [np.asarray(each) for each in philox(seed, offsets.numpy())]
    radius = np.sqrt(-2 * np.log((words[0] | 1) / 2**32))
    normal = radius * np.sin((words[1] | 1).astype("i4") * np.pi / 2**32)

    def function(offsets):
        return tuple(each(seed, offsets) for each in (tile.randint, tile.rand, tile.randn))

    bits, uniform, found = results(function, offsets, like=[offsets, *torch.zeros(2, 512)])
    assert bits.tolist() == words[0].tolist()
    assert uniform.tolist() == ((words[0] >> 8) / 2**24).tolist()
    np.testing.assert_allclose(found, normal, atol=2e-6)
    assert int(found.view(torch.int32).long().sum()) == -21688730281


def test_randn_compiles_to_no_approximate_instruction():
    def body(x):
        tile.store(x, tile.randn(1, tile.iota(128)), 0)

    ptx = compiled(body, torch.zeros(128)).ptx
    assert "sqrt.rn.f32" in ptx and "approx" not in ptx.replace("no_approximate", "")


def _reads_memory(x, memory):
    return tile.scan(lambda a, b: a + memory[0, 0], x)


def _differs_by_thread(x, _):
    thread = cute.arch.thread_idx()[0]
    return tile.scan(lambda a, b: a + b + thread, x)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, _: tile.cumsum(x, 2), "has no axes 2"),
        (lambda x, _: tile.cumsum(3), "must be a tile"),
        (lambda x, _: tile.scan(x, operator.add), "not a function of 2"),
        (lambda x, _: tile.scan(lambda a, b, c, d: (a, b), (x, x)), "not a function of 2"),
        (lambda x, _: tile.scan(lambda a, b: a[0], (x, x)), "returns 1 values"),
        (lambda x, _: tile.scan(lambda a, b: a + x, x), "must return"),
        (lambda x, _: tile.reduce(lambda a, b: a / b, x.to(cute.Int32)), "combines .Int32"),
        (lambda x, _: tile.reduce(lambda a, b: a + x.sum(), x), "only compute with scalars"),
        (lambda x, _: tile.reduce(affine, (x, x.T)), "cannot be combined"),
        (_reads_memory, "only compute with scalars"),
        (_differs_by_thread, "differs from thread to thread"),
        (lambda x, m: tile.sort(m), "must be a tile"),
        (lambda x, _: tile.argsort(x, None), "the axis is None"),
        (lambda x, _: tile.topk(x, 9), "top 9"),
        (lambda x, _: tile.concatenate([x, x.T]), "cannot join"),
        (lambda x, _: tile.concatenate(x, x), "a list or a tuple"),
        (lambda x, _: tile.stack([x, x[0]]), "cannot stack"),
        (lambda x, _: tile.split(x, 3), "cannot split"),
        (lambda x, _: tile.split(x, 0), "cannot split"),
        (lambda x, _: tile.split(x, [3, 2]), "cannot split"),
        (lambda x, _: tile.flip(x, 3), "has no axes"),
        (lambda x, _: tile.take_along_axis(x, x), "tile of integers"),
        (lambda x, _: tile.take_along_axis(x, tile.iota(4)), "cannot index"),
        (lambda x, _: tile.histogram(x, 4), "tile of integers"),
        (lambda x, _: tile.mul_hi(x, 3), "takes integers"),
        (lambda x, m: tile.sigmoid(m), "must be a tile"),
        (lambda x, _: tile.rand(tile.iota(4), 1), "seed must be a scalar"),
        (lambda x, _: tile.randn(1, x), "integer type"),
        (lambda x, _: tile.inline_ptx("", write_only_types=[], read_only_args=[x]), "must return"),
    ],
)
def test_ill_formed_use_is_reported_at_the_users_line(use, message):
    def body(memory):
        tile.store(memory, use(tile.load(memory, None, (4, 8)), memory))

    with pytest.raises(cute.CuteError, match=message) as caught:
        _ = compiled(body, torch.zeros(4, 8)).mlir
    assert caught.value.where.file == __file__
