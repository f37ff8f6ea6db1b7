"""`block_sparse_attention`: one kernel lists a mask's blocks, and attention visits those."""

from __future__ import annotations

from typing import Any, NamedTuple

import cute
from cute import arch
from cute.kernels.array_specs import direct_operand, mainloop_operand
from cute.kernels.arrays import Result, check_rank, check_type
from cute.kernels.fmha import checks, config
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.forward import Operands, launch_forward
from cute.kernels.fmha.launching import Call, elementwise_operand
from cute.kernels.fmha.masks import MAX_LENGTH, Mask, MaskOptions
from cute.kernels.fmha.online_softmax import Scale
from cute.kernels.operators import Operator
from cute.kernels.scan import THREADS, compact_mask
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array


class SparseTileRange(NamedTuple):
    """Tiles of `width` keys, in the blocks of `extent` that one row of a table lists."""

    table: cute.Tensor
    row: tuple[Any, ...]
    extent: int
    width: int

    @property
    def steps(self) -> Any:
        return self.table[(*self.row, 0)] * (self.extent // self.width)

    def start(self, step: Any) -> Any:
        number, part = divmod(step, self.extent // self.width)
        return self.table[(*self.row, 1 + number)] * self.extent + part * self.width


class BlockLists(NamedTuple):
    """For each row of the mask, `table` has how many blocks are kept, and then their columns."""

    table: cute.Tensor
    block: tuple[int, int]
    heads: Any

    def tile_range(self, batch: Any, head: Any, first: Any, width: int) -> SparseTileRange:
        batches, heads, *_ = self.table.shape
        row = batch % batches, head // (self.heads // heads), first // self.block[0]
        return SparseTileRange(self.table, row, self.block[1], width)


@cute.kernel
def list_kernel(mask: cute.Tensor, band_mask: Mask, lists: BlockLists) -> None:
    row, (m, n) = cute.idx2crd(arch.block_idx()[0], mask.shape[:3]), lists.block
    end = cute.ceil_div(band_mask.column_range(cute.Int32(row[2]) * m, m)[1], n)
    compact_mask(mask, row, end, lists.table)


@cute.jit
def sparse_attention(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    mask: cute.Tensor,
    out: cute.Tensor,
    table: cute.Tensor,
    after: cute.Int32,
    scale: cute.Float32,
    is_positive: cute.Constexpr[bool],
    block: cute.Constexpr[tuple[int, int]],
    tiles: cute.Constexpr[Config],
) -> None:
    masking, lists = MaskOptions(MAX_LENGTH, after, 0), BlockLists(table, block, q.shape[1])
    list_kernel(mask, masking.mask_for(0, q, k), lists).launch(
        grid=cute.size(mask.shape[:3]), block=THREADS
    )
    launch_forward(tiles, Operands(q, k, v, Scale(scale, is_positive), masking), out, lists=lists)


def _results(q: Array, k: Array, v: Array, mask: Array, m: int, n: int, *_: Any) -> list[Result]:
    out = checks.result_of(q, k, v)
    check_rank("block_mask", mask, [4], "(batch, heads, blocks of queries, blocks of keys)")
    check_type("block_mask", mask, [cute.Boolean])
    (batch, heads, *blocks), needed = mask.shape, [-(-q.shape[2] // m), -(-k.shape[2] // n)]
    if blocks != needed or batch not in (1, q.shape[0]) or heads not in (1, k.shape[1], q.shape[1]):
        raise cute.ArgumentError(
            f"`block_mask` needs {(*q.shape[:2], *needed)}, not {mask.shape}",
            fix=f"give each block of {m} queries and {n} keys one element, or pass another "
            "`block`. The batch may be 1, and the heads 1 or those of `k`.",
        )
    return [out]


def _plan(*given: Any) -> Call | None:
    q, k, v, mask, m, n, causal, scale, out = given
    checks.check_extents(q=q, k=k)
    if 0 in out.shape:
        return None
    machine, scale = machine_of(q.device), checks.scale_for(q, scale)
    tiles = config.forward(machine, config.padded(q.shape[3], v.shape[3]), m, n)
    arrays = [mainloop_operand(each, machine, along=-1) for each in (q, k, v)]
    return Call(
        sparse_attention,
        machine,
        {**dict(enumerate(arrays)), 3: elementwise_operand(mask), -1: direct_operand(out)},
        scratch=[Result(cute.Int32, (*mask.shape[:3], cute.round_up(1 + mask.shape[3], 4)))],
        numbers=[0 if causal else MAX_LENGTH, scale],
        constants=[checks.is_positive(scale), (m, n), tiles],
    )


_OPERATOR = Operator(
    "block_sparse_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor block_mask, int rows, int columns, bool causal, "
    "float? scale) -> Tensor",
    _results,
    _plan,
)


def block_sparse_attention(
    q: Any,
    k: Any,
    v: Any,
    block_mask: Any,
    causal: bool = False,
    *,
    block: int | tuple[int, int] = (128, 128),
    scale: float | None = None,
) -> Any:
    """`attention`, in which queries see only the blocks of keys that `block_mask` marks.

    The Boolean mask is (batch, heads, blocks of queries, blocks of keys). Its batch and heads may
    be 1 or left out, and its heads may be those of `k`. `block` counts queries and keys, in
    multiples of 16. Other blocks are not read, and a query that sees no key gives zeros. With
    `causal`, query i sees no key after key i. `select_blocks` makes a mask from scores.
    """
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    extents = [checks.block_extent(x) for x in (block if is_pair else (block, block))]  # type: ignore[union-attr]
    options = *extents, checks.flag("causal", causal), checks.number("scale", scale)
    return _OPERATOR(q, k, v, checks.with_four_modes(block_mask), *options)
