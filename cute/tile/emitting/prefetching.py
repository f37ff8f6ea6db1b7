"""A loop in which each turn starts, with cp.async, the loads of a later one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cute import arch
from cute.core.numeric import DTYPES, Boolean, Int32, select
from cute.dialects.ir.arithmetic import value_of
from cute.tile.emitting.basics import Cell, counter_type, when
from cute.tile.emitting.emitter import Emitter
from cute.tile.emitting.room import Access
from cute.tile.emitting.transfers import start_copy
from cute.tile.planning.graph import Node, Var
from cute.tile.planning.lookahead import Prefetch


def _dtype(var: Var) -> Any:
    return Boolean if var.type == "i1" else DTYPES[var.type]


class Prefetcher:
    def __init__(self, emitter: Emitter, loop: Node, plan: Prefetch) -> None:
        self._emitter, self._loop, self._plan = emitter, loop, plan
        self._turn = loop.blocks[0].arguments[0]
        self._unsigned = DTYPES[f"u{self._turn.type[1:]}"]
        self._dtype = counter_type(loop)
        emitter.hooks.around[loop].append(self._around)
        emitter.hooks.starts[loop] = self._start_turn
        for load in plan.loads:
            emitter.hooks.rules[load] = lambda _, node: self._places[node].stage(self._now)

    @contextmanager
    def _around(self) -> Iterator[None]:
        emitter, room = self._emitter, self._emitter.threads.room
        self._places = {}
        for load in self._plan.loads:
            load.blame()
            self._places[load] = emitter.allocate(load.result, self._plan.stages)
            room.touch(Access(self._places[load].span, "write"))
        self._loop.blame()
        # The scalars that the loop carries, as they will be in the turn that is loaded for.
        self._ahead = {
            each: Cell(emitter.number(each.given[0], _dtype(each.given[0])), _dtype(each.given[0]))
            for each in self._loop.carries.values()
            if each in self._plan.part
        }
        self._stage = Cell(0)
        for stage in range(self._plan.stages - 1):
            self._load(self._loop.listed[0], stage, stage)
        yield
        arch.cp_async_wait_group(0)
        for place in self._places.values():
            room.note(Access(place.span, "write"))
            room.free(place.span)

    def _start_turn(self) -> None:
        last = self._plan.stages - 1
        self._now = now = self._stage.value
        self._stage.value = select(now == last, 0, now + 1)
        arch.cp_async_wait_group(last - 1)
        max(self._places.values(), key=lambda place: place.for_wgmma).publish()
        self._emitter.threads.room.barrier()  # The stage before this one is now free too.
        self._load(self._turn, last, select(now == 0, last, now - 1))

    def _load(self, turn: Var, ahead: int, stage: Any) -> None:
        emitter, unsigned = self._emitter, self._unsigned
        now, stop = (emitter.number(each, self._dtype) for each in (turn, self._loop.listed[1]))
        rules: Any = {
            load: lambda e, node: start_copy(e, node, self._places[node].stage(Int32(stage)))
            for load in self._places
        }
        with (
            emitter.threads.room.perhaps(),
            when((now < stop) & (unsigned(stop) - unsigned(now) > ahead)),
        ):
            early = emitter.for_slice(self._plan.part, rules)
            early.views[self._turn] = value_of(now + ahead, self._dtype)
            for channel, cell in self._ahead.items():
                early.views[channel.targets[1]] = cell.value.value
            early.body(self._loop.blocks[0])
            for channel, cell in self._ahead.items():
                cell.value = early.number(channel.given[1], _dtype(channel.given[1]))
        self._loop.blame()
        arch.cp_async_commit_group()
