"""The types that passes give to tiles, which say where a tile is and in what layout.

A traced tile is a `!tile.value`. That type stays on the tiles that have no storage: views, and
tiles that each reader rematerializes.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from cute.core.notation import parse
from cute.core.numeric import DTYPES, DType
from cute.core.tuples import pretty_str
from cute.dialects.ir.types import TileType, from_text, text_of
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ir.shared_layout import SharedLayout

PIPELINE, STATE = "!tile.pipeline", "!tile.state"
"""The barriers of a pipeline; and the counters that one warp role keeps between ops."""

_TYPE = re.compile(r'!tile\.(registers|fragment|buffer)<"(\w+)", "([^"]*)", "([^"]*)">')
_SHARED_LAYOUT = re.compile(r"axis=(-?\d+) panel=(\d+) swizzle=(\S+) stages=(\d+)")


@dataclass(frozen=True)
class RegistersType(TileType):
    """An immutable tile in the threads' registers."""

    layout: RegisterLayout


@dataclass(frozen=True)
class FragmentType(TileType):
    """Mutable registers, which an asynchronous MMA reads or accumulates into."""

    layout: RegisterLayout


@dataclass(frozen=True)
class BufferType(TileType):
    """Shared memory for `stages` tiles, one after another."""

    layout: SharedLayout
    stages: int = 1

    @property
    def bytes(self) -> int:
        return self.layout.bytes * self.stages


def registers(dtype: DType, layout: RegisterLayout) -> RegistersType:
    return RegistersType(dtype, layout.shape, layout)


def buffer(dtype: DType, layout: SharedLayout, stages: int = 1) -> BufferType:
    return BufferType(dtype, layout.shape, layout, stages)


@lru_cache(maxsize=4096)
def type_text(kind: Any) -> str:
    match kind:
        case BufferType(_, _, SharedLayout(_, _, axis, panel, swizzle), stages):
            name, layout = "buffer", f"axis={axis} panel={panel} swizzle={swizzle} stages={stages}"
        case RegistersType() | FragmentType():
            name = "registers" if isinstance(kind, RegistersType) else "fragment"
            layout = str(kind.layout)
        case _:
            return text_of(kind)
    return f'!tile.{name}<"{kind.dtype.short_name}", "{pretty_str(kind.shape)}", "{layout}">'


def parse_type(text: str) -> Any:
    if text in (PIPELINE, STATE):
        return None
    if not (found := _TYPE.fullmatch(text)):
        return from_text(text)
    name, dtype, shape = found[1], DTYPES[found[2]], parse(found[3])
    if name != "buffer":
        layout = RegisterLayout.parse(parse(found[4]), shape)
        return (RegistersType if name == "registers" else FragmentType)(dtype, shape, layout)
    fields = _SHARED_LAYOUT.fullmatch(found[4])
    assert fields, text
    swizzle = None if fields[3] == "None" else parse(fields[3])
    shared = SharedLayout(shape, dtype.memory_bits // 8, int(fields[1]), int(fields[2]), swizzle)
    return buffer(dtype, shared, int(fields[4]))
