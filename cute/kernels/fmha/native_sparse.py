"""`native_sparse_attention`: a block computes one query, for the heads of one KV group."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.array_specs import direct_operand, mainloop_operand
from cute.kernels.arrays import Result, check_rank, check_shape, check_type
from cute.kernels.fmha import checks, config
from cute.kernels.fmha.forward import Operands
from cute.kernels.fmha.launching import Call, elementwise_operand
from cute.kernels.fmha.masks import MAX_LENGTH, MaskOptions
from cute.kernels.fmha.online_softmax import OnlineSoftmax, Scale, gemm
from cute.kernels.operators import Operator
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array

_HEADS, _THREADS, _WGMMA_ROWS = 16, 128, 64


class TileConfig(NamedTuple):
    """A selected `block` of keys is taken `width` at a time."""

    block: int
    width: int
    head_dims: tuple[int, int]
    is_transposed: bool


@cute.kernel
def selected_kernel(
    tiles: TileConfig,
    given: Operands,
    indices: cute.Tensor,
    out: cute.Tensor,
    counts: tuple[Any, ...],
) -> None:
    (q, k, v, scale, masking), (block, n, (key_dim, value_dim), is_transposed) = given, tiles
    part, query, kv_head, batch = cute.idx2crd(arch.block_idx()[0], counts)
    end = masking.mask_for(batch, q, k).column_range(cute.Int32(query), 1)[1]
    origin = (batch, kv_head * given.group + part * _HEADS, query, 0)

    queries = tile.load(q, origin, (_HEADS, None, key_dim))
    softmax = OnlineSoftmax(_HEADS, value_dim, scale, n, is_transposed=is_transposed)
    for step in tile.pipelined(indices.shape[3] * (block // n), stages=config.STAGES):
        index = indices[batch, kv_head, query, step // (block // n)]
        start = cute.Int32(index) * block + cute.Int32(step % (block // n)) * n
        if (index >= 0) & (index < cute.ceil_div(end, block)) & (start < end):
            keys = tile.load(k, (batch, kv_head, start, 0), (n, key_dim))
            scores = scale.prescale(gemm(queries, keys.T, is_transposed=is_transposed))
            scores = tile.where(tile.iota(n) < end - start, scores, -math.inf)
            softmax.add(scores, tile.load(v, (batch, kv_head, start, 0), (n, value_dim)))

    is_in_group = tile.iota(_HEADS)[:, None] < given.group - part * _HEADS
    result = softmax.result()[0].to(out.element_type)
    tile.store(out, result, origin, (_HEADS, None, value_dim), mask=is_in_group)


@cute.jit
def selected_attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    indices: cute.Tensor,
    out: cute.Tensor,
    after: cute.Int32,
    scale: cute.Float32,
    is_positive: cute.Constexpr[bool],
    tiles: cute.Constexpr[TileConfig],
) -> None:
    given = Operands(q, k, v, Scale(scale, is_positive), MaskOptions(MAX_LENGTH, after, 1))
    counts = (cute.ceil_div(given.group, _HEADS), *indices.shape[2::-1])
    selected_kernel(tiles, given, indices, out, counts).launch(
        grid=cute.size(counts), block=_THREADS
    )


def _results(q: Array, k: Array, v: Array, indices: Array, *_: Any) -> list[Result]:
    out = checks.result_of(q, k, v)
    check_rank("block_indices", indices, [4], "(batch, heads of k, queries, selected blocks)")
    check_type("block_indices", indices, checks.INDICES)
    shape = (*k.shape[:2], q.shape[2], indices.shape[3])
    check_shape("block_indices", indices, shape, fix="give each query a row for each head of `k`.")
    return [out]


def _plan(*given: Any) -> Call | None:
    q, k, v, indices, block, causal, scale, out = given
    checks.check_extents(q=q, k=k)
    if 0 in out.shape:
        return None
    machine, scale = machine_of(q.device), checks.scale_for(q, scale)
    head_dims = config.padded(q.shape[3], v.shape[3])
    fits_wide_tiles = config.has_wgmma(machine) or max(head_dims) <= 128
    width = math.gcd(block, _WGMMA_ROWS if fits_wide_tiles else _WGMMA_ROWS // 2)
    tiles = TileConfig(block, width, head_dims, config.has_wgmma(machine) and width == _WGMMA_ROWS)
    arrays = [mainloop_operand(each, machine, along=-1) for each in (q, k, v)]
    return Call(
        selected_attention,
        machine,
        {**dict(enumerate(arrays)), 3: elementwise_operand(indices), -1: direct_operand(out)},
        numbers=[0 if causal else MAX_LENGTH, scale],
        constants=[checks.is_positive(scale), tiles],
    )


_OPERATOR = Operator(
    "native_sparse_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor block_indices, int block, bool causal, float? scale) "
    "-> Tensor",
    _results,
    _plan,
)


def native_sparse_attention(
    q: Any,
    k: Any,
    v: Any,
    block_indices: Any,
    causal: bool = True,
    *,
    block: int = 64,
    scale: float | None = None,
) -> Any:
    """`attention`, in which each query sees only the blocks of keys that it has selected.

    `block_indices` holds integers, and is (batch, heads of `k`, queries, selected blocks): heads of
    `q` that share one of `k` share its selection. Index i stands for the `block` keys from ``i *
    block`` on. One that is out of range, such as -1, selects nothing; one that is repeated counts
    twice. The last query is aligned with the last key, and with `causal` none sees past its own.
    """
    options = checks.block_extent(block), checks.flag("causal", causal)
    return _OPERATOR(q, k, v, block_indices, *options, checks.number("scale", scale))
