"""`append_kv`: writing new keys and values into a dense or a paged cache."""

from __future__ import annotations

import cute
from cute import tile
from cute.kernels.arrays import ArrayLike, Result, check_rank, check_shape, check_type
from cute.kernels.layers.tiling import FLOATS, INDICES, Tiling, heads_spec, heads_tiling
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.launching import launcher, spec_of
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array
from cute.testing import assert_


@cute.kernel
def append_kv_kernel(
    tiling: Tiling,
    k: cute.Tensor,
    v: cute.Tensor,
    k_cache: cute.Tensor,
    v_cache: cute.Tensor,
    lengths: cute.Tensor,
    page_table: cute.Tensor | None,
) -> None:
    sequence, head, token = tiling.head_coordinates(k)
    column, (_, pages, _, slots, _) = (tiling.rows, 1), k_cache.shape
    is_new = sequence < k.shape[1]
    start = tile.load(lengths, (tile.minimum(sequence, lengths.shape[0] - 1), 0), column)
    page, slot = sequence.to(cute.Int64), start.to(cute.Int64) + token
    if page_table is not None:
        page = tile.load(page_table, (sequence, slot // slots), column, fill=-1).to(cute.Int64)
        slot %= slots
    fits = (start >= 0) & (slot < slots) & (page >= 0) & (page < pages)
    assert_((fits | ~is_new).to(cute.Int32).min() == 1, "a new token lies outside the cache")
    at = 0, tile.where(is_new, page, -1).to(cute.Int32), head, slot.to(cute.Int32), 0
    keys, values = [tile.load(x, (0, sequence, head, token, 0), tuple(tiling)) for x in (k, v)]
    tile.store(k_cache, keys.to(k_cache.element_type), at)
    tile.store(v_cache, values.to(v_cache.element_type), at)


def _no_results(
    k: Array, v: Array, k_cache: Array, v_cache: Array, lengths: Array, page_table: Array | None
) -> list[Result]:
    for name, array in {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}.items():
        check_rank(name, array, [4], "(batch, heads, length, head_dim)")
        check_type(name, array, FLOATS)
    batch, heads, _, head_dim = k.shape
    check_shape("v", v, k.shape, fix="give it the shape of `k`.")
    shape = batch if page_table is None else k_cache.shape[0], heads, k_cache.shape[2], head_dim
    fix = "pass (batch, heads, capacity, head_dim), or (pages, heads, page_size, head_dim)."
    check_shape("k_cache", k_cache, shape, fix=fix)
    check_shape("v_cache", v_cache, shape, fix=fix)
    check_type("lengths", lengths, INDICES)
    if lengths.shape:
        check_shape("lengths", lengths, (batch,), fix="give one for each sequence, or a scalar.")
    if page_table is not None:
        check_type("page_table", page_table, INDICES)
        check_rank("page_table", page_table, [2], "(batch, pages of a sequence)")
        fix = "give a row for each sequence."
        check_shape("page_table", page_table, (batch, page_table.shape[1]), fix=fix)
    return []


def _plan(
    k: Array, v: Array, k_cache: Array, v_cache: Array, lengths: Array, page_table: Array | None
) -> Launch | None:
    if 0 in k.shape:
        return None
    if 0 in k_cache.shape:
        raise cute.ArgumentError(f"`k_cache` of {k_cache.shape} is empty", fix="pass a larger one.")
    specs = *map(heads_spec, (k, v, k_cache, v_cache)), spec_of(lengths, 0), spec_of(page_table)
    return launcher(machine_of(k.device), append_kv_kernel, heads_tiling("k", k), *specs)


_append = Operator(
    "append_kv",
    "(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor lengths, "
    "Tensor? page_table) -> ()",
    _no_results,
    _plan,
)


def append_kv(
    k: ArrayLike,
    v: ArrayLike,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    lengths: ArrayLike,
    *,
    page_table: ArrayLike | None = None,
) -> None:
    """Write new keys and values after those that a cache holds, in one launch.

    The lengths stay on the device, so a CUDA graph can replay the call. A token that lies outside
    the cache fails an assertion in the kernel.

    Args:
        k: The new keys, of (batch, heads, tokens, head_dim), with any strides.
        v: The new values, of the same shape.
        k_cache: (batch, heads, capacity, head_dim), or with a page table (pages, heads, page_size,
            head_dim). For another order of axes, pass a transposed view.
        v_cache: An array of the same shape.
        lengths: How many tokens each sequence already has: an integer array of (batch,), or one
            with no dimensions for all. It is not updated.
        page_table: The pages of each sequence in order, of (batch, pages of a sequence).

    Raises:
        ArgumentError: The shapes do not fit, or a cache shares memory with another argument.
    """
    _append(k, v, k_cache, v_cache, lengths, page_table)
