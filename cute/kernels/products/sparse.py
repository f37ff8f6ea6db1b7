"""`block_sparse_gemm`: one kernel lists a mask's blocks, and the main loop walks the lists."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cute
from cute import arch, tile
from cute.kernels.arrays import HALVES, Result, check_rank, check_shape, check_type
from cute.kernels.chaining import let_next_start
from cute.kernels.counting import THREADS, list_kept
from cute.kernels.forms import Argument, Form, direct, streamed
from cute.kernels.operators import Operator
from cute.kernels.products import checks
from cute.kernels.products.choice import Kind, Problem
from cute.kernels.products.config import Config
from cute.kernels.products.launching import Launch
from cute.kernels.products.program import Epilogue, Factors, multiply
from cute.kernels.products.schedule import Place
from cute.kernels.variants import Access, machine_of
from cute.runtime.dlpack import Array
from cute.tile import Tile

_SMALLEST_BLOCK = 16
_USUAL_DENSITY = 0.25
"""For choosing tiles, as only the GPU can read the mask."""


@cute.kernel
def list_kernel(mask: cute.Tensor, table: cute.Tensor) -> None:
    let_next_start()
    list_kept(mask, arch.block_idx()[:1], mask.shape[1], table)


@dataclass(frozen=True, kw_only=True)
class SparseFactors(Factors):
    """For each row of the mask, `table` has how many blocks are kept, and then their columns."""

    table: cute.Tensor
    block: tuple[int, int]
    is_listed: bool = True

    @property
    def _steps_in_block(self) -> int:
        return self.block[1] // self.config.tile[2]

    def steps(self, place: Place) -> Any:
        row, each = self.table[place.row // self.block[0], None], self._steps_in_block
        count = row[0]
        # The last block that is kept may reach past K.
        last = tile.minimum(super().steps(place) - row[count] * each, each)
        return tile.where(count > 0, (count - 1) * each + last, 0)

    def add_step(self, total: Tile, place: Place, step: Any) -> Tile:
        each = self._steps_in_block
        column = self.table[place.row // self.block[0], 1 + step // each]
        return super().add_step(total, place, column * each + step % each)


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
    multiply(SparseFactors(a, b, config, table=table, block=block), Epilogue(out), partials)


def _results(a: Array, b: Array, mask: Array, rows: int, columns: int) -> Sequence[Result]:
    check_rank("a", a, [2], "(M, K)")
    check_rank("b", b, [2], "(K, N)")
    checks.check_factors(a, b, HALVES)
    check_type("mask", mask, [cute.Boolean])
    shape = [(x + size - 1) // size for x, size in zip(a.shape, (rows, columns), strict=True)]
    check_shape("mask", mask, shape, fix=f"give each {rows} x {columns} block of `a` one element.")
    return [Result(a.dtype, (a.shape[0], b.shape[1]))]


def _plan(a: Array, b: Array, mask: Array, rows: int, columns: int, out: Array) -> Any:
    checks.check_extents(a=a, b=b)
    if 0 in out.shape:
        return None
    machine, block = machine_of(a.device), (rows, columns)
    marks = Argument(Form.of(mask, Access(None, 1)))
    table = Result(cute.Int32, (mask.shape[0], 1 + mask.shape[1]))
    lists = Argument(Form(cute.Int32, (-1, -1), Access(1, 1)))
    arguments = streamed(a, machine), streamed(b, machine), marks, lists, direct(out)
    shape = (a.shape[0], b.shape[1], a.shape[1])
    problem = Problem(Kind(a.dtype, block=block), shape, density=_USUAL_DENSITY)
    launch = Launch(sparse_gemm, problem, machine, arguments, block)
    return lambda a, b, mask, *rest: launch(a, b, mask, table.scratch(a), rest[-1])


_OPERATOR = Operator(
    "block_sparse_gemm",
    "(Tensor a, Tensor b, Tensor mask, int rows, int columns) -> Tensor",
    _results,
    _plan,
)


def block_sparse_gemm(a: Any, b: Any, mask: Any, block: tuple[int, int] = (128, 128)) -> Any:
    """``a @ b``, in which the blocks of `a` where `mask` is false count as zero and are not read.

    `a` is (M, K) and `b` is (K, N), of bfloat16 or float16. The Boolean `mask` has an element for
    each `block` of `a`, whose extents are multiples of 16. For a sparse `b`, multiply the
    transposes: ``block_sparse_gemm(b.T, a.T, mask.T).T``.
    """
    if not (
        isinstance(block, tuple | list)
        and len(block) == 2
        and all(isinstance(x, int) and 0 < x < 1 << 30 and x % _SMALLEST_BLOCK == 0 for x in block)
    ):
        raise cute.ArgumentError(
            f"a block cannot be {block!r:.80}",
            fix=f"give its rows and its columns, both multiples of {_SMALLEST_BLOCK}.",
        )
    return _OPERATOR(a, b, mask, *block)
