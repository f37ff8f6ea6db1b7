"""The wgmmas that have been started and not yet waited for. They finish in that order."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from cute import arch
from cute.nvgpu import warpgroup
from cute.tile.emitting.basics import counting, hidden_zero
from cute.tile.emitting.room import Span
from cute.tile.planning import views
from cute.tile.planning.graph import Node, Var

_WORK = ("tile.pointwise", "tile.reduce")


def _end_basic_block() -> None:
    """With a loop of no turns. ptxas moves a wait to the top of its block, above all the work."""
    with counting(0, hidden_zero()):
        arch.sync_warp()


@dataclass
class Flight:
    """It reads `spans`, and gives `result`. `then` is what to do once it has finished."""

    result: Var
    spans: list[Span]
    then: list[Callable[[], None]]


@dataclass
class Flights:
    """`hides_work` says that tiles have been computed since the last wait, while some ran."""

    running: list[Flight] = field(default_factory=list)
    hides_work: bool = False

    def after_reads(self, spans: Collection[Span], action: Callable[[], None]) -> None:
        """Do `action` as soon as no wgmma reads any of `spans`."""
        readers = [each for each in self.running if any(span in spans for span in each.spans)]
        readers[-1].then.append(action) if readers else action()

    def land_for(self, node: Node) -> None:
        """Wait for those whose results `node` reads."""
        if self.running and node.name not in views.VIEWS:
            read = {views.root_of(x) for each in (node, *node.inner()) for x in each.operands}
            needed = (at + 1 for at, each in enumerate(self.running) if each.result in read)
            self.land(max(needed, default=0))
            self.hides_work |= bool(self.running) and node.name in _WORK

    def land(self, count: int | None = None) -> None:
        """Wait for the first `count`, or for all."""
        landing = self.running[:count]
        if landing:
            self.running = self.running[len(landing) :]
            if self.hides_work:
                _end_basic_block()
            warpgroup.wait_group(len(self.running))
            self.hides_work = False
        for action in (action for each in landing for action in each.then):
            action()
