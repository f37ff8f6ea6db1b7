"""`tile.gemm`: its checks, and batches of matrices."""

from __future__ import annotations

import dis
import sys
from functools import partial
from itertools import product
from math import prod
from types import FrameType
from typing import Any

from cute.arch.operands import immediate
from cute.core import numeric
from cute.core.numeric import Float32, Int32, Integer
from cute.core.tuples import pretty_str
from cute.dialects.ir.builder import current
from cute.errors import ArgumentError, LayoutError, TraceError
from cute.tile.block_scaling import scaled_gemm, unpacked
from cute.tile.joining import stack
from cute.tile.memory import SharedTile
from cute.tile.operations import zeros
from cute.tile.packed import PackedTile
from cute.tile.sparsity import sparse_gemm
from cute.tile.values import Tile, as_sequence, block_threads, check_tile, common_shape, make


def _operand(x: Any, role: str) -> Tile:
    if isinstance(x, SharedTile):
        return x.load()
    return x if isinstance(x, PackedTile) else check_tile(x, role)


def _drops_result(caller: FrameType) -> bool:
    """Whether the call that `caller` is making is a statement, whose result is discarded."""
    following = filter(None, caller.f_code.co_code[caller.f_lasti + 2 :: 2])  # Caches are zeros.
    return next(following, None) == dis.opmap["POP_TOP"]


def gemm(
    a: Tile | SharedTile,
    b: Tile | SharedTile,
    acc: Tile | SharedTile | None = None,
    *,
    scale_a: Tile | SharedTile | None = None,
    scale_b: Tile | SharedTile | None = None,
    metadata: Tile | SharedTile | None = None,
    warps: tuple[int, int] | None = None,
) -> Tile:
    """Compute ``a @ b + acc``, on the tensor cores where the types allow it.

    Args:
        a: A tile of (..., M, K). Axes before the last two are a batch, and broadcast as in NumPy.
        b: A tile of (..., K, N). Write ``b.T`` for one that is loaded as (N, K).
        acc: A tile that broadcasts to (..., M, N). By default the sum starts from zero, in
            `Float32`, `Int32` or `Float64`.
        scale_a: Scale factors for equal blocks of `a`. Each extent divides that of `a`: for MX
            formats it is (M, K / 32). It can have any type of float.
        scale_b: The same for `b`: (K / 32, N) for MX formats, and (K / 128, N / 128) for blocks of
            128 by 128.
        metadata: For a 2:4 sparse `a` of shape (M, K / 2), a tile of (M, K / 16) 16-bit integers.
            Each holds the positions of eight elements of `a`, in two bits each, low bits first. A
            position is an index into a group of four columns, and a group's two positions must be
            in increasing order.
        warps: The arrangement of the block's warps over the result, as (rows, columns).

    Returns:
        A tile of (..., M, N), with the type of `acc`.

    Raises:
        LayoutError: If the shapes do not match.
        ArgumentError: If the types cannot be multiplied, or cannot be accumulated in the type of
            `acc`.

    Example:
        ``acc = tile.gemm(a, b.T, acc, scale_a=a_scales, scale_b=b_scales.T)``

    Example:
        >>> @cute.kernel
        ... def gram(x, out):
        ...     rows = tile.load(x, (0, 0), (16, 16))
        ...     tile.store(out, tile.gemm(rows, rows.T), (0, 0))
        >>> x, out = np.float16([[1, 2], [3, 4]]), np.zeros((2, 2), np.float32)
        >>> gram(x, out).launch(block=32)
        >>> out.tolist()
        [[5.0, 11.0], [11.0, 25.0]]
    """
    if acc is not None and _drops_result(sys._getframe(1)):
        raise TraceError(
            f"the result of this gemm is dropped, and the {acc!r:.80} stays as it was",
            fix="write `acc = tile.gemm(a, b, acc)`.",
        )
    a, b = _operand(a, "`a`"), _operand(b, "`b`")
    if (
        min(len(a.shape), len(b.shape)) < 2
        or a.shape[-1] * (1 if metadata is None else 2) != b.shape[-2]
    ):
        raise LayoutError(
            f"cannot multiply the {a!r} by the {b!r}",
            fix="pass (M, K) and (K, N), or a sparse (M, K / 2); transpose one with `.T`.",
        )
    if metadata is not None and not (scale_a is scale_b is None):
        raise ArgumentError(
            "a gemm cannot be both sparse and block-scaled", fix="multiply by the factors yourself."
        )
    given = {"`acc`": acc, "`scale_a`": scale_a, "`scale_b`": scale_b, "`metadata`": metadata}
    others = [x if x is None else check_tile(_operand(x, role), role) for role, x in given.items()]
    return _batched(_split(warps), a, b, *others)


def _split(warps: Any) -> tuple[int, ...]:
    split = tuple(
        immediate(each, "a count of warps", range(1, 33)) for each in as_sequence(warps or ())
    )
    in_block = block_threads() // current().target.warp_size
    if split and (len(split) != 2 or prod(split) != in_block):
        raise LayoutError(
            f"the block has {in_block} warps, which cannot be split as {warps}",
            fix="give two counts with that product, or leave `warps` out.",
        )
    return split


def _batched(split: tuple[int, ...], a: Tile, b: Tile, *others: Any) -> Tile:
    """One GEMM for each matrix of the batch; or one for all, if they share `b`."""
    acc, scale_a, scale_b, metadata = others
    batch = common_shape([zeros(x.shape[:-2]) for x in (a, b) if len(x.shape) > 2] or [zeros(())])
    shape, multiply = (*batch, a.shape[-2], b.shape[-1]), partial(_plain, split)
    acc = acc if acc is None else acc.broadcast_to(shape)
    is_scaled = scale_a is not None or scale_b is not None
    if not batch:
        if metadata is not None:
            return sparse_gemm(a, b, acc, metadata, split, multiply)
        if is_scaled:
            return scaled_gemm(a, b, acc, (scale_a, scale_b), split, multiply)
        return multiply(*unpacked(a, b), acc)
    if len(b.shape) == 2 and not is_scaled and metadata is None:
        rows = acc if acc is None else acc.reshape(-1, shape[-1])
        return multiply(*unpacked(a.reshape(-1, a.shape[-1]), b), rows).reshape(shape)

    def matrix(x: Any, at: tuple[int, ...]) -> Any:
        if x is None or len(x.shape) <= 2:
            return x
        zeros(x.shape[:-2]).broadcast_to(batch)  # It raises an error if they do not match.
        own = zip(at[len(at) + 2 - len(x.shape) :], x.shape, strict=False)
        return x[tuple(index % extent for index, extent in own)]

    products = [
        _batched(split, *(matrix(x, at) for x in (a, b, acc, *others[1:])))
        for at in product(*map(range, batch))
    ]
    return stack(products).reshape(shape)


def _plain(split: tuple[int, ...], a: Tile, b: Tile, acc: Tile | None) -> Tile:
    if a.dtype is not b.dtype and numeric.adapts_to(a.dtype, b.dtype):
        a, b = (each.to(numeric.promote(a.dtype, b.dtype)) for each in (a, b))
    is_integer = issubclass(a.dtype, Integer)
    if a.dtype is not b.dtype and not (
        a.dtype.width == b.dtype.width == 8 and issubclass(b.dtype, Integer) == is_integer
    ):
        raise ArgumentError(
            f"cannot multiply {a.dtype} by {b.dtype}", fix="convert one with `.to`."
        )
    shape = (a.shape[0], b.shape[1])
    widest = a.dtype if a.dtype.width == 64 else Int32 if is_integer else Float32
    acc = zeros(shape, widest) if acc is None else acc
    acc = acc.to(widest) if numeric.adapts_to(acc.dtype, widest) and acc.dtype.is_weak else acc
    if (
        issubclass(acc.dtype, Integer) != is_integer
        or not acc.dtype.has_arithmetic
        or (acc.dtype.width < max(a.dtype.width, 16))
    ):
        raise ArgumentError(
            f"a gemm of {a.dtype} cannot accumulate in {acc.dtype}", fix=f"make `acc` of {widest}."
        )
    return make("gemm", acc.dtype, shape, a=a, b=b, acc=acc, split=pretty_str(split))
