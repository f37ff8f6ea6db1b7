"""How rows are divided among blocks. Every such choice for a machine is made here."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.isa.target import Feature
from cute.kernels.pdl import has_pdl
from cute.kernels.variants import Machine

_KEPT_BYTES = 128
"""The bytes that a thread holds in registers. With more, occupancy is too low to fill DRAM."""
_MIN_THREADS, _DEFAULT_THREADS, _MAX_THREADS = 128, 256, 512
_RESIDENT_THREADS = 512
"""The threads of a persistent kernel on a multiprocessor, so each may have 128 registers."""
_MAX_STAGES, _REDUCTION_BYTES = 3, 4 << 10
_MAX_PIPELINED_ROWS = 4
"""TMA would load a tile with more, and its producer warp would take registers that are needed."""
_SHARED_BYTES = 32 << 10
"""With no more than this for each block, registers limit how many run, not shared memory."""
_STAGED_REGISTERS = 80
"""Enough for a thread's part of a weight, and few enough that shared memory limits occupancy."""
_TIGHTER = 0.9
"""A tile must shrink to this fraction to be worth a binary of its own."""
_MIN_WIDTH, _MAX_ROWS = 8, 128
_MAX_SHORT_ROW_ELEMENTS = 32
"""The most elements for a thread that has several rows, and so several partial sums too."""
_LOOPED_ELEMENTS = 8192
"""On the CPU, the elements that amortize a block."""
_TRANSPOSE_TILE_BYTES = 16 << 10
"""The bytes in a tile of a transpose on a GPU.

If a large matrix keeps it busy, twice as much is faster, as its contiguous accesses are longer.
"""
_LARGE_SIDE, _LARGE_BYTES = 512, 32 << 20


class RowConfig(NamedTuple):
    """A block holds `rows` by `width` elements at a time, and `cluster` blocks share those rows.

    Unless it `is_looped`, these tiles cover the rows, which are then read only once. A block
    may keep up to `shared_bytes` in shared memory. If it `is_staged`, the rows are kept there. If
    it `is_peeled`, the elements before a row's first aligned vector and after its last are handled
    apart. With a `grid`, only that many clusters start, and the kernel loops over the rows.
    That loop loads them into `stages` buffers in shared memory.
    """

    rows: int
    width: int
    threads: int
    cluster: int = 1
    is_looped: bool = False
    min_blocks: int = 0
    shared_bytes: int = 0
    is_staged: bool = False
    is_peeled: bool = False
    grid: int = 0
    stages: int = 1

    def within(self, machine: Machine, registers: int) -> RowConfig:
        """Limit each thread to `registers`, unless it has several rows or chunks to sum.

        The kernels' limits are for ptxas up to Hopper. For another target they would cause spills.
        """
        if _is_blackwell(machine):
            return _with_bound(self)
        if self.rows > 1 or self.is_looped or not machine.target.has(Feature.PTX):
            return self
        available = machine.target.registers.per_multiprocessor
        return self._replace(min_blocks=available // (registers * self.threads))

    def staged(self, machine: Machine) -> RowConfig:
        """In a large cluster, stage the rows and halve the threads, for more loads in flight."""
        if self.cluster <= 2 or not self.shared_bytes:
            return self
        threads = cute.round_up(self.threads, 2 * machine.target.warp_size)
        width = self.width // self.threads * threads
        halved = self._replace(is_staged=True, threads=threads // 2, width=width)
        return halved.within(machine, _STAGED_REGISTERS)

    def tightened(self, machine: Machine, columns: int, registers: int) -> RowConfig:
        """If much of a cluster would be idle, give fewer warps a quarter more elements each.

        Its blocks then have even shares, and more of them run at once. `registers` is a thread's
        limit, or 0.
        """
        if self.cluster == 1 or self.is_looped:
            return self
        kept = _KEPT_BYTES // 4 if self.is_staged else self.width // self.threads
        warp, per_thread = machine.target.warp_size, kept * 5 // 4
        threads = warp * -(-columns // (self.cluster * warp * per_thread))
        if threads * per_thread > _TIGHTER * self.width:
            return self
        tight = self._replace(threads=threads, width=threads * per_thread)
        return tight.within(machine, registers) if registers else tight

    def count(self, x: Any) -> Any:
        """How many times `rows` rows it takes to cover `x`."""
        return cute.ceil_div(cute.size(x.shape[:-1]), self.rows)

    def launch(self, kernel: Any, x: cute.Tensor, *others: Any) -> None:
        """The kernel must make its `Rows` first, which waits for the previous kernel."""
        count = self.count(x)
        kernel(self, x, *others).launch(
            grid=(tile.minimum(count, self.grid) if self.grid else count, self.cluster),
            cluster=(1, self.cluster) if self.cluster > 1 else None,
            block=self.threads,
            min_blocks_per_mp=self.min_blocks,
            use_pdl=has_pdl(),
        )


def _is_blackwell(machine: Machine) -> bool:
    return machine.target.has(Feature.PACKED_F32)


def _with_bound(config: RowConfig) -> RowConfig:
    """For Blackwell, ptxas spills to fit more blocks, unless it is told how many will run."""
    return config._replace(min_blocks=max(_RESIDENT_THREADS // config.threads, 1))


def _rounded(count: int, bits: int = 2) -> int:
    """Round up to `bits` significant bits, so that few sizes need a binary of their own."""
    unit = 1 << max((count - 1).bit_length() - bits, 0)
    return -(-count // unit) * unit


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _largest_cluster(machine: Machine) -> int:
    return 1 if machine.runs_loops else machine.target.max_cluster_blocks


def _cpu_config(machine: Machine, columns: int, kept_bytes: int) -> RowConfig:
    """L2 holds a row, its intermediate values, the result, and the next row of each array."""
    if columns * max(kept_bytes, 4) > machine.caches.l2 // 8:
        return RowConfig(1, _LOOPED_ELEMENTS, _DEFAULT_THREADS, is_looped=True)
    width = cute.round_up(_rounded(columns, bits=4), _MIN_WIDTH)
    return RowConfig(max(_LOOPED_ELEMENTS // 4 // _power_of_two(width), 1), width, _DEFAULT_THREADS)


def choose_config(machine: Machine, columns: int, kept_bytes: int) -> RowConfig:
    """For a kernel that keeps `kept_bytes` in registers for each element of a row."""
    if machine.runs_loops:
        return _cpu_config(machine, columns, kept_bytes)
    per_thread = _KEPT_BYTES // max(kept_bytes, 2)
    elements = _MIN_THREADS * min(per_thread, _MAX_SHORT_ROW_ELEMENTS)
    if 2 * columns <= elements:
        width = max(_rounded(columns), _MIN_WIDTH)
        rows = min(elements // _power_of_two(width), _MAX_ROWS)
        return RowConfig(rows, width, _MIN_THREADS)
    cluster = min(
        _power_of_two(-(-columns // (_DEFAULT_THREADS * per_thread))), _largest_cluster(machine)
    )
    warp = machine.target.warp_size
    # In the largest cluster, a warp too many idles in each of many blocks, so none is added.
    warps = -(-columns // (cluster * warp * per_thread))
    is_exact = cluster == _largest_cluster(machine) > 1 and warps * warp <= _DEFAULT_THREADS
    threads = warp * (warps if is_exact else _rounded(warps))
    if threads <= _MAX_THREADS:
        shared_bytes = _SHARED_BYTES * (threads <= _DEFAULT_THREADS)
        return RowConfig(1, threads * per_thread, threads, cluster, shared_bytes=shared_bytes)
    return RowConfig(1, _DEFAULT_THREADS * per_thread, _DEFAULT_THREADS, cluster, is_looped=True)


class ColumnSumConfig(NamedTuple):
    """For sums down the columns: a block takes `width` of them, `rows` at a time."""

    rows: int = 256
    width: int = 32

    def launch(self, kernel: Any, result: cute.Tensor, *others: Any) -> None:
        grid = cute.ceil_div(result.shape[-1], self.width)
        kernel(self, result, *others).launch(grid=grid, block=_DEFAULT_THREADS, use_pdl=has_pdl())


def persistent(config: RowConfig, machine: Machine, loaded_bytes: int) -> RowConfig:
    """With as many blocks as run at once, for a kernel that loads so many bytes for an element."""
    blocks = max(_RESIDENT_THREADS // config.threads, 1)
    config = config._replace(grid=max(machine.multiprocessors * blocks // config.cluster, 1))
    is_pipelined = config.rows <= _MAX_PIPELINED_ROWS and not config.is_looped
    if not is_pipelined or machine.runs_loops or not machine.target.has(Feature.PTX):
        return _with_bound(config) if _is_blackwell(machine) else config
    room = machine.target.shared.capacity // blocks - _REDUCTION_BYTES
    stages = min(room // (config.rows * config.width * loaded_bytes), _MAX_STAGES)
    return config._replace(stages=max(stages, 1), min_blocks=blocks)


class TotalConfig(NamedTuple):
    """For a sum over all rows: one cluster takes them, and each of its blocks `rows` at a time."""

    rows: int
    threads: int
    cluster: int = 1

    def launch(self, kernel: Any, *arguments: Any) -> None:
        cluster = self.cluster if self.cluster > 1 else None
        kernel(self, *arguments).launch(grid=self.cluster, cluster=cluster, block=self.threads)


def choose_total_config(machine: Machine) -> TotalConfig:
    return TotalConfig(8 * _DEFAULT_THREADS, _DEFAULT_THREADS, _largest_cluster(machine))


class TransposeConfig(NamedTuple):
    """A block takes `rows` by `width` elements of the source."""

    rows: int
    width: int
    threads: int

    def counts(self, x: cute.Tensor) -> tuple[Any, Any, Any]:
        """The number of matrices, of tiles across one, and of tiles down it."""
        *matrices, rows, columns = x.shape
        across, down = cute.ceil_div(columns, self.width), cute.ceil_div(rows, self.rows)
        return cute.size(tuple(matrices)), across, down

    def launch(self, kernel: Any, x: cute.Tensor, y: cute.Tensor) -> None:
        kernel(self, x, y).launch(grid=cute.size(self.counts(x)), block=self.threads)


def choose_transpose_config(
    machine: Machine, shape: Sequence[int], element_bytes: int
) -> TransposeConfig:
    is_large = min(shape[-2:]) >= _LARGE_SIDE and prod(shape) * element_bytes >= _LARGE_BYTES
    max_bytes = _TRANSPOSE_TILE_BYTES * (1 + is_large)
    if machine.runs_loops:  # L1 holds the source, a copy, the result and the next tile.
        max_bytes = machine.caches.l1 // 4
    side = next((x for x in (128, 64) if x * x * element_bytes <= max_bytes), 32)
    threads = max(side * side * element_bytes // _KEPT_BYTES, _MIN_THREADS)
    return TransposeConfig(side, side, threads)
