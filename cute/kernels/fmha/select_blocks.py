"""`select_blocks`: a mask of each row's best scores."""

from __future__ import annotations

import math
from typing import Any

import cute
from cute import arch, tile
from cute.kernels.arrays import HALF_TYPES, ArrayT, Result, check_rank, check_type
from cute.kernels.fmha import checks
from cute.kernels.fmha.launching import Call, Passed, elementwise_operand
from cute.kernels.operators import Operator
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array
from cute.tile import Tile

_INDEX_BITS = 14
MAX_BLOCKS = 1 << _INDEX_BITS
_MIN_WIDTH, _PER_THREAD = 256, 16


def _sort_keys(scores: Tile) -> Any:
    """Integer keys that sort as the scores do. Of two equal scores, the earlier is greater."""
    bits = tile.where(scores == 0, 0, scores.bitcast(cute.Int32)).to(cute.Int64)
    ordered = tile.where(bits < 0, -1 - bits, bits + (1 << 31))
    return ordered << _INDEX_BITS | (MAX_BLOCKS - 1 - tile.iota(scores.shape[0]))


@cute.kernel
def select_kernel(
    scores: cute.Tensor, mask: cute.Tensor, most: Any, least: Any, width: cute.Constexpr[int]
) -> None:
    at = (*cute.idx2crd(arch.block_idx()[0], scores.shape[:3]), 0)
    row = tile.load(scores, at, width, fill=-math.inf).to(cute.Float32)
    least = least.to(scores.element_type).to(cute.Float32)
    is_kept = (row >= least) & (row > -math.inf)
    sort_keys, cutoff = tile.where(is_kept, _sort_keys(row), 0), cute.Int64(0)
    if most < scores.shape[3]:
        # Radix select: find the highest cutoff that more than `most` keys reach, a bit at a time.
        for bit in range(31 + _INDEX_BITS, -1, -1):
            raised = cutoff | cute.Int64(1) << bit
            cutoff = raised if (sort_keys >= raised).to(cute.Int32).sum() > most else cutoff
    tile.store(mask, sort_keys > cutoff, at)


@cute.jit
def select(
    scores: cute.Tensor,
    mask: cute.Tensor,
    most: cute.Int32,
    least: cute.Float32,
    width: cute.Constexpr[int],
) -> None:
    select_kernel(scores, mask, most, least, width).launch(
        grid=cute.size(scores.shape[:3]), block=max(width // _PER_THREAD, arch.WARP_SIZE)
    )


def _results(scores: Array, *_: Any) -> list[Result]:
    check_rank("scores", scores, [4], "one to four dimensions, with the blocks of keys last")
    check_type("scores", scores, (*HALF_TYPES, cute.Float32))
    return [Result(cute.Boolean, scores.shape)]


def _plan(scores: Array, most: int, least: float, mask: Array) -> Call | None:
    if (blocks := scores.shape[3]) > MAX_BLOCKS:
        raise cute.ArgumentError(
            f"a row of `scores` has {blocks:,} blocks",
            fix=f"use larger blocks, so that there are at most {MAX_BLOCKS:,}.",
        )
    if math.isnan(least):
        raise cute.ArgumentError("`threshold` cannot be nan", fix="pass a number, or None.")
    if 0 in scores.shape:
        return None
    width = max(1 << (blocks - 1).bit_length(), _MIN_WIDTH)
    arrays = Passed(0, elementwise_operand(scores)), Passed(3, elementwise_operand(mask))
    numbers = cute.Int32(most), cute.Float32(least)
    return Call(select, machine_of(scores.device), *arrays, *numbers, width)


_OPERATOR = Operator(
    "select_blocks", "(Tensor scores, SymInt top_k, float threshold) -> Tensor", _results, _plan
)


def select_blocks(
    scores: ArrayT, top_k: int | None = None, *, threshold: float | None = None
) -> ArrayT:
    """Mark the best scores along the last axis, as a mask for `block_sparse_attention`.

    The earlier of equal scores wins. A score of ``-inf`` or NaN is never marked, so ``-inf`` rules
    a block out and ``+inf`` forces one in.

    Args:
        scores: bfloat16, float16 or float32, with up to four axes. The last has the blocks of keys.
        top_k: Mark only the greatest `top_k` of each row.
        threshold: Mark only the scores that reach this. It is rounded to their type, as in
            ``scores >= threshold``.

    Returns:
        A Boolean array with the shape of `scores`.

    Raises:
        ArgumentError: If neither `top_k` nor `threshold` is given, or a row is too long.
    """
    if top_k is None and threshold is None:
        raise cute.ArgumentError(
            "nothing says which blocks to keep", fix="pass `top_k` or `threshold`."
        )
    most = MAX_BLOCKS if top_k is None else checks.integer("top_k", top_k, 0)
    least = -math.inf if threshold is None else checks.number("threshold", threshold)
    scores = scores.detach() if getattr(scores, "requires_grad", False) else scores
    return _OPERATOR(checks.with_four_modes(scores), most, least).reshape(scores.shape)
