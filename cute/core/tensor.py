"""Tensors: an iterator seen through a layout. What a pointer does is left to the dialect."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from math import gcd
from typing import TYPE_CHECKING, Any, NoReturn

from cute.core import leaves, modes, tuples
from cute.core.layout import Immutable, Layout, Shaped, as_layout, make_identity_layout, set_slot
from cute.core.leaves import Leaf
from cute.core.numeric import DType, Operators, RunTime, Scalar, python_number
from cute.core.swizzle import ComposedLayout, Static, Swizzle
from cute.core.tuples import Tree, pretty_str
from cute.errors import ArgumentError, TraceError

if TYPE_CHECKING:
    from cute.dialects.ir.vectors import TensorSSA

MAX_ALIGNMENT = 1024


class AddressSpace(Enum):
    """Where a pointer points: anywhere, or into global, shared or tensor memory, or registers."""

    generic = 0
    gmem = 1
    smem = 3
    rmem = 5
    tmem = 6

    __hash__ = object.__hash__  # `Enum` hashes its name, in Python.


@dataclass(frozen=True, slots=True)
class PointerType(Static):
    """What is known of a pointer. `alignment` is in bytes; `swizzle` acts on its byte address."""

    dtype: DType
    space: AddressSpace
    alignment: int
    swizzle: Swizzle | None = None

    def __post_init__(self) -> None:
        alignment = self.alignment
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ArgumentError(
                f"{alignment!r} is not a valid alignment",
                fix="give a number of bytes that is a power of 2.",
            )

    @property
    def element_bytes(self) -> int:
        if self.is_packed:
            raise ArgumentError(
                f"this takes elements of whole bytes, not {self.dtype}",
                fix="see the tensor as bytes, with cute.recast_tensor(x, cute.Uint8).",
            )
        return self.dtype.width // 8 or 1

    @property
    def is_packed(self) -> bool:
        return 1 < self.dtype.width < 8

    def advanced(self, elements: Leaf) -> PointerType:
        steps = elements if type(elements) is int else leaves.divisor(elements)
        alignment = gcd(self.alignment, steps * self.element_bytes)
        if alignment == self.alignment:
            return self
        return PointerType(self.dtype, self.space, alignment, self.swizzle)

    def __str__(self) -> str:
        swizzle = f", {self.swizzle}" if self.swizzle else ""
        return f"ptr<{self.dtype.short_name}, {self.space.name}, align<{self.alignment}>{swizzle}>"


class MemoryIterator(Immutable):
    """What a tensor in memory starts from. A tensor of coordinates starts from a plain tuple."""

    __slots__ = ()
    type: Any

    def __add__(self, elements: Leaf) -> MemoryIterator:
        self._refuse()

    def read(self, offset: Leaf = 0) -> Any:
        """:meta private:"""
        self._refuse()

    def write(self, value: Any, offset: Leaf = 0) -> None:
        """:meta private:"""
        self._refuse()

    def read_all(self, tensor: Tensor) -> Any:
        """:meta private:"""
        self._refuse()

    def write_all(self, tensor: Tensor, values: Any) -> None:
        """:meta private:"""
        self._refuse()

    def fill(self, tensor: Tensor, value: Scalar) -> None:
        """:meta private:"""
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise TraceError(
            f"the memory behind {self} cannot be reached from here",
            fix="pass the tensor to a @cute.jit function, and index it there or in a kernel.",
        )

    def __repr__(self) -> str:
        return str(self.type)


class NoLengthError(TraceError, TypeError):
    """Also a `TypeError`, because `list` and `tuple` call `len` and catch only that error."""


class Tensor(Shaped, Operators):
    """An iterator seen through a layout: the elements at ``iterator + layout(coord)``.

    ``tensor[coord]`` reads an element, or slices if `coord` holds None (or ``:``).

    Make one with `make_tensor`, or pass an array to a jit function.

    Args:
        iterator: A pointer, or the first coordinate of a tensor of coordinates.
        layout: The layout from coordinates to offsets.
    """

    __slots__ = ("iterator", "layout")
    __hash__ = object.__hash__
    _hint = (
        "use `cute.size(x)`, `x.shape` or `x.element_type`; or compute on `x.load()` in traced "
        "code, as in `x.load().reduce(cute.ReductionOp.ADD, 0)`."
    )
    iterator: Any
    layout: Layout | ComposedLayout

    def __init__(self, iterator: Any, layout: Layout | ComposedLayout) -> None:
        set_slot(self, "iterator", iterator)
        set_slot(self, "layout", layout)

    @property
    def domain(self) -> Layout:
        return self.layout.domain

    def with_domain(self, domain: Layout, offset: Leaf = 0) -> Tensor:
        if isinstance(self.layout, ComposedLayout):
            return Tensor(self.iterator, self.layout.with_domain(domain, offset))
        return Tensor(self._advanced(offset), domain)

    def _advanced(self, offset: Leaf) -> Any:
        if not self.in_memory:
            return leaves.add(self.iterator, offset)
        return self.iterator if leaves.same(offset, 0) else self.iterator + offset

    @property
    def stride(self) -> Tree:
        """The layout's strides."""
        return self.domain.stride

    @property
    def in_memory(self) -> bool:
        """False for a tensor of coordinates."""
        return isinstance(self.iterator, MemoryIterator)

    @property
    def _memory(self) -> MemoryIterator:
        if not isinstance(self.iterator, MemoryIterator):
            raise TraceError(
                f"{self} holds coordinates, not memory",
                fix="read its elements one by one; a tensor from make_tiled_tma_atom is for TMA.",
            )
        return self.iterator

    @property
    def element_type(self) -> DType:
        """The element type."""
        dtype: DType = self._memory.type.dtype
        return dtype

    @property
    def memspace(self) -> AddressSpace:
        """The memory that the elements are in."""
        space: AddressSpace = self._memory.type.space
        return space

    @property
    def leading_dim(self) -> int | tuple[int, ...] | None:
        """The position of the mode with stride 1."""
        return modes.leading_dim(self.shape, self.stride)

    def _check_inside(self, coord: Tree, *, open_ended: bool = False) -> None:
        if self.in_memory:
            tuples.check_inside(coord, self.shape, open_ended=open_ended)

    def slice_at(self, coord: Tree) -> Tensor:
        # A prologue may name a tile past the end of global memory, and mask every access to it.
        space = getattr(getattr(self.iterator, "type", None), "space", None)
        self._check_inside(coord, open_ended=space in (AddressSpace.gmem, AddressSpace.generic))
        return super().slice_at(coord)

    def _plain_offset(self, key: Any) -> int | None:
        """The fast path for constant coordinates, which most accesses in a trace have."""
        layout = self.layout
        if isinstance(layout, Layout) and self.in_memory:
            return tuples.plain_offset(key, layout.shape, layout.stride)
        return None

    def __getitem__(self, key: Any) -> Any:
        if (plain := self._plain_offset(key)) is not None:
            return self.iterator.read(plain)
        coord = tuples.as_subscript(key)
        if tuples.has_underscore(coord):
            return self.slice_at(coord)
        self._check_inside(coord)
        offset = self.layout(coord)
        return self.iterator.read(offset) if self.in_memory else self._advanced(offset)

    def __setitem__(self, key: Any, value: Any) -> None:
        if (plain := self._plain_offset(key)) is not None:
            self.iterator.write(value, plain)
            return
        coord = tuples.as_subscript(key)
        self._check_inside(coord)
        if not tuples.has_underscore(coord):
            self._memory.write(value, self.layout(coord))
        elif hasattr(value, "shape") and not leaves.is_integer(value) and value.shape != ():
            self[coord].store(value)
        else:
            self[coord].fill(value)

    def __iter__(self) -> Any:
        return (self[index] for index in range(modes.size(self)))

    def __len__(self) -> NoReturn:
        raise NoLengthError(
            f"{self} has no len()", fix="use cute.size(x), or cute.size(x, mode=[0]) for one mode."
        )

    def __bool__(self) -> bool:
        address = getattr(self.iterator, "value", None)
        if isinstance(address, RunTime) and address.is_traced:
            raise TraceError(
                f"{self} has no truth value",
                fix="test an element, as in `if x[0]:`; or write `if x is not None:`.",
            )
        return True  # Else Python would ask for the length.

    def _operate(self, operator: str, *operands: Any) -> Any:
        others = [x for x in operands if not isinstance(x, Tensor)]
        numbers = any(isinstance(x, Operators) or python_number(x) is not None for x in others)
        if operator in ("eq", "ne") and not numbers:
            return NotImplemented  # Containers find a tensor by its identity.
        raise TraceError(
            f"`{operator}` takes values, but {self} only says where they are",
            fix="read one element with x[i], or all with x.load(); write back with x.store(...).",
        )

    def __matmul__(self, other: Any) -> Any:
        raise TraceError(f"`@` is undefined for {self}", fix="use cute.gemm with a tiled MMA.")

    def __float__(self) -> NoReturn:
        raise TraceError(f"{self} is not one number", fix="read an element with x[i].")

    __int__ = __float__

    def load(self) -> TensorSSA:
        """Read all the elements, with the widest accesses that are safe.

        Returns:
            A `TensorSSA` of the tensor's shape, which must be known at compile time.
        """
        return self._memory.read_all(self)

    def store(self, data: Any) -> None:
        """Write all the elements.

        Args:
            data: A `TensorSSA` of the same size and element type.

        Raises:
            ArgumentError: If `data` has another type. Convert it with `TensorSSA.to`.
            LayoutError: If the shapes do not match.
        """
        self._memory.write_all(self, data)

    def fill(self, value: Scalar) -> None:
        """Set every element to one value.

        Args:
            value: A scalar, which is converted to the element type.
        """
        self._memory.fill(self, value)

    def __repr__(self) -> str:
        return f"tensor<{pretty_str(self.iterator)} o {self.layout}>"


def check_tensor(x: object, role: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise ArgumentError(
            f"{role} must be a tensor, not the {type(x).__name__} {x!r:.80}",
            fix="pass a cute.Tensor; put a TensorSSA into one with `.store`.",
        )
    return x


def make_identity_tensor(shape: Tree) -> Tensor:
    """Make the tensor whose element at each coordinate is that coordinate.

    Tile and partition it as you do the data, to learn which elements a thread has.

    Args:
        shape: An integer, or a nested tuple of integers. They may be run-time values.

    Returns:
        A tensor of coordinates, which uses no memory.

    Example:
        >>> make_identity_tensor((4, 8))[None, 2][3]
        (3, 2)
    """
    layout = make_identity_layout(shape)
    return Tensor(tuples.repeat_like(0, layout.shape), layout)


def domain_offset(coord: Tree, tensor: Tensor) -> Tensor:
    """Move the origin of a tensor to `coord`.

    Args:
        coord: The coordinate of the new first element.
        tensor: The tensor to move.

    Returns:
        A tensor with the same layout. Its extents are not reduced.

    Example:
        >>> cute.domain_offset((1, 2), cute.make_identity_tensor((4, 8)))[1, 1]
        (2, 3)
    """
    domain = as_layout(check_tensor(tensor, "the second argument").domain)
    return tensor.with_domain(domain, modes.crd2idx(coord, domain))
