"""Loads, stores, atomics, asynchronous copies and mbarriers."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Boolean, Int32, Int64, Uint16, Uint32, Uint64, select
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import for_range, unless
from cute.dialects.ir.vectors import elements, from_elements
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu import abi
from cute.dialects.targets.cpu.inline.steps import (
    MODELS,
    Step,
    Type,
    as_value,
    emit,
    listed,
    models,
    packed,
    special,
    unpacked,
    unsigned,
)
from cute.dialects.targets.cpu.inline.syntax import Address, Negated, Register, require
from cute.errors import CuteError, MemoryAccessError, RunTimeCheckError
from cute.isa.instructions import ATOMIC_TYPES, CHOICES
from cute.isa.nvidia.tma import MAP_BYTES

SHARED = ("shared", "shared::cta")
_CLUSTER = "shared::cluster"
_SPACES = ("global", *SHARED, _CLUSTER)
_PRIORITIES = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
_HINTS = (
    *("weak", "nc", "ca", "cs", "lu", "wb"),
    *(f"L{level}::{each}" for level in (1, 2) for each in _PRIORITIES),
    *(f"L2::{size}B" for size in (64, 128, 256)),
)
_PAST_L1 = ("cg", "cv", "wt")
_REPORTS_BYTES = "mbarrier::complete_tx::bytes"
_WIDEST_BITS = 128


def _number(step: Step, operand: Any, dtype: Any, offset: int = 0) -> Any:
    require(isinstance(operand, Address))
    return step.read(operand.base, dtype) + dtype(Int64(operand.offset + offset))


def shared_address(step: Step, operand: Any) -> Any:
    return _number(step, operand, Uint32)


def global_address(step: Step, operand: Any) -> Value:
    return c.as_pointer(_number(step, operand, Int64), "!llvm.ptr<1>")


def _in_cluster(address: Any) -> tuple[Any, Any]:
    """The shared address and the block that a `shared::cluster` address stands for."""
    offset, rank = abi.unmapped(address)
    is_mapped = address >= abi.MIDDLE
    return select(is_mapped, offset, address), select(is_mapped, rank, special("%cluster_ctarank"))


def _generic(address: Any) -> Any:
    return abi.mapped(*map(Int64, _in_cluster(address)))


def _place(step: Step, space: str, operand: Any, offset: int = 0) -> Value:
    """As the address of an `isa.atomic`."""
    if space in SHARED:
        return as_value(_number(step, operand, Uint32, offset))
    if space == _CLUSTER:
        return c.as_pointer(_generic(_number(step, operand, Uint32, offset)))
    text = "!llvm.ptr<1>" if space else "!llvm.ptr"
    return c.as_pointer(_number(step, operand, Int64, offset), text)


def _places(step: Step, space: str, operand: Any, width: int, count: int) -> list[Value]:
    """Those of a vector's elements, which are accessed one by one but aligned as a whole."""
    if count > 1:
        with unless(_number(step, operand, Uint32) % (size := count * width // 8) == 0):
            problem = f"an access to {size} bytes is misaligned"
            stop(problem, f"use an address that is a multiple of {size}.", MemoryAccessError)
    return [_place(step, space, operand, at * width // 8) for at in range(count)]


def _pointer(place: Value) -> Value:
    return current().pure("llvm.inttoptr", "!llvm.ptr<3>", place) if place.type == "i32" else place


def _without_policy(step: Step, count: int, optional: int = 0) -> list[Any]:
    """The operands, but for the last if that is a policy for L2."""
    if not step.has("L2::cache_hint"):
        return step.operands(count, optional)
    given = [each for each in step.operands(count + 1, optional) if each is not None]
    return [*given[:-1], *[None] * optional][: count + optional]


def _vector(step: Step) -> tuple[Type, int]:
    kind, count = step.type(), int(step.take(("v2", "v4", "v8"), "v1")[1])
    require(8 <= kind.width * count <= _WIDEST_BITS)
    return kind, count


def _values(step: Step, operand: Any, kind: Type, count: int) -> list[Any]:
    require(len(listed(operand)) == count)
    return [
        packed(step.lanes(each, kind)).bitcast(unsigned(kind.width)) for each in listed(operand)
    ]


def _ordering(step: Step, kind: Type) -> dict[str, str]:
    """Empty for a plain access."""
    step.skip(*_HINTS, *_PAST_L1)
    order = "relaxed" if step.has("volatile") else step.take(CHOICES["order"])
    require(not order or kind.width > 8)
    element = "f16" if kind.width == 16 else f"u{kind.width}"
    scope = step.take(CHOICES["scope"], "sys")
    return {"order": order, "scope": scope, "element": element} if order else {}


@models(MODELS, "ld")
def _load(step: Step) -> None:
    (kind, count), space = _vector(step), step.take(_SPACES)
    (results, address), bits = _without_policy(step, 2), unsigned(kind.width)
    if ordering := _ordering(step, kind):
        places = _places(step, space, address, kind.width, count)
        found = [emit("atomic_load", bits, address=each, **ordering) for each in places]
    else:
        pointer, text = _pointer(_place(step, space, address)), f"vector<{count}xi{kind.width}>"
        loaded = current().value("llvm.load", text, pointer, alignment="1")
        found = [scalar(each, bits) for each in elements(loaded)]
    step.write_each(results, found if kind.is_float else [x.bitcast(kind.dtype) for x in found])


@models(MODELS, "st")
def _store(step: Step) -> None:
    (kind, count), space = _vector(step), step.take(_SPACES)
    if step.has("async"):
        return _store_async(step, kind, count)
    address, source = _without_policy(step, 2)
    values = _values(step, source, kind, count)
    if ordering := _ordering(step, kind):
        places = _places(step, space, address, kind.width, count)
        for place, value in zip(places, values, strict=True):
            emit("atomic_store", address=place, value=value, **ordering)
    else:
        _store_plainly(_place(step, space, address), values)
    return None


def _store_plainly(place: Value, values: list[Any]) -> None:
    operands = from_elements([*map(as_value, values)]), _pointer(place)
    current().operation("llvm.store", (), operands, {"alignment": "1"})


def _store_async(step: Step, kind: Type, count: int) -> None:
    step.skip("weak")
    require(step.has(_REPORTS_BYTES) and kind.width >= 32)
    address, source, barrier = step.operands(3)
    (place, block), (signal, _) = (_in_cluster(shared_address(step, x)) for x in (address, barrier))
    words = [x for each in _values(step, source, kind, count) for x in unpacked(each, Uint32)]
    for at, word in enumerate(words):
        emit("store_async", dst=place + 4 * at, value=word, barrier=signal, block=block)


def _element(step: Step, kind: Type) -> str:
    step.skip("noftz")
    require((name := "f16" if kind.dtype is Uint16 else kind.dtype.short_name) in ATOMIC_TYPES)
    return name


@models(MODELS, "atom red")
def _atomic(step: Step) -> None:
    """One for each element, which is all that PTX promises."""
    (kind, count), space = _vector(step), step.take(_SPACES)
    name, bits = step.need(CHOICES["operation"]), unsigned(kind.dtype.width)
    how = {"operation": name, "element": _element(step, kind)}
    how["order"] = step.take(CHOICES["order"], "relaxed")
    how["scope"] = step.take(CHOICES["scope"], "gpu")
    returns = step.opcode == "atom"
    operands = _without_policy(step, 2 + returns + (name == "cas"))
    address, *compared, source = operands[returns:]
    expected = step.read(compared[0], bits) if compared else None
    values = [x for each in _values(step, source, kind, count) for x in unpacked(each, bits)]
    places = _places(step, space, address, bits.width, len(values))
    found = [
        emit("atomic", bits, address=place, value=value, expected=expected, **how)
        for place, value in zip(places, values, strict=True)
    ]
    if returns:
        starts = range(0, len(found), kind.lanes)
        step.write_each(operands[0], [packed(found[at : at + kind.lanes]) for at in starts])


@models(MODELS, "cvta")
def _convert_address(step: Step) -> None:
    space, to_space, (result, source) = step.need(_SPACES), step.has("to"), step.operands(2)
    require(step.type().width == 64)
    address = step.read(source, Uint64)
    if space != "global" and not to_space:
        address = _generic(Uint32(address))
    elif space != "global":
        address = Uint32(address) if space == _CLUSTER else _in_cluster(Uint32(address))[0]
    step.write(result, address)


@models(MODELS, "mapa")
def _map(step: Step) -> None:
    step.skip(_CLUSTER)
    dtype, (result, address, rank) = step.type().dtype, step.operands(3)
    offset = _in_cluster(step.read(address))[0]
    pointer = current().emit(
        "isa.map_shared", "!llvm.ptr", address=as_value(offset), block=as_value(step.read(rank))
    )
    step.write(result, dtype(c.as_address(pointer)))


@models(MODELS, "prefetch prefetchu")
def _prefetch(step: Step) -> None:
    step.skip("global", "const", "param", "tensormap", "L1", "L2", *_HINTS)


@models(MODELS, "createpolicy")
def _policy(step: Step) -> None:
    step.skip("fractional", *_HINTS)
    step.write(step.operands(1, optional=1)[0], step.type().dtype(0))


@models(MODELS, "mbarrier")
def _mbarrier(step: Step) -> None:
    step.skip("b64", "release", "acquire", "relaxed", "cta", "cluster")
    is_near = step.need((*SHARED, _CLUSTER)) in SHARED
    verb = step.need(("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait"))
    if verb == "init":
        address, count = step.operands(2)
        emit("mbarrier_init", barrier=shared_address(step, address), count=step.read(count))
    elif verb == "inval":  # The executor refuses an mbarrier that has been written over.
        _store_plainly(as_value(shared_address(step, *step.operands(1))), [Uint64(0)])
    elif verb.endswith("wait"):
        result, address, phase, _ = step.operands(3, optional=1)
        require(step.has("parity"))
        given = {"barrier": shared_address(step, address), "phase": step.read(phase)}
        step.write(result, emit("mbarrier_test", Boolean, **given))
    else:
        _arrive(step, arrives=verb == "arrive", is_near=is_near)


def _arrive(step: Step, *, arrives: bool, is_near: bool) -> None:
    """The state that an arrival returns is only for waits that have no model."""
    expects, suffix = not arrives or step.has("expect_tx"), "" if is_near else "_at"
    address, amount = step.operands(1 + arrives, optional=1)[arrives:]
    given = {"barrier": shared_address(step, address)}
    if not is_near:
        given["barrier"], given["block"] = _in_cluster(given["barrier"])
    if expects:
        emit(f"mbarrier_expect{suffix}", bytes=step.read(amount), arrive=arrives, **given)
    else:
        with for_range(1 if amount is None else step.read(amount, Int32)):
            emit(f"mbarrier_arrive{suffix}", **given)


@models(MODELS, "cp")
def _copy(step: Step) -> None:
    step.need(("async",))
    family = "bulk" if step.has("bulk") else "cp_async"
    if step.has("commit_group"):
        emit(f"{family}_commit")
    elif step.has("wait_group"):
        reads = {"read": step.has("read")} if family == "bulk" else {}
        emit(f"{family}_wait", pending=step.immediate(*step.operands(1)), **reads)
    elif family == "bulk":
        _copy_in_bulk(step)
    elif step.has("wait_all"):
        emit("cp_async_commit")
        emit("cp_async_wait", pending=0)
    elif step.has("mbarrier"):
        require(all(map(step.take, (("arrive",), ("noinc",), ("b64",), SHARED))))
        emit("cp_async_arrive", barrier=shared_address(step, *step.operands(1)))
    else:
        _copy_a_vector(step)


def _copy_a_vector(step: Step) -> None:
    uses_l1 = step.need(("ca", "cg")) == "ca"
    require(step.take(SHARED) and step.has("global"))
    step.skip(*_HINTS)
    target, source, count, taken = _without_policy(step, 3, optional=1)
    size, reads = step.immediate(count), None
    if isinstance(taken, Negated) or (isinstance(taken, Register) and taken.width == 1):
        reads = ~step.read(taken, Boolean)
    elif taken is not None:
        reads = step.read(taken) != 0
        with unless(~reads | (step.read(taken) == size)):
            problem = "the CPU has no model of a cp.async that reads only some of its bytes"
            stop(problem, "run this kernel on a GPU, or read all of them or none.")
    places = {"dst": shared_address(step, target), "src": global_address(step, source)}
    emit("cp_async", read=reads, bytes=size, l1=uses_l1, **places)


def _copy_in_bulk(step: Step) -> None:
    if step.has("prefetch"):
        return step.skip("L2", "global", "L2::cache_hint")
    require(step.has("global") and step.take((*SHARED, _CLUSTER)))
    if step.has("bulk_group"):
        target, source, size = _without_policy(step, 3)
        how = {"operation": "exch", "element": "u32"}
        if step.has("reduce"):
            how = {"operation": step.need(CHOICES["operation"])}
            how["element"] = _element(step, step.type())
        places = {"dst": global_address(step, target), "src": shared_address(step, source)}
        return emit("bulk_store", bytes=step.read(size), **places, **how)  # type: ignore[no-any-return]
    step.need((_REPORTS_BYTES,))
    target, source, size, barrier, *mask = _without_policy(step, 4 + step.has("multicast::cluster"))
    emit(
        "bulk_load",
        dst=shared_address(step, target),
        src=global_address(step, source),
        barrier=shared_address(step, barrier),
        bytes=step.read(size),
        blocks=step.read(mask[0], Uint16) if mask else None,
    )
    return None


@models(MODELS, "tensormap")
def _tensor_map(step: Step) -> None:
    (_publish_map if step.has("cp_fenceproxy") else _edit_map)(step)


def _publish_map(step: Step) -> None:
    step.skip("global", "shared::cta", "tensormap::generic", "release", "gpu", "sync", "aligned")
    target, source, size = step.operands(3)
    require(size == MAP_BYTES)
    emit("publish_map", dst=global_address(step, target), src=shared_address(step, source))


def _edit_map(step: Step) -> None:
    require(all(map(step.has, ("replace", "tile", "b1024"))))
    field, kind = step.need(CHOICES["map_field"]), step.type()
    address, *ordinal, value = step.operands(2 if field == "global_address" else 3)
    is_global = step.need(("global", *SHARED)) == "global"
    emit(
        "edit_global_map" if is_global else "edit_shared_map",
        address=(global_address if is_global else shared_address)(step, address),
        value=Uint64(step.read(value, kind.dtype)),
        map_field=field,
        ordinal=step.immediate(ordinal[0]) if ordinal else 0,
    )


def stop(problem: str, fix: str, error: type[CuteError] = RunTimeCheckError) -> None:
    emit("trap", values=[], error=error.__name__, message=f"{problem}\nFix: {fix}")
