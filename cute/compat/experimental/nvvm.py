"""Blackwell's NVVM ops that differ from the primitives. As `isa` ops, they run on the CPU too."""

from __future__ import annotations

from typing import Any

from cute.compat.experimental.operands import choice, shared_pointer
from cute.compat.experimental.tcgen05 import load_words
from cute.dialects.ir.builder import current
from cute.dialects.ir.raw import from_value, to_value
from cute.dialects.lowering.memory import bit_width, bitcast

__all__ = ["clusterlaunchcontrol_query_cancel", "clusterlaunchcontrol_try_cancel", "tcgen05_ld"]

_QUERIES = {"is_canceled": "is_canceled", **{f"get_first_cta_id_{x}": x for x in "xyz"}}


def tcgen05_ld(
    res: Any, shape: Any, tmem_addr: Any, *, pack: Any = None, offset: Any = None
) -> Any:
    words = load_words(shape, tmem_addr, bit_width(str(res)) // 32, pack, offset)
    return from_value(bitcast(words.values.value, str(res)))


def clusterlaunchcontrol_try_cancel(
    smem_address: Any, mbarrier: Any, *, multicast: Any = None
) -> None:
    dst, barrier = (shared_pointer(each).value for each in (smem_address, mbarrier))
    current().emit("isa.try_cancel", dst=dst, barrier=barrier, multicast=bool(multicast))


def clusterlaunchcontrol_query_cancel(res: Any, query_type: Any, try_cancel_response: Any) -> Any:
    response = bitcast(to_value(try_cancel_response), "vector<4xi32>")
    query = _QUERIES[choice(query_type, _QUERIES, "query")]
    return from_value(current().emit("isa.query_cancel", str(res), response=response, query=query))
