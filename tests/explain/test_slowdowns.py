"""Each missed fast path is flagged with its cause, and the fix that is given removes it."""

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import compiled, instructions, numbers

slow = pytest.mark.slow


def slowdown_of(function):
    report = function.explain()
    found = report.kernels[0].slowdowns
    assert all(f"!     {x.cause}\n        Fix: {x.fix}" in str(report) for x in found)
    return " ".join(f"{each.cause} {each.fix}" for each in found)


def multiplies(operands, accumulator, rows=16, pins=False):
    def body(x, y):
        a, b = (tile.load(x, (0, 0), (m, 32)).to(operands) for m in (rows, 32))
        product = tile.gemm(a, b, tile.zeros((rows, 32), accumulator)).to(cute.Float32)
        layout = cute.Layout((32, rows), (rows, 1))
        tile.store(y, tile.pin(product, layout) if pins else product, (0, 0))

    return compiled(body, *[torch.zeros(32, 32)] * 2, block=32)


@pytest.mark.parametrize(
    ("before", "fix", "after"),
    [
        ((cute.Float32, cute.Float32), ".to(cute.TFloat32)", (cute.TFloat32, cute.Float32)),
        pytest.param(
            (cute.BFloat16, cute.BFloat16),
            "accumulator Float32",
            (cute.BFloat16, cute.Float32),
            marks=slow,
        ),
        pytest.param(
            (cute.Float16, cute.Float32, 4, True),
            "leave out tile.pin",
            (cute.Float16, cute.Float32, 4),
            marks=slow,
        ),
    ],
)
def test_a_gemm_off_the_tensor_cores(before, fix, after):
    said, fixed = slowdown_of(multiplies(*before)), multiplies(*after)
    assert "does not use the tensor cores" in said and fix in said
    assert not slowdown_of(fixed) and instructions(fixed)["mma.sync"]


def pipeline(change, *, aligned=True, block=128):
    def body(x, y):
        total, start = tile.zeros((64, 64), cute.Float16), x[0, 0].to(cute.Int32)
        for step in tile.pipelined(4):
            total += change(x, step * 64, start)
        tile.store(y, total, (0, 0))

    return compiled(body, *[numbers(256, 64)] * 2, aligned=aligned, block=block)


def rows(x, row, start=0, **options):
    return tile.load(x, (row, start), (64, 64), **options)


def plain(x, row, start):
    return rows(x, row)


def is_kept():
    return tile.iota(64)[:, None] < 9


@slow
@pytest.mark.parametrize(
    ("before", "options", "fix", "after"),
    [
        (
            lambda x, row, _: rows(x, row, mask=is_kept()),
            {},
            "tile.where",
            lambda x, row, _: tile.where(is_kept(), rows(x, row), 0),
        ),
        (
            rows,
            {},
            "cute.assume(start, divby=8)",
            lambda x, row, s: rows(x, row, cute.assume(s, divby=8)),
        ),
        (lambda x, row, _: rows(x, row + tile.iota(64)), {}, "a scalar start", plain),
        pytest.param(
            lambda x, row, _: rows(x, row, end=(None, row)),
            {},
            "contiguous mode has a bound",
            lambda x, row, _: rows(x, row, end=(row + 9, None)),
            marks=pytest.mark.slow,
        ),
        (plain, {"aligned": False}, "tile.aligned", plain),
        (plain, {"block": 1024}, "at most 896 threads", plain),
    ],
)
def test_a_load_that_loses_tma(before, options, fix, after):
    said, fixed = slowdown_of(pipeline(before, **options)), pipeline(after)
    assert "does not use TMA" in said and fix in said
    assert not slowdown_of(fixed) and instructions(fixed)["cp.async.bulk.tensor"]


def test_a_run_time_offset_that_needs_assume():
    def copies(divisor):
        def body(x, y):
            tile.store(y, tile.load(x, cute.assume(x[0].to(cute.Int32), divby=divisor), 256), 0)

        return compiled(body, *[numbers(512)] * 2, block=32)

    narrow, fixed = copies(1), copies(8)
    assert "cute.assume(start, divby=8)" in slowdown_of(narrow)
    assert "tile.aligned" not in str(narrow.explain())
    assert not slowdown_of(fixed) and instructions(fixed)["ld.global.v4"]


@slow
@pytest.mark.parametrize(
    ("width", "before", "fix", "after"),
    [
        (8192, {"block": 32}, "`block=64`", {"block": 64}),
        (8192, {"min_blocks_per_mp": 12}, "leave it out", {}),
    ],
)
def test_spills(width, before, fix, after):
    def body(x):
        row = tile.load(x, 0, width)
        tile.store(x, row - row.max(), 0)

    spilling, fixed = (compiled(body, torch.zeros(width), **each) for each in (before, after))
    assert "registers spill" in slowdown_of(spilling) and fix in slowdown_of(spilling)
    assert not fixed.explain().kernels[0].spill_store_bytes


@pytest.mark.parametrize("name", ["Float8E3M4", "Float8E4M3", "Int128", "Float128", "Uint2"])
def test_a_missing_number_format_is_not_taken_for_another(name):
    with pytest.raises(AttributeError, match="does not have this number format"):
        getattr(cute, name)


def test_a_misspelt_number_format_suggests_only_itself():
    with pytest.raises(AttributeError, match="did you mean `Float16`\\?"):
        _ = cute.Flaot16
