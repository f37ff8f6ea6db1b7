"""Tensor memory: its addresses, and the families of copies tcgen05.ld, tcgen05.st and tcgen05.cp.

A block has 128 lanes of 512 columns of 32 bits. An address is ``lane << 16 | column``. Layouts
count in elements, so a lane's stride is `LANE_BITS` divided by the element's width.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from cute.core import tuples
from cute.core.compose import composition
from cute.core.layout import Layout, concatenate, from_leaves, unchecked_layout
from cute.core.numeric import DType
from cute.core.tensor import AddressSpace
from cute.core.tiling import tiled_product
from cute.core.tuples import Tree
from cute.isa.copy import REGISTERS, SHARED, CopyRecord, Spaces
from cute.isa.nvidia.blackwell import REGISTERS_PER_REPEAT
from cute.isa.nvidia.targets import TMEM_LANES, WARP_SIZE
from cute.isa.target import Feature

LANE_BITS = 32 << 16
BYTE_SHIFT = 30
"""A pointer to a byte inside a column keeps the byte's position in its address's top two bits."""
TENSOR_MEMORY: Spaces = (AddressSpace.tmem,)
_MAX_REGISTERS = 128


def tiled(atom: Layout, repeats: Tree, dtype: DType, step: int = 1, spacing: int = 1) -> Layout:
    """Repeat `atom`, a layout of ``lane + 128 * position``, and turn it into element offsets.

    Neighbouring positions in a lane are `step` elements apart. A `spacing` of 2 leaves every
    other place for a repeat empty.
    """
    compact = Layout(repeats)
    spaced = tuples.transform_leaf(lambda stride: stride * spacing, compact.stride)
    places = tiled_product(atom, unchecked_layout(compact.shape, spaced))
    offsets: Layout = composition(
        Layout((TMEM_LANES, 1 << 14), (LANE_BITS // dtype.width, step)), places
    )
    return offsets


def columns_of(layout: Layout, dtype: DType) -> int:
    """How many columns a tensor with this layout spans, from its first."""
    lane = LANE_BITS // dtype.width
    last = sum((extent - 1) * (stride % lane) for extent, stride in layout.leaves())
    return int(-(-(last + 1) * dtype.width // 32))


@dataclass(frozen=True)
class TmemCopy(CopyRecord):
    """A copy from or to tensor memory. Its layouts number the bits that one instruction moves."""

    @property
    def needs(self) -> Feature:
        return Feature.TCGEN05

    @property
    def offsets(self) -> Layout:
        """A bit's number -> its offset in tensor memory from the instruction's address, in bits."""
        raise NotImplementedError


@dataclass(frozen=True)
class TmemAccess(TmemCopy):
    """A warp moves `repeat` times `shape` between registers and its own 32 lanes.

    With `packed`, a register holds the low halves of two neighbouring columns.
    """

    shape: str
    repeat: int
    packed: bool = False

    def __post_init__(self) -> None:
        self.check_supported(
            self.shape in REGISTERS_PER_REPEAT, f"use a shape in {list(REGISTERS_PER_REPEAT)}."
        )
        most = _MAX_REGISTERS // REGISTERS_PER_REPEAT[self.shape]
        self.check_supported(
            self.repeat in range(1, most + 1) and self.repeat.bit_count() == 1,
            f"repeat it a power of 2 times, up to {most}.",
        )

    @property
    def lanes(self) -> int:
        return int(self.shape[:2])

    @property
    def registers(self) -> int:
        """How many each thread has."""
        return self.repeat * REGISTERS_PER_REPEAT[self.shape]

    @property
    def lane_bits(self) -> int:
        """How many bits of each lane are moved."""
        return 32 * self.registers * WARP_SIZE // self.lanes

    @property
    def half_offset(self) -> int:
        """For 16x32bx2: how many columns to the right the warp's second half starts."""
        return self.repeat << self.packed if self.shape == "16x32bx2" else 0

    @property
    def contiguous_bits(self) -> int:
        return 16 if self.packed else 32

    @property
    def offsets(self) -> Layout:
        if self.packed:
            return Layout(((16, self.lane_bits // 16), self.lanes), ((1, 32), LANE_BITS))
        return Layout((self.lane_bits, self.lanes), (1, LANE_BITS))

    @property
    def reference(self) -> Layout:
        """Every thread names the whole tile in tensor memory."""
        return Layout((WARP_SIZE, self.lane_bits * self.lanes), (0, 1))

    @cached_property
    def in_registers(self) -> Layout:
        lane, repeat = self.lane_bits, self.repeat
        threads, values = {
            "32x32b": ([(32, lane)], [(32 * repeat, 1)]),
            "16x32bx2": ([(16, lane), (2, 32 * repeat)], [(32 * repeat, 1)]),
            "16x64b": ([(2, 8 * lane), (2, 32), (8, lane)], [(32, 1), (repeat, 64)]),
            "16x128b": ([(4, 32), (8, lane)], [(32, 1), (2, 8 * lane), (repeat, 128)]),
            "16x256b": ([(4, 64), (8, lane)], [(64, 1), (2, 8 * lane), (repeat, 256)]),
        }[self.shape]
        return concatenate([from_leaves(threads), from_leaves([v for v in values if v[0] > 1])])


@dataclass(frozen=True)
class TmemLoad(TmemAccess):
    """tcgen05.ld. A `reduction`, "min" or "max", of each thread's values is a second result."""

    family = "tmem_load"
    reduction: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_supported(
            not self.reduction
            or (self.shape in ("32x32b", "16x32bx2") and self.repeat > 1 and not self.packed),
            "reduce two or more repeats of 32x32b or 16x32bx2, with no packing.",
        )

    @property
    def needs(self) -> Feature:
        return Feature.TCGEN05_LOAD_REDUCE if self.reduction else Feature.TCGEN05

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return TENSOR_MEMORY, REGISTERS

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.reference, self.in_registers


@dataclass(frozen=True)
class TmemStore(TmemAccess):
    """tcgen05.st."""

    family = "tmem_store"

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return REGISTERS, TENSOR_MEMORY

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.in_registers, self.reference


_BROADCASTS = {
    "128x256b": ("",),
    "128x128b": ("",),
    "4x256b": ("",),
    "64x128b": ("warpx2::02_13", "warpx2::01_23"),
    "32x128b": ("warpx4",),
}


@dataclass(frozen=True)
class SharedToTmem(TmemCopy):
    """tcgen05.cp: one thread copies a tile of shared memory, in its block or in each of a pair.

    `warps` says which warps' lanes get the same rows. A "thread" of the layouts is a block.
    """

    family = "tmem_copy"
    shape: str
    warps: str = ""
    cta_group: int = 1

    def __post_init__(self) -> None:
        self.check_supported(
            self.warps in _BROADCASTS.get(self.shape, ()) and self.cta_group in (1, 2),
            f"use one block or a pair, and a shape with its warps from {_BROADCASTS}.",
        )

    @property
    def tile(self) -> tuple[int, int]:
        """The rows that it reads, and the bits in each."""
        rows, bits = self.shape.removesuffix("b").split("x")
        return int(rows), int(bits)

    @property
    def contiguous_bits(self) -> int:
        return 32

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return SHARED, TENSOR_MEMORY

    @property
    def offsets(self) -> Layout:
        rows, bits = self.tile
        if self.warps == "warpx2::01_23":
            return Layout((32, bits, 2, 2), (LANE_BITS, 1, 64 * LANE_BITS, 32 * LANE_BITS))
        if self.warps:
            return Layout((rows, bits, TMEM_LANES // rows), (LANE_BITS, 1, rows * LANE_BITS))
        return Layout((TMEM_LANES, bits), (LANE_BITS, 1))

    @property
    def reference(self) -> Layout:
        return self.layouts[1]

    @cached_property
    def layouts(self) -> tuple[Layout, Layout]:
        (rows, bits), blocks = self.tile, Layout(self.cta_group, 0)
        read = written = Layout(TMEM_LANES * bits)
        if self.warps == "warpx2::01_23":
            read = Layout((32, bits, 2, 2), (1, 32, 32 * bits, 0))
        elif self.warps:
            read = Layout((rows, bits, TMEM_LANES // rows), (1, rows, 0))
        elif rows < TMEM_LANES:
            read = written = Layout((rows, bits), (TMEM_LANES // rows, TMEM_LANES))
        return concatenate([blocks, read]), concatenate([blocks, written])
