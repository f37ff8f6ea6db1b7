"""GEMMs of 4-bit operands, and with a scale factor for each block of an operand.

A target that has an instruction for the format gets it. Otherwise operands whose scaled values a
bfloat16 holds exactly are dequantized, and for any others each block's product is scaled.
"""

from __future__ import annotations

from collections.abc import Callable
from math import gcd
from typing import Any

from cute.core.numeric import (
    BFloat16,
    DType,
    Float,
    Float8E8M0FNU,
    Float32,
    Float64,
    Int8,
    Integer,
)
from cute.core.tuples import pretty_str
from cute.dialects.ir.builder import current
from cute.errors import ArgumentError, LayoutError
from cute.tile.compiler import backend_for
from cute.tile.joining import concatenate
from cute.tile.joining import split as split_tile
from cute.tile.operations import zeros
from cute.tile.packed import PackedTile
from cute.tile.values import Tile, block_threads, make

_Multiply = Callable[[Tile, Tile, Tile | None], Tile]
_Scales = tuple[Tile | None, Tile | None]
_SHORTEST_PRODUCT, _LONG_BLOCK = 16, 128
"""A block's product is scaled only from the first length along K, and always from the second."""
_SLICE = 128
"""How much of K is dequantized at a time. Slices of 64 were 5% slower on an H200."""
_MMA_ROWS, _MOST_VALUES = 64, 128


def unpacked(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """The operands, with one of 4 bits converted to a type that the other can be multiplied by."""
    narrow, wide = sorted((a.dtype, b.dtype), key=lambda each: each.width)
    if narrow.width != 4:
        return a, b
    if issubclass(wide, Integer) and issubclass(narrow, Float) and wide.width > 4:
        raise ArgumentError(
            f"cannot multiply {a.dtype} by {b.dtype}", fix="convert one with `.to`."
        )
    if wide.width > 8:
        return a.to(wide), b.to(wide)
    if issubclass(wide, Integer) and issubclass(narrow, Integer):
        return a.to(Int8) if a.dtype.width == 4 else a, b.to(Int8) if b.dtype.width == 4 else b
    return a.to(BFloat16), b.to(BFloat16)


def _check(x: Tile, scale: Tile | None, name: str) -> None:
    if scale is None:
        return
    if not issubclass(scale.dtype, Float):
        raise ArgumentError(
            f"`scale_{name}` must hold floats, but is a {scale!r}",
            fix="if its bytes are exponents, write `.bitcast(cute.Float8E8M0FNU)`.",
        )
    if len(scale.shape) != 2 or any(a % b for a, b in zip(x.shape, scale.shape, strict=True)):
        raise LayoutError(
            f"`scale_{name}` of {scale.shape} does not divide `{name}` of {x.shape} into blocks",
            fix=f"give it the axes of `{name}` in the same order, with extents that divide those.",
        )


def scaled_gemm(
    a: Tile, b: Tile, acc: Tile | None, scales: _Scales, split: tuple[int, ...], multiply: _Multiply
) -> Tile:
    """Matrices, of which at least one has scale factors. `multiply` is the plain GEMM."""
    scale_a, scale_b = scales
    _check(a, scale_a, "a")
    _check(b, scale_b, "b")
    (m, depth), n = a.shape, b.shape[1]
    wide = Float64 if Float64 in (a.dtype, b.dtype) else Float32
    acc = zeros((m, n), wide) if acc is None else acc.to(wide) if acc.dtype.is_weak else acc
    if acc.dtype not in (wide, Float64):
        raise ArgumentError(
            f"a gemm with scale factors cannot accumulate in {acc.dtype}",
            fix=f"make `acc` of {wide}.",
        )
    if (native := _by_instruction(a, b, acc, scales, split)) is not None:
        return native
    pairs = ((x, axis) for x, axis in zip(scales, (1, 0), strict=True) if x is not None)
    block = gcd(*(depth // x.shape[axis] for x, axis in pairs))
    is_exact = _fits_bfloat16(a, scale_a) and _fits_bfloat16(b, scale_b)
    if block < min(depth, _SHORTEST_PRODUCT) or (is_exact and block < _LONG_BLOCK):
        dtype = BFloat16 if is_exact and acc.dtype is Float32 else acc.dtype
        if scale_a is None and scale_b is not None and n % _MMA_ROWS == 0 and not split:
            # Only the first operand can stay in registers, so this computes the transpose.
            return _dequantizing(b.T, a.T, acc.T, (scale_b.T, None), dtype, multiply).T
        return _dequantizing(a, b, acc, scales, dtype, multiply)
    a, b = unpacked(a, b)
    columns = 1 if scale_b is None else scale_b.shape[1]
    if m * n < _MOST_VALUES * block_threads() or n % 32 or (columns > 1 and columns % 2):
        return _scaling_products(a, b, acc, scales, block, multiply)
    # A product beside the accumulator would not fit the registers, but half of one does.
    factors = [scale_b] * 2 if scale_b is None or columns == 1 else split_tile(scale_b, 2, 1)
    halves = zip(split_tile(b, 2, 1), split_tile(acc, 2, 1), factors, strict=True)
    return concatenate(
        [_scaling_products(a, x, sums, (scale_a, own), block, multiply) for x, sums, own in halves],
        1,
    )


def _scaling_products(
    a: Tile, b: Tile, acc: Tile, scales: _Scales, block: int, multiply: _Multiply
) -> Tile:
    (scale_a, scale_b), (m, n), depth = scales, acc.shape, a.shape[1]
    for k in range(0, depth, block):
        rows, columns = (
            None if x is None else _factors(x.to(acc.dtype), k * x.shape[1] // depth, extent)
            for x, extent in ((scale_a, m), (scale_b if scale_b is None else scale_b.T, n))
        )
        factors = [x for x in (rows, columns if columns is None else columns.T) if x is not None]
        if len(factors) == 2 and (1, 1) in (x.shape for x in factors):
            factors = [factors[0] * factors[1]]
        part = multiply(a[:, k : k + block], b[k : k + block], None).to(acc.dtype)
        for each in factors:
            part = part * each
        acc = acc + part
    return acc


def _dequantizing(
    a: Tile, b: Tile, acc: Tile, scales: _Scales, dtype: DType, multiply: _Multiply
) -> Tile:
    """In slices of K if only `a` needs it, so that one is dequantized beside the last one's MMA."""
    (scale_a, scale_b), depth = scales, a.shape[1]
    if scale_a is None or scale_b is not None or b.dtype is not dtype:
        return multiply(_dequantized(a, scale_a, dtype), _dequantized(b, scale_b, dtype), acc)
    block, factors = depth // scale_a.shape[1], scale_a.to(dtype)
    step = _SLICE if depth % _SLICE == _SLICE % block == 0 else depth
    for k in range(0, depth, step):
        own = factors[:, k // block : (k + step) // block]
        acc = multiply(_dequantized(a[:, k : k + step], own, dtype), b[k : k + step], acc)
    return acc


def _factors(scale: Tile, index: int, rows: int) -> Tile:
    """One column of scale factors: a factor for each of the `rows`, or one for all."""
    column: Tile = scale[:, index : index + 1]
    return column if column.shape[0] == 1 else _repeated(column, (rows, 1))


def _repeated(scale: Tile, shape: tuple[int, ...]) -> Tile:
    """The scale factor of each element."""
    (rows, columns), (m, n) = scale.shape, shape
    blocks = (rows, m // rows, columns, n // columns)
    return scale.reshape(rows, 1, columns, 1).broadcast_to(blocks).reshape(shape)


def _dequantized(x: Tile, scale: Tile | None, dtype: DType) -> Tile:
    wide = x.to(dtype)
    return wide if scale is None else wide * _repeated(scale.to(dtype), x.shape)


def _fits_bfloat16(x: Tile, scale: Tile | None) -> bool:
    """Whether a bfloat16 has enough bits for the significand of each scaled element."""

    def bits(dtype: Any) -> int:
        return int(dtype.mantissa_width + 1 if issubclass(dtype, Float) else dtype.width)

    is_power = scale is None or scale.dtype is Float8E8M0FNU
    return bits(x.dtype) + (0 if is_power or scale is None else bits(scale.dtype)) <= bits(BFloat16)


def _by_instruction(
    a: Tile, b: Tile, acc: Tile, scales: _Scales, split: tuple[int, ...]
) -> Tile | None:
    """The GEMM as a block-scaled MMA, if the target has one for these types and shapes."""
    scale_a, scale_b = scales
    if scale_a is None or scale_b is None or acc.dtype is not Float32:
        return None
    (m, n), factors = acc.shape, scale_a.shape[1]
    if (scale_a.shape[0], scale_b.shape, scale_b.dtype) != (m, (factors, n), scale_a.dtype):
        return None
    formats = a.dtype, b.dtype, scale_a.dtype, a.shape[1] // factors
    shape = m, n, a.shape[1] * a.dtype.width // 8
    tiling = backend_for(current().target).scaled_tiling(formats, shape, block_threads(), split)
    if tiling is None:
        return None
    if isinstance(a, PackedTile) and isinstance(b, PackedTile):
        a, b = a.along(1).bytes, b.along(0).bytes
    given = {"atom": str(tiling.atom), "split": pretty_str(tiling.split)}
    return make(
        "mma", Float32, (m, n), a=a, b=b, acc=acc, scale_a=scale_a, scale_b=scale_b.T, **given
    )
