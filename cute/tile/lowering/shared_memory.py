"""Reading and writing a tile in shared memory, with the widest instructions that fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from cute.core.layout import Layout
from cute.core.numeric import Boolean, DType, Int32, select
from cute.core.tensor import AddressSpace, PointerType, Tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import Pointer, from_address
from cute.dialects.ir.types import VectorType, register_text
from cute.dialects.ir.vectors import TensorSSA, regrouped
from cute.isa.target import Feature
from cute.tile.analysis import vectorization
from cute.tile.analysis.vectorization import MATRIX_ROW, Accesses, Form
from cute.tile.ir.register_layout import CoordinateMap, RegisterLayout, identity
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.lowering.helpers import assembled, picker, when

_REMEMBERED = 8


@dataclass(frozen=True)
class SharedArray:
    """What a buffer is lowered to: a layout at a run-time address."""

    layout: SharedLayout
    dtype: DType
    address: Any

    def shifted(self, offset: Any) -> SharedArray:
        return replace(self, address=self.address + offset)

    def stage(self, index: Any) -> SharedArray:
        return self.shifted(index * self.layout.bytes)

    def pointer(self, offset: Any, alignment: int) -> Pointer:
        kind = PointerType(self.dtype, AddressSpace.smem, alignment)
        return from_address(self.address + offset, kind)


class Addresses:
    """A thread's addresses in one array. Most follow from an earlier one by an XOR and an add."""

    def __init__(self, array: SharedArray) -> None:
        self._array, self._known = array, list[tuple[Any, Any]]()

    def of(self, column: Any, compute: Callable[[], Any], alignment: int) -> Pointer:
        """`column` has the offset of each thread, and `compute` emits that of this one."""
        for known, offset in self._known[-_REMEMBERED:]:
            for flipped in (0, int(column[0] ^ known[0]) % current().target.shared.row_bytes):
                if not np.ptp(rest := column - (known ^ flipped)):
                    start = self._array.pointer(offset ^ flipped, alignment)
                    return start + int(rest[0]) // self._array.layout.item
        self._known.append((column, offset := Int32(compute())))
        return self._array.pointer(offset, alignment)


def _instructions(
    array: SharedArray, layout: RegisterLayout, at: CoordinateMap, thread: Any, *, matrices: bool
) -> tuple[Accesses, Iterator[tuple[list[int], Pointer]]]:
    """How a thread's values are grouped, and the values and the address of each instruction."""
    offset, item = vectorization.offsets_in(array.layout, layout, at), array.layout.item
    table, addresses, target = layout.table(offset), Addresses(array), current().target
    matrices = matrices and array.dtype is not Boolean
    found = vectorization.group(table, item, target.vector_bytes, matrices=matrices)

    def vectors() -> Iterator[tuple[list[int], Pointer]]:
        for values in found.groups:
            compute = partial(offset, thread, values[0])
            yield values, addresses.of(table[:, values[0]], compute, len(values) * item)

    def row(words: list[list[int]], thread: Any, choose: Any) -> Any:
        """Each eight lanes give the rows of one word's matrix."""
        lane = thread % target.warp_size
        owner, half = vectorization.row_of(found.form, lane)
        options = enumerate(value for word in words for value in (word[0], word[-1]))
        number = lane // 8 % len(words) * 2 + half
        value = reduce(lambda old, new: choose(number == new[0], new[1], old), options, 0)
        return offset(thread // target.warp_size * target.warp_size + owner, value)

    def matrix_rows() -> Iterator[tuple[list[int], Pointer]]:
        left = found.groups
        while left:
            count = next(each for each in (4, 2, 1) if each <= len(left))
            words, left = left[:count], left[count:]
            column = row(words, np.arange(len(table)), np.where)
            pointer = addresses.of(column, partial(row, words, thread, select), MATRIX_ROW)
            yield [value for word in words for value in word], pointer

    return found, vectors() if found.form is Form.VECTOR else matrix_rows()


def read(array: SharedArray, layout: RegisterLayout, at: CoordinateMap, thread: Any) -> TensorSSA:
    matrices = current().target.has(Feature.LDMATRIX)
    found, instructions = _instructions(array, layout, at, thread, matrices=matrices)

    def load(values: list[int], pointer: Pointer) -> Any:
        if found.form is Form.VECTOR:
            return Tensor(pointer, Layout(len(values))).load()
        count, transpose = len(values) // len(found.groups[0]), found.form is Form.TRANSPOSED
        kind = register_text(Int32, count)
        words = current().emit("isa.ldmatrix", kind, src=pointer.value, transpose=transpose)
        return regrouped(TensorSSA(words, VectorType(Int32, count)), array.dtype)

    return assembled(((values, load(values, at)) for values, at in instructions), found.originals)


def write(array: SharedArray, layout: RegisterLayout, thread: Any, *tiles: tuple[Any, Any]) -> None:
    """Write each of the (condition, values) in `tiles` if its condition holds.

    They share their addresses. Of the threads that hold an element, only the first writes it.
    """
    matrices = vectorization.can_store_matrices(layout, current().target)
    with when(layout.is_first(thread)):
        found, instructions = _instructions(array, layout, identity, thread, matrices=matrices)
        listed = list(instructions)
        for condition, tile in tiles:
            with when(condition):
                pick = picker(tile)
                for values, pointer in listed:
                    _store(found.form, pointer, pick(values))


def _store(form: Form, pointer: Pointer, values: TensorSSA) -> None:
    if form is Form.VECTOR:
        Tensor(pointer, Layout(values.shape)).store(values)
    else:
        words, transpose = regrouped(values, Int32).value, form is Form.TRANSPOSED
        current().emit("isa.stmatrix", dst=pointer.value, words=words, transpose=transpose)
