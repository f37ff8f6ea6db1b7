"""The addresses that warps give each instruction, gathered by sampling a kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cute.dialects.ir.builder import current
from cute.dialects.ir.context import line_of
from cute.dialects.ir.definitions import UNLISTED
from cute.dialects.lowering.memory import WIDEST_ACCESS
from cute.errors import SourceLine
from cute.explain import lanes
from cute.explain.hardware import IDLE
from cute.explain.instructions import (
    DESCRIBED_OPERANDS,
    ENGINE_COPIES,
    MemoryOperand,
    OpcodeFinder,
    memory_operands,
    operands_of,
)
from cute.explain.lanes import Lanes
from cute.explain.launches import Launch
from cute.explain.sampling import LATER_ITERATIONS, Sampler, Threads
from cute.tile.ir.graph import Block, Node, Var

_ADDRESSES = 1 << 62


@dataclass(eq=False)
class Site:
    """The instructions of one kind that one expression has become.

    `requests` counts each warp's addresses, with the `Lanes.step` of what is unknown about them.
    """

    line: SourceLine | None
    instruction: str
    space: str
    width: int
    nodes: list[Node] = field(default_factory=list)
    requests: Counter[tuple[bytes, int]] = field(default_factory=Counter)
    lost_to: set[str] = field(default_factory=set)
    shifted_by: set[str] = field(default_factory=set)
    is_certain: bool = True
    has_neighbours: bool = False

    @property
    def is_reached(self) -> bool:
        return bool(self.requests or self.lost_to)

    @property
    def is_known(self) -> bool:
        """Addresses that depend on the unsampled iterations of a loop are just left out of the
        sample.
        """
        return bool(self.requests) and self.lost_to <= {LATER_ITERATIONS}

    def tables(self) -> Iterator[tuple[int, Any, Any]]:
        """Each step, with its requests as (request, lane) and how often each was made."""
        for step in sorted({step for _, step in self.requests}):
            own = {row: times for (row, each), times in self.requests.items() if each == step}
            addresses = np.frombuffer(b"".join(own), np.int64).reshape(
                -1, current().target.warp_size
            )
            yield step, addresses, np.array(list(own.values()))

    def add(self, address: Lanes, threads: Threads) -> Any:
        """Returns the requests, or None if they are unknown."""
        if (threads.active & address.lost).any():
            self.lost_to |= address.why
            return None
        # What is unknown leaves the address aligned, and may bring it up from below 0.
        values = address.values // self.width * self.width % _ADDRESSES
        rows = np.where(threads.active, values, IDLE)[threads.active.any(1)]
        kept = rows
        if self.space == "global":  # Relative to a sector, most requests are the same.
            lowest = rows.min(1, keepdims=True, where=rows != IDLE, initial=_ADDRESSES)
            kept = np.where(
                rows == IDLE, IDLE, rows - (lowest - lowest % current().target.sector_bytes)
            )
        self.requests.update((row.tobytes(), address.step) for row in kept)
        self.shifted_by |= address.why if address.step else set()
        self.is_certain &= threads.is_certain
        return rows


def _engine_operands(node: Node) -> list[Var]:
    """The shared addresses of a bulk copy, or the descriptors that an op reads through."""
    if node.name not in (*ENGINE_COPIES, *DESCRIBED_OPERANDS):
        return []
    given = operands_of(node)
    if roles := DESCRIBED_OPERANDS.get(node.name):
        return [given[role] for role in roles if given[role] and given[role].type == "i64"]
    return [given["dst" if "load" in node.name else "src"]]


class Requests:
    """`engines` has the values that `_engine_operands` took, for each op that was reached."""

    def __init__(self, kernel: Node, launch: Launch, name_of: OpcodeFinder) -> None:
        sites: dict[tuple[Any, ...], Site] = {}
        self._memory_operands: dict[Node, list[tuple[MemoryOperand, Site]]] = {}
        watched: dict[Node, list[Var]] = {}
        for node in kernel.walk():
            if any(UNLISTED in each.op.attributes for each in node.ancestors()):
                continue
            for operand in memory_operands(node):
                key = line_of(node.location), name_of(node), operand.space, operand.width
                sites.setdefault(key, Site(*key)).nodes.append(node)
                self._memory_operands.setdefault(node, []).append((operand, sites[key]))
                watched.setdefault(node, []).extend(operand.inputs)
            if operands := _engine_operands(node):
                watched[node] = operands
        self.sites = list(sites.values())
        self.engines: dict[Node, set[tuple[int | None, ...]]] = {}
        self._first: dict[tuple[Block | None, str, int, bytes], Site] = {}
        self._seen: set[Node] = set()
        if launch.threads:
            self._sample(Sampler(kernel, watched), launch)

    def _sample(self, sampler: Sampler, launch: Launch) -> None:
        """The first blocks; then the last, for what only an edge or a long row may reach."""
        first, last = launch.first_blocks(), launch.last_block()
        for blocks in [first] if last in first else [first, [last]]:
            self._open = {site for site in self.sites if not site.is_reached}
            if self._open or blocks is first:
                special = launch.special_registers(blocks)
                sampler.run(launch.arguments, special, launch.active(blocks), self._observe)

    def _observe(self, node: Node, threads: Threads, operands: list[Lanes]) -> None:
        if node not in self._memory_operands:
            first = np.argmax(threads.active)
            values = (np.broadcast_to(x.values, threads.active.shape).flat[first] for x in operands)
            known = (int(v) if x.is_exact else None for v, x in zip(values, operands, strict=True))
            self.engines.setdefault(node, set()).add(tuple(known))
        remaining = iter(operands)
        for operand, site in self._memory_operands.get(node, ()):
            address, giving = (
                next(remaining),
                np.arange(current().target.warp_size) < (operand.lanes or np.inf),
            )
            own = threads.where(next(remaining), True) if operand.guard else threads
            if operand.buffer:
                offset, size = (
                    lanes.resized(next(remaining), 32, 64, is_signed=False) for _ in "os"
                )
                address = lanes.apply("add", address, offset, 64)
                own = own.where(lanes.apply("lt", offset, size, 64), True)
            own = own._replace(active=own.active & giving)
            if site in self._open and own.active.any():
                self._look_for_neighbours(node, site, site.add(address, own))

    def _look_for_neighbours(self, node: Node, site: Site, rows: Any) -> None:
        """Detect two plain accesses that the compiler may merge into one aligned, wider access."""
        if rows is None or node in self._seen or not node.name.startswith("llvm."):
            return
        self._seen.add(node)
        kind, other_half = (node.block, site.instruction, site.width), rows ^ site.width
        self._first[*kind, rows.tobytes()] = site
        other = self._first.get((*kind, np.where(rows == IDLE, IDLE, other_half).tobytes()))
        if other and site.width < WIDEST_ACCESS:
            site.has_neighbours = other.has_neighbours = True
