"""Signed zeros and NaNs, as the PTX ISA defines them."""

import math
from contextlib import nullcontext
from itertools import product

import pytest
import torch

import cute
from cute import arch, tile
from tests.language.case import launching

PAIRS = list(product([0.0, -0.0, -1.0, math.nan], repeat=2)) * 2


def chosen(choose, nan_wins):
    def of_pair(pair):
        numbers = [x for x in pair if not math.isnan(x)]
        if len(numbers) < 1 + nan_wins:
            return math.nan
        return choose(numbers, key=lambda x: (x, math.copysign(1, x)))

    return list(map(of_pair, PAIRS))


def results(kernel, dtype, device, count):
    x = torch.tensor(PAIRS, dtype=dtype, device=device)
    out = torch.empty(count, len(PAIRS), dtype=dtype, device=device)
    launching(kernel, len(PAIRS))(x, out)
    return repr(out.tolist())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_min_and_max_of_scalars(dtype, device):
    @cute.kernel
    def kernel(x, out):
        i = arch.thread_idx()[0]
        a, b, kind = x[i, 0], x[i, 1], x.element_type
        out[0, i], out[1, i] = tile.minimum(a, b), tile.maximum(a, b)
        out[2, i], out[3, i] = arch.fmin(a, b), arch.fmax(a, b)
        for row, name in ((4, "min"), (5, "max")):
            text = f"{name}.{kind.short_name} {{$w0}}, {{$r0}}, {{$r1}};"
            out[row, i] = arch.inline_ptx(text, write_only_types=[kind], read_only_args=[a, b])

    wanted = [chosen(f, nan_wins) for nan_wins in (True, False, False) for f in (min, max)]
    assert results(kernel, dtype, device, 6) == repr(wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("way", [nullcontext, cute.testing.checked], ids=["loops", "checked"])
def test_min_and_max_of_tiles(dtype, way):
    @cute.kernel
    def kernel(x, out):
        both = tile.load(x, (0, 0), (len(PAIRS), 2))
        a, b = both[:, 0], both[:, 1]
        for row, each in enumerate(
            [tile.minimum(a, b), tile.maximum(a, b), both.min(1), both.max(1)]
        ):
            tile.store(out, each, (row, 0))

    with way():
        assert results(kernel, dtype, "cpu", 4) == repr([chosen(min, True), chosen(max, True)] * 2)


def test_min_and_max_of_constants(device):
    @cute.kernel
    def kernel(x, out):
        for at, (a, b) in enumerate(PAIRS):
            out[0, at], out[1, at] = tile.minimum(a, b), tile.maximum(a, b)
            out[2, at], out[3, at] = arch.fmin(a, b), arch.fmax(a, b)

    x = torch.zeros(1, device=device)
    out = torch.empty(4, len(PAIRS), device=device)
    launching(kernel, 1)(x, out)
    wanted = [chosen(f, nan_wins) for nan_wins in (True, False) for f in (min, max)]
    assert repr(out.tolist()) == repr(wanted)


def test_bfloat16_min_and_max_of_two_nans_are_the_canonical_nan(device):
    @cute.kernel
    def kernel(x):
        a, b = x[0], x[1]
        x[0], x[1] = arch.fmin(a, b), arch.fmax(a, b)

    bits = torch.tensor([0x7FC1, -1], dtype=torch.int16, device=device)
    launching(kernel, 1)(bits.view(torch.bfloat16))
    assert bits.tolist() == [0x7FFF, 0x7FFF]


CONVERSIONS = {
    ("cvt.rzi.s32.f32", cute.Uint32, cute.Uint32(0xFFC12345)): 0,
    ("cvt.rzi.s64.f32", cute.Uint64, cute.Uint32(0xFFC12345)): 1 << 63,
    ("cvt.rzi.u32.f64", cute.Uint32, cute.Uint64(0x7FF8 << 48)): 1 << 31,
    ("cvt.rn.f16.f32", cute.Uint16, cute.Uint32(0xFFC12345)): 0x7FFF,
    ("cvt.f32.f16", cute.Uint32, cute.Uint16(0xFE01)): 0x7FFFFFFF,
    ("cvt.f32.bf16", cute.Uint32, cute.Uint16(0xFF81)): 0xFF810000,
    ("cvt.rni.f32.f32", cute.Uint32, cute.Uint32(0xFFC12345)): 0x7FFFFFFF,
    ("cvt.rna.tf32.f32", cute.Uint32, cute.Uint32(0xFFC13345)): 0xFFC12000,
}


def test_cvt_of_a_nan(device):
    @cute.kernel
    def kernel(x):
        for at, (name, result, bits) in enumerate(CONVERSIONS):
            text, given = f"{name} {{$w0}}, {{$r0}};", [bits.dtype(x[at])]
            x[at] = arch.inline_ptx(text, write_only_types=[result], read_only_args=given)

    x = torch.tensor([int(bits) for *_, bits in CONVERSIONS], device=device)
    launching(kernel, 1)(x)
    assert [bits % 2**64 for bits in x.tolist()] == list(CONVERSIONS.values())
