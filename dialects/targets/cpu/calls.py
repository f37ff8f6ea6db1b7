"""How each `isa` op, load and store of a kernel becomes a call to the executor."""

from __future__ import annotations

import struct
from typing import Any

from cute.core.numeric import DTYPES, Int64
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.context import line_of
from cute.dialects.lowering.memory import allocate, bit_width, bitcast
from cute.dialects.lowering.provenance import InParameter, InRegisters, InShared
from cute.dialects.lowering.views import POINTER
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu import abi
from cute.dialects.targets.cpu.abi import Use
from cute.errors import TraceError
from cute.isa.amd.instructions import MFMA_OPCODES, buffer_access_bytes
from cute.isa.instructions import CHOICES, INSTRUCTIONS
from cute.isa.record import parse_record
from cute.runtime.native import error_kind

_GROUP_BYTES = 128
"""The size of the scratch buffers, which hold the registers of most operands."""

_ATOMIC_USES = {
    "atomic": Use.READS | Use.WRITES | Use.ATOMIC,
    "atomic_load": Use.READS | Use.ATOMIC,
    "atomic_store": Use.WRITES | Use.ATOMIC,
}


def as_integer(value: Value) -> Value:
    """The bits of any value, as one integer."""
    if "ptr" in value.type:
        return current().pure("llvm.ptrtoint", "i64", value)
    return bitcast(value, f"i{bit_width(value.type)}")


def word(value: Value) -> Any:
    bits = as_integer(value)
    return scalar(bits if bits.type == "i64" else current().pure("arith.extui", "i64", bits), Int64)


def _from_word(bits: Any, text: str) -> Value:
    if "ptr" in text:
        return c.as_pointer(bits, text)
    narrow, value = f"i{text.lstrip('bfi')}", value_of(bits, Int64)
    return bitcast(
        value if narrow == "i64" else current().pure("arith.trunci", narrow, value), text
    )


class Calls:
    """Emits the executor calls of one kernel, whose block arguments are `parameters`."""

    def __init__(
        self, native: c.Native, thread: Any, parameters: list[Any], origins: dict[Any, Any]
    ) -> None:
        self.native, self.origins = native, origins
        self._thread, self._parameters = thread, parameters
        self._buffers: dict[tuple[int, int], Any] = {}

    @staticmethod
    def here(value: Any) -> Value:
        return Value(value, str(value.type), current().scope)

    def site(self) -> Any:
        line = line_of(current().location)
        return self.native.string(line.as_text() if line else "?:0:0-0")

    def call(self, name: str, *words: Any) -> Any:
        given = (scalar(self.here(self._thread), Int64), self.site(), *map(Int64, words))
        return self.native.call(abi.PREFIX + name, *given, result="i64")

    def _shared(self, address: Value) -> Any:
        origin = self.origins.get(address.ir)
        number = origin.number + 1 if isinstance(origin, InShared) else 0
        return word(address) | number << abi.ARRAY_SHIFT

    def _global(self, address: Value) -> list[Any]:
        origin = self.origins.get(address.ir)
        is_known = isinstance(origin, InParameter)
        return [word(address), word(self.here(self._parameters[origin.number])) if is_known else 0]  # type: ignore[union-attr]

    def access(self, address: Value, size: int, use: Use) -> Any:
        """Check an access of `size` bytes, and return the host address at which they are stored."""
        origin, what = self.origins.get(address.ir), (size, int(use))
        if address.type == "!llvm.ptr<3>":
            address = self.here(address.ir.owner.operands[0])
        if address.type == "i32":
            return self.call("access_shared", self._shared(address), *what)
        if address.type != POINTER:
            return self.call("access_global", *self._global(address), *what)
        if isinstance(origin, InRegisters):
            start = word(self.here(origin.allocation))
            return self.call("access_registers", word(address), start, origin.size, *what)
        return self.call("access_generic", word(address), *what)

    def may_be_global(self, address: Value) -> bool:
        is_register = isinstance(self.origins.get(address.ir), InRegisters)
        return address.type != "!llvm.ptr<3>" and not is_register

    def store(self, address: Value, value: Value, *, is_watched: bool) -> None:
        """Emit a store that may be to global memory.

        The executor performs it, to compare the values.
        """
        size = bit_width(value.type) // 8
        place = self._buffer(0) if size <= _GROUP_BYTES else word(allocate("i8", size, 16))
        c.store(place, value)
        self.call("store_through", *self._global(address), size, place, is_watched)

    def _buffer(self, position: int, size: int = 0) -> Any:
        """A scratch buffer per operand position.

        Instructions share it, as none keeps its operands.
        """
        key = position, max(size, _GROUP_BYTES)
        if key not in self._buffers:
            self._buffers[key] = allocate("i8", key[1], 16).ir
        return word(self.here(self._buffers[key]))

    def _operand(self, position: int, kind: str, given: Any) -> list[Any]:
        if given is None:
            return [abi.ABSENT]
        if kind in ("smem", "gmem"):
            return [self._shared(given)] if kind == "smem" else self._global(given)
        if isinstance(given, list) or given.lanes:
            parts = given if isinstance(given, list) else [given]
            start = self._buffer(position, sum(bit_width(part.type) for part in parts) // 8)
            for index, part in enumerate(parts):
                c.store(start + index * bit_width(part.type) // 8, part)
            return [start, sum(part.lanes or 1 for part in parts)]
        return [word(given), 0] if kind == "any" else [word(given)]

    def _modifier(self, name: str, given: Any) -> Any:
        if name == "atom":
            words = abi.atom_words(parse_record(given))
            return self.native.constant(struct.pack(f"{len(words)}q", *words))
        return abi.code(name, given) if name in CHOICES else int(given)

    def instruction(
        self, name: str, result: str | None, arguments: dict[str, Any], *, is_used: bool
    ) -> Value | None:
        """`is_used` says whether anything reads the result."""
        if name in _ATOMIC_USES:
            bits = self._atomic(name, is_used=is_used, **arguments)
        elif name == "buffer_load":
            assert result
            return self._buffer_load(result, **arguments)
        elif special := getattr(self, f"_isa_{name}", None):
            return special(**arguments)  # type: ignore[no-any-return]
        else:
            definition = INSTRUCTIONS[name]
            operands = enumerate(definition.operands.items())
            words = [
                w for at, (key, kind) in operands for w in self._operand(at, kind, arguments[key])
            ]
            words += [self._modifier(key, arguments[key]) for key in definition.modifiers]
            if result and result.startswith("vector"):
                place = self._buffer(len(definition.operands), bit_width(result) // 8)
                self.call(name, *words, place, Value(None, result, current().scope).lanes)
                return current().value("llvm.load", result, c.as_pointer(place), alignment="16")
            bits = self.call(name, *words)
        return _from_word(bits, result) if result else None

    def _atomic(self, name: str, address: Value, element: str, order: str, **rest: Any) -> Any:
        place = self.access(address, DTYPES[element].width // 8, _ATOMIC_USES[name])
        words = [
            place,
            abi.code("element", element),
            abi.code("order", order),
            abi.code("scope", rest["scope"]),
        ]
        if name != "atomic_load":
            words.append(word(rest["value"]))
        if name == "atomic":
            expected = word(rest["expected"]) if rest["expected"] else 0
            words += [expected, abi.code("operation", rest["operation"]), rest["is_used"]]
        return self.call(name, *words)

    def _spilled(self, position: int, value: Value) -> Any:
        c.store(place := self._buffer(position), value)
        return place

    def _isa_mfma(self, opcode: str, **operands: Value) -> Value:
        found, result = MFMA_OPCODES[opcode], self._buffer(len(operands))
        found.check_operands(*(bit_width(operands[name].type) for name in "abc"))
        places = [self._spilled(at, operands[name]) for at, name in enumerate("abc")]
        words = abi.mfma_words(found)
        self.call(
            "mfma", *places, result, self.native.constant(struct.pack(f"{len(words)}q", *words))
        )
        return current().value(
            "llvm.load", operands["c"].type, c.as_pointer(result), alignment="16"
        )

    def _buffer_load(self, result: str, base: Value, bytes: Value, offset: Value) -> Value:
        place, where = self._buffer(0), (*self._global(base), word(bytes), word(offset))
        self.call("buffer_load", *where, place, buffer_access_bytes(bit_width(result)))
        return current().value("llvm.load", result, c.as_pointer(place), alignment="16")

    def _isa_buffer_store(self, base: Value, bytes: Value, offset: Value, value: Value) -> None:
        size = buffer_access_bytes(bit_width(value.type))
        where = (*self._global(base), word(bytes), word(offset))
        self.call("buffer_store", *where, self._spilled(0, value), size)

    def _isa_shared_array(self, start: int, count: int, element: str) -> Value:
        return current().value("arith.constant", "i32", value=f"{start} : i32")

    def _isa_hidden_zero(self) -> Value:
        return current().value("arith.constant", "i32", value="0 : i32")

    def _isa_print(self, values: list[Value], format: str) -> None:
        self.native.print(format, values)

    def _isa_trap(self, values: list[Value], error: str, message: str) -> None:
        problem, _, fix = message.rpartition("\nFix: ")
        text = self.native.formatted(problem, *(scalar(value, Int64) for value in values))
        self.call("trap", self.native.string(error_kind(error)), text, self.native.string(fix))

    def _isa_call(self, symbol: str, **operands: Any) -> None:
        raise TraceError(
            f"the CPU cannot run {symbol}, which is code for a GPU",
            fix="run this kernel on a GPU, or write the function in this language.",
        )
