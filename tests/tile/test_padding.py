"""Tiles of any extent in blocks of any size: their results, and the code that they compile to."""

import contextlib
import re

import pytest
import torch

import cute
from cute import tile
from cute.isa.target import named
from cute.tile.compiler import run_through
from tests.tile.support import compiled, instructions, numbers, run

slow = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def checked(body, *arrays, device="cpu", **options):
    with cute.testing.checked() if device == "cpu" else contextlib.nullcontext():
        return run(body, *arrays, device=device, **options)


def padded_shapes(function):
    text = run_through(function.tile_mlir, named(function.arch), "pad-extents")
    before, after = (
        set(re.findall(r'tile\.value<"\w+", "(.*?)"', x)) for x in (function.tile_mlir, text)
    )
    return after - before


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rows", "width", "threads"),
    [
        (3, 127, 128),
        *(
            pytest.param(*each, marks=slow)
            for each in [(3, 48, 96), (3, 100, 128), (3, 960, 192), (3, 3000, 128), (1, 1001, 256)]
        ),
    ],
)
def test_reductions_count_each_column_and_no_padding(device, rows, width, threads):
    def reduces(x, out):
        values = tile.load(x, (0, 0), (rows, width))
        tile.store(out, (values + 1).sum(1), (0, 0))
        tile.store(out, (-abs(values) - 1).max(1), (1, 0))
        tile.store(out, (abs(values) + 1).min(1), (2, 0))

    x, out = numbers(rows + 1, width + 9, dtype=torch.float32) * 2 + 1, torch.zeros(3, 4)
    checked(reduces, x, out, device=device, block=threads, aligned=False)
    x = x[:rows, :width]
    assert torch.equal(
        out[:, :rows], torch.stack([(x + 1).sum(1), (-abs(x) - 1).amax(1), (abs(x) + 1).amin(1)])
    )
    assert not out[:, rows:].any()


def affine(p, q):
    return p[0] * q[0], p[1] * q[0] + q[1]


def rearranges(x, out):
    row = tile.load(x, (0, 0), (1001,))
    signs = row % 2 * 2 - 1
    tile.store(out, tile.cumsum(row), (0, 0))
    tile.store(out, tile.cumsum(row, reverse=True), (1, 0))
    tile.store(out, tile.reduce(affine, (signs, row), 0)[1], (2, 0))
    tile.store(out, row.reshape(7, 11, 13).sum(1).reshape(-1), (3, 0))
    tile.store(out, tile.concatenate([row[500::-1] + 1, row[3:400]]), (4, 0))
    tile.store(out, tile.sort(row), (5, 0))
    tile.store(out, tile.atomic_add(out, row + 1, (6, 0)) + 5, (7, 0))


@slow
@pytest.mark.parametrize("device", DEVICES)
def test_scans_views_sorts_and_atomics_leave_out_the_padding(device):
    x, (out, expected) = (
        numbers(1, 1100, dtype=torch.int32),
        torch.zeros(2, 8, 1100, dtype=torch.int32),
    )
    assert "(128)" in padded_shapes(checked(rearranges, x, out, device=device, aligned=False))
    row, state = x[0, :1001], 0
    for value in row.tolist():
        state = state * (value % 2 * 2 - 1) + value
    results = [
        row.cumsum(0),
        row.flip(0).cumsum(0).flip(0),
        torch.tensor([state]),
        row.view(7, 11, 13).sum(1).flatten(),
        torch.cat([row[:501].flip(0) + 1, row[3:400]]),
        row.sort().values,
        row + 1,
        row * 0 + 5,
    ]
    for line, result in zip(expected, results, strict=True):
        line[: len(result)] = result
    assert torch.equal(out, expected)


def multiplies(m, n, k):
    def body(a, b, c):
        acc = tile.zeros((m, n))
        for step in tile.pipelined(cute.ceil_div(a.shape[1], k), stages=2):
            acc = tile.gemm(
                tile.load(a, (0, step * k), (m, k)), tile.load(b, (step * k, 0), (k, n)), acc
            )
        tile.store(c, acc, (0, 0))

    return body


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("m", "n", "k", "arch", "copies"),
    [
        (4, 64, 64, "sm_90a", {"cp.async.bulk"}),
        pytest.param(1, 64, 32, "sm_80", {"cp.async.cg"}, marks=slow),
        pytest.param(50, 40, 24, "sm_90a", {"cp.async.cg"}, marks=slow),
        pytest.param(5, 3, 7, "sm_80", set(), marks=slow),
    ],
)
def test_a_gemm_of_any_shape_uses_the_tensor_cores(device, m, n, k, arch, copies):
    a, b, c = numbers(m + 3, 192), numbers(192, 72, seed=1), torch.zeros(m + 3, 72)
    a[m:], b[:, n:] = torch.nan, torch.nan
    found = instructions(checked(multiplies(m, n, k), a, b, c, device=device, arch=arch))
    assert torch.equal(c[:m, :n], a[:m].float() @ b[:, :n].float())
    assert not c[m:].any() and not c[:, n:].any()
    assert found["mma.sync"] or found["wgmma"]
    assert device == "cuda" or all(found[each] for each in copies)  # A GPU may have TMA instead.


@slow
@pytest.mark.parametrize("device", DEVICES)
def test_attention_with_odd_extents_keeps_tma(device):
    """The head dimension is cut short by the descriptor. Queries' rows are not."""

    def attends(q, k, out):
        row, acc = cute.arch.block_idx()[0] * 4, tile.zeros((4, 40))
        for step in tile.pipelined(2):
            keys = tile.load(k, (step * 64, 0), (64, 40))
            scores = tile.load(q, (row, 0), (4, 40)) @ keys.T
            acc = tile.gemm((scores % 3).to(cute.Float16), keys, acc)
        tile.store(out, acc, (row, 0))

    q, k, out = numbers(8, 64), numbers(128, 64, seed=1), torch.zeros(8, 64)
    q[:, 40:], k[:, 40:] = torch.nan, torch.nan
    found = instructions(checked(attends, q, k, out, device=device, grid=2))
    q, k = q[:, :40].float(), k[:, :40].float()
    assert torch.equal(out[:, :40], q @ k.T % 3 @ k) and not out[:, 40:].any()
    assert found["cp.async.bulk"] and not found["cp.async.cg"]


def normalizes(width):
    def body(x, y):
        at = (cute.arch.block_idx()[0], 0)
        row = tile.load(x, at, (width,)).to(cute.Float32)
        tile.store(y, (row * cute.math.rsqrt((row * row).mean())).to(cute.Float16), at)

    return body


@slow
def test_a_row_of_2880_keeps_its_vectors_and_takes_no_more_registers_than_4096():
    odd, even = (compiled(normalizes(n), *[numbers(2, n)] * 2) for n in (2880, 4096))
    assert instructions(odd)["ld.global.v4"] == instructions(odd)["ld.global"] == 3
    assert odd.explain().kernels[0].registers <= even.explain().kernels[0].registers


@pytest.mark.parametrize(
    ("body", "aligned"),
    [(normalizes(1152), False), (normalizes(3072), True), (multiplies(64, 72, 48), True)],
)
def test_extents_that_spread_well_are_not_padded(body, aligned):
    arrays = [numbers(2, 8), numbers(2, 8), torch.zeros(2, 8)][: body.__code__.co_argcount]
    assert not padded_shapes(compiled(body, *arrays, aligned=aligned))


def test_an_op_with_no_hook_prevents_padding():
    def pins(x):
        tile.store(x, tile.pin(tile.load(x, 0, 25), cute.Layout((32, 25), (0, 1))), 0)

    assert not padded_shapes(compiled(pins, torch.zeros(25), aligned=False, block=32))


@pytest.mark.parametrize(
    ("way", "dtype"),
    [
        ("loops", torch.float32),
        ("cpu", torch.float16),
        *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in (torch.float32, torch.bfloat16)),
        pytest.param("cpu", torch.float32, marks=slow),
        pytest.param("loops", torch.float16, marks=slow),
    ],
)
def test_blocks_find_float_extremes_together(way, dtype):
    def extremes(x, found):
        part = tile.load(x, (cute.arch.block_idx()[0], 0), (2,))
        tile.atomic_max(found, part, (0, 0))
        tile.atomic_min(found, part, (1, 0))

    x = torch.tensor([[-2.5, 1], [-0.5, torch.nan], [-7, 3], [-1, 0]], dtype=dtype)
    found = torch.tensor([[-torch.inf] * 2, [torch.inf] * 2], dtype=dtype)
    if way == "loops":
        cute.kernel(extremes)(x, found).launch(grid=4, block=32)
    else:
        checked(extremes, x, found, device=way, grid=4, block=32, aligned=False)
    torch.testing.assert_close(found, torch.stack([x.amax(0), x.amin(0)]), equal_nan=True)
