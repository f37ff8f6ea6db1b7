"""The gradient of `grouped_gemm`'s matrices: a GEMM for each group, whose K is the group's rows."""

from __future__ import annotations

from typing import Any

import cute
from cute import arch, tile
from cute.kernels.array_specs import direct_operand, mainloop_operand
from cute.kernels.arrays import Result
from cute.kernels.fmha.launching import Call, Passed, elementwise_operand
from cute.kernels.matmul import checks
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import coordinates
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array

_SIDE, _THREADS = 128, 256


def _tile_counts(out: cute.Tensor) -> tuple[Any, ...]:
    return out.shape[0], *cute.ceil_div(out.shape[1:], (_SIDE, _SIDE))


@cute.kernel
def ragged_k_kernel(
    a: cute.Tensor, b: cute.Tensor, ends: cute.Tensor, out: cute.Tensor, depth: int, stages: int
) -> None:
    """Only the last iteration is masked, so that TMA can load the others."""
    group, i, j = coordinates(arch.block_idx()[0], _tile_counts(out))
    start, end = cute.Int32(ends[group - 1]) if group > 0 else 0, cute.Int32(ends[group])

    def accumulate(acc: Any, row: Any, mask: Any) -> Any:
        left = tile.load(a, (row, i * _SIDE), (depth, _SIDE), mask=mask)
        return tile.gemm(left.T, tile.load(b, (row, j * _SIDE), (depth, _SIDE), mask=mask), acc)

    acc, steps = tile.zeros((_SIDE, _SIDE)), (end - start) // depth
    for step in tile.pipelined(steps, stages=stages):
        acc = accumulate(acc, start + step * depth, None)
    last = start + steps * depth
    acc = accumulate(acc, last, tile.iota(depth)[:, None] < end - last)
    tile.store(out, acc.to(out.element_type), (group, i * _SIDE, j * _SIDE))


@cute.jit
def ragged_k_gemm(
    a: cute.Tensor,
    b: cute.Tensor,
    ends: cute.Tensor,
    out: cute.Tensor,
    depth: cute.Constexpr[int],
    stages: cute.Constexpr[int],
) -> None:
    grid = cute.size(_tile_counts(out))
    ragged_k_kernel(a, b, ends, out, depth, stages).launch(grid=grid, block=_THREADS)


def _results(a: Array, b: Array, ends: Array) -> list[Result]:
    return [Result(a.dtype, (ends.shape[0], a.shape[1], b.shape[1]))]


def _plan(a: Array, b: Array, ends: Array, out: Array) -> Launch | None:
    if 0 in out.shape:
        return None
    checks.check_extents(a=a, b=b)
    machine = machine_of(a.device)
    operands = [mainloop_operand(each, machine, along=-1) for each in (a, b)]
    arrays = enumerate([*operands, elementwise_operand(ends), direct_operand(out)])
    constants = (64, 4) if machine.has_async_mma else (32, 2)
    return Call(ragged_k_gemm, machine, *(Passed(*each) for each in arrays), *constants)


transposed_grouped_gemm = Operator(
    "transposed_grouped_gemm", "(Tensor a, Tensor b, Tensor ends) -> Tensor", _results, _plan
)
"""``a[start:end].T @ b[start:end]`` for each group. `ends` has the sizes' inclusive prefix sums."""
