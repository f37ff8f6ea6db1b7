"""What one request of a warp costs. Addresses are arrays of (request, lane), with -1 for idle."""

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
    """Each run of `lanes` lanes is served apart, and each bank gives one word at a time."""
    units, is_first = _distinct(addresses.reshape(-1, lanes) // size)
    banks = BANK_ROW_BYTES // size
    places = np.arange(len(units))[:, None] * banks + units % banks
    depth = np.bincount(places[is_first], minlength=len(units) * banks).reshape(-1, banks).max(1)
    phases = depth.reshape(len(addresses), -1)
    return phases.sum(1), (phases > 0).sum(1)


def wavefronts(addresses: Any, width: int, *, may_pair: bool) -> tuple[Any, Any]:
    """The passes through shared memory that each request takes, and would take with no conflict.

    A pass moves 128 bytes, so wide accesses are served by half or quarter warps. A plain load,
    which `may_pair`, serves twice the lanes if each shares its address with the lane 1, or each
    with the lane 2, from it.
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
