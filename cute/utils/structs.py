"""`struct`: named fields in memory, laid out as C would."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeAlias

from cute.arch.operands import immediate
from cute.core import leaves
from cute.core.layout import Immutable
from cute.core.numeric import DType, NumericMeta, Uint8, check_dtype, require
from cute.core.swizzle import Swizzle
from cute.core.tensor import Tensor
from cute.core.tuples import round_up
from cute.dialects.ir.handles import Pointer
from cute.error_hints import NoAttributeError
from cute.errors import AlignmentError, ArgumentError, LayoutError, SourceLine
from cute.frontend.dependencies.fingerprint import StructuralType
from cute.tensor import check_pointer, make_tensor, recast_ptr
from cute.utils.annotations import annotations_of
from cute.utils.sizes import as_alignment, bytes_of, tensor_extent

__all__ = ["struct"]

PointerTo: TypeAlias = Callable[[DType, int, int, SourceLine | None], Pointer]
"""Gives the pointer to an array from its element type, count, byte offset and declaration."""


class MemoryType(StructuralType):
    """What `SmemAllocator.allocate` takes, and a struct's field can be."""

    def size_in_bytes(self) -> int:
        """The size in bytes, with any padding."""
        raise NotImplementedError

    def __sizeof__(self) -> int:
        return self.size_in_bytes()

    def __alignof__(self) -> int:
        raise NotImplementedError

    def at_offset(self, offset: int, pointer_to: PointerTo, line: SourceLine | None = None) -> Any:
        """The value of this type at a byte offset.

        :meta private:
        """
        raise NotImplementedError

    def __call__(self, base: Pointer) -> Any:
        """The value of this type that starts at `base`."""
        if check_pointer(base, "`base`").alignment < self.__alignof__() or base.type.swizzle:
            raise AlignmentError(
                f"{self} needs a plain pointer aligned to {self.__alignof__()} bytes, not {base}",
                fix="allocate with that byte_alignment, or promise it with assumed_align.",
            )
        start = recast_ptr(base, dtype=Uint8)
        return self.at_offset(0, lambda dtype, _, at, __: recast_ptr(start + at, dtype=dtype))


def _pair(key: Any, usage: str) -> tuple[Any, Any]:
    if not isinstance(key, tuple) or len(key) != 2:
        raise ArgumentError(f"expected two values in brackets, got {key!r}", fix=f"write {usage}.")
    return key


@dataclass(frozen=True)
class MemRange(MemoryType):
    """``MemRange[dtype, count]`` is an array of `count` elements, which may be 0."""

    dtype: DType
    size: int

    def __class_getitem__(cls, key: Any) -> MemRange:
        return cls(*_pair(key, "MemRange[dtype, count]"))

    def __post_init__(self) -> None:
        check_dtype(self.dtype)
        count = immediate(self.size, "the count of a MemRange", range(1 << 62))
        object.__setattr__(self, "size", count)

    def size_in_bytes(self) -> int:
        return bytes_of(self.dtype, self.size)

    def __alignof__(self) -> int:
        return bytes_of(self.dtype)

    def at_offset(self, offset: int, pointer_to: PointerTo, line: SourceLine | None = None) -> Any:
        """:meta private:"""
        return RangeView(self, pointer_to(self.dtype, self.size, offset, line))

    def __repr__(self) -> str:
        return f"MemRange[{self.dtype}, {self.size}]"


class _Scalar(MemRange):
    def at_offset(self, offset: int, pointer_to: PointerTo, line: SourceLine | None = None) -> Any:
        return pointer_to(self.dtype, 1, offset, line)

    def __repr__(self) -> str:
        return str(self.dtype)


def _memory_type(x: Any, role: str, where: SourceLine | None = None) -> MemoryType:
    if isinstance(x, NumericMeta):
        return _Scalar(x, 1)  # type: ignore[arg-type]
    if not isinstance(x, MemoryType):
        raise ArgumentError(
            f"{role} cannot be {x!r:.100}",
            fix="use an element type such as cute.Int32, a MemRange[dtype, count], an "
            "Align[type, bytes], or a class marked @cute.struct.",
            where=where,
        )
    return x


@dataclass(frozen=True)
class Align(MemoryType):
    """``Align[type, bytes]`` is `type`, starting on a multiple of `bytes`, as C's ``alignas``."""

    dtype: MemoryType
    align: int

    def __class_getitem__(cls, key: Any) -> Align:
        return cls(*_pair(key, "Align[type, bytes]"))

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _memory_type(self.dtype, "the type in an Align"))
        object.__setattr__(self, "align", as_alignment(self.align))

    def size_in_bytes(self) -> int:
        return self.dtype.size_in_bytes()

    def __alignof__(self) -> int:
        return max(self.align, self.dtype.__alignof__())

    def at_offset(self, offset: int, pointer_to: PointerTo, line: SourceLine | None = None) -> Any:
        """:meta private:"""
        return self.dtype.at_offset(offset, pointer_to, line)

    def __repr__(self) -> str:
        return f"Align[{self.dtype}, {self.align}]"


@dataclass(frozen=True)
class _Field:
    name: str
    type: MemoryType
    offset: int
    line: SourceLine | None = field(compare=False)


class struct(MemoryType):
    """Make a class of annotated fields into a type in memory, laid out as C would.

    A field is an element type, a `MemRange`, an `Align` or another struct.
    ``SmemAllocator().allocate(Type)`` gives an instance; ``Type(pointer)`` sees one at an address.
    An instance's scalar fields are read and assigned as attributes. Its arrays can be indexed, and
    have ``data_ptr()`` and ``get_tensor(layout, swizzle=None, dtype=None)``.

    Args:
        cls: A class with no base classes, whose body has only annotations.

    Example:
        >>> @cute.struct
        ... class Storage:
        ...     count: cute.Int16
        ...     tile: cute.struct.Align[cute.struct.MemRange[cute.Float32, 10], 16]
        >>> Storage.size_in_bytes(), Storage.__alignof__()
        (64, 16)
    """

    MemRange: Any = MemRange
    """``MemRange[dtype, count]`` is an array of `count` elements, which may be 0."""
    Align: Any = Align
    """``Align[type, bytes]`` is `type`, starting on a multiple of `bytes`, as C's ``alignas``."""

    def __init__(self, cls: type) -> None:
        if not isinstance(cls, type) or cls.__bases__ != (object,):
            raise ArgumentError(
                f"cannot make a struct of {cls!r:.100}",
                fix="mark a class with no base classes; nest a struct as a field instead.",
            )
        for name, member in vars(cls).items():
            if isinstance(member, NumericMeta | MemoryType | FunctionType) and name[:2] != "__":
                raise ArgumentError(
                    f"`{name}` of {cls.__name__} is set to {member!r:.100}, so it is not a field",
                    fix=f"write `{name}: type` for a field; define all else outside the class.",
                )
        fields, end = [], 0
        for name, annotation, line in annotations_of(cls, sys._getframe(1)):
            if name in vars(cls) or hasattr(StructView, name):
                raise ArgumentError(
                    f"the field `{name}` has a value, or a name that structs keep for themselves",
                    fix="a struct's memory starts unset, so assign in the kernel; or rename it.",
                    where=line,
                )
            kind = _memory_type(annotation, f"the type of the field `{name}`", line)
            fields.append(_Field(name, kind, round_up(end, kind.__alignof__()), line))
            end = fields[-1].offset + kind.size_in_bytes()
        self.__name__, self._fields, self._end = cls.__name__, tuple(fields), end

    def size_in_bytes(self) -> int:
        """The size in bytes, with any padding. ``__sizeof__()`` is the same."""
        size: int = round_up(self._end, self.__alignof__())
        return size

    def __alignof__(self) -> int:
        return max((each.type.__alignof__() for each in self._fields), default=1)

    def at_offset(self, offset: int, pointer_to: PointerTo, line: SourceLine | None = None) -> Any:
        """:meta private:"""
        members = (
            each.type.at_offset(offset + each.offset, pointer_to, each.line or line)
            for each in self._fields
        )
        return StructView(self, tuple(members))

    # A struct that is defined again, at each trace, must not cause a recompile.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, struct) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(self._fields)

    def __repr__(self) -> str:
        return f"struct {self.__name__}"


@dataclass(frozen=True)
class RangeView:
    """The array that a `MemRange` field holds."""

    _type: MemRange
    _start: Pointer

    def data_ptr(self) -> Pointer:
        """The pointer to the first element."""
        return self._start

    def _alignment_for(self, period: int) -> int:
        return period

    def get_tensor(
        self, layout: Any, swizzle: Swizzle | None = None, dtype: DType | None = None
    ) -> Tensor:
        """The array seen through `layout`, as elements of `dtype`. `swizzle` acts on addresses."""
        dtype = self._type.dtype if dtype is None else dtype
        needed, size = tensor_extent(dtype, layout, swizzle), self._type.size_in_bytes()
        require(
            leaves.mul(needed.count, dtype.memory_bits) <= size * 8,
            LayoutError,
            f"the layout {{}} reaches {{}} elements of {dtype}, but {self._type} has {size} bytes",
            needed.layout,
            needed.count,
            fix="size the field with cute.cosize(layout), in whole rows of any swizzle.",
        )
        if self._start.alignment < self._alignment_for(needed.period):
            raise AlignmentError(
                f"the swizzle repeats every {needed.period} bytes, but this {self._type} is only "
                f"aligned to {self._start.alignment}",
                fix=f"declare the field as cute.struct.Align[{self._type}, {needed.period}].",
            )
        return make_tensor(recast_ptr(self._start, swizzle, dtype), needed.layout)

    def __getitem__(self, index: Any) -> Any:
        return make_tensor(self._start, self._type.size)[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        make_tensor(self._start, self._type.size)[index] = value

    def __len__(self) -> int:
        return self._type.size

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<{self._type} in {self._start.memspace.name}>"


class StructView(Immutable):
    """An instance of a struct. It holds only addresses: a scalar field's member is its pointer."""

    __slots__ = ("_members", "_type")
    _type: struct
    _members: tuple[Any, ...]

    def __init__(self, kind: struct, members: tuple[Any, ...]) -> None:
        self._set(_type=kind, _members=members)

    def _member(self, name: str) -> Any:
        if name in StructView.__slots__:  # An instance that is being rebuilt has none yet.
            raise AttributeError(name)
        names = [each.name for each in self._type._fields]
        if name not in names:
            raise NoAttributeError(
                f"{self._type} has no field `{name}`", fix=f"use one of ({', '.join(names)})."
            )
        return self._members[names.index(name)]

    def __getattr__(self, name: str) -> Any:
        member = self._member(name)
        return make_tensor(member, 1)[0] if isinstance(member, Pointer) else member

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(member := self._member(name), Pointer):
            raise ArgumentError(
                f"the field `{name}` is {member!r}, which cannot be assigned as a whole",
                fix="assign to its elements or fields.",
            )
        make_tensor(member, 1)[0] = value

    def __repr__(self) -> str:
        return f"<{self._type}>"
