"""What the shared passes and the lowering ask of a GPU back end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from cute.core.numeric import DType
from cute.isa.mma import MmaRecord
from cute.tile.analysis.mma_tiling import MmaTiling
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.ir.graph import Kernel, Node
from cute.tile.ir.register_layout import Shape
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.ir.types import BufferType

Pass = Callable[[Kernel, "TileBackend"], None]
"""A rewrite of a kernel's graph. The function's name, with hyphens, is the pass's name."""

Rules = Mapping[str | tuple[str, str], Callable[[Node, Any], Any]]
"""Lowering rules, by an op's name. That of an op with an `engine` or a `queue` has that too."""

ScaledFormats = tuple[DType, DType, DType, int]
"""The types of A, B and their scale factors, and how many elements along K share a factor."""


class CopyEngine:
    """A way to move a tile between global and shared memory. This one uses threads' registers."""

    name = "threads"
    producer_threads = 0
    """If a warp role of its own issues the loads, the most threads that this adds to the block."""

    def can_load(self, region: MemoryRegion, blocks: int = 1) -> bool:
        """Whether it can fill `region.tile`, a buffer, in that many blocks of a cluster at once."""
        return blocks == 1

    def can_load_small(self, region: MemoryRegion) -> bool:
        """Whether its producer warp takes a tile that has too few rows or columns for a box."""
        return False

    def staging_for(self, store: MemoryRegion) -> tuple[BufferType, Shape] | None:
        """The buffer through which it would store or reduce a tile, and the depths it accepts."""
        return None


class TileBackend(Protocol):
    @property
    def rules(self) -> Rules:
        """Its lowering rules, which come before the ops' own."""

    def passes(self) -> Sequence[Pass]:
        """Those that run before lower-to-cute, in order."""

    def mma_candidates(self, a: DType, b: DType, c: DType, columns: int) -> Iterable[MmaRecord]:
        """The target's instructions for these types whose width divides `columns`."""

    def scaled_tiling(
        self, formats: ScaledFormats, shape: Shape, threads: int, split: Shape
    ) -> MmaTiling | None:
        """How block-scaled MMAs compute (M, N, the bytes along K), if the target has any."""

    def sparse_tiling(
        self, dtype: DType, shape: Shape, threads: int, split: Shape
    ) -> MmaTiling | None:
        """How 2:4 sparse MMAs compute (M, N, K) in `Float32`, if the target has any."""

    def copy_engines(self) -> Sequence[CopyEngine]:
        """The target's, from the best. The last can load any tile."""

    def shared_layout(self, shape: Shape, item: int, axis: int, unit: int = 0) -> SharedLayout:
        """A layout that its copy engines and MMAs can use, with panels that divide `unit`."""

    def can_read_in_place(self, operand: SharedLayout, is_k_major: bool) -> bool:
        """Whether an MMA that takes its operands from shared memory can take this one."""
