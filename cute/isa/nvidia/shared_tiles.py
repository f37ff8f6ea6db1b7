"""The shared-memory layouts that wgmma, tcgen05 and TMA support, and the MMAs' descriptors."""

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
MMA_K_BYTES = 32
WIDE_UNITS = Swizzle(2, 5, 2)
"""Blackwell's swizzle of 32-byte units, in four rows of 128 bytes."""


def swizzle_for(row_bytes: int) -> Swizzle:
    return Swizzle(ROW_BYTES.index(row_bytes), 4, 3)


def row_bytes_of(swizzle: Swizzle | None) -> int:
    if swizzle is None or swizzle.num_bits == 0:
        return UNIT
    if swizzle == WIDE_UNITS:
        return ROW_BYTES[-1]
    if swizzle not in map(swizzle_for, ROW_BYTES):
        raise LayoutError(
            f"wgmma and TMA cannot apply the swizzle {swizzle} to byte addresses",
            fix="build the layout from cute.nvgpu.warpgroup.make_smem_layout_atom.",
        )
    return ROW_BYTES[swizzle.num_bits]


def swizzle_atom(swizzle: Swizzle | None) -> int:
    """The bytes that it keeps together."""
    return 2 * UNIT if swizzle == WIDE_UNITS else UNIT


def _pattern_rows(swizzle: Swizzle | None) -> int:
    return 4 if swizzle == WIDE_UNITS else 8


def layout_atom(
    major: str, row_bytes: int, dtype: DType, wide_units: bool = False
) -> ComposedLayout:
    """A pattern's rows of `row_bytes`, as (M or N, K), with the rows along the `major` mode."""
    swizzle = WIDE_UNITS if wide_units else swizzle_for(row_bytes)
    row, count = row_bytes * 8 // dtype.memory_bits, _pattern_rows(swizzle)
    layout = Layout((count, row), (row, 1)) if major == "K" else Layout((row, count), (1, row))
    return ComposedLayout(swizzle, 0, layout, dtype.memory_bits)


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
    def _offsets(self) -> int:
        return self.leading_byte_offset // UNIT << 16 | self.stride_byte_offset // UNIT << 32

    @property
    def descriptor(self) -> int:
        """The 64-bit descriptor of a tile at address 0."""
        return self.layout_type << 62 | self._offsets


@dataclass(frozen=True)
class Tcgen05Format(MatrixFormat):
    """The same for tcgen05, whose descriptor has a version and other codes for the swizzles."""

    family = "tcgen05_matrix"
    wide_units: bool = False

    @property
    def layout_type(self) -> int:
        return 1 if self.wide_units else 2 * LAYOUT_TYPES[self.row_bytes]

    @property
    def descriptor(self) -> int:
        return self._offsets | 1 << 46 | self.layout_type << 61


def _byte_offsets(
    tile: Layout, rows: int, dtype: DType, major: str, swizzle: Swizzle | None, k_bytes: int
) -> tuple[int, int] | None:
    """The leading and stride byte offsets that describe `tile`, or None if none do."""
    bits, is_plain = dtype.memory_bits, row_bytes_of(swizzle) == UNIT
    row, unit, depth = (count * 8 // bits for count in (row_bytes_of(swizzle), UNIT, k_bytes))
    if not is_static(tile) or size(tile) != rows * depth or rows % (row if major == "MN" else 8):
        return None

    def step(mn: int, k: int) -> int:
        return int(tile(mn + rows * k)) if mn < rows and k < depth else 0

    if major == "K":
        stride, leading = step(8, 0), (step(0, unit) if is_plain and depth > unit else unit)
        expected = Layout((8, rows // 8, unit, depth // unit), (row, stride, 1, leading))
    else:
        lines = _pattern_rows(swizzle)
        along_mn, along_k = step(row, 0), step(0, lines)
        expected = Layout((row, rows // row, lines, depth // lines), (1, along_mn, row, along_k))
        stride, leading = (along_mn, along_k) if is_plain else (along_k, along_mn)
    if (
        merged(expected.leaves()) != merged(tile.leaves())
        or min(stride, leading) < 0
        or leaves.common_divisor(stride, leading) % unit
    ):
        return None
    return leading * bits // 8, stride * bits // 8


def _refuse(
    reader: str, tile: Layout, rows: int, dtype: DType, major: str, swizzle: Swizzle | None
) -> NoReturn:
    raise LayoutError(
        f"{reader} cannot read the {major}-major tile {tile}, with {rows} rows of {dtype}, "
        f"with {f'the swizzle {swizzle}' if swizzle else 'no swizzle'}",
        fix=f"tile a {major}-major atom from make_smem_layout_atom with tile_to_shape.",
    )


def matrix_format(
    tile: Layout,
    rows: int,
    dtype: DType,
    major: str,
    swizzle: Swizzle | None,
    k_bytes: int = MMA_K_BYTES,
) -> MatrixFormat:
    """The format under which wgmma reads `tile`, a layout of (`rows`, K) in column-major order."""
    offsets = _byte_offsets(tile, rows, dtype, major, swizzle, k_bytes)
    if offsets is None or swizzle == WIDE_UNITS:
        _refuse("wgmma", tile, rows, dtype, major, swizzle)
    return MatrixFormat(dtype, major, rows, row_bytes_of(swizzle), *offsets)


def tcgen05_format(
    tile: Layout,
    rows: int,
    dtype: DType,
    major: str,
    swizzle: Swizzle | None,
    k_bytes: int = MMA_K_BYTES,
) -> Tcgen05Format:
    """As `matrix_format`, for tcgen05. An MN-major 32-bit tile, and no other, has `WIDE_UNITS`."""
    offsets, is_wide = (
        _byte_offsets(tile, rows, dtype, major, swizzle, k_bytes),
        swizzle == WIDE_UNITS,
    )
    if offsets is None or is_wide != (major == "MN" and dtype.width == 32):
        _refuse("tcgen05", tile, rows, dtype, major, swizzle)
    return Tcgen05Format(dtype, major, rows, row_bytes_of(swizzle), *offsets, is_wide)
