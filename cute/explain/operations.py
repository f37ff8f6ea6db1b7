"""Transfer functions: the results of each op without regions, from those of its operands."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np

from cute.dialects.ir.builder import current
from cute.dialects.ir.context import line_of
from cute.dialects.lowering.memory import bit_width
from cute.explain import lanes
from cute.explain.lanes import Lanes, exactly, unknown
from cute.tile.ir.graph import Node, Var

Known = Lanes | list[Lanes]
"""A vector is the list of its elements."""

_BINARY = {
    **{f"arith.{name}i": (name, True) for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{
        f"arith.{name}{sign}i": (name, sign == "s")
        for name in ("div", "rem", "min", "max", "shr")
        for sign in "su"
    },
}
_PREDICATES = [(name, True) for name in lanes.COMPARISONS]
_PREDICATES += [(name, False) for name in lanes.COMPARISONS[2:]]
RESIZES = ("arith.extsi", "arith.extui", "arith.trunci", "llvm.inttoptr", "llvm.ptrtoint")
_CASTS = ("arith.bitcast", "llvm.bitcast", "llvm.addrspacecast")
_READS = (
    "llvm.load",
    "isa.atomic",
    "isa.atomic_load",
    "isa.ldmatrix",
    "isa.ldmatrix_bytes",
    "isa.tcgen05_ld",
    "isa.buffer_load",
)


def length_of(var: Var) -> int | None:
    return int(var.type[7:].partition("x")[0]) if var.type.startswith("vector") else None


def element_of(var: Var) -> str:
    return var.type[:-1].partition("x")[2] if length_of(var) else var.type


def bits_of(var: Var) -> int:
    return bit_width(element_of(var))


def location_of(node: Node) -> str:
    line = line_of(node.location)
    return f"{PurePath(line.file).name}:{line.line}" if line else "an unknown line"


def filled(var: Var, value: Lanes) -> Known:
    return [value] * length if (length := length_of(var)) else value


def elements(value: Known) -> list[Lanes]:
    return value if isinstance(value, list) else [value]


def by_element(function: Callable[..., Lanes], *operands: Known) -> Known:
    length = max((len(each) for each in operands if isinstance(each, list)), default=0)
    columns = (each if isinstance(each, list) else [each] * length for each in operands)
    return list(map(function, *columns)) if length else function(*operands)


def preserves_uniformity(node: Node) -> bool:
    """Whether lanes that give it the same operands get the same result."""
    if node.name == "llvm.load":
        return node.operands[0].type != "!llvm.ptr"  # Each thread has registers of its own.
    return node.is_pure or node.name in (
        *RESIZES,
        *_CASTS,
        "llvm.getelementptr",
        "isa.shared_array",
        "isa.hidden_zero",
    )


def evaluate(node: Node, given: list[Any]) -> list[Known]:
    """The results of `node`."""
    if node.name == "vector.to_elements":
        return list(given[0])
    if (found := _integer(node, given) if len(node.results) == 1 else None) is not None:
        return [found]
    parts = [part for each in given for part in elements(each)]
    if node.name in _READS:
        why = frozenset([f"what {location_of(node)} reads"])
    elif node.name in ("arith.constant", "arith.sitofp", "arith.uitofp"):
        why = lanes.reasons_of(parts) or frozenset(["floating-point arithmetic"])
    else:
        why = lanes.reasons_of(parts) or frozenset([f"`{node.name}` at {location_of(node)}"])
    result = unknown(
        why, is_uniform=preserves_uniformity(node) and all(x.is_uniform for x in parts)
    )
    return [filled(each, result) for each in node.results]


def _integer(node: Node, given: list[Any]) -> Known | None:
    name, attributes = node.name, node.op.attributes
    if name in _BINARY or name == "arith.cmpi":
        function, is_signed = _BINARY.get(name) or _PREDICATES[node.attribute("predicate")]
        bits = bits_of(node.operands[0])
        return by_element(
            lambda a, b: lanes.apply(function, a, b, bits, is_signed=is_signed), *given
        )
    if name in RESIZES:
        old, new, is_signed = bits_of(node.operands[0]), bits_of(node.result), name == "arith.extsi"
        return by_element(lambda x: lanes.resized(x, old, new, is_signed=is_signed), *given)
    match name:
        case "arith.constant" if node.result.type[0] == "i":
            number = np.array([[int(node.attribute("value")) % 2**64]], np.uint64)
            return Lanes(lanes.wrapped(number, bits_of(node.result)))
        case "arith.select":
            return by_element(lanes.choose, *given)
        case "llvm.getelementptr":
            index = given[1] if given[1:] else exactly(attributes["rawConstantIndices"][0])
            size = exactly(node.attribute("elem_type").width // 8)
            return lanes.apply("add", given[0], lanes.apply("mul", index, size, 64), 64)
        case "llvm.alloca" | "isa.hidden_zero":
            return exactly(0)
        case "isa.shared_array":
            return exactly(node.attribute("start"))
        case "llvm.intr.ctpop" if isinstance(given[0], Lanes) and given[0].is_exact:
            return exactly(np.bitwise_count(lanes.unsigned(given[0].values, bits_of(node.result))))
        case "isa.shuffle":
            return _shuffled(node.attribute("mode"), *given[:3])
        case "vector.broadcast":
            return filled(node.result, given[0])
        case "vector.from_elements":
            return given
        case "vector.extract":
            return elements(given[0])[int(attributes["static_position"][0])]
        case "vector.shuffle":
            both = given[0] + given[1]
            return [both[position] for position in attributes["mask"]]
    if name in _CASTS and bits_of(node.operands[0]) == bits_of(node.result):
        return elements(given[0]) if length_of(node.result) else elements(given[0])[0]
    return None


def _shuffled(mode: str, value: Lanes, offset: Lanes, control: Lanes) -> Lanes | None:
    """By the PTX ISA's rule for shfl.sync."""
    if not (offset.is_exact and control.is_exact):
        return None
    lane = np.arange(current().target.warp_size)[None]
    top = lane.size - 1
    step, segment = offset.values & top, control.values >> 8 & top
    first = lane & segment
    last = first | control.values & top & ~segment
    sources = {"up": lane - step, "down": lane + step, "bfly": lane ^ step}
    source = sources.get(mode, first | step & ~segment)
    source = np.where(source >= last if mode == "up" else source <= last, source, lane)

    def moved(array: Any) -> Any:
        array, index = np.broadcast_arrays(array, source)
        return np.take_along_axis(array, index, 1)

    result = value._replace(values=moved(value.values), lost=moved(value.lost))
    is_broadcast = result.lost.any() and (source == source[:, :1]).all()
    return unknown(value.why, is_uniform=True) if is_broadcast else result
