"""The cost of one warp-level request.

Addresses are arrays of (request, lane); -1 is an idle lane.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cute.isa.target import Target

IDLE = -1


def _distinct(units: Any) -> tuple[Any, Any]:
    """Each row in order, and which of its entries are the first of their value."""
    ordered = np.sort(units, axis=1)
    return ordered, np.diff(ordered, axis=1, prepend=IDLE) != 0


def _by_phases(addresses: Any, size: int, banks: int, lanes: int) -> tuple[Any, Any]:
    """Each group of `lanes` lanes is served in its own phase, and each bank serves one word at a
    time.
    """
    units, is_first = _distinct(addresses.reshape(-1, lanes) // size)
    places = np.arange(len(units))[:, None] * banks + units % banks
    depth = np.bincount(places[is_first], minlength=len(units) * banks).reshape(-1, banks).max(1)
    phases = depth.reshape(len(addresses), -1)
    return phases.sum(1), (phases > 0).sum(1)


def wavefronts(addresses: Any, width: int, target: Target, *, is_load: bool) -> tuple[Any, Any]:
    """The shared-memory wavefronts that each request takes, and would take with no bank conflict.

    A wavefront moves 128 bytes, so wide accesses are served a part of the warp at a time. If the
    target `pairs_loads`, a plain load serves twice the lanes when every lane ``i`` has the address
    of lane ``i ^ 1``, or every lane has that of lane ``i ^ 2``.
    """
    shared, size = target.shared, max(width, target.shared.bank_bytes)
    if is_load and size == target.vector_bytes and shared.wide_read_lanes:
        addresses = addresses[:, shared.wide_read_lanes]
    taken, least = _by_phases(addresses, size, banks := shared.row_bytes // size, banks)
    if not (is_load and shared.pairs_loads) or size == shared.bank_bytes:
        return taken, least
    partners = (addresses[:, np.arange(target.warp_size) ^ bit] for bit in (1, 2))
    is_paired = np.logical_or(
        *(((addresses == each) | (np.minimum(addresses, each) == IDLE)).all(1) for each in partners)
    )
    paired, least_paired = _by_phases(addresses, size, banks, 2 * banks)
    return np.where(is_paired, paired, taken), np.where(is_paired, least_paired, least)


def sectors(addresses: Any, width: int, target: Target) -> tuple[Any, Any]:
    """The sectors that each request touches, and the fewest that could hold its bytes."""
    sector = target.sector_bytes
    touched, values = (_distinct(addresses // unit)[1].sum(1) for unit in (sector, width))
    return touched, -(-values * width // sector)
