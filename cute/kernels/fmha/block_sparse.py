"""`block_sparse_attention`, which visits only the blocks that a mask marks."""

from __future__ import annotations

from typing import Any

import cute
from cute.kernels.arrays import ArrayLike, ArrayT, check_rank, check_type
from cute.kernels.fmha import arguments, checks, config
from cute.kernels.fmha.arguments import Given
from cute.kernels.fmha.block_lists import BlockLists
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.expressions import Expression
from cute.kernels.fmha.operators import Operators
from cute.kernels.fmha.variation import Variation, table_for
from cute.kernels.variants import Machine


class BlockSparse(Variation):
    name, may_split = "block_sparse_attention", False
    parameters = "Tensor block_mask, int rows, int columns"

    def check(self, given: Given) -> None:
        (q, k, v, mask, m, n) = given.values[:6]
        checks.check_batch(q, k, v)
        check_rank("block_mask", mask, [4], "(batch, heads, blocks of queries, blocks of keys)")
        check_type("block_mask", mask, [cute.Boolean])
        (batch, heads, *blocks), needed = mask.shape, [-(-q.shape[2] // m), -(-k.shape[2] // n)]
        is_shared_wrongly = batch not in (1, q.shape[0]) or heads not in (1, k.shape[1], q.shape[1])
        if blocks != needed or is_shared_wrongly:
            raise cute.ArgumentError(
                f"`block_mask` needs {(*q.shape[:2], *needed)}, not {mask.shape}",
                fix=f"give each block of {m} queries and {n} keys one element, or pass another "
                "`block`. The batch may be 1, and the heads 1 or those of `k`.",
            )

    def forward_tiles(self, given: Given, machine: Machine, head_dims: tuple[int, int]) -> Config:
        return config.forward(machine, head_dims, given.rows, given.columns)

    def backward_tiles(
        self, given: Given, machine: Machine, head_dims: tuple[int, int]
    ) -> tuple[Config, Config]:
        (dq, dkv), m, n = (
            super().backward_tiles(given, machine, head_dims),
            given.rows,
            given.columns,
        )
        return config.dividing(machine, dq, m, n), config.dividing(machine, dkv, n, m)

    def lists(self, given: Given, tiles: Config, mask: Expression | None, *, of_keys: bool) -> Any:
        axes, block = (0, 1, 2, 3), (given.rows, given.columns)
        if of_keys:
            axes, block = (0, 1, 3, 2), block[::-1]
        *rows, columns = (given.block_mask.shape[at] for at in axes)
        is_kept = given.passed("block_mask", axes=axes)
        return BlockLists(is_kept, None, table_for(tuple(rows), columns), block, of_keys)


_OPERATORS = Operators(BlockSparse())


def block_sparse_attention(
    q: ArrayT,
    k: ArrayLike,
    v: ArrayLike,
    block_mask: ArrayLike,
    causal: bool = False,
    *,
    block: int | tuple[int, int] = (128, 128),
    scale: float | None = None,
    return_lse: bool = False,
    out: ArrayT | None = None,
) -> ArrayT | Any:
    """Compute `attention` in which queries see only the blocks of keys that `block_mask` marks.

    Other blocks are not read. `select_blocks` makes a mask from scores.

    Args:
        q: The queries, as for `attention`.
        k: The keys, likewise.
        v: The values, likewise.
        block_mask: Booleans, (batch, heads, blocks of queries, blocks of keys). Its batch and heads
            may be 1 or left out, and its heads may be those of `k`.
        causal: Query i sees no key after key i.
        block: How many queries and keys a block has, in multiples of 16.
        scale: It multiplies the scores; by default, ``head_dim ** -0.5``.
        return_lse: Also return the log-sum-exp of each query's scores.
        out: An array to write the result to.

    Returns:
        As for `attention`, with gradients. A query that sees no key gives zeros.

    Raises:
        ArgumentError: If a type, a shape or an option is wrong.
    """
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    extents = [checks.block_extent(x) for x in (block if is_pair else (block, block))]  # type: ignore[union-attr]
    own = checks.with_four_modes(block_mask), *extents
    return _OPERATORS((q, k, v, *own, *arguments.shared(q, causal, scale, False)), return_lse, out)
