"""Argument checks that all the attention functions share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import cute
from cute.kernels.arrays import HALF_TYPES, check_rank, check_shape, check_type
from cute.kernels.fmha.config import MAX_HEAD_DIM
from cute.kernels.fmha.expressions import Index, indexed_modes, parsed
from cute.kernels.fmha.rows import MAX_LENGTH
from cute.kernels.options import is_symbolic
from cute.runtime.dlpack import Array
from cute.runtime.optional_torch import torch

INDICES = (cute.Int32, cute.Int64)
_FLOATS = (*HALF_TYPES, cute.Float32)
_FP8_TYPES = (cute.Float8E4M3FN, cute.Float8E5M2)
_MAX_SCALE = 1e30
_MIN_BLOCK = 16


def _check_same_type(first: str, like: Array, name: str, array: Array) -> None:
    if array.dtype is not like.dtype:
        raise cute.ArgumentError(
            f"`{first}` holds {like.dtype}, but `{name}` holds {array.dtype}",
            fix="convert one to the other's type.",
        )


def check_types(**arrays: Array) -> None:
    """Check that they all have the same 16-bit type."""
    first, *_ = arrays.items()
    for name, array in arrays.items():
        check_type(name, array, HALF_TYPES)
        _check_same_type(*first, name, array)


def result_type(arrays: dict[str, Array]) -> type[cute.Numeric]:
    """Check the types of Q, K and V, of which K and V, or all three, may be fp8."""
    (query_name, q), (key_name, k), (value_name, v) = arrays.items()
    for name, array in arrays.items():
        check_type(name, array, (*HALF_TYPES, *_FP8_TYPES))
    if k.dtype not in _FP8_TYPES or q.dtype in _FP8_TYPES:
        _check_same_type(query_name, q, key_name, k)
    _check_same_type(key_name, k, value_name, v)
    return q.dtype if q.dtype in HALF_TYPES else cute.BFloat16


def check_heads(q: Array, k: Array, v: Array, mode: int, fix: str) -> None:
    """Check the number of heads, which is the extent of `mode`, and their dimensions."""
    heads, kv_heads, dims = q.shape[mode], k.shape[mode], (q.shape[-1], v.shape[-1])
    if heads % kv_heads if kv_heads else heads:
        raise cute.ArgumentError(
            f"the {heads} heads of `q`, {q.shape}, cannot share the {kv_heads} of `k`, {k.shape}",
            fix=f"{fix}, with a whole number of heads of `q` for each of `k`. If the axes are in "
            "another order, pass a transposed view.",
        )
    if dims[0] > MAX_HEAD_DIM or dims[1] > MAX_HEAD_DIM:
        raise cute.ArgumentError(
            "the head dimensions are {} and {}".format(*dims),
            fix=f"use at most {MAX_HEAD_DIM}; for latent attention, call mla_decode.",
        )


def check_batch(q: Array, k: Array, v: Array) -> None:
    """Check the shapes of three arrays of (batch, heads, length, head_dim)."""
    (batch, _, _, head_dim), (_, kv_heads, length, _) = q.shape, k.shape
    fix = "give it the batch and head dimension of `q`."
    check_shape("k", k, (batch, kv_heads, length, head_dim), fix=fix)
    fix = "give it the batch, heads and length of `k`."
    check_shape("v", v, (batch, kv_heads, length, v.shape[3]), fix=fix)
    check_heads(q, k, v, 1, "pass (batch, heads, length, head_dim)")


def check_scoring(given: Any, limits: dict[Index, Any]) -> None:
    """Check the arguments that become a `Scoring`. `limits` has how far each index goes."""
    if given.softcap is not None and not 1 / _MAX_SCALE < given.softcap <= _MAX_SCALE:
        raise cute.ArgumentError(
            f"`softcap` cannot be {given.softcap}", fix="pass a positive number, or None."
        )
    if not 0 <= given.dropout < 1:
        raise cute.ArgumentError(
            f"`dropout` cannot be {given.dropout}", fix="pass a probability from 0 to below 1."
        )
    if given.v_scale is not None and given.values[2].dtype not in _FP8_TYPES:
        raise cute.ArgumentError(
            f"`v_scale` is given, but the values hold {given.values[2].dtype}",
            fix="leave it out, unless they are fp8.",
        )
    if given.seed:
        check_type("seed", given.seed, INDICES)
        check_shape("seed", given.seed, (1,), fix="pass an array of one integer.")
    if given.sinks:
        check_type("sinks", given.sinks, _FLOATS)
        check_shape(
            "sinks", given.sinks, (limits[Index.HEAD],), fix="give one for each head of `q`."
        )
    for name, types in (("bias", _FLOATS), ("mask", [cute.Boolean])):
        if array := getattr(given, name):
            check_type(name, array, types)
            check_rank(name, array, [4], "(batch, heads, queries, keys), or fewer leading axes")
            pairs = zip(array.shape, limits.values(), strict=True)
            shape = [1 if extent == 1 else limit for extent, limit in pairs]
            fix = "give each axis that of the scores, (batch, heads, queries, keys), or 1."
            check_shape(name, array, shape, fix=fix)
    for name in ("score_mod", "mask_mod"):
        for number, mode, index in indexed_modes(parsed(getattr(given, name)) or ()):
            if (shape := getattr(given, f"captured{number}").shape)[mode] < limits.get(index, 0):
                raise cute.ArgumentError(
                    f"`{name}` reads axis {mode} of a tensor of {shape} at the {index.value} index",
                    fix=f"give that axis at least {limits[index]} elements.",
                )


def check_extents(**arrays: Array) -> None:
    """Separate from the shape checks, so that `torch.compile` does not guard on each extent."""
    for name, array in arrays.items():
        if any(extent > MAX_LENGTH for extent in array.shape):
            raise cute.ArgumentError(
                f"`{name}` has the shape {array.shape}",
                fix=f"pass it in parts, with no extent above {MAX_LENGTH:,}.",
            )


def check_lengths(name: str, lengths: Array | None, batch: int) -> None:
    if lengths is not None:
        check_type(name, lengths, INDICES)
        check_shape(name, lengths, (batch,), fix="give one integer for each sequence.")


def _scalar(x: Any) -> Any:
    """To `torch.compile`, a NumPy scalar is an array with no dimensions."""
    return x.item() if isinstance(x, (np.ndarray, np.generic)) and x.ndim == 0 else x


def number(name: str, x: Any) -> float | None:
    if x is None or type(x) is float:
        return x
    if not isinstance(x := _scalar(x), int | float):
        raise cute.ArgumentError(f"`{name}` cannot be {x!r:.80}", fix="pass a Python float.")
    return float(x)


def integer(name: str, x: Any, minimum: int, otherwise: str = "") -> int:
    """`otherwise` is appended to the error's fix, and says what else the argument may be."""
    if is_symbolic(x) and x >= minimum:
        return torch.sym_min(x, MAX_LENGTH)
    if isinstance(x := _scalar(x), bool) or not isinstance(x, int) or x < minimum:
        raise cute.ArgumentError(
            f"`{name}` cannot be {x!r:.80}", fix=f"pass an int of {minimum} or more{otherwise}."
        )
    return min(x, MAX_LENGTH)


def flag(name: str, x: Any) -> bool:
    """The error has a hint for `causal`, as PyTorch takes a mask in that position."""
    if x is True or x is False:
        return x
    if not isinstance(x := _scalar(x), int):
        hint = " Pass a mask by keyword, as `mask=`." * (name == "causal")
        raise cute.ArgumentError(f"`{name}` cannot be {x!r:.80}", fix=f"pass True or False.{hint}")
    return bool(x)


def block_extent(x: Any) -> int:
    if (extent := integer("block", x, _MIN_BLOCK)) % _MIN_BLOCK:
        raise cute.ArgumentError(
            f"a block cannot have the extent {x}", fix=f"use a multiple of {_MIN_BLOCK}."
        )
    return extent


def scale_for(q: Array, scale: float | None) -> float:
    if scale is not None and not abs(scale) <= _MAX_SCALE:
        raise cute.ArgumentError(
            f"`scale` cannot be {scale}", fix=f"pass a number within {_MAX_SCALE} of zero."
        )
    return 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale


def is_positive(scale: float) -> bool:
    """Whether it is still positive as a float32, with denormals flushed to zero."""
    return scale > 1 / _MAX_SCALE


def with_four_modes(x: Any) -> Any:
    """A view with leading modes of extent 1. A non-array is left for the operator to refuse."""
    rank = getattr(x, "ndim", 4)
    return x[(None,) * (4 - rank)] if 0 < rank < 4 else x
