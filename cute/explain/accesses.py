"""Turns the sampled requests of each site into its entry in the report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cute.dialects.ir.builder import current
from cute.explain import hardware
from cute.explain.allocations import Allocations, is_plain_load
from cute.explain.hardware import IDLE
from cute.explain.report import UNALIGNED, Access, Banks, Place, Sectors, expression_at
from cute.explain.requests import Site

_MAX_REASONS = 3
_MERGING = (
    "each thread's accesses are neighbours: ptxas or LLVM may merge them into wider ones, "
    "but only if their alignment is known, as by from_dlpack(x, assumed_align=16)"
)


def listed(reasons: set[str] | frozenset[str]) -> str:
    some = sorted(reasons)
    return " and ".join(some[:_MAX_REASONS]) + " and more" * (len(some) > _MAX_REASONS)


def _costs(site: Site, cost: Callable[[Any], Any], period: int) -> tuple[Any, Any, Any, bool]:
    """For each request: its cost, its minimum possible cost, and how often it is made.

    If the alignment is unknown, the cost is the worst case. The flag says whether alignment
    matters.
    """
    parts, matters = [], False
    for step, addresses, times in site.tables():
        shifts = range(0, period, max(step, site.width)) if step else [0]
        found = np.array([cost(np.where(addresses == IDLE, IDLE, addresses + x)) for x in shifts])
        parts.append((found[:, 0].max(0), found[0, 1], times))
        matters |= bool((found != found[0]).any())
    taken, least, times = map(np.concatenate, zip(*parts, strict=True))
    return taken, least, times, matters


def _mean(values: Any, times: Any) -> float:
    return float(np.average(values, weights=times))


def _why_scattered(site: Site) -> str:
    """Explain why the request that wastes the most sectors is not coalesced."""
    addresses, target = np.concatenate([each for _, each, _ in site.tables()]), current().target
    row = addresses[np.subtract(*hardware.sectors(addresses, site.width, target)).argmax()]
    places = np.unique(row[row != IDLE])
    gaps, sector = np.diff(places), target.sector_bytes
    runs = 1 + int((gaps > site.width).sum())
    if runs == 1:
        return f"a warp's bytes are together, but do not start on a {sector}-byte boundary"
    if runs == len(places) and (gaps == gaps[0]).all():
        return (
            f"lanes are {gaps[0]:,} bytes apart: let neighbouring lanes take neighbouring elements"
        )
    return f"a warp's bytes are in {runs} pieces: make each whole, aligned {sector}-byte sectors"


def _unpredictable(site: Site) -> str | None:
    if site.space == "generic":
        return "the pointer does not say which memory it is in"
    if site.instruction.startswith("st.async"):
        return "it writes to another block"
    if site.space == "shared" and site.instruction.startswith(("atom", "ds_atomic")):
        return "atomics on shared memory are not modelled"
    if not site.is_reached:
        return "the blocks and the loop iterations that were sampled do not reach it"
    return None if site.is_known else f"the addresses depend on {listed(site.lost_to)}"


def describe(
    site: Site,
    allocations: Allocations,
    item: int,
    unknown_launch: str | None,
    *,
    is_unaligned: bool,
) -> Access:
    """`item` is an element's size in bytes.

    If `unknown_launch` gives a reason, nothing is predicted.
    """
    notes = [UNALIGNED] if is_unaligned and site.space == "global" and site.nodes[1:] else []
    access = Access(
        Place.of(site.line),
        expression_at(site.line),
        site.instruction,
        site.space,
        len(site.nodes),
        site.width,
    )
    if unknown := unknown_launch or _unpredictable(site):
        return replace(access, unknown=unknown, notes=tuple(notes))
    if site.space == "global":
        cost = partial(hardware.sectors, width=site.width, target=current().target)
        taken, least, times, start_matters = _costs(site, cost, current().target.sector_bytes)
        access = replace(access, sectors=Sectors(_mean(taken, times), _mean(least, times)))
        if any(np.subtract(*cost(each)).any() for _, each, _ in site.tables()):
            notes.append(_why_scattered(site))
    else:
        cost = partial(
            hardware.wavefronts,
            width=site.width,
            target=current().target,
            is_load=is_plain_load(site),
        )
        taken, least, times, start_matters = _costs(site, cost, current().target.shared.bank_bytes)
        banks = Banks(
            _mean(taken, times), _mean(taken - least, times), float((taken / least).max())
        )
        remedy, note = allocations.remedy_for(site, item) if banks.conflicts else (None, "")
        notes += [note] if note else []
        access = replace(access, banks=banks, remedy=remedy)
    if start_matters:
        notes.append(f"this is for the worst alignment, which depends on {listed(site.shifted_by)}")
    if site.has_neighbours:
        notes.append(_MERGING)
    return replace(access, is_upper_bound=start_matters or not site.is_certain, notes=tuple(notes))
