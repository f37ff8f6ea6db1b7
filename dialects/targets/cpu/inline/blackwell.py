"""tcgen05 and cluster launch control."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Boolean, Uint16, Uint32, Uint64
from cute.dialects.ir.builder import current
from cute.dialects.targets.cpu.inline.instruction import (
    MODELS,
    Instruction,
    as_value,
    emit,
    listed,
    models,
)
from cute.dialects.targets.cpu.inline.memory import SHARED, in_cluster, shared_address
from cute.dialects.targets.cpu.inline.syntax import Address, require
from cute.dialects.targets.cpu.inline.threads import fragment, write_fragment
from cute.isa.instructions import CHOICES
from cute.isa.nvidia.blackwell import REGISTERS_PER_REPEAT

_SCALE_BLOCKS = {"block16": 16, "block32": 32, "scale_vec::4X": 16, "scale_vec::2X": 32}
_SCALE_BLOCKS["scale_vec::1X"] = 32
_REPEATS = [f"x{2**power}" for power in range(8)]
_tensor_address = shared_address


def _after(inst: Instruction, prefix: str, choices: tuple[str, ...]) -> str:
    """The choice of the modifier ``prefix::choice``, or an empty string."""
    return inst.take([f"{prefix}::{each}" for each in choices]).removeprefix(f"{prefix}::")


def _cta_group(inst: Instruction) -> int:
    require(group := _after(inst, "cta_group", ("1", "2")))
    return int(group)


def _shared(inst: Instruction, operand: Any) -> Any:
    """An address in the thread's own block, which may be written as a generic one."""
    return in_cluster(shared_address(inst, operand))[0]


def _alloc(inst: Instruction) -> None:
    inst.skip("b32", *SHARED)
    target, columns = inst.operands(2)
    given = {"dst": _shared(inst, target), "columns": inst.read(columns)}
    emit("tcgen05_alloc", cta_group=_cta_group(inst), **given)


def _dealloc(inst: Instruction) -> None:
    inst.skip("b32")
    address, columns = map(inst.read, inst.operands(2))
    emit("tcgen05_dealloc", address=address, columns=columns, cta_group=_cta_group(inst))


def _relinquish(inst: Instruction) -> None:
    emit("tcgen05_relinquish", cta_group=_cta_group(inst))


def _mma(inst: Instruction) -> None:
    require(kind := _after(inst, "kind", CHOICES["kind"]))
    is_sparse, is_stationary, is_scaled = inst.has("sp"), inst.has("ws"), inst.has("block_scale")
    require(is_scaled == kind.startswith("mx"))
    remaining = [each for each in inst.operands(5, optional=3) if each is not None]

    def take() -> Any:
        require(remaining)
        return remaining.pop(0)

    given: dict[str, Any] = {"d": _tensor_address(inst, take())}
    if isinstance(a := take(), Address):
        given["a_tmem"] = _tensor_address(inst, a)
    else:
        given["a"] = inst.read(a, Uint64)
    given["b"] = inst.read(take(), Uint64)
    if is_sparse:
        given["metadata"] = _tensor_address(inst, take())
    given["descriptor"] = inst.read(take())
    if is_scaled:
        given["scale_a"], given["scale_b"] = (_tensor_address(inst, take()) for _ in "ab")
        given["scale_block"] = _SCALE_BLOCKS[inst.take(_SCALE_BLOCKS, "block32")]
    elif remaining and isinstance(remaining[0], list):
        given["disabled_lanes"] = [as_value(inst.read(each)) for each in take()]
    given["accumulate"] = inst.read(take(), Boolean)
    if remaining and is_stationary:
        given["zero_columns"] = inst.read(take(), Uint64)
    elif remaining:
        given["input_scale"] = inst.immediate(take())
    require(not remaining)
    given["collector"] = _after(inst, "collector", CHOICES["collector"])
    given |= {"weight_stationary": is_stationary, "ashift": inst.has("ashift")}
    emit("tcgen05_mma", kind=kind, cta_group=_cta_group(inst), **given)


def _access(inst: Instruction) -> tuple[str, int, bool]:
    """The shape, a thread's count of registers, and whether there is an offset between halves."""
    shape = inst.need(CHOICES["access_shape"])
    return shape, int(inst.need(_REPEATS)[1:]) * REGISTERS_PER_REPEAT[shape], shape == "16x32bx2"


def _load(inst: Instruction) -> None:
    (shape, count, has_offset), reduces = _access(inst), inst.has("red")
    operands = inst.operands(2 + reduces + has_offset)
    given: dict[str, Any] = {"half_offset": inst.immediate(operands.pop()) if has_offset else 0}
    given |= {"access_shape": shape, "address": as_value(_tensor_address(inst, operands.pop()))}
    if reduces:
        given |= {"operation": inst.need(("min", "max")), "element": inst.type().dtype.short_name}
        given |= {"absolute": inst.has("abs"), "propagate_nan": inst.has("NaN")}
    else:
        inst.need(("b32",))
        given["packed"] = inst.has("pack::16b")
    name, result = "isa.tcgen05_ld" + "_reduce" * reduces, f"vector<{count + reduces}xi32>"
    targets = [each for operand in operands for each in listed(operand)]
    write_fragment(inst, targets, current().emit(name, result, **given))


def _store(inst: Instruction) -> None:
    shape, count, has_offset = _access(inst)
    address, *offset, words = inst.operands(2 + has_offset)
    inst.need(("b32",))
    emit(
        "tcgen05_st",
        address=_tensor_address(inst, address),
        words=fragment(inst, words, count),
        access_shape=shape,
        packed=inst.has("unpack::16b"),
        half_offset=inst.immediate(*offset) if offset else 0,
    )


def _copy(inst: Instruction) -> None:
    address, source = inst.operands(2)
    emit(
        "tcgen05_cp",
        address=_tensor_address(inst, address),
        source=inst.read(source, Uint64),
        cta_group=_cta_group(inst),
        copy_shape=inst.need(CHOICES["copy_shape"]),
        warps=inst.take(CHOICES["warps"]),
        packing=inst.need(CHOICES["packing"]) if inst.has("b8x16") else "",
    )


def _shift(inst: Instruction) -> None:
    inst.need(("down",))
    address = _tensor_address(inst, *inst.operands(1))
    emit("tcgen05_shift", address=address, cta_group=_cta_group(inst))


def _commit(inst: Instruction) -> None:
    require(inst.has("mbarrier::arrive::one") and inst.has("b64"))
    inst.skip("shared::cluster")
    operand, *mask = inst.operands(1 + inst.has("multicast::cluster"))
    barrier, rank = in_cluster(shared_address(inst, operand))
    blocks = inst.read(mask[0], Uint16) if mask else Uint16(Uint32(1) << rank)
    emit("tcgen05_commit", barrier=barrier, blocks=blocks, cta_group=_cta_group(inst))


_VERBS = {
    "alloc": _alloc,
    "dealloc": _dealloc,
    "relinquish_alloc_permit": _relinquish,
    "mma": _mma,
    "ld": _load,
    "st": _store,
    "cp": _copy,
    "shift": _shift,
    "commit": _commit,
}


@models(MODELS, "tcgen05")
def _tcgen05(inst: Instruction) -> None:
    inst.skip("sync", "aligned")
    if waited := _after(inst, "wait", ("ld", "st")):
        emit("tcgen05_wait", stores=waited == "st")
    elif side := _after(inst, "fence", ("before_thread_sync", "after_thread_sync")):
        emit("tcgen05_fence", after=side.startswith("after"))
    else:
        _VERBS[inst.need(_VERBS)](inst)


@models(MODELS, "clusterlaunchcontrol")
def _launch_control(inst: Instruction) -> None:
    first, second = inst.operands(2)
    inst.need(("b128",))
    if inst.need(("try_cancel", "query_cancel")) == "try_cancel":
        inst.skip("async", "mbarrier::complete_tx::bytes", *SHARED)
        given = {"dst": _shared(inst, first), "barrier": _shared(inst, second)}
        emit("try_cancel", multicast=inst.has("multicast::cluster::all"), **given)
        return
    response = fragment(inst, second, 2, 64)
    if inst.has("is_canceled") and inst.has("pred"):
        inst.write(first, emit("query_cancel", Boolean, response=response, query="is_canceled"))
        return
    inst.need(("b32",))
    axes = _after(inst, "get_first_ctaid", ("x", "y", "z"))
    if not axes:
        require(inst.has("get_first_ctaid") and inst.has("v4"))
        axes = "xyzx"  # The fourth element is unspecified.
    found = [emit("query_cancel", Uint32, response=response, query=axis) for axis in axes]
    inst.write_each(first, found)
