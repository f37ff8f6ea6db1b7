"""Emitting inline PTX, and the table of lowering rules for `isa` ops."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from cute.core.numeric import DTYPES
from cute.dialects.ir.builder import Value, attribute_of, current
from cute.dialects.ir.vectors import from_elements

_REGISTER_CLASSES = {"i1": "b", "i32": "r", "f32": "f", "f64": "d"}
_REGISTER_CLASSES |= dict.fromkeys(("i16", "f16", "bf16"), "h")

RULES: dict[str, Callable[..., Value | None]] = {}


def lowers(function: Callable[..., Value | None]) -> Callable[..., Value | None]:
    """Register the rule for the op with this function's name.

    Its result type, if any, is passed first.
    """
    RULES[function.__name__] = function
    return function


def struct_of(types: Sequence[str]) -> str:
    return f"!llvm.struct<({', '.join(types)})>"


def fields_of(struct: Value, types: Sequence[str]) -> list[Value]:
    extract = current().value
    return [
        extract("llvm.extractvalue", text, struct, position=f"array<i64: {index}>")
        for index, text in enumerate(types)
    ]


def assembly(
    text: str,
    results: Sequence[str] = (),
    *,
    tied: Sequence[Value] = (),
    pure: bool = False,
    **operands: Any,
) -> Value:
    """Inline PTX. ``%name`` is an operand, or a list of them; ``%out`` lists the results.

    `tied` gives the values that the results start from. Several results come as a struct.
    """
    inputs: list[Value] = []
    counts = []
    for name, given in operands.items():
        group = given if isinstance(given, list) else [] if given is None else [given]
        counts.append((name, len(group)))
        inputs += group
    numbered = _numbered(text, len(results), len(tied), tuple(counts))
    return llvm_assembly(numbered, results, tied, inputs, pure=pure)


@lru_cache(maxsize=256)
def _numbered(text: str, results: int, tied: int, counts: tuple[tuple[str, int], ...]) -> str:
    """`text` with LLVM's numbers in place of the operands' names."""
    ranges, first = {"out": range(results)}, results + tied
    for name, count in counts:
        ranges[name], first = range(first, first + count), first + count
    return re.sub(r"%(\w+)", lambda name: ", ".join(f"${at}" for at in ranges[name[1]]), text)


def llvm_assembly(
    text: str,
    results: Sequence[str],
    tied: Sequence[Value],
    others: Sequence[Value],
    *,
    pure: bool = False,
) -> Value:
    constraints = [f"={_REGISTER_CLASSES.get(each, 'l')}" for each in results]
    constraints += map(str, range(len(tied)))
    constraints += [_REGISTER_CLASSES.get(value.type, "l") for value in others]
    attributes = {
        "asm_string": attribute_of(text),
        "constraints": attribute_of(",".join(constraints + ["~{memory}"] * (not pure))),
        "has_side_effects": "unit",
    }
    inputs = [*tied, *others]
    builder, result = current(), struct_of(results) if len(results) > 1 else "".join(results)
    op = builder.operation("llvm.inline_asm", [result] if results else [], inputs, attributes)
    return Value(op.result if results else None, result, builder.scope)


def vector_assembly(text: str, result: str, **operands: Any) -> Value:
    lanes, element = result.removeprefix("vector<").removesuffix(">").split("x")
    types = [element] * int(lanes)
    made = assembly(text, types, **operands)
    return from_elements(fields_of(made, types) if len(types) > 1 else [made])


def typed(operation: str, element: str) -> str:
    """An operation of an atomic or a reduction, with the type that PTX wants for it."""
    if operation in ("and", "or", "xor", "exch", "cas"):
        return f"{operation}.b{DTYPES[element].width}"
    keeps_subnormals = operation == "add" and DTYPES[element].width == 16
    kind = element.replace("i", "u" if operation == "add" else "s")
    return f"{operation}{'.noftz' * keeps_subnormals}.{kind}"


_PLAIN = {
    "mbarrier_init": "mbarrier.init.shared::cta.b64 [%barrier], %count;",
    "mbarrier_init_fence": "fence.mbarrier_init.release.cluster;",
    "mbarrier_arrive": "{ .reg .b64 state; mbarrier.arrive.shared::cta.b64 state, [%barrier]; }",
    "mbarrier_arrive_at": "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %barrier, %block; "
    "mbarrier.arrive.shared::cluster.b64 _, [remote]; }",
    "store_async": "{ .reg .b32 place, signal; mapa.shared::cluster.u32 place, %dst, %block; "
    "mapa.shared::cluster.u32 signal, %barrier, %block; "
    "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %value, [signal]; }",
    "cp_async_commit": "cp.async.commit_group;",
    "cp_async_arrive": "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%barrier];",
    "exit_thread": "exit;",
    "sleep": "nanosleep.u32 %nanoseconds;",
    "launch_dependents": "griddepcontrol.launch_dependents;",
    "wait_for_prerequisites": "griddepcontrol.wait;",
    "tma_prefetch_map": "prefetch.tensormap [%map];",
    "bulk_commit": "cp.async.bulk.commit_group;",
}

_NVVM = {
    "sync_warp": "nvvm.bar.warp.sync",
    "wgmma_fence": "nvvm.wgmma.fence.aligned",
    "wgmma_commit": "nvvm.wgmma.commit.group.sync.aligned",
}


def lower(name: str, result: Sequence[str], arguments: dict[str, Any]) -> Value | None:
    if name in RULES:
        return RULES[name](*result, **arguments)
    if name in _PLAIN:
        assembly(_PLAIN[name], **arguments)
    else:
        current().operation(_NVVM[name], (), list(arguments.values()))
    return None
