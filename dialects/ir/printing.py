"""Printing when the program runs. Every value goes as 64 bits, to a format of C's printf."""

from __future__ import annotations

import re
from typing import Any

from cute.core.layout import Layout
from cute.core.numeric import DType, Float, Float64, Int64, Numeric, Uint64, python_number
from cute.core.swizzle import ComposedLayout
from cute.core.tensor import Tensor
from cute.core.tuples import pretty_str
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.types import run_time_leaves
from cute.dialects.ir.vectors import TensorSSA, as_word
from cute.errors import ArgumentError

MAX_VALUES = 32
"""The most that a GPU prints in one call."""

_FIELD = re.compile(
    r"%%|\{\{|\}\}|\{\}"
    r"|%(?P<style>[-+ #0]*\d{0,3}(?:\.\d{0,3})?)(?:hh?|ll?|z)?(?P<kind>[diuxXofFeEgG])|%"
)
_LEAF = re.compile(r"\?(\{.*?\})?")


def printed_types(pattern: str) -> list[DType]:
    kinds = [field["kind"] for field in _FIELD.finditer(pattern) if field["kind"]]
    return [Float64 if kind in "fFeEgG" else Int64 for kind in kinds]


def _show(x: Any, values: list[Any]) -> str:
    """The format that shows `x`, whose run-time parts go to `values`."""
    if isinstance(x, Numeric):
        values.append(Float64(x) if isinstance(x, Float) else Int64(x))
        return "%f" if isinstance(x, Float) else "%llu" if isinstance(x, Uint64) else "%lld"
    if isinstance(x, Tensor):
        return f"tensor<{_show(x.iterator, values)} o {_show(x.layout, values)}>"
    if isinstance(x, Pointer):
        values.append(Int64(x.toint()))
        return f"{x}(0x%llx)"
    if isinstance(x, tuple | list | TensorSSA):
        return f"({','.join(_show(item, values) for item in x)})"
    if isinstance(x, Layout | ComposedLayout):
        values += map(Int64, run_time_leaves(x))
        return _LEAF.sub("%lld", pretty_str(x))
    return (f"{x:f}" if isinstance(x, float) else str(x)).replace("%", "%%")


def _convert(field: re.Match[str], x: Any, values: list[Any]) -> str:
    is_float = field["kind"] in "fFeEgG"
    number = x if isinstance(x, Numeric) else python_number(x)
    if number is None or (isinstance(number, Float | float) and not is_float):
        raise ArgumentError(f"{field[0]} cannot show {x!r:.100}", fix="write {} in its place.")
    word = Float64(number) if is_float else Int64(number)
    if field["kind"] in "uxXo" and isinstance(x, Numeric) and x.width < 64:
        word &= 2**x.width - 1
    values.append(word)
    return f"%{field['style']}{'ll' * (not is_float)}{field['kind']}"


def printf(*args: Any) -> None:
    """Print a line when the program runs, from host code or from each thread of a kernel.

    Args:
        *args: The values to print. If the first is a string, each ``{}`` or C conversion such as
            ``%5.2f`` in it shows one of the others. Otherwise they are all shown, with commas
            between.

    Raises:
        ArgumentError: If the numbers of fields and of values differ, or there are too many values.
    """
    has_format = bool(args) and isinstance(args[0], str)
    text, given = (args[0], args[1:]) if has_format else (", ".join(["{}"] * len(args)), args)
    wanted = sum(field[0] == "{}" or bool(field["kind"]) for field in _FIELD.finditer(text))
    if wanted != len(given):
        raise ArgumentError(
            f"the format {text!r:.100} has {wanted} fields, but there are {len(given)} values",
            fix="write a {} or a conversion of a number, such as %5.2f, for each value.",
        )
    remaining = iter(given)
    values: list[Any] = []

    def replace(field: re.Match[str]) -> str:
        if field["kind"]:
            return _convert(field, next(remaining), values)
        if field[0] == "{}":
            return _show(next(remaining), values)
        return "%%" if field[0][0] == "%" else field[0][0]

    pattern = _FIELD.sub(replace, text).removesuffix("\n").replace("\0", "\\0") + "\n"
    if len(values) > MAX_VALUES:
        raise ArgumentError(
            f"printf was given {len(values)} numbers", fix=f"print at most {MAX_VALUES} in a call."
        )
    words = [as_word(value) for value in values]
    current().emit("cute.print", values=words, format=pattern)
