"""The instructions that take whole tiles, not an address from each lane: MMAs and bulk copies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from math import prod
from operator import or_
from typing import Any

from cute.core import tuples
from cute.dialects.ir.context import line_of
from cute.dialects.ir.types import from_text, pattern_of
from cute.dialects.lowering.driver import find_ops
from cute.dialects.lowering.views import part_types
from cute.explain.instructions import (
    DESCRIBED_OPERANDS,
    ENGINE_COPIES,
    TMEM_COPIES,
    OpcodeFinder,
    operands_of,
)
from cute.explain.report import Access, Mma, Place, expression_at
from cute.explain.requests import Requests
from cute.isa.mma import Fma
from cute.isa.nvidia.shared_tiles import LAYOUT_TYPES, UNIT
from cute.isa.nvidia.tma import TensorMapType
from cute.tile.ir.graph import Node

_MMAS = ("isa.mfma", "isa.mma", "isa.mma_narrow", "isa.wgmma", "isa.tcgen05_mma")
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
        if node.name in TMEM_COPIES:
            return ("to tensor memory" if not node.results else "from tensor memory",)
        size = given["bytes"].node if "bytes" in given else node
        return (f"{size.attribute('value'):,} bytes",) if size.name == "arith.constant" else ()

    nodes = (node for node in kernel.walk() if node.name in (*ENGINE_COPIES, *TMEM_COPIES))
    found = Counter((line_of(node.location), name_of(node), notes(node)) for node in nodes)
    for (line, instruction, said), count in found.items():
        yield Access(
            Place.of(line), expression_at(line), instruction, "bulk", count, None, notes=said
        )


def _operands(node: Node, requests: Requests) -> tuple[str, ...]:
    """Where an MMA that takes descriptors finds A and B."""
    seen, given = requests.engines.get(node, ()), operands_of(node)

    def described(role: str, at: int) -> str:
        if not given[role] or given[role].type != "i64":
            return f"{role.upper()} from {'registers' if given[role] else 'tensor memory'}"
        # The top two bits are wgmma's code, and also tell tcgen05's swizzles apart, but for one.
        codes = {(each[at] or 0) >> 61 & 7 for each in seen if each[at] is not None}
        known = sorted(128 if code == 1 else _ROW_BYTES[code >> 1] for code in codes)
        return f"{role.upper()} from shared memory" + "".join(
            f" with {_swizzle(x)}" for x in known[:1]
        )

    return (f"{described('a', 0)}; {described('b', -1)}",)


def _shape_of_tcgen05(node: Node) -> tuple[str, ...]:
    """Its opcode has no shape: that is in the instruction descriptor, beside any run-time bits."""

    def constant_bits(of: Node) -> int:
        if of.name == "arith.ori":
            return reduce(or_, (constant_bits(each.node) for each in of.operands))
        return of.attribute("value") if of.name == "arith.constant" else 0

    bits = constant_bits(operands_of(node)["descriptor"].node)
    m, n = (bits >> 24 & 31) << 4, (bits >> 17 & 63) << 3
    return (f"M = {m} and N = {n}, accumulated in tensor memory",) if m and n else ()


def mmas(source: Any, kernel: Node, requests: Requests, name_of: OpcodeFinder) -> Iterator[Mma]:
    found = Counter[tuple[Any, str, tuple[str, ...]]]()
    for node in (each for each in kernel.walk() if each.name in _MMAS):
        notes = _shape_of_tcgen05(node) if node.name == "isa.tcgen05_mma" else ()
        notes += _operands(node, requests) if node.name in DESCRIBED_OPERANDS else ()
        found[line_of(node.location), name_of(node), notes] += 1
    for op in find_ops(source, "cute.gemm"):  # Lowering leaves no trace of these.
        atom, d, a = (from_text(str(each.type)) for each in list(op.operands)[:3])
        if isinstance(atom.record, Fma):
            accumulator, factors = (tuples.product_each(pattern_of(x.layout).shape) for x in (d, a))
            key = line_of(op.location), f"fma.{atom.record.c.short_name}", ("no tensor cores",)
            found[key] += prod(accumulator) * factors[2]
    for (line, instruction, notes), count in found.items():
        yield Mma(Place.of(line), instruction, count, notes)
