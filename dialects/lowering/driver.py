"""The pass that reads a function and builds its lowered form.

Each source value maps to a Python view: a `Value` for a builtin type, and an address, layout or
tensor for the `cute` dialect's types. Rules work on views, with the same algebra as the tracer. An
op that has no rule is cloned, with each view flattened into the builtin values that represent it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from mlir import ir

from cute.core.facts import Facts
from cute.dialects.ir.builder import Builder, Value, current
from cute.dialects.ir.context import line_of, new_context, parse_module
from cute.dialects.ir.control import arguments_of
from cute.dialects.ir.definitions import OPS
from cute.dialects.ir.limits import Budget
from cute.dialects.ir.settings import Settings
from cute.dialects.ir.types import from_text
from cute.dialects.lowering import scalarize, views
from cute.errors import CuteError, ToolchainError
from cute.isa.target import Target

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
ENDS_CHAIN = "cute.ends_chain"
"""The attribute of every `_MAX_CHAIN`th op in a chain of dependent integer arithmetic."""
_MAX_CHAIN = 128


def lowers(name: str) -> Callable[[_Rule], _Rule]:
    """Register the rule for an op. It gets the result's type, if any, then the rest by name."""

    def register(rule: _Rule) -> _Rule:
        RULES[name] = rule
        return rule

    return register


def _integers(array: Any) -> list[int]:
    """Read by index, as in `attributes_of`."""
    return [*map(array.__getitem__, range(len(array)))]


def named_arguments(op: Any, operands: list[Any]) -> dict[str, Any]:
    """The operands and attributes of a `cute` or `isa` op, by the names in its definition."""
    definition, attributes = OPS[op.name], op.attributes
    arguments = {name: attributes[name].value for name in definition.attributes}
    if len(operands) == len(definition.operands) == definition.required_operands:
        arguments.update(zip(definition.operands, operands, strict=True))
        return arguments
    remaining, spare = iter(operands), len(operands) - definition.required_operands
    sizes = _integers(attributes["operandSegmentSizes"]) if definition.has_segments else None
    for index, (name, kind) in enumerate(definition.operands.items()):
        count = sizes[index] if sizes else spare if kind[-1] in "?*" else 1
        group = [next(remaining) for _ in range(count)]
        arguments[name] = group if kind[-1] == "*" else next(iter(group), None)
    return arguments


def operands_of(op: Any) -> list[Value]:
    """The operands of an op that is being replaced in place, as values of the current scope."""
    builder = current()
    return [Value(each, builder.type_text(each), builder.scope) for each in op.operands]


def segments(op: Any, operands: list[Any]) -> list[list[Any]]:
    remaining = iter(operands)
    return [[next(remaining) for _ in range(size)] for size in op.attributes["operandSegmentSizes"]]


def operations(block: Any) -> Iterator[Any]:
    return (view.operation for view in block)


def attributes_of(op: Any) -> dict[str, Any]:
    """Read by index, as the bindings end an iteration with a C++ exception, which is slow."""
    attributes, found = op.attributes, {}
    for index in range(len(attributes)):
        name = attributes[index].name
        found[name] = attributes[name]
    return found


def find_ops(root: Any, prefix: str | tuple[str, ...]) -> list[Any]:
    """The ops inside `root` whose names start with `prefix`, in order."""
    found, advance = [], ir.WalkResult.ADVANCE

    def visit(op: Any) -> Any:
        if op.name.startswith(prefix):
            found.append(op)
        return advance

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def find_built(root: Any, prefix: str | tuple[str, ...]) -> list[Any]:
    """`find_ops` for the module being built.

    It skips the slow walk if no such op was ever created.
    """
    is_built = any(name.startswith(prefix) for name in current().built)
    return find_ops(root, prefix) if is_built else []


@contextmanager
def lowering(text: str, target: Target) -> Iterator[tuple[Any, Builder]]:
    """Parse a module, and build another from it. Errors name the line of the op being lowered."""
    with new_context():
        source, builder = parse_module(text), Builder(target, Budget.for_lowering())
        builder.location = source.operation.location
        builder.contracts = Settings.of(source).contract
        try:
            with builder.active():
                yield source, builder
        except CuteError as error:
            error.where = line_of(builder.location) or error.where
            raise
        except Exception as error:
            raise ToolchainError(
                f"cannot lower this module: {type(error).__name__}: {error}",
                fix="if its text was edited, make its types agree; else report this as a bug.",
                where=line_of(builder.location),
            ) from error


class Translator:
    """Lowers the ops of one function.

    `overrides` has handlers for ops that a target lowers itself.
    """

    def __init__(self, overrides: Mapping[str, Callable[[Any, list[Any]], Any]]) -> None:
        self.builder, self.overrides = current(), overrides
        self.views: dict[Any, Any] = {}
        self._chain_lengths: dict[Value, int] = {}
        self.text_of = self.builder.type_text

    def lowered_types(self, values: Iterable[Any]) -> list[str]:
        return [part for value in values for part in views.part_types(self.text_of(value))]

    def bind(self, values: Iterable[Any], parts: Iterable[Value]) -> None:
        remaining = iter(parts)
        for value in values:
            kind = from_text(self.text_of(value))
            self.views[value] = next(remaining) if kind is None else views.assemble(kind, remaining)

    def block(self, block: Any) -> None:
        for view in block:
            self.lower(view.operation)

    def lower(self, op: Any) -> None:
        name, self.builder.location = op.name, op.location
        operands = [*map(self.views.__getitem__, op.operands)]
        if name in self.overrides:
            view = self.overrides[name](op, operands)
        elif name in RULES:
            kinds = [from_text(text) or text for text in map(self.text_of, op.results)]
            view = RULES[name](*kinds, **named_arguments(op, operands))
        else:
            return self.copy(op, operands)
        if view is not None:
            self.views[op.result] = view
        return None

    def copy(self, op: Any, operands: list[Any]) -> None:
        builder, name, results = self.builder, op.name, list(op.results)
        types, parts, has_vectors = [*map(self.text_of, results)], [], False
        # Most ops have one result of a builtin type, which is its own view.
        is_plain = len(types) == 1 and types[0][0] != "!"
        types = types if is_plain else self.lowered_types(results)
        for view in operands:
            if type(view) is Value:
                parts.append(view)
                has_vectors = has_vectors or view.type[0] == "v"
            else:
                parts += views.parts_of(view)
        if has_vectors and (split := scalarize.scalarize_op(op, operands, types)) is not None:
            return self.bind(results, [split])
        attributes, regions = attributes_of(op), len(op.regions)
        if name.startswith("isa."):
            builder.check_instruction(name)
        new = builder.operation(name, types, parts, attributes, regions)
        for index in range(regions):
            self._copy_region(op.regions[index], new.regions[index], op.location)
        made = builder.results_of(new, types)
        if not is_plain:
            return self.bind(results, made)
        if name == "arith.constant" and types[0] in ("i1", "i32", "i64"):
            made[0].facts = Facts.exactly(int(attributes["value"].value))
        if types[0] in ("i32", "i64") and name.startswith("arith."):
            self._note_chain(new, made[0], parts)
        self.views[results[0]] = made[0]
        return None

    def _note_chain(self, op: Any, result: Value, operands: list[Value]) -> None:
        length = 1
        for each in operands:
            length = max(length, 1 + self._chain_lengths.get(each, 0))
        if length < _MAX_CHAIN:
            self._chain_lengths[result] = length
        else:
            op.attributes[ENDS_CHAIN] = self.builder.attribute("unit")
            self.builder.built.add(ENDS_CHAIN)

    def _copy_region(self, region: Any, target: Any, location: Any) -> None:
        builder = self.builder
        for block in region.blocks:
            types = self.lowered_types(block.arguments)
            copied = target.blocks.append(
                *map(builder.type, types), arg_locs=[location] * len(types)
            )
            with builder.entering(builder.inner_scope(copied)) as scope:
                self.bind(block.arguments, arguments_of(scope, types))
                self.block(block)
