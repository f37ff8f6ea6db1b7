"""The gradients of a norm's weight and bias, which are sums down the columns.

Each block sums a band of columns over some of the rows, and a second launch adds up what they
found. So the order of the sum is fixed, as it would not be with atomics.
"""

from __future__ import annotations

from math import prod
from typing import Any

import cute
from cute import tile
from cute.kernels.arrays import Result
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import Part, widened
from cute.kernels.rows.config import BandConfig, choose_band_config
from cute.kernels.rows.launching import form_of, launcher
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array

_BLOCKS_PER_MULTIPROCESSOR = 8


@cute.kernel
def parameter_gradients_kernel(
    config: BandConfig,
    sums: cute.Tensor,
    x: cute.Tensor,
    dy: cute.Tensor,
    means: cute.Tensor,
    scales: cute.Tensor,
) -> None:
    """Each row of `sums` gets a share of the weight's gradient, and then one of the bias's."""
    band, share, _ = cute.arch.block_idx()
    column, shape, step = band * config.width, config[:2], cute.arch.grid_dim()[1] * config.rows
    dweight = dbias = tile.zeros(shape, sums.element_type)
    for row in range(cute.Int64(share) * config.rows, cute.size(means), step):
        part = Part(row, column, shape)
        gradient, values = widened(part.load(dy)), widened(part.load(x))
        dweight += gradient * ((values - part.for_rows(means)) * part.for_rows(scales))
        dbias += gradient
    tile.store(sums, dweight.sum(0), (share, 0, column))
    tile.store(sums, dbias.sum(0), (share, 1, column))


@cute.kernel
def add_shares_kernel(
    config: BandConfig, result: cute.Tensor, sums: cute.Tensor, which: cute.Int32
) -> None:
    column = cute.arch.block_idx()[0] * config.width
    total = tile.zeros(config[:2], sums.element_type)
    for share in range(0, sums.shape[0], config.rows):
        total += tile.load(sums, (share, which, column), (config.rows, None, config.width))
    tile.store(result, total.sum(0).to(result.element_type), (0, column))


def _results(x: Array, dy: Array, means: Array, scales: Array, *like: Array | None) -> list[Result]:
    return [
        Result(x.dtype, (0,)) if each is None else Result(each.dtype, each.shape) for each in like
    ]


def _plan(x: Array, dy: Array, means: Array, scales: Array, *rest: Any) -> Launch | None:
    rows, columns, machine = prod(x.shape[:-1]), x.shape[-1], machine_of(x.device)
    if not columns:
        return None
    config = choose_band_config(machine)
    enough = machine.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // -(-columns // config.width)
    sums = Result(means.dtype, (max(min(-(-rows // config.rows), enough), 1), 2, columns))
    shares = form_of(sums.described(x.device), kept=2)
    forms = map(form_of, (x, dy, means, scales), (1, 1, 0, 0))
    find = launcher(machine, parameter_gradients_kernel, config, shares, *forms)
    adders = {
        which: launcher(machine, add_shares_kernel, config, form_of(result), shares, cute.Int32)
        for which, result in enumerate(rest[2:])
        if rest[which] is not None
    }

    def launch(*arrays: Any) -> None:
        find(scratch := sums.scratch(arrays[0]), *arrays[:4])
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
