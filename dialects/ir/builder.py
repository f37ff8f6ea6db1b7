"""The builder: where ops go, at which source line, and which values they may use.

MLIR aborts the process on a value from another module, or one that was erased. So every value
remembers its scope, and the builder refuses one that is not in scope.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from types import CellType, CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

from mlir import ir

from cute.core.facts import Facts
from cute.core.numeric import DType, Float32, Int64, RunTime
from cute.core.swizzle import Static
from cute.dialects.ir.context import load_tile_dialect, location_of
from cute.dialects.ir.definitions import OPS
from cute.dialects.ir.limits import Budget
from cute.errors import CuteError, SourceLine, TraceError, user_frame
from cute.isa.instructions import INSTRUCTIONS
from cute.isa.target import Target

_ANYTHING = Int64.limits
_create, _identity_of = ir.Operation.create, attrgetter("identity")


@dataclass(eq=False)
class Function:
    """A host function or a kernel that is being built. A kernel knows its launch configuration."""

    is_kernel: bool
    reaches_tensors: bool = True
    """False for host code whose tensors are on a GPU."""
    block: tuple[int | None, ...] = (None, None, None)
    cluster: tuple[int, ...] | None = None
    shared_bytes: int = 0
    static_bytes: int = 0
    """The part of `shared_bytes` that a launch's `smem` does not count."""
    entry: Any = None
    default_float: DType = Float32
    check_access: Callable[[Any, int], None] | None = None
    """In host code, it is given the address and the size in bytes of each load and store."""


@dataclass(eq=False)
class Scope:
    """One block of a function. `one_lane` says that at most one lane of a warp is in it."""

    function: Function
    block: Any
    parent: Scope | None = None
    one_lane: bool = False
    depth: int = 0
    is_open: bool = False
    pure_results: dict[object, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Loop:
    """A loop that is being traced. One with constant bounds can still be unrolled instead."""

    depth: int
    can_unroll: bool
    output: list[Callable[[], None]] = field(default_factory=list)
    """The `print` calls in this trace of the body, which may yet be discarded."""
    inner_carried_types: dict[Any, Any] = field(default_factory=dict)
    """The types that inner loops were found to carry, so that the next trace starts from them."""
    visits: Counter[Any] = field(default_factory=Counter)


class Skipped(NamedTuple):
    """A variable that has a value on every path but those that have jumped."""

    cell: CellType
    name: str
    by_return: bool
    where: SourceLine | None


class Unroll(BaseException):
    """Abandons the trace of `loop`, which is then unrolled. User code must not catch it."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop


class Value(RunTime):
    """An SSA value of the type that prints as `type`.

    `loops` holds the loops whose unrolling would make it a constant, or None if none would.
    `lane` is "distinct" for a number that differs in each lane of a warp, and "one" for a
    condition that holds in at most one.
    """

    __slots__ = ("facts", "identity", "ir", "lane", "loops", "scope", "type")

    def __init__(self, value: Any, type: str, scope: Scope) -> None:
        self.ir, self.type, self.scope = value, type, scope
        self.facts, self.identity = _ANYTHING, object()
        self.loops: frozenset[Loop] | None = None
        self.lane: str | None = None

    @property
    def lanes(self) -> int | None:
        """The length of a vector; None for anything else."""
        return int(self.type[7 : self.type.index("x")]) if self.type[0] == "v" else None

    @property
    def element(self) -> str:
        return self.type[self.type.index("x") + 1 : -1] if self.type[0] == "v" else self.type

    @property
    def is_traced(self) -> bool:
        return is_building() and current().is_tracing

    def __deepcopy__(self, memo: object) -> Value:
        return self

    def with_facts(self, facts: Facts) -> Value:
        clone = object.__new__(Value)
        clone.ir, clone.type, clone.scope = self.ir, self.type, self.scope
        clone.facts, clone.identity, clone.loops = facts, self.identity, self.loops
        clone.lane = self.lane
        return clone

    def apply(self, operator: str, dtype: DType, *operands: Any) -> Value:
        return arithmetic.apply(operator, dtype, *operands)

    def convert(self, source: DType, target: DType) -> Value:
        return arithmetic.convert(self, source, target)

    def reinterpret(self, source: DType, target: DType) -> Value:
        return arithmetic.reinterpret(self, target)

    def require(self, error: type[CuteError], message: str, values: tuple[Any, ...]) -> None:
        arithmetic.require(self, error, message, values)

    def needed_at_compile_time(self) -> None:
        if self.loops and is_building():
            outermost = min(self.loops, key=lambda loop: loop.depth)
            if outermost.can_unroll and outermost in current().loops:
                raise Unroll(outermost)


def loops_of(values: Sequence[Value]) -> frozenset[Loop] | None:
    """The `Value.loops` of a value that is computed from `values` alone."""
    loops: frozenset[Loop] = frozenset()
    for value in values:
        if value.loops is None:
            return None
        loops |= value.loops
    return loops


class Builder(Static):
    """Builds one module for `target`. Ops take `location`, or else the user's current line."""

    def __init__(self, target: Target, budget: Budget | None = None, location: Any = None) -> None:
        self.target, self.budget = target, budget or Budget()
        self.location = location
        self.entry_frame: FrameType | None = None
        """The frames that this one has called are those of the traced program."""
        self.contracts = True
        """False for a module that is compiled with ``ContractFMA(False)``."""
        self.is_repeatable = True
        """False once the trace has asked about the machine, or has warned."""
        self.loops: list[Loop] = []
        self.undefined_variables: dict[str, str] = {}
        """Why each variable that control flow left without a value has none."""
        self.skipped: list[Skipped] = []
        self.escaped: Exception | None = None
        """An exception that has left a run-time branch or loop. Tracing must stop after it."""
        self.failed_loops: Counter[object] = Counter()
        """How often each loop of the source has raised an error although it was unrolled."""
        self.copies: dict[int, tuple[Any, list[Any]]] = {}
        """By id, each copy that merging made, with the objects that it replaces."""
        self.final_checks: list[Callable[[], None]] = []
        """Checks on Python's state, to make at the end of each block."""
        self.exit_checks: dict[int, Callable[[], None]] = {}
        """Slower checks, by the id of their object, which are made once at the end of the trace."""
        self.built: set[str] = set()
        """The names of the ops and attributes so far. What is not here need not be searched for."""
        self.result_types: set[tuple[str, str]] = set()
        """The name of each op so far that has results, with the type of its first."""
        self.tile_attributes: dict[str, str] = {}
        """Attributes that each new op of the `tile` dialect gets."""
        self._types: dict[str, Any] = {}
        self._texts: dict[Any, str] = {}
        self._attributes: dict[str, Any] = {}
        self._locations: dict[tuple[int, int], tuple[Any, CodeType]] = {}
        self.module = ir.Module.create(self.here())
        self.scope = Scope(Function(is_kernel=False), self.module.body)

    @property
    def is_tracing(self) -> bool:
        """Whether it builds a user's function, and not what lowering makes of one."""
        return self.entry_frame is not None

    @property
    def is_tracing_host_code(self) -> bool:
        return self.is_tracing and not self.scope.function.is_kernel

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _active.builder = _active.builder, self
        try:
            with self.entering(self.scope):
                yield
        finally:
            _active.builder = outer

    @contextmanager
    def entering(self, scope: Scope) -> Iterator[Scope]:
        """Append to `scope`. Its values can be used until the `with` ends."""
        outer, self.scope, scope.is_open = self.scope, scope, True
        try:
            with ir.InsertionPoint(scope.block):
                yield scope
            for check in self.final_checks:
                check()
        finally:
            self.scope, scope.is_open = outer, False

    def inner_scope(self, block: Any, *, one_lane: bool = False) -> Scope:
        outer = self.scope
        self.budget.check_nesting(outer.depth + 1)
        return Scope(outer.function, block, outer, one_lane or outer.one_lane, outer.depth + 1)

    def type(self, text: str) -> Any:
        if (found := self._types.get(text)) is None:
            found = self._types[text] = ir.Type.parse(text)
        return found

    def type_text(self, value: Any) -> str:
        """The text of the type of one of MLIR's values."""
        if (text := self._texts.get(kind := value.type)) is None:
            text = self._texts[kind] = str(kind)
        return text

    def has_type_with(self, element: str) -> bool:
        """If not, the module need not be searched for one."""
        return any(element in text for text in self._types)

    def attribute(self, text: str) -> Any:
        if (found := self._attributes.get(text)) is None:
            found = self._attributes[text] = ir.Attribute.parse(text)
        return found

    def here(self) -> Any:
        if self.location is not None:
            return self.location
        if (frame := user_frame(also="cute.kernels.")) is None:
            return ir.Location.unknown()
        code, instruction = frame.f_code, frame.f_lasti
        key = (id(code), instruction)  # A hash of the code would take as long as it is.
        if (found := self._locations.get(key)) is None:
            found = self._locations[key] = (location_of(SourceLine.at(code, instruction)), code)
        return found[0]

    def is_in_scope(self, value: Value) -> bool:
        return value.scope.is_open and value.scope.function is self.scope.function

    def use(self, value: Value) -> Any:
        if not self.is_in_scope(value):
            _refuse_out_of_scope(value, self.scope.function)
        return value.ir

    def operation(
        self,
        name: str,
        results: Sequence[str] = (),
        operands: Sequence[Value] = (),
        attributes: dict[str, Any] | None = None,
        regions: int = 0,
        at: Any = None,
    ) -> Any:
        """Create any op. An attribute is an `ir.Attribute`, or the text of one."""
        # This is the compiler's innermost function, so it makes few calls and no comprehensions.
        self.budget.spend_operation()
        self.built.add(name)
        function, types, given, converted = self.scope.function, [], [], None
        for text in results:
            types.append(self._types.get(text) or self.type(text))
        if results:
            self.result_types.add((name, results[0]))
        for value in operands:
            if not value.scope.is_open or value.scope.function is not function:
                _refuse_out_of_scope(value, function)
            given.append(value.ir)
        if attributes:
            self.built.update(attributes)
            converted = {}
            for key, each in attributes.items():
                converted[key] = self.attribute(each) if isinstance(each, str) else each
        location = self.here() if self.location is None else self.location
        return _create(name, types, given, converted, None, regions, location, at)

    def results_of(self, op: Any, types: Sequence[str]) -> list[Value]:
        if len(types) == 1:
            return [Value(op.result, types[0], self.scope)]
        return [Value(each, text, self.scope) for each, text in zip(op.results, types, strict=True)]

    def value(self, name: str, result: str, *operands: Value, **attributes: Any) -> Value:
        """Create an op with one result."""
        return Value(
            self.operation(name, (result,), operands, attributes).result, result, self.scope
        )

    def find_available(self, key: object) -> Value | None:
        """Look `key` up in the `pure_results` of this scope and the enclosing ones."""
        scope: Scope | None = self.scope
        while scope is not None:
            if found := scope.pure_results.get(key):
                return found
            scope = scope.parent
        return None

    def pure(self, name: str, result: str, *operands: Value, **attributes: Any) -> Value:
        """As `value`, for an op without effects: an equal op that dominates it is reused."""
        key = (name, result, *map(_identity_of, operands), *attributes.values())
        if found := self.find_available(key):
            return found
        op = self.operation(name, (result,), operands, attributes)
        made = self.scope.pure_results[key] = Value(op.result, result, self.scope)
        made.loops = None if name in OPS else loops_of(operands)
        return made

    def emit(
        self,
        name: str,
        result: str | None = None,
        /,
        *,
        may_reuse: Any = True,
        optional: Any = None,
        **arguments: Any,
    ) -> Any:
        """Create an op of one of our dialects, from its named operands and attributes.

        `optional` has the values of attributes that the op need not have.
        """
        if name.startswith("isa."):
            self.check_instruction(name)
            arguments = INSTRUCTIONS[name.removeprefix("isa.")].defaults | arguments
        elif name.startswith("tile."):
            load_tile_dialect()
        definition = OPS[name]
        operands, groups, attributes = [], [], {}
        for key in definition.operands:
            given = arguments.get(key)
            groups.append([] if given is None else given if isinstance(given, list) else [given])
            operands += groups[-1]
        for key in definition.attributes:
            attributes[key] = attribute_of(arguments[key])
        for key in optional or ():
            attributes[key] = attribute_of(optional[key])
        if self.tile_attributes and name.startswith("tile."):
            attributes |= {key: attribute_of(each) for key, each in self.tile_attributes.items()}
        if definition.has_segments:
            attributes["operandSegmentSizes"] = segment_sizes(groups)
        if result is None:
            return self.operation(name, (), operands, attributes)
        create = self.pure if definition.pure and may_reuse else self.value
        return create(name, result, *operands, **attributes)

    def check_instruction(self, op_name: str) -> None:
        name = op_name.removeprefix("isa.")
        self.check_in_kernel(f"`{name}`")
        self.target.check(f"`{name}`", INSTRUCTIONS[name].needs)

    def check_in_kernel(self, what: str) -> None:
        if not self.scope.function.is_kernel:
            raise TraceError(
                f"{what} exists only on the GPU, but this is host code",
                fix="move it into a @cute.kernel function, and launch that.",
            )

    def check_on_host(self, what: str) -> None:
        if self.scope.function.is_kernel:
            raise TraceError(
                f"{what} is for host code, but this is a kernel",
                fix="do it in the @cute.jit function that launches the kernel.",
            )


def attribute_of(value: bool | int | str) -> Any:
    if isinstance(value, str):
        return ir.StringAttr.get(value.encode(errors="replace").decode())
    return str(value).lower()


def segment_sizes(groups: Sequence[Sequence[Value]]) -> str:
    return f"array<i32: {', '.join(map(str, map(len, groups)))}>"


def call_attributes(name: str, operands: Sequence[Value]) -> dict[str, str]:
    """The attributes of an `llvm.call`, or of an `llvm.call_intrinsic` for an `llvm.` name."""
    target = {"intrin": f'"{name}"'} if name.startswith("llvm.") else {"callee": f'@"{name}"'}
    sizes = segment_sizes([operands, []])
    return {**target, "operandSegmentSizes": sizes, "op_bundle_sizes": "array<i32>"}


def _refuse_out_of_scope(value: Value, user: Function) -> NoReturn:
    if value.scope.function is user:
        raise TraceError(
            "a value is used outside the run-time branch or loop that computed it",
            fix="assign it to a variable or attribute that has a value before the `if` or loop.",
        )
    raise TraceError(
        "a run-time value of another function or an earlier compile is used here",
        fix="pass it as an argument; do not keep run-time values in globals or between calls.",
    )


class _Active(threading.local):
    builder: Builder | None = None


_active = _Active()


def is_building() -> bool:
    return _active.builder is not None


def note_machine_query() -> None:
    """Say that any trace in progress depends on this machine, and so must not be stored."""
    if is_building():
        current().is_repeatable = False


def count_step() -> None:
    """Count a branch or a loop iteration that Python has run at compile time."""
    if _active.builder is not None:
        _active.builder.budget.spend_step()


def current() -> Builder:
    if _active.builder is None:
        raise TraceError(
            "this emits code, but no function is being compiled",
            fix="call it inside a @cute.jit or @cute.kernel function.",
        )
    return _active.builder


# A value's operators are built with the builder, which makes values: the import must come last.
from cute.dialects.ir import arithmetic  # noqa: E402
