"""`grouped_gemm`: groups of rows, whose sizes only the GPU knows, each times its own matrix."""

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
from cute.kernels.matmul.grouped_gradient import transposed_grouped_gemm
from cute.kernels.matmul.heuristics import GemmKind, Problem
from cute.kernels.matmul.kernel import Epilogue, Mainloop, launch_gemm
from cute.kernels.matmul.launching import Launch
from cute.kernels.matmul.scheduler import TileCoord, TileScheduler, Work
from cute.kernels.operators import Operator
from cute.kernels.pdl import launch_dependents
from cute.kernels.variants import Access, machine_of
from cute.runtime.dlpack import Array

_THREADS = 128
_FIELDS = 3
_IMBALANCE = 1.25
"""Tiles are chosen for a group that is this much longer than the mean."""


@cute.kernel
def list_tiles_kernel(sizes: cute.Tensor, table: cute.Tensor, rows: Any, height: int) -> None:
    """Each thread finds the group, the first row and the end of one tile's rows.

    The rows after the last group count as one more, and tiles that are left over get none.
    """
    launch_dependents()
    number = arch.block_idx()[0] * _THREADS + arch.thread_idx()[0]
    start, tiles, groups = cute.Int32(0), cute.Int32(0), sizes.shape[0]
    found = groups, cute.Int32(0), cute.Int32(0)
    for group in cute.range(groups + 1, unroll=8):
        size = cute.Int64(sizes[group]) if group < groups else cute.Int64(rows - start)
        assert 0 <= size <= rows - start, "group sizes are negative, or exceed the rows of `a`"
        end, count = start + cute.Int32(size), cute.ceil_div(cute.Int32(size), height)
        if tiles <= number < tiles + count:
            found = group, start + (number - tiles) * height, end
        start, tiles = end, tiles + count
    if number < table.shape[0]:
        for field in cute.range_constexpr(_FIELDS):
            table[number, field] = found[field]


@dataclass(frozen=True, kw_only=True)
class GroupedMainloop(Mainloop):
    table: cute.Tensor

    def work(self, scheduler: TileScheduler) -> Work:
        coord, _, steps, *_ = super().work(scheduler)
        number = coord.row // self.config.tile[0]
        group, row, end = (self.table[number, field] for field in range(_FIELDS))
        steps = tile.where(group < self.b.shape[0], steps, 0)
        return Work(TileCoord((group,), row, coord.column, end), 0, steps)


@cute.jit
def ragged_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    sizes: cute.Tensor,
    scale_a: cute.Tensor | None,
    scale_b: cute.Tensor | None,
    table: cute.Tensor,
    out: cute.Tensor,
    partials: None,
    config: cute.Constexpr[Config],
) -> None:
    (rows, columns), tiles, height = out.shape, table.shape[0], config.tile[0]
    list_tiles_kernel(sizes, table, rows, height).launch(
        grid=cute.ceil_div(tiles, _THREADS), block=_THREADS
    )
    scales = None if scale_a is None or scale_b is None else (scale_a, scale_b)
    mainloop = GroupedMainloop(a, b, config, block_scales=scales, table=table)
    launch_gemm(mainloop, Epilogue(out), partials, shape=(tiles * height, columns))


def _results(a: Array, b: Array, sizes: Array) -> Sequence[Result]:
    check_rank("a", a, [2], "(M, K)")
    check_rank("b", b, [3], "(groups, K, N)")
    checks.check_operands(a, b, HALF_TYPES)
    check_sizes(sizes, b)
    return [Result(a.dtype, (a.shape[0], b.shape[2]))]


def check_sizes(sizes: Array, b: Array) -> None:
    check_type("group_sizes", sizes, [cute.Int32, cute.Int64])
    check_shape("group_sizes", sizes, b.shape[:1], fix="give one size for each matrix of `b`.")


def _plan(a: Array, b: Array, sizes: Array, out: Array) -> Any:
    launch = plan_groups(GemmKind(a.dtype), a, b, sizes, None, None, out)
    return launch and (lambda a, b, sizes, out: launch(a, b, sizes, None, None, out))


def plan_groups(kind: GemmKind, a: Array, b: Array, sizes: Array, *others: Any) -> Any:
    """The `others` are two block scales or Nones, and the result."""
    *scales, out = others
    if 0 in out.shape:
        return None
    machine, (rows, depth), (groups, _, columns) = machine_of(a.device), a.shape, b.shape
    used = max(min(groups, rows), 1)
    shape = (int(_IMBALANCE * rows / used), columns, depth)
    problem = Problem(kind._replace(is_ragged_in_m=True), shape, used)
    along_k = (-1, -2) if a.dtype in checks.FP8 else (None, None)
    arguments = [
        *map(mainloop_operand, (a, b), (machine, machine), along_k),
        *(each and Argument(ArraySpec.of(each, Access(None, 1))) for each in (sizes, *scales)),
        Argument(ArraySpec(cute.Int32, (-1, _FIELDS), Access(1, 1))),
        direct_operand(out),
    ]
    launch = Launch(ragged_gemm, problem, machine, arguments)
    # Each group can end in a tile that it does not fill.
    height = launch.config.tile[0]
    table = Result(cute.Int32, (cute.ceil_div(rows, height) + min(groups, rows), _FIELDS))
    checks.check_extents(a=a._replace(shape=(table.shape[0] * height, depth)), b=b)
    return lambda *given: launch(*given[:5], table.scratch(given[0]), given[-1])


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    (a, b, sizes), (for_a, for_b, _) = ctx.saved_tensors, ctx.needs_input_grad
    da, db = grouped_gemm(gradient, b.mT, sizes) if for_a else None, None
    if for_b and b.stride(1) < b.stride(2):
        db = transposed_grouped_gemm(gradient, a, sizes.cumsum(0)).mT
    elif for_b:
        db = transposed_grouped_gemm(a, gradient, sizes.cumsum(0))
    return da, db, None


_OPERATOR = Operator(
    "grouped_gemm",
    "(Tensor a, Tensor b, Tensor group_sizes) -> Tensor",
    _results,
    _plan,
    backward=_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def grouped_gemm(a: ArrayT, b: ArrayLike, group_sizes: ArrayLike) -> ArrayT:
    """Multiply consecutive groups of rows by a matrix each, as the experts of an MoE layer do.

    The first ``group_sizes[0]`` rows of `a` are multiplied by ``b[0]``, the next ones by ``b[1]``,
    and so on.

    Args:
        a: (M, K), of bfloat16 or float16.
        b: (groups, K, N), of the same type.
        group_sizes: (groups,), of int32 or int64. They stay on the device, so the call waits for
            nothing. Sizes that are negative or add up to more than M fail an assertion in the
            kernel.

    Returns:
        A new array of (M, N), with the type of `a`. Rows after the last group are zeros.

    Raises:
        ArgumentError: If a shape or a type does not fit.
    """
    return _OPERATOR(a, b, group_sizes)
