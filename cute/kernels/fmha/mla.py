"""`mla_decode`: multi-head latent attention over a paged cache, whose keys contain the values."""

from __future__ import annotations

import math
from typing import Any

import cute
from cute import arch, tile
from cute.kernels import scan
from cute.kernels.array_specs import direct_operand, mainloop_operand
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_rank, check_shape
from cute.kernels.fmha import arguments, checks, config, latent, mla_many_heads
from cute.kernels.fmha.launching import Call, Passed, elementwise_operand
from cute.kernels.fmha.online_softmax import Merger, OnlineSoftmax, Scale, gemm
from cute.kernels.fmha.paged_cache import KEY_DIM, PAGE, VALUE_DIM, PagedCache, Partials, TileConfig
from cute.kernels.fmha.rows import MAX_LENGTH
from cute.kernels.fmha.split_kv import STARTUP_COST, SplitKV, plan_splits_kernel, slot
from cute.kernels.operators import Operator
from cute.kernels.pdl import has_pdl, wait_for_previous_kernel
from cute.kernels.variants import Machine, machine_of
from cute.runtime.dlpack import Array

_MERGING_THREADS, _MERGED_ROWS = 256, 16


@cute.kernel
def decode_kernel(
    tiles: TileConfig,
    q: cute.Tensor,
    cache: PagedCache,
    scale: Scale,
    splits: SplitKV,
    partials: Partials,
    out: cute.Tensor,
) -> None:
    (m, n, _, is_transposed, *_), (head_group, worker, _) = tiles, arch.block_idx()
    wait_for_previous_kernel()
    for request in range(*splits.requests(worker)):
        length = cache.length(request)
        first, end = splits.steps(worker, request, cute.ceil_div(length, n))
        queries = tile.load(q, (request, head_group * m, 0), (m, KEY_DIM))
        softmax = OnlineSoftmax(m, VALUE_DIM, scale, n, is_transposed=is_transposed)
        for step in tile.pipelined(first, end, stages=config.STAGES):
            page = cache.table[request, step * n // PAGE]
            row, count = cache.window(step * n, length, n)
            cache.check(page, count)
            keys = tile.load(
                cache.pages, (page, row, 0), (n, KEY_DIM), evict_first=tiles.is_read_once
            )
            scores = scale.prescale(gemm(queries, keys.T, is_transposed=is_transposed))
            scores = tile.where(tile.iota(n) >= n - count, scores, -math.inf)
            softmax.accumulate(*softmax.exponents(scores), keys[:, :VALUE_DIM])

        (result, *statistics), (first_worker, last_worker) = (
            softmax.result(),
            splits.worker_range(request),
        )
        if first_worker == last_worker:
            tile.store(out, result.to(out.element_type), (request, head_group * m, 0))
        else:
            tile.store(partials.results, result, (slot(worker, first_worker), head_group * m, 0))
            for plane, each in enumerate(statistics):
                at = (plane, slot(worker, first_worker), head_group * m)
                tile.store(partials.statistics, each.reshape(m), at)


@cute.kernel
def merge_kernel(
    tiles: TileConfig, scale: Scale, splits: SplitKV, partials: Partials, out: cute.Tensor
) -> None:
    """Combine a request's split-KV partial results with an online softmax, in a fixed order."""
    (request, head_group, _), n, m = (
        arch.block_idx(),
        tiles.merge_width,
        cute.ceil_div(_MERGED_ROWS, tiles.merge_width),
    )
    wait_for_previous_kernel()
    first_worker, last_worker = splits.worker_range(request)
    if first_worker != last_worker:
        merger = Merger(m, VALUE_DIM, scale)
        for first in range(first_worker, last_worker + 1, n):
            workers = first + tile.iota(n)
            slots = tile.where(workers <= last_worker, slot(workers, first_worker), -1)
            row_maxes, row_sums = (
                tile.load(partials.statistics, (plane, slots, head_group * m), (n, m))[:, :, None]
                for plane in range(2)
            )
            results = tile.load(partials.results, (slots, head_group * m, 0), (n, m, VALUE_DIM))
            merger.add(results, row_maxes, row_sums)
        tile.store(out, merger.result()[0].to(out.element_type), (request, head_group * m, 0))


def decode(
    tiles: TileConfig,
    q: cute.Tensor,
    cache: PagedCache,
    scaling: Scale,
    splits: SplitKV,
    partials: Partials,
    out: cute.Tensor,
) -> None:
    (batch, heads, _), count = q.shape, splits.workers.shape[0]
    plan_splits_kernel(cache.lengths, cache.longest, tiles.width, splits).launch(
        grid=count, block=scan.THREADS
    )
    kernel = mla_many_heads.many_heads_kernel if tiles.cluster_blocks else decode_kernel
    kernel(tiles, q, cache, scaling, splits, partials, out).launch(
        grid=(cute.ceil_div(heads, tiles.heads), count),
        block=mla_many_heads.THREADS if tiles.cluster_blocks else tiles.threads,
        cluster=(tiles.cluster_blocks, 1) if tiles.cluster_blocks else None,
        use_pdl=has_pdl(),
    )
    merge_kernel(tiles, scaling, splits, partials, out).launch(
        grid=(batch, cute.ceil_div(heads, cute.ceil_div(_MERGED_ROWS, tiles.merge_width))),
        block=_MERGING_THREADS,
        use_pdl=has_pdl(),
    )


def _results(q: Array, pages: Array, table: Array, lengths: Array, *_: Any) -> list[Result]:
    check_rank("q", q, [3], f"(batch, heads, {KEY_DIM}) or (batch, queries, heads, {KEY_DIM})")
    check_rank("kv_cache", pages, [3], f"(pages, page_size, {KEY_DIM})")
    fix = "call mla_decode, which takes any page size."
    check_shape("kv_cache", pages, (pages.shape[0], PAGE, pages.shape[2]), fix=fix)
    latent.check_arrays(q, pages, table, lengths)
    return [Result(q.dtype, (*q.shape[:2], VALUE_DIM))]


def choose(machine: Machine, batch: int, heads: int) -> tuple[TileConfig, int]:
    """The tile configuration and the number of workers, each with a block for every head group."""
    shape = latent.tile_shape(machine, heads)
    head_groups = cute.ceil_div(heads, shape[0])
    workers = max(machine.multiprocessors // head_groups, 1)
    is_specialized = shape[0] == mla_many_heads.HEADS and not machine.runs_loops
    is_specialized &= config.has_wgmma(machine)
    merge_width = 2 if 4 * batch > workers else 32
    cluster_blocks = math.gcd(head_groups, 2) * is_specialized
    return TileConfig(
        *shape, merge_width, cluster_blocks, is_read_once=head_groups == max(cluster_blocks, 1)
    ), workers


def _plan(*given: Any) -> Call | None:
    q, pages, table, lengths, scale, out = given
    if 0 in out.shape:
        return None
    machine, scale, (batch, heads, _) = machine_of(q.device), checks.scale_for(q, scale), q.shape
    checks.check_extents(q=q, kv_cache=pages)
    if max(batch * (2 * table.shape[1] + STARTUP_COST + 1), table.shape[1] * PAGE) > MAX_LENGTH:
        raise cute.ArgumentError(
            f"`block_table` has the shape {table.shape}",
            fix=f"pass at most {MAX_LENGTH // PAGE:,} columns, and {MAX_LENGTH // 8:,} elements.",
        )
    tiles, workers = choose(machine, batch, heads)
    arrays = [
        *(mainloop_operand(x, machine, along=-1) for x in (q, pages)),
        *map(elementwise_operand, (table, lengths)),
    ]
    queries, *cache = (Passed(at, each) for at, each in enumerate(arrays))
    splits = Result(cute.Int32, (batch, 2)), Result(cute.Int32, (workers, 3))
    partials = (
        Result(q.dtype if tiles.cluster_blocks else cute.Float32, (2 * workers, heads, VALUE_DIM)),
        Result(cute.Float32, (2, 2 * workers, cute.round_up(heads, 4))),
    )
    return Call(
        decode,
        machine,
        tiles,
        queries,
        PagedCache._make(cache),
        Scale(cute.Float32(scale), checks.is_positive(scale)),
        SplitKV._make(splits),
        Partials._make(partials),
        Passed(len(given) - 1, direct_operand(out)),
    )


_OPERATOR = Operator(
    "mla_decode",
    "(Tensor q, Tensor kv_cache, Tensor block_table, Tensor seq_lens, float? scale) -> Tensor",
    _results,
    _plan,
)


def mla_decode(
    q: ArrayT,
    kv_cache: ArrayLike,
    block_table: ArrayLike,
    seq_lens: ArrayLike,
    *,
    scale: float | None = None,
) -> ArrayT:
    """Compute one step of DeepSeek's multi-head latent attention on a paged cache.

    Nothing past a request's length is read, and one with no keys gives zeros. Only the device reads
    the table and the lengths, so a CUDA graph can be replayed with new ones.

    Args:
        q: The queries, of bfloat16 or float16: (batch, heads, 576) for one in each request, or
            (batch, queries, heads, 576). The last query's position is the last key, and a query
            sees no key after its position.
        kv_cache: The keys, (pages, page_size, 576), whose first 512 columns are also the values.
            One query on pages of 64 keys is the fastest case.
        block_table: Request b has its keys in the pages ``block_table[b]``, in order.
        seq_lens: How many keys each request has.
        scale: It multiplies the scores; by default, ``576 ** -0.5``.

    Returns:
        An array with the shape of `q`, but with 512 columns.

    Raises:
        ArgumentError: If a type or a shape is wrong.
        RunTimeCheckError: On the CPU, if a length is more than its row of the table can hold, or if
            a page within the length is not in the cache. A GPU traps.
    """
    rank, shape = getattr(q, "ndim", 3), list(getattr(kv_cache, "shape", ()))
    if rank != 4 and (rank != 3 or len(shape) != 3 or shape[1] == PAGE):
        return _OPERATOR(q, kv_cache, block_table, seq_lens, checks.number("scale", scale))
    own = q if rank == 4 else q[:, None], kv_cache, kv_cache, block_table, seq_lens
    out = latent.OPERATORS((*own, *arguments.shared(q, True, scale, True)), False, None)
    return out if rank == 4 else out[:, 0]
