"""FMA contraction: deciding which multiplies are fused with the add that follows them.

A product is fused only if its one use is an add or a subtract, so that nothing can see it both
rounded and unrounded. The decision is written into the module as explicit FMAs, before it goes to
any target. All other multiplies and adds then round, on a GPU and on the CPU alike.
"""

from __future__ import annotations

from typing import Any

from mlir import ir

from cute.dialects.ir.arithmetic import CONTRACTIBLE
from cute.dialects.ir.builder import attribute_of, current
from cute.dialects.lowering.driver import find_built

_LANE_READERS = ("vector.extract", "vector.to_elements")
_FLOAT_TILES = ('"f16"', '"bf16"', '"f32"', '"tf32"', '"f64"')


def contract(root: Any) -> None:
    """Fuse the products inside `root` that may be fused. No op is left marked as contractible."""
    mark, no_mark = map(current().attribute, (CONTRACTIBLE, "#arith.fastmath<none>"))
    ops = find_built(root, ("arith.mulf", "tile.pointwise"))
    for op in [each for each in ops if _function_of(each) in (None, "mul")]:
        if op.name == "tile.pointwise":
            if any(element in str(op.result.type) for element in _FLOAT_TILES):
                _contract_tile(op)
        elif op.attributes["fastmath"] == mark:
            op.attributes["fastmath"] = no_mark
            _contract_thread_value(op)


def _uses(value: Any) -> list[tuple[Any, int]]:
    """Each op that takes `value`, and as which operand. Tracing leaves unused vectors behind."""
    found = ((use.owner.operation, use.operand_number) for use in value.uses)
    return [(op, at) for op, at in found if op.name != "vector.from_elements" or _uses(op.result)]


def _only_use(multiply: Any, value: Any) -> tuple[Any, int] | None:
    """The one use of `value`, unless it is in a loop that `multiply` is outside of."""
    if len(uses := _uses(value)) != 1:
        return None
    around, outer = uses[0][0].parent, multiply.parent
    while around != outer and around.name == "scf.if":
        around = around.parent
    return uses[0] if around == outer else None


def _is_commuted(multiply: Any, other: Any) -> bool:
    """Whether `other` is the same product with its factors swapped. Both must round alike."""
    defining_op = getattr(other.owner, "operation", None)
    return (
        defining_op is not None
        and defining_op.name == multiply.name
        and _function_of(defining_op) == _function_of(multiply)
        and list(defining_op.operands) == list(multiply.operands)[::-1]
    )


def _function_of(op: Any) -> str | None:
    return op.attributes["function"].value if "function" in op.attributes else None


def _create(before: Any, name: str, kind: Any, *operands: Any, **attributes: Any) -> Any:
    point = ir.InsertionPoint(before)
    op = ir.Operation.create(name, [kind], [*operands], attributes, loc=before.location, ip=point)
    return op.result


def _replace(op: Any, value: Any) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def _contract_thread_value(multiply: Any) -> None:
    """A vector that is only read by element is treated as that many separate products."""
    readers = [op for op, _ in _uses(multiply.result)]
    if readers and all(op.name in _LANE_READERS for op in readers):
        lanes: dict[int, list[Any]] = {}
        for op in readers:
            first = op.attributes["static_position"][0] if op.name == "vector.extract" else 0
            for lane, value in enumerate(op.results, int(first)):
                lanes.setdefault(lane, []).extend([value] * len(_uses(value)))
        for lane, values in lanes.items():
            if len(values) == 1:
                _fuse(multiply, values[0], lane)
    elif _fuse(multiply, multiply.result) and not any(True for _ in multiply.result.uses):
        multiply.erase()


def _fuse(multiply: Any, value: Any, lane: int | None = None) -> bool:
    """Make an FMA of the add that uses `value`, which is `multiply` or one lane of it."""
    use = _only_use(multiply, value)
    if use is None or use[0].name not in ("arith.addf", "arith.subf"):
        return False
    (add, at), kind = use, value.type
    (a, b), c = multiply.operands, add.operands[1 - at]
    if _is_commuted(multiply, c):
        return False
    if lane is not None:
        position = current().attribute(f"array<i64: {lane}>")
        a, b = (_create(add, "vector.extract", kind, x, static_position=position) for x in (a, b))
    if add.name == "arith.subf" and at == 0:
        c = _create(add, "arith.negf", kind, c)
    elif add.name == "arith.subf":
        a = _create(add, "arith.negf", kind, a)
    _replace(add, _create(add, "llvm.intr.fma", kind, a, b, c))
    return True


def _contract_tile(multiply: Any) -> None:
    if (use := _only_use(multiply, multiply.result)) is None:
        return
    user, at = use
    if user.name == "tile.pointwise" and _function_of(user) in ("add", "sub"):
        if _is_commuted(multiply, addend := user.operands[1 - at]):
            return
        attributes = {name: user.attributes[name] for name in user.attributes} | {
            "function": attribute_of("fma" if _function_of(user) == "add" else ("fms", "fnma")[at]),
            "operandSegmentSizes": current().attribute("array<i32: 1, 1, 1>"),
        }
        operands = (*multiply.operands, addend)
        _replace(user, _create(user, user.name, user.result.type, *operands, **attributes))
        multiply.erase()
    elif _is_only_summed(multiply, multiply.result):
        # Which adds a sum consists of is known only once the tile has a register layout.
        multiply.attributes["function"] = attribute_of("contractible_mul")


def _is_only_summed(multiply: Any, value: Any) -> bool:
    if (use := _only_use(multiply, value)) is None:
        return False
    if (user := use[0]).name in ("tile.reshape", "tile.transpose"):
        return _is_only_summed(multiply, user.result)
    return user.name == "tile.reduce" and _function_of(user) == "add"
