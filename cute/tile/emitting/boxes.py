"""The TMA descriptors that a kernel takes, and the coordinates of a box."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cute.core.numeric import Int32, Int64, facts_of, select
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Scope, Value, current
from cute.dialects.ir.types import text_of
from cute.isa.nvidia.shared_tiles import UNIT
from cute.isa.nvidia.tma import EVICT_FIRST, TensorMapType
from cute.tile.distribution import Coordinates
from cute.tile.emitting.emitter import Emitter
from cute.tile.planning.arrangement import Arrangement
from cute.tile.planning.graph import Var
from cute.tile.planning.memory import Part

_OUTSIDE = -(1 << 30)


class Description(NamedTuple):
    """What the host is to encode: a tensor with its modes in `order`."""

    tensor: Var
    order: tuple[int, ...]
    kind: TensorMapType


class Presence(NamedTuple):
    """Whether a tensor has elements, so that its descriptor can be used.

    TMA faults at the null address of an empty one, even for a box that is all outside it.
    """

    tensor: Var


@dataclass(frozen=True)
class Aliasing:
    """Whether any two of the arguments that the kernel writes overlap."""


class Parameters:
    """Those that are added to a kernel, each with what the host is to pass."""

    def __init__(self, entry: Scope) -> None:
        self._entry = entry
        self.added: dict[Description | Presence | Aliasing | int, Value] = {}

    def get(self, what: Description | Presence | Aliasing | int) -> Value:
        """An int stands for the extent of the grid along that axis."""
        if what not in self.added:
            builder, text = (
                current(),
                text_of(what.kind) if isinstance(what, Description) else "i32",
            )
            argument = self._entry.block.add_argument(builder.type(text), builder.here())
            self.added[what] = Value(argument, text, self._entry)
        return self.added[what]

    def has_elements(self, part: Part) -> Any:
        return scalar(self.get(Presence(part.memory)), Int32) != 0


class Boxes:
    """A transfer as boxes of `columns` along its contiguous axis, by `rows`."""

    def __init__(
        self,
        parameters: Parameters,
        part: Part,
        starts: list[Any],
        arrangement: Arrangement,
        rows: int,
        columns: int,
    ) -> None:
        axes = part.axes
        order = sorted(
            range(len(axes)), key=lambda mode: (mode != part.mode, axes[mode] < 0, -mode)
        )
        box = (columns, rows, *[1] * len(order))[: len(order)]
        kind = TensorMapType(box, arrangement.row_bytes if arrangement.swizzle else UNIT)
        self.map = parameters.get(Description(part.memory, tuple(order), kind))
        self.policy = value_of(EVICT_FIRST, Int64) if part.node["evict_first"] else None
        self._starts = [(starts[mode], axes[mode]) for mode in order]
        self.exists = parameters.has_elements(part)

    def corner(self, at: Coordinates) -> list[Any]:
        return [start + at[axis] if axis >= 0 else start for start, axis in self._starts]


def starts_of(emitter: Emitter, part: Part) -> list[Any]:
    """Where it starts in each mode of its tensor, in the 32 bits that TMA takes."""
    return list(map(_narrowed, emitter.unpacked(part.node["at"])))


def _narrowed(x: Any) -> Any:
    if facts_of(x).within(Int32.limits):
        return Int32(x)
    return select(Int64(Int32(x)) == x, Int32(x), _OUTSIDE)


def as_operands(corner: list[Any]) -> list[Value]:
    return [value_of(each, Int32) for each in corner]
