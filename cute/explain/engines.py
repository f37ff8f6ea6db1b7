"""The instructions that take whole tiles, not an address from each lane: MMAs and bulk copies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import Any

from cute.core import tuples
from cute.dialects.ir.context import line_of
from cute.dialects.ir.types import from_text, pattern_of
from cute.dialects.lowering.driver import find_ops
from cute.dialects.lowering.views import part_types
from cute.explain.instructions import ENGINE_COPIES, OpcodeFinder, operands_of
from cute.explain.report import Access, Mma, Place, expression_at
from cute.explain.requests import Requests
from cute.isa.mma import Fma
from cute.isa.nvidia.shared_tiles import LAYOUT_TYPES, UNIT
from cute.isa.nvidia.tma import TensorMapType
from cute.tile.ir.graph import Node

_ROW_BYTES = {code: row_bytes for row_bytes, code in LAYOUT_TYPES.items()}


def _swizzle(row_bytes: int) -> str:
    return "no swizzle" if row_bytes == UNIT else f"the {row_bytes}-byte swizzle"


def bulk_copies(source: Any, kernel: Node, name_of: OpcodeFinder) -> Iterator[Access]:
    """`source` is the kernel before it was lowered, where descriptors have types."""
    texts = (str(each.type) for each in source.regions[0].blocks[0].arguments)
    parts = (from_text(text) for text in texts for _ in part_types(text))
    kinds = dict(zip(kernel.blocks[0].arguments, parts, strict=True))

    def notes(node: Node) -> tuple[str, ...]:
        given = operands_of(node)
        if isinstance(kind := kinds.get(given.get("map", node)), TensorMapType):
            return (f"a box of {' x '.join(map(str, kind.box))}, with {_swizzle(kind.row_bytes)}",)
        size = given["bytes"].node if "bytes" in given else node
        return (f"{size.attribute('value'):,} bytes",) if size.name == "arith.constant" else ()

    nodes = (node for node in kernel.walk() if node.name in ENGINE_COPIES)
    found = Counter((line_of(node.location), name_of(node), notes(node)) for node in nodes)
    for (line, instruction, said), count in found.items():
        yield Access(
            Place.of(line), expression_at(line), instruction, "bulk", count, None, notes=said
        )


def _operands_of_wgmma(node: Node, requests: Requests) -> tuple[str, ...]:
    seen = requests.engines.get(node, ())

    def described(role: str, at: int) -> str:
        if operands_of(node)[role].type != "i64":
            return f"{role.upper()} from registers"
        codes = {each[at] is not None and _ROW_BYTES[(each[at] or 0) >> 62 & 3] for each in seen}
        known = sorted(filter(None, codes))
        return f"{role.upper()} from shared memory" + "".join(
            f" with {_swizzle(x)}" for x in known[:1]
        )

    return (f"{described('a', 0)}; {described('b', -1)}",)


def mmas(source: Any, kernel: Node, requests: Requests, name_of: OpcodeFinder) -> Iterator[Mma]:
    found = Counter[tuple[Any, str, tuple[str, ...]]]()
    for node in (
        each for each in kernel.walk() if each.name in ("isa.mfma", "isa.mma", "isa.wgmma")
    ):
        notes = _operands_of_wgmma(node, requests) if node.name == "isa.wgmma" else ()
        found[line_of(node.location), name_of(node), notes] += 1
    for op in find_ops(source, "cute.gemm"):  # Lowering leaves no trace of these.
        atom, d, a = (from_text(str(each.type)) for each in list(op.operands)[:3])
        if isinstance(atom.record, Fma):
            accumulator, factors = (tuples.product_each(pattern_of(x.layout).shape) for x in (d, a))
            key = line_of(op.location), f"fma.{atom.record.c.short_name}", ("no tensor cores",)
            found[key] += prod(accumulator) * factors[2]
    for (line, instruction, notes), count in found.items():
        yield Mma(Place.of(line), instruction, count, notes)
