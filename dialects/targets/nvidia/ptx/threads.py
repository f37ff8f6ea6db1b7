"""Synchronizing instructions: atomics, warp collectives and barriers."""

from __future__ import annotations

from cute.core.numeric import DTYPES
from cute.dialects.ir.builder import Value, call_attributes, current
from cute.dialects.targets.nvidia.ptx.assembly import (
    assembly,
    lowers,
    typed,
)
from cute.isa.target import Feature

_SPACES = {"i32": ".shared", "!llvm.ptr<1>": ".global"}


def _ordered(address: Value, order: str, scope: str) -> str:
    return f"{order}.{scope}{_SPACES.get(address.type, '')}"


@lowers
def atomic(
    result: str,
    address: Value,
    value: Value,
    expected: Value | None,
    operation: str,
    element: str,
    order: str,
    scope: str,
) -> Value:
    text = f"atom.{_ordered(address, order, scope)}.{typed(operation, element)} %out, [%address], "
    text += "%value;" if expected is None else "%expected, %value;"
    return assembly(text, [result], address=address, value=value, expected=expected)


@lowers
def reduce_warp(result: str, value: Value, mask: Value, operation: str, element: str) -> Value:
    text = f"redux.sync.{typed(operation, element)} %out, %value, %mask;"
    return assembly(text, [result], value=value, mask=mask)


@lowers
def atomic_load(result: str, address: Value, element: str, order: str, scope: str) -> Value:
    text = f"ld.{_ordered(address, order, scope)}.b{DTYPES[element].width} %out, [%address];"
    return assembly(text, [result], address=address)


@lowers
def atomic_store(address: Value, value: Value, element: str, order: str, scope: str) -> None:
    text = f"st.{_ordered(address, order, scope)}.b{DTYPES[element].width} [%address], %value;"
    assembly(text, address=address, value=value)


@lowers
def fence(scope: str) -> None:
    assembly(f"fence.acq_rel.{scope};")


@lowers
def map_shared(result: str, address: Value, block: Value) -> Value:
    text = (
        "{ .reg .b64 own; cvt.u64.u32 own, %address; cvta.shared.u64 own, own; "
        "mapa.u64 %out, own, %block; }"
    )
    return assembly(text, [result], pure=True, address=address, block=block)


@lowers
def vote(result: str, predicate: Value, mask: Value, question: str) -> Value:
    kind = f"#nvvm<vote_sync_kind {question}>"
    return current().value("nvvm.vote.sync", result, mask, predicate, kind=kind)


@lowers
def shuffle(result: str, value: Value, lane: Value, clamp: Value, mask: Value, mode: str) -> Value:
    kind = f"#nvvm<shfl_kind {mode}>"
    return current().value("nvvm.shfl.sync", result, mask, value, lane, clamp, kind=kind)


@lowers
def elect(result: str) -> Value:
    return current().value("nvvm.elect.sync", result)


def _intrinsic(name: str, *operands: Value) -> None:
    attributes = call_attributes(f"llvm.nvvm.{name}", operands)
    current().operation("llvm.call_intrinsic", (), operands, attributes)


@lowers
def barrier_sync(name: Value, threads: Value | None) -> None:
    if threads is None:
        _intrinsic("barrier.cta.sync.aligned.all", name)
    else:
        _intrinsic("barrier.cta.sync.aligned.count", name, threads)


@lowers
def barrier_arrive(name: Value, threads: Value) -> None:
    _intrinsic("barrier.cta.arrive.aligned.count", name, threads)


@lowers
def cluster_arrive(relaxed: bool) -> None:
    current().operation("nvvm.cluster.arrive.relaxed" if relaxed else "nvvm.cluster.arrive")


@lowers
def cluster_wait() -> None:
    current().operation("nvvm.cluster.wait")


@lowers
def set_max_registers(count: int, increase: bool) -> None:
    assembly(f"setmaxnreg.{'inc' if increase else 'dec'}.sync.aligned.u32 {count:d};")


@lowers
def mbarrier_expect(barrier: Value, bytes: Value, arrive: bool) -> None:
    text = "arrive.expect_tx.shared::cta.b64 _," if arrive else "expect_tx.shared::cta.b64"
    assembly(f"mbarrier.{text} [%barrier], %bytes;", barrier=barrier, bytes=bytes)


@lowers
def mbarrier_expect_at(barrier: Value, bytes: Value, block: Value, arrive: bool) -> None:
    verb = "arrive.expect_tx.shared::cluster.b64 _," if arrive else "expect_tx.shared::cluster.b64"
    text = "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %barrier, %block; "
    assembly(
        f"{text}mbarrier.{verb} [remote], %bytes; }}", barrier=barrier, bytes=bytes, block=block
    )


def _poll() -> str:
    """Before Hopper a thread cannot sleep on an mbarrier."""
    verb = "try_wait" if current().target.has(Feature.MBARRIER_TRY_WAIT) else "test_wait"
    return f"mbarrier.{verb}.parity.shared::cta.b64"


@lowers
def mbarrier_test(result: str, barrier: Value, phase: Value) -> Value:
    return assembly(f"{_poll()} %out, [%barrier], %phase;", [result], barrier=barrier, phase=phase)


@lowers
def mbarrier_wait(barrier: Value, phase: Value) -> None:
    text = f"{{ .reg .pred done; again: {_poll()} done, [%barrier], %phase; @!done bra again; }}"
    assembly(text, barrier=barrier, phase=phase)
