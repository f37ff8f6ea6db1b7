"""`block_sparse_gemm`: one kernel lists a mask's blocks, and the main loop visits only those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cute
from cute import arch, tile
from cute.kernels.array_specs import Argument, ArraySpec, direct_operand, mainloop_operand
from cute.kernels.arrays import (
    HALF_TYPES,
    ArrayLike,
    ArrayT,
    Result,
    check_rank,
    check_shape,
    check_type,
)
from cute.kernels.matmul import checks
from cute.kernels.matmul.config import Config
from cute.kernels.matmul.heuristics import GemmKind, Problem
from cute.kernels.matmul.kernel import Epilogue, Mainloop, launch_gemm
from cute.kernels.matmul.launching import Launch
from cute.kernels.matmul.scheduler import TileCoord
from cute.kernels.operators import Operator
from cute.kernels.pdl import launch_dependents
from cute.kernels.scan import THREADS, compact_mask
from cute.kernels.variants import Access, machine_of
from cute.runtime.dlpack import Array
from cute.tile import Tile

_MIN_BLOCK = 16
_DEFAULT_DENSITY = 0.25
"""The density that is assumed when tiles are chosen, as only the GPU can read the mask."""


@cute.kernel
def list_kernel(mask: cute.Tensor, table: cute.Tensor) -> None:
    launch_dependents()
    compact_mask(mask, arch.block_idx()[:1], mask.shape[1], table)


@dataclass(frozen=True, kw_only=True)
class SparseMainloop(Mainloop):
    """For each row of the mask, `table` has how many blocks are kept, and then their columns."""

    table: cute.Tensor
    block: tuple[int, int]

    @property
    def _steps_in_block(self) -> int:
        return self.block[1] // self.config.tile[2]

    def steps(self, coord: TileCoord) -> Any:
        row, each = self.table[coord.row // self.block[0], None], self._steps_in_block
        count = row[0]
        # The last block that is kept may reach past K.
        last = tile.minimum(super().steps(coord) - row[count] * each, each)
        return tile.where(count > 0, (count - 1) * each + last, 0)

    def accumulate(self, acc: Tile, coord: TileCoord, step: Any) -> Tile:
        each = self._steps_in_block
        column = self.table[coord.row // self.block[0], 1 + step // each]
        return super().accumulate(acc, coord, column * each + step % each)


@cute.jit
def sparse_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    mask: cute.Tensor,
    table: cute.Tensor,
    out: cute.Tensor,
    partials: cute.Tensor | None,
    config: cute.Constexpr[Config],
    block: cute.Constexpr[tuple[int, int]],
) -> None:
    list_kernel(mask, table).launch(grid=mask.shape[0], block=THREADS)
    launch_gemm(SparseMainloop(a, b, config, table=table, block=block), Epilogue(out), partials)


def _results(a: Array, b: Array, mask: Array, rows: int, columns: int) -> Sequence[Result]:
    check_rank("a", a, [2], "(M, K)")
    check_rank("b", b, [2], "(K, N)")
    checks.check_operands(a, b, HALF_TYPES)
    check_type("mask", mask, [cute.Boolean])
    shape = [(x + size - 1) // size for x, size in zip(a.shape, (rows, columns), strict=True)]
    check_shape("mask", mask, shape, fix=f"give each {rows} x {columns} block of `a` one element.")
    return [Result(a.dtype, (a.shape[0], b.shape[1]))]


def _plan(a: Array, b: Array, mask: Array, rows: int, columns: int, out: Array) -> Any:
    checks.check_extents(a=a, b=b)
    if 0 in out.shape:
        return None
    machine, block = machine_of(a.device), (rows, columns)
    marks = Argument(ArraySpec.of(mask, Access(None, 1)))
    table = Result(cute.Int32, (mask.shape[0], 1 + mask.shape[1]))
    lists = Argument(ArraySpec(cute.Int32, (-1, -1), Access(1, 1)))
    arguments = (
        mainloop_operand(a, machine),
        mainloop_operand(b, machine),
        marks,
        lists,
        direct_operand(out),
    )
    shape = (a.shape[0], b.shape[1], a.shape[1])
    problem = Problem(GemmKind(a.dtype, block=block), shape, density=_DEFAULT_DENSITY)
    launch = Launch(sparse_gemm, problem, machine, arguments, block)
    return lambda a, b, mask, *rest: launch(a, b, mask, table.scratch(a), rest[-1])


_OPERATOR = Operator(
    "block_sparse_gemm",
    "(Tensor a, Tensor b, Tensor mask, int rows, int columns) -> Tensor",
    _results,
    _plan,
)


def block_sparse_gemm(
    a: ArrayT, b: ArrayLike, mask: ArrayLike, block: tuple[int, int] = (128, 128)
) -> ArrayT:
    """Compute ``a @ b``, where the blocks of `a` that a mask leaves out are zero and are not read.

    For a sparse `b`, multiply the transposes: ``block_sparse_gemm(b.T, a.T, mask.T).T``.

    Args:
        a: (M, K), of bfloat16 or float16.
        b: (K, N), of the same type.
        mask: A Boolean for each block of `a`, which is true for the blocks to use.
        block: The rows and columns of a block, both multiples of 16.

    Returns:
        A new array of (M, N), with the type of `a`.

    Raises:
        ArgumentError: If a shape, a type or `block` does not fit.
    """
    if not (
        isinstance(block, tuple | list)
        and len(block) == 2
        and all(isinstance(x, int) and 0 < x < 1 << 30 and x % _MIN_BLOCK == 0 for x in block)
    ):
        raise cute.ArgumentError(
            f"a block cannot be {block!r:.80}",
            fix=f"give its rows and its columns, both multiples of {_MIN_BLOCK}.",
        )
    return _OPERATOR(a, b, mask, *block)
