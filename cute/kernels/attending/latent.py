"""`mla_decode`: a request's heads attend to one paged cache, whose keys hold the values."""

from __future__ import annotations

import math
from typing import Any

import cute
from cute import arch, tile
from cute.kernels import counting
from cute.kernels.arrays import Result, check_rank, check_shape, check_type
from cute.kernels.attending import checks, config, relay
from cute.kernels.attending.bands import MAX_LENGTH
from cute.kernels.attending.launching import Call, by_element
from cute.kernels.attending.online import LOWEST, OnlineSoftmax, Scale, exp2, product, reciprocal
from cute.kernels.attending.paging import KEY_SIZE, PAGE, VALUE_SIZE, Cache, Pieces, Tiles
from cute.kernels.attending.shares import GAP, Shares, share_kernel, slot
from cute.kernels.chaining import overlaps_launches, wait_for_last
from cute.kernels.forms import direct, streamed
from cute.kernels.operators import Operator
from cute.kernels.variants import Machine, machine_of
from cute.runtime.dlpack import Array

_MERGING_THREADS, _MERGED_ROWS = 256, 16


@cute.kernel
def decode_kernel(
    tiles: Tiles,
    q: cute.Tensor,
    cache: Cache,
    scale: Scale,
    shares: Shares,
    pieces: Pieces,
    out: cute.Tensor,
) -> None:
    (m, n, _, is_transposed, *_), (part, worker, _) = tiles, arch.block_idx()
    wait_for_last()
    for request in range(*shares.requests(worker)):
        length = cache.length(request)
        first, end = shares.steps(worker, request, cute.ceil_div(length, n))
        queries = tile.load(q, (request, part * m, 0), (m, KEY_SIZE))
        softmax = OnlineSoftmax(m, VALUE_SIZE, scale, n, is_transposed=is_transposed)
        for step in tile.pipelined(first, end, stages=config.STAGES):
            page = cache.table[request, step * n // PAGE]
            row, count = cache.window(step * n, length, n)
            cache.check(page, count)
            keys = tile.load(
                cache.pages, (page, row, 0), (n, KEY_SIZE), evict_first=tiles.is_read_once
            )
            scores = scale.prepared(product(queries, keys.T, is_transposed=is_transposed))
            softmax.add(
                tile.where(tile.iota(n) >= n - count, scores, -math.inf), keys[:, :VALUE_SIZE]
            )

        (result, *statistics), (starter, finisher) = softmax.result(), shares.sharers(request)
        if starter == finisher:
            tile.store(out, result.to(out.element_type), (request, part * m, 0))
        else:
            tile.store(pieces.results, result, (slot(worker, starter), part * m, 0))
            for plane, each in enumerate(statistics):
                at = (plane, slot(worker, starter), part * m)
                tile.store(pieces.statistics, each.reshape(m), at)


@cute.kernel
def merge_kernel(
    tiles: Tiles, scale: Scale, shares: Shares, pieces: Pieces, out: cute.Tensor
) -> None:
    """An online softmax over a request's pieces, in a fixed order."""
    (request, part, _), n, m = arch.block_idx(), tiles.merged, _MERGED_ROWS // tiles.merged
    wait_for_last()
    starter, finisher = shares.sharers(request)
    if starter != finisher:
        peak, total, sums = (
            tile.full((m, 1), LOWEST),
            tile.zeros((m, 1)),
            tile.zeros((m, VALUE_SIZE)),
        )
        for first in range(starter, finisher + 1, n):
            workers = first + tile.iota(n)
            slots = tile.where(workers <= finisher, slot(workers, starter), -1)
            peaks, totals = (
                tile.load(pieces.statistics, (plane, slots, part * m), (n, m), fill=fill)
                for plane, fill in enumerate((LOWEST, 0.0))
            )
            results = tile.load(pieces.results, (slots, part * m, 0), (n, m, VALUE_SIZE))
            higher = tile.maximum(peak, peaks[:, :, None].max(0))
            weights = totals[:, :, None] * exp2((peaks[:, :, None] - higher) * scale.factor)
            shrink = exp2((peak - higher) * scale.factor)
            peak, total = higher, total * shrink + weights.sum(0)
            sums = sums * shrink + (weights * results.to(cute.Float32)).sum(0)
        result = sums * reciprocal(total)
        tile.store(out, result.to(out.element_type), (request, part * m, 0))


@cute.jit
def decode(
    q: cute.Tensor,
    pages: cute.Tensor,
    table: cute.Tensor,
    lengths: cute.Tensor,
    out: cute.Tensor,
    places: cute.Tensor,
    workers: cute.Tensor,
    results: cute.Tensor,
    statistics: cute.Tensor,
    scale: cute.Float32,
    is_positive: cute.Constexpr[bool],
    tiles: cute.Constexpr[Tiles],
) -> None:
    (batch, heads, _), count = q.shape, workers.shape[0]
    cache, shares = Cache(pages, table, lengths), Shares(places, workers)
    pieces, scaling = Pieces(results, statistics), Scale(scale, is_positive)
    share_kernel(lengths, cache.longest, tiles.width, shares).launch(
        grid=count, block=counting.THREADS
    )
    given = q, cache, scaling, shares, pieces, out
    if tiles.relayed:
        relay.relay(tiles, *given)
    else:
        decode_kernel(tiles, *given).launch(
            grid=(cute.ceil_div(heads, tiles.heads), count),
            block=tiles.threads,
            use_pdl=overlaps_launches(),
        )
    merge_kernel(tiles, scaling, shares, pieces, out).launch(
        grid=(batch, cute.ceil_div(heads, _MERGED_ROWS // tiles.merged)),
        block=_MERGING_THREADS,
        use_pdl=overlaps_launches(),
    )


def _results(q: Array, pages: Array, table: Array, lengths: Array, *_: Any) -> list[Result]:
    check_rank("q", q, [3], f"(batch, heads, {KEY_SIZE})")
    check_rank("kv_cache", pages, [3], f"(pages, {PAGE}, {KEY_SIZE})")
    check_rank("block_table", table, [2], "(batch, most pages of a request)")
    checks.check_types(q=q, kv_cache=pages)
    batch, heads = q.shape[:2]
    fix = f"join the {VALUE_SIZE} latent and the {KEY_SIZE - VALUE_SIZE} rotary columns."
    check_shape("q", q, (batch, heads, KEY_SIZE), fix=fix)
    fix = f"pass pages of {PAGE} keys, with the columns of `q`."
    check_shape("kv_cache", pages, (pages.shape[0], PAGE, KEY_SIZE), fix=fix)
    check_type("block_table", table, checks.INDICES)
    check_shape("block_table", table, (batch, table.shape[1]), fix="give each request a row.")
    checks.check_lengths("seq_lens", lengths, batch)
    return [Result(q.dtype, (batch, heads, VALUE_SIZE))]


def choose(machine: Machine, batch: int, heads: int, pages: int) -> tuple[Tiles, int]:
    """With the number of workers. Each has a block for every `Tiles.heads`."""
    if not config.has_wgmma(machine):
        shape = 16, PAGE // 2, 128, False
    elif heads <= 32:
        shape = cute.round_up(heads, 16), PAGE, 128, True
    else:
        shape = 64, PAGE, 256, False
    parts = cute.ceil_div(heads, shape[0])
    workers = max(machine.multiprocessors // parts, 1)
    # Threads cannot describe an empty cache to TMA.
    is_relayed = shape[0] == relay.HEADS and pages > 0 and not machine.runs_loops
    merged = 2 if 4 * batch > workers else 16
    relayed = math.gcd(parts, 2) * is_relayed
    return Tiles(*shape, merged, relayed, is_read_once=parts == max(relayed, 1)), workers


def _plan(*given: Any) -> Call | None:
    q, pages, table, lengths, scale, out = given
    if 0 in out.shape:
        return None
    machine, scale, (batch, heads, _) = machine_of(q.device), checks.scale_for(q, scale), q.shape
    checks.check_extents(q=q, kv_cache=pages)
    if max(batch * (2 * table.shape[1] + GAP + 1), table.shape[1] * PAGE) > MAX_LENGTH:
        raise cute.ArgumentError(
            f"`block_table` has the shape {table.shape}",
            fix=f"pass at most {MAX_LENGTH // PAGE:,} columns, and {MAX_LENGTH // 8:,} elements.",
        )
    tiles, workers = choose(machine, batch, heads, pages.shape[0])
    arrays = [
        *(streamed(x, machine, along=-1) for x in (q, pages)),
        *map(by_element, (table, lengths)),
    ]
    return Call(
        decode,
        machine,
        {**dict(enumerate(arrays)), -1: direct(out)},
        scratch=[
            Result(cute.Int32, (batch, 2)),
            Result(cute.Int32, (workers, 3)),
            Result(q.dtype if tiles.relayed else cute.Float32, (2 * workers, heads, VALUE_SIZE)),
            Result(cute.Float32, (2, 2 * workers, cute.round_up(heads, 4))),
        ],
        numbers=[scale],
        constants=[checks.is_positive(scale), tiles],
    )


_OPERATOR = Operator(
    "mla_decode",
    "(Tensor q, Tensor kv_cache, Tensor block_table, Tensor seq_lens, float? scale) -> Tensor",
    _results,
    _plan,
)


def mla_decode(
    q: Any, kv_cache: Any, block_table: Any, seq_lens: Any, *, scale: float | None = None
) -> Any:
    """One step of DeepSeek's multi-head latent attention. The result is (batch, heads, 512).

    `q` is (batch, heads, 576) and `kv_cache` (pages, 64, 576), of bfloat16 or float16. The cache
    holds the keys, whose first 512 columns are also the values. Request b has ``seq_lens[b]`` of
    them, in the pages ``block_table[b]``. `scale` is by default ``576 ** -0.5``.

    Nothing past a request's length is read, and one with no keys gives zeros. A length is clamped
    to what its row of the table can hold. A page within that length that is not in the cache fails
    an assertion in the kernel. Only the GPU reads the table and the lengths, so a CUDA graph can
    be replayed with new ones.
    """
    return _OPERATOR(q, kv_cache, block_table, seq_lens, checks.number("scale", scale))
