"""Argument checks that all the attention functions share."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

import cute
from cute.kernels.arrays import HALF_TYPES, Result, check_rank, check_shape, check_type
from cute.kernels.fmha.config import MAX_HEAD_DIM
from cute.kernels.fmha.masks import MAX_LENGTH
from cute.kernels.options import is_symbolic
from cute.runtime.dlpack import Array

INDICES = (cute.Int32, cute.Int64)
_MAX_SCALE = 1e30
_MIN_BLOCK = 16


def check_types(**arrays: Array) -> None:
    (first, like), *_ = arrays.items()
    for name, array in arrays.items():
        check_type(name, array, HALF_TYPES)
        if array.dtype is not like.dtype:
            raise cute.ArgumentError(
                f"`{first}` holds {like.dtype}, but `{name}` holds {array.dtype}",
                fix="convert one to the other's type.",
            )


def result_of(q: Array, k: Array, v: Array) -> Result:
    for name, array in {"q": q, "k": k, "v": v}.items():
        check_rank(name, array, [4], "(batch, heads, length, head_dim)")
    check_types(q=q, k=k, v=v)
    (batch, heads, _, head_dim), (_, kv_heads, length, _) = q.shape, k.shape
    check_shape(
        "k",
        k,
        (batch, kv_heads, length, head_dim),
        fix="give it the batch and head dimension of `q`.",
    )
    fix = "give it the batch, heads and length of `k`."
    check_shape("v", v, (batch, kv_heads, length, v.shape[3]), fix=fix)
    if heads % kv_heads if kv_heads else heads:
        raise cute.ArgumentError(
            f"the {heads} heads of `q`, {q.shape}, cannot share the {kv_heads} of `k`, {k.shape}",
            fix="pass (batch, heads, length, head_dim), with a whole number of heads of `q` for "
            "each of `k`. If the length comes first, pass `x.transpose(1, 2)`, which is a view.",
        )
    if head_dim > MAX_HEAD_DIM or v.shape[3] > MAX_HEAD_DIM:
        raise cute.ArgumentError(
            f"the head dimensions are {head_dim} and {v.shape[3]}",
            fix=f"use at most {MAX_HEAD_DIM}; for latent attention, call mla_decode.",
        )
    return Result(q.dtype, (*q.shape[:3], v.shape[3]))


def check_extents(**arrays: Array) -> None:
    """Separate from the shape checks, so that `torch.compile` does not guard on each extent."""
    for name, array in arrays.items():
        if max(array.shape) > MAX_LENGTH:
            raise cute.ArgumentError(
                f"`{name}` has the shape {array.shape}",
                fix=f"pass it in parts, with no extent above {MAX_LENGTH:,}.",
            )


def check_lengths(name: str, lengths: Array | None, batch: int) -> None:
    if lengths is not None:
        check_type(name, lengths, INDICES)
        check_shape(name, lengths, (batch,), fix="give one length for each of the batch.")


def _scalar(x: Any) -> Any:
    """To `torch.compile`, a NumPy scalar is an array with no dimensions."""
    return x.item() if isinstance(x, (np.ndarray, np.generic)) and x.ndim == 0 else x


def number(name: str, x: Any) -> float | None:
    if not ((x := _scalar(x)) is None or isinstance(x, int | float)):
        raise cute.ArgumentError(f"`{name}` cannot be {x!r:.80}", fix="pass a Python float.")
    return x if x is None else float(x)


def integer(name: str, x: Any, minimum: int, otherwise: str = "") -> int:
    """`otherwise` is appended to the error's fix, and says what else the argument may be."""
    if is_symbolic(x) and x >= minimum:
        return sys.modules["torch"].sym_min(x, MAX_LENGTH)  # type: ignore[no-any-return]
    if isinstance(x := _scalar(x), bool) or not isinstance(x, int) or x < minimum:
        raise cute.ArgumentError(
            f"`{name}` cannot be {x!r:.80}", fix=f"pass an int of {minimum} or more{otherwise}."
        )
    return min(x, MAX_LENGTH)


def flag(name: str, x: Any) -> bool:
    """The error has a hint for `causal`, as PyTorch takes a mask in that position."""
    if not isinstance(x := _scalar(x), int):
        hint = " For a mask of blocks, call block_sparse_attention." * (name == "causal")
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
