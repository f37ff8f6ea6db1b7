"""`rmsnorm` and `layernorm`. The second differs by centring each row, and by its bias."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_shape, check_type
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import Chunk, Rows, Summary, wide_type, widened
from cute.kernels.rows.columns import ColumnSums, add_partials_kernel
from cute.kernels.rows.config import ColumnSumConfig, RowConfig, choose_config, persistent
from cute.kernels.rows.launching import (
    FLOATS,
    check_rows,
    has_narrow_vectors,
    is_peeled,
    launcher,
    row_launcher,
    spec_of,
)
from cute.kernels.rows.shifting import ShiftedCopies
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import Array
from cute.tile import Tile

_SAMPLE = 32
_HEADROOM, _MIN_EPS = 2.0**-8, 1e-30
_LAYERNORM_REGISTERS = {0: 64, 16: 64, 32: 64, 48: 80, 64: 80}
"""Register limits for layernorm, by the bits of weight and bias together.

ptxas would otherwise take more, and lower the occupancy.
"""


_Reader = Callable[[Chunk], Tile]


class Normalized(NamedTuple):
    """`read` gives chunks of ``(x - mean) * scale``. Past the rows' end they are only finite.

    A backward pass gives its gradient too, whose sums share the reduction over the rows. Then
    `slope` is the mean of its products with those chunks, and `offset` its own mean, if the rows
    are centred.
    """

    read: _Reader
    scale: Tile
    slope: Any = None
    offset: Any = None


def _kept_wide(rows: Rows, read: _Reader) -> _Reader:
    """Otherwise each use would read a pipeline's stage again, and convert it again."""
    return rows.cached(lambda chunk: widened(read(chunk)))


def by_root_mean_square(
    rows: Rows, read: _Reader, eps: Any, gradient: _Reader | None = None
) -> Normalized:
    read = _kept_wide(rows, read) if gradient else read

    def terms(chunk: Chunk) -> list[Tile]:
        values = widened(read(chunk))
        return [values * values, *([gradient(chunk) * values] if gradient else [])]

    square, *product = rows.means(terms)
    scale = cute.rsqrt(square + eps)
    slope = product[0] * scale if gradient else None
    return Normalized(lambda chunk: widened(read(chunk)) * scale, scale, slope)


def _merged(first: Tile, counts: Tile, centres: Tile, errors: Tile, variances: Tile) -> Summary:
    """Welford's update, in Chan's form for groups. A group's mean is ``centre + error``.

    `first` is each row's first element, as in `_centre`.
    """
    count = counts.sum(1, keepdims=True)
    fractions = counts / tile.maximum(count, 1)

    def weighted(values: Any) -> Any:
        return (fractions * values).sum(1, keepdims=True)

    centre = first + weighted(tile.where(counts > 0, centres - first, 0))
    offsets = tile.where(counts > 0, centres - centre + errors, 0)
    error = weighted(offsets)
    return count, centre, error, weighted(variances + (offsets - error) * (offsets - error))


def _deviations(rows: Rows, read: _Reader, centre: Tile) -> Callable[[Chunk], Any]:
    return lambda chunk: widened(read(chunk)) - tile.where(rows.in_bounds(chunk), centre, 0)


def _mean(rows: Rows, chunk: Chunk, values: Tile) -> Any:
    return values.sum(1, keepdims=True) * (1 / tile.maximum(rows.count(chunk), 1))


def _centre(rows: Rows, read: _Reader, chunk: Chunk, first: Tile) -> Any:
    """A chunk's approximate mean, summed relative to the `first` element of each row.

    So the sum overflows only if the variance does, and the mean of equal values is exact.
    """
    return first + _mean(rows, chunk, _deviations(rows, read, first)(chunk))


def _standardized(deviations: _Reader, error: Tile, variance: Tile, eps: Any) -> Normalized:
    """A mean is kept as a centre and its `error`, so a large one costs no precision."""
    scale = cute.rsqrt(tile.maximum(variance, 0) + eps)
    return Normalized(lambda chunk: deviations(chunk) * scale - error * scale, scale)


def _by_chunks(
    rows: Rows, read: _Reader, x: cute.Tensor, eps: Any, gradient: _Reader | None
) -> Normalized:
    first = widened(rows.first.for_rows(x))

    def summarize(chunk: Chunk) -> Summary:
        centre = _centre(rows, read, chunk, first)
        values = _deviations(rows, read, centre)(chunk)
        # With both defined first, the CPU sums them in one sweep.
        error, square = (_mean(rows, chunk, each) for each in (values, values * values))
        return rows.count(chunk), centre, error, square - error * error

    _, centre, error, variance = rows.reduce(
        summarize, partial(_merged, first), [rows.dtype(0)] * 4
    )
    found = _standardized(_deviations(rows, read, centre), error, variance, eps)
    if not gradient:
        return found
    slope, offset = rows.means(lambda chunk: [(g := gradient(chunk)) * found.read(chunk), g])
    return found._replace(slope=slope, offset=offset)


def _around_a_sample(
    rows: Rows, read: _Reader, x: cute.Tensor, eps: Any, gradient: _Reader | None
) -> Normalized:
    """One pass. The squared error of the sample's mean is at most ``length / _SAMPLE`` variances.

    For rows that a cluster holds, that many times float32's rounding is below that of 16 bits.
    The sum of squares is larger by as much. So that it does not overflow before the variance does,
    the row is scaled by `_HEADROOM`, unless `eps` is too small to hide the squares that underflow.
    """
    unit = tile.where(eps >= _MIN_EPS, _HEADROOM, 1.0)
    sample = widened(rows.sample(x, read, _SAMPLE))
    centre = (sample * (unit * (1 / _SAMPLE))).sum(1, keepdims=True)
    deviations = _deviations(rows, lambda chunk: widened(read(chunk)) * unit, centre)
    deviations = rows.cached(deviations) if gradient else deviations

    def terms(chunk: Chunk) -> list[Tile]:
        values = deviations(chunk)
        others = [gradient(chunk) * values, gradient(chunk)] if gradient else []
        return [values, values * values, *others]

    error, square, *others = rows.means(terms)
    scaled = _standardized(deviations, error, square - error * error, eps * unit * unit)
    found = Normalized(scaled.read, scaled.scale * unit)
    if not gradient:
        return found
    product, offset = others
    return found._replace(slope=(product - error * offset) * scaled.scale, offset=offset)


def _normalized(
    rows: Rows,
    read: _Reader,
    x: cute.Tensor,
    eps: Any,
    is_centred: bool,
    gradient: _Reader | None = None,
) -> Normalized:
    if not is_centred:
        return by_root_mean_square(rows, read, eps, gradient)
    # Only rows of more than `_SAMPLE` columns are given a wider tile than that.
    if x.element_type.width == 16 and not rows.is_looped and rows.first.shape[1] > _SAMPLE:
        return _around_a_sample(rows, read, x, eps, gradient)
    return _by_chunks(rows, read, x, eps, gradient)


def parameter(rows: Rows, vector: cute.Tensor | None, absent: float) -> Callable[[Chunk], Any]:
    if vector is None:
        return lambda _: absent
    read = rows.cached(lambda chunk: chunk.for_columns(vector))
    return lambda chunk: read(chunk).to(rows.dtype)


def _stage_in_shared(rows: Rows, vector: cute.Tensor) -> Callable[[Chunk], Any]:
    read = rows.staged(lambda chunk: chunk.for_columns(vector))
    return lambda chunk: read(chunk).to(rows.dtype)


@cute.kernel
def norm_kernel(
    config: RowConfig,
    x: cute.Tensor,
    weight: cute.Tensor | None,
    bias: cute.Tensor | None,
    eps: Any,
    is_centred: bool,
    y: cute.Tensor,
) -> None:
    rows = Rows(config, x)
    read = rows.reader(x)
    # The reduction can hide the parameters' latency, which counts most in a large cluster. But
    # there are registers for only one of them meanwhile, and for a wide bias not even afterwards.
    offset = None
    if bias is not None and config.width * bias.element_type.width <= 8 * config.shared_bytes:
        is_wide = bias.element_type.width > x.element_type.width
        offset = _stage_in_shared(rows, bias) if config.cluster > 2 or is_wide else None
    is_early = not is_centred or (offset and config.cluster > 1)
    gain = parameter(rows, weight, 1) if is_early else None
    normalized = _normalized(rows, read, x, eps, is_centred)
    gain, offset = gain or parameter(rows, weight, 1), offset or parameter(rows, bias, -0.0)
    rows.write(y, lambda chunk: normalized.read(chunk) * gain(chunk) + offset(chunk))


def _differentiate_rows(
    rows: Rows, inputs: tuple[Any, ...], gain: Callable[[Chunk], Any], dx: cute.Tensor
) -> Callable[[Chunk], list[Tile]]:
    """Write `dx`. The result gives the terms of the weight's gradient, and of the bias's."""
    x, dy, addend, eps, is_centred = inputs
    read, read_dy = rows.reader(x), _kept_wide(rows, rows.reader(dy))
    read_addend = None if addend is None else rows.reader(addend)

    def gradient(chunk: Chunk) -> Any:
        return read_dy(chunk) * gain(chunk)

    normalized = _normalized(rows, read, x, eps, is_centred, gradient)

    def result(chunk: Chunk) -> Any:
        values = gradient(chunk) - normalized.read(chunk) * normalized.slope
        values = (values - normalized.offset if is_centred else values) * normalized.scale
        return values if read_addend is None else values + widened(read_addend(chunk))

    def terms(chunk: Chunk) -> list[Tile]:
        values = read_dy(chunk)
        products = values * normalized.read(chunk)
        if chunk.shape[0] > 1:  # Without `eps`, rows past the last are normalized to NaNs.
            is_row = tile.iota(chunk.shape[0])[:, None] < cute.size(x.shape[:-1]) - chunk.row
            products = tile.where(is_row, products, 0)
        return [products, values]

    rows.write(dx, result)
    return terms


@cute.kernel
def norm_backward_kernel(
    config: RowConfig,
    x: cute.Tensor,
    weight: cute.Tensor | None,
    dy: cute.Tensor,
    addend: cute.Tensor | None,
    eps: Any,
    is_centred: bool,
    dx: cute.Tensor,
    partials: cute.Tensor | None,
    count: cute.Constexpr[int],
) -> None:
    """With `partials`, a block takes many rows, and sums the gradients of `count` parameters."""
    own, inputs = Rows(config, x), (x, dy, addend, eps, is_centred)
    gain = parameter(own, weight, 1)
    if partials is None:
        _differentiate_rows(own, inputs, gain, dx)
    else:
        sums = ColumnSums(own, partials, count)
        first, step = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        for number in tile.pipelined(first, config.count(x), step, stages=config.stages):
            sums.add(_differentiate_rows(own.at(number), inputs, gain, dx))
        sums.finish()


def results(x: Array, weight: Array | None, bias: Array | None, *_: Any) -> list[Result]:
    check_rows("x", x)
    for name, vector in {"weight": weight, "bias": bias}.items():
        if vector is not None:
            check_type(name, vector, FLOATS)
            check_shape(name, vector, x.shape[-1:], fix="give an element for each column of `x`.")
    return [Result(x.dtype, x.shape)]


def _plan(
    x: Array, weight: Array | None, bias: Array | None, eps: float, is_centred: bool, y: Array
) -> Launch | None:
    is_shifted = is_peeled(x, (x, y))
    weights, biases = copies = [ShiftedCopies(each, is_shifted) for each in (weight, bias)]
    specs = map(spec_of, (x, weights.described, biases.described))
    parameters = *specs, wide_type(x.dtype), is_centred, spec_of(y)
    bits = sum(each.dtype.width for each in (weight, bias) if each)
    registers = _LAYERNORM_REGISTERS.get(bits, 0) * is_centred
    may_stage = all(has_narrow_vectors(each.described) for each in copies)
    launch = row_launcher(
        x, norm_kernel, *parameters, registers=registers, may_stage=may_stage, may_peel=(x, y)
    )
    if not (launch and is_shifted):
        return launch
    return lambda x, weight, bias, *rest: launch(x, weights(weight), biases(bias), *rest)


def _backward_results(
    x: Array, weight: Array | None, bias: Array | None, *rest: Any
) -> list[Result]:
    """A parameter's gradient is empty if it is absent, or if no parameter's is wanted."""
    parameters = (each if rest[-1] and each else Result(x.dtype, (0,)) for each in (weight, bias))
    return [Result(each.dtype, each.shape) for each in (x, *parameters)]


def _plan_backward(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    dy: Array,
    addend: Array | None,
    eps: float,
    is_centred: bool,
    for_parameters: bool,
    dx: Array,
    *targets: Array,
) -> Launch | None:
    if not x.shape[-1]:
        return None
    machine, wide = machine_of(x.device), wide_type(x.dtype)
    config = choose_config(machine, x.shape[-1], 2 * wide.width // 8)
    specs = *map(spec_of, (x, weight, dy, addend)), wide, is_centred, spec_of(dx)
    if not for_parameters:
        alone = launcher(machine, norm_backward_kernel, config, *specs, None, 0)
        return None if 0 in x.shape else lambda *given: alone(*given[:2], *given[3:7], given[8])
    loaded_bytes = sum(each.dtype.width // 8 for each in (x, dy, addend) if each)
    config, count = persistent(config, machine, loaded_bytes), 1 if bias is None else 2
    partials = Result(wide, (min(config.count(x), config.grid), count, x.shape[-1]))
    in_partials = spec_of(partials.described(x.device), kept=2)
    first = launcher(machine, norm_backward_kernel, config, *specs, in_partials, count)
    adders = {
        which: launcher(
            machine, add_partials_kernel, ColumnSumConfig(), spec_of(each), in_partials, cute.Int32
        )
        for which, each in enumerate(targets)
        if each.shape[0]
    }

    def launch(*given: Any) -> None:
        scratch = partials.scratch(given[0])
        if partials.shape[0]:
            first(*given[:2], *given[3:7], given[8], scratch)
        for which, add in adders.items():
            add(given[9 + which], scratch, which)

    return launch


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, dy: Any) -> tuple[Any, ...]:
    needs = ctx.needs_input_grad[:3]
    found = gradients(*ctx.saved_tensors, dy, None, *ctx.options, any(needs[1:]))
    return (
        *(x if is_needed else None for x, is_needed in zip(found, needs, strict=True)),
        None,
        None,
    )


gradients = Operator(
    "norm_backward",
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor dy, Tensor? addend, float eps, "
    "bool is_centred, bool for_parameters) -> (Tensor, Tensor, Tensor)",
    _backward_results,
    _plan_backward,
)
"""Those of `x`, plus `addend`, of the weight and of the bias."""
_forward = Operator(
    "norm",
    "(Tensor x, Tensor? weight, Tensor? bias, float eps, bool is_centred) -> Tensor",
    results,
    _plan,
    backward=_differentiate,
    setup_context=_save,
)


def _checked(eps: Any) -> float:
    if not isinstance(eps, (float, Real)) or not float(eps) >= 0:
        raise cute.ArgumentError(f"`eps` is {eps!r:.80}", fix="pass a number that is not negative.")
    return float(eps)


def rmsnorm(x: ArrayT, weight: ArrayLike | None = None, *, eps: float = 1e-6) -> ArrayT:
    """Compute RMSNorm, ``x / sqrt(mean(x * x) + eps) * weight``, along the last axis.

    Args:
        x: An array of floats, of (..., N).
        weight: Floats of (N,), or None for no scaling.
        eps: A number that is not negative.

    Returns:
        A new array with the shape and type of `x`.

    Raises:
        ArgumentError: If a shape or a type does not fit, or `eps` is negative.

    Example:
        >>> cute.kernels.rmsnorm(torch.tensor([[3.0, -3.0]]), torch.tensor([1.0, 2.0]))
        tensor([[ 1.0000, -2.0000]])
    """
    return _forward(x, weight, None, _checked(eps), False)


def layernorm(
    x: ArrayT, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> ArrayT:
    """Compute LayerNorm along the last axis: ``(x - mean) / sqrt(var + eps) * weight + bias``.

    Args:
        x: An array of floats, of (..., N).
        weight: Floats of (N,), or None for no scaling.
        bias: Floats of (N,), or None.
        eps: A number that is not negative.

    Returns:
        A new array with the shape and type of `x`.

    Raises:
        ArgumentError: If a shape or a type does not fit, or `eps` is negative.
    """
    return _forward(x, weight, bias, _checked(eps), True)
