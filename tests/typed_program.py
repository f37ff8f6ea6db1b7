"""A user's program, which `make lint` type-checks and `test_typed_program.py` runs.

Each ``type: ignore`` marks a planted mistake. mypy reports a comment that silences nothing, so the
check fails if a mistake goes unnoticed.
"""

from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import cute
from cute import tile
from cute.tile import Tile

Matrix = NDArray[np.float32]


@cute.kernel
def scores_kernel(
    a: cute.Tensor, b: cute.Tensor, out: cute.Tensor, scale: cute.Float32, rows: cute.Constexpr[int]
) -> None:
    first = cute.arch.block_idx()[0] * rows
    left = assert_type(tile.load(a, (first, 0), (rows, 16)), Tile)
    scores = assert_type(tile.gemm(left, tile.load(b, shape=(16, 16)).T) * scale, Tile)
    weights = assert_type(cute.exp(scores - scores.max(1, keepdims=True)), Tile)
    assert_type(tile.where(scale < scores, 0, 1 - scores[:, :8].sum(1)[:, None]), Tile)
    tile.store(out, weights / weights.sum(1, keepdims=True), (first, 0))


@cute.jit
def scores(
    a: cute.Tensor,
    b: cute.Tensor,
    out: cute.Tensor,
    scale: cute.Float32,
    rows: cute.Constexpr[int] = 16,
) -> None:
    blocks = cute.ceil_div(a.shape[0], rows)
    scores_kernel(a, b, out, scale, rows=rows).launch(grid=(blocks, 1), block=32)


tuned_scores = cute.autotune({"rows": [16, 32]})(scores)


@cute.autotune({"rows": [16, 32]})
@cute.jit
def without_a_default(a: cute.Tensor, out: cute.Tensor, rows: cute.Constexpr[int]) -> None:
    scores(a, a, out, 1.0, rows)


@cute.kernel
def sums_kernel(x: cute.Tensor, out: cute.Tensor) -> None:
    rows = assert_type(cute.zipped_divide(x, (1, 4)), cute.Tensor)
    assert_type(cute.logical_divide(cute.make_layout(8), 4), cute.Layout)
    mine = assert_type(cute.local_tile(rows, (4,), (0,)).load(), cute.TensorSSA)
    total = assert_type(cute.arch.warp_reduction_sum(cute.Float32(mine[0])), cute.Float32)
    if assert_type(cute.arch.vote_any_sync(total > 0), cute.Boolean):
        cute.arch.atomic_add(out.iterator, total)


class Counter:
    @cute.jit
    def after(self, n: cute.Int32, *, step: cute.Constexpr[int] = 1) -> cute.Int32:
        assert_type(n * cute.Float32(0.5) + 1, cute.Float32)
        assert_type((n > 0) & (n < 8), cute.Boolean)
        assert_type((n > 0) + (n > 1), cute.Int32)
        assert_type(n + cute.Int64(1), cute.Integer)
        return assert_type((2 * n >> 1) + step, cute.Int32)


def softmax_of_product(a: Matrix, b: Matrix) -> Matrix:
    out = np.empty_like(a)
    scores(a, b, out, 1.0, rows=16)
    assert Counter().after(3, step=2) == 5
    return out


def with_the_library(a: Matrix, b: Matrix) -> Matrix:
    tuned_scores(a, b, np.empty_like(a), 1.0)
    product = assert_type(cute.kernels.gemm(a, b.T, activation=tile.sigmoid), Matrix)
    return assert_type(cute.kernels.softmax(product), Matrix)


def mistakes(a: Matrix, t: cute.Tensor, x: Tile, n: cute.Int32, f: cute.Float32) -> None:
    without_a_default(a, a)  # This one is right.
    scores_kernel(t, t, t, f, 16).launch(blok=3)  # type: ignore[call-arg]
    scores_kernel(t, t, t, f, 16).launch(block=1.5)  # type: ignore[arg-type]
    scores_kernel(t, t, t).launch(block=32)  # type: ignore[call-overload]
    scores(a, a, a, 1.0, row=16)  # type: ignore[call-overload]
    scores(a, a, a, 1.0, rows="16")  # type: ignore[call-overload]
    tuned_scores(a, a, a, scal=1.0)  # type: ignore[call-overload]
    tuned_scores(a, a, a, scale="1")  # type: ignore[call-overload]
    tuned_scores.function(a, a, a, 1.0, row=16)  # type: ignore[call-overload]
    Counter().after(3, steps=2)  # type: ignore[call-overload]
    tile.load(t, (0, 0), (16, 16)).summ()  # type: ignore[attr-defined]
    tile.load(t, (f, 0), (16, 16))  # type: ignore[arg-type]
    tile.store(x, t)  # type: ignore[arg-type]
    tile.gemm(t, x)  # type: ignore[arg-type]
    cute.local_tile(t, (4,), (0,)).load().sum()  # type: ignore[attr-defined]
    cute.arch.shuffle_sync(f, offset=f)  # type: ignore[arg-type]
    _ = x + "1"  # type: ignore[operator]
    _ = f * None  # type: ignore[operator]
    n = n * f  # type: ignore[assignment]
    cute.kernels.attention(a, a, a, casual=True)  # type: ignore[call-arg]
    cute.kernels.attention(a, a, a).cuda()  # type: ignore[union-attr]
    cute.kernels.gemm(a, [[1.0]])  # type: ignore[arg-type]
    cute.kernels.gemm(a, a).cuda()  # type: ignore[attr-defined]
