"""Atomics and fences. They are the processor's own, since other cores run other blocks.

For the checker, every release is ordered before every later acquire in its scope, whatever their
addresses. That can hide a race, but never makes one up.
"""

from __future__ import annotations

from typing import Any

from cute.arch.numbers import fmax, fmin
from cute.core.numeric import DTYPES, DType, Float, Float32, Int64, Uint16, Uint32, Uint64, select
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu.abi import code
from cute.executor import clocks
from cute.executor.language import String, Word, Words, native, pick
from cute.executor.numbers import flushed
from cute.executor.polling import note_effect
from cute.executor.state import Thread
from cute.isa.instructions import ATOMIC_TYPES


def _is(order: Any, wanted: str) -> Any:
    return (order == code("order", wanted)) | (order == code("order", "acq_rel"))


def _spans_blocks(scope: Any) -> Any:
    return scope != code("scope", "cta")


@native
def before_write(thread: Thread, order: Word, scope: Word) -> None:
    if _is(order, "release"):
        if _spans_blocks(scope):
            clocks.release(thread, thread.cluster.atomics)
        clocks.release(thread, thread.block.atomics)
    else:
        clocks.release_relaxed(thread, thread.cluster.atomics, _spans_blocks(scope))


@native
def acquire_in_scope(thread: Thread, scope: Word) -> None:
    clocks.acquire(thread, thread.block.atomics.gathering)
    if _spans_blocks(scope):
        clocks.acquire(thread, thread.cluster.atomics.gathering)


@native
def after_read(thread: Thread, order: Word, scope: Word) -> None:
    thread.has_used_atomics = True
    if _is(order, "acquire"):
        acquire_in_scope(thread, scope)


def combined(
    dtype: DType, operation: Any, old: Any, value: Any, expected: Any, flushes: Any
) -> Any:
    """`old` and the result are unsigned integers as wide as `dtype`."""
    bits = type(old)
    a, b = (bits(each).bitcast(dtype) for each in (old, value))
    total = select(flushes, flushed(flushed(a) + flushed(b)), a + b) if dtype is Float32 else a + b
    results = {"add": total, "exch": b, "cas": select(old == bits(expected), b, a)}
    if issubclass(dtype, Float):
        results |= {"min": fmin(a, b), "max": fmax(a, b)}
    else:
        results |= {"min": select(b < a, b, a), "max": select(b > a, b, a)}
        results |= {"and": a & b, "or": a | b, "xor": a ^ b}
        results |= {"inc": select(a >= b, 0, a + 1), "dec": select((a == 0) | (a > b), b, a - 1)}
    return bits(
        pick(operation, {code("operation", k): x.bitcast(bits) for k, x in results.items()})
    )


@native
def bytes_in(element: Word) -> Word:
    return pick(element, {code("element", name): DTYPES[name].width // 8 for name in ATOMIC_TYPES})


@native
def read_element(place: Word, element: Word) -> Word:
    value = Int64(0)
    for bits in (Uint16, Uint32, Uint64):
        if bytes_in(element) == bits.width // 8:
            value = Int64(c.load(place, bits))
    return value


@native
def update(
    place: Word, element: Word, operation: Word, value: Word, expected: Word, flushes: Word
) -> Word:
    """Returns what was there. With `flushes`, an f32 sum treats subnormals as zeros."""
    result = value
    for name in ATOMIC_TYPES:
        if element == code("element", name):
            bits = DTYPES[f"u{DTYPES[name].width}"]
            found, is_done = c.load(place, bits), False
            while not is_done:
                old = found
                new = combined(DTYPES[name], operation, old, value, expected, flushes)
                found = c.compare_and_swap(place, old, new)
                is_done = found == old
            result = Int64(found)
    return result


@native
def reduce_into(target: Word, source: Word, size: Word, element: Word, operation: Word) -> None:
    for offset in range(0, size, bytes_in(element)):
        update(target + offset, element, operation, read_element(source + offset, element), 0, True)


@native
def atomic(
    thread: Thread,
    site: String,
    place: Word,
    element: Word,
    order: Word,
    scope: Word,
    value: Word,
    expected: Word,
    operation: Word,
) -> Word:
    cluster = thread.cluster
    is_global = not 0 <= place - cluster.address < cluster.mapped_bytes
    before_write(thread, order, scope)
    old = update(place, element, operation, value, expected, is_global)
    # Another core may have changed it since, or changed it back: so ask what this one did.
    after = Words(c.stack(8))
    after[0] = old
    update(after, element, operation, value, expected, is_global)
    note_effect(thread, site, after[0] != old)
    after_read(thread, order, scope)
    return old


@native
def atomic_load(
    thread: Thread, site: String, place: Word, element: Word, order: Word, scope: Word
) -> Word:
    value = read_element(place, element)
    c.memory_fence()
    after_read(thread, order, scope)
    return value


@native
def atomic_store(
    thread: Thread, site: String, place: Word, element: Word, order: Word, scope: Word, value: Word
) -> None:
    atomic(thread, site, place, element, order, scope, value, 0, code("operation", "exch"))


@native
def fence(thread: Thread, site: String, scope: Word) -> None:
    c.memory_fence()
    if thread.has_used_atomics:
        acquire_in_scope(thread, scope)
    clocks.release_fence(thread, _spans_blocks(scope))
