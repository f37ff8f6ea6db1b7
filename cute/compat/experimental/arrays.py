"""`cutlass.Array`, pointers made from integers, and vector accesses through pointers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Annotated, Any

from cute import arch
from cute.compat.vectors import Vector, as_tensor
from cute.core.layout import make_ordered_layout
from cute.core.modes import rank, size
from cute.core.numeric import DType, Int32
from cute.core.swizzle import Swizzle
from cute.core.tensor import AddressSpace, Tensor
from cute.dialects.ir.handles import Pointer, from_address
from cute.dialects.ir.printing import printf
from cute.dialects.ir.vectors import TensorSSA
from cute.errors import ArgumentError
from cute.tensor import make_ptr, make_rmem_tensor, make_tensor, recast_ptr
from cute.utils import SmemAllocator

__all__ = ["Array", "GridConstant", "inttoptr", "print_nd_vector"]

_SWIZZLE_PERIOD = 1024
_SWIZZLE_BITS = {"none": 0, "s32b": 1, "s64b": 2, "s128b": 3}


class GridConstant:
    """An annotation. A TMA descriptor is always passed as a grid constant."""

    def __class_getitem__(cls, kind: Any) -> Any:
        return Annotated[kind, "grid constant"]


@dataclass(frozen=True)
class TmemPointer:
    """An address in tensor memory. As in LLVM, an element moves it by its size in bytes."""

    address: Any
    dtype: DType

    def subview(self, offset: Any) -> TmemPointer:
        return replace(self, address=self.address + Int32(offset) * (self.dtype.width // 8))

    __add__ = subview

    def toint(self) -> Any:
        return self.address


def inttoptr(value: Any, mem_space: Any, dtype: DType) -> Pointer | TmemPointer:
    if (space := AddressSpace(mem_space)) is AddressSpace.tmem:
        return TmemPointer(Int32(value), dtype)
    return make_ptr(dtype, value, space)


def _run_at(pointer: Pointer, count: int, alignment: int | None) -> Tensor:
    if alignment and alignment > pointer.alignment:
        pointer = pointer.cast(replace(pointer.type, alignment=alignment))
    return make_tensor(pointer, count)


def load(pointer: Pointer, *, count: int | None = None, alignment: int | None = None) -> Any:
    """One element, or a `Vector` of `count`."""
    run = _run_at(pointer, count or 1, alignment)
    return run[0] if count is None else Vector(run.load())


def store(pointer: Pointer, value: Any, *, alignment: int | None = None) -> None:
    """A vector is stored as its own type, whatever the pointer's."""
    if not isinstance(value, Vector | TensorSSA):
        _run_at(pointer, 1, alignment)[0] = value
        return
    values = as_tensor(value)
    aligned = _run_at(pointer, 1, alignment).iterator
    if values.dtype is not pointer.dtype:
        aligned = recast_ptr(aligned, pointer.type.swizzle, values.dtype)
    make_tensor(aligned, values.shape).store(values)


def apply_swizzle(pointer: Pointer, swizzle: Swizzle) -> Pointer:
    """The pointer to where `swizzle` moves this byte address."""
    alignment = min(pointer.alignment, 1 << swizzle.num_base)
    return from_address(swizzle(pointer.toint()), replace(pointer.type, alignment=alignment))


def _named_swizzle(name: str) -> Swizzle:
    if name not in _SWIZZLE_BITS:
        raise ArgumentError(f"there is no swizzle {name!r}", fix=f"use one of {[*_SWIZZLE_BITS]}.")
    return Swizzle(_SWIZZLE_BITS[name], 4, 3)


def _indices(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_run(index: Any) -> bool:
    return isinstance(index, slice) and index.stop is not None


class Array:
    """A row-major array in shared memory or in registers, or a view of a kernel's tensor.

    ``array[i, :]`` is a row, and ``array[i:n]`` is a `Vector` of the `n` elements from `i` on.
    """

    def __init__(
        self,
        dtype: DType,
        shape: int | tuple[int, ...],
        *,
        space: AddressSpace = AddressSpace.rmem,
        alignment: int | None = None,
    ) -> None:
        extents = shape if isinstance(shape, tuple) else (shape,)
        count = prod(extents)
        if space is AddressSpace.smem:
            # Programs count on a tile starting where a swizzle's pattern does, without saying so.
            natural = gcd(count * dtype.width // 8, _SWIZZLE_PERIOD)
            pointer = SmemAllocator().allocate_array(dtype, count, max(alignment or 1, natural))
        elif space is AddressSpace.rmem:
            pointer = make_rmem_tensor(count, dtype).iterator
        else:
            raise ArgumentError(
                f"a kernel cannot allocate an Array in {space}",
                fix="use AddressSpace.smem or rmem, or pass a tensor.",
            )
        order = tuple(reversed(range(len(extents))))
        self.tensor = make_tensor(pointer, make_ordered_layout(extents, order))

    @classmethod
    def of(cls, tensor: Tensor) -> Array:
        made = object.__new__(cls)
        made.tensor = tensor
        return made

    @property
    def pointer(self) -> Pointer:
        return self.tensor.iterator  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self.pointer.dtype

    @property
    def shape(self) -> Any:
        return self.tensor.shape

    def data_ptr(self) -> Pointer:
        return self.pointer

    def subview(self, offset: Any) -> Array:
        """The flat array that starts `offset` elements on."""
        return Array.of(make_tensor(self.pointer + offset, size(self.tensor)))

    def load(self, **options: Any) -> Any:
        return load(self.pointer, **options)

    def store(self, value: Any, **options: Any) -> None:
        store(self.pointer, value, **options)

    def _element(self, index: Any) -> Pointer:
        """One index into several modes counts elements in memory."""
        first = [x.start if isinstance(x, slice) else x for x in _indices(index)]
        coordinate = tuple(0 if x is None else x for x in first)
        is_flat = len(coordinate) < rank(self.tensor)
        return self.pointer + (coordinate[0] if is_flat else self.tensor.layout(coordinate))

    def __getitem__(self, index: Any) -> Any:
        if _is_run(last := _indices(index)[-1]):
            return load(self._element(index), count=last.stop)
        if any(isinstance(each, slice) for each in _indices(index)):
            kept = tuple(None if isinstance(each, slice) else each for each in _indices(index))
            return Array.of(self.tensor[kept])
        return load(self._element(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        store(self._element(index), value)


@dataclass(frozen=True)
class RemotePointer:
    """What `mapa` gives: the place of `local` in the cluster's block `rank`."""

    local: Pointer
    rank: Any

    def subview(self, offset: Any) -> RemotePointer:
        return replace(self, local=self.local + offset)

    __add__ = subview

    def load(self, **options: Any) -> Any:
        return load(arch.map_dsmem_ptr(self.local, self.rank), **options)

    def store(self, value: Any, **options: Any) -> None:
        store(arch.map_dsmem_ptr(self.local, self.rank), value, **options)


def print_nd_vector(vector: Any) -> None:
    printf("{}", as_tensor(vector))


MEMBERS: dict[type, dict[str, Any]] = {
    Pointer: {
        "load": load,
        "store": store,
        "raw_ptr": lambda self: self,
        "data_ptr": lambda self: self,
        "subview": Pointer.__add__,
        "apply_swizzle": apply_swizzle,
    },
    Swizzle: {"from_name": staticmethod(_named_swizzle)},
}
