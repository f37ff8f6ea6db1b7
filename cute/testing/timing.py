"""Timing a function on the device that its arguments are on."""

from __future__ import annotations

import builtins
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from typing import Any

from cute.arch.operands import immediate
from cute.atom.base import expect
from cute.errors import ArgumentError
from cute.runtime import dlpack, driver, gpus, hip, streams
from cute.runtime.arguments import HostPointer, TensorArgument
from cute.utils import HardwareInfo

_GPU_TYPES = (dlpack.CUDA, dlpack.ROCM)
_COUNTS = range(1 << 62)
_TIMES_L2 = 3
"""A cache does not evict in order, so it takes more than its size to push a workspace out."""
_DEFAULT_STREAMS = (0, 1)  # NULL and CU_STREAM_LEGACY


class JitArguments:
    """The arguments of one call, for `benchmark`.

    Args:
        *args: The positional arguments, which are kept as `args`.
        **kwargs: The keyword arguments, which are kept as `kwargs`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self._kept: list[Any] = []

    def add_to_scope(self, references: Any) -> None:
        """Keep other objects alive for as long as these arguments.

        Args:
            references: Any object, such as a list of the arrays that raw pointers point into.
        """
        self._kept.append(references)


def get_workspace_count(one_workspace_bytes: int, warmup_iterations: int, iterations: int) -> int:
    """Compute how many sets of arguments `benchmark` must rotate through to keep L2 cold.

    Args:
        one_workspace_bytes: The total size of the arrays in one set.
        warmup_iterations: As for `benchmark`.
        iterations: As for `benchmark`.

    Returns:
        Enough sets to fill L2 three times, but no more than there are calls.

    Raises:
        ArgumentError: If the size or `iterations` is not a positive integer.
    """
    size = immediate(one_workspace_bytes, "one_workspace_bytes", _COUNTS[1:])
    calls = sum(_call_counts(warmup_iterations, iterations))
    info = HardwareInfo(gpu[1] if (gpu := gpus.current()) else 0)
    return min(calls, _TIMES_L2 * info.get_l2_cache_size_in_bytes() // size + 1)


def _call_counts(warmup_iterations: int, iterations: int) -> tuple[int, int]:
    return (
        immediate(warmup_iterations, "warmup_iterations", _COUNTS),
        immediate(iterations, "iterations", _COUNTS[1:]),
    )


def _workspaces(given: Any, generate: Callable[[], Any] | None, count: int) -> list[JitArguments]:
    count = immediate(count, "workspace_count", _COUNTS[1:])
    if generate is None and count > 1:
        raise ArgumentError(
            f"there is no workspace_generator to make {count} sets of arguments",
            fix="pass one that returns a new JitArguments; or, for one set, `kernel_arguments`.",
        )
    made = [] if given is None else [given]
    while generate and len(made) < count:
        made.append(generate())
    made = made or [JitArguments()]
    return [expect(each, JitArguments, "cute.testing.JitArguments") for each in made]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value.array if isinstance(value, TensorArgument) else value


def _gpu_of(arguments: list[Any]) -> tuple[int, int] | None:
    """With no array to go by, a function runs on a GPU if there is one."""
    places = {each.__dlpack_device__() for each in arguments if dlpack.is_array(each)}
    found = {(int(kind), int(index)) for kind, index in places if kind in _GPU_TYPES}
    if len(found) > 1:
        raise ArgumentError(
            f"the arguments are on the GPUs {sorted(index for _, index in found)}",
            fix="time one GPU at a time.",
        )
    has_pointer = not driver.is_hidden() and any(
        isinstance(each, HostPointer) for each in arguments
    )
    if not found and (has_pointer or not places):
        return gpus.current() or ((dlpack.CUDA, driver.current_device()) if has_pointer else None)
    return found.pop() if found else None


def _named_stream(arguments: list[Any], stream: Any) -> int | None:
    named = [*filter(streams.is_stream, arguments), *([] if stream is None else [stream])]
    handles = set(map(streams.handle_of, named))
    if len(handles) > 1:
        raise ArgumentError(
            f"`stream` and the arguments name the streams {', '.join(map(hex, sorted(handles)))}, "
            "but only the work on one can be timed",
            fix="use one stream for both, or leave `stream` out.",
        )
    return handles.pop() if handles else None


def _seconds_on_gpu(
    device: int,
    stream: int | None,
    use_graph: bool,
    warm_up: Callable[[], None],
    work: Callable[[], None],
) -> float:
    if use_graph and stream in _DEFAULT_STREAMS:
        raise ArgumentError(
            "a CUDA graph cannot be captured on the default stream",
            fix="name a stream of your own, or none at all.",
        )
    with driver.using_device(device), ExitStack() as stack:
        if stream is None:
            stream = (
                stack.enter_context(streams.temporary()) if use_graph else streams.current(device)
            )
        stack.enter_context(streams.using(device, stream))
        driver.synchronize()  # The arguments may have been filled on another stream.
        warm_up()
        return streams.seconds_taken(
            stream, stack.enter_context(streams.captured(stream, work)) if use_graph else work
        )


def _seconds_on_amd_gpu(
    device: int,
    stream: int | None,
    use_graph: bool,
    warm_up: Callable[[], None],
    work: Callable[[], None],
) -> float:
    if use_graph:
        raise ArgumentError(
            "graphs cannot be timed on an AMD GPU", fix="pass use_cuda_graphs=False."
        )
    stream = streams.current(device) if stream is None else stream
    with hip.using_device(device), streams.using(device, stream):
        hip.synchronize()  # The arguments may have been filled on another stream.
        warm_up()
        return hip.seconds_taken(stream, work)


def benchmark(
    callable: Callable[..., Any],
    *,
    warmup_iterations: int = 10,
    iterations: int = 100,
    stream: Any = None,
    kernel_arguments: JitArguments | None = None,
    workspace_generator: Callable[[], JitArguments] | None = None,
    workspace_count: int = 1,
    use_cuda_graphs: bool = False,
) -> float:
    """Measure the mean time of a call, after a warm-up.

    On a GPU, events time one stream. For CPU arrays this measures the wall time.

    Args:
        callable: The function to time.
        warmup_iterations: How many calls to make before timing.
        iterations: How many calls to time.
        stream: The stream to make current and to time. By default it is the one among the
            arguments, or else the current one.
        kernel_arguments: The first set of arguments. By default the function is given none.
        workspace_generator: A function that returns a new set of arguments.
        workspace_count: How many sets the calls rotate through. `get_workspace_count` says how many
            keep L2 cold.
        use_cuda_graphs: Replay the calls as a CUDA graph, which leaves out the cost of launching.

    Returns:
        The time of one call, in microseconds.

    Raises:
        ArgumentError: If there are too few sets of arguments, they are on several GPUs or streams,
            or a graph is asked for on the default stream or an AMD GPU.

    Example:
        >>> x = np.ones((64, 512), np.float32)
        >>> microseconds = cute.testing.benchmark(lambda: cute.kernels.softmax(x))
    """
    if not builtins.callable(callable):
        raise ArgumentError(
            f"cannot time {callable!r:.100}", fix="pass the function itself, without calling it."
        )
    warmups, timed = _call_counts(warmup_iterations, iterations)
    workspaces = _workspaces(kernel_arguments, workspace_generator, workspace_count)
    arguments = list(_leaves([(each.args, each.kwargs) for each in workspaces]))
    rotation = cycle(workspaces)

    def run(count: int) -> None:
        for each in islice(rotation, count):
            callable(*each.args, **each.kwargs)

    if (device := _gpu_of(arguments)) is None:
        run(warmups)
        start = time.perf_counter()
        run(timed)
        seconds = time.perf_counter() - start
    else:
        named, phases = (
            _named_stream(arguments, stream),
            (partial(run, warmups), partial(run, timed)),
        )
        measure = _seconds_on_amd_gpu if device[0] == dlpack.ROCM else _seconds_on_gpu
        seconds = measure(device[1], named, use_cuda_graphs, *phases)
    return seconds * 1e6 / timed
