"""Running a function once with timers, and reading their records."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from cute import executor
from cute.autotune import devices
from cute.compiler.ahead_of_time import compile_as_called
from cute.compiler.compiled import CompiledFunction
from cute.errors import ArgumentError
from cute.profiling.timeline import Timeline, TimelineEvent
from cute.profiling.timers import RECORD_WORDS, Site, TimedKernel, count_warps, instrument
from cute.runtime import dlpack

MAX_EVENTS = 1 << 20


def profile(
    function: Callable[..., Any],
    /,
    *args: Any,
    block: int | Sequence[int] = 0,
    max_events: int = 4096,
) -> Timeline:
    """Run a function once, and record when the warps of one block wait, copy and multiply.

    A copy of the function is compiled with timers, so no other call pays for them. The call has its
    usual effects on the arguments. On the CPU the events and their order are real, but their times
    are the executor's.

    Args:
        function: A jit function, or what `cute.compile` or `cute.kernels.compile` returned.
        args: Its arguments.
        block: The position in the launched grid of the block to record. A persistent or swizzled
            launch numbers its blocks along x.
        max_events: How many events each warp records. Later ones are left out.

    Returns:
        The events of each kernel. If a kernel is launched several times, only its last launch is
        recorded.

    Raises:
        ArgumentError: If no argument is an array, or if the block records no event.
    """
    position = (*block, 0, 0)[:3] if isinstance(block, Sequence) else (block, 0, 0)
    if not all(type(each) is int and 0 <= each < 2**31 for each in position):
        raise ArgumentError(
            f"{block!r:.80} is not a position in a grid", fix="pass an int, or up to three of them."
        )
    if type(max_events) is not int or not 0 < max_events <= MAX_EVENTS:
        raise ArgumentError(
            f"cannot record {max_events!r:.80} events", fix=f"pass 1 to {MAX_EVENTS:,}."
        )
    compiled = (
        function if isinstance(function, CompiledFunction) else compile_as_called(function, args)
    )
    if not (arrays := list(filter(dlpack.is_array, compiled._flatten(args, {})))):
        raise ArgumentError(
            f"no argument of {compiled.__name__} is an array, so its device is not known",
            fix="pass at least one array.",
        )
    text, target = compiled.mlir, compiled._program.target
    with devices.opened(place := dlpack.describe(arrays[0], "an array").device, args) as device:
        records = np.zeros((count_warps(text, target), max_events, RECORD_WORDS), np.uint32)
        size = RECORD_WORDS * records.itemsize
        address = -(-device.allocate(records.nbytes + size) // size) * size
        device.write(address, records)
        timed = instrument(text, target, address, max_events, position)
        with ExitStack() as stack:
            if place[0] == dlpack.CPU:
                stack.callback(executor.register_memory(address, records.nbytes))
            compiled.with_module(timed.text)(*args)
        records = device.read(address, records.nbytes).view(np.uint32).reshape(records.shape)
    if not records.any():
        raise ArgumentError(
            f"block {position} of {compiled.__name__} recorded no wait, copy or MMA",
            fix="name a block of the grid that has work to do.",
        )
    events = (x for kernel in timed.kernels for x in _events(kernel, timed.sites, records))
    return Timeline(tuple(events), devices.name_of(place), bool(records[:, -1, 0].any()))


def _events(kernel: TimedKernel, sites: list[Site], records: Any) -> Iterator[TimelineEvent]:
    own = records[kernel.first : kernel.first + len(kernel.roles)]
    if not len(firsts := own[own[:, 0, 0] > 0, 0, 1]):
        return
    origin = firsts[(firsts - firsts[0]).view(np.int32).argmin()]
    for warp, role in enumerate(kernel.roles):
        # The counter wraps at 32 bits, so each time is found from the one before.
        numbers, times = own[warp, :, 0], own[warp, :, 1:3].ravel()
        steps = np.diff(times, prepend=origin).view(np.int32).astype(np.int64)
        spans = steps.cumsum().reshape(-1, 2).tolist()
        is_current = (numbers > 0) & (steps[::2] >= 0)  # The rest are left from an earlier launch.
        for at in range(len(numbers) if is_current.all() else is_current.argmin()):
            yield TimelineEvent(kernel.name, warp, role, *sites[numbers[at] - 1], *spans[at])
