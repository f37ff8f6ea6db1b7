"""The bounds of global memory, which is the arrays that the host function was given."""

from __future__ import annotations

from cute.core.numeric import Int64, select
from cute.errors import MemoryAccessError
from cute.executor.language import String, Word, Words, module, native
from cute.executor.reports import fault, log, stop
from cute.executor.shared_memory import verb_for
from cute.executor.state import Launch, Span, Tensor, Thread, Worker


@native
def are_modes_nested(tensor: Tensor) -> Word:
    """Whether each stride exceeds the span of all smaller ones.

    A sliding window's strides do not.
    """
    for mode in range(tensor.rank):
        step, reach = abs(tensor.strides[mode]), Int64(0)
        for other in range(tensor.rank):
            if other != mode and abs(tensor.strides[other]) <= step:
                reach += (tensor.extents[other] - 1) * abs(tensor.strides[other])
        if step and tensor.extents[mode] > 1 and reach >= step:
            return False
    return True


@native
def compute_span(tensor: Tensor, span: Span) -> None:
    low, high, elements = tensor.first, tensor.first + tensor.element_bytes, Int64(1)
    for mode in range(tensor.rank):
        extent, stride = tensor.extents[mode], tensor.strides[mode]
        reach = (extent - 1) * stride * tensor.element_bytes
        low, high = low + min(reach, 0), high + max(reach, 0)
        elements *= select(stride, extent, min(extent, 1))
    span.low, span.high = select(elements, low, tensor.first), select(elements, high, tensor.first)
    span.has_gaps = (
        elements * tensor.element_bytes < span.high - span.low and are_modes_nested(tensor) != 0
    )


@native
def is_element(tensor: Tensor, span: Span, address: Word) -> Word:
    """Whether a byte of the span belongs to the tensor, and not to a gap between its rows."""
    rest, used = (address - span.low) // tensor.element_bytes, Int64(0)
    for _ in range(tensor.rank):
        longest, step = Int64(0), Int64(0)
        for mode in range(tensor.rank):
            if not used >> mode & 1 and abs(tensor.strides[mode]) >= step:
                longest, step = Int64(mode), abs(tensor.strides[mode])
        used |= Int64(1) << longest
        rest -= min(rest // step, tensor.extents[longest] - 1) * step
    return rest == 0


@native
def distance(span: Span, address: Word) -> Word:
    return max(span.low - address, address - span.high + 1, 0)


@native
def nearest_tensor(launch: Launch, origin: Word, address: Word) -> Word:
    """The number of the tensor that an access was most likely meant for."""
    nearest, near = Int64(0), select(origin, origin, address)
    for index in range(launch.tensor_count):
        if launch.tensors.at(index).first == origin:
            return index
        if distance(launch.spans.at(index), near) < distance(launch.spans.at(nearest), near):
            nearest = Int64(index)
    return nearest


@native
def log_tuple(worker: Worker, items: Words, count: Word) -> None:
    log(worker, "(")
    for index in range(count):
        if index:
            log(worker, ",")
        log(worker, "{}", items[index])
    log(worker, ")")


@native
def report_out_of_bounds(
    thread: Thread, site: String, address: Word, origin: Word, size: Word, use: Word
) -> None:
    launch, worker = thread.cluster.launch, thread.cluster.worker
    if not launch.tensor_count:
        fix = "pass the memory to the jit function as an array."
        fault(thread, site, MemoryAccessError, "uses the address 0x{:x}", address, fix=fix)
    tensor = launch.tensors.at(nearest_tensor(launch, origin, address))
    offset = (address - tensor.first) // tensor.element_bytes
    text = "out of bounds: {} {} {} bytes at element offset {} of `{}`, whose layout is "
    log(worker, text, thread, verb_for(use), size, offset, tensor.name)
    log_tuple(worker, tensor.extents, tensor.rank)
    log(worker, ":")
    log_tuple(worker, tensor.strides, tensor.rank)
    log(worker, "\nat {}", site)
    stop(worker, MemoryAccessError, "guard the access with an `if` or a predicate.")


@native
def holds(launch: Launch, index: Word, address: Word) -> Word:
    tensor, span = launch.tensors.at(index), launch.spans.at(index)
    return not distance(span, address) and (
        not span.has_gaps or is_element(tensor, span, address) != 0
    )


@native
def is_intended(launch: Launch, index: Word, address: Word, origin: Word, size: Word) -> Word:
    """Whether an access within a tensor's span is to its elements, through a pointer into it."""
    if origin and origin != launch.tensors.at(index).first and not holds(launch, index, origin):
        for other in range(launch.tensor_count):
            if holds(launch, other, origin):
                return False
    return holds(launch, index, address) and holds(launch, index, address + size - 1)


@native
def set_external_pages(first: Word) -> None:
    Words(module.get().word("external"))[0] = first


@native
def is_external(launch: Launch, address: Word, origin: Word, size: Word) -> Word:
    """Whether an access is within registered external memory.

    A pointer derived from an argument may not reach it.
    """
    for index in range(launch.tensor_count):
        if origin and holds(launch, index, origin):
            return False
    page = Words(module.get().word("external"))[0]
    while page:
        for slot in range(Words(page)[1]):
            if Words(page)[2 + 2 * slot] <= address <= Words(page)[3 + 2 * slot] - size:
                return True
        page = Words(page)[0]
    return False


@native
def check_in_tensor(
    thread: Thread, site: String, address: Word, origin: Word, size: Word, use: Word
) -> None:
    """No access may leave the arrays, checked or not: it would damage the process."""
    launch = thread.cluster.launch
    for index in range(launch.tensor_count):
        span = launch.spans.at(index)
        is_within = span.low <= address <= span.high - size
        if is_within and (
            not launch.is_checked or is_intended(launch, index, address, origin, size)
        ):
            return
    if not is_external(launch, address, origin, size):
        report_out_of_bounds(thread, site, address, origin, size, use)
