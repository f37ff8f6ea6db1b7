"""Memory that lasts as long as a cluster, and the queues of asynchronous operations in it."""

from __future__ import annotations

from typing import Any, TypeVar

from cute.errors import LaunchError
from cute.executor.language import String, Word, Words, clear, libc, native
from cute.executor.reports import log, stop
from cute.executor.state import Cluster, Pending, Queue, Thread, Worker

_Pending = TypeVar("_Pending", bound=Pending)

_SMALLEST = 64
_CHUNK_BYTES = 1 << 18


@native
def out_of_memory(worker: Worker, size: Word) -> None:
    log(worker, "the CPU cannot get {} more bytes to run this kernel", size)
    stop(worker, LaunchError, "free some memory, or raise the limit on address space.")


@native
def size_class(size: Word) -> Word:
    doublings = size * 0
    while _SMALLEST << doublings < size:
        doublings += 1
    return doublings


@native
def allocate(cluster: Cluster, size: Word) -> Word:
    """The address of `size` zeros."""
    kind = size_class(size)
    found = Words(cluster.free[kind])
    if found.exists:
        cluster.free[kind] = found[0]
    else:
        rounded = _SMALLEST << kind
        if cluster.heap + rounded > cluster.heap_end:
            chunk_bytes = max(rounded + _SMALLEST, _CHUNK_BYTES)
            chunk = Words(libc("malloc", chunk_bytes))
            if not chunk.exists:
                out_of_memory(cluster.worker, chunk_bytes)
            chunk[0], cluster.chunks = cluster.chunks, chunk
            cluster.heap, cluster.heap_end = chunk.address + _SMALLEST, chunk.address + chunk_bytes
        found = Words(cluster.heap)
        cluster.heap += rounded
    clear(found, size)
    return found.address


@native
def deallocate(cluster: Cluster, memory: Words, size: Word) -> None:
    kind = size_class(size)
    memory[0], cluster.free[kind] = cluster.free[kind], memory


@native
def free_heap(cluster: Cluster) -> None:
    while (chunk := cluster.chunks).exists:
        cluster.chunks = chunk[0]
        libc("free", chunk, result="void")


@native
def append(queue: Queue, thread: Thread, site: String, size: Word) -> Pending:
    item = Pending(allocate(thread.cluster, size))
    item.thread, item.site, item.group = thread, site, queue.groups
    if queue.first.exists:
        queue.last.next = item
    else:
        queue.first = item
    queue.last = item
    return item


def enqueue(kind: type[_Pending], queue: Queue, thread: Thread, site: String) -> _Pending:
    """A new operation of the queue's open group."""
    return kind(append(queue, thread, site, kind.size))


@native
def take_before(queue: Queue, group: Word) -> Pending:
    """Remove the oldest operation, if it belongs to a group before `group`."""
    first: Any = queue.first
    if not first.exists or first.group >= group:
        return Pending()
    queue.first = first.next
    return Pending(first)
