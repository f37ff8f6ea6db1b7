"""TMA descriptors that kernels keep in memory, and edit.

TMA caches descriptors, so it sees an edit only after a release and then an acquire. Releases are
counted for the whole process: the checker may take another block's for the one that is missing.
"""

from __future__ import annotations

from cute.dialects.targets.cpu.abi import ALL_LANES, Use, code
from cute.errors import MemoryAccessError, RaceError
from cute.executor.global_memory import check_in_tensor
from cute.executor.language import String, Word, Words, fetch_and_add, libc, module, native
from cute.executor.reports import fault
from cute.executor.shared_memory import access_shared, check_aligned
from cute.executor.state import Thread
from cute.executor.tma import MAP_MAGIC, UNIT, TensorMap
from cute.executor.warps import Collective, converge
from cute.isa.nvidia.tma import MAP_ALIGNMENT, MAP_BYTES

_MAX_STRIDE = 1 << 40


def _releases() -> Words:
    return Words(module.get().word("map_releases"))


@native
def check_is_map(thread: Thread, site: String, map: TensorMap) -> TensorMap:
    if map.magic != MAP_MAGIC:
        text, fix = "uses memory that holds no TMA descriptor", "fill it with copy_tensormap first."
        fault(thread, site, MemoryAccessError, text, fix=fix)
    return map


@native
def checked_map_address(
    thread: Thread, site: String, address: Word, origin: Word, use: Word
) -> TensorMap:
    check_in_tensor(thread, site, address, origin, MAP_BYTES, use)
    check_aligned(thread, site, address, MAP_ALIGNMENT)
    return TensorMap(address)


@native
def read_map(
    thread: Thread, site: String, map: Word, offset: Word, result: Word, count: Word
) -> None:
    libc("memcpy", result, map + offset, UNIT)


@native
def map_in_memory(thread: Thread, site: String, address: Word, origin: Word) -> Word:
    map = check_is_map(thread, site, checked_map_address(thread, site, address, origin, Use.READS))
    if map.awaited_release and thread.cluster.launch.is_checked:
        text = "copies with a TMA descriptor whose last edit TMA may not have seen"
        fix = "after an edit, call fence_tma_desc_release and then fence_tma_desc_acquire."
        fault(thread, site, RaceError, text, fix=fix)
    return address


@native
def edit_map(
    thread: Thread, site: String, map: TensorMap, value: Word, field: Word, ordinal: Word
) -> None:
    check_is_map(thread, site, map)
    if field == code("map_field", "global_dim"):
        map.extents[ordinal] = value
    elif field == code("map_field", "global_address"):
        check_aligned(thread, site, value, UNIT)
        map.first = value
    else:
        if value % UNIT or not 0 <= value < _MAX_STRIDE:
            text = "gives a TMA descriptor a stride of {} bytes"
            fix = f"use a multiple of {UNIT}, from 0 up to 2^40."
            fault(thread, site, MemoryAccessError, text, value, fix=fix)
        map.strides[ordinal] = value
    map.awaited_release = _releases()[0] + 1


@native
def edit_shared_map(
    thread: Thread, site: String, address: Word, value: Word, field: Word, ordinal: Word
) -> None:
    map = access_shared(thread, site, address, MAP_BYTES, Use.WRITES)
    edit_map(thread, site, map, value, field, ordinal)


@native
def edit_global_map(
    thread: Thread,
    site: String,
    address: Word,
    origin: Word,
    value: Word,
    field: Word,
    ordinal: Word,
) -> None:
    map = checked_map_address(thread, site, address, origin, Use.WRITES)
    edit_map(thread, site, map, value, field, ordinal)


@native
def release_maps(thread: Thread, site: String) -> None:
    fetch_and_add(_releases(), 1)


@native
def publish_map(thread: Thread, site: String, target: Word, origin: Word, source: Word) -> None:
    edited = check_is_map(thread, site, access_shared(thread, site, source, MAP_BYTES, Use.READS))
    if converge(thread, site, Collective.SYNC + Collective.VARIANT, ALL_LANES):
        map = checked_map_address(thread, site, target, origin, Use.WRITES)
        libc("memcpy", map, edited, MAP_BYTES)
        map.awaited_release = fetch_and_add(_releases(), 1) + 1


@native
def acquire_map(thread: Thread, site: String, address: Word, origin: Word) -> None:
    map = checked_map_address(thread, site, address, origin, Use.READS)
    if map.magic == MAP_MAGIC and 0 < map.awaited_release <= _releases()[0]:
        map.awaited_release = 0
