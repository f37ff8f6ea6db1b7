"""GEMMs whose first operand is 2:4 sparse: two of each four neighbours along K are stored."""

from __future__ import annotations

from collections.abc import Callable

from cute.core.numeric import DTYPES, Float32, Int16, Uint16
from cute.core.tuples import pretty_str
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import where
from cute.errors import ArgumentError, LayoutError
from cute.tile.compiler import backend_for
from cute.tile.operations import iota, zeros
from cute.tile.values import Tile, block_threads, make

_PER_WORD = 16
"""The columns that a word of metadata describes."""


def sparse_gemm(
    a: Tile,
    b: Tile,
    acc: Tile | None,
    metadata: Tile,
    split: tuple[int, ...],
    multiply: Callable[[Tile, Tile, Tile | None], Tile],
) -> Tile:
    """If the target has no sparse MMA for it, `multiply` gets the dense `a`."""
    if metadata.dtype not in (Int16, Uint16) or a.dtype.width < 8:
        raise ArgumentError(
            f"a sparse gemm cannot take {a.dtype} with metadata of {metadata.dtype}",
            fix="give elements of 8 bits or more, and metadata of Uint16 or Int16.",
        )
    m, (k, n) = a.shape[0], b.shape
    if k % _PER_WORD or metadata.shape != (m, k // _PER_WORD):
        raise LayoutError(
            f"metadata of {metadata.shape} does not describe a matrix of {(m, k)}",
            fix=f"give each row one word for each {_PER_WORD} of K.",
        )
    metadata, backend = metadata.bitcast(Uint16), backend_for(current().target)
    is_native = a.dtype is b.dtype and (acc is None or acc.dtype is Float32 or acc.dtype.is_weak)
    if not (is_native and backend.sparse_tiling(a.dtype, (m, n, k), block_threads(), split)):
        return multiply(_dense(a, metadata), b, acc)
    acc = zeros((m, n), Float32) if acc is None else acc.to(Float32)
    given = {"acc": acc, "metadata": metadata, "split": pretty_str(split)}
    return make("sparse_gemm", Float32, (m, n), a=a, b=b, **given)


def _dense(a: Tile, metadata: Tile) -> Tile:
    rows, places = a.shape[0], iota(4).to(Uint16)
    codes = (metadata[:, :, None] >> places * 4).reshape(rows, -1, 1)
    pairs = a.bitcast(DTYPES[f"u{a.dtype.width}"]).reshape(rows, -1, 2)
    second = where(codes >> 2 & 3 == places, pairs[:, :, 1:], 0)
    dense: Tile = where(codes & 3 == places, pairs[:, :, :1], second)
    return dense.reshape(rows, -1).bitcast(a.dtype)
