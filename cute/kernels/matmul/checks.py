"""Argument checks that all the GEMMs share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Any

import cute
from cute.isa.target import Feature
from cute.kernels.arrays import HALF_TYPES, Result, check_shape, check_type
from cute.kernels.matmul.launching import MAX_EXTENT
from cute.runtime import dlpack
from cute.runtime.dlpack import Array

FLOATS = (*HALF_TYPES, cute.Float32)
FP8: dict[type[cute.Numeric], Feature] = {
    **dict.fromkeys((cute.Float8E4M3FN, cute.Float8E5M2), Feature.FP8),
    **dict.fromkeys((cute.Float8E4M3FNUZ, cute.Float8E5M2FNUZ), Feature.FNUZ_FP8),
}
"""What a target needs to multiply each. Two types that need the same can be mixed."""
MAX_RANK = 5
_OUT_TYPES = {dlpack.NAMES[dtype]: dtype for dtype in FLOATS}


def check_extents(**arrays: Array) -> None:
    """Separate from the shape checks, so that `torch.compile` does not guard on each extent."""
    for name, array in arrays.items():
        if max(array.shape) > MAX_EXTENT:
            raise cute.ArgumentError(
                f"`{name}` has the shape {array.shape}",
                fix=f"multiply it in parts, with no extent above {MAX_EXTENT:,}.",
            )


def check_operands(a: Array, b: Array, types: Collection[type[cute.Numeric]]) -> None:
    check_type("a", a, types)
    check_type("b", b, types)
    if a.dtype is not b.dtype and not (a.dtype in FP8 and FP8[a.dtype] is FP8.get(b.dtype)):
        raise cute.ArgumentError(
            f"`a` holds {a.dtype}, but `b` holds {b.dtype}", fix="convert one to the other's type."
        )
    if a.shape[-1] != b.shape[-2]:
        raise cute.ArgumentError(
            f"cannot multiply `a` of {a.shape} by `b` of {b.shape}",
            fix="pass (..., M, K) and (..., K, N).",
        )


def batch_of(a: Array, b: Array) -> tuple[Any, ...]:
    pairs = list(zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1))
    if any(x != y and x != 1 and y != 1 for x, y in pairs):
        raise cute.ArgumentError(
            f"the batches of `a`, {a.shape}, and of `b`, {b.shape}, do not broadcast",
            fix="as in NumPy, the extents before the last two must match or be 1.",
        )
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def check_broadcasts(name: str, array: Array | None, shape: Sequence[Any]) -> None:
    """Check an operand of the epilogue."""
    if array is None:
        return
    check_type(name, array, FLOATS)
    pairs = zip(array.shape[::-1], shape[::-1], strict=False)
    if len(array.shape) > len(shape) or any(x != y and x != 1 for x, y in pairs):
        raise cute.ArgumentError(
            f"`{name}` has the shape {array.shape}, which does not broadcast to {tuple(shape)}",
            fix="as in NumPy, its last extents must be those, or 1.",
        )


def result_shape(
    a: Array, b: Array, bias: Array | None, scale_a: Array | None, scale_b: Array | None
) -> tuple[Any, ...]:
    """That of ``a @ b``. The other arrays are checked against it."""
    *batch, m, n = shape = (*batch_of(a, b), a.shape[-2], b.shape[-1])
    check_broadcasts("bias", bias, shape)
    check_broadcasts("scale_a", scale_a, (*batch, m, 1))
    check_broadcasts("scale_b", scale_b, (*batch, 1, n))
    return shape


def result_type(a: Array, name: str | None) -> type[cute.Numeric]:
    if name is not None and name not in _OUT_TYPES:
        raise cute.ArgumentError(
            f"`out_dtype` cannot be {name}", fix=f"use {' or '.join(_OUT_TYPES)}."
        )
    default = cute.BFloat16 if a.dtype.width == 8 else a.dtype
    return default if name is None else _OUT_TYPES[name]


def check_out(out: Array, result: Result, *, has_type: bool) -> None:
    """If the caller `has_type` in `out_dtype`, then `out` must have that one."""
    check_shape("out", out, result.shape, fix="pass an array of the result's shape.")
    check_type("out", out, [result.dtype] if has_type else FLOATS)
