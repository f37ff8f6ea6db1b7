"""The loads into shared memory that threads have started with cp.async, and not yet waited for."""

from __future__ import annotations

from collections.abc import Iterable

from cute import arch
from cute.tile.emitting.room import Access, Room
from cute.tile.emitting.shared import Shared
from cute.tile.planning import views
from cute.tile.planning.graph import Node, Var
from cute.tile.planning.memory import effects_of


class Copies:
    """They travel together, and beside the work that does not need them."""

    def __init__(self) -> None:
        self._places: dict[Var, Shared] = {}
        self._accesses: list[Access] = []

    def add(self, var: Var, place: Shared, reads: Iterable[Access]) -> None:
        self._places[var] = place
        self._accesses += [Access(place.span, "write"), *reads]

    def land_for(self, node: Node, room: Room) -> None:
        if self._places and node.name == "tile.all_gather":  # Then other blocks may write a source.
            self.land(room)
            room.barrier()
        elif self._places and not self._may_pass(node):
            self.land(room)

    def _may_pass(self, node: Node) -> bool:
        """Whether it neither reads one, nor could change a source or let another thread do so."""
        if not node.is_tile_op:
            return node.is_pure
        reads = any(views.root_of(each) in self._places for each in node.operands)
        return node.name in views.VIEWS or not (reads or any(x.writes for x in effects_of(node)))

    def land(self, room: Room) -> None:
        if not self._places:
            return
        arch.cp_async_commit_group()
        arch.cp_async_wait_group(0)
        max(self._places.values(), key=lambda place: place.for_wgmma).publish()
        for each in self._accesses:  # They have run on past any barrier since.
            room.note(each)
        self._places, self._accesses = {}, []
