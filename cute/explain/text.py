"""The report for a terminal. A line that starts with "!" is about something that costs time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import prod
from pathlib import PurePath

from cute.explain.report import UNALIGNED, Access, Kernel, LayoutChange, Mma, Place, Report, Tile

_GUTTER = " " * 6


def _number(x: float) -> str:
    return f"{round(x, 2):g}"


def _counted(count: float, noun: str) -> str:
    return f"{_number(count)} {noun}{'s' * (count != 1)}"


def _extents(extents: tuple[int | None, ...]) -> str:
    return f"({', '.join('?' if each is None else str(each) for each in extents)})"


def _where(place: Place) -> str:
    return f"{PurePath(place.file).name}:{place.line}" if place.file else "(no source)"


def _finding(text: str, *, costs: object = False) -> str:
    return f"{'!' if costs else '':{len(_GUTTER)}}{text}"


def _notes(*notes: str) -> Iterator[str]:
    return (f"{_GUTTER}  {note}" for note in notes)


def _access(access: Access, *, is_ambiguous: bool) -> Iterator[str]:
    heading, bound = f"{access.count} x {access.instruction}", "at most " * access.is_upper_bound
    if is_ambiguous:
        heading += f" for `{access.expression}`"
    if access.bytes:
        heading += f", {_counted(access.bytes, 'byte')} a lane"
    if access.bytes and access.instruction.startswith("cp."):
        heading += f", in {access.space} memory"
    if banks := access.banks:
        verdict = f"{_number(banks.ways)}-way bank conflict" if banks.conflicts else "no conflict"
        cost = f"{bound}{_counted(banks.wavefronts, 'wavefront')} a request, {verdict}"
        yield _finding(f"{heading}: {cost}", costs=banks.conflicts)
    elif sectors := access.sectors:
        is_wasteful = sectors.touched > sectors.needed
        verdict = f"where {_number(sectors.needed)} would do" if is_wasteful else "coalesced"
        cost = f"{bound}{_counted(sectors.touched, 'sector')} a request, {verdict}"
        yield _finding(f"{heading}: {cost}", costs=is_wasteful or UNALIGNED in access.notes)
    else:
        yield _finding(f"{heading}: not predicted" if access.unknown else heading)
    if (remedy := access.remedy) and remedy.swizzle:
        yield from _notes(
            f"Fix: swizzle the tensor's offsets with cute.make_swizzle{remedy.swizzle}"
        )
    if remedy and remedy.padding:
        every, added = remedy.padding
        start = "Or:" if remedy.swizzle else "Fix:"
        yield from _notes(f"{start} pad each {every} elements to {every + added}")
    yield from _notes(*filter(None, [access.unknown]), *access.notes)


def _mma(mma: Mma) -> Iterator[str]:
    yield _finding(f"{mma.count} x {mma.instruction}")
    yield from _notes(*mma.notes)


def _tile(tile: Tile) -> Iterator[str]:
    storage = (
        f"{tile.shared_bytes:,} shared bytes"
        if tile.shared_bytes
        else _counted(tile.registers, "register")
    )
    yield _finding(f"{tile.type} in {storage}: {tile.layout}")


def _change(change: LayoutChange) -> Iterator[str]:
    cost = {
        "registers": "within each thread",
        "shuffles": f"by {_counted(change.shuffles, 'shuffle')} in each thread",
        "shared": f"through {change.shared_bytes:,} bytes of shared memory and a barrier",
    }
    text = f"{change.tile} changes layout {cost[change.method]}"
    yield _finding(text, costs=change.method != "registers")
    is_of_view = change.source == change.target
    target = "the same for a view of it, such as its transpose" if is_of_view else change.target
    yield from _notes(f"from {change.source} to {target}")


def _resources(kernel: Kernel) -> Iterator[str]:
    def row(label: str, text: str, *, costs: object = False) -> str:
        return f"{'!' if costs else ' '} {label:15}{text}"

    launch = f"grid {_extents(kernel.grid)}, block {_extents(kernel.block)}"
    yield row(
        "launch", launch + f", cluster {_extents(kernel.cluster)}" * (prod(kernel.cluster) > 1)
    )
    limits = " and ".join(map(str, kernel.register_limits))
    notes = f", then set to {limits}" * bool(limits)
    notes += f", of which {kernel.accumulator_registers} AGPRs" * bool(kernel.accumulator_registers)
    yield row("registers", f"{kernel.registers} a thread{notes}")
    if kernel.scalar_registers:
        moved = f", and {kernel.scalar_spills} more in lanes of VGPRs" * bool(kernel.scalar_spills)
        yield row("SGPRs", f"{kernel.scalar_registers} a wave{moved}")
    spilled = f"{kernel.spill_store_bytes:,} bytes stored and {kernel.spill_load_bytes:,} loaded"
    has_spills = kernel.spill_store_bytes or kernel.spill_load_bytes
    yield row("spills", spilled if has_spills else "none", costs=has_spills)
    if kernel.stack_bytes:
        yield row("local memory", f"{kernel.stack_bytes:,} bytes a thread", costs=True)
    shared, unknown = kernel.shared_bytes, "not predicted: it depends on the arguments"
    yield row("shared memory", unknown if shared is None else f"{shared:,} bytes a block")
    if not (fit := kernel.occupancy):
        yield row("occupancy", unknown)
        return
    share = f"{fit.warps} of {fit.most_warps} warps ({fit.warps / fit.most_warps:.0%})"
    limit = f", limited by {' and '.join(fit.limited_by)}" * (fit.warps < fit.most_warps)
    text = f"{share} in {_counted(fit.blocks, 'block')}{limit}"
    yield row(
        "occupancy", text + ": it cannot be launched" * (not fit.blocks), costs=not fit.blocks
    )


def _kernel(kernel: Kernel) -> Iterator[str]:
    yield f"\n{kernel.name}, launched at {_where(kernel.place)}"
    yield from _resources(kernel)
    findings = defaultdict[Place, list[str]](list)
    for each in kernel.slowdowns:
        findings[each.place] += [_finding(each.cause, costs=True), *_notes(f"Fix: {each.fix}")]
    for tile in kernel.tiles:
        findings[tile.place] += _tile(tile)
    for change in kernel.layout_changes:
        findings[change.place] += _change(change)
    expressions = Counter(place for place, _ in {(x.place, x.expression) for x in kernel.accesses})
    for access in kernel.accesses:
        findings[access.place] += _access(access, is_ambiguous=expressions[access.place] > 1)
    for mma in kernel.mmas:
        findings[mma.place] += _mma(mma)
    for place, lines in sorted(findings.items()):
        yield f"\n  {_where(place)}  {place.source}".rstrip()
        yield from lines


def render(report: Report) -> str:
    lines = [f"{report.function} for {report.arch}" + " launches no kernel" * (not report.kernels)]
    lines += [f"! ptxas: {warning}" for warning in report.warnings]
    return "\n".join([*lines, *(line for kernel in report.kernels for line in _kernel(kernel))])
