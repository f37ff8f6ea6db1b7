"""`gemm_int4` and `pack_int4`: 16-bit activations times weights of 4 bits, scaled in groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.array_specs import ArraySpec, direct_operand, mainloop_operand
from cute.kernels.arrays import (
    HALF_TYPES,
    ArrayLike,
    ArrayT,
    Result,
    check_rank,
    check_shape,
    check_type,
)
from cute.kernels.matmul import activations, checks
from cute.kernels.matmul.config import Config
from cute.kernels.matmul.heuristics import GemmKind, Problem
from cute.kernels.matmul.kernel import Epilogue, Mainloop, launch_gemm
from cute.kernels.matmul.launching import Launch, broadcast
from cute.kernels.matmul.scheduler import TileCoord
from cute.kernels.operators import Operator
from cute.kernels.variants import compile_for, library_cache, machine_of
from cute.runtime.dlpack import Array
from cute.tile import Tile

K_BLOCK = 256
"""How much of K lies together, for each column. A tile's weights are then contiguous."""
GROUP_SIZES = (32, 64, 128, 256)
_NIBBLES, _WORDS, _ZERO, _GREATEST = 4, 8, 8, 15
_PACKED_COLUMNS, _PACKING_THREADS = 32, 256
_MAX_ROWS_TO_OVERLAP = 64
"""Up to this M, there are registers to unpack a group while the previous one is multiplied."""


class Int4Weights(NamedTuple):
    """A matrix of (K, N) in 4 bits, as `pack_int4` returns it.

    Its element [k, n] is ``(q - 8) * scales[k // group_size, n]``, where `q` is the four bits from
    ``k % 32 // 8 * 4`` up of ``packed[k // 256, n, k % 256 // 32 * 8 + k % 8]``. Neighbours along K
    are in neighbouring words, so that one instruction works on both, and each thread loads the ones
    that it multiplies.

    Attributes:
        packed: int16, of (ceil(K / 256), N, 64).
        scales: A scale for each group of each column.
        depth: K.
        group_size: How many weights along K share a scale.
    """

    packed: Any
    scales: Any
    depth: int
    group_size: int


class ZeroPointInt4Weights(NamedTuple):
    """A matrix in 4 bits with zero points, as ``pack_int4(..., zero_points=True)`` returns it.

    It is laid out as `Int4Weights` is, with ``zero_points[k // group_size, n]`` in place of 8.

    Attributes:
        packed: int16, of (ceil(K / 256), N, 64).
        scales: A scale for each group of each column.
        depth: K.
        group_size: How many weights along K share a scale.
        zero_points: Whole numbers from 0 to 15, with the shape and the type of the scales.
    """

    packed: Any
    scales: Any
    depth: int
    group_size: int
    zero_points: Any


def _shifts() -> Any:
    return (tile.iota(_NIBBLES) * 4).to(cute.Uint16)[:, None]


def _unpacked(words: Tile, dtype: Any, zero: Any) -> Tile:
    """The nibble becomes the last bits of a float whose last place is 1, with no conversion."""
    nibbles = words.reshape(words.shape[0], -1, 1, _WORDS) >> _shifts() & 15
    base = dtype(1 << dtype.mantissa_width)
    weights = (nibbles | base.bitcast(cute.Uint16)).bitcast(dtype).reshape(words.shape[0], -1)
    return weights - (base + zero)


@dataclass(frozen=True, kw_only=True)
class Int4Mainloop(Mainloop):
    """The weights are the tensor cores' first operand, which they can take from registers."""

    scales: cute.Tensor
    zero_points: cute.Tensor | None
    group_size: int

    def accumulate(self, acc: Tile, coord: TileCoord, step: Any) -> Tile:
        m, n, k = self.config.tile
        k_block, part = divmod(step, K_BLOCK // k)
        x = tile.load(self.a, (coord.row, step * k), (m, k))
        at, evict_first = (
            (k_block, coord.column, part * (k // _NIBBLES)),
            "b" in self.config.evict_first,
        )
        words = tile.load(self.b, at, (n, k // _NIBBLES), evict_first=evict_first)
        # TMA loads no fewer than eight rows in one piece.
        first_group = step * k // self.group_size, coord.column
        scales = tile.load(self.scales, first_group, (8, n))
        zeros = (
            None if self.zero_points is None else tile.load(self.zero_points, first_group, (8, n))
        )
        span, group_accs = min(self.group_size, k), []
        count, lag = k // span, int(m <= _MAX_ROWS_TO_OVERLAP)
        for group in range(count + lag):
            if group < count:
                group_words = words[:, group * span // _NIBBLES : (group + 1) * span // _NIBBLES]
                zero = _ZERO if zeros is None else zeros[group, :, None].to(x.dtype)
                weights = _unpacked(group_words, x.dtype, zero)
                group_accs.append(weights @ x[:, group * span : (group + 1) * span].T)
            # Scaling the accumulator takes fewer instructions than scaling the weights, and is
            # exact.
            if group >= lag:
                acc += group_accs[group - lag] * scales[group - lag, :, None].to(cute.Float32)
        return acc


@cute.jit
def int4_gemm(
    a: cute.Tensor,
    packed: cute.Tensor,
    scales: cute.Tensor,
    zero_points: cute.Tensor | None,
    bias: cute.Tensor | None,
    out: cute.Tensor,
    partials: cute.Tensor | None,
    config: cute.Constexpr[Config],
    group_size: cute.Constexpr[int],
    activation: cute.Constexpr[activations.Activation | None],
) -> None:
    words = cute.recast_tensor(packed, cute.Uint16)
    mainloop = Int4Mainloop(
        a, words, config, scales=scales, zero_points=zero_points, group_size=group_size
    )
    launch_gemm(mainloop, Epilogue(out, bias, activation=activation), partials)


def _rounded(steps: Tile, zero: Any) -> Any:
    steps = tile.where(steps == steps, steps, 0)  # Where the scale is 0, infinite or NaN.
    return tile.minimum(tile.maximum(cute.roundeven(steps) + zero, 0), _GREATEST)


@cute.kernel
def pack_kernel(
    weights: cute.Tensor,
    packed: cute.Tensor,
    scales: cute.Tensor,
    zero_points: cute.Tensor | None,
    size: int,
) -> None:
    column, k_block = divmod(arch.block_idx()[0], packed.shape[0])
    column *= _PACKED_COLUMNS
    x = tile.load(weights, (k_block * K_BLOCK, column), (K_BLOCK, _PACKED_COLUMNS)).T.to(
        cute.Float32
    )
    groups = x.reshape(_PACKED_COLUMNS, -1, size)
    low = tile.minimum(groups.min(2), 0)
    if zero_points is None:
        scale = (abs(groups).max(2) / (_ZERO - 1)).to(scales.element_type)
    else:
        scale = ((tile.maximum(groups.max(2), 0) - low) / _GREATEST).to(scales.element_type)
    step, zero = scale.to(cute.Float32), _ZERO
    if zero_points is not None:
        zero = _rounded(-low / step, 0)
        tile.store(zero_points, zero.T.to(scale.dtype), (k_block * (K_BLOCK // size), column))
        zero = zero[:, :, None]
    nibbles = _rounded(groups / step[:, :, None], zero)
    nibbles = nibbles.to(cute.Uint16).reshape(_PACKED_COLUMNS, -1, _NIBBLES, _WORDS)
    words = (nibbles << _shifts()).sum(2).reshape(_PACKED_COLUMNS, -1)
    tile.store(packed, words.to(cute.Int16), (k_block, column, 0))
    tile.store(scales, scale.T, (k_block * (K_BLOCK // size), column))


@cute.jit
def pack(
    weights: cute.Tensor,
    packed: cute.Tensor,
    scales: cute.Tensor,
    zero_points: cute.Tensor | None,
    size: cute.Constexpr[int],
) -> None:
    blocks = packed.shape[0] * cute.ceil_div(packed.shape[1], _PACKED_COLUMNS)
    pack_kernel(weights, packed, scales, zero_points, size).launch(
        grid=blocks, block=_PACKING_THREADS
    )


def _checked(group_size: Any) -> int:
    if not isinstance(group_size, (int, Integral)) or group_size not in GROUP_SIZES:
        raise cute.ArgumentError(
            f"a group cannot have {group_size!r:.80} weights", fix=f"use one of {GROUP_SIZES}."
        )
    return int(group_size)


def _packed_shapes(depth: Any, columns: Any, group_size: int) -> list[tuple[Any, ...]]:
    k_blocks, groups = ((depth + size - 1) // size for size in (K_BLOCK, group_size))
    return [(k_blocks, columns, K_BLOCK // _NIBBLES), (groups, columns)]


def _packing_results(weights: Array, group_size: int, has_zeros: bool) -> Sequence[Result]:
    check_rank("weights", weights, [2], "(K, N)")
    check_type("weights", weights, HALF_TYPES)
    packed, scales = _packed_shapes(weights.shape[0], weights.shape[1], group_size)
    zeros = scales if has_zeros else (0,)
    return [Result(cute.Int16, packed), *(Result(weights.dtype, x) for x in (scales, zeros))]


@library_cache
def _compile_packing(
    arch: str, specs: tuple[ArraySpec | None, ...], size: int
) -> cute.CompiledFunction:
    return compile_for(arch, (specs, size), pack, *(spec and spec.fake() for spec in specs), size)


def _plan_packing(weights: Array, group_size: int, has_zeros: bool, *made: Array) -> Any:
    checks.check_extents(weights=weights)
    if 0 in weights.shape:
        return None
    *specs, zeros = (direct_operand(each).spec for each in (weights, *made))
    arch = machine_of(weights.device).arch
    compiled = _compile_packing(arch, (*specs, zeros if has_zeros else None), group_size)
    return lambda weights, _, __, *made: compiled(
        weights, *made[:2], made[2] if has_zeros else None
    )


def _results(
    a: Array,
    packed: Array,
    scales: Array,
    zero_points: Array | None,
    bias: Array | None,
    depth: int,
    group_size: int,
    activation: str | None,
) -> Sequence[Result]:
    check_rank("a", a, [2], "(M, K)")
    check_rank("scales", scales, [2], "(groups, N)")
    check_type("a", a, HALF_TYPES)
    check_type("packed", packed, [cute.Int16])
    check_type("scales", scales, HALF_TYPES)
    check_shape("a", a, (a.shape[0], depth), fix=f"the weights have {depth} rows.")
    shapes, fix = _packed_shapes(depth, scales.shape[1], group_size), "make it with pack_int4."
    check_shape("packed", packed, shapes[0], fix=fix)
    check_shape("scales", scales, shapes[1], fix=fix)
    if zero_points is not None:
        check_type("zero_points", zero_points, [scales.dtype])
        check_shape("zero_points", zero_points, scales.shape, fix=fix)
    checks.check_broadcasts("bias", bias, shape := (a.shape[0], scales.shape[1]))
    return [Result(a.dtype, shape)]


def _plan(
    a: Array,
    packed: Array,
    scales: Array,
    zero_points: Array | None,
    bias: Array | None,
    depth: int,
    group_size: int,
    activation: str | None,
    out: Array,
) -> Any:
    checks.check_extents(a=a, scales=scales)
    if 0 in out.shape:
        return None
    machine = machine_of(a.device)
    operands = (
        x and mainloop_operand(x, machine, along=-1) for x in (a, packed, scales, zero_points)
    )
    arguments = [*operands, broadcast(bias), direct_operand(out)]
    kind = GemmKind(a.dtype, is_packed=True, group_arrays=2 if zero_points else 1)
    problem = Problem(kind, (a.shape[0], out.shape[1], depth))
    plan = partial(Launch, int4_gemm, problem, machine, arguments, group_size)
    return activations.planned(activation, plan)


_PACK = Operator(
    "pack_int4",
    "(Tensor weights, int group_size, bool has_zeros) -> (Tensor, Tensor, Tensor)",
    _packing_results,
    _plan_packing,
)
_GEMM = Operator(
    "gemm_int4",
    "(Tensor a, Tensor packed, Tensor scales, Tensor? zero_points, Tensor? bias, SymInt depth, "
    "int group_size, str? activation) -> Tensor",
    _results,
    _plan,
)


def pack_int4(
    weights: ArrayLike, group_size: int = 128, *, zero_points: bool = False
) -> Int4Weights | ZeroPointInt4Weights:
    """Quantize a matrix of weights to 4 bits, for `gemm_int4`.

    Each group of a column shares a scale: a seventh of its greatest magnitude. Each weight becomes
    the nearest multiple of that.

    Args:
        weights: (K, N), of bfloat16 or float16.
        group_size: How many weights along K share a scale: 32, 64, 128 or 256.
        zero_points: Quantize asymmetrically: the 16 values instead span the group's range, widened
            to include zero.

    Returns:
        `Int4Weights`, or with `zero_points` a `ZeroPointInt4Weights`.

    Raises:
        ArgumentError: If the shape, the type or the group size is not supported.
    """
    packed, scales, zeros = _PACK(weights, group_size := _checked(group_size), bool(zero_points))
    fields = packed, scales, weights.shape[0], group_size
    return ZeroPointInt4Weights(*fields, zeros) if zero_points else Int4Weights(*fields)


def gemm_int4(
    a: ArrayT,
    weights: Int4Weights | ZeroPointInt4Weights,
    *,
    bias: ArrayLike | None = None,
    activation: str | Callable[[Tile], Tile] | None = None,
) -> ArrayT:
    """Compute ``activation(a @ weights + bias)`` with 4-bit weights (W4A16).

    It reads a quarter of the bytes of weights that `gemm` would, which is what counts when M is
    small.

    Args:
        a: (M, K), of bfloat16 or float16.
        weights: What `pack_int4` returns for a matrix of (K, N).
        bias: Floats that broadcast to the result.
        activation: A name or a function, as for `gemm`.

    Returns:
        A new array of (M, N), with the type of `a`.

    Raises:
        ArgumentError: If `weights` is not from `pack_int4`, or a shape or a type does not fit.
    """
    if not isinstance(weights, (Int4Weights, ZeroPointInt4Weights)):
        raise cute.ArgumentError(
            f"`weights` is a {type(weights).__name__}", fix="pass the result of pack_int4."
        )
    packed, scales, depth, group_size = weights[:4]
    options = depth, _checked(group_size), activations.name_of(activation)
    return _GEMM(a, packed, scales, getattr(weights, "zero_points", None), bias, *options)
