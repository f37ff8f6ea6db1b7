"""Reading and writing a tile in shared memory, with the widest instructions that fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from cute import arch
from cute.core.layout import Layout
from cute.core.numeric import Boolean, DType, Int32, select
from cute.core.tensor import AddressSpace, PointerType, Tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import Pointer, from_address
from cute.dialects.ir.types import VectorType, register_text
from cute.dialects.ir.vectors import TensorSSA, regrouped
from cute.isa.nvidia.shared_tiles import UNIT
from cute.isa.nvidia.targets import BANK_ROW_BYTES, WARP_SIZE
from cute.isa.target import Feature
from cute.tile.distribution import Distribution, Mapping, placed, same_place
from cute.tile.emitting.basics import Fragment, assembled, picker, when
from cute.tile.emitting.room import Span
from cute.tile.planning import accesses
from cute.tile.planning.accesses import Form
from cute.tile.planning.arrangement import Arrangement

_REMEMBERED = 8


@dataclass(frozen=True)
class Shared:
    """A tile at a run-time `address`, which is somewhere in `span`."""

    arrangement: Arrangement
    dtype: DType
    address: Any
    span: Span
    for_wgmma: bool = False

    def shifted(self, offset: Any) -> Shared:
        return replace(self, address=self.address + offset)

    def stage(self, number: Any) -> Shared:
        return self.shifted(number * self.arrangement.bytes)

    def pointer(self, offset: Any, alignment: int) -> Pointer:
        kind = PointerType(self.dtype, AddressSpace.smem, alignment)
        return from_address(self.address + offset, kind)

    def publish(self) -> None:
        """Between this thread's writes and the barrier after them."""
        if self.for_wgmma:
            arch.fence_view_async_shared()


class Addresses:
    """A thread's addresses in one tile. Most differ from an earlier one by two constants."""

    def __init__(self, shared: Shared) -> None:
        self._shared, self._known = shared, list[tuple[Any, Any]]()

    def of(self, column: Any, compute: Callable[[], Any], alignment: int) -> Pointer:
        """`column` has the offset of each thread, and `compute` emits that of this one."""
        for known, offset in self._known[-_REMEMBERED:]:
            for flipped in (0, int(column[0] ^ known[0]) % BANK_ROW_BYTES):
                if not np.ptp(rest := column - (known ^ flipped)):
                    start = self._shared.pointer(offset ^ flipped, alignment)
                    return start + int(rest[0]) // self._shared.arrangement.item
        self._known.append((column, offset := Int32(compute())))
        return self._shared.pointer(offset, alignment)


def _instructions(
    shared: Shared, held: Distribution, at: Mapping, thread: Any, *, matrices: bool
) -> tuple[accesses.Accesses, Iterator[tuple[list[int], Pointer]]]:
    """The values and the address of each."""
    offset, item = accesses.offsets_in(shared.arrangement, held, at), shared.arrangement.item
    table, addresses = held.table(offset), Addresses(shared)
    found = accesses.group(table, item, matrices=matrices and shared.dtype is not Boolean)

    def vectors() -> Iterator[tuple[list[int], Pointer]]:
        for values in found.groups:
            compute = partial(offset, thread, values[0])
            yield values, addresses.of(table[:, values[0]], compute, len(values) * item)

    def row(words: list[list[int]], thread: Any, choose: Any) -> Any:
        """Each eight lanes give the rows of one word's matrix."""
        lane = thread % WARP_SIZE
        holder, half = accesses.row_of(found.form, lane)
        options = [value for word in words for value in (word[0], word[-1])]
        number = lane // 8 % len(words) * 2 + half
        value = reduce(
            lambda old, new: choose(number == new[0], new[1], old), enumerate(options), 0
        )
        return offset(thread // WARP_SIZE * WARP_SIZE + holder, value)

    def matrix_rows() -> Iterator[tuple[list[int], Pointer]]:
        left = found.groups
        while left:
            count = next(each for each in (4, 2, 1) if each <= len(left))
            words, left = left[:count], left[count:]
            column = row(words, np.arange(len(table)), np.where)
            pointer = addresses.of(column, partial(row, words, thread, select), UNIT)
            yield [value for word in words for value in word], pointer

    return found, vectors() if found.form is Form.VECTOR else matrix_rows()


def read(shared: Shared, held: Distribution, at: Mapping, thread: Any) -> TensorSSA:
    found, instructions = _instructions(shared, held, at, thread, matrices=True)

    def load(values: list[int], pointer: Pointer) -> Any:
        if found.form is Form.VECTOR:
            return Tensor(pointer, Layout(len(values))).load()
        count, turned = len(values) // len(found.groups[0]), found.form is Form.TRANSPOSED
        kind = register_text(Int32, count)
        words = current().emit("isa.ldmatrix", kind, src=pointer.value, transpose=turned)
        return regrouped(TensorSSA(words, VectorType(Int32, count)), shared.dtype)

    return assembled(((values, load(values, at)) for values, at in instructions), found.twins)


def has_stmatrix(held: Distribution) -> bool:
    """Every lane must take part."""
    lanes = (digit for weight, digit in placed(held.threads) if weight % WARP_SIZE)
    return current().target.has(Feature.STMATRIX) and all(digit.axis is not None for digit in lanes)


def write(shared: Shared, fragment: Fragment, thread: Any) -> None:
    held = fragment.held
    with when(held.is_first(thread)):
        found, instructions = _writes(shared, held, thread)
        _write(found.form, instructions, fragment.values)


def writer(shared: Shared, held: Distribution, thread: Any) -> Callable[[TensorSSA], None]:
    """For alternative values, which then share their addresses. No two threads hold the same."""
    found, instructions = _writes(shared, held, thread)
    return partial(_write, found.form, list(instructions))


def _writes(
    shared: Shared, held: Distribution, thread: Any
) -> tuple[accesses.Accesses, Iterator[tuple[list[int], Pointer]]]:
    return _instructions(shared, held, same_place, thread, matrices=has_stmatrix(held))


def _write(form: Form, instructions: Iterable[tuple[list[int], Pointer]], x: TensorSSA) -> None:
    pick = picker(x)
    for values, pointer in instructions:
        if form is Form.VECTOR:
            Tensor(pointer, Layout(len(values))).store(pick(values))
        else:
            words, turned = regrouped(pick(values), Int32).value, form is Form.TRANSPOSED
            current().emit("isa.stmatrix", dst=pointer.value, words=words, transpose=turned)
