"""A small C-like layer for emitting host code: memory, functions, strings and errors.

Every C pointer is an `Int64` here, so that the usual operators work on it.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from string import Formatter
from typing import Any

from mlir import ir

from cute.core.numeric import DTYPES, DType, Int32, Int64, Numeric, as_numeric
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, Value, attribute_of, call_attributes, current
from cute.dialects.ir.control import truth, unless
from cute.dialects.ir.functions import function_body
from cute.dialects.ir.printing import printed_types
from cute.dialects.ir.types import VectorType, register_text
from cute.dialects.ir.vectors import TensorSSA
from cute.dialects.lowering import memory
from cute.dialects.lowering.driver import find_ops
from cute.dialects.lowering.views import POINTER
from cute.errors import CuteError
from cute.runtime.native import error_kind

_LEAVE = "leave.function"
MESSAGE_BYTES = 4096
_SEQUENTIALLY_CONSISTENT = "7"


class Text:
    """A C string to show in a message, in place of a number."""

    def __init__(self, address: Numeric) -> None:
        self.address = address


def as_pointer(address: Any, text: str = POINTER) -> Value:
    return current().pure("llvm.inttoptr", text, value_of(address, Int64))


def as_address(pointer: Value) -> Any:
    return scalar(current().pure("llvm.ptrtoint", "i64", pointer), Int64)


def load(address: Any, dtype: DType, lanes: int | None = None, *, offset: int = 0) -> Any:
    """A scalar, or a `TensorSSA` of `lanes`. Loads that differ in `offset` share one register."""
    text, pointer = register_text(dtype, lanes), as_pointer(address)
    if offset:
        step = {"elem_type": "i8", "rawConstantIndices": f"array<i32: {offset}>"}
        pointer = current().pure("llvm.getelementptr", POINTER, pointer, **step)
    value = current().value("llvm.load", text, pointer, alignment="1")
    return scalar(value, dtype) if lanes is None else TensorSSA(value, VectorType(dtype, lanes))


def store(address: Any, value: Numeric | TensorSSA | Value) -> None:
    if not isinstance(value, Value):
        value = value.value if isinstance(value, TensorSSA) else value_of(value, type(value))
    current().operation("llvm.store", (), [value, as_pointer(address)], {"alignment": "1"})


def stream(address: Any, values: Value, alignment: int) -> None:
    """A non-temporal store. Other threads may not see it until this one has run a store fence."""
    attributes = {"alignment": str(alignment), "nontemporal": "unit"}
    current().operation("llvm.store", (), [values, as_pointer(address)], attributes)


def compare_and_swap(address: Any, expected: Numeric, new: Any) -> Any:
    """Atomically replace the integer `expected` at `address` with `new`; return what was there."""
    builder, dtype = current(), type(expected)
    text, operands = register_text(dtype), [value_of(each, dtype) for each in (expected, new)]
    orders = dict.fromkeys(("success_ordering", "failure_ordering"), _SEQUENTIALLY_CONSISTENT)
    result = f"!llvm.struct<({text}, i1)>"
    pair = builder.value("llvm.cmpxchg", result, as_pointer(address), *operands, **orders)
    return scalar(builder.value("llvm.extractvalue", text, pair, position="array<i64: 0>"), dtype)


def memory_fence() -> None:
    current().operation("llvm.fence", attributes={"ordering": _SEQUENTIALLY_CONSISTENT})


def stack(size: Any, alignment: int = 8) -> Any:
    """Allocate stack memory.

    With a run-time size, it is allocated again each time that this code runs.
    """
    if isinstance(size, Numeric):
        attributes = {"elem_type": "i8", "alignment": str(alignment)}
        return as_address(
            current().value("llvm.alloca", POINTER, value_of(size, Int64), **attributes)
        )
    return as_address(memory.allocate("i8", size, alignment))


def array(items: list[Any], dtype: DType) -> Any:
    """The address of a C array on the stack."""
    step = dtype.width // 8
    start = stack(max(len(items), 1) * step)
    for index, item in enumerate(items):
        store(start + index * step, dtype(item))
    return start


class Native:
    """The functions and data of one module. `own` names the functions that it defines itself."""

    def __init__(self) -> None:
        self.builder = current()
        self.own: set[str] = set()
        self.imports: set[str] = set()
        self._data: dict[bytes, str] = {}
        self._globals = 0
        self._buffers: dict[Function, Any] = {}

    @contextmanager
    def define(
        self, name: str, types: Sequence[str], result: str, function: Function, **attributes: str
    ) -> Iterator[list[Value]]:
        """Define a function. Yields its arguments, while the builder appends to its body."""
        self.own.add(name)
        signature = f"!llvm.func<{result} ({', '.join(types)})>"
        named = {"sym_name": attribute_of(name), "function_type": signature, **attributes}
        op = self.builder.operation("llvm.func", attributes=named, regions=1)
        with function_body(op, function, types) as arguments:
            yield arguments

    def define_in_assembly(self, name: str, parameters: int, text: str) -> None:
        naked = {"no_inline": "unit", "passthrough": '["naked"]'}
        with self.define(name, ["i64"] * parameters, "void", Function(is_kernel=False), **naked):
            assembly = {
                "asm_string": attribute_of(text.replace("$", "$$")),
                "constraints": '"~{memory}"',
                "has_side_effects": "unit",
            }
            self.builder.operation("llvm.inline_asm", attributes=assembly)
            self.builder.operation("llvm.unreachable")

    def _at_top(self, name: str, **attributes: Any) -> None:
        top = ir.InsertionPoint.at_block_begin(self.builder.module.body)
        self.builder.operation(name, attributes=attributes, regions=1, at=top)

    def _global(self, contents: bytes, **attributes: str) -> str:
        self._globals += 1
        name = f"data.{self._globals}"
        self._at_top(
            "llvm.mlir.global",
            sym_name=attribute_of(name),
            global_type=f"!llvm.array<{len(contents)} x i8>",
            linkage="#llvm.linkage<private>",
            alignment="16",
            value=ir.StringAttr.get(contents),
            **attributes,
        )
        return name

    def address_of(self, name: str) -> Any:
        return as_address(
            self.builder.pure("llvm.mlir.addressof", POINTER, global_name=f'@"{name}"')
        )

    def constant(self, contents: bytes) -> Any:
        if contents not in self._data:
            self._data[contents] = self._global(contents, constant="unit")
        return self.address_of(self._data[contents])

    def string(self, text: str) -> Any:
        return self.constant(text.encode(errors="replace") + b"\0")

    def variable(self, size: int, *, per_thread: bool = False) -> Any:
        """A function that gives the address of `size` new bytes, which start as zeros."""
        name = self._global(bytes(size), **({"thread_local_": "unit"} if per_thread else {}))
        return lambda: self.address_of(name)

    def call(
        self, name: str, *arguments: Any, fixed: int | None = None, result: str = "i32"
    ) -> Any:
        """Call a C function. Python ints are `int`s; arguments past `fixed` are variadic."""
        values = [value_of(each, type(as_numeric(each))) for each in arguments]
        types = [value.type for value in values[:fixed]] + ["..."] * (fixed is not None)
        signature = f"!llvm.func<{result} ({', '.join(types)})>"
        if name not in self.imports and name not in self.own:
            self.imports.add(name)
            self._at_top("llvm.func", sym_name=attribute_of(name), function_type=signature)
        attributes = call_attributes(name, values)
        if fixed is not None:
            attributes["var_callee_type"] = signature
        results = [] if result == "void" else [result]
        op = self.builder.operation("llvm.call", results, values, attributes)
        if not results:
            return None
        return scalar(Value(op.result, result, self.builder.scope), DTYPES[result])

    def call_at(self, address: Any, *words: Any) -> None:
        """Call a function of 64-bit words that returns nothing."""
        self.call_through(address, [value_of(word, Int64) for word in words], "void")

    def call_through(self, address: Any, arguments: Sequence[Value], result: str) -> list[Value]:
        """Call the function at `address`, and give its result if it has one."""
        operands, results = [as_pointer(address), *arguments], [result] * (result != "void")
        attributes = call_attributes("", operands)
        del attributes["callee"]
        op = self.builder.operation("llvm.call", results, operands, attributes)
        return self.builder.results_of(op, results)

    def format(self, buffer: Any, size: Any, message: str, *values: Any) -> Any:
        """Write `message` as snprintf does. Each field, as ``{}``, shows an integer or a `Text`."""
        texts = {index for index, value in enumerate(values) if isinstance(value, Text)}
        shown = [value.address if isinstance(value, Text) else Int64(value) for value in values]
        pattern = self.string(c_format(message, texts))
        return self.call("snprintf", buffer, Int64(size), pattern, *shown, fixed=3)

    def formatted(self, message: str, *values: Any) -> Any:
        """As `format`, into the function's own buffer, whose address it returns."""
        function = self.builder.scope.function
        if function not in self._buffers:
            self._buffers[function] = memory.allocate("i8", MESSAGE_BYTES, 8).ir
        buffer = as_address(Value(self._buffers[function], POINTER, self.builder.scope))
        self.format(buffer, MESSAGE_BYTES, message, *values)
        return buffer

    def set_error(self, kind: Any, message: Any) -> None:
        self.call("TVMFFIErrorSetRaisedFromCStr", kind, message, result="void")

    def leave(self, status: Any) -> None:
        """Return `status` from the function. This must end its block."""
        self.call(_LEAVE, Int32(status), result="void")

    def fail(self, error: type[CuteError] | str, message: str, *values: Any) -> None:
        """Raise `error` in the caller and return."""
        self.set_error(self.string(error_kind(error)), self.formatted(message, *values))
        self.leave(-1)

    def print(self, pattern: str, values: Sequence[Value]) -> None:
        """C's printf, of 64-bit words. Those that `pattern` shows as floats hold a double."""
        kinds = printed_types(pattern)
        shown = [scalar(v, Int64).bitcast(kind) for v, kind in zip(values, kinds, strict=True)]
        self.call("printf", self.string(pattern), *shown, fixed=1)
        self.call("fflush", Int64(0))

    def check(
        self, condition: Any, error: type[CuteError] | str, message: str, *values: Any
    ) -> None:
        if truth(condition) is not True:
            with unless(condition):
                self.fail(error, message, *values)


def lower_early_returns(module: Any) -> None:
    """Turn the calls that `leave` emitted into returns.

    `scf` has no early return, so this runs on the CFG.
    """
    for call in find_ops(module.operation, "llvm.call"):
        if "callee" in call.attributes and call.attributes["callee"].value == _LEAVE:
            terminator = call.block.operations[-1].operation
            ir.Operation.create(
                "llvm.return", operands=[*call.operands], ip=ir.InsertionPoint(terminator)
            )
            terminator.erase()
            call.erase()


def literal(text: object) -> str:
    """Escape `text` for use in a format string."""
    return str(text).replace("{", "{{").replace("}", "}}")


def c_format(message: str, texts: Container[int] = ()) -> str:
    """Convert `message` to a printf format.

    Its fields are 64-bit integers, except those listed in `texts`.
    """
    pattern, numbers = "", count()
    for text, field, specification, _ in Formatter().parse(message):
        pattern += text.replace("%", "%%")
        if field is not None:
            pattern += "%s" if next(numbers) in texts else f"%ll{specification or 'd'}"
    return pattern
