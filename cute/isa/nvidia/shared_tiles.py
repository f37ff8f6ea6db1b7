"""The shared-memory layouts that wgmma and TMA support, and wgmma's descriptors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

from cute.core import leaves
from cute.core.layout import Layout
from cute.core.modes import is_static, size
from cute.core.numeric import DType
from cute.core.simplify import merged
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.errors import LayoutError
from cute.isa.record import Record

UNIT = 16
"""Descriptors count, and swizzles move, units of this many bytes."""

ROW_BYTES = (16, 32, 64, 128)
"""How wide the eight rows of a swizzle pattern can be. The first is not swizzled."""

LAYOUT_TYPES = {16: 0, 128: 1, 64: 2, 32: 3}


def swizzle_for(row_bytes: int) -> Swizzle:
    return Swizzle(ROW_BYTES.index(row_bytes), 4, 3)


def row_bytes_of(swizzle: Swizzle | None) -> int:
    if swizzle is None or swizzle.num_bits == 0:
        return UNIT
    if swizzle not in map(swizzle_for, ROW_BYTES):
        raise LayoutError(
            f"wgmma and TMA cannot apply the swizzle {swizzle} to byte addresses",
            fix="build the layout from cute.nvgpu.warpgroup.make_smem_layout_atom.",
        )
    return ROW_BYTES[swizzle.num_bits]


def layout_atom(major: str, row_bytes: int, dtype: DType) -> ComposedLayout:
    """Eight rows of `row_bytes`, as (M or N, K), with the rows along the `major` mode."""
    row = row_bytes * 8 // dtype.memory_bits
    layout = Layout((8, row), (row, 1)) if major == "K" else Layout((row, 8), (1, row))
    return ComposedLayout(swizzle_for(row_bytes), 0, layout, dtype.memory_bits)


@dataclass(frozen=True)
class MatrixFormat(Record):
    """All of a wgmma descriptor but its address, for a tile of `rows` by 32 bytes of K."""

    family = "matrix"
    dtype: DType
    major: str
    rows: int
    row_bytes: int
    leading_byte_offset: int
    stride_byte_offset: int

    @property
    def layout_type(self) -> int:
        return LAYOUT_TYPES[self.row_bytes]

    @property
    def descriptor(self) -> int:
        """The 64-bit descriptor of a tile at address 0."""
        offsets = self.leading_byte_offset // UNIT << 16 | self.stride_byte_offset // UNIT << 32
        return self.layout_type << 62 | offsets


def matrix_format(
    tile: Layout, rows: int, dtype: DType, major: str, swizzle: Swizzle | None
) -> MatrixFormat:
    """The format under which wgmma reads `tile`, a layout of (`rows`, K) in column-major order."""
    row_bytes, element_bytes = row_bytes_of(swizzle), dtype.memory_bits // 8
    row, unit, depth = (count // element_bytes for count in (row_bytes, UNIT, 32))

    def refuse() -> NoReturn:
        raise LayoutError(
            f"wgmma cannot read the {major}-major {rows}x{depth} tile {tile} of {dtype} "
            f"with {f'the swizzle {swizzle}' if swizzle else 'no swizzle'}",
            fix=f"tile a {major}-major atom from make_smem_layout_atom with tile_to_shape.",
        )

    if not is_static(tile) or size(tile) != rows * depth or (major == "MN" and rows % row):
        refuse()

    def step(mn: int, k: int) -> int:
        return int(tile(mn + rows * k)) if mn < rows else 0

    if major == "K":
        stride, leading = step(8, 0), (step(0, unit) if row_bytes == UNIT else unit)
        expected = Layout((8, rows // 8, unit, 2), (row, stride, 1, leading))
    else:
        along_mn, along_k = step(row, 0), step(0, 8)
        expected = Layout((row, rows // row, 8, 2), (1, along_mn, row, along_k))
        stride, leading = (along_mn, along_k) if row_bytes == UNIT else (along_k, along_mn)
    if merged(expected.leaves()) != merged(tile.leaves()) or min(stride, leading) < 0:
        refuse()
    if leaves.common_divisor(stride, leading) % unit:
        refuse()
    offsets = (leading * element_bytes, stride * element_bytes)
    return MatrixFormat(dtype, major, rows, row_bytes, *offsets)
