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
from cute.dialects.targets.cpu.inline.instruction import (
    MODELS,
    Instruction,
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
from cute.dialects.targets.cpu.inline.syntax import Address, Box, Negated, Register, require
from cute.errors import CuteError, MemoryAccessError, RunTimeCheckError
from cute.isa.instructions import ATOMIC_TYPES, CHOICES
from cute.isa.nvidia.tma import MAP_BYTES, MAX_RANK

SHARED = ("shared", "shared::cta")
_CLUSTER = "shared::cluster"
_SPACES = ("global", *SHARED, _CLUSTER)
_PRIORITIES = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
_HINTS = (
    *("weak", "nc", "ca", "cs", "lu", "wb"),
    *(f"L{level}::{each}" for level in (1, 2) for each in _PRIORITIES),
    *(f"L2::{size}B" for size in (64, 128, 256)),
)
_L1_BYPASS = ("cg", "cv", "wt")
_COMPLETE_TX = "mbarrier::complete_tx::bytes"
_WIDEST_BITS = 128


def _number(inst: Instruction, operand: Any, dtype: Any, offset: int = 0) -> Any:
    require(isinstance(operand, Address))
    return inst.read(operand.base, dtype) + dtype(Int64(operand.offset + offset))


def shared_address(inst: Instruction, operand: Any) -> Any:
    return _number(inst, operand, Uint32)


def global_address(inst: Instruction, operand: Any) -> Value:
    return c.as_pointer(_number(inst, operand, Int64), "!llvm.ptr<1>")


def in_cluster(address: Any) -> tuple[Any, Any]:
    """The shared address and the block that a `shared::cluster` address stands for."""
    offset, rank = abi.unmapped(address)
    is_mapped = address >= abi.MIDDLE
    return select(is_mapped, offset, address), select(is_mapped, rank, special("%cluster_ctarank"))


def _generic(address: Any) -> Any:
    return abi.mapped(*map(Int64, in_cluster(address)))


def _address(inst: Instruction, space: str, operand: Any, offset: int = 0) -> Value:
    """An address operand, in the form that `isa.atomic` takes."""
    if space in SHARED:
        return as_value(_number(inst, operand, Uint32, offset))
    if space == _CLUSTER:
        return c.as_pointer(_generic(_number(inst, operand, Uint32, offset)))
    text = "!llvm.ptr<1>" if space else "!llvm.ptr"
    return c.as_pointer(_number(inst, operand, Int64, offset), text)


def _element_addresses(
    inst: Instruction, space: str, operand: Any, width: int, count: int
) -> list[Value]:
    """The addresses of the elements of a vector, which must be aligned as a whole."""
    if count > 1:
        with unless(_number(inst, operand, Uint32) % (size := count * width // 8) == 0):
            problem = f"an access to {size} bytes is misaligned"
            emit_trap(problem, f"use an address that is a multiple of {size}.", MemoryAccessError)
    return [_address(inst, space, operand, at * width // 8) for at in range(count)]


def _pointer(place: Value) -> Value:
    return current().pure("llvm.inttoptr", "!llvm.ptr<3>", place) if place.type == "i32" else place


def _without_policy(inst: Instruction, count: int, optional: int = 0) -> list[Any]:
    """The operands, without a trailing L2 cache policy."""
    if not inst.has("L2::cache_hint"):
        return inst.operands(count, optional)
    given = [each for each in inst.operands(count + 1, optional) if each is not None]
    return [*given[:-1], *[None] * optional][: count + optional]


def _vector(inst: Instruction) -> tuple[Type, int]:
    if inst.has("b128"):
        return Type(Uint64), 2
    kind, count = inst.type(), int(inst.take(("v2", "v4", "v8"), "v1")[1])
    require(8 <= kind.width * count <= _WIDEST_BITS)
    return kind, count


def _values(inst: Instruction, operand: Any, kind: Type, count: int) -> list[Any]:
    require(len(listed(operand)) == count)
    return [
        packed(inst.lanes(each, kind)).bitcast(unsigned(kind.width)) for each in listed(operand)
    ]


def _ordering(inst: Instruction, kind: Type) -> dict[str, str]:
    """The memory order, scope and element type of an access; empty if it is not atomic."""
    inst.skip(*_HINTS, *_L1_BYPASS)
    order = "relaxed" if inst.has("volatile") else inst.take(CHOICES["order"])
    require(not order or kind.width > 8)
    element = "f16" if kind.width == 16 else f"u{kind.width}"
    scope = inst.take(CHOICES["scope"], "sys")
    return {"order": order, "scope": scope, "element": element} if order else {}


@models(MODELS, "ld")
def _load(inst: Instruction) -> None:
    (kind, count), space = _vector(inst), inst.take(_SPACES)
    (results, address), bits = _without_policy(inst, 2), unsigned(kind.width)
    if ordering := _ordering(inst, kind):
        places = _element_addresses(inst, space, address, kind.width, count)
        found = [emit("atomic_load", bits, address=each, **ordering) for each in places]
    else:
        pointer, text = _pointer(_address(inst, space, address)), f"vector<{count}xi{kind.width}>"
        loaded = current().value("llvm.load", text, pointer, alignment="1")
        found = [scalar(each, bits) for each in elements(loaded)]
    inst.write_each(results, found if kind.is_float else [x.bitcast(kind.dtype) for x in found])


@models(MODELS, "st")
def _store(inst: Instruction) -> None:
    (kind, count), space = _vector(inst), inst.take(_SPACES)
    if inst.has("async"):
        return _store_async(inst, kind, count)
    address, source = _without_policy(inst, 2)
    values = _values(inst, source, kind, count)
    if ordering := _ordering(inst, kind):
        places = _element_addresses(inst, space, address, kind.width, count)
        for place, value in zip(places, values, strict=True):
            emit("atomic_store", address=place, value=value, **ordering)
    else:
        _plain_store(_address(inst, space, address), values)
    return None


def _plain_store(place: Value, values: list[Any]) -> None:
    operands = from_elements([*map(as_value, values)]), _pointer(place)
    current().operation("llvm.store", (), operands, {"alignment": "1"})


def _store_async(inst: Instruction, kind: Type, count: int) -> None:
    inst.skip("weak")
    require(inst.has(_COMPLETE_TX) and kind.width >= 32)
    address, source, barrier = inst.operands(3)
    (place, block), (signal, _) = (in_cluster(shared_address(inst, x)) for x in (address, barrier))
    words = [x for each in _values(inst, source, kind, count) for x in unpacked(each, Uint32)]
    for at, word in enumerate(words):
        emit("store_async", dst=place + 4 * at, value=word, barrier=signal, block=block)


def _element(inst: Instruction, kind: Type) -> str:
    inst.skip("noftz")
    require((name := "f16" if kind.dtype is Uint16 else kind.dtype.short_name) in ATOMIC_TYPES)
    return name


@models(MODELS, "atom red")
def _atomic(inst: Instruction) -> None:
    """Emits one atomic per element, which is all that PTX guarantees."""
    (kind, count), space = _vector(inst), inst.take(_SPACES)
    name, bits = inst.need(CHOICES["operation"]), unsigned(kind.dtype.width)
    attributes = {"operation": name, "element": _element(inst, kind)}
    attributes["order"] = inst.take(CHOICES["order"], "relaxed")
    attributes["scope"] = inst.take(CHOICES["scope"], "gpu")
    returns = inst.opcode == "atom"
    operands = _without_policy(inst, 2 + returns + (name == "cas"))
    address, *compared, source = operands[returns:]
    expected = inst.read(compared[0], bits) if compared else None
    values = [x for each in _values(inst, source, kind, count) for x in unpacked(each, bits)]
    places = _element_addresses(inst, space, address, bits.width, len(values))
    found = [
        emit("atomic", bits, address=place, value=value, expected=expected, **attributes)
        for place, value in zip(places, values, strict=True)
    ]
    if returns:
        starts = range(0, len(found), kind.lanes)
        inst.write_each(operands[0], [packed(found[at : at + kind.lanes]) for at in starts])


@models(MODELS, "cvta")
def _convert_address(inst: Instruction) -> None:
    space, to_space, (result, source) = inst.need(_SPACES), inst.has("to"), inst.operands(2)
    require(inst.type().width == 64)
    address = inst.read(source, Uint64)
    if space != "global" and not to_space:
        address = _generic(Uint32(address))
    elif space != "global":
        address = Uint32(address) if space == _CLUSTER else in_cluster(Uint32(address))[0]
    inst.write(result, address)


@models(MODELS, "mapa")
def _map(inst: Instruction) -> None:
    inst.skip(_CLUSTER)
    dtype, (result, address, rank) = inst.type().dtype, inst.operands(3)
    offset = in_cluster(inst.read(address))[0]
    pointer = current().emit(
        "isa.map_shared", "!llvm.ptr", address=as_value(offset), block=as_value(inst.read(rank))
    )
    inst.write(result, dtype(c.as_address(pointer)))


@models(MODELS, "prefetch prefetchu")
def _prefetch(inst: Instruction) -> None:
    inst.skip("global", "const", "param", "tensormap", "L1", "L2", *_HINTS)


@models(MODELS, "createpolicy")
def _policy(inst: Instruction) -> None:
    inst.skip("fractional", *_HINTS)
    inst.write(inst.operands(1, optional=1)[0], inst.type().dtype(0))


@models(MODELS, "mbarrier")
def _mbarrier(inst: Instruction) -> None:
    inst.skip("b64", "release", "acquire", "relaxed", "cta", "cluster")
    is_local = inst.need((*SHARED, _CLUSTER)) in SHARED
    verb = inst.need(("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait"))
    if verb == "init":
        address, count = inst.operands(2)
        emit("mbarrier_init", barrier=shared_address(inst, address), count=inst.read(count))
    elif verb == "inval":  # The executor refuses an mbarrier that has been written over.
        _plain_store(as_value(shared_address(inst, *inst.operands(1))), [Uint64(0)])
    elif verb.endswith("wait"):
        result, address, phase, _ = inst.operands(3, optional=1)
        require(inst.has("parity"))
        given = {"barrier": shared_address(inst, address), "phase": inst.read(phase)}
        inst.write(result, emit("mbarrier_test", Boolean, **given))
    else:
        _arrive(inst, arrives=verb == "arrive", is_local=is_local)


def _arrive(inst: Instruction, *, arrives: bool, is_local: bool) -> None:
    """The state that an arrival returns is dropped: only unsupported kinds of wait use it."""
    expects, suffix = not arrives or inst.has("expect_tx"), "" if is_local else "_at"
    address, amount = inst.operands(1 + arrives, optional=1)[arrives:]
    given = {"barrier": shared_address(inst, address)}
    if not is_local:
        given["barrier"], given["block"] = in_cluster(given["barrier"])
    if expects:
        emit(f"mbarrier_expect{suffix}", bytes=inst.read(amount), arrive=arrives, **given)
    else:
        with for_range(1 if amount is None else inst.read(amount, Int32)):
            emit(f"mbarrier_arrive{suffix}", **given)


@models(MODELS, "cp")
def _copy(inst: Instruction) -> None:
    inst.need(("async",))
    family = "bulk" if inst.has("bulk") else "cp_async"
    if inst.has("commit_group"):
        emit(f"{family}_commit")
    elif inst.has("wait_group"):
        reads = {"read": inst.has("read")} if family == "bulk" else {}
        emit(f"{family}_wait", pending=inst.immediate(*inst.operands(1)), **reads)
    elif family == "bulk":
        _cp_async_bulk(inst)
    elif inst.has("wait_all"):
        emit("cp_async_commit")
        emit("cp_async_wait", pending=0)
    elif inst.has("mbarrier"):
        require(all(map(inst.take, (("arrive",), ("noinc",), ("b64",), SHARED))))
        emit("cp_async_arrive", barrier=shared_address(inst, *inst.operands(1)))
    else:
        _cp_async(inst)


def _cp_async(inst: Instruction) -> None:
    uses_l1 = inst.need(("ca", "cg")) == "ca"
    require(inst.take(SHARED) and inst.has("global"))
    inst.skip(*_HINTS)
    target, source, count, taken = _without_policy(inst, 3, optional=1)
    size, reads = inst.immediate(count), None
    if isinstance(taken, Negated) or (isinstance(taken, Register) and taken.width == 1):
        reads = ~inst.read(taken, Boolean)
    elif taken is not None:
        reads = inst.read(taken) != 0
        with unless(~reads | (inst.read(taken) == size)):
            problem = "the CPU has no model of a cp.async that reads only some of its bytes"
            emit_trap(problem, "run this kernel on a GPU, or read all of them or none.")
    places = {"dst": shared_address(inst, target), "src": global_address(inst, source)}
    emit("cp_async", read=reads, bytes=size, l1=uses_l1, **places)


def _cp_async_bulk(inst: Instruction) -> None:
    rank = inst.has("tensor") and int(inst.need([f"{n}d" for n in range(1, MAX_RANK + 1)])[0])
    if inst.has("prefetch"):
        return inst.skip("L2", "global", "L2::cache_hint", "tile")
    if rank:
        return _cp_async_bulk_tensor(inst, rank)
    require(inst.has("global") and inst.take((*SHARED, _CLUSTER)))
    if inst.has("bulk_group"):
        target, source, size = _without_policy(inst, 3)
        attributes = {"operation": "exch", "element": "u32"}
        if inst.has("reduce"):
            attributes = {"operation": inst.need(CHOICES["operation"])}
            attributes["element"] = _element(inst, inst.type())
        places = {"dst": global_address(inst, target), "src": shared_address(inst, source)}
        return emit("bulk_store", bytes=inst.read(size), **places, **attributes)  # type: ignore[no-any-return]
    inst.need((_COMPLETE_TX,))
    target, source, size, barrier, *mask = _without_policy(inst, 4 + inst.has("multicast::cluster"))
    emit(
        "bulk_load",
        dst=shared_address(inst, target),
        src=global_address(inst, source),
        barrier=shared_address(inst, barrier),
        bytes=inst.read(size),
        blocks=inst.read(mask[0], Uint16) if mask else None,
    )
    return None


def _box(inst: Instruction, operand: Any, rank: int) -> dict[str, Any]:
    require(isinstance(operand, Box) and len(listed(operand.coordinates)) == rank)
    coordinates = [as_value(inst.read(each)) for each in listed(operand.coordinates)]
    return {"map": c.as_pointer(inst.read(operand.map, Int64)), "coord": coordinates}


def _cp_async_bulk_tensor(inst: Instruction, rank: int) -> None:
    require(inst.has("global") and inst.take((*SHARED, _CLUSTER)))
    inst.skip("tile", "cta_group::1")
    if inst.has("bulk_group"):  # A reduction's type is in its descriptor, where the CPU has none.
        box, source = _without_policy(inst, 2)
        given = {"src": shared_address(inst, source), **_box(inst, box, rank)}
        emit("tma_store", operation="exch", element="u32", **given)
        return
    inst.need((_COMPLETE_TX,))
    target, box, barrier, *mask = _without_policy(inst, 3 + inst.has("multicast::cluster"))
    given = {"dst": shared_address(inst, target), **_box(inst, box, rank)}
    given["blocks"] = inst.read(mask[0], Uint16) if mask else None
    if inst.has("cta_group::2"):
        address, block = in_cluster(shared_address(inst, barrier))
        emit("tma_load_pair", barrier=address, block=block, **given)
    else:
        emit("tma_load", barrier=shared_address(inst, barrier), **given)


@models(MODELS, "tensormap")
def _tensor_map(inst: Instruction) -> None:
    (_publish_map if inst.has("cp_fenceproxy") else _edit_map)(inst)


def _publish_map(inst: Instruction) -> None:
    inst.skip("global", "shared::cta", "tensormap::generic", "release", "gpu", "sync", "aligned")
    target, source, size = inst.operands(3)
    require(size == MAP_BYTES)
    emit("publish_map", dst=global_address(inst, target), src=shared_address(inst, source))


def _edit_map(inst: Instruction) -> None:
    require(all(map(inst.has, ("replace", "tile", "b1024"))))
    field, kind = inst.need(CHOICES["map_field"]), inst.type()
    address, *ordinal, value = inst.operands(2 if field == "global_address" else 3)
    is_global = inst.need(("global", *SHARED)) == "global"
    emit(
        "edit_global_map" if is_global else "edit_shared_map",
        address=(global_address if is_global else shared_address)(inst, address),
        value=Uint64(inst.read(value, kind.dtype)),
        map_field=field,
        ordinal=inst.immediate(ordinal[0]) if ordinal else 0,
    )


def emit_trap(problem: str, fix: str, error: type[CuteError] = RunTimeCheckError) -> None:
    emit("trap", values=[], error=error.__name__, message=f"{problem}\nFix: {fix}")
