"""The insert-barriers pass.

It walks the program in order, with the set of accesses that may have been made since the last
barrier. An op gets a barrier first if one of its accesses could race with one of those.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cute.tile.analysis.effects import (
    ByteRange,
    after_last_global_write,
    buffer_effects,
    completions,
    effects_of,
)
from cute.tile.analysis.roles import user_programs
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint
from cute.tile.ir.graph import LOOPS, Block, Kernel, Node, Var

_GLOBAL = ByteRange(-2, -1)
"""All of global memory, since any two tensors may be the same."""
_THREAD_LEVEL_WAITS = ("isa.bulk_wait", "isa.cp_async_wait", "isa.wgmma_wait")


def insert_barriers(kernel: Kernel, backend: TileBackend) -> None:
    """Put a barrier between any two accesses by different threads that could race."""
    for block in user_programs(kernel):
        _Analysis(kernel).visit(block)


class _Access(NamedTuple):
    """`kind` is as for an `Effect`. Thread-level code orders its own accesses."""

    bytes: ByteRange
    kind: str
    is_thread_level: bool = False
    argument: Var | None = None

    def races(self, other: _Access) -> bool:
        if not self.bytes.overlaps(other.bytes) or (self.is_thread_level and other.is_thread_level):
            return False
        if self.kind == other.kind == "write":  # See `races_if_aliased` for the rest.
            return None in (self.argument, other.argument) or self.argument is other.argument
        return self.kind != other.kind or self.kind == "fetch"

    def races_if_aliased(self, other: _Access) -> bool:
        """Whether both write, through arguments that a call could make overlap."""
        is_pair = self.bytes == other.bytes == _GLOBAL and self.kind == other.kind == "write"
        return is_pair and not (self.is_thread_level and other.is_thread_level)


@dataclass(eq=False)
class _LoopStart:
    """Until a barrier, accesses are `exposed` to those at the end of the iteration before."""

    exposed: set[_Access] = field(default_factory=set)


def _bytes_of(buffer: Var) -> ByteRange:
    return ByteRange(start := buffer.node["offset"], start + buffer.kind.bytes)


class _Analysis:
    def __init__(self, kernel: Kernel) -> None:
        self._reserved = ByteRange(0, kernel.attribute("cute.shared_bytes"))
        self._completions, self._pending = completions(kernel), set[_Access | _LoopStart]()
        users = (x for x in kernel.ops() if x.is_tile_op or x.get("over_grid"))
        self._block_level = {each for node in users for each in (node, *node.ancestors())}

    def _accesses(self, node: Node) -> Iterator[_Access]:
        yield from (_Access(_bytes_of(each.through), each.kind) for each in buffer_effects(node))
        for effect in effects_of(node):
            reached = [self._reserved] if effect.is_shared else [_GLOBAL]
            for each in reached + [self._reserved] * ('"generic"' in effect.through.type):
                yield _Access(each, effect.kind, not node.is_tile_op, effect.argument)
        # What the threads started may have run on past the barriers since.
        if self._reserved.end and node.name in _THREAD_LEVEL_WAITS:
            yield _Access(self._reserved, "write", is_thread_level=True)

    def visit(self, block: Block) -> None:
        for node in block.nodes[:-1]:
            if node.blocks and node in self._block_level and not node.has_function:
                self._visit_regions(node)
            elif node.name == "tile.barrier":
                self._pending = set()
            elif node.name == "tile.async_wait":  # They have run on past any barrier since.
                self._pending.update(
                    x for op in self._completions[node] for x in self._accesses(op)
                )
            elif node.name == "tile.buffer_store" and node["dst"].node.name == "tile.subview":
                operands = [each for each in self._accesses(node) if each.kind == "read"]
                self._order(node, operands)  # Its pipeline orders the write.
                self._pending.update(operands)
            elif node.name == "tile.async_copy":
                # A stage is ordered by its pipeline. Any other buffer's write lands at the wait.
                is_staged, accesses = (
                    node["dst"].node.name == "tile.subview",
                    [*self._accesses(node)],
                )
                reads = [each for each in accesses if each.kind == "read"]
                self._order(node, reads if is_staged else accesses)
                self._pending.update(reads)
            elif node.name == "tile.alloc":
                if any(user.name == "tile.subview" for user in node.result.users):
                    self._order(node, [_Access(_bytes_of(node.result), "write")])
            elif accesses := [x for each in (node, *node.walk()) for x in self._accesses(each)]:
                self._order(node, accesses)
                self._pending.update(accesses)

    def _order(self, node: Node, accesses: Collection[_Access]) -> None:
        """Put a barrier before `node` if `accesses` need one."""
        earlier = [each for each in self._pending if isinstance(each, _Access)]
        if any(x.races(y) for x in accesses for y in earlier):
            self._barrier(node)
        elif any(x.races_if_aliased(y) for x in accesses for y in earlier):
            after_last_global_write(node).add("tile.barrier", if_aliased=True)
        for each in self._pending:
            if isinstance(each, _LoopStart):
                each.exposed.update(accesses)

    def _barrier(self, node: Node) -> None:
        InsertionPoint.before(node).add("tile.barrier")
        self._pending = set()

    def _visit_regions(self, node: Node) -> None:
        """A region may not run, so all that was pending before it still is afterwards."""
        if node.name in LOOPS and _has_shared_writes(self._pending):
            self._barrier(node)  # Here it is not repeated in each iteration.
        before, after = self._pending, set(self._pending)
        for block in node.blocks:
            self._pending = set(before)
            self._visit_loop_body(block) if node.name in LOOPS else self.visit(block)
            after |= self._pending
        self._pending = after

    def _visit_loop_body(self, block: Block) -> None:
        """The iterations of a loop over the grid are different blocks to global memory."""
        self._pending.add(start := _LoopStart())
        self.visit(block)
        self._pending.discard(start)
        end, over_grid = block.nodes[-1], block.owner.get("over_grid")
        if over_grid and self._reserved.end:
            self._barrier(end)
        self._order(end, [x for x in start.exposed if not (over_grid and x.bytes == _GLOBAL)])


def _has_shared_writes(pending: Iterable[_Access | _LoopStart]) -> bool:
    accesses = (each for each in pending if isinstance(each, _Access))
    return any(x.kind not in ("read", "private") and x.bytes != _GLOBAL for x in accesses)
