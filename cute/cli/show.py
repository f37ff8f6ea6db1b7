"""`cute show`: the picture of a layout."""

from __future__ import annotations

import re
from argparse import Namespace

from cute import picture
from cute.core.numeric import DTYPES, DType
from cute.errors import ArgumentError
from cute.pictures.drawing import DEFAULT_LIMIT

# As in CUDA and torch. NumPy's `float` and `int` are twice as wide.
_C_NAMES = {"half": "f16", "float": "f32", "double": "f64"}
_C_NAMES |= {"char": "i8", "short": "i16", "int": "i32", "long": "i64"}


def _extents(text: str, option: str) -> tuple[int, ...]:
    parts = re.split(r"[\s,x\u00d7]+", text.strip(" ()[],").lower())
    if not all(re.fullmatch(r"_?\d{1,18}", part) for part in parts):
        raise ArgumentError(f"cannot read {option} {text!r:.80}", fix=f"write {option} 16,8.")
    return tuple(int(part.lstrip("_")) for part in parts)


def _dtype(text: str) -> DType:
    names = DTYPES | {dtype.__name__.lower(): dtype for dtype in DTYPES.values()}
    names |= {name: DTYPES[short] for name, short in _C_NAMES.items()}
    bare = re.sub(r"^.*[.:]|^__(nv_)?|_t$", "", text.strip().lower())
    name = bare.replace("_", "").replace("fp", "f")
    if name not in names:
        raise ArgumentError(f"{text!r:.80} is not a type", fix=f"use one of {', '.join(DTYPES)}.")
    return names[name]


def run(options: Namespace) -> None:
    drawn = picture(
        " ".join(options.layout),
        dtype=None if options.dtype is None else _dtype(options.dtype),
        tile=None if options.tile is None else _extents(options.tile, "--tile"),
        limit=DEFAULT_LIMIT if options.limit is None else _extents(options.limit, "--limit"),
    )
    if str(options.svg) == "-":
        print(drawn.svg, end="")
    elif options.svg:
        drawn.save(options.svg)
    else:
        drawn.show()
