"""Reading a layout as people paste it: from Python, from C++, from MLIR or from a web page."""

from __future__ import annotations

import re
import unicodedata
from typing import Any

from cute.core.notation import MAX_LENGTH, parse
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.errors import LayoutError

_LOOK_ALIKES = str.maketrans(
    {"\u2218": "o", "\u25cb": "o", "\u2212": "-", "\u200b": " ", "\ufeff": " "}
)
_WRAPPING = " `'\"\u2018\u2019\u201c\u201d.,;:"
_RESPELLINGS = {
    r'^!cute\.\w+<"(.*)">$': r"\1",
    r"^tensor<ptr<[^()]*?> o (.*)>$": r"\1",
    r"(cute|cutlass)(::|\.)": "",
    r"^(using |auto )?[A-Za-z]\w*( ?= ?|:(?=.*:))": "",  # A label; `N:1` has none.
    r"\{\}": "",
    r"\b(Int|C)<(-?\d+)>": r"\2",
    r"(?<!\w)_(?=-?\d)": "",
    r"\b(Swizzle|Sw|S|make_swizzle) ?[<(](\d+),(\d+),(-?\d+)[>)]": r"S<\2,\3,\4>",
    r",\)": ")",
    r"\bmake_(shape|stride)\(": "(",
}
_POINTER = re.compile(r"(?: ?o |_|^)(?:[gsr]mem_)?ptr\[(\d{1,3})b\](?:\(\w+\))? ?o")
_TYPE = re.compile(r"Layout<(.*)>")
_CALL = re.compile(r"(?:make_layout|Layout)\((.*)\)")


def read(text: str) -> Any:
    """The layout or swizzle that `text` spells.

    >>> read("Sw<3,3,3> o _0 o (_8, _64):(_64, _1)"), read("Layout<Shape<_4,_8>, Stride<_8,_1>>")
    (S<3,3,3> o 0 o (8,64):(64,1), (4,8):(8,1))
    """
    if len(text) > MAX_LENGTH:
        return parse(text)  # It refuses.
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_LOOK_ALIKES).split())
    text = re.sub(r"(?<=[(<,:@]) | (?=[)>,:@<])", "", text).strip(_WRAPPING)
    for spelling, ours in _RESPELLINGS.items():
        text = re.sub(spelling, ours, text)
    if found := _TYPE.fullmatch(text):
        text = _from_arguments(re.sub(r"(Shape|Stride|tuple)<", "(", found[1]).replace(">", ")"))
    elif found := _CALL.fullmatch(text):
        text = _from_arguments(re.sub(r"^shape ?= ?|(?<=,)stride ?= ?", "", found[1]))
    if found := _POINTER.search(text):
        return _behind_pointer(text[: found.start()], int(found[1]), text[found.end() :])
    if re.fullmatch(r"S<[^o]*o[^o]*", text):
        text = text.replace("o", "o 0 o")
    return parse(text)


def _from_arguments(text: str) -> str:
    """`shape,stride` as `shape:stride`."""
    depth = 0
    for place, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            return f"{text[:place]}:{text[place + 1 :]}"
    return text


def _behind_pointer(before: str, bits: int, after: str) -> Any:
    """A swizzle that stands before a pointer acts on byte addresses."""
    if not before:
        return parse(after.strip())
    if bits not in (4, 8, 16, 32, 64, 128) or not isinstance(parse(before), Swizzle):
        raise LayoutError(
            f"cannot read {before!r:.200} before a pointer to {bits}-bit elements",
            fix="write it as S<3,4,3> o smem_ptr[16b] o (8,64):(64,1).",
        )
    layout = parse(f"{before} o{after}" if "o" in after else f"{before} o 0 o{after}")
    return ComposedLayout(layout.inner, layout.offset, layout.outer, bits)
