"""Ops that take a user's function of scalars: scans, reductions and maps."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from operator import add, mul
from typing import Any, TypeVar

from cute import arch
from cute.core import numeric
from cute.core.numeric import DType, Numeric
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import attribute_of, current, segment_sizes
from cute.dialects.ir.control import arguments_of, finish, scratch_blocks
from cute.dialects.ir.definitions import OPS
from cute.dialects.ir.types import register_text, text_of
from cute.dialects.lowering.driver import find_ops
from cute.errors import ArgumentError, TraceError
from cute.tile.analysis.axis_layouts import with_extent
from cute.tile.ir.register_layout import Shape
from cute.tile.operations import maximum, minimum
from cute.tile.values import (
    Tile,
    as_sequence,
    axis_of,
    check_tile,
    common_shape,
    full,
    is_scalar,
    tile_type,
)

MAX_TILES = 8

_Tiles = TypeVar("_Tiles", Tile, tuple[Tile, ...])
_WITHOUT_MEMORY = ("arith.", "math.", "scf.", "ub.", "vector.", "llvm.", "isa.inline_ptx")
_OF_THREADS = ("tile.", "isa.special_register")


def _operands(given: Sequence[Any]) -> list[Tile]:
    if not 1 <= len(given) <= MAX_TILES:
        raise ArgumentError(
            f"this takes from 1 to {MAX_TILES} tiles, not {len(given)}",
            fix="pass a tile, or a tuple of a few.",
        )
    tiles = [check_tile(x, "each operand") for x in given]
    return [x.broadcast_to(common_shape(tiles)) for x in tiles]


def _check_function(function: Any, count: int) -> None:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        raise ArgumentError(
            f"{function!r:.80} is not a function of {count} arguments",
            fix="pass the function first. To combine tuples of tiles, it takes two tuples.",
        ) from None
    except ValueError:  # A builtin may have no signature.
        pass


def _check_scalars(made: Sequence[Any]) -> None:
    if not (1 <= len(made) <= MAX_TILES and all(map(is_scalar, made))):
        raise ArgumentError(
            f"the function must return from 1 to {MAX_TILES} scalars, not {made!r:.100}",
            fix="it is given single elements; pass any other tile that it needs as an operand.",
        )


def _check_no_effects(block: Any) -> None:
    for op in (each for top in block for each in find_ops(top.operation, "")):
        is_pure = op.name in OPS and OPS[op.name].pure and not op.name.startswith(_OF_THREADS)
        if not (is_pure or op.name.startswith(_WITHOUT_MEMORY)):
            raise TraceError(
                f"a function of elements can only compute with scalars, but this has a `{op.name}`",
                fix="read memory and reduce tiles before the call, and write after it.",
            )


def _emit(
    name: str,
    function: Callable[..., Sequence[Numeric]],
    parameters: Sequence[DType],
    tiles: Sequence[Tile],
    shape: Shape,
    **attributes: int,
) -> list[Tile]:
    """Emit an op whose region is what `function` computes, and that has a tile for each result."""
    builder, types = current(), list(map(register_text, parameters))
    with scratch_blocks() as new_block:
        with builder.entering(builder.inner_scope(new_block(types))) as scope:
            made = function(*map(scalar, arguments_of(scope, types), parameters))
            _check_no_effects(scope.block)
            builder.operation("gpu.yield", (), [value_of(x, type(x)) for x in made])
        kinds, definition = [tile_type(type(x), shape) for x in made], OPS[name]
        sizes = {
            "operandSegmentSizes": segment_sizes(definition.groups(tiles, definition.operands)),
            "resultSegmentSizes": segment_sizes(definition.groups(kinds, definition.results)),
        }
        named = {key: attribute_of(value) for key, value in attributes.items()}
        operands, results = [x.value for x in tiles], list(map(text_of, kinds))
        values = finish(name, results, operands, [scope.block], **named, **sizes)
    return list(map(Tile, values, kinds))


def _combining(
    name: str, combine: Callable[..., Any], x: Any, axis: int, **attributes: int
) -> tuple[list[Tile], int]:
    """The results of a scan or a reduction, and its axis counted from the first."""
    combine = maximum if combine is max else minimum if combine is min else combine
    _check_function(combine, 2)
    tiles = _operands(as_sequence(x))
    axis, dtypes = axis_of(tiles[0], axis), [each.dtype for each in tiles]

    def function(*scalars: Numeric) -> list[Numeric]:
        a, b = scalars[: len(tiles)], scalars[len(tiles) :]
        operands: Sequence[Any] = (*a, *b) if isinstance(x, Tile) else (a, b)
        made = as_sequence(combine(*operands))
        _check_scalars(made)
        types = [
            type(m) if isinstance(m, Numeric) else d for m, d in zip(made, dtypes, strict=False)
        ]
        if len(made) != len(dtypes) or not all(map(numeric.adapts_to, types, dtypes)):
            wanted, found = (", ".join(map(str, each)) for each in (dtypes, types))
            raise ArgumentError(
                f"the function combines ({wanted}), but returns {len(made)} values: ({found})",
                fix="return one value for each tile, of its type; convert with `.to`.",
            )
        return [dtype(each) for dtype, each in zip(dtypes, made, strict=True)]

    if (shape := tiles[0].shape)[axis] > 1:
        shape = shape if name == "tile.scan" else with_extent(shape, axis, 1)
        tiles = _emit(name, function, dtypes * 2, tiles, shape, axis=axis, **attributes)
    return tiles, axis


def scan(
    combine: Callable[[Any, Any], Any], x: _Tiles, axis: int = -1, *, reverse: bool = False
) -> _Tiles:
    """Compute the inclusive scan of `x` along `axis` with an associative function.

    Args:
        combine: A function of two scalars or, if `x` is a tuple, of two tuples of scalars. Its
            first argument stands for the elements that the scan reaches first, so it need not be
            commutative. It may use the kernel's scalars, but no memory or tiles.
        x: A tile, or a tuple of up to 8 tiles that broadcast to one shape.
        axis: The axis to scan.
        reverse: Scan from the last element towards the first.

    Returns:
        A tile with the shape and type of `x`, or a tuple of such tiles.

    Raises:
        ArgumentError: If `combine` does not return one scalar of the same type for each tile.
        TraceError: If it accesses memory or a tile.

    Example:
        The recurrence ``h[t] = a[t] * h[t - 1] + b[t]``::

            _, h = tile.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a, b))

    Example:
        >>> @cute.kernel
        ... def running_max(x):
        ...     tile.store(x, tile.scan(tile.maximum, tile.load(x, 0, 8)), 0)
        >>> running_max(x := np.int32([2, 1, 5, 3])).launch(block=32)
        >>> x.tolist()
        [2, 2, 5, 5]
    """
    tiles, _ = _combining("tile.scan", combine, x, axis, reverse=bool(reverse))
    return tiles[0] if isinstance(x, Tile) else tuple(tiles)


def reduce(
    combine: Callable[[Any, Any], Any],
    x: _Tiles,
    axis: int = -1,
    *,
    keepdims: bool = False,
) -> _Tiles:
    """Reduce `x` along `axis` with an associative function, in the order of the elements.

    Args:
        combine: A function as for `scan`. It need not be commutative.
        x: A tile, or a tuple of up to 8 tiles that broadcast to one shape.
        axis: The axis to reduce.
        keepdims: Keep that axis, with the extent 1.

    Returns:
        A tile, or a scalar if no axis is left; or a tuple of those.

    Raises:
        ArgumentError: If `combine` does not return one scalar of the same type for each tile.
        TraceError: If it accesses memory or a tile.
    """
    tiles, axis = _combining("tile.generic_reduce", combine, x, axis)
    shape = [extent for at, extent in enumerate(tiles[0].shape) if keepdims or at != axis]
    made = tuple(each.reshape(shape).or_scalar() for each in tiles)
    result: _Tiles = made[0] if isinstance(x, Tile) else made
    return result


def cumsum(x: Tile, axis: int = -1, *, reverse: bool = False) -> Tile:
    """Compute the inclusive prefix sum of `x` along `axis`.

    Args:
        x: A tile of numbers or Booleans.
        axis: The axis to scan.
        reverse: Scan from the last element towards the first.

    Returns:
        A tile with the shape of `x`. As for `Tile.sum`, types under 32 bits give `Float32` or
        `Int32`.
    """
    return scan(add, check_tile(x, "`x`").as_accumulator(), axis, reverse=reverse)


def cumprod(x: Tile, axis: int = -1, *, reverse: bool = False) -> Tile:
    """Compute the inclusive prefix product of `x` along `axis`.

    Args:
        x: A tile of numbers or Booleans.
        axis: The axis to scan.
        reverse: Scan from the last element towards the first.

    Returns:
        A tile with the shape of `x`, and the type that `cumsum` would give.
    """
    return scan(mul, check_tile(x, "`x`").as_accumulator(), axis, reverse=reverse)


def elementwise(function: Callable[..., Any], *operands: Tile | Numeric | float) -> Tile | Any:
    """Apply a function of scalars to each element of some tiles.

    Args:
        function: It takes one scalar for each operand, and returns a scalar or a tuple of them. It
            may use the arithmetic of `cute.arch`, inline PTX and, under `cute.jit`, branches and
            loops; but no memory, tiles or other threads.
        *operands: Up to 8 tiles or scalars that broadcast to one shape. The first is a tile.

    Returns:
        A tile of that shape, or a tuple of them.

    Raises:
        ArgumentError: If `function` returns anything but scalars.
        TraceError: If it accesses memory or a tile.
    """
    _check_function(function, len(operands))
    given: Sequence[Any] = operands
    tiles = _operands([full((), x) if at and is_scalar(x) else x for at, x in enumerate(given)])
    is_tuple = False

    def traced(*scalars: Numeric) -> list[Numeric]:
        nonlocal is_tuple
        is_tuple = isinstance(made := function(*scalars), tuple | list)
        _check_scalars(as_sequence(made))
        return list(map(numeric.as_numeric, as_sequence(made)))

    made = _emit("tile.map", traced, [x.dtype for x in tiles], tiles, tiles[0].shape)
    return tuple(made) if is_tuple else made[0]


def inline_ptx(
    ptx_code: str,
    *,
    write_only_types: Sequence[DType],
    read_only_args: Sequence[Tile | Numeric | float],
) -> Tile | Any:
    """Run PTX on each element of some tiles, as `cute.arch.inline_ptx` does on scalars.

    The PTX must have no effect but its results: it may run more than once for an element, or not
    at all. With CPU arrays, a kernel that has it runs on the executor.

    Args:
        ptx_code: The text, in which ``{$r0}`` is the first operand and ``{$w0}`` the first result.
        write_only_types: The element type of each result, of 16 bits or more, or `Boolean`.
        read_only_args: Tiles or scalars that broadcast to one shape. The first is a tile.

    Returns:
        A tile, or a tuple of them if there are several results.

    Raises:
        ArgumentError: If the text names an operand that is not there, or PTX lacks a type.

    Example:
        ::

            tile.inline_ptx("brev.b32 {$w0}, {$r0};", write_only_types=[Int32], read_only_args=[x])
    """

    def one(*scalars: Numeric) -> Any:
        return arch.inline_ptx(ptx_code, write_only_types=write_only_types, read_only_args=scalars)

    return elementwise(one, *as_sequence(read_only_args))
