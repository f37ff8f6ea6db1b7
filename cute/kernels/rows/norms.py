"""`rmsnorm` and `layernorm`. The second differs by centring each row, and by its bias."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.kernels.arrays import Result, check_shape, check_type
from cute.kernels.operators import Launch, Operator
from cute.kernels.rows.blocks import Chunk, Rows, Summary, stage_in_shared, wide_type, widened
from cute.kernels.rows.columns import parameter_gradients
from cute.kernels.rows.config import RowConfig
from cute.kernels.rows.launching import (
    FLOATS,
    check_rows,
    has_narrow_vectors,
    row_launcher,
    spec_of,
)
from cute.runtime.dlpack import Array
from cute.tile import Tile

_SAMPLE = 32
_HEADROOM, _MIN_EPS = 2.0**-8, 1e-30
_LAYERNORM_REGISTERS = {0: 64, 16: 64, 32: 64, 48: 80, 64: 80}
"""Register limits for layernorm, by the bits of weight and bias together.

ptxas would otherwise take more, and lower the occupancy.
"""


class Normalized(NamedTuple):
    """`read` gives chunks of ``(x - mean) * scale``. Past the rows' end they are only finite."""

    read: Callable[[Chunk], Tile]
    mean: Any
    scale: Tile


def _by_root_mean_square(rows: Rows, read: Callable[[Chunk], Tile], eps: Any) -> Normalized:
    (square,) = rows.means(lambda chunk: [(values := widened(read(chunk))) * values])
    scale = cute.rsqrt(square + eps)
    return Normalized(lambda chunk: widened(read(chunk)) * scale, None, scale)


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


def _deviations(rows: Rows, read: Callable[[Chunk], Tile], centre: Tile) -> Callable[[Chunk], Any]:
    return lambda chunk: widened(read(chunk)) - tile.where(rows.in_bounds(chunk), centre, 0)


def _mean(rows: Rows, chunk: Chunk, values: Tile) -> Any:
    return values.sum(1, keepdims=True) * (1 / tile.maximum(rows.count(chunk), 1))


def _centre(rows: Rows, read: Callable[[Chunk], Tile], chunk: Chunk, first: Tile) -> Any:
    """A chunk's approximate mean, summed relative to the `first` element of each row.

    So the sum overflows only if the variance does, and the mean of equal values is exact.
    """
    return first + _mean(rows, chunk, _deviations(rows, read, first)(chunk))


def _standardized(
    deviations: Callable[[Chunk], Any], centre: Tile, error: Tile, variance: Tile, eps: Any
) -> Normalized:
    """A mean is kept as a centre and its error, so a large one costs no precision."""
    scale = cute.rsqrt(tile.maximum(variance, 0) + eps)
    return Normalized(
        lambda chunk: deviations(chunk) * scale - error * scale, centre + error, scale
    )


def _by_chunks(rows: Rows, read: Callable[[Chunk], Tile], x: cute.Tensor, eps: Any) -> Normalized:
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
    return _standardized(_deviations(rows, read, centre), centre, error, variance, eps)


def _around_a_sample(
    rows: Rows, read: Callable[[Chunk], Tile], x: cute.Tensor, eps: Any
) -> Normalized:
    """One pass. The squared error of the sample's mean is at most ``length / _SAMPLE`` variances.

    For rows that a cluster holds, that many times float32's rounding is below that of 16 bits.
    The sum of squares is larger by as much. So that it does not overflow before the variance does,
    the row is scaled by `_HEADROOM`, unless `eps` is too small to hide the squares that underflow.
    """
    unit = tile.where(eps >= _MIN_EPS, _HEADROOM, 1.0)
    sample = widened(rows.sample(_SAMPLE).load(x))
    centre = (sample * (unit * (1 / _SAMPLE))).sum(1, keepdims=True)
    deviations = _deviations(rows, lambda chunk: widened(read(chunk)) * unit, centre)
    error, square = rows.means(lambda chunk: [values := deviations(chunk), values * values])
    scaled = _standardized(deviations, centre, error, square - error * error, eps * unit * unit)
    return Normalized(scaled.read, scaled.mean / unit, scaled.scale * unit)


def _normalized(
    rows: Rows, read: Callable[[Chunk], Tile], x: cute.Tensor, eps: Any, is_centred: bool
) -> Normalized:
    if not is_centred:
        return _by_root_mean_square(rows, read, eps)
    # Only rows of more than `_SAMPLE` columns are given a wider tile than that.
    if x.element_type.width == 16 and not rows.is_looped and rows.first.shape[1] > _SAMPLE:
        return _around_a_sample(rows, read, x, eps)
    return _by_chunks(rows, read, x, eps)


def _parameter(rows: Rows, vector: cute.Tensor | None, absent: float) -> Callable[[Chunk], Any]:
    if vector is None:
        return lambda _: absent
    read = rows.cached(lambda chunk: chunk.for_columns(vector))
    return lambda chunk: read(chunk).to(rows.dtype)


def _stage_in_shared(rows: Rows, vector: cute.Tensor) -> Callable[[Chunk], Any]:
    read = stage_in_shared(rows.first.for_columns(vector))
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
    gain = _parameter(rows, weight, 1) if is_early else None
    normalized = _normalized(rows, read, x, eps, is_centred)
    gain, offset = gain or _parameter(rows, weight, 1), offset or _parameter(rows, bias, -0.0)
    rows.write(y, lambda chunk: normalized.read(chunk) * gain(chunk) + offset(chunk))


@cute.kernel
def norm_backward_kernel(
    config: RowConfig,
    x: cute.Tensor,
    weight: cute.Tensor | None,
    dy: cute.Tensor,
    eps: Any,
    is_centred: bool,
    dx: cute.Tensor,
    means: cute.Tensor,
    scales: cute.Tensor,
) -> None:
    rows = Rows(config, x)
    read, read_dy, gain = rows.reader(x), rows.reader(dy), _parameter(rows, weight, 1)
    normalized = _normalized(rows, read, x, eps, is_centred)

    def gradient(chunk: Chunk) -> Any:
        return widened(read_dy(chunk)) * gain(chunk)

    slope, offset = rows.means(
        lambda chunk: [(values := gradient(chunk)) * normalized.read(chunk), values]
    )

    def result(chunk: Chunk) -> Any:
        values = gradient(chunk) - normalized.read(chunk) * slope
        return (values - offset if is_centred else values) * normalized.scale

    rows.write(dx, result)
    rows.write_per_row(means, normalized.mean if is_centred else tile.zeros(slope.shape, eps.dtype))
    rows.write_per_row(scales, normalized.scale)


def _results(x: Array, weight: Array | None, bias: Array | None, *_: Any) -> list[Result]:
    check_rows("x", x)
    for name, vector in {"weight": weight, "bias": bias}.items():
        if vector is not None:
            check_type(name, vector, FLOATS)
            check_shape(name, vector, x.shape[-1:], fix="give an element for each column of `x`.")
    return [Result(x.dtype, x.shape)]


def _plan(
    x: Array, weight: Array | None, bias: Array | None, eps: float, is_centred: bool, y: Array
) -> Launch | None:
    specs = map(spec_of, (x, weight, bias))
    parameters = *specs, wide_type(x.dtype), is_centred, spec_of(y)
    bits = sum(each.dtype.width for each in (weight, bias) if each)
    registers = _LAYERNORM_REGISTERS.get(bits, 0) * is_centred
    may_stage = has_narrow_vectors(weight) and has_narrow_vectors(bias)
    return row_launcher(x, norm_kernel, *parameters, registers=registers, may_stage=may_stage)


def _backward_results(x: Array, *_: Any) -> list[Result]:
    return [Result(x.dtype, x.shape), *[Result(wide_type(x.dtype), x.shape[:-1])] * 2]


def _plan_backward(
    x: Array, weight: Array | None, dy: Array, eps: float, is_centred: bool, *results: Array
) -> Launch | None:
    inputs, outputs = map(spec_of, (x, weight, dy)), map(spec_of, results, (1, 0, 0))
    return row_launcher(
        x, norm_backward_kernel, *inputs, wide_type(x.dtype), is_centred, *outputs, keeps=2
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, dy: Any) -> tuple[Any, ...]:
    x, *parameters = ctx.saved_tensors
    dx, means, scales = _backward(x, parameters[0], dy, *ctx.options)
    needs = ctx.needs_input_grad[1:3]
    wanted = [
        each if is_needed else None for each, is_needed in zip(parameters, needs, strict=True)
    ]
    found = parameter_gradients(x, dy, means, scales, *wanted) if any(needs) else wanted
    gradients = [each if is_needed else None for each, is_needed in zip(found, needs, strict=True)]
    return dx, *gradients, None, None


_backward = Operator(
    "norm_backward",
    "(Tensor x, Tensor? weight, Tensor dy, float eps, bool is_centred) -> (Tensor, Tensor, Tensor)",
    _backward_results,
    _plan_backward,
)
_forward = Operator(
    "norm",
    "(Tensor x, Tensor? weight, Tensor? bias, float eps, bool is_centred) -> Tensor",
    _results,
    _plan,
    backward=_differentiate,
    setup_context=_save,
)


def _checked(eps: Any) -> float:
    if not isinstance(eps, (float, Real)) or not float(eps) >= 0:
        raise cute.ArgumentError(f"`eps` is {eps!r:.80}", fix="pass a number that is not negative.")
    return float(eps)


def rmsnorm(x: Any, weight: Any = None, *, eps: float = 1e-6) -> Any:
    """``x / sqrt(mean(x * x) + eps) * weight`` along the last axis, in the type of `x`."""
    return _forward(x, weight, None, _checked(eps), False)


def layernorm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Any:
    """``(x - mean) / sqrt(variance + eps) * weight + bias`` along the last axis, likewise."""
    return _forward(x, weight, bias, _checked(eps), True)
