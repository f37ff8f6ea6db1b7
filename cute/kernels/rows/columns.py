"""The gradients of a norm's weight and bias, which are sums down the columns.

Each block sums a range of columns over some of the rows, and a second launch adds up the partial
sums. So the result is deterministic, as it would not be with atomics.
"""

from __future__ import annotations

from math import prod
from typing import Any

import cute
from cute import tile
from cute.kernels.arrays import Result
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import Chunk, widened
from cute.kernels.rows.config import ColumnSumConfig, choose_column_sum_config
from cute.kernels.rows.launching import launcher, spec_of
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array

_BLOCKS_PER_MULTIPROCESSOR = 8


@cute.kernel
def parameter_gradients_kernel(
    config: ColumnSumConfig,
    sums: cute.Tensor,
    x: cute.Tensor,
    dy: cute.Tensor,
    means: cute.Tensor,
    scales: cute.Tensor,
) -> None:
    """Each row of `sums` gets a partial sum of the weight's gradient, then one of the bias's."""
    column_block, split, _ = cute.arch.block_idx()
    column, shape, step = (
        column_block * config.width,
        config[:2],
        cute.arch.grid_dim()[1] * config.rows,
    )
    dweight = dbias = tile.zeros(shape, sums.element_type)
    for row in range(cute.Int64(split) * config.rows, cute.size(means), step):
        chunk = Chunk(row, column, shape)
        gradient, values = widened(chunk.load(dy)), widened(chunk.load(x))
        dweight += gradient * ((values - chunk.for_rows(means)) * chunk.for_rows(scales))
        dbias += gradient
    tile.store(sums, dweight.sum(0), (split, 0, column))
    tile.store(sums, dbias.sum(0), (split, 1, column))


@cute.kernel
def reduce_partials_kernel(
    config: ColumnSumConfig, result: cute.Tensor, sums: cute.Tensor, which: cute.Int32
) -> None:
    column = cute.arch.block_idx()[0] * config.width
    total = tile.zeros(config[:2], sums.element_type)
    for split in range(0, sums.shape[0], config.rows):
        total += tile.load(sums, (split, which, column), (config.rows, None, config.width))
    tile.store(result, total.sum(0).to(result.element_type), (0, column))


def _results(x: Array, dy: Array, means: Array, scales: Array, *like: Array | None) -> list[Result]:
    return [
        Result(x.dtype, (0,)) if each is None else Result(each.dtype, each.shape) for each in like
    ]


def _plan(x: Array, dy: Array, means: Array, scales: Array, *rest: Any) -> Launch | None:
    rows, columns, machine = prod(x.shape[:-1]), x.shape[-1], machine_of(x.device)
    if not columns:
        return None
    config = choose_column_sum_config(machine)
    enough = machine.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // -(-columns // config.width)
    sums = Result(means.dtype, (max(min(-(-rows // config.rows), enough), 1), 2, columns))
    partials = spec_of(sums.described(x.device), kept=2)
    specs = map(spec_of, (x, dy, means, scales), (1, 1, 0, 0))
    sum_partials = launcher(machine, parameter_gradients_kernel, config, partials, *specs)
    adders = {
        which: launcher(
            machine, reduce_partials_kernel, config, spec_of(result), partials, cute.Int32
        )
        for which, result in enumerate(rest[2:])
        if rest[which] is not None
    }

    def launch(*arrays: Any) -> None:
        sum_partials(scratch := sums.scratch(arrays[0]), *arrays[:4])
        for which, add in adders.items():
            add(arrays[-2 + which], scratch, which)

    return launch


parameter_gradients = Operator(
    "norm_parameter_gradients",
    "(Tensor x, Tensor dy, Tensor means, Tensor scales, Tensor? weight, Tensor? bias)"
    " -> (Tensor, Tensor)",
    _results,
    _plan,
)
"""The gradient for an absent `weight` or `bias` is empty."""
