"""Instructions that move data."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Boolean, Int32
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.vectors import elements
from cute.dialects.lowering.memory import bit_width, bitcast
from cute.dialects.targets.nvidia.ptx.assembly import (
    assembly,
    lowers,
    typed,
    vector_assembly,
)

_STORES = "global.shared::cta.bulk_group"


def _hinted(eviction: str, text: str) -> tuple[str, str, int]:
    """The suffixes of a load or a store of the type `text`, and the registers that hold it."""
    bits = bit_width(text)
    count = max(bits // 32, 1)
    suffixes = f"global.L1::{eviction}{f'.v{count}' * (count > 1)}.b{bits // count}"
    return suffixes, f"i{max(bits // count, 16)}", count


def hinted_load(eviction: str, result: str, address: Value) -> Value:
    suffixes, register, count = _hinted(eviction, result)
    text = f"ld.{suffixes} {{%out}}, [%address];"
    words = vector_assembly(text, f"vector<{count}x{register}>", address=address)
    if bit_width(result) == 8:
        words = current().pure("arith.trunci", "vector<1xi8>", words)
    return bitcast(words, result)


def hinted_store(eviction: str, value: Value, address: Value) -> None:
    suffixes, register, count = _hinted(eviction, value.type)
    if bit_width(value.type) == 8:
        value = current().pure("arith.extui", register, bitcast(value, "i8"))
    words = elements(bitcast(value, f"vector<{count}x{register}>"))
    assembly(f"st.{suffixes} [%address], {{%words}};", address=address, words=words)


@lowers
def cp_async(dst: Value, src: Value, read: Value | None, bytes: int, l1: bool) -> None:
    text = f"cp.async.{'ca' if l1 else 'cg'}.shared.global [%dst], [%src], {bytes:d}"
    taken = None if read is None else value_of(Int32(scalar(read, Boolean)) * bytes, Int32)
    assembly(f"{text};" if read is None else f"{text}, %taken;", dst=dst, src=src, taken=taken)


@lowers
def cp_async_wait(pending: int) -> None:
    assembly(f"cp.async.wait_group {pending:d};")


def _matrices(count: int | None, transpose: bool) -> str:
    return f"sync.aligned.m8n8.x{count}{'.trans' * transpose}.shared.b16"


@lowers
def ldmatrix(result: str, src: Value, transpose: bool) -> Value:
    count = int(result.removeprefix("vector<").partition("x")[0])
    return vector_assembly(
        f"ldmatrix.{_matrices(count, transpose)} {{%out}}, [%src];", result, src=src
    )


@lowers
def stmatrix(dst: Value, words: Value, transpose: bool) -> None:
    text = f"stmatrix.{_matrices(words.lanes, transpose)} [%dst], {{%words}};"
    assembly(text, dst=dst, words=elements(words))


def _bulk(instruction: str, places: str, **operands: Any) -> None:
    """A bulk copy. Its optional operands each need a suffix, and come last."""
    for name, suffix in {"blocks": "multicast::cluster", "policy": "L2::cache_hint"}.items():
        if operands.get(name) is not None:
            instruction, places = f"{instruction}.{suffix}", f"{places}, %{name}"
    assembly(f"{instruction} {places};", **operands)


def _loads(operands: dict[str, Any]) -> str:
    """Only a multicast needs `shared::cluster`.

    On sm_120, that form compiles to a call into the driver.
    """
    is_local = operands.get("blocks") is None and current().target.generation >= 120
    return f"shared::{'cta' if is_local else 'cluster'}.global.mbarrier::complete_tx::bytes"


@lowers
def bulk_load(**operands: Any) -> None:
    _bulk(f"cp.async.bulk.{_loads(operands)}", "[%dst], [%src], %bytes, [%barrier]", **operands)


@lowers
def bulk_store(operation: str, element: str, **operands: Any) -> None:
    instruction = f"cp.async.bulk.{_STORES}"
    if operation != "exch":
        instruction = f"cp.reduce.async.bulk.{_STORES}.{typed(operation, element)}"
    _bulk(instruction, "[%dst], [%src], %bytes", **operands)


@lowers
def tma_load(coord: list[Value], im2col: bool, **operands: Any) -> None:
    if im2col:
        rank, places = len(coord) // 2 + 1, "[%dst], [%map, {%coord}], [%barrier], {%offsets}"
        offsets = [current().pure("arith.trunci", "i16", each) for each in coord[rank:]]
        mode = _loads(operands).replace(".global", ".global.im2col")
        instruction = f"cp.async.bulk.tensor.{rank}d.{mode}"
        _bulk(instruction, places, coord=coord[:rank], offsets=offsets, **operands)
        return
    instruction = f"cp.async.bulk.tensor.{len(coord)}d.{_loads(operands)}"
    _bulk(instruction, "[%dst], [%map, {%coord}], [%barrier]", coord=coord, **operands)


@lowers
def tma_load_pair(coord: list[Value], barrier: Value, block: Value | None, **operands: Any) -> None:
    if block is not None:
        text = "mapa.shared::cluster.u32 %out, %barrier, %block;"
        barrier = assembly(text, ["i32"], pure=True, barrier=barrier, block=block)
    instruction = f"cp.async.bulk.tensor.{len(coord)}d.cta_group::2.{_loads(operands)}"
    places = "[%dst], [%map, {%coord}], [%barrier]"
    _bulk(instruction, places, coord=coord, barrier=barrier, **operands)


@lowers
def tma_store(coord: list[Value], operation: str, element: str, **operands: Any) -> None:
    instruction = f"cp.async.bulk.tensor.{len(coord)}d.{_STORES}"
    if operation != "exch":
        instruction = f"cp.reduce.async.bulk.tensor.{len(coord)}d.{_STORES}.{operation}"
    _bulk(instruction, "[%map, {%coord}], [%src]", coord=coord, **operands)


@lowers
def tma_prefetch(map: Value, coord: list[Value]) -> None:
    instruction = f"cp.async.bulk.prefetch.tensor.{len(coord)}d.L2.global"
    _bulk(instruction, "[%map, {%coord}]", map=map, coord=coord)


@lowers
def bulk_wait(pending: int, read: bool) -> None:
    assembly(f"cp.async.bulk.wait_group{'.read' * read} {pending:d};")


@lowers
def async_proxy_fence(space: str) -> None:
    assembly(f"fence.proxy.async{'.' * bool(space)}{space};")
