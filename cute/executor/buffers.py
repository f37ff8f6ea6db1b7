"""AMD's loads and stores of raw buffers, with the range check of section 9.1.5 of the CDNA3 ISA.

What passes that check is an ordinary access to global memory, so it must lie in an argument.
"""

from __future__ import annotations

from cute.core.numeric import select
from cute.dialects.targets.cpu.abi import Use
from cute.errors import MemoryAccessError
from cute.executor.global_races import access_global
from cute.executor.language import String, Word, clear, libc, native
from cute.executor.registers import store_through
from cute.executor.reports import fault
from cute.executor.state import Thread

_DWORD_BYTES = 4


@native
def bytes_in_range(thread: Thread, site: String, capacity: Word, offset: Word, size: Word) -> Word:
    """How much of an access takes place. Each dword is in range if it starts in the buffer."""
    inside = min(max(capacity - offset, 0), size)
    if inside % min(size, _DWORD_BYTES):
        # The ISA's rule would let this dword reach past the end of the buffer.
        text = "accesses {} bytes at offset {} of a buffer of {}, which ends inside one component"
        fix = "make the buffer's size a multiple of 4 bytes, or use narrower accesses at its end."
        fault(thread, site, MemoryAccessError, text, size, offset, capacity, fix=fix)
    return inside


def _piece_bytes(address: Word, inside: Word, size: Word) -> Word:
    """The hardware asks only that dwords be aligned. A whole aligned access is checked faster."""
    is_whole = (inside == size) & (size & size - 1 == 0) & (address & size - 1 == 0)
    return select(is_whole, size, select(size < _DWORD_BYTES, size, _DWORD_BYTES))


@native
def buffer_load(
    thread: Thread,
    site: String,
    base: Word,
    origin: Word,
    capacity: Word,
    offset: Word,
    data: Word,
    size: Word,
) -> None:
    inside = bytes_in_range(thread, site, capacity, offset, size)
    piece = _piece_bytes(base + offset, inside, size)
    clear(data, size)
    for at in range(0, inside, piece):
        source = access_global(thread, site, base + offset + at, origin, piece, Use.READS)
        libc("memcpy", data + at, source, piece)


@native
def buffer_store(
    thread: Thread,
    site: String,
    base: Word,
    origin: Word,
    capacity: Word,
    offset: Word,
    data: Word,
    size: Word,
) -> None:
    inside = bytes_in_range(thread, site, capacity, offset, size)
    piece = _piece_bytes(base + offset, inside, size)
    for at in range(0, inside, piece):
        store_through(thread, site, base + offset + at, origin, piece, data + at, False)
