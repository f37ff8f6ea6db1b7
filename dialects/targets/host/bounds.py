"""Keeping host code's own loads and stores inside the arrays of the call."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import Any

from cute.core.layout import Layout
from cute.core.numeric import Boolean, Int32, Int64
from cute.core.tensor import AddressSpace, Tensor
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, current
from cute.dialects.ir.context import line_of
from cute.dialects.ir.control import unless
from cute.dialects.lowering.driver import Translator, named_arguments
from cute.dialects.lowering.memory import offset_range
from cute.dialects.lowering.views import Address
from cute.dialects.targets import native as c
from cute.dialects.targets.host.arguments import Passed
from cute.errors import MemoryAccessError, SourceLine

_CHECK = "bounds.check"
_ACCESSES = ("cute.load", "cute.store", "cute.load_vector", "cute.store_vector", "cute.copy")
_MESSAGE = (
    "out of bounds: host code accesses {} bytes that lie in none of the call's arrays\n{}\n"
    "Fix: keep each index from 0 to below its extent; a negative one does not count from the end."
)


def _span(address: Any, bits: int, modes: list[tuple[Any, Any]]) -> list[Any]:
    """From the lowest byte to the one after the highest, for these extents and strides."""
    low, end = offset_range(modes)
    is_filled = Int64(~reduce(or_, (extent == 0 for extent, _ in modes), Boolean(False)))
    return [address + at // 8 * is_filled for at in (low * bits, end * bits + 7)]


def _span_of_argument(tensor: Passed) -> list[Any]:
    modes = [*zip(tensor.extents, tensor.strides, strict=True)]
    return _span(tensor.address, 8 * tensor.element_bytes, modes)


class Bounded(Translator):
    """Goes on from `plain`, which has the arguments. An access may lie in any of `tensors`."""

    def __init__(self, plain: Translator, native: c.Native, tensors: list[Passed]) -> None:
        super().__init__(plain.overrides)
        self.views, self.native = plain.views, native
        native.own.add(_CHECK)
        self._spans = c.array([edge for each in tensors for edge in _span_of_argument(each)], Int64)
        self._count = len(tensors)

    def lower(self, op: Any) -> None:
        operands = [self.views[operand] for operand in op.operands]
        if op.name in _ACCESSES and named_arguments(op, operands).get("pred") is None:
            for each in operands:
                tensor = Tensor(each, Layout(1)) if isinstance(each, Address) else each
                is_plain = isinstance(tensor, Tensor) and isinstance(tensor.layout, Layout)
                if is_plain and tensor.memspace is AddressSpace.gmem:
                    self._check(tensor, line_of(op.location))
        super().lower(op)

    def _check(self, tensor: Tensor, line: SourceLine | None) -> None:
        pointer, bits = tensor.iterator.value, tensor.element_type.memory_bits
        start, end = _span(c.as_address(pointer), bits, tensor.domain.leaves())
        place = self.native.string(f"at {line.as_text()}" if line else "")
        status = self.native.call(_CHECK, start, end - start, self._spans, place)
        with unless(status == 0):
            self.native.leave(status)

    def define(self) -> None:
        """Call this after the body, to define the function that its checks call."""
        private = {"linkage": "#llvm.linkage<internal>"}
        function, native = Function(is_kernel=False), self.native
        with native.define(_CHECK, ["i64"] * 4, "i32", function, **private) as words:
            start, size, spans, place = (scalar(word, Int64) for word in words)
            edges = [c.load(spans + 8 * at, Int64) for at in range(2 * self._count)]
            pairs = zip(edges[::2], edges[1::2], strict=True)
            is_inside = reduce(or_, ((start >= low) & (start <= end - size) for low, end in pairs))
            native.check(is_inside, MemoryAccessError, _MESSAGE, size, c.Text(place))
            current().operation("llvm.return", (), [value_of(0, Int32)])
