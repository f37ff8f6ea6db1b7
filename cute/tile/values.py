"""`Tile`: an array that a block holds as one value. Its operators are NumPy's."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, overload

from cute.core import numeric
from cute.core.numeric import (
    COMPARISONS,
    BFloat16,
    Boolean,
    DType,
    Float,
    Float16,
    Float32,
    Float64,
    Int32,
    Integer,
    Numeric,
    Operators,
    Scalar,
    WeakFloat,
)
from cute.core.tensor import NoLengthError
from cute.core.tuples import pretty_str
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.packing import Handle
from cute.dialects.ir.types import PackedTileType, TileType, register_text, text_of
from cute.dialects.ir.vectors import TensorSSA
from cute.errors import ArchitectureError, ArgumentError, LayoutError, TraceError
from cute.math import KEEP_INTEGERS
from cute.tile.ir.register_layout import Shape

if TYPE_CHECKING:
    from cute.tile.memory import SharedTile

MAX_ELEMENTS = 1 << 18
MAX_RANK = 5

Axes = int | tuple[int, ...] | None
_Subscript: TypeAlias = int | Integer | slice | EllipsisType | None
Extents: TypeAlias = int | Integer | Sequence[int | Integer]


def block_threads() -> int:
    builder = current()
    builder.check_in_kernel("a tile")
    (threads, *others), warp_size = builder.scope.function.block, builder.target.warp_size
    if not threads or threads % warp_size or others != [1, 1]:
        raise LayoutError(
            f"a block of {pretty_str(builder.scope.function.block)} threads cannot hold tiles",
            fix=f"launch with one compile-time multiple of {warp_size}, as in `block=128`.",
        )
    return threads


def as_int(x: Any, role: str) -> int:
    if isinstance(x, Integer):
        return x.__index__()
    if type(number := numeric.python_number(x)) is not int:
        raise ArgumentError(f"{role} is {x!r:.100}", fix="give a compile-time integer.")
    return number


def as_sequence(x: Any) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, tuple | list) else (x,)


def tile_type(dtype: DType, shape: Any) -> TileType:
    numeric.check_dtype(dtype)
    extents = tuple(as_int(each, "a tile's extent") for each in as_sequence(shape))
    if min(extents, default=1) < 1 or prod(extents) > MAX_ELEMENTS or len(extents) > MAX_RANK:
        # The tuner treats an ArchitectureError as a candidate that does not fit.
        raise (ArchitectureError if prod(extents) > MAX_ELEMENTS else LayoutError)(
            f"no tile can have the shape {extents}",
            fix=f"use up to {MAX_RANK} positive extents, and {MAX_ELEMENTS:,} elements; loop over "
            "a larger array in parts.",
        )
    if dtype.memory_bits < 8:
        raise ArgumentError(
            f"this cannot take or make a tile of {dtype}",
            fix="convert it with `.to`. A 4-bit tile can only be loaded, stored, rearranged, "
            "converted and multiplied; load 6-bit elements as bytes.",
        )
    return TileType(dtype, extents)


def make(name: str, dtype: DType, shape: Any, /, **arguments: Any) -> Tile:
    block_threads()
    kind = tile_type(dtype, shape)
    for x in arguments.values():
        if isinstance(x, Tile) and isinstance(x.type, PackedTileType):
            x._operate("")
    given = {key: x.value if isinstance(x, Handle) else x for key, x in arguments.items()}
    return Tile(current().emit(f"tile.{name}", text_of(kind), **given), kind)


def is_scalar(x: Any) -> bool:
    return isinstance(x, Numeric) or numeric.python_number(x) is not None


def check_scalar(x: Any, role: str, fix: str) -> None:
    if not is_scalar(x):
        raise ArgumentError(f"{role} must be a scalar, not {x!r:.80}", fix=fix)


def _default_type(x: Any) -> DType:
    is_untyped = isinstance(x, WeakFloat) or type(numeric.python_number(x)) is float
    return numeric.default_float() if is_untyped else type(numeric.as_numeric(x))


def full(shape: Extents, value: Scalar, dtype: DType | None = None) -> Tile:
    """Make a tile that has one value in every element.

    Args:
        shape: The extents, which are compile-time integers.
        value: A scalar, which must be the same in every thread of the block.
        dtype: The element type. By default it is that of `value`: for a Python float, usually
            `Float32`.

    Returns:
        A tile of `shape`.

    Raises:
        ArgumentError: If `value` is not a scalar.
        LayoutError: If an extent is not positive, or there are more than 5 axes.
    """
    fix = "use `x.broadcast_to(shape)` for a tile, and index a tensor to read one element."
    check_scalar(value, "the value for every element", fix)
    dtype = dtype or _default_type(value)
    numeric.check_dtype(dtype)
    if dtype.width == 4:
        return full(shape, dtype(value).to(Float32)).to(dtype)
    return make("full", dtype, shape, scalar=value_of(value, dtype))


def as_tile(x: Any, dtype: DType, shape: Shape) -> Tile:
    return x.to(dtype).broadcast_to(shape) if isinstance(x, Tile) else full(shape, x, dtype)


def check_tile(x: Any, role: str) -> Tile:
    if not isinstance(x, Tile):
        raise ArgumentError(
            f"{role} must be a tile, not the {type(x).__name__} {x!r:.80}",
            fix="make one with tile.load, tile.full or tile.from_threads.",
        )
    if isinstance(x.type, PackedTileType):
        x._operate("")
    return x


def axis_of(x: Tile, axis: Any) -> int:
    """One axis of `x`, counted from the first."""
    return x._axes(as_int(axis, "the axis"))[0]


def positions(shape: Shape, axis: int) -> Tile:
    """The coordinates along `axis`, in a tile that broadcasts to `shape`."""
    extents = [extent if at == axis else 1 for at, extent in enumerate(shape)]
    return make("iota", Int32, shape[axis]).reshape(extents)


def common_shape(operands: Sequence[Any]) -> Shape:
    shapes = [x.shape for x in operands if isinstance(x, Tile)]
    rank = max(map(len, shapes))
    columns = list(zip(*((1,) * (rank - len(each)) + each for each in shapes), strict=True))
    if any(len({*column, 1}) > 2 for column in columns):
        raise LayoutError(
            f"tiles of the shapes {' and '.join(map(str, shapes))} cannot be combined",
            fix="as in NumPy, last axes must match or be 1; add an axis with `x[:, None]`.",
        )
    return tuple(map(max, columns))


def _types_and_numbers(operands: Sequence[Any]) -> tuple[list[DType], list[Any]]:
    typed = [x.dtype for x in operands if isinstance(x, Tile | Numeric)]
    others = (x for x in operands if not isinstance(x, Tile | Numeric))
    return typed, [numeric.as_numeric(x).value if _is_numpy_scalar(x) else x for x in others]


def _is_numpy_scalar(x: Any) -> bool:
    return type(x) not in (bool, int, float)


def common_type(operands: Sequence[Any]) -> DType:
    return numeric.common_dtype(*_types_and_numbers(operands), widen=True)


def pointwise(function: str, result: DType, *operands: tuple[Any, DType]) -> Tile:
    shape = common_shape([x for x, _ in operands])
    tiles = {name: as_tile(*each, shape) for name, each in zip("abc", operands, strict=False)}
    return make("pointwise", result, shape, function=function, **tiles)


class Tile(Handle, Operators, holds=TileType):
    """An immutable array of a compile-time shape, which the threads of a block hold together.

    Operators, `cute.where` and `cute.math` work element by element and broadcast as in NumPy.
    Indexing takes compile-time integers, slices and None. A result with no axes is a scalar.
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    _hint = "use `x.to(dtype)`, `x[:, None]`, `x.reshape`, or a function of cute.tile or cute.math."
    type: TileType

    @property
    def shape(self) -> Shape:
        """The extent of each axis."""
        return self.type.shape

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self.type.dtype

    element_type = dtype

    def to(self, dtype: DType) -> Tile:
        """Convert each element to another type.

        If you convert a 16-bit tile to `Float32` both before and after a reduction, it is kept in
        16 bits in between, which halves its registers.

        Args:
            dtype: The new element type. A result of 4 bits is packed along the last axis whose
                extent is even.

        Returns:
            A tile of the same shape.
        """
        if getattr(dtype, "width", None) == 4:
            from cute.tile.packed import narrowed

            return narrowed(self, dtype)
        if {dtype, self.dtype} == {Float64, WeakFloat}:
            return Tile(self.value, TileType(dtype, self.shape))
        if dtype is Float32 and self.dtype in (Float16, BFloat16):
            return make("pointwise", dtype, self.shape, function="convert", a=self, may_reuse=False)
        return self if dtype is self.dtype else pointwise("convert", dtype, (self, self.dtype))

    def bitcast(self, dtype: DType, axis: int | None = None) -> Tile:
        """Read the same bits as another type.

        Args:
            dtype: The result's type. If its width differs, one extent grows or shrinks to match,
                and the first of several narrow elements is the low bits of a wide one.
            axis: The axis of that extent. By default it is the last, or the one along which a
                4-bit tile is packed.

        Returns:
            A tile of `dtype`.

        Raises:
            LayoutError: If the axis does not hold a whole number of the new elements.
        """
        numeric.check_dtype(dtype)
        if self.dtype.is_weak and dtype.width < 64:
            return self.to(Float32).bitcast(dtype, axis)
        if dtype.width != self.dtype.width or dtype.width == 4:
            from cute.tile.packed import bitcast

            return bitcast(self, dtype, axis)
        return pointwise("bitcast", dtype, (self, self.dtype))

    def _operate(self, operator: str, *operands: Any) -> Any:
        if any(isinstance(x, TensorSSA) for x in operands):
            raise ArgumentError(
                f"the {self!r} belongs to the whole block, but a TensorSSA to one thread",
                fix="convert one with tile.from_threads or tile.to_threads.",
            )
        if not all(isinstance(x, Tile) or is_scalar(x) for x in operands):
            return NotImplemented
        dtype = numeric.operand_dtype(operator, *_types_and_numbers(operands))
        if operator == "pow" and issubclass(dtype, Integer):
            exponent = operands[1].value if isinstance(operands[1], Numeric) else operands[1]
            numeric.check_exponent(numeric.python_number(exponent))
        result = Boolean if operator in COMPARISONS else dtype
        return pointwise(operator, result, *((x, dtype) for x in operands))

    if TYPE_CHECKING:

        def __add__(self, other: Tile | Scalar, /) -> Tile: ...
        def __eq__(self, other: object, /) -> Tile: ...  # type: ignore[override]
        def __ne__(self, other: object, /) -> Tile: ...  # type: ignore[override]
        def __neg__(self) -> Tile: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = __add__
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __add__
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __add__
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__
        __pos__ = __abs__ = __invert__ = __neg__

    def apply_function(self, name: str, fastmath: bool, *operands: Any) -> Tile:
        """:meta private:"""
        if name == "select":
            dtype, (condition, *sides) = common_type(operands[1:]), operands
            return pointwise(name, dtype, (condition, Boolean), *((x, dtype) for x in sides))
        dtype = common_type(operands)
        if not dtype.has_arithmetic:
            numeric.refuse_arithmetic(dtype)
        if name not in KEEP_INTEGERS:
            dtype = numeric.float_for(dtype)
        function = f"{'fast' if fastmath else 'math'}.{name}"
        return pointwise(function, dtype, *((x, dtype) for x in operands))

    def __matmul__(self, other: Tile | SharedTile) -> Tile:
        from cute.tile.matmul import gemm

        return gemm(self, other)

    def broadcast_to(self, shape: Extents) -> Tile:
        """Broadcast the tile to a shape, by repeating axes of extent 1 and adding axes in front.

        Args:
            shape: The extents of the result.

        Returns:
            A tile of `shape`.

        Raises:
            LayoutError: If an extent of this tile is neither 1 nor that of `shape`.
        """
        wanted = tile_type(self.dtype, shape).shape
        own = (1,) * (len(wanted) - len(self.shape)) + self.shape
        if len(own) > len(wanted) or any(a not in (1, b) for a, b in zip(own, wanted, strict=True)):
            raise LayoutError(
                f"the {self!r} cannot be broadcast to {wanted}",
                fix="as in NumPy, last axes must match or be 1; add an axis with `x[:, None]`.",
            )
        x = self.reshape(own)
        return x if own == wanted else make("broadcast", self.dtype, wanted, x=x)

    def reshape(self, *shape: Extents) -> Tile:
        """Give the elements another shape, in row-major order.

        Args:
            *shape: The new extents, or one tuple of them. One may be -1, and is then inferred.

        Returns:
            A tile with the same elements.

        Raises:
            LayoutError: If the number of elements would change.
        """
        given: list[Any] = [
            as_int(x, "an extent") for x in (as_sequence(*shape) if len(shape) == 1 else shape)
        ]
        if given.count(-1) == 1 and prod(given):
            given[given.index(-1)] = prod(self.shape) // -prod(given)
        if prod(given) != prod(self.shape):
            raise LayoutError(f"cannot reshape the {self!r} to {shape}", fix="keep its size.")
        return self if tuple(given) == self.shape else make("reshape", self.dtype, given, x=self)

    def _axes(self, axes: Axes) -> list[int]:
        rank = len(self.shape)
        given = range(rank) if axes is None else [as_int(x, "an axis") for x in as_sequence(axes)]
        found = [axis % rank for axis in given if -rank <= axis < rank]
        if len(set(found)) != len(given):
            raise LayoutError(
                f"the {self!r} has no axes {axes}", fix=f"name each once, from 0 to {rank - 1}."
            )
        return found

    def transpose(self, *order: Any) -> Tile:
        """Permute the axes, as `numpy.transpose` does.

        Args:
            *order: A permutation of the axes. By default the axes are reversed.

        Returns:
            A tile whose axis `i` is axis ``order[i]`` of this one.

        Raises:
            LayoutError: If `order` is not a permutation of the axes, or is written
                ``transpose(0, 1)``, which would not swap them as PyTorch's does.
        """
        axes = self._axes(order[0] if len(order) == 1 else order) or self._axes(None)[::-1]
        if len(axes) != len(self.shape):
            raise LayoutError(
                f"{order} is not a permutation of the axes of the {self!r}", fix="name every axis."
            )
        if len(order) == 2 and axes == [0, 1]:
            raise LayoutError(
                f"transpose{order} would leave the {self!r} as it is: it takes an order of all the "
                "axes, not two to swap",
                fix="write `x.T`.",
            )
        shape, text = [self.shape[axis] for axis in axes], pretty_str(tuple(axes))
        is_same = axes == sorted(axes)
        return self if is_same else make("transpose", self.dtype, shape, x=self, order=text)

    @property
    def T(self) -> Tile:
        """The tile with its axes reversed. As an operand of `gemm` this costs nothing."""
        return self.transpose()

    @overload
    def __getitem__(self, key: int | Integer | tuple[int | Integer, ...]) -> Any: ...
    @overload
    def __getitem__(self, key: _Subscript | tuple[_Subscript, ...]) -> Tile: ...
    def __getitem__(self, key: Any) -> Any:
        parts = list(key) if isinstance(key, tuple) else [key]
        unindexed = len(self.shape) - sum(each is not None and each is not ... for each in parts)
        dots = [at for at, each in enumerate(parts) if each is ...] or [len(parts)]
        if unindexed < 0 or len(dots) > 1:
            raise LayoutError(f"the {self!r} cannot take the index {key}", fix="give fewer parts.")
        parts[dots[0] : dots[0] + 1] = [slice(None)] * unindexed
        extents, ranges, shape = iter(self.shape), [], []
        for part in parts:
            if part is not None:
                ranges.append(self._range(part, next(extents)))
            if part is None or isinstance(part, slice):
                shape.append(1 if part is None else len(ranges[-1]))
        x = self
        if ranges != list(map(range, self.shape)):
            starts, steps = (
                pretty_str(tuple(getattr(r, n) for r in ranges)) for n in ("start", "step")
            )
            x = make("slice", self.dtype, list(map(len, ranges)), x=x, starts=starts, steps=steps)
        return x.reshape(shape).or_scalar()

    def _range(self, part: Any, extent: int) -> range:
        def known(x: Any) -> Any:
            if isinstance(x, Numeric) and not x.is_constant:
                x.value.needed_at_compile_time()
            if isinstance(x, Tile) or (isinstance(x, Numeric) and not x.is_constant):
                raise TraceError(
                    f"the {self!r} is indexed with a run-time value",
                    fix="store it into a tile.shared, and take the part with tile.load; or choose "
                    "elements with cute.where.",
                )
            return x if x is None else as_int(x, "an index")

        if isinstance(part, slice):
            start, stop, step = map(known, (part.start, part.stop, part.step))
            found = range(extent)[start:stop:step] if step != 0 else range(0)
        else:
            found = range(extent)[known(part) :][: -extent <= known(part)]
        if not found:
            raise LayoutError(
                f"the index {part} takes nothing from an axis of {extent}, of the {self!r}",
                fix="keep it inside the shape.",
            )
        return found

    def or_scalar(self) -> Any:
        """:meta private:"""
        if self.shape:
            return self
        item = current().emit("tile.item", register_text(self.dtype), x=self.value)
        return scalar(item, self.dtype)

    def _reduce(self, function: str, axis: Axes, keepdims: bool) -> Any:
        if not self.dtype.has_arithmetic:
            numeric.refuse_arithmetic(self.dtype)
        x, axes = self, self._axes(axis)
        for each in axes:
            shape = (*x.shape[:each], 1, *x.shape[each + 1 :])
            x = make("reduce", x.dtype, shape, x=x, function=function, axis=each)
        kept = [extent for at, extent in enumerate(x.shape) if keepdims or at not in axes]
        return x.reshape(kept).or_scalar()

    @overload
    def sum(self, axis: None = None, keepdims: bool = False) -> Any: ...
    @overload
    def sum(self, axis: int | tuple[int, ...], keepdims: bool = False) -> Tile: ...
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Any:
        """Compute the sum along some axes.

        Args:
            axis: An axis or a tuple of them; by default, all.
            keepdims: Keep the reduced axes, with the extent 1.

        Returns:
            A tile, or a scalar if no axis is left. Types under 32 bits give `Float32` or `Int32`.

        Raises:
            LayoutError: If the tile has no such axis.
        """
        return self.as_accumulator()._reduce("add", axis, keepdims)

    def as_accumulator(self) -> Tile:
        """:meta private:"""
        wide = Float32 if issubclass(self.dtype, Float) else Int32
        return self.to(wide) if self.dtype.width < 32 else self

    @overload
    def mean(self, axis: None = None, keepdims: bool = False) -> Any: ...
    @overload
    def mean(self, axis: int | tuple[int, ...], keepdims: bool = False) -> Tile: ...
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Any:
        """Compute the mean along some axes.

        Args:
            axis: An axis or a tuple of them; by default, all.
            keepdims: Keep the reduced axes, with the extent 1.

        Returns:
            A tile, or a scalar if no axis is left. Narrow floats give `Float32`, and so do
            integers, unless the kernel has a float64 argument.

        Raises:
            LayoutError: If the tile has no such axis.
        """
        count = prod(self.shape[each] for each in self._axes(axis))
        target = numeric.default_float() if issubclass(self.dtype, Integer) else Float32
        wide = self if self.dtype in (Float64, WeakFloat) else self.to(target)
        return wide.sum(axis, keepdims) / count

    @overload
    def max(self, axis: None = None, keepdims: bool = False) -> Any: ...
    @overload
    def max(self, axis: int | tuple[int, ...], keepdims: bool = False) -> Tile: ...
    def max(self, axis: Axes = None, keepdims: bool = False) -> Any:
        """Find the greatest element along some axes. NaNs propagate.

        Args:
            axis: An axis or a tuple of them; by default, all.
            keepdims: Keep the reduced axes, with the extent 1.

        Returns:
            A tile, or a scalar if no axis is left.

        Raises:
            LayoutError: If the tile has no such axis.
        """
        return self._reduce("max", axis, keepdims)

    @overload
    def min(self, axis: None = None, keepdims: bool = False) -> Any: ...
    @overload
    def min(self, axis: int | tuple[int, ...], keepdims: bool = False) -> Tile: ...
    def min(self, axis: Axes = None, keepdims: bool = False) -> Any:
        """Find the least element along some axes. NaNs propagate.

        Args:
            axis: An axis or a tuple of them; by default, all.
            keepdims: Keep the reduced axes, with the extent 1.

        Returns:
            A tile, or a scalar if no axis is left.

        Raises:
            LayoutError: If the tile has no such axis.
        """
        return self._reduce("min", axis, keepdims)

    def _position_of(self, function: str, axis: int | None, keepdims: bool) -> Any:
        if axis is None:
            found = self.reshape(-1)._position_of(function, 0, False)
            return full((1,) * len(self.shape), found) if keepdims else found
        (along,) = self._axes(as_int(axis, "the axis"))
        extent, later = self.shape[along], len(self.shape) - along - 1
        positions = make("iota", Int32, extent).reshape(extent, *[1] * later)
        is_extreme = (self == self._reduce(function, along, True)) | (self != self)
        return self.apply_function("select", False, is_extreme, positions, extent).min(
            along, keepdims
        )

    @overload
    def argmax(self, axis: None = None, keepdims: bool = False) -> Any: ...
    @overload
    def argmax(self, axis: int, keepdims: bool = False) -> Tile: ...
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Any:
        """Find the position of the first greatest element, or of the first NaN.

        Args:
            axis: The axis to search along. By default the tile is flattened in row-major order.
            keepdims: Keep the reduced axes, with the extent 1.

        Returns:
            A tile, or a scalar if no axis is left. Its type is `Int32`.

        Raises:
            LayoutError: If the tile has no such axis.
        """
        return self._position_of("max", axis, keepdims)

    @overload
    def argmin(self, axis: None = None, keepdims: bool = False) -> Any: ...
    @overload
    def argmin(self, axis: int, keepdims: bool = False) -> Tile: ...
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Any:
        """Find the position of the first least element, or of the first NaN.

        Args:
            axis: The axis to search along. By default the tile is flattened in row-major order.
            keepdims: Keep the reduced axes, with the extent 1.

        Returns:
            A tile, or a scalar if no axis is left. Its type is `Int32`.

        Raises:
            LayoutError: If the tile has no such axis.
        """
        return self._position_of("min", axis, keepdims)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TraceError(
            f"the {self!r} cannot be changed",
            fix="make a new one with cute.where; or keep it in a tile.shared, and use tile.store.",
        )

    def __iter__(self) -> Any:
        return (self[index] for index in range(self.shape[0]))

    def __len__(self) -> NoReturn:
        raise NoLengthError(f"the {self!r} has no len()", fix="use `x.shape[0]`.")

    def __bool__(self) -> NoReturn:
        raise TraceError(
            f"the {self!r} is not one number",
            fix="for each element, use `&`, `|`, `~`, tile.where, tile.maximum or cute.math; or "
            "reduce it, as in `x.max()`.",
        )

    __int__ = __float__ = __bool__
