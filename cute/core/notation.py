"""Reading layouts back from the way they print."""

from __future__ import annotations

import re
from typing import Any, NoReturn

from cute.core.basis import ScaledBasis
from cute.core.layout import Layout
from cute.core.leaves import SymInt
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tuples import deeper
from cute.errors import LayoutError

MAX_LENGTH = 16_384

_TOKEN = re.compile(
    r"S<(?P<swizzle>\d{1,2},\d{1,2},-?\d{1,2})>"
    r"|(?P<leaf>-?\d{1,20}|\?(\{(?P<wide>i64)? ?(div=(?P<divisor>\d{1,20}))?\})?)"
    r"(?P<basis>(@\d{1,2})*)"
    r"|\S",
    re.ASCII,
)


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(_TOKEN.finditer(text))[::-1]

    def fail(self) -> NoReturn:
        place = f"column {self.tokens[-1].start() + 1}" if self.tokens else "its end"
        raise LayoutError(
            f"cannot read {self.text!r:.200} at {place}",
            fix="write a layout as it prints, such as (4,(2,3)):(1,(4,8)).",
        )

    def accept(self, symbol: str) -> bool:
        found = bool(self.tokens) and self.tokens[-1][0] == symbol
        if found:
            self.tokens.pop()
        return found

    def atom(self) -> Any:
        if self.accept("_"):
            return None
        if not self.tokens or not (self.tokens[-1]["leaf"] or self.tokens[-1]["swizzle"]):
            self.fail()
        token = self.tokens.pop()
        if token["swizzle"]:
            return Swizzle(*map(int, token["swizzle"].split(",")))
        unknown = SymInt(64 if token["wide"] else 32, int(token["divisor"] or 1))
        leaf = unknown if token["leaf"].startswith("?") else int(token["leaf"])
        path = [int(index) for index in reversed(token["basis"].split("@")[1:])]
        return ScaledBasis(leaf, path) if path else leaf

    def tree(self, depth: int) -> Any:
        if not self.accept("("):
            return self.atom()
        items: list[Any] = []
        while not self.accept(")"):
            if items and not self.accept(","):
                self.fail()
            items.append(self.layout(deeper(depth)))
        return tuple(items)

    def layout(self, depth: int = 0) -> Any:
        shape = self.tree(depth)
        return Layout(shape, self.tree(depth)) if self.accept(":") else shape

    def whole(self) -> Any:
        result = self.layout()
        if self.accept("o"):
            offset = self.tree(0)
            result = (
                ComposedLayout(result, offset, self.layout()) if self.accept("o") else self.fail()
            )
        if self.tokens:
            self.fail()
        return result


def parse(text: str) -> Any:
    """The tuple, layout, tiler, swizzle or composed layout that prints as `text`.

    >>> parse("(4,8):(1@0,1@1)")(5)
    (1, 1)
    """
    if len(text) > MAX_LENGTH:
        raise LayoutError(
            f"the layout {text[:40]}... is over {MAX_LENGTH:,} characters long",
            fix="use fewer modes; cute.coalesce merges those that it can.",
        )
    return _Reader(text).whole()
