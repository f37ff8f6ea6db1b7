"""Recognising a call that is like an earlier one, without classifying its arguments afresh."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from cute.compiler.compiled import CompiledFunction
from cute.dialects.ir.types import StreamType
from cute.frontend.dependencies.watch import Watch
from cute.frontend.parameters import Constant, Parameter, Passed
from cute.runtime import dlpack

_MOST_CALLS = 1024


# Each is Python for a value `{0}`. Those of one call are joined into one function, to be quick.
_OF_ARRAYS = {
    "torch": "{0}.dtype, {0}.shape, {0}.stride(), {0}.get_device(), {0}.is_neg()",
    "numpy": "{0}.dtype, {0}.shape, {0}.strides",
    "cupy": "{0}.dtype, {0}.shape, {0}.strides, {0}.device.id",
}
_OF_INT = "{0} >> 31 in (0, -1), {0} >> 63"


def _key_text(parameter: Parameter, value: Any) -> str | None:
    """What gives equal keys only for values, of the class of `value`, that compile alike."""
    if isinstance(parameter, Constant):
        return "repr({0})" if type(value) in (int, float, str) else "id({0})"
    if not isinstance(parameter, Passed):
        return None
    if dlpack.is_array(value):
        return _OF_ARRAYS.get(dlpack.framework_of(value))
    if type(value) in (bool, float) or isinstance(parameter.kind, StreamType):
        return "None"
    return _OF_INT if type(value) is int and value >> 63 in (0, -1) else None


@lru_cache(maxsize=256)
def _key_function(texts: tuple[str, ...]) -> Callable[..., Hashable]:
    names = [f"x{index}" for index in range(len(texts))]
    parts = "".join(f"{text.format(name)}, " for text, name in zip(texts, names, strict=True))
    function: Callable[..., Hashable] = eval(f"lambda {', '.join(names)}: ({parts})")
    return function


class Repeat(NamedTuple):
    """`picks` says which given values are passed, unless all are. `kept` stops an `id`'s reuse."""

    watch: Watch
    run: Callable[..., Any]
    picks: Sequence[int] | None
    defaults: tuple[Any, ...]
    kept: object


class RecentCalls:
    """The classes and keywords of a call choose the function that gives its key."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, tuple[Callable[..., Hashable], dict[Hashable, Repeat]]] = {}

    def find(self, values: tuple[Any, ...], keywords: Any) -> Repeat | None:
        if form := self._forms.get((*map(type, values), *keywords)):
            try:
                repeat = form[1].get(form[0](*values))
            except RuntimeError:  # A sparse tensor has no strides.
                return None
            if repeat and repeat.watch.is_unchanged():
                return repeat
        return None

    def add(
        self,
        signature: inspect.Signature,
        values: tuple[Any, ...],
        keywords: Sequence[str],
        parameters: dict[str, Parameter],
        compiled: CompiledFunction,
        watch: Watch,
    ) -> None:
        """Note a call that has run. One with a tuple or a wrapped array is not worth noting."""
        names = [*list(signature.parameters)[: len(values) - len(keywords)], *keywords]
        omitted = {n: each.default for n, each in signature.parameters.items() if n not in names}
        if len(names) != len(values) or len(names) + len(omitted) != len(parameters):
            return
        everything = dict(zip(names, values, strict=True)) | omitted
        texts = [_key_text(parameters[name], value) for name, value in everything.items()]
        if None in texts or any(map(dlpack.is_array, omitted.values())):
            return
        key_of = _key_function(tuple(filter(None, texts[: len(values)])))
        repeats = self._forms.setdefault((*map(type, values), *keywords), (key_of, {}))[1]
        if len(repeats) >= _MOST_CALLS:
            repeats.clear()
        picks = [list(everything).index(n) for n, p in parameters.items() if isinstance(p, Passed)]
        kept = [x for name, x in everything.items() if isinstance(parameters[name], Constant)]
        repeats[key_of(*values)] = Repeat(
            watch,
            compiled.runner_for([list(everything.values())[index] for index in picks]),
            None if picks == list(range(len(values))) else picks,
            tuple(omitted.values()),
            kept,
        )
