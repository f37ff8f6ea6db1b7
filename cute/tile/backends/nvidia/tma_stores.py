"""Lowering a store by TMA, box by box: each warp sends its own, and waits for no other."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from operator import and_
from typing import Any

from cute import arch
from cute.core import leaves
from cute.core.facts import Facts
from cute.core.layout import Layout
from cute.core.numeric import Int32
from cute.core.tensor import Tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.vectors import TensorSSA, regrouped
from cute.isa.nvidia import tma
from cute.isa.nvidia.targets import WARP_SIZE
from cute.tensor import make_rmem_tensor
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.backend import Rules
from cute.tile.backends.nvidia.tma import (
    WINDOW_END,
    Tma,
    box_operands,
    box_to_store,
    corner_of,
    starts_of,
)
from cute.tile.ir.graph import Node
from cute.tile.lowering import shared_memory
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import MutableScalar, for_range, picker, when


class Boxes:
    """A `tile.staged_store` as `count` boxes in each warp, which take `words` registers each."""

    def __init__(self, store: Node) -> None:
        box, self._layout, self._store = box_to_store(MemoryRegion(store)), store["layout"], store
        assert box
        outside = tuple(digit for digit in self._layout.values if digit not in box.values)
        # From a warp's first thread and a box's number, to where in the tile that box starts.
        self._box, self._corners = box, replace(self._layout, values=outside)
        self.count, self.words = self._corners.size, box.size * store["x"].dtype.width // 32

    def contents(self) -> list[list[int]]:
        """Which of a thread's values each box has."""
        by_corner: dict[tuple[int, ...], list[int]] = {}
        for value in range(self._layout.size):
            pairs = zip(self._layout.of_value(value), self._box.shape, strict=True)
            by_corner.setdefault(tuple(x - x % extent for x, extent in pairs), []).append(value)
        return [by_corner[tuple(self._corners.of_value(n))] for n in range(self.count)]

    def send(
        self, gpu: Emitter, number: Any, among: dict[int, TensorSSA], starts: list[Any]
    ) -> None:
        """One box of the tile at `starts`. Its `number` may be a run-time one, except for box 0."""
        store, first_thread = self._store, gpu.warp * WARP_SIZE
        with when(self._layout.is_first(first_thread)):
            if not (bounded := store["descriptor"].node.get("bounded")):
                self._send(gpu, number, among, starts, commits=True)
                return
            # A box past a bound is skipped. It still counts as a group, for the others' waits.
            corner = corner_of(store, starts, self._corners(first_thread, number))
            order = store["descriptor"].node["order"]
            with when(reduce(and_, (corner[order.index(mode)] < WINDOW_END for mode in bounded))):
                self._send(gpu, number, among, starts, commits=False)
            with arch.elect_one():
                arch.cp_async_bulk_commit_group()

    def _send(
        self,
        gpu: Emitter,
        number: Any,
        among: dict[int, TensorSSA],
        starts: list[Any],
        *,
        commits: bool,
    ) -> None:
        store = self._store
        depth = store["staging"].kind.stages // (store.threads // WARP_SIZE)
        stage = gpu[store["staging"]].stage(gpu.warp * depth + number % depth)
        is_reused = store.is_in_loop or len(set(store["staging"].users)) > 1
        if max(among) >= depth or is_reused:  # An earlier box may still be in the stage.
            follows_itself = min(among) == 0 and self.count % depth
            arch.cp_async_bulk_wait_group(0 if follows_itself else depth - 1, read=True)
            arch.sync_warp()
        options = ((number == each, values) for each, values in among.items())
        shared_memory.write(stage, self._box, gpu.thread % WARP_SIZE, *options)
        arch.fence_view_async_shared()
        arch.sync_warp()
        corner = corner_of(store, starts, self._corners(gpu.warp * WARP_SIZE, number))
        is_inside = gpu[store["descriptor"]].has_elements
        for each in corner:
            is_inside &= each >= 0
        with arch.elect_one():
            with when(is_inside):
                source = stage.pointer(0, tma.SHARED_ALIGNMENT).value
                given = {
                    "operation": store.get("function", "exch"),
                    "element": stage.dtype.short_name,
                }
                current().emit(
                    "isa.tma_store", src=source, **box_operands(store, gpu, corner), **given
                )
            if commits:
                arch.cp_async_bulk_commit_group()


class _Deferred:
    """What a `tile.deferred_store` is lowered to: the boxes, their tile's place, and a count."""

    def __init__(self, node: Node, gpu: Emitter) -> None:
        self.first_box, self._words = node["first_box"], make_rmem_tensor(node["words"], Int32)
        self.unsent, self.starts = (
            MutableScalar(0),
            [MutableScalar(0) for _ in range(node["modes"])],
        )

    def registers(self, number: int, boxes: Boxes) -> Tensor:
        start = self._words.iterator + (number - self.first_box) * boxes.words
        return Tensor(start, Layout(boxes.words))


def _store(node: Node, gpu: Emitter) -> None:
    boxes, deferred = Boxes(node), node["deferred"] and gpu[node["deferred"]]
    pick, starts = picker(gpu.read(node["x"], node["layout"])), starts_of(node, gpu)
    for number, values in enumerate(list(map(pick, boxes.contents()))):
        if deferred and number >= deferred.first_box:
            deferred.registers(number, boxes).store(regrouped(values, Int32))
        else:
            boxes.send(gpu, number, {number: values}, starts)
    if deferred:
        for kept, start in zip(deferred.starts, starts, strict=True):
            kept.value = start
        deferred.unsent.value = boxes.count - deferred.first_box


def _send_deferred(node: Node, gpu: Emitter) -> None:
    store = next(user for user in node["deferred"].users if user.name == "tile.staged_store")
    boxes, deferred, dtype = Boxes(store), gpu[node["deferred"]], store["x"].dtype
    kept = range(deferred.first_box, boxes.count)
    with only_if(deferred.unsent.value > 0):
        unsent, starts = deferred.unsent.value, [each.value for each in deferred.starts]
        among = {each: regrouped(deferred.registers(each, boxes).load(), dtype) for each in kept}
        following = kept.stop - unsent
        with for_range(following, kept.stop) if node["all"] else nullcontext(following) as number:
            boxes.send(gpu, leaves.with_facts(number, Facts(kept[0], kept[-1])), among, starts)
        deferred.unsent.value = 0 if node["all"] else unsent - 1


RULES: Rules = {
    ("tile.staged_store", Tma.name): _store,
    "tile.deferred_store": _Deferred,
    "tile.send_deferred": _send_deferred,
}
