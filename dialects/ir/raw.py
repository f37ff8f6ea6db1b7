"""Ops that users build themselves, with the functions of MLIR's upstream dialects.

MLIR's own values never reach a user, as one that outlived its block would abort the process.
Scalars cross as `Numeric`s, and any other value as a `Raw`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

from mlir import ir

from cute.core.numeric import DTYPES, Boolean, DType, Numeric, without_weak_type
from cute.core.swizzle import Static, Swizzle
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.packing import Handle
from cute.dialects.ir.types import BuiltinType, VectorType, from_text, register_text, text_of
from cute.dialects.ir.vectors import TensorSSA
from cute.errors import TraceError

GPU_ONLY = "cute.gpu_only"
"""Marks an op of a user's that the CPU cannot run, and that may make LLVM abort."""

IF_USED = "cute.if_used"
"""Marks a load that was emitted only to obtain its pointer. It is dropped if unused."""

_PORTABLE = ("arith.", "math.", "vector.", "llvm.")
_NOT_PORTABLE = ("llvm.inline_asm", "llvm.call", "llvm.fence")
_LLVM_SPACES = {AddressSpace.gmem: "<1>", AddressSpace.smem: "<3>"}


class _Builtin(Handle, holds=BuiltinType):
    __slots__ = ()


@dataclass(frozen=True, eq=False)
class Raw:
    """A vector, an LLVM pointer or a struct. `pointer` is what an LLVM pointer was made from."""

    held: Handle
    pointer: Pointer | None = None

    @classmethod
    def of(cls, value: Value, pointer: Pointer | None = None) -> Raw:
        return cls(_Builtin(value, BuiltinType(value.type)), pointer)

    @property
    def type(self) -> Any:
        return current().type(self.held.value.type)

    def ir_value(self) -> Raw:
        return self


@dataclass(frozen=True)
class RawOp(Static):
    """What calling an op's class returns. Calling its function returns the results alone."""

    results: tuple[Any, ...]

    @property
    def result(self) -> Any:
        return self.results[0]

    res = result


def upstream(name: str) -> ModuleType:
    return import_module(f"mlir.{name}")


def mlir_type(dtype: DType) -> Any:
    return current().type(register_text(dtype))


def llvm_pointer(pointer: Pointer) -> Raw:
    """The pointer's address as an LLVM pointer, without its swizzle."""
    address, text = pointer.toint(), f"!llvm.ptr{_LLVM_SPACES.get(pointer.memspace, '')}"
    return Raw.of(current().pure("llvm.inttoptr", text, value_of(address, type(address))), pointer)


def loaded_from(x: Numeric) -> Pointer | None:
    """The pointer that `x` was read through, if it is the very value that was read."""
    op: Any = None if x.is_constant else current().use(x.value).owner
    if getattr(getattr(op, "operation", None), "name", None) != "cute.load":
        return None
    address, op.attributes[IF_USED] = op.operands[0], ir.UnitAttr.get()
    return Pointer(Value(address, text := str(address.type), x.value.scope), from_text(text))


def is_from_integer(pointer: Pointer) -> bool:
    return bool(made_by(current().use(pointer.value), "cute.int_to_ptr"))


def made_by(value: Any, name: str) -> list[Any]:
    """The operands of the op that gave `value`, if it has that name."""
    op = getattr(value.owner, "operation", None)
    return list(op.operands) if getattr(op, "name", None) == name else []  # type: ignore[union-attr]


def swizzle_behind(pointer: Pointer) -> Swizzle | None:
    """The swizzle of `p`, if `pointer` was made from ``p.toint() ^ bits``."""
    for address in made_by(current().use(pointer.value), "cute.int_to_ptr"):
        for side in made_by(address, "arith.xori"):
            for source in made_by(side, "cute.ptr_to_int"):
                swizzle: Swizzle | None = from_text(str(source.type)).swizzle
                return swizzle
    return None


def to_value(x: Numeric | TensorSSA | Raw) -> Value:
    if isinstance(x, Numeric):
        return value_of(x, type(x))
    return x.held.value if isinstance(x, Raw) else x.value


def from_value(value: Value) -> Numeric | Raw:
    """An integer has no sign in MLIR, and is taken to be signed."""
    dtype = Boolean if value.type == "i1" else DTYPES.get(value.type)
    return as_result(scalar(value, dtype)) if dtype else Raw.of(value)


def as_result(x: Numeric) -> Numeric:
    """Mark a scalar as one that MLIR's own API would have given as an `ir.Value`."""
    x.is_raw = True  # type: ignore[attr-defined]
    return x


def is_result(x: Numeric) -> bool:
    return hasattr(x, "is_raw")


def for_mlir(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [for_mlir(each) for each in x]
    if isinstance(x, VectorType):
        return current().type(text_of(x))
    if isinstance(x, RawOp | Pointer):
        x = x.result if isinstance(x, RawOp) else llvm_pointer(x)
    if isinstance(x, Numeric | TensorSSA):
        x = without_weak_type(x)
    return current().use(to_value(x)) if isinstance(x, Numeric | TensorSSA | Raw) else x


def _from_mlir(x: Any) -> Any:
    if isinstance(x, ir.Value):
        return from_value(Value(x, str(x.type), current().scope))
    if isinstance(x, ir.OpView | ir.Operation):
        return RawOp(tuple(map(_from_mlir, x.results)))
    return [*map(_from_mlir, x)] if isinstance(x, ir.OpResultList | list) else x


def _admit(op: Any) -> None:
    if op.regions or op.name.endswith((".yield", ".return")):
        raise TraceError(
            f"`{op.name}` is control flow, which cannot be built op by op",
            fix="write an `if` or a loop in a @cute.jit function.",
        )
    try:
        op.verify()
    except ir.MLIRError as error:
        problems = "; ".join(each.message for each in error.error_diagnostics)
        raise TraceError(problems, fix=f"see MLIR's documentation of `{op.name}`.") from None
    # A pointer into tensor memory is only ever an operand, which the CPU can take as a number.
    types = (str(each.type) for each in (*op.operands, *op.results))
    has_pointer = any("ptr" in each and each != "!llvm.ptr<6>" for each in types)
    if has_pointer or not op.name.startswith(_PORTABLE) or op.name.startswith(_NOT_PORTABLE):
        current().check_in_kernel(f"`{op.name}`")
        op.attributes[GPU_ONLY] = ir.UnitAttr.get()


def build(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function or class of an upstream op, at the user's line, and verify the op."""
    builder = current()
    given, named = for_mlir(args), {name: for_mlir(each) for name, each in kwargs.items()}
    start = builder.operation("llvm.mlir.undef", ["i1"])
    with builder.here():
        made = function(*given, **named)
    new: list[Any] = []
    while (op := builder.scope.block.operations[-1 - len(new)].operation) != start:
        new.append(op)
    start.erase()
    try:
        for op in new:
            _admit(op)
    except TraceError:
        for op in new:
            op.erase()
        raise
    return _from_mlir(made)
