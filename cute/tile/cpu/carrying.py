"""The tiles that loops and branches carry. Each has one place, which is written as a turn ends."""

from __future__ import annotations

from cute.tile.cpu import passes
from cute.tile.cpu.passes import Workspace
from cute.tile.cpu.values import Array, View, arrays_in, extents
from cute.tile.distribution import Shape
from cute.tile.planning.graph import Channel, Node
from cute.tile.planning.plan import accumulation


def _shape(channel: Channel) -> Shape:
    return extents(channel.targets[0].shape)


class Carrying:
    """The gemms that are `in_place` add to a sum that nothing else reads until their loop ends."""

    def __init__(self, space: Workspace, root: Node) -> None:
        self._space, self._homes, self.in_place = space, dict[Channel, Array](), set[Node]()
        for node in root.inner():
            for channel in node.carries.values():
                if (var := channel.targets[0]).is_tile and channel not in self._homes:
                    self._homes[channel] = space.array(var.dtype, _shape(channel))
        for node in root.inner():
            if node.name == "tile.gemm" and (channels := accumulation(node)):
                self._homes |= dict.fromkeys(channels, self._homes[channels[-1]])
                self.in_place.add(node)

    def home(self, channel: Channel) -> Array:
        return self._homes[channel]

    def assign(self, given: dict[Channel, View]) -> None:
        """All at once. A tile may be written as it is read only if that is element by element."""
        changed = {channel: x for channel, x in given.items() if x is not self._homes[channel]}
        written = {self._homes[channel].buffer for channel in changed}
        for channel, view in changed.items():
            others = (x for x in arrays_in(view) if x is not self._homes[channel])
            if any(each.buffer in written for each in others):
                changed[channel] = passes.stored(self._space, view, _shape(channel), None)
        for channel, view in changed.items():
            passes.assign(self._space, self._homes[channel], view, _shape(channel))
