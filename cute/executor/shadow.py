"""Shadow memory: what the checker knows about each part of global memory that a launch touches.

All the cores share it, and it lasts until the launch ends. Memory is divided into lines, which a
radix tree finds by address, so that untouched memory costs nothing. A line is divided into granules
as large as its narrowest access so far, and each of its planes has a word for each granule.
"""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Int64
from cute.dialects.ir.builder import current
from cute.dialects.targets import native as c
from cute.executor.fibers import switch
from cute.executor.heap import out_of_memory
from cute.executor.language import Embedded, Field, Struct, Word, Words, clear, libc, native
from cute.executor.state import Worker

LINE_BYTES = 512
PLANES = 5
_LINE_BITS, _LEVEL_BITS, _LEVELS = 9, 10, 4
_WIDEST_GRANULE_BITS = 4
_CHUNK_BYTES = 1 << 18
_RELEASE_ORDERING = "5"


class Line(Struct):
    """A granule has ``1 << granule_bits`` bytes. `flags` lists the line's `releases.Flag`s."""

    lock = Field()
    granule_bits = Field()
    planes = Embedded(Words, PLANES)
    flags = Field("Flag")


@native
def allocate_for_launch(worker: Worker, size: Word) -> Word:
    """The address of `size` zeros, which last until the launch ends. `size` is a multiple of 8."""
    if worker.heap + size > worker.heap_end:
        chunk_bytes = max(size + 8, _CHUNK_BYTES)
        chunk = Words(libc("malloc", chunk_bytes))
        if not chunk.exists:
            out_of_memory(worker, chunk_bytes)
        chunk[0], worker.chunks = worker.chunks, chunk
        worker.heap, worker.heap_end = chunk.address + 8, chunk.address + chunk_bytes
    start = worker.heap
    worker.heap += size
    clear(start, size)
    return start


@native
def free_shadow(worker: Worker) -> None:
    while (chunk := worker.chunks).exists:
        worker.chunks = chunk[0]
        libc("free", chunk, result="void")


@native
def lock(worker: Worker, ptr: Word) -> None:
    """A core that reports a fault keeps its locks, so those that wait for one stop too."""
    while worker.launch.worker_count > 1 and c.compare_and_swap(ptr, Int64(0), 1) != 0:
        if worker.launch.is_stopped:
            switch(c.stack(8), worker.exit_stack_pointer)
        libc("sched_yield")


def unlock(ptr: Any) -> None:
    current().operation("llvm.fence", attributes={"ordering": _RELEASE_ORDERING})
    Words(ptr)[0] = 0


@native
def add_to_tree(worker: Worker, link: Word, is_line: Word) -> Word:
    """Fill an empty link of the tree, unless another core does so first."""
    made = allocate_for_launch(worker, Line.size if is_line else 8 << _LEVEL_BITS)
    if is_line:
        Line(made).granule_bits = _WIDEST_GRANULE_BITS
    return c.compare_and_swap(link, Int64(0), made) or made


@native
def lock_line(worker: Worker, address: Word) -> Line:
    """The line that holds `address`. The caller unlocks it."""
    link = Words(worker.launch.address_of("shadow"))
    for level in range(_LEVELS):
        shift = _LINE_BITS + (_LEVELS - 1 - level) * _LEVEL_BITS
        table = Words(link[0] or add_to_tree(worker, link, False))
        link = table.at(address >> shift & (1 << _LEVEL_BITS) - 1)
    line = Line(link[0] or add_to_tree(worker, link, True))
    lock(worker, line.address_of("lock"))
    return line


@native
def plane_of(worker: Worker, line: Line, number: Word) -> Words:
    """It is made on first use."""
    if not line.planes[number]:
        line.planes[number] = allocate_for_launch(worker, 8 * LINE_BYTES >> line.granule_bits)
    return Words(line.planes[number])


@native
def split_granules(worker: Worker, line: Line, granule_bits: Word) -> None:
    """Make the granules smaller. Each starts with the words of the one that it was part of."""
    halvings, line.granule_bits = line.granule_bits - granule_bits, granule_bits
    for number in range(PLANES):
        if (old := Words(line.planes[number])).exists:
            line.planes[number] = 0
            new = plane_of(worker, line, number)
            for index in range(LINE_BYTES >> granule_bits):
                new[index] = old[index >> halvings]
