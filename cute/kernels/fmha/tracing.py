"""Tracing a `score_mod` or a `mask_mod`, as it is written for FlexAttention, into an expression."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np

import cute
from cute.kernels.fmha.expressions import FUNCTIONS, Index, operands_of, serialized
from cute.runtime import dlpack

MAX_ARRAYS = 6
_BINARY = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
_OTHER_OPERATORS = ["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"]
_SYNONYMS = {
    "absf": "abs",
    "bitwise_and": "and",
    "bitwise_not": "invert",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "clip": "clamp",
    "div": "truediv",
    "floor_divide": "floordiv",
    "max": "maximum",
    "min": "minimum",
    "remainder": "mod",
    "select": "where",
    "true_divide": "truediv",
}
"""Other names that PyTorch or `cute.math` has for a function."""


def _refuse(problem: str, fix: str) -> NoReturn:
    raise cute.TraceError(f"a `score_mod` or `mask_mod` {problem}", fix=fix)


def _clamp(x: Symbol, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else x.graph.call("where", x < min, min, x)
    return x if max is None else x.graph.call("where", x > max, max, x)


def _converted(x: Symbol, dtype: Any) -> Any:
    name = str(dtype).lower()
    kinds = {"float": "float", "bool": "bool", "int64": "long", "int": "int"}
    kind = next((kind for part, kind in kinds.items() if part in name), None)
    return x.graph.call(kind or f"to({name})", x)


_COMPOSITES: dict[str, Callable[..., Any]] = {
    "clamp": _clamp,
    "logical_and": lambda a, b: a.bool() & b.bool(),
    "logical_not": lambda x: ~x.bool(),
    "logical_or": lambda a, b: a.bool() | b.bool(),
    "new_ones": lambda x, _, dtype=float: x.graph.symbol(1).to(dtype),
    "new_zeros": lambda x, _, dtype=float: x.graph.symbol(0).to(dtype),
    "relu": lambda x: x.graph.call("where", x > 0, x, 0),
    "square": lambda x: x * x,
    "to": _converted,
}
_KNOWN = {*FUNCTIONS, *_COMPOSITES, *_SYNONYMS} - {"select"}


class Graph:
    """The nodes of one function. `arrays` has the arrays that it reads, and may be shared."""

    def __init__(self, arrays: list[Any]) -> None:
        self.arrays, self._nodes = arrays, list[tuple[Any, ...]]()

    def add(self, *node: Any) -> Symbol:
        self._nodes.append(node)
        return Symbol(self, len(self._nodes) - 1)

    def symbol(self, x: Any) -> Symbol:
        if isinstance(x, Symbol) and x.graph is self:
            return x
        if isinstance(x := x.item() if isinstance(x, np.generic) else x, int | float):
            return self.add("constant", x)
        if dlpack.is_array(x) and x.ndim == 0:
            return self.add("load", self._number_of(x), self.symbol(0).number)
        _refuse(
            f"computes with {x!r:.80}",
            "use its arguments, Python numbers, and single elements of tensors, as in `slopes[h]`.",
        )

    def _number_of(self, array: Any) -> int:
        if not any(array is each for each in self.arrays):
            if len(self.arrays) == MAX_ARRAYS:
                _refuse(f"reads more than {MAX_ARRAYS} tensors", "stack some of them into one.")
            self.arrays.append(array)
        return next(at for at, each in enumerate(self.arrays) if each is array)

    def element(self, array: Any, key: Any) -> Any:
        """``array[key]``. With too few indices, the rest may follow, as in ``x[b][i]``."""
        key = key if isinstance(key, tuple) else (key,)
        if len(key) < array.ndim:
            return _Part(self, array, key)
        if len(key) > array.ndim:
            _refuse(
                f"gives {len(key)} indices to a tensor of {tuple(array.shape)}",
                "give one integer for each axis.",
            )
        return self.add("load", self._number_of(array), *(self.symbol(x).number for x in key))

    def call(self, name: str, *operands: Any, **options: Any) -> Any:
        name = _SYNONYMS.get(name, name)
        if name in _COMPOSITES:
            is_logical = name.startswith("logical")
            rest = map(self.symbol, operands[1:]) if is_logical else operands[1:]
            return _COMPOSITES[name](self.symbol(operands[0]), *rest, **options)
        if name == "truediv" and options.get("rounding_mode") == "floor":
            name, options = "floordiv", {}
        if name == "pow" and type(operands[-1]) is int and operands[-1] == 2:
            return self.call("square", operands[0])
        arity = 3 if name == "where" else FUNCTIONS[name].arity if name in FUNCTIONS else None
        if len(operands) != arity or options:
            _refuse(
                f"calls `{name}` with {len(operands) + len(options)} arguments",
                f"use Python's operators, where, or one of {', '.join(sorted(_KNOWN))}.",
            )
        return self.add(name, *(self.symbol(x).number for x in operands))

    def text(self, result: Any) -> str:
        """The expression for `result`, without the nodes that it does not need."""
        needed = {self.symbol(result).number}
        for number in range(max(needed), -1, -1):
            needed.update(operands_of(self._nodes[number]) if number in needed else ())
        numbers = {old: new for new, old in enumerate(sorted(needed))}
        nodes = ((self._nodes[at], operands_of(self._nodes[at])) for at in numbers)
        return serialized([[*x[: len(x) - len(old)], *map(numbers.get, old)] for x, old in nodes])


class _Part:
    def __init__(self, graph: Graph, array: Any, key: tuple[Any, ...]) -> None:
        self._graph, self._array, self._key = graph, array, key

    def __getitem__(self, key: Any) -> Any:
        return self._graph.element(self._array, self._key + np.index_exp[key])

    def __repr__(self) -> str:
        return f"a whole axis of a tensor of {tuple(self._array.shape)}"


class Symbol:
    """A score or an index, or what is computed from them. It acts as a tensor with no axes."""

    __array_ufunc__ = None  # NumPy scalars on the left defer to the reflected operators.

    def __init__(self, graph: Graph, number: int) -> None:
        self.graph, self.number = graph, number

    def _operate(self, name: str, *others: Any) -> Any:
        return self.graph.call(name, self, *others)

    def _reflect(self, name: str, other: Any) -> Any:
        return self.graph.call(name, other, self)

    def __getattr__(self, name: str) -> Any:
        if name == "dtype":
            return float
        if name not in _KNOWN:
            raise AttributeError(f"a score or an index has no `{name}`")
        return partial(self.graph.call, name, self)

    def apply_function(self, name: str, fastmath: bool, *operands: Any) -> Any:
        """`cute.math` and `cute.where` call this."""
        return self.graph.call(name, *operands)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__.strip("_"), kwargs or {}
        given = (y for x in (*args, *kwargs.values()) for y in np.index_exp[x])
        graph = next(x.graph for x in given if isinstance(x, Symbol))
        if name == "getitem":
            return graph.element(*args)
        if name[0] == "r" and _SYNONYMS.get(name[1:], name[1:]) in _BINARY:
            name, args = name[1:], args[::-1]
        return graph.call(name, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        _refuse(
            "needs the value of a score or an index, as `if`, `and`, `max` and a list's index do",
            "use `&`, `|`, `~`, torch.where and torch.maximum, and keep tables in torch tensors.",
        )

    __index__ = __int__ = __float__ = __bool__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self.__bool__()

    def __repr__(self) -> str:
        return "a value from another call"


for _name in (*_BINARY, *_OTHER_OPERATORS):
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol._operate, _name))
for _name in _BINARY:
    setattr(Symbol, f"__r{_name}__", partialmethod(Symbol._reflect, _name))


def traced(score_mod: Any, mask_mod: Any) -> tuple[Any, ...]:
    """The expression of each function, and then `MAX_ARRAYS` arrays that they read, or None."""
    arrays: list[Any] = []
    texts = []
    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if not (function is None or callable(function)):
            raise cute.ArgumentError(
                f"`{name}` cannot be {function!r:.80}",
                fix=f"pass a function of ({'score, ' * (name == 'score_mod')}b, h, q_idx, kv_idx).",
            )
        graph = Graph(arrays)
        given = [graph.add("score")] * (name == "score_mod")
        given += [graph.add("index", each.value) for each in Index]
        texts.append(function and graph.text(function(*given)))
    arrays = [x[None] if x.ndim == 0 else x for x in arrays]
    return *texts, *arrays, *[None] * (MAX_ARRAYS - len(arrays))
