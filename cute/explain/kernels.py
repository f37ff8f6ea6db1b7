"""Putting the report together, a kernel at a time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from cute.core.numeric import DTYPES
from cute.dialects.ir.context import line_of
from cute.dialects.lowering.driver import find_ops, lowering, operations
from cute.dialects.lowering.kernels import kernels_of, lower_kernels
from cute.errors import SourceLine
from cute.explain import accesses, engines, lanes, resources, slowdowns
from cute.explain.allocations import Allocations
from cute.explain.instructions import OpcodeFinder
from cute.explain.launches import Launch, first_launches, launch_of
from cute.explain.report import Kernel, Place, Report
from cute.explain.requests import Requests
from cute.explain.swizzles import swizzles_in
from cute.explain.tiles import Decisions, decisions_in
from cute.isa.target import Target
from cute.tile.ir import text as ir_text
from cute.tile.ir.graph import Node

_SHARED_POINTER = re.compile(r'!cute\.ptr<"(\w+)", "smem"')


def _element_bytes(source: Any) -> dict[SourceLine | None, int]:
    """The element size of the shared tensor that each expression uses. Lowering drops it."""
    return {
        line_of(op.location): max(DTYPES[found[1]].memory_bits // 8, 1)
        for op in find_ops(source, ("cute.load", "cute.store", "cute.copy", "isa."))
        for operand in op.operands
        if (found := _SHARED_POINTER.search(str(operand.type)))
    }


def _kernel(
    source: Any, lowered: Node, launch: Launch, decided: Decisions, target: Target, ptxas: str
) -> Kernel:
    name, name_of = lowered.attribute("sym_name"), OpcodeFinder()
    usage, requests = resources.usage_of(name, ptxas, target), Requests(lowered, launch, name_of)
    allocations = Allocations(
        lowered, requests, decided.own_bytes, swizzles_in(ir_text.read(source))
    )
    items = _element_bytes(source)
    unknown_launch = (
        f"the block's size depends on {accesses.listed(lanes.reasons_of(launch.block))}"
    )
    found = [
        accesses.describe(
            site,
            allocations,
            items.get(site.line, 1),
            None if launch.threads else unknown_launch,
            is_unaligned=site.line in decided.unaligned,
        )
        for site in requests.sites
    ]
    found += engines.bulk_copies(source, lowered, name_of)
    asked = launch.shared_bytes.number
    shared = None if asked is None else asked + usage.static_shared_bytes
    limits = (x.attribute("count") for x in lowered.walk() if x.name == "isa.set_max_registers")
    place, missed = Place.of(line_of(source.location)), decided.slowdowns
    if usage.spill_store_bytes or usage.spill_load_bytes:
        threads, min_blocks = (
            decided.threads or launch.threads or 1,
            source.attributes["cute.min_blocks"].value,
        )
        missed += (slowdowns.of_spills(place, decided.tiles, threads, min_blocks, target),)
    return Kernel(
        name=name,
        place=place,
        grid=tuple(each.number for each in launch.grid),
        block=tuple(each.number for each in launch.block),
        cluster=launch.cluster,
        registers=usage.registers,
        register_limits=tuple(sorted(set(limits))),
        stack_bytes=usage.stack_bytes,
        spill_store_bytes=usage.spill_store_bytes,
        spill_load_bytes=usage.spill_load_bytes,
        shared_bytes=shared,
        occupancy=resources.occupancy(target, launch.threads, usage.registers, shared)
        if launch.threads and shared is not None
        else None,
        accesses=tuple(sorted(found, key=lambda each: each.place)),
        mmas=tuple(engines.mmas(source, lowered, requests, name_of)),
        tiles=decided.tiles,
        layout_changes=decided.changes,
        accumulator_registers=usage.accumulator_registers,
        scalar_registers=usage.scalar_registers,
        scalar_spills=usage.scalar_spills,
        slowdowns=missed,
    )


def explain(
    name: str, traced: str, text: str, target: Target, ptxas: str, examples: Sequence[Any]
) -> Report:
    """`text` is the module `traced` with its tiles lowered, and `ptxas` is the assembler's log for
    it.

    `examples` has, for each native argument, an array's description, a scalar, or None.
    """
    with lowering(text, target) as (module, _):
        launches = first_launches(module, examples)
        decided = decisions_in(traced, target, launches)
        lowered = list(operations(lower_kernels(module).regions[0].blocks[0]))
        kernels = []
        for source, op in zip(kernels_of(module), lowered, strict=True):
            if (symbol := op.attributes["sym_name"].value) in launches:
                root, plan = ir_text.read(op), decided.get(symbol, Decisions())
                launch = launch_of(root, launches[symbol])
                kernels.append(_kernel(source, root, launch, plan, target, ptxas))
    return Report(name, target.name, tuple(kernels), resources.warnings_in(ptxas))
