"""What `profile` returns, and its three forms: a table, a Perfetto trace and a picture."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from cute.errors import ArgumentError, SourceLine

_COLOURS = {"MMA": "#2a9d5c", "copy": "#3572c6", "wait for MMAs": "#a5d8b9"}
_WAIT_COLOUR = "#e39b3b"
_LABELS, _WIDTH, _ROW = 150, 1000, 18
_SHOWN_LINES = 8


class TimelineEvent(NamedTuple):
    """One wait, or the issuing of a copy or an MMA, by one warp.

    Attributes:
        kernel: The kernel's name.
        warp: The warp's index.
        role: The warp's role. It is empty in a kernel that has no warp roles of the tile compiler.
        name: What the warp did, such as "copy" or "wait for an mbarrier".
        line: The source line that did it, if that is known.
        start: The clock cycles from the kernel's first event to the start of this one.
        end: The same, to its end.
    """

    kernel: str
    warp: int
    role: str
    name: str
    line: SourceLine | None
    start: int
    end: int


def _where(line: SourceLine | None) -> str:
    return f"{Path(line.file).name}:{line.line}" if line else "no line"


def _track(event: TimelineEvent) -> str:
    return f"{event.role} warp {event.warp}".lstrip()


@dataclass(frozen=True)
class Timeline:
    """The events that `profile` recorded. Printing it shows where each role spends its time.

    Attributes:
        events: By kernel, then by warp, then by time.
        device: The name of the GPU, or "the CPU".
        is_truncated: Whether a warp reached `max_events`.
    """

    events: tuple[TimelineEvent, ...] = field(repr=False)
    device: str
    is_truncated: bool

    def _by_kernel(self) -> dict[str, list[TimelineEvent]]:
        found = defaultdict(list)
        for event in self.events:
            found[event.kernel].append(event)
        return found

    def __str__(self) -> str:
        lines = []
        for kernel, events in self._by_kernel().items():
            total = max(each.end for each in events) or 1
            lines.append(f"{kernel}: {total:,} cycles on {self.device}")
            roles = dict.fromkeys(each.role for each in events)
            for role in list(filter(None, roles)) or [""]:  # Beside roles, other warps are idle.
                own = [each for each in events if each.role == role]
                warps = len({each.warp for each in own})
                lines.append(f"  {role or 'all warps'}, as the mean of {warps} warps")
                lines += _table(own, warps, total)
        return "\n".join(lines + ["Later events were left out."] * self.is_truncated)

    @property
    def trace(self) -> dict[str, Any]:
        """The events in the JSON format that Perfetto opens. It shows a cycle as a nanosecond."""
        found: list[dict[str, Any]] = []
        for pid, (kernel, events) in enumerate(self._by_kernel().items(), 1):
            found.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": kernel}})
            for warp, name in {each.warp: _track(each) for each in events}.items():
                track = {"pid": pid, "tid": 100 * pid + warp}
                found.append({"ph": "M", "name": "thread_name", **track, "args": {"name": name}})
            for each in events:
                track = {"pid": pid, "tid": 100 * pid + each.warp}
                span = {"ts": each.start / 1000, "dur": (each.end - each.start) / 1000}
                name = f"{each.name} ({_where(each.line)})"
                found.append({"ph": "X", "name": name, "cat": each.name, **track, **span})
        return {"traceEvents": found, "displayTimeUnit": "ns"}

    @property
    def svg(self) -> str:
        """A picture with a row for each warp. Pointing at an event shows its line."""
        root, y = Element("svg", xmlns="http://www.w3.org/2000/svg"), 0
        SubElement(root, "rect", width="100%", height="100%", fill="white")

        def write(text: str, x: int = 4, colour: str = "black") -> None:
            SubElement(root, "text", x=str(x), y=str(y + _ROW - 5), fill=colour).text = text

        for at, (name, colour) in enumerate([*_COLOURS.items(), ("other waits", _WAIT_COLOUR)]):
            write(f"\N{BLACK SQUARE} {name}", _LABELS * (at + 1), colour)
        for kernel, events in self._by_kernel().items():
            total, warp, y = max(each.end for each in events) or 1, None, y + _ROW
            write(f"{kernel}: {total:,} cycles on {self.device}")
            for each in events:
                if each.warp != warp:
                    warp, y = each.warp, y + _ROW
                    write(_track(each))
                box = {
                    "x": f"{_LABELS + _WIDTH * each.start / total:.2f}",
                    "width": f"{max(_WIDTH * (each.end - each.start) / total, 0.2):.2f}",
                    "fill": _COLOURS.get(each.name, _WAIT_COLOUR),
                }
                bar = SubElement(root, "rect", box, y=str(y + 2), height=str(_ROW - 4))
                title = f"{each.name}, {_where(each.line)}, {each.end - each.start:,} cycles"
                SubElement(bar, "title").text = title
        size = {"width": str(_LABELS + _WIDTH + 8), "height": str(y + _ROW + 4)}
        root.attrib |= {**size, "font-family": "sans-serif", "font-size": "12"}
        return tostring(root, encoding="unicode")

    def _repr_svg_(self) -> str:
        return self.svg

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `trace` or `svg` to a file.

        Args:
            path: The file's name, which ends in .json or .svg.

        Raises:
            ArgumentError: If it ends in anything else.
        """
        if (suffix := Path(path).suffix.lower()) not in (".json", ".svg"):
            raise ArgumentError(
                f"a timeline cannot be saved as {path}",
                fix="end the file's name in .json, for Perfetto, or in .svg.",
            )
        text = self.svg if suffix == ".svg" else json.dumps(self.trace)
        Path(path).expanduser().write_text(text, encoding="utf-8")


def _table(events: list[TimelineEvent], warps: int, total: int) -> list[str]:
    """The lines that take the most time."""
    cycles = defaultdict(list)
    for each in events:
        cycles[each.name, _where(each.line)].append(each.end - each.start)
    longest = sorted(cycles.items(), key=lambda item: -sum(item[1]))[:_SHOWN_LINES]
    return [
        f"    {sum(own) / warps / total:6.1%}  {len(own) // warps:5} x {sum(own) // len(own):6,}"
        f"  {name}, {where}"
        for (name, where), own in longest
    ]
