"""Bounds checks for the loads and stores that host code itself makes."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import Any

from cute.core.layout import Layout
from cute.core.numeric import Boolean, Int32, Int64
from cute.core.tensor import AddressSpace, Tensor
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, Value, current
from cute.dialects.ir.context import line_of
from cute.dialects.ir.control import unless
from cute.dialects.lowering.driver import Translator, named_arguments
from cute.dialects.lowering.memory import offset_range
from cute.dialects.lowering.views import Address
from cute.dialects.targets import native as c
from cute.dialects.targets.host.arguments import TensorFields
from cute.errors import MemoryAccessError

_CHECK = "bounds.check"
_ACCESSES = ("cute.load", "cute.store", "cute.load_vector", "cute.store_vector", "cute.copy")
_FIX = (
    "Fix: keep each index from 0 to below its extent; a negative one does not count from the end."
)
_MESSAGE = (
    "out of bounds: host code accesses {} bytes that lie in none of the call's arrays\n{}\n" + _FIX
)
_OUTSIDE_REGISTERS = "out of bounds: host code accesses memory outside a register tensor"


def _span(address: Any, bits: int, modes: list[tuple[Any, Any]]) -> list[Any]:
    """From the lowest byte to the one after the highest, for these extents and strides."""
    low, end = offset_range(modes)
    is_filled = Int64(~reduce(or_, (extent == 0 for extent, _ in modes), Boolean(False)))
    return [address + at // 8 * is_filled for at in (low * bits, end * bits + 7)]


def _span_of_argument(tensor: TensorFields) -> list[Any]:
    modes = [*zip(tensor.extents, tensor.strides, strict=True)]
    return _span(tensor.address, 8 * tensor.element_bytes, modes)


def _root_of(pointer: Any) -> Any:
    """The lowered pointer from which this one is a chain of offsets."""
    while getattr(pointer.owner, "name", None) == "llvm.getelementptr":
        pointer = pointer.owner.operands[0]
    return pointer


class BoundsChecker(Translator):
    """Continues from the translator `plain`, which has bound the arguments, and checks each access.

    A register access must lie in its own register tensor. Any other access must lie in one of
    `tensors`, unless the function `has_raw_pointers`.
    """

    def __init__(
        self,
        plain: Translator,
        native: c.Native,
        tensors: list[TensorFields],
        *,
        has_raw_pointers: bool,
    ) -> None:
        super().__init__(plain.overrides)
        self.views, self.native, self._has_raw_pointers = plain.views, native, has_raw_pointers
        self._outermost = self.builder.scope
        function = self._outermost.function
        function.check_access = self._check_access
        self._count = len(tensors) if function.reaches_tensors and not has_raw_pointers else 0
        if self._count:
            native.own.add(_CHECK)
            edges = [edge for each in tensors for edge in _span_of_argument(each)]
            self._spans = c.array(edges, Int64)
        self._registers: dict[Any, tuple[Value, int]] = {}
        """The start and the size in bytes of each register tensor, by its lowered pointer."""
        self._is_op_checked = False

    def lower(self, op: Any) -> None:
        self._is_op_checked = bool(self._count) and self._check_whole_tensors(op)
        super().lower(op)
        if op.name == "cute.alloc_rmem":
            address = self.views[op.result]
            bits = op.attributes["count"].value * address.type.dtype.memory_bits
            # Stack space is allocated on entry, so it is visible after its branch or loop too.
            start = Value(address.base.ir, address.base.type, self._outermost)
            self._registers[start.ir] = start, (bits + 7) // 8

    def _check_whole_tensors(self, op: Any) -> bool:
        """Check each array of an unpredicated access once, not by element. False if it cannot."""
        operands = [self.views[operand] for operand in op.operands]
        if op.name not in _ACCESSES or named_arguments(op, operands).get("pred") is not None:
            return False
        views = (Tensor(x, Layout(1)) if isinstance(x, Address) else x for x in operands)
        arrays = [x for x in views if isinstance(x, Tensor) and x.memspace is AddressSpace.gmem]
        if not all(isinstance(each.layout, Layout) for each in arrays):
            return False
        for each in arrays:
            address, bits = c.as_address(each.iterator.value), each.element_type.memory_bits
            start, end = _span(address, bits, each.domain.leaves())
            self._check_in_arrays(start, end - start)
        return True

    def _check_access(self, address: Address, size: int) -> None:
        if address.type.space is AddressSpace.rmem:
            self._check_in_registers(address, size)
        elif self._count and not self._is_op_checked:
            self._check_in_arrays(c.as_address(address.swizzled), Int64(size))

    def _location(self) -> str:
        line = line_of(self.builder.location)
        return f"at {line.as_text()}" if line else ""

    def _check_in_arrays(self, start: Any, size: Any) -> None:
        location = self.native.string(self._location())
        status = self.native.call(_CHECK, start, size, self._spans, location)
        with unless(status == 0):
            self.native.leave(status)

    def _check_in_registers(self, address: Address, size: int) -> None:
        own = self._registers.get(_root_of(address.base.ir))
        if own and own[0].ir == address.base.ir:
            is_inside = Boolean(0 <= address.steps * address.step_bytes <= own[1] - size)
            if is_inside:
                return
        elif not own and self._has_raw_pointers:
            return
        else:  # A pointer that a branch or a loop has chosen may lead to any of them.
            start, is_inside = c.as_address(address.value), Boolean(False)
            for pointer, length in [own] if own else self._registers.values():
                offset = start - c.as_address(pointer)
                is_inside |= (offset >= 0) & (offset <= length - size)
        message = f"{_OUTSIDE_REGISTERS}\n{c.literal(self._location())}\n{_FIX}"
        self.native.check(is_inside, MemoryAccessError, message)

    def define(self) -> None:
        """Call this after the body, to define the function that its checks call."""
        if not self._count:
            return
        private = {"linkage": "#llvm.linkage<internal>"}
        function, native = Function(is_kernel=False), self.native
        with native.define(_CHECK, ["i64"] * 4, "i32", function, **private) as words:
            start, size, spans, location = (scalar(word, Int64) for word in words)
            edges = [c.load(spans + 8 * at, Int64) for at in range(2 * self._count)]
            pairs = zip(edges[::2], edges[1::2], strict=True)
            is_inside = reduce(or_, ((start >= low) & (start <= end - size) for low, end in pairs))
            native.check(is_inside, MemoryAccessError, _MESSAGE, size, c.Text(location))
            current().operation("llvm.return", (), [value_of(0, Int32)])
