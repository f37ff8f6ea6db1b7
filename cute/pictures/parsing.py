"""Reading a layout as people paste it: from Python, from C++, from MLIR or from a web page."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from cute.core.layout import Layout, as_layout, make_ordered_layout
from cute.core.notation import MAX_LENGTH, parse
from cute.core.numeric import DTYPES
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tensor import Tensor
from cute.core.tuples import flatten_to_tuple, unflatten
from cute.errors import LayoutError

_LOOK_ALIKES = str.maketrans(
    {"\u2218": "o", "\u25cb": "o", "\u2212": "-", "\u200b": " ", "\ufeff": " "}
) | {0xFEE0 + code: code for code in range(ord("!"), ord("~") + 1)}  # Those of full width.
_WRAPPING = " `'\"\u2018\u2019\u201c\u201d.,;:"
_REWRITES = {
    r'^!cute\.\w+<"(.*)">$': r"\1",
    r"(cute|cutlass)(::|\.)": "",
    r"^[A-Za-z][\w ]*(= ?|:(?=.*:))": "",  # A label; `N:1` has none.
    r"^(decltype\(|tensor<)(.*)[)>]$": r"\2",
    r"\{\}": "",
    r"\b(Int|C)<(-?\d+)>": r"\2",
    r"(?<!\w)_(?=-?\d)": "",
    r"\b(Swizzle|Sw|S|make_swizzle) ?[<(](\d+),(\d+),(-?\d+)[>)]": r"S<\2,\3,\4>",
    r",\)": ")",
    r"\b(make_shape|make_stride|ArithTuple)\(": "(",
}
_OUR_POINTER = re.compile(r"ptr<(\w+),(\w+)(?:,align<\d+>)?(?:,(S<[^>]*>))?>(?:\(\w+\))? ?o(.*)")
_CPP_POINTER = re.compile(r"(?: ?o |_|^)([gsr]mem_)?ptr\[(\d{1,3})b\](?:\(\w+\))? ?o")
_CALL = re.compile(r"(\w+)[(<](.*)[)>]")
_COORDINATES = re.compile(r"([-\d(),]+) ?o([^o@]*@[^o]*)")


class Parsed(NamedTuple):
    """`shared_bits` is an element's width, if the text is of a tensor in shared memory."""

    value: Any
    shared_bits: int | None = None


def read(text: str) -> Parsed:
    """The layout, the swizzle or the tensor of coordinates that `text` describes.

    >>> read("Sw<3,3,3> o _0 o (_8, _64):(_64, _1)").value
    S<3,3,3> o 0 o (8,64):(64,1)
    """
    if len(text) > MAX_LENGTH:
        return Parsed(parse(text))  # It refuses.
    text = re.sub(r"^\s*(>>>|//|#)|(?<=\S)[ \t]*(//|#).*", "", text.translate(_LOOK_ALIKES))
    text = re.sub(r"(?<=[(<,:@]) | (?=[)>,:@<])", "", " ".join(text.split())).strip(_WRAPPING)
    for pattern, ours in _REWRITES.items():
        text = re.sub(pattern, ours, text)
    if (found := _OUR_POINTER.fullmatch(text)) and found[1] in DTYPES:
        bits = DTYPES[found[1]].memory_bits
        return _behind_pointer(found[3] or "", bits, found[4], found[2] == "smem")
    if found := _CPP_POINTER.search(text):
        before, after = text[: found.start()], text[found.end() :]
        return _behind_pointer(before, int(found[2]), after, found[1] == "smem_")
    if found := _COORDINATES.fullmatch(text):
        return Parsed(Tensor(parse(found[1]), as_layout(parse(found[2]))))
    if re.fullmatch(r"S<[^o]*o[^o]*", text):
        text = text.replace("o", "o 0 o")
    return Parsed(parse(_from_source(text)))


def _arguments(text: str) -> list[str]:
    depth, found = 0, [""]
    for character in text:
        depth += (character in "(<") - (character in ")>")
        if character == "," and depth == 0:
            found.append("")
        else:
            found[-1] += character
    return found


def _from_source(text: str) -> str:
    """A call or a type that makes a layout, as that prints. Any other text is left as it is."""
    found = _CALL.fullmatch(text)
    match [found[1], *_arguments(found[2])] if found else []:
        case ["composition", swizzle, layout] if swizzle.startswith("S<"):
            return f"{swizzle} o 0 o {_from_plain_source(layout)}"
        case ["make_composed_layout" | "ComposedLayout", swizzle, offset, layout]:
            return f"{swizzle} o {offset} o {_from_plain_source(layout)}"
    return _from_plain_source(text)


def _from_plain_source(text: str) -> str:
    if not (found := _CALL.fullmatch(text)):
        return text
    inside = re.sub(r"\b(Shape|Stride|Step|tuple)<", "(", found[2]).replace(">", ")")
    keyword = "order" if found[1] == "make_ordered_layout" else "stride"
    match [found[1], *_arguments(re.sub(rf"^shape ?= ?|(?<=,){keyword} ?= ?", "", inside))]:
        case ["make_layout" | "Layout", shape] | ["make_layout", shape, "LayoutLeft"]:
            return shape
        case ["make_layout", shape, "LayoutRight"]:
            extents = as_layout(parse(shape)).shape
            backwards = Layout(flatten_to_tuple(extents)[::-1])
            return str(Layout(extents, unflatten(backwards.stride[::-1], extents)))
        case ["make_layout" | "Layout", shape, stride]:
            return f"{shape}:{stride}"
        case ["make_ordered_layout", shape, order]:
            return str(make_ordered_layout(parse(shape), parse(order)))
    return text


def _behind_pointer(swizzle: str, bits: int, after: str, is_shared: bool) -> Parsed:
    """A swizzle that stands before a pointer, or in it, acts on byte addresses."""
    has_width = bits in (4, 8, 16, 32, 64, 128)
    if not swizzle:
        return Parsed(parse(after.strip()), bits if is_shared and has_width else None)
    if not has_width or not isinstance(parse(swizzle), Swizzle):
        raise LayoutError(
            f"cannot read {swizzle!r:.200} before a pointer to {bits}-bit elements",
            fix="write it as S<3,4,3> o smem_ptr[16b] o (8,64):(64,1).",
        )
    layout = parse(f"{swizzle} o{after}" if "o" in after else f"{swizzle} o 0 o{after}")
    return Parsed(ComposedLayout(layout.inner, layout.offset, layout.outer, bits))
