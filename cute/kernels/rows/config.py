"""How rows are shared among blocks. Every such choice for a machine is made here."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import cute
from cute.kernels.variants import Machine

_KEPT_BYTES = 128
"""In a thread's registers. With more, a multiprocessor has too few blocks to keep memory busy."""
_FEWEST_THREADS, _USUAL_THREADS, _MOST_THREADS = 128, 256, 512
_SHARED_BYTES = 32 << 10
"""With no more than this for each block, registers limit how many run, not shared memory."""
_STAGED_REGISTERS = 80
"""They hold a thread's part of a weight, and let as many blocks run as shared memory does."""
_NARROWEST, _MOST_ROWS = 8, 128
_MOST_OF_SHORT_ROWS = 32
"""Elements of a thread that has several rows, and so several sums to keep too."""
_CACHED_BYTES, _LOOPED_ELEMENTS = 128 << 10, 8192
"""What a core keeps of a row; and about how many elements make a block worth its start."""
_TURNED_BYTES = 16 << 10
"""A tile of a transpose. A core takes half: its first cache holds the source's lines too. Twice as
much, with longer runs in memory, is quicker on a GPU that a large matrix keeps busy."""
_LARGE_SIDE, _LARGE_BYTES = 512, 32 << 20


class RowConfig(NamedTuple):
    """A block holds `rows` by `width` elements at a time, and `cluster` blocks share those rows.

    Unless it `is_looped`, these tiles cover the rows, which are then read only once. A block
    may keep up to `shared_bytes` in shared memory. If it `is_staged`, the rows wait there.
    """

    rows: int
    width: int
    threads: int
    cluster: int = 1
    is_looped: bool = False
    min_blocks: int = 0
    shared_bytes: int = 0
    is_staged: bool = False

    def within(self, machine: Machine, registers: int) -> RowConfig:
        """With no more for each thread, unless it has several rows or parts to keep sums of."""
        if self.rows > 1 or self.is_looped:
            return self
        available = machine.target.registers.per_multiprocessor
        return self._replace(min_blocks=available // (registers * self.threads))

    def staged(self, machine: Machine) -> RowConfig:
        """In a large cluster, with half the threads, so that more rows are on their way at once."""
        if self.cluster <= 2 or not self.shared_bytes:
            return self
        halved = self._replace(is_staged=True, threads=self.threads // 2)
        return halved.within(machine, _STAGED_REGISTERS)

    def launch(self, kernel: Any, x: cute.Tensor, *others: Any) -> None:
        kernel(self, x, *others).launch(
            grid=(cute.ceil_div(cute.size(x.shape[:-1]), self.rows), self.cluster),
            cluster=(1, self.cluster) if self.cluster > 1 else None,
            block=self.threads,
            min_blocks_per_mp=self.min_blocks,
        )


def _rounded(count: int, bits: int = 2) -> int:
    """Up to so many significant bits, so that few sizes need a binary of their own."""
    unit = 1 << max((count - 1).bit_length() - bits, 0)
    return -(-count // unit) * unit


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _largest_cluster(machine: Machine) -> int:
    return 1 if machine.runs_loops else machine.target.max_cluster_blocks


def _config_of_loops(columns: int, kept_bytes: int) -> RowConfig:
    if columns * max(kept_bytes, 4) > _CACHED_BYTES:
        return RowConfig(1, _LOOPED_ELEMENTS, _USUAL_THREADS, is_looped=True)
    width = cute.round_up(_rounded(columns, bits=4), _NARROWEST)
    return RowConfig(max(_LOOPED_ELEMENTS // 4 // _power_of_two(width), 1), width, _USUAL_THREADS)


def choose_config(machine: Machine, columns: int, kept_bytes: int) -> RowConfig:
    """For a kernel that keeps so many bytes in registers for each element of a row."""
    if machine.runs_loops:
        return _config_of_loops(columns, kept_bytes)
    share = _KEPT_BYTES // max(kept_bytes, 2)
    elements = _FEWEST_THREADS * min(share, _MOST_OF_SHORT_ROWS)
    if 2 * columns <= elements:
        width = max(_rounded(columns), _NARROWEST)
        rows = min(elements // _power_of_two(width), _MOST_ROWS)
        return RowConfig(rows, width, _FEWEST_THREADS)
    cluster = min(_power_of_two(-(-columns // (_USUAL_THREADS * share))), _largest_cluster(machine))
    warp = machine.target.warp_size
    threads = warp * _rounded(-(-columns // (cluster * warp * share)))
    if threads <= _MOST_THREADS:
        shared_bytes = _SHARED_BYTES * (threads <= _USUAL_THREADS)
        return RowConfig(1, threads * share, threads, cluster, shared_bytes=shared_bytes)
    return RowConfig(1, _USUAL_THREADS * share, _USUAL_THREADS, cluster, is_looped=True)


class BandConfig(NamedTuple):
    """For sums down the columns: a block takes `width` of them, `rows` at a time."""

    rows: int
    width: int
    threads: int

    def launch(self, kernel: Any, sums: cute.Tensor, *others: Any) -> None:
        grid = cute.ceil_div(sums.shape[-1], self.width), sums.shape[0]
        kernel(self, sums, *others).launch(grid=grid, block=self.threads)


def choose_band_config(machine: Machine) -> BandConfig:
    return BandConfig(16, 256, _USUAL_THREADS)


class TotalConfig(NamedTuple):
    """For a sum over all rows: one cluster takes them, and each of its blocks `rows` at a time."""

    rows: int
    threads: int
    cluster: int = 1

    def launch(self, kernel: Any, *arguments: Any) -> None:
        cluster = self.cluster if self.cluster > 1 else None
        kernel(self, *arguments).launch(grid=self.cluster, cluster=cluster, block=self.threads)


def choose_total_config(machine: Machine) -> TotalConfig:
    return TotalConfig(8 * _USUAL_THREADS, _USUAL_THREADS, _largest_cluster(machine))


class TransposeConfig(NamedTuple):
    """A block takes `rows` by `width` elements of the source."""

    rows: int
    width: int
    threads: int

    def counts(self, x: cute.Tensor) -> tuple[Any, Any, Any]:
        """Of matrices, of tiles across one, and of tiles down it."""
        *matrices, rows, columns = x.shape
        across, down = cute.ceil_div(columns, self.width), cute.ceil_div(rows, self.rows)
        return cute.size(tuple(matrices)), across, down

    def launch(self, kernel: Any, x: cute.Tensor, y: cute.Tensor) -> None:
        kernel(self, x, y).launch(grid=cute.size(self.counts(x)), block=self.threads)


def choose_transpose_config(
    machine: Machine, shape: Sequence[int], element_bytes: int
) -> TransposeConfig:
    is_large = min(shape[-2:]) >= _LARGE_SIDE and prod(shape) * element_bytes >= _LARGE_BYTES
    most_bytes = _TURNED_BYTES // 2 if machine.runs_loops else _TURNED_BYTES * (1 + is_large)
    side = next((x for x in (128, 64) if x * x * element_bytes <= most_bytes), 32)
    threads = max(side * side * element_bytes // _KEPT_BYTES, _FEWEST_THREADS)
    return TransposeConfig(side, side, threads)
