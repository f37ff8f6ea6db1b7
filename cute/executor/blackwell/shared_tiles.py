"""Tiles in shared memory, as tcgen05's matrix descriptors lay them out."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import select
from cute.dialects.targets.cpu.abi import Use
from cute.errors import MemoryAccessError
from cute.executor import races
from cute.executor.blackwell.formats import field_at
from cute.executor.language import Field, Registers, String, Struct, Word, native, pick
from cute.executor.reports import fault
from cute.executor.shared_memory import check_inside
from cute.executor.state import Block, Thread
from cute.executor.tma import UNIT, swizzled_by_32

_LINE = 128
_ATOM_32 = 1
_ROW_BYTES = {0: UNIT, _ATOM_32: 128, 2: 128, 4: 64, 6: 32}
"""By the descriptor's swizzling mode."""


class SharedTile(Struct):
    """`rows` rows from `top` on, each of `depth` elements of `bits`. A unit has `per_unit`."""

    thread = Field(Thread)
    site = Field(String)
    block = Field(Block)
    descriptor = Field()
    is_mn_major = Field()
    top = Field()
    rows = Field()
    depth = Field()
    bits = Field()
    per_unit = Field()


def _mode(descriptor: Any) -> Any:
    return descriptor >> 61 & 7


@native
def check_descriptor(tile: SharedTile, name: String) -> None:
    descriptor, mode = tile.descriptor, _mode(tile.descriptor)
    is_wide_mn = (tile.is_mn_major != 0) & (tile.bits == 32)
    is_absolute, has_base = descriptor >> 52 & 1 != 0, descriptor >> 49 & 7 != 0
    problems = {
        "bits 46 to 48 are not 0b001": descriptor >> 46 & 7 != 1,
        "bits 53 to 60 are not 0": descriptor >> 53 & 0xFF != 0,
        "its swizzling mode is 3, 5 or 7": pick(mode, _ROW_BYTES) == 0,
        "MN-major tf32 needs the 128-byte swizzle with 32-byte atoms": is_wide_mn
        & (mode != _ATOM_32),
        "only tf32 can be MN-major with 32-byte swizzle atoms": (tile.is_mn_major != 0)
        & ~is_wide_mn
        & (mode == _ATOM_32),
        "an absolute leading address needs a K-major 128-byte swizzle with no base offset": (
            is_absolute & ((mode != 2) | (tile.is_mn_major != 0) | has_base)
        ),
    }
    if (problem := first_problem(problems)).exists:
        text = "gives tcgen05 an invalid matrix descriptor for {}, 0x{:x}: {}"
        fix = "build it in tcgen05's format, which differs from wgmma's."
        fault(tile.thread, tile.site, MemoryAccessError, text, name, descriptor, problem, fix=fix)


def first_problem(problems: dict[str, Any]) -> String:
    """The first key whose condition holds, or a null string."""
    found = String()
    for text, holds in reversed(problems.items()):
        found = String(select(holds, String(text).address, found.address))
    return found


@native
def locate_unit(tile: SharedTile, across: Word, along: Word) -> Word:
    """The shared address of unit `along` of a row that is contiguous in the tile.

    `across` numbers that row: it is a row of a K-major tile, and a value of K in an MN-major one.
    """
    descriptor, mode = tile.descriptor, _mode(tile.descriptor)
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * UNIT for shift in (0, 16, 32))
    width, byte = pick(mode, _ROW_BYTES), along * UNIT
    height = select((mode == _ATOM_32) & (tile.is_mn_major != 0), 4, 8)
    if tile.is_mn_major and width == UNIT:
        leading, stride = stride, leading
    if descriptor >> 52 & 1 and start % _LINE + byte >= _LINE:
        start, byte = leading, start % _LINE + byte - _LINE
    offset = start + across // height * stride + across % height * width
    offset += byte // width * leading + byte % width
    relative = offset - (descriptor >> 49 & 7) * _LINE
    moved = select(
        mode == _ATOM_32, swizzled_by_32(relative) ^ relative, relative >> 3 & width - UNIT
    )
    return check_inside(tile.thread, tile.site, offset ^ moved, UNIT, Use.READS)


def _units(tile: SharedTile) -> tuple[Any, Any, Any, Any]:
    """The ranges of `locate_unit`'s two arguments."""
    is_mn_major, end = tile.is_mn_major != 0, tile.top + tile.rows
    across = select(is_mn_major, 0, tile.top), select(is_mn_major, tile.depth, end)
    first, last = select(is_mn_major, tile.top, 0), select(is_mn_major, end, tile.depth)
    return *across, first // tile.per_unit, (last + tile.per_unit - 1) // tile.per_unit


@native
def check_shared_tile(tile: SharedTile, now: races.Access) -> None:
    first_row, end_row, first_unit, end_unit = _units(tile)
    for across in range(first_row, end_row):
        for along in range(first_unit, end_unit):
            offset = locate_unit(tile, across, along)
            size = tile.per_unit * tile.bits // 8
            races.check_cell(now, tile.thread.clock, tile.block, offset // UNIT, (1 << size) - 1)


@native
def gather_shared_tile(tile: SharedTile, into: Registers, row_step: Word, k_step: Word) -> None:
    """Put each element in the low bits of a word of its own."""
    first_row, end_row, first_unit, end_unit = _units(tile)
    is_mn_major, per_unit, bits, top = tile.is_mn_major != 0, tile.per_unit, tile.bits, tile.top
    steps = select(is_mn_major, k_step, row_step), select(is_mn_major, row_step, k_step)
    low, high = select(is_mn_major, top, 0), select(is_mn_major, top + tile.rows, tile.depth)
    for across in range(first_row, end_row):
        row = into.at(across * steps[0] - top * row_step)
        for along in range(first_unit, end_unit):
            unit, first = tile.block.shared + locate_unit(tile, across, along), along * per_unit
            for index in range(max(first, low), min(first + per_unit, high)):
                row[index * steps[1]] = field_at(unit, (index - first) * bits)
