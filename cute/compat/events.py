"""The events that a launch may be given. Each is recorded once the kernel has ended.

That is later than CuTe DSL records them, so what waits for one does not overlap the kernel.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cute.core.numeric import Int32, Int64, require
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import current
from cute.errors import DriverError, LaunchError
from cute.foreign import ffi
from cute.frontend import parameters
from cute.frontend.parameters import Group, Parameter
from cute.runtime import driver

_NAMES = ("launch_completion_event", "programmatic_event")
_HINTS = (*(f"{name}_flags" for name in _NAMES), "programmatic_event_trigger_at_block_start")


@dataclass(frozen=True)
class Event:
    """An event of cuda-bindings, as a jit function sees it."""

    handle: Int64


def _is_event(value: Any) -> bool:
    return type(value).__name__ in ("CUevent", "cudaEvent_t")


class _EventGroup(Group):
    def rebuild(self, values: list[Any]) -> Event:
        return Event(*values)

    def members_of(self, value: Any) -> dict[Any, Any] | None:
        return {0: int(value)} if _is_event(value) else None


def classify(name: str, value: Any) -> Parameter | None:
    if not _is_event(value):
        return None
    return _EventGroup(Event, {0: parameters.classify(name, Int64(int(value)))})


def take_from(options: dict[str, Any]) -> list[Event]:
    """Remove the events, and what goes with them, from the options of a launch."""
    for name in _HINTS:
        options.pop(name, None)
    events = [each for name in _NAMES if (each := options.pop(name, None)) is not None]
    if events and not (all(type(x) is Event for x in events) and options.get("stream") is not None):
        raise LaunchError(
            f"cannot record {events} on the stream {options.get('stream')}",
            fix="launch with an event and a stream that were passed to the jit function.",
        )
    return events


def record(event: Event, stream: Any) -> None:
    """On the CPU a launch has ended when it returns, so there is nothing to wait for."""
    if driver.is_hidden():
        return
    handle = scalar(current().emit("cute.stream_to_int", "i64", stream=stream.value), Int64)
    call = ffi(
        name="cuEventRecord", params_types=[Int64, Int64], return_type=Int32, source="libcuda.so.1"
    )
    status = call(event.handle, handle)
    message = "the CUDA driver could not record the launch's event (error {})"
    require(status == 0, DriverError, message, status, fix="keep the event alive until the call.")
