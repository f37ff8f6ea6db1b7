"""`score_mod` and `mask_mod` as expression graphs, which a kernel evaluates and differentiates.

A graph is plain data, so it can be an argument of a PyTorch operator and part of a cache's key.
"""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.core.numeric import Float
from cute.tile import Tile

Expression = tuple[tuple[Any, ...], ...]
"""Nodes that each follow their operands. The last is the result.

A node is ``("score",)``, ``("index", name)``, ``("constant", number)``, ``("load", array,
*operands)`` or ``(function, *operands)``, where an operand is the number of an earlier node.
"""


class Index(Enum):
    BATCH, HEAD, QUERY, KEY = "batch", "head", "query", "key"


_POSITIONS = {("index", Index.QUERY.value), ("index", Index.KEY.value)}


class Function(NamedTuple):
    """`partials` takes the result and the operands. It is None where the derivative is 0.

    The operands of a function that `needs_floats` are converted, and those of a `logical` one
    stay Booleans. Any other function gets integers unless one operand is a float.
    """

    arity: int
    compute: Callable[..., Any]
    partials: Callable[..., Sequence[Any]] | None = None
    needs_floats: bool = False
    logical: bool = False


def _of_float(compute: Callable[[Any], Any], derivative: Callable[[Any, Any], Any]) -> Function:
    return Function(1, compute, lambda y, x: [derivative(y, x)], needs_floats=True)


def _fast(function: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda x: function(x, fastmath=True)


def _divide(a: Any, b: Any) -> Any:
    return a / b if isinstance(b, Tile) else a * (1 / b)


def _shares(a: Any, b: Any) -> list[Any]:
    """The partial derivatives of a maximum, which a tie splits evenly, as in PyTorch."""
    first = tile.where(a == b, 0.5, tile.where(a > b, 1.0, 0.0))
    return [first, 1 - first]


def _power_partials(y: Any, a: Any, b: Any) -> list[Any]:
    return [b * a ** (b - 1), y * cute.log(a)]


FUNCTIONS: dict[str, Function] = {
    "add": Function(2, operator.add, lambda *_: [1.0, 1.0]),
    "sub": Function(2, operator.sub, lambda *_: [1.0, -1.0]),
    "mul": Function(2, operator.mul, lambda _, a, b: [b, a]),
    "truediv": Function(2, _divide, lambda y, _, b: [1 / b, -y / b], needs_floats=True),
    "floordiv": Function(2, operator.floordiv),
    "mod": Function(2, operator.mod, lambda _, a, b: [1.0, -(a // b)]),
    "pow": Function(2, operator.pow, _power_partials),
    "neg": Function(1, operator.neg, lambda *_: [-1.0]),
    "abs": Function(1, abs, lambda _, x: [2 * _shares(x, 0.0)[0] - 1]),
    "maximum": Function(2, tile.maximum, lambda _, a, b: _shares(a, b)),
    "minimum": Function(2, tile.minimum, lambda _, a, b: _shares(b, a)),
    "exp": _of_float(_fast(cute.exp), lambda y, _: y),
    "exp2": _of_float(_fast(cute.exp2), lambda y, _: y * math.log(2)),
    "log": _of_float(cute.log, lambda _, x: 1 / x),
    "log2": _of_float(cute.log2, lambda _, x: (1 / math.log(2)) / x),
    "log1p": _of_float(cute.log1p, lambda _, x: 1 / (1 + x)),
    "sqrt": _of_float(cute.sqrt, lambda y, _: 0.5 / y),
    "rsqrt": _of_float(cute.rsqrt, lambda y, x: -0.5 * y / x),
    "sin": _of_float(cute.sin, lambda _, x: cute.cos(x)),
    "cos": _of_float(cute.cos, lambda _, x: -cute.sin(x)),
    "tanh": _of_float(_fast(cute.tanh), lambda y, _: 1 - y * y),
    "sigmoid": _of_float(lambda x: 1 / (1 + cute.exp(-x)), lambda y, _: y * (1 - y)),
    "float": _of_float(lambda x: x, lambda *_: 1.0),
    "floor": Function(1, cute.floor),
    "ceil": Function(1, cute.ceil),
    "int": Function(1, lambda x: x.to(cute.Int32)),
    "long": Function(1, lambda x: x.to(cute.Int64)),
    "bool": Function(1, lambda x: x != 0),
    **{
        name: Function(2, getattr(operator, name))
        for name in ("lt", "le", "gt", "ge", "eq", "ne", "lshift", "rshift")
    },
    "and": Function(2, operator.and_, logical=True),
    "or": Function(2, operator.or_, logical=True),
    "xor": Function(2, operator.xor, logical=True),
    "invert": Function(1, lambda x: x ^ True if x.dtype is cute.Boolean else ~x, logical=True),
}


def serialized(expression: Sequence[Sequence[Any]]) -> str:
    return json.dumps(expression)


def parsed(text: str | None) -> Expression | None:
    return None if text is None else tuple(map(tuple, json.loads(text)))


def lookup(array: int, indices: Sequence[Index | None]) -> Expression:
    """The expression that reads one array. A mode whose index is None is broadcast."""
    nodes = (("constant", 0) if x is None else ("index", x.value) for x in indices)
    return (*nodes, ("load", array, *range(len(indices))))


def operands_of(node: Sequence[Any]) -> Sequence[int]:
    return {"load": node[2:], "constant": (), "index": ()}.get(node[0], node[1:])


def conjunction(a: Expression | None, b: Expression | None) -> Expression | None:
    if not (a and b):
        return a or b
    moved = (
        (*node[: len(node) - len(operands_of(node))], *(len(a) + x for x in operands_of(node)))
        for node in b
    )
    count = len(a) + len(b)
    return (*a, *moved, ("bool", len(a) - 1), ("bool", count - 1), ("and", count, count + 1))


def depends_on(expression: Expression, index: Index) -> bool:
    return ("index", index.value) in expression


def has_gather(expression: Expression) -> bool:
    """Whether it may read an element for each score: at both positions, or at a computed index."""
    loads = ({expression[at] for at in node[2:]} for node in expression if node[0] == "load")
    return any(
        _POSITIONS.issubset(indices) or any(x[0] not in ("index", "constant") for x in indices)
        for indices in loads
    )


def indexed_modes(expression: Expression) -> list[tuple[int, int, Index]]:
    """Each array and mode that is read at one of the four indices as it stands."""
    return [
        (node[1], mode, Index(expression[operand][1]))
        for node in expression
        if node[0] == "load"
        for mode, operand in enumerate(node[2:])
        if expression[operand][0] == "index"
    ]


def _is_float(x: Any) -> bool:
    return issubclass(x.dtype, Float)


def as_condition(x: Any) -> Any:
    return x if x.dtype is cute.Boolean else x != 0


def _widened(x: Any) -> Any:
    """Every value is a `Boolean`, an `Int32`, an `Int64` or a `Float32`."""
    if x.dtype is cute.Boolean:
        return x
    if _is_float(x):
        return x.to(cute.Float32)
    return x.to(cute.Int32 if x.dtype.limits.within(cute.Int32.limits) else cute.Int64)


def _constant(x: float) -> Any:
    if isinstance(x, float):
        return cute.Float32(x)
    return (cute.Boolean if isinstance(x, bool) else cute.Int32 if abs(x) < 2**31 else cute.Int64)(
        x
    )


def _promoted(operands: Sequence[Any], *, needs_floats: bool, logical: bool) -> list[Any]:
    if needs_floats or any(map(_is_float, operands)):
        return [x.to(cute.Float32) for x in operands]
    if logical and all(x.dtype is cute.Boolean for x in operands):
        return list(operands)
    return [x.to(cute.Int32) if x.dtype is cute.Boolean else x for x in operands]


def _apply(name: str, operands: list[Any], tangents: list[Any]) -> tuple[Any, Any]:
    """A function's value and tangent. A tangent is None if it is 0."""
    is_constant = all(x is None for x in tangents)
    if name == "where":
        condition = as_condition(operands[0])
        value = tile.where(condition, *_promoted(operands[1:], needs_floats=False, logical=True))
        sides = (0.0 if x is None else x for x in tangents[1:])
        return value, None if is_constant else tile.where(condition, *sides)
    function = FUNCTIONS[name]
    operands = _promoted(operands, needs_floats=function.needs_floats, logical=function.logical)
    value = function.compute(*operands)
    if is_constant or not function.partials:
        return value, None
    pairs = zip(function.partials(value, *operands), tangents, strict=True)
    first, *others = (partial * tangent for partial, tangent in pairs if tangent is not None)
    return value, sum(others, first)


def _load(pairs: Any, array: cute.Tensor, indices: list[Any]) -> Any:
    """A negative index counts from the end."""
    wrapped = [
        x if isinstance(x, Index) else tile.where(x < 0, x + extent, x)
        for x, extent in zip(indices, array.shape, strict=True)
    ]
    return _widened(pairs.load(array, wrapped))


def evaluate(
    expression: Expression,
    pairs: Any,
    arrays: Sequence[cute.Tensor],
    scores: Any = None,
    slope: Any = None,
) -> tuple[Any, Any]:
    """The expression for the tile of `scoring.Pairs`, and `slope` times its derivative by `scores`.

    None stands for a slope of 1. The compiler removes a derivative that is not used.
    """
    pairs = pairs._replace(splits_positions=not has_gather(expression))
    values: list[Any] = []
    tangents: list[Any] = []
    for node in expression:
        name, operands, tangent = node[0], operands_of(node), None
        if name == "score":
            value, tangent = scores, 1.0 if slope is None else slope
        elif name == "index":
            value = pairs.value_of(Index(node[1]))
        elif name == "constant":
            value = _constant(node[1])
        elif name == "load":
            given = ((expression[at], values[at]) for at in operands)
            indices = [Index(x[1]) if x[0] == "index" else value for x, value in given]
            value = _load(pairs, arrays[node[1]], indices)
        elif name == "sub" and {expression[at] for at in operands} == _POSITIONS:
            value = pairs.difference(*(Index(expression[at][1]) for at in operands))
        else:
            value, tangent = _apply(name, *([x[at] for at in operands] for x in (values, tangents)))
        values.append(value)
        tangents.append(tangent)
    if scores is None:
        return value, None
    value = value.to(cute.Float32)
    value = value if isinstance(value, Tile) else tile.full(scores.shape, value)
    is_one = isinstance(tangent, float) and tangent == 1
    return value.broadcast_to(scores.shape), None if is_one else 0.0 if tangent is None else tangent
