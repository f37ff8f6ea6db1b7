"""`TensorSSA`: the elements of a small tensor as one immutable value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, NoReturn, Protocol, TypeVar, overload

from cute.core import modes, numeric, tuples
from cute.core.layout import Layout
from cute.core.numeric import COMPARISONS, Boolean, DType, Int32, Integer, Numeric, Operators
from cute.core.numeric.python_ints import beside_typed
from cute.core.tensor import NoLengthError
from cute.core.tuples import Tree, pretty_str
from cute.dialects.ir import arithmetic
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.packing import Handle
from cute.dialects.ir.reductions import ReductionOp, combine, combine_all
from cute.dialects.ir.types import VectorType, text_of
from cute.errors import LayoutError, RunTimeCheckError, TraceError

MAX_ELEMENTS = 2048
"""The most elements that one thread can move, or hold, with a single op."""


def static_size(x: Any, use: str, *, may_be_empty: bool = False) -> int:
    """The size of a tensor or shape whose elements are to be handled one by one, unrolled."""
    count = modes.size(x)
    if isinstance(count, Integer):
        count.value.needed_at_compile_time()
    if type(count) is not int or not (0 if may_be_empty else 1) <= count <= MAX_ELEMENTS:
        raise LayoutError(
            f"the shape {pretty_str(modes.shape(x))} cannot be {use}: "
            f"that takes a compile-time size from 1 to {MAX_ELEMENTS}",
            fix="cut out one thread's tile with local_tile or a partition, or loop over it.",
        )
    return count


def element(vector: Value, position: int) -> Value:
    at = f"array<i64: {position}>"
    return current().pure("vector.extract", vector.element, vector, static_position=at)


def elements(vector: Value) -> list[Value]:
    builder, types = current(), [vector.element] * (vector.lanes or 1)
    builder.use(vector)
    maker = getattr(vector.ir.owner, "operation", None)
    if maker is not None and maker.name in ("vector.from_elements", "vector.broadcast"):
        parts = [Value(each, vector.element, vector.scope) for each in maker.operands]
        return parts * (len(types) // len(parts))
    return builder.results_of(builder.operation("vector.to_elements", types, [vector]), types)


def from_elements(parts: list[Value]) -> Value:
    return current().pure("vector.from_elements", f"vector<{len(parts)}x{parts[0].type}>", *parts)


class TensorSSA(Handle, Operators, holds=VectorType):
    """The elements of a tensor as one value, from ``tensor.load()``.

    Operators work element by element, with a scalar or with another of as many modes. A mode of
    size 1 is repeated to match the other's.
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    _hint = "use `cute.size(x)`, `x.to(dtype)`, `x.reduce(cute.ReductionOp.ADD, 0)` or cute.math."
    type: VectorType

    @property
    def shape(self) -> Tree:
        """The extents, nested as those of the tensor were."""
        return self.type.shape

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self.type.dtype

    element_type = dtype

    def to(self, dtype: DType) -> TensorSSA:
        """Convert each element.

        Args:
            dtype: The element type to convert to.

        Returns:
            A value of the same shape.
        """
        numeric.check_dtype(dtype)
        if dtype is self.dtype:
            return self
        return TensorSSA(self.value.convert(self.dtype, dtype), VectorType(dtype, self.shape))

    def bitcast(self, dtype: DType) -> TensorSSA:
        """Reinterpret the bits of each element as another type.

        Args:
            dtype: An element type of the same width.

        Returns:
            A value of the same shape.
        """
        if self.dtype.is_weak and getattr(dtype, "width", None) == 32:
            return self.to(numeric.Float32).bitcast(dtype)
        numeric.check_same_width(self.dtype, dtype)
        return TensorSSA(self.value.reinterpret(self.dtype, dtype), VectorType(dtype, self.shape))

    def reshape(self, shape: Tree) -> TensorSSA:
        """Give the elements another shape. They keep their order, first mode fastest.

        Args:
            shape: A compile-time shape of the same size.

        Returns:
            A value of that shape.

        Raises:
            LayoutError: If the sizes differ.
        """
        if static_size(shape, "a TensorSSA's") != modes.size(self):
            raise LayoutError(
                f"cannot reshape {self!r} to {pretty_str(shape)}", fix="keep the size the same."
            )
        return TensorSSA(self.value, VectorType(self.dtype, Layout(shape).shape))

    def _operate(self, operator: str, *operands: Any) -> Any:
        vectors = [x.dtype for x in operands if isinstance(x, TensorSSA)]
        operands = (*beside_typed(operator, operands, vectors),)
        typed = [x.dtype for x in operands if isinstance(x, TensorSSA | Numeric)]
        numbers = [
            numeric.python_number(x) for x in operands if not isinstance(x, TensorSSA | Numeric)
        ]
        if None in numbers:
            return NotImplemented
        dtype = numeric.operand_dtype(operator, typed, numbers)
        shape = common_shape(operands)
        value = arithmetic.apply(operator, dtype, *_aligned(shape, dtype, operands))
        return TensorSSA(value, VectorType(Boolean if operator in COMPARISONS else dtype, shape))

    def scalars(self) -> list[Any]:
        """:meta private:"""
        return [arithmetic.scalar(value, self.dtype) for value in elements(self.value)]

    def gathered(self, positions: Iterable[int], shape: Tree) -> TensorSSA:
        """:meta private:"""
        kind, wanted = VectorType(self.dtype, shape), list(positions)
        if wanted == list(range(modes.size(self))):
            return TensorSSA(self.value, kind)
        mask, result = f"array<i64: {', '.join(map(str, wanted))}>", text_of(kind)
        return TensorSSA(
            current().pure("vector.shuffle", result, self.value, self.value, mask=mask), kind
        )

    def broadcast_to(self, target_shape: Tree) -> TensorSSA:
        """Repeat each mode of size 1 to the size that it has in `target_shape`.

        Args:
            target_shape: A compile-time shape with as many modes.

        Returns:
            A value of that shape.

        Raises:
            LayoutError: If a mode has neither size 1 nor the target's size.
        """
        count, shape = static_size(target_shape, "a TensorSSA's"), Layout(target_shape).shape
        own, wanted = _extents(self.shape, len(_extents(shape))), _extents(shape)
        if own == wanted:
            return TensorSSA(self.value, VectorType(self.dtype, shape))
        if len(own) != len(wanted) or any(
            a not in (1, b) for a, b in zip(own, wanted, strict=True)
        ):
            raise LayoutError(
                f"the shapes {pretty_str(self.shape)} and {pretty_str(shape)} differ",
                fix="load tensors that are partitioned alike; or `.reshape` one to as many modes "
                "as the other, with size 1 where it is to be repeated.",
            )
        steps = zip(own, accumulate(own, mul, initial=1), strict=False)
        source = Layout(wanted, tuple(step * (extent > 1) for extent, step in steps))
        return self.gathered(map(source, range(count)), shape)

    def reduce(self, op: ReductionOp, init_val: Any, reduction_profile: Tree = 0) -> Any:
        """Reduce all the elements, or those along some modes.

        Elements are combined in pairs, as a tree, in the type that they share with `init_val`. A
        NaN wins a `MAX` or a `MIN`.

        Args:
            op: How two values are combined.
            init_val: A scalar, or a `TensorSSA` of the result's shape, that is combined with the
                result.
            reduction_profile: None for each mode to keep, and an integer for each mode to reduce.

        Returns:
            A scalar if every mode is reduced, as with the profile 0. Otherwise a `TensorSSA` of the
            kept modes: ``(None, 1)`` keeps the first.
        """
        layout, profile = Layout(self.shape), tuples.as_subscript(reduction_profile)
        kept, _ = layout.sliced(profile)
        dropped, _ = layout.sliced(
            tuples.transform_leaf(lambda x: 0 if x is None else None, profile)
        )
        rows, columns, values = (
            modes.size(kept),
            modes.size(dropped),
            self.to(common_type((self, init_val))).scalars(),
        )
        if isinstance(init_val, TensorSSA):
            starts = init_val.broadcast_to(kept.shape).scalars()
        else:
            starts = [init_val] * rows
        results = [
            combine(
                op, start, combine_all(op, [values[kept(row) + dropped(i)] for i in range(columns)])
            )
            for row, start in enumerate(starts)
        ]
        return from_scalars(results, kept.shape) if tuples.has_underscore(profile) else results[0]

    def __getitem__(self, key: Any) -> Any:
        """An element; or, if `key` holds None, the `TensorSSA` of that slice."""
        builder, layout = current(), Layout(self.shape)
        coord = tuples.as_subscript(key)
        tuples.check_inside(coord, self.shape)
        part, start = layout.sliced(coord)
        if isinstance(start, Integer):
            start.value.needed_at_compile_time()
        if isinstance(start, Integer) and not tuples.has_underscore(coord):
            is_inside = (start >= 0) & (start < modes.size(self))
            message, fix = "there is no element {} of {}", "keep the index inside its shape."
            numeric.require(is_inside, RunTimeCheckError, message, start, repr(self), fix=fix)
            index = arithmetic.value_of(start, Int32)
            chosen = builder.pure("llvm.extractelement", self.value.element, self.value, index)
            return arithmetic.scalar(chosen, self.dtype)
        if type(start) is not int:
            raise LayoutError(
                f"{pretty_str(coord)} is not a compile-time coordinate of {self!r}",
                fix="slice with constants, or slice the tensor before loading it.",
            )
        if not tuples.has_underscore(coord):
            return arithmetic.scalar(element(self.value, start), self.dtype)
        return self.gathered((start + part(i) for i in range(modes.size(part))), part.shape)

    def __iter__(self) -> Any:
        return (self[index] for index in range(modes.size(self)))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TraceError(
            f"{self!r} cannot be changed",
            fix="store it into cute.make_rmem_tensor_like(x), and assign to that.",
        )

    def __len__(self) -> NoReturn:
        raise NoLengthError(f"{self!r} has no len()", fix="use cute.size(x).")

    def __matmul__(self, other: Any) -> Any:
        raise TraceError(f"`@` is undefined for {self!r}", fix="use cute.gemm with a tiled MMA.")

    def __float__(self) -> NoReturn:
        raise TraceError(f"{self!r} is not one number", fix="read an element with x[i].")

    __int__ = __float__

    def __bool__(self) -> bool:
        raise TraceError(
            f"{self!r} has no single truth value", fix="use cute.where, cute.any_ or cute.all_."
        )

    def __repr__(self) -> str:
        return f"tensor_value<{self.dtype.short_name} o {pretty_str(self.shape)}>"


def _extents(shape: Tree, rank: int = 1) -> tuple[int, ...]:
    """The size of each mode. One element fits any `rank`."""
    extents = tuples.product_each(tuples.modes(shape))
    return (1,) * rank if tuples.product(extents) == 1 and len(extents) < rank else extents


def common_type(operands: Sequence[Any]) -> DType:
    """A type that holds every operand. A Python number widens it only if it must."""
    typed = [x.dtype for x in operands if isinstance(x, Numeric | TensorSSA)]
    numbers = [
        numeric.as_numeric(x).value for x in operands if not isinstance(x, Numeric | TensorSSA)
    ]
    return numeric.common_dtype(typed, numbers, widen=True)


def common_shape(operands: Iterable[Any]) -> Tree:
    """The broadcast shape: in each mode, the largest among the `TensorSSA`s."""
    shapes = [x.shape for x in operands if isinstance(x, TensorSSA)]
    largest = max(shapes, key=tuples.product)
    alike = [shape for shape in shapes if len(tuples.modes(shape)) == len(tuples.modes(largest))]
    if not isinstance(largest, tuple) or not largest:
        return largest
    columns = zip(largest, *map(tuples.modes, alike), strict=True)
    return tuple(max(column, key=tuples.product) for column in columns)


def _aligned(shape: Tree, dtype: DType, operands: Iterable[Any]) -> list[Any]:
    return [
        x.to(dtype).broadcast_to(shape).value if isinstance(x, TensorSSA) else dtype(x).value
        for x in operands
    ]


def from_scalars(values: list[Any], shape: Tree) -> TensorSSA:
    dtype = type(values[0])
    parts = [arithmetic.value_of(value, dtype) for value in values]
    return TensorSSA(from_elements(parts), VectorType(dtype, shape))


class _AppliesFunctions(Protocol):
    """A tile, whose class this layer cannot import."""

    def apply_function(self, name: str, fastmath: bool, *operands: Any) -> Any: ...


TileT = TypeVar("TileT", bound=_AppliesFunctions)


@overload
def where(cond: TileT, x: object, y: object) -> TileT: ...
@overload
def where(cond: object, x: TileT, y: object) -> TileT: ...
@overload
def where(cond: object, x: object, y: TileT) -> TileT: ...
@overload
def where(cond: object, x: object, y: object) -> Any: ...
def where(cond: Any, x: Any, y: Any) -> Any:
    """Choose, for each element, `x` where `cond` holds and `y` elsewhere.

    Args:
        cond: A scalar, a `TensorSSA` or a tile of conditions.
        x: The values where it is true.
        y: The values where it is false.

    Returns:
        A value of the broadcast shape of the three, in the common type of `x` and `y`.
    """
    for each in (cond, x, y):
        if hasattr(each, "apply_function"):  # A tile.
            return each.apply_function("select", False, cond, x, y)
    if not any(isinstance(each, TensorSSA) for each in (cond, x, y)):
        return numeric.select(cond, x, y)
    dtype = common_type((x, y))
    shape = common_shape((cond, x, y))
    truth = (
        cond.to(Boolean).broadcast_to(shape)
        if isinstance(cond, TensorSSA)
        else full(shape, cond, Boolean)
    )
    value = arithmetic.apply("select", dtype, truth.value, *_aligned(shape, dtype, (x, y)))
    return TensorSSA(value, VectorType(dtype, shape))


def multiply_add(a: Any, b: Any, c: TensorSSA) -> TensorSSA:
    """``a * b + c`` in the type and shape of `c`, as `arithmetic.multiply_add` computes it."""
    left, right = _aligned(c.shape, c.dtype, (a, b))
    return TensorSSA(arithmetic.multiply_add(c.dtype, left, right, c.value), c.type)


def full(shape: Tree, fill_value: Any, dtype: DType) -> TensorSSA:
    """Make a `TensorSSA` with `fill_value` in every element.

    Args:
        shape: A compile-time shape.
        fill_value: A scalar.
        dtype: The element type.

    Returns:
        The new value.
    """
    numeric.check_dtype(dtype)
    count = static_size(shape, "a TensorSSA's")
    value = arithmetic.broadcast(arithmetic.value_of(fill_value, dtype), count)
    return TensorSSA(value, VectorType(dtype, Layout(shape).shape))


def regrouped(x: TensorSSA, dtype: DType) -> TensorSSA:
    """All the bits of `x`, low ones first, as a flat vector of wider or narrower elements."""
    kind = VectorType(dtype, modes.size(x) * x.dtype.width // dtype.width)
    same = text_of(kind) == x.value.type
    return TensorSSA(
        x.value if same else current().pure("llvm.bitcast", text_of(kind), x.value), kind
    )


def as_word(x: Numeric) -> Value:
    """The bits of a scalar, in the low end of 64."""
    return arithmetic.value_of(x.bitcast(numeric.DTYPES[f"u{x.width}"]), numeric.Uint64)
