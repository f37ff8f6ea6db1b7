"""Writing the message of a fault, and ending the launch with it."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Int64
from cute.dialects.targets import native as c
from cute.errors import CuteError
from cute.executor.fibers import switch
from cute.executor.language import String, Word, Words, libc, module, native, unravel
from cute.executor.state import MESSAGE_BYTES, NAME_BYTES, Launch, SharedArray, Thread, Worker
from cute.runtime.native import error_kind

_FIX_BYTES = 512


@native
def name_of_actor(worker: Worker, cluster_index: Word, actor: Word) -> String:
    """A thread of any cluster, even one that has ended. A message can use two names at a time."""
    launch, positions = worker.launch, Words(c.stack(9 * Words.size))
    block_actors = launch.actors // launch.cluster_blocks
    thread, block, cluster = positions, positions.at(3), positions.at(6)
    unravel(actor % block_actors, launch.block, thread)
    unravel(actor // block_actors, launch.cluster, block)
    unravel(cluster_index, launch.clusters_along, cluster)
    for axis in range(3):
        block[axis] += cluster[axis] * launch.cluster[axis]
    worker.names_made += 1
    name = worker.names.address + worker.names_made % 2 * NAME_BYTES
    shown = [positions[index] for index in range(6)]
    module.get().format(name, NAME_BYTES, "thread ({},{},{}) of block ({},{},{})", *shown)
    return String(name)


@native
def name_of(thread: Thread) -> String:
    return String(name_of_actor(thread.cluster.worker, thread.cluster.index, thread.actor))


def log(worker: Worker, text: str, *values: Any) -> None:
    """Append to the worker's error message. A field can also show a `String` or a `Thread`."""
    named = (name_of(value) if isinstance(value, Thread) else value for value in values)
    shown = [c.Text(value.address) if isinstance(value, String) else value for value in named]
    end, capacity = worker.message.address + worker.message_length, MESSAGE_BYTES - _FIX_BYTES
    module.get().format(end, capacity - worker.message_length, text, *shown)
    worker.message_length += libc("strlen", end)


@native
def halt(worker: Worker, error: String, fix: String) -> None:
    """Stop the launch with the worker's message, unless another got there first. Never returns."""
    launch = worker.launch
    if c.compare_and_swap(launch.address_of("is_stopped"), Int64(0), 1) == 0:
        launch.error = error
        parts = c.Text(worker.message.address), c.Text(fix.address)
        module.get().format(launch.message.address, MESSAGE_BYTES, "{}\nFix: {}", *parts)
    switch(c.stack(8), worker.exit_stack_pointer)


def stop(worker: Worker, error: type[CuteError], fix: Any) -> None:
    halt(worker, error_kind(error), fix)


def fault(
    thread: Thread, site: String, error: type[CuteError], text: str, *values: Any, fix: str
) -> None:
    """End the launch because `thread` does what `text` says."""
    log(thread.cluster.worker, f"{{}} {text}\nat {{}}", thread, *values, site)
    stop(thread.cluster.worker, error, fix)


@native
def trap(thread: Thread, site: String, error: String, problem: String, fix: String) -> None:
    log(thread.cluster.worker, "{}\nin {}\nat {}", problem, thread, site)
    halt(thread.cluster.worker, error, fix)


@native
def array_at(launch: Launch, offset: Word) -> SharedArray:
    for index in range(launch.array_count):
        array = launch.arrays.at(index)
        if 0 <= offset - array.start < array.count * array.element_bytes:
            return array  # type: ignore[no-any-return]
    return SharedArray()


@native
def log_element(worker: Worker, array: SharedArray, offset: Word) -> None:
    if array.exists:
        index = (offset - array.start) // array.element_bytes
        log(
            worker, "element {} of a shared array of {} {}s", index, array.count, array.element_type
        )
    else:
        log(worker, "byte {} of shared memory", offset)


@native
def log_allocation(worker: Worker, array: SharedArray) -> None:
    if array.exists:
        log(worker, "\nThe array is allocated\nat {}", array.site)
