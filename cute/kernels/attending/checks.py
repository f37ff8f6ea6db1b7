"""What every kind of attention asks of its arguments."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import cute
from cute.kernels.arrays import HALVES, Result, check_rank, check_shape, check_type
from cute.kernels.attending.bands import MAX_LENGTH
from cute.kernels.attending.config import MAX_SIZE
from cute.runtime.dlpack import Array

INDICES = (cute.Int32, cute.Int64)
_LARGEST_SCALE = 1e30
_SMALLEST_BLOCK = 16


def check_types(**arrays: Array) -> None:
    (first, like), *_ = arrays.items()
    for name, array in arrays.items():
        check_type(name, array, HALVES)
        if array.dtype is not like.dtype:
            raise cute.ArgumentError(
                f"`{first}` holds {like.dtype}, but `{name}` holds {array.dtype}",
                fix="convert one to the other's type.",
            )


def result_of(q: Array, k: Array, v: Array) -> Result:
    for name, array in {"q": q, "k": k, "v": v}.items():
        check_rank(name, array, [4], "(batch, heads, length, size)")
    check_types(q=q, k=k, v=v)
    (batch, heads, _, size), (_, sources, length, _) = q.shape, k.shape
    check_shape("k", k, (batch, sources, length, size), fix="give it the batch and size of `q`.")
    fix = "give it the batch, heads and length of `k`."
    check_shape("v", v, (batch, sources, length, v.shape[3]), fix=fix)
    if heads % sources if sources else heads:
        raise cute.ArgumentError(
            f"the {heads} heads of `q`, {q.shape}, cannot share the {sources} of `k`, {k.shape}",
            fix="pass (batch, heads, length, size), with a whole number of heads of `q` for each "
            "of `k`. If the length comes first, pass `x.transpose(1, 2)`, which copies nothing.",
        )
    if size > MAX_SIZE or v.shape[3] > MAX_SIZE:
        raise cute.ArgumentError(
            f"the heads have the sizes {size} and {v.shape[3]}",
            fix=f"use at most {MAX_SIZE}; for latent attention, call mla_decode.",
        )
    return Result(q.dtype, (*q.shape[:3], v.shape[3]))


def check_extents(**arrays: Array) -> None:
    """Apart from the shapes, so that `torch.compile` does not guard on each extent."""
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


def whole(name: str, x: Any, least: int, otherwise: str = "") -> int:
    """`otherwise` ends the fix, with what else the argument may be."""
    if isinstance(x := _scalar(x), bool) or not isinstance(x, int) or x < least:
        raise cute.ArgumentError(
            f"`{name}` cannot be {x!r:.80}", fix=f"pass an int of {least} or more{otherwise}."
        )
    return min(x, MAX_LENGTH)


def flag(name: str, x: Any) -> bool:
    """PyTorch has a mask where `causal` stands here."""
    if not isinstance(x := _scalar(x), int):
        hint = " For a mask of blocks, call block_sparse_attention." * (name == "causal")
        raise cute.ArgumentError(f"`{name}` cannot be {x!r:.80}", fix=f"pass True or False.{hint}")
    return bool(x)


def block_extent(x: Any) -> int:
    if (extent := whole("block", x, _SMALLEST_BLOCK)) % _SMALLEST_BLOCK:
        raise cute.ArgumentError(
            f"a block cannot have the extent {x}", fix=f"use a multiple of {_SMALLEST_BLOCK}."
        )
    return extent


def scale_for(q: Array, scale: float | None) -> float:
    if scale is not None and not abs(scale) <= _LARGEST_SCALE:
        raise cute.ArgumentError(
            f"`scale` cannot be {scale}", fix=f"pass a number within {_LARGEST_SCALE} of zero."
        )
    return 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale


def is_positive(scale: float) -> bool:
    """Even as a float32 that is flushed to zero."""
    return scale > 1 / _LARGEST_SCALE


def with_four_modes(x: Any) -> Any:
    """A view with new first modes. What is no array is left for the operator to refuse."""
    rank = getattr(x, "ndim", 4)
    return x[(None,) * (4 - rank)] if 0 < rank < 4 else x
