"""The cost of one warp-level request.

Addresses are arrays of (request, lane); -1 is an idle lane.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cute.isa.nvidia.targets import BANK_BYTES, BANK_ROW_BYTES, SECTOR_BYTES, WARP_SIZE

IDLE = -1
_LANE = np.arange(WARP_SIZE)


def _distinct(units: Any) -> tuple[Any, Any]:
    """Each row in order, and which of its entries are the first of their value."""
    ordered = np.sort(units, axis=1)
    return ordered, np.diff(ordered, axis=1, prepend=IDLE) != 0


def _by_phases(addresses: Any, size: int, lanes: int) -> tuple[Any, Any]:
    """Each group of `lanes` lanes is served in its own phase, and each bank serves one word at a
    time.
    """
    units, is_first = _distinct(addresses.reshape(-1, lanes) // size)
    banks = BANK_ROW_BYTES // size
    places = np.arange(len(units))[:, None] * banks + units % banks
    depth = np.bincount(places[is_first], minlength=len(units) * banks).reshape(-1, banks).max(1)
    phases = depth.reshape(len(addresses), -1)
    return phases.sum(1), (phases > 0).sum(1)


def wavefronts(addresses: Any, width: int, *, may_pair: bool) -> tuple[Any, Any]:
    """The shared-memory wavefronts that each request takes, and would take with no bank conflict.

    A wavefront moves 128 bytes, so wide accesses are served by half or quarter warps. A plain load
    (`may_pair`) serves twice the lanes if every lane ``i`` has the address of lane ``i ^ 1``, or
    every lane has that of lane ``i ^ 2``.
    """
    size = max(width, BANK_BYTES)
    taken, least = _by_phases(addresses, size, BANK_ROW_BYTES // size)
    if not may_pair or size == BANK_BYTES:
        return taken, least
    partners = (addresses[:, _LANE ^ bit] for bit in (1, 2))
    is_paired = np.logical_or(
        *(((addresses == each) | (np.minimum(addresses, each) == IDLE)).all(1) for each in partners)
    )
    paired, least_paired = _by_phases(addresses, size, 2 * BANK_ROW_BYTES // size)
    return np.where(is_paired, paired, taken), np.where(is_paired, least_paired, least)


def sectors(addresses: Any, width: int) -> tuple[Any, Any]:
    """The 32-byte sectors that each request touches, and the fewest that could hold its bytes."""
    touched, values = (_distinct(addresses // unit)[1].sum(1) for unit in (SECTOR_BYTES, width))
    return touched, -(-values * width // SECTOR_BYTES)
