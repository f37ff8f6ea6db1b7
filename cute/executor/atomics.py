"""Atomics and fences. They use the CPU's real ones, since other cores run other blocks."""

from __future__ import annotations

from typing import Any

from cute.arch.numbers import fmax, fmin
from cute.core.numeric import DTYPES, DType, Float, Float32, Int64, Uint16, Uint32, Uint64, select
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu.abi import Use, code
from cute.executor import clocks, global_races, releases
from cute.executor.language import String, Word, Words, native, pick
from cute.executor.numbers import flushed
from cute.executor.polling import record_effect
from cute.executor.shadow import Line, lock_line, unlock
from cute.executor.state import Thread
from cute.isa.instructions import ATOMIC_TYPES

_NARROW_SCOPES = {
    clocks.BLOCK: global_races.BLOCK_SCOPE,
    clocks.CLUSTER: global_races.CLUSTER_SCOPE,
}


def _is(order: Any, wanted: str) -> Any:
    return (order == code("order", wanted)) | (order == code("order", "acq_rel"))


def _is_global(thread: Thread, ptr: Any) -> Any:
    offset = ptr - thread.cluster.address
    return (offset < 0) | (offset >= thread.cluster.mapped_bytes)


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
def read_element(ptr: Word, element: Word) -> Word:
    value = Int64(0)
    for bits in (Uint16, Uint32, Uint64):
        if bytes_in(element) == bits.width // 8:
            value = Int64(c.load(ptr, bits))
    return value


@native
def update(
    ptr: Word, element: Word, operation: Word, value: Word, expected: Word, flushes: Word
) -> Word:
    """Returns the old value. With `flushes`, an f32 sum flushes subnormals to zero."""
    result = value
    for name in ATOMIC_TYPES:
        if element == code("element", name):
            bits = DTYPES[f"u{DTYPES[name].width}"]
            found, is_done = c.load(ptr, bits), False
            while not is_done:
                old = found
                new = combined(DTYPES[name], operation, old, value, expected, flushes)
                found = c.compare_and_swap(ptr, old, new)
                is_done = found == old
            result = Int64(found)
    return result


@native
def reduce_into(target: Word, source: Word, size: Word, element: Word, operation: Word) -> None:
    for offset in range(0, size, bytes_in(element)):
        update(target + offset, element, operation, read_element(source + offset, element), 0, True)


@native
def start_atomic(thread: Thread, ptr: Word) -> Line:
    """When checking, an atomic is performed and recorded under one lock."""
    if not thread.cluster.launch.is_checked:
        return Line()
    return Line(lock_line(thread.cluster.worker, ptr))


@native
def finish_atomic(
    thread: Thread,
    site: String,
    line: Line,
    ptr: Word,
    element: Word,
    order: Word,
    scope: Word,
    use: Word,
) -> None:
    if not line.exists:
        return
    is_global = _is_global(thread, ptr)
    widest = min(scope, select(is_global, clocks.GRID, clocks.CLUSTER))
    if is_global:
        now = global_races.own_record(thread, site, use | pick(scope, _NARROW_SCOPES))
        global_races.check_in_line(thread, thread.clock, now, line, ptr, bytes_in(element), 0)
    if not use & Use.READS:
        releases.end_sequence(thread, line, ptr)
    elif use & global_races.OBSERVES or _is(order, "acquire"):
        releases.observe_at(thread, line, ptr, widest, _is(order, "acquire"))
    if use & Use.WRITES:
        releases.release_at(thread, line, ptr, widest, _is(order, "release"))
    unlock(line.address_of("lock"))


@native
def apply_atomic(
    thread: Thread,
    site: String,
    ptr: Word,
    element: Word,
    operation: Word,
    value: Word,
    expected: Word,
) -> Word:
    flushes = _is_global(thread, ptr) & (thread.cluster.launch.gpu.flushes_atomics != 0)
    old = update(ptr, element, operation, value, expected, flushes)
    # Another core may have changed the memory since, so recompute the value that this atomic wrote.
    after = Words(c.stack(8))
    after[0] = old
    update(after, element, operation, value, expected, flushes)
    record_effect(thread, site, after[0] != old)
    return old


@native
def atomic(
    thread: Thread,
    site: String,
    ptr: Word,
    element: Word,
    order: Word,
    scope: Word,
    value: Word,
    expected: Word,
    operation: Word,
    is_result_used: Word,
) -> Word:
    line = start_atomic(thread, ptr)
    old = apply_atomic(thread, site, ptr, element, operation, value, expected)
    has_failed = operation == code("operation", "cas") and old != expected
    use = select(has_failed, 0, int(Use.WRITES)) | is_result_used * global_races.OBSERVES
    finish_atomic(thread, site, line, ptr, element, order, scope, use | Use.READS | Use.ATOMIC)
    return old


@native
def atomic_load(
    thread: Thread, site: String, ptr: Word, element: Word, order: Word, scope: Word
) -> Word:
    line = start_atomic(thread, ptr)
    value = read_element(ptr, element)
    c.memory_fence()
    use = int(Use.READS | Use.ATOMIC) | global_races.OBSERVES
    finish_atomic(thread, site, line, ptr, element, order, scope, use)
    return value


@native
def atomic_store(
    thread: Thread, site: String, ptr: Word, element: Word, order: Word, scope: Word, value: Word
) -> None:
    line = start_atomic(thread, ptr)
    apply_atomic(thread, site, ptr, element, code("operation", "exch"), value, 0)
    finish_atomic(thread, site, line, ptr, element, order, scope, Use.WRITES | Use.ATOMIC)


@native
def fence(thread: Thread, site: String, scope: Word) -> None:
    c.memory_fence()
    if thread.cluster.launch.is_checked:
        releases.acquire_observed(thread, min(scope, clocks.GRID))
        clocks.release_fence(thread, min(scope, clocks.GRID))
