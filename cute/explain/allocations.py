"""Attributes bank conflicts to shared-memory allocations, and finds a fix for each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from cute.core.swizzle import Swizzle
from cute.explain.hardware import IDLE
from cute.explain.instructions import DESCRIBED_OPERANDS
from cute.explain.remedies import Pattern, find_remedy
from cute.explain.report import Remedy
from cute.explain.requests import Requests, Site
from cute.isa.nvidia.shared_tiles import UNIT
from cute.tile.ir.graph import Node

_DESCRIPTOR_ADDRESS = 0x3FFF


def is_plain_load(site: Site) -> bool:
    return site.instruction.startswith(("ld.", "ds_read"))


class Allocations:
    """Allocations, identified by their start. Those from `own_bytes` on are the tile compiler's."""

    def __init__(
        self,
        kernel: Node,
        requests: Requests,
        own_bytes: int | None,
        swizzles: dict[int, set[Swizzle]],
    ) -> None:
        arrays = (node for node in kernel.walk() if node.name == "isa.shared_array")
        self._starts = np.unique([0, *(node.attribute("start") for node in arrays)])
        self._own_bytes, self._swizzles = own_bytes, swizzles
        self._patterns = {
            site: dict(self._split(site))
            for site in requests.sites
            if site.space == "shared" and site.is_known
        }
        self._of_engines = {
            int(
                self._start_of(
                    (x & _DESCRIPTOR_ADDRESS) * UNIT if node.name in DESCRIBED_OPERANDS else x
                )
            )
            for node, seen in requests.engines.items()
            for operands in seen
            for x in operands
            if x is not None
        }
        self._remedies: dict[tuple[frozenset[int], int], tuple[Remedy | None, str]] = {}

    def _start_of(self, address: Any) -> Any:
        return self._starts[np.searchsorted(self._starts, address, "right") - 1]

    def _split(self, site: Site) -> Iterator[tuple[int, Pattern]]:
        for addresses in (each for step, each, _ in site.tables() if not step):
            starts = self._start_of(addresses.max(1))
            for start in np.unique(starts).tolist():
                own = addresses[starts == start]
                offsets = np.where(own < start, IDLE, own - start)
                yield start, Pattern(offsets, site.width, is_plain_load(site))

    def remedy_for(self, site: Site, item: int) -> tuple[Remedy | None, str]:
        """A remedy, and a note on why there is none or what it replaces.

        `item` is an element's size.
        """
        starts = frozenset(
            at for at, each in self._patterns[site].items() if each.conflicts().any()
        )
        if not starts:
            return None, "no remedy was sought, as it is unknown where in the tensor this is"
        if self._own_bytes is not None and max(starts) >= self._own_bytes:
            return (
                None,
                "the tile compiler chose this shared layout; another tile shape may do better",
            )
        if starts & self._of_engines:
            return None, (
                "TMA or wgmma also uses this memory, so it can have only their swizzles: "
                "take the widest that fits from make_smem_layout_atom"
            )
        if (starts, item) not in self._remedies:
            self._remedies[starts, item] = self._search(starts, item)
        return self._remedies[starts, item]

    def _search(self, starts: frozenset[int], item: int) -> tuple[Remedy | None, str]:
        """A copy supports only one swizzle, so the search starts from the unswizzled offsets."""
        present = {at: self._swizzles.get(at, set()) for at in starts}
        if any(len(each) > 1 for each in present.values()):
            return None, "no remedy was sought, as this memory is seen through several swizzles"
        users = [
            x[at].moved(next(iter(present[at]), np.asarray))
            for x in self._patterns.values()
            for at in starts
            if at in x
        ]
        if not any(each.conflicts().any() for each in users):
            return None, "the tensor's swizzle is the cause: without one there is no conflict"
        if not (remedy := find_remedy(users, item)):
            return None, (
                "no swizzle or padding that was tried frees all the accesses to this memory: "
                "change which elements each lane takes"
            )
        return remedy, "that replaces the swizzle which the tensor has now" * any(present.values())
