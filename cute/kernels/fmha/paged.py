"""`paged_attention`, on keys and values that are kept in pages of a cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cute
from cute.kernels.arrays import ArrayLike, ArrayT, check_rank, check_shape, check_type
from cute.kernels.fmha import arguments, checks
from cute.kernels.fmha.arguments import Given
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.dense import Window
from cute.kernels.fmha.expressions import Expression, Index
from cute.kernels.fmha.launching import Axes
from cute.kernels.fmha.operators import Operators
from cute.kernels.fmha.rows import MAX_BOUNDED_BYTES, MAX_LENGTH
from cute.kernels.fmha.sequences import Padded, Paged
from cute.kernels.fmha.variation import Variation
from cute.runtime.dlpack import Array


def _reach(x: Array) -> int:
    """The bytes from an array's first element to its last."""
    steps = zip(x.shape, x.strides, strict=True)
    return sum(extent * abs(stride) for extent, stride in steps) * x.dtype.width // 8


class PagedVariation(Variation):
    name, arrays, has_backward = "paged_attention", ("q", "k_cache", "v_cache"), False
    parameters = "Tensor block_table, Tensor seq_lens"
    layout = "(batch, queries, heads, head_dim), or a cache of (pages, page_size, heads, head_dim)"
    query_axes: Axes = (0, 2, 1, 3)
    key_axes: Axes = (0, 2, 1, 3)
    converts_fp8 = allows_negative = False

    def check(self, given: Given) -> None:
        q, k, v = given.values[:3]
        fix = "give it the head dimension of `q`."
        check_shape("k_cache", k, (*k.shape[:3], q.shape[3]), fix=fix)
        fix = "give it the pages, page size and heads of `k_cache`."
        check_shape("v_cache", v, (*k.shape[:3], v.shape[3]), fix=fix)
        checks.check_heads(q, k, v, 2, f"pass {self.layout}")
        check_table(given.block_table, given.seq_lens, q.shape[0], k.shape[1])

    def check_extents(self, given: Given) -> None:
        if self.ragged_capacity(given) > MAX_LENGTH:
            raise cute.ArgumentError(
                f"`block_table` has the shape {given.block_table.shape}",
                fix=f"give a request room for at most {MAX_LENGTH:,} keys.",
            )

    def limits(self, given: Given) -> dict[Index, Any]:
        return dict(zip(Index, self.views(given)[0].shape[:2], strict=False))

    def ragged_capacity(self, given: Given) -> int:
        capacity: int = given.block_table.shape[1] * self.views(given)[1].shape[2]
        return capacity

    def sequences(self, given: Given, tiles: Config, key_tiles: Config | None) -> tuple[Any, Any]:
        _, *caches = self.views(given)
        size = caches[0].shape[2]
        has_whole_tiles = size % tiles.width == 0 and max(map(_reach, caches)) < MAX_BOUNDED_BYTES
        table, lengths = given.passed("block_table"), given.passed("seq_lens")
        pages = Paged(
            self.arrays[1], table, lengths, size, not has_whole_tiles, self.allows_negative
        )
        return Padded("query"), pages

    def lists(self, given: Given, tiles: Config, mask: Expression | None, *, of_keys: bool) -> None:
        return None


def check_table(table: Array, lengths: Array, batch: int, page_size: int) -> None:
    check_rank("block_table", table, [2], "(batch, most pages of a request)")
    check_type("block_table", table, checks.INDICES)
    check_shape("block_table", table, (batch, table.shape[1]), fix="give each request a row.")
    checks.check_lengths("seq_lens", lengths, batch)
    if page_size == 0:
        raise cute.ArgumentError(
            "the cache's pages hold no keys", fix="use a page size of 1 or more."
        )


_OPERATORS = Operators(PagedVariation())


def paged_attention(
    q: ArrayT,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    block_table: ArrayLike,
    seq_lens: ArrayLike,
    causal: bool = True,
    *,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: ArrayT | None = None,
) -> ArrayT | Any:
    """Compute `attention` on a paged cache. The position of a request's last query is its last key.

    Nothing past a request's length reaches its result, and one with no keys gives zeros. Only the
    device reads the table and the lengths, so a CUDA graph can be replayed with new ones.

    Args:
        q: The queries, (batch, queries, heads, head_dim).
        k_cache: The keys, (pages, page_size, key heads, head_dim), of the type of `q` or fp8.
        v_cache: The values, as `k_cache`, but with a head dimension of their own.
        block_table: Integers, (batch, most pages of a request). Request b has its keys in the pages
            ``block_table[b]``, in order.
        seq_lens: How many keys each request has, including those of its queries.
        causal: Hide the keys after a query's position.
        scale: It multiplies the scores; by default, ``head_dim ** -0.5``.
        window: As for `attention`.
        softcap: As for `attention`.
        sinks: As for `attention`.
        score_mod: As for `attention`. It gets a query's position as `q_idx`.
        mask_mod: As for `attention`, with the same indices as `score_mod`.
        q_scale: As for `attention`.
        k_scale: As for `attention`.
        v_scale: As for `attention`.
        batch_invariant: As for `attention`.
        return_lse: Also return the log-sum-exp of each query's scores.
        out: An array to write the result to.

    Returns:
        The result, (batch, queries, heads, head_dim of `v_cache`). With `return_lse`, also a
        float32 array of (batch, heads, queries). Neither has a gradient.

    Raises:
        ArgumentError: If a type, a shape or an option is wrong.
        RunTimeCheckError: On the CPU, if a length is negative or more than its row of the table can
            hold, or if a page that a query can see is not in the cache. A GPU traps.
    """
    shared = arguments.shared(
        *(q, causal, scale, True, window, softcap, sinks, score_mod, mask_mod),
        fp8_scales=(q_scale, k_scale, v_scale),
        batch_invariant=batch_invariant,
    )
    return _OPERATORS((q, k_cache, v_cache, block_table, seq_lens, *shared), return_lse, out)
