"""Converting between Python's view of a value and one typed SSA value."""

from __future__ import annotations

from dataclasses import replace
from math import gcd
from typing import Any

from cute.core import numeric
from cute.core.layout import Immutable, Layout, set_slot
from cute.core.numeric import Integer, Numeric, python_ints
from cute.core.swizzle import ComposedLayout
from cute.core.tensor import AddressSpace, PointerType, Tensor
from cute.core.tuples import pretty_str
from cute.dialects.ir import types
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current, is_building
from cute.dialects.ir.types import (
    CoordType,
    LayoutType,
    ScalarType,
    TensorType,
    TileType,
    VectorType,
    text_of,
)
from cute.errors import TraceError

_HANDLES: dict[type, type[Handle]] = {}


class Handle(Immutable):
    """One SSA value with its type. A subclass names the class of types that it `holds`."""

    __slots__ = ("type", "value")
    value: Value
    type: Any

    def __init_subclass__(cls, holds: Any = None) -> None:
        if holds:
            _HANDLES[holds] = cls

    def __init__(self, value: Value, type: Any) -> None:
        set_slot(self, "value", value)
        set_slot(self, "type", type)

    def __repr__(self) -> str:
        return str(self.type)


def _iterator_type(iterator: Any) -> Any:
    if isinstance(iterator, Handle):
        return iterator.type
    if hasattr(iterator, "type"):
        if iterator.type.space is AddressSpace.rmem:
            iterator.read()  # It is too large to be allocated, and says so.
        raise TraceError(
            f"the array behind {iterator} is not an argument of the function being compiled",
            fix="pass the array to the @cute.jit function, and from there to the kernel.",
        )
    return CoordType(pretty_str(iterator))


def _in_host_code() -> bool:
    return is_building() and current().is_tracing_host_code


def type_of(x: Any) -> Any:
    """The type of the one SSA value that can stand for `x`, or None."""
    if isinstance(x, Numeric):
        facts = numeric.facts_of(x) if isinstance(x, Integer) else None
        return ScalarType(
            type(x), facts, x.python_int if x.python_int and _in_host_code() else None
        )
    if isinstance(x, Layout | ComposedLayout):
        return LayoutType(str(x))
    if isinstance(x, Tensor):
        return TensorType(_iterator_type(x.iterator), LayoutType(str(x.layout)))
    return x.type if isinstance(x, Handle) else None


def values_in(x: Any) -> list[Value]:
    """The SSA values that a scalar, handle, layout or tensor is made of."""
    if isinstance(x, Tensor):
        return values_in(x.iterator) + values_in(x.layout)
    if isinstance(x, ComposedLayout):
        return values_in(x.inner) + values_in(x.offset) + values_in(x.outer)
    parts = types.run_time_leaves(x) if isinstance(x, Layout | tuple) else [x]
    values = [getattr(part, "value", None) for part in parts]
    return [value for value in values if isinstance(value, Value)]


def pack(x: Any, kind: Any = None) -> Value:
    """`x` as an SSA value, of its own type or of the wider type `kind`."""
    builder, kind = current(), kind or type_of(x)
    value: Value
    if isinstance(kind, ScalarType):
        is_narrow = issubclass(kind.dtype, Integer) and kind.dtype.width < 64
        value = value_of(python_ints.narrowed(x) if is_narrow else x, kind.dtype)
    elif isinstance(kind, TensorType):
        iterator, layout = pack(x.iterator, kind.iterator), pack(x.layout, kind.layout)
        value = builder.emit("cute.make_tensor", text_of(kind), iterator=iterator, layout=layout)
    elif isinstance(kind, LayoutType | CoordType):
        open_leaves = types.run_time_leaves(x)
        if not all(isinstance(leaf, Integer) for leaf in open_leaves):
            raise TraceError(
                f"{pretty_str(x)} has extents that no argument of this function gives",
                fix="take the layout from a tensor that is an argument.",
            )
        value = builder.emit(
            "cute.make_layout" if isinstance(kind, LayoutType) else "cute.make_coord",
            text_of(kind),
            narrow=[value_of(leaf, numeric.Int32) for leaf in open_leaves if leaf.width <= 32],
            wide=[leaf.value for leaf in open_leaves if leaf.width > 32],
        )
    elif isinstance(kind, VectorType | TileType) and x.dtype is not kind.dtype:
        value = x.to(kind.dtype).value
    else:
        value = x.value if x.type == kind else x.cast(kind).value
    return value


def unpack(value: Value, kind: Any) -> Any:
    """Python's view of `value`: a scalar, a handle, a layout or a tensor."""
    builder = current()
    if isinstance(kind, ScalarType):
        return python_ints.marked(scalar(value, kind.dtype, kind.facts), kind.python_int)
    if isinstance(kind, TensorType):
        iterator = builder.emit("cute.iterator_of", text_of(kind.iterator), tensor=value)
        layout = builder.emit("cute.layout_of", text_of(kind.layout), tensor=value)
        return Tensor(unpack(iterator, kind.iterator), unpack(layout, kind.layout))
    if isinstance(kind, LayoutType | CoordType):
        open_leaves = enumerate(types.run_time_leaves(types.pattern_of(kind)))
        values = [
            builder.emit("cute.leaf", f"i{s.width}", of=value, index=i) for i, s in open_leaves
        ]
        return types.filled(kind, values)
    return next(_HANDLES[each] for each in type(kind).__mro__ if each in _HANDLES)(value, kind)


def unmarked(kind: Any) -> Any:
    """The type that a Python int has in a kernel, or merged with a typed number."""
    if not isinstance(kind, ScalarType) or not (mark := kind.python_int):
        return kind
    dtype: Any = mark.dtype if mark.is_exact else kind.dtype
    return ScalarType(dtype, kind.facts and kind.facts.wrapped(dtype.limits))


def _mark_of(side: Any) -> python_ints.PythonInt | None:
    if not isinstance(side, ScalarType):
        return python_ints.mark_of(side)
    return python_ints.mark_of(False) if side.dtype is numeric.Boolean else side.python_int


def join(a: Any, b: Any) -> Any:
    """A type for both `a` and `b`, each a type or a Python number; None if there is none."""
    if all(isinstance(side, ScalarType | int | float) for side in (a, b)):
        mark = python_ints.common_mark(_mark_of(a), _mark_of(b)) if _in_host_code() else None
        kinds = (a, b) if mark else (unmarked(a), unmarked(b))
        typed = [side.dtype for side in kinds if isinstance(side, ScalarType)]
        numbers = [side for side in kinds if not isinstance(side, ScalarType)]
        dtype = numeric.common_dtype(typed, numbers, widen=True)
        if not issubclass(dtype, Integer):
            return ScalarType(dtype)
        sides = (a, b) if dtype.width == 64 else kinds  # `pack` narrows only for a narrow type.
        first, second = (getattr(side, "facts", None) or numeric.facts_of(side) for side in sides)
        return ScalarType(dtype, first.union(second), None if dtype is numeric.Boolean else mark)
    if isinstance(a, PointerType) and isinstance(b, PointerType):
        a, b = (replace(side, alignment=gcd(a.alignment, b.alignment)) for side in (a, b))
    if (
        type(a) is type(b)
        and type(a) in (VectorType, TileType)
        and numeric.adapts_to(a.dtype, b.dtype)
    ):
        a, b = (replace(side, dtype=numeric.promote(a.dtype, b.dtype)) for side in (a, b))
    return a if a == b else None
