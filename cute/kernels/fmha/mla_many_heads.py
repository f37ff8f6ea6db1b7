"""MLA for 64 heads in each block, on two warpgroups of Hopper.

One computes Q K^T, the softmax and a few columns of P V. It keeps the latent part of the queries in
registers, which leaves shared memory for three pages: one being loaded, one in Q K^T, and one in
P V. The other accumulates the rest of P V, while the first computes the next page's softmax.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import cute
from cute import arch, tile
from cute.kernels.fmha.masks import MMA_COLUMNS
from cute.kernels.fmha.online_softmax import OnlineSoftmax, Scale, reciprocal
from cute.kernels.fmha.paged_cache import KEY_DIM, PAGE, VALUE_DIM, PagedCache, Partials, TileConfig
from cute.kernels.fmha.split_kv import SplitKV, slot
from cute.kernels.pdl import wait_for_previous_kernel
from cute.tile import SharedTile, Tile

HEADS, THREADS = 64, 128
_ROTARY, _PANEL, _SOFTMAX_REGISTERS = KEY_DIM - VALUE_DIM, 64, 224
_PARTS = slice(_PANEL, 256), slice(256, VALUE_DIM)
"""The columns of P V that the block's own threads have. A wgmma has at most 256."""


@cute.kernel
def many_heads_kernel(
    tiles: TileConfig,
    q: cute.Tensor,
    cache: PagedCache,
    scale: Scale,
    splits: SplitKV,
    partials: Partials,
    out: cute.Tensor,
) -> None:
    head_group, worker, _ = arch.block_idx()
    head, scoring = head_group * HEADS, tile.role("softmax", registers=_SOFTMAX_REGISTERS)
    load_keys = partial(tile.load, cache.pages, evict_first=tiles.is_read_once)
    staged = tile.shared((HEADS, _PANEL), out.element_type)
    wait_for_previous_kernel()
    for request in tile.pipelined(*splits.requests(worker)):
        length, (first_worker, last_worker) = cache.length(request), splits.worker_range(request)
        is_split, number = first_worker != last_worker, slot(worker, first_worker)
        first, end = splits.steps(worker, request, cute.ceil_div(length, PAGE))
        with scoring:
            q_latent = tile.in_registers(tile.load(q, (request, head, 0), (HEADS, VALUE_DIM)))
            q_rotary = tile.load(q, (request, head, VALUE_DIM), (HEADS, _ROTARY), stages=1)
            softmax = OnlineSoftmax(HEADS, _PANEL, scale, MMA_COLUMNS)
        accs = [tile.zeros((HEADS, part.stop - part.start)) for part in _PARTS]
        for step in tile.pipelined(first, end, stages=3, overlap=True):
            page, (row, count) = cache.table[request, step], cache.window(step * PAGE, length, PAGE)
            cache.check(page, count)
            latent = load_keys((page, row, 0), (PAGE, VALUE_DIM))
            rotary = load_keys((page, row, VALUE_DIM), (PAGE, _ROTARY), stages=1)
            with scoring:
                scores = tile.gemm(q_rotary, rotary.T, tile.gemm(q_latent, latent.T))
                scores = scale.prescale(scores)
                if count < PAGE:
                    scores = tile.where(tile.iota(PAGE) >= PAGE - count, scores, -math.inf)
                exponents, rescale = softmax.exponents(scores)
                weights = softmax.accumulate(exponents, rescale, latent[:, :_PANEL])
            accs = [acc * rescale for acc in accs]
            accs = [tile.gemm(weights, latent[:, x], y) for x, y in zip(_PARTS, accs, strict=True)]

        with scoring:
            inverse = reciprocal(softmax.row_sum())
            result, *statistics = softmax.result()
            result = result.to(out.element_type)
            if is_split:
                for plane, each in enumerate(statistics):
                    tile.store(partials.statistics, each.reshape(HEADS), (plane, number, head))
        if is_split:
            _store(partials.results[number, None, None], head, result, accs, inverse, staged)
        else:
            _store(out[request, None, None], head, result, accs, inverse, staged)


def _store(
    out: cute.Tensor, head: Any, first: Tile, accs: list[Tile], inverse: Tile, staged: SharedTile
) -> None:
    """Through shared memory, as a store from an accumulator would fill half of each sector."""
    tile.store(out, first, (head, 0))
    for part, acc in zip(_PARTS, accs, strict=True):
        for at in range(0, acc.shape[1], _PANEL):
            staged.store((acc[:, at : at + _PANEL] * inverse).to(out.element_type))
            tile.store(out, staged.load(), (head, part.start + at))
