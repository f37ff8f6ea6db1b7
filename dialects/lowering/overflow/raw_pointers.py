"""Computing an offset from a raw pointer in 64 bits, where the host cannot bound it.

A raw pointer has no size that says whether ``pointer + rows[i] * stride`` fits in an `Int32`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from mlir import ir

from cute.dialects.lowering.overflow.matchers import loop_of_index, op_of

_SUMS, _PRODUCTS = ("arith.addi", "arith.subi"), ("arith.muli", "arith.shli")
_ARITHMETIC = (*_SUMS, *_PRODUCTS, "arith.extsi", "arith.extui")
_SELECTING = ("arith.select", "arith.minsi", "arith.maxsi")
_HASHING = ("arith.div", "arith.rem", "arith.shr", "arith.and", "arith.xor")
_MAX_DEPTH = 8
_SIGNED_LESS = 2

_Operand = tuple[Any, int]
"""An op, and the index of one of its operands."""


class _Variable(NamedTuple):
    """What a branch or a loop passes on: its results and block arguments, and what sets them."""

    values: list[Any]
    assignments: list[_Operand]


def _is_hashed(value: Any) -> bool:
    """A value that may be a hash must keep wrapping."""
    return any(use.owner.name.startswith(_HASHING) for use in value.uses)


def _has_product(value: Any, depth: int = 0) -> bool:
    """Whether it is a product, or may be a sum or a selection of values that include one."""
    op = op_of(value)
    if op is None or str(value.type) != "i32" or depth > _MAX_DEPTH:
        return False
    if op.name in (*_SUMS, *_SELECTING):
        return any(_has_product(each, depth + 1) for each in list(op.operands)[-2:])
    return op.name in _PRODUCTS or _variable_of(value) is not None


def _is_shuffled_product(value: Any) -> bool:
    op = op_of(value)
    is_shuffle = op is not None and op.name == "isa.shuffle" and not _is_hashed(value)
    return is_shuffle and _variable_of(op.operands[0]) is None and _has_product(op.operands[0])


def _inputs(value: Any) -> list[Any]:
    """The integer operands to compute it again from, if any."""
    op = op_of(value)
    if op is None or op.name not in (*_ARITHMETIC, *_SELECTING) or _is_hashed(value):
        return []
    operands = list(op.operands)[-2:]
    if op.name == "arith.extui" and not _has_product(operands[0]):
        return []  # Counters that wrap, as in ``head - tail``, must keep wrapping.
    return operands if all(str(each.type) in ("i32", "i64") for each in operands) else []


def _variable_of(value: Any) -> _Variable | None:
    if (op := op_of(value)) is not None:
        from_end = ir.OpResult(value).result_number - len(op.results)
    else:
        op = value.owner.owner.operation
        from_end = ir.BlockArgument(value).arg_number - len(value.owner.arguments)
    if op.name not in ("scf.if", "scf.for", "scf.while") or loop_of_index(value):
        return None
    blocks = [region.blocks[0] for region in op.regions]
    terminators = [block.operations[len(block.operations) - 1] for block in blocks]
    if op.name == "scf.if":
        groups, setters = [op.results], terminators
    elif op.name == "scf.for":
        groups, setters = [op.results, blocks[0].arguments], [op, *terminators]
    elif value in list(blocks[0].arguments):
        groups, setters = [blocks[0].arguments], [op, terminators[1]]
    else:
        groups, setters = [op.results, blocks[1].arguments], terminators[:1]
    values = [list(group)[from_end] for group in groups]
    assignments = [(each, len(each.operands) + from_end) for each in setters]
    return None if any(map(_is_hashed, values)) else _Variable(values, assignments)


class _Widener:
    def __init__(self, operands: list[_Operand]) -> None:
        self._pending, self._i64 = operands, ir.IntegerType.get_signless(64)
        self._before_truncation: dict[Any, Any] = {}

    def run(self) -> None:
        while self._pending:
            op, index = self._pending.pop()
            with ir.InsertionPoint(op), op.location:
                op.operands[index] = self._recomputed(op, index)

    def _recomputed(self, op: Any, index: int) -> Any:
        wide: dict[Any, Any] = {}
        chain: list[Any] = []  # Iterative, as chains can be long.
        while (root := op.operands[index]) not in wide:
            value = chain[-1] if chain else root
            inputs = _inputs(value)
            if missing := [each for each in inputs if each not in wide]:
                chain.append(missing[0])
                continue
            if inputs:
                wide[value] = self._repeated(value, inputs, [wide[each] for each in inputs])
            elif value in self._before_truncation or value.type == self._i64:
                wide[value] = self._before_truncation.get(value, value)
            elif _is_shuffled_product(value):
                self._before_truncation[value] = self._shuffled(op_of(value))
            elif variable := _variable_of(value):
                self._widen(variable)  # Its users now see a truncation, which is visited next.
            else:
                wide[value] = self._create("arith.extsi", value)
            del chain[-1:]
        return wide[root]

    def _repeated(self, value: Any, inputs: list[Any], wide: list[Any]) -> Any:
        op = op_of(value)
        if op.name == "arith.extsi":
            return wide[0]
        if op.name == "arith.extui":
            # A Uint32 may hold a negative step. The sum is then right only if its terms are read as
            # signed. If that makes it negative, they must have been large instead.
            zero = self._create("arith.constant", value=0)
            less = {"predicate": ir.IntegerAttr.get(self._i64, _SIGNED_LESS)}
            i1 = ir.IntegerType.get_signless(1)
            is_negative = ir.Operation.create("arith.cmpi", [i1], [wide[0], zero], less).result
            large = self._create("arith.maxsi", self._as_unsigned(inputs[0]), value)
            return self._create("arith.select", is_negative, large, wide[0])
        if value.type == self._i64 and wide == inputs:
            return value
        return self._create(op.name, *list(op.operands)[:-2], *wide)

    def _shuffled(self, shuffle: Any) -> Any:
        """Its result in 64 bits. A second shuffle, right after it, moves the high word."""
        low, (given, *rest) = shuffle.result, shuffle.operands
        with ir.InsertionPoint.after(shuffle):
            zero, bits = (self._create("arith.constant", value=each) for each in (0, 32))
            whole = self._create("arith.addi", self._create("arith.extsi", given), zero)
            self._pending.append((op_of(whole), 0))
            shifted = self._create("arith.shrsi", whole, bits)
            word = ir.Operation.create("arith.trunci", [low.type], [shifted]).result
            attributes = {name: shuffle.attributes[name] for name in shuffle.attributes}
            high = ir.Operation.create(shuffle.name, [low.type], [word, *rest], attributes).result
            upper = self._create("arith.shli", self._create("arith.extsi", high), bits)
            return self._create("arith.ori", upper, self._create("arith.extui", low))

    def _as_unsigned(self, value: Any, depth: int = 0) -> Any:
        op = op_of(value)
        is_arithmetic = op is not None and op.name in (*_SUMS, *_PRODUCTS)
        if not is_arithmetic or _is_hashed(value) or depth > _MAX_DEPTH:
            return self._create("arith.extui", value)
        return self._create(op.name, *(self._as_unsigned(x, depth + 1) for x in op.operands))

    def _create(self, name: str, *operands: Any, **numbers: int) -> Any:
        attributes = {key: ir.IntegerAttr.get(self._i64, x) for key, x in numbers.items()}
        return ir.Operation.create(name, [self._i64], [*operands], attributes).result

    def _widen(self, variable: _Variable) -> None:
        """Keep it in 64 bits. Its other users get the low 32, as before."""
        for value in variable.values:
            if (op := op_of(value)) is None:
                position = ir.InsertionPoint.at_block_begin(value.owner)
            else:
                position = ir.InsertionPoint.after(op)
            low = ir.Operation.create("arith.trunci", [value.type], [value], ip=position)
            value.replace_all_uses_except(low.result, low.operation)
            value.set_type(self._i64)
            self._before_truncation[low.result] = value
        self._pending += variable.assignments


def widen_offsets(ops: Iterable[Any]) -> None:
    """Redo, in 64 bits, the sums, products and selections that give the last operand of each op."""
    _Widener([(op, len(op.operands) - 1) for op in ops]).run()
