"""Instructions that a warp executes together, barriers and fences."""

from __future__ import annotations

import re
from typing import Any

from cute.core.numeric import Boolean, Int32, Int64, Uint16, Uint32
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import unless
from cute.dialects.ir.vectors import elements, from_elements
from cute.dialects.targets.cpu.abi import ALL_LANES, shuffle_sources
from cute.dialects.targets.cpu.inline.instruction import (
    MODELS,
    Instruction,
    as_value,
    emit,
    listed,
    models,
    operation,
    packed,
    special,
    unsigned,
)
from cute.dialects.targets.cpu.inline.integers import clamped
from cute.dialects.targets.cpu.inline.memory import (
    SHARED,
    emit_trap,
    global_address,
    shared_address,
)
from cute.dialects.targets.cpu.inline.syntax import UnsupportedError, require
from cute.errors import ArgumentError
from cute.isa.instructions import CHOICES
from cute.isa.nvidia.mma import WarpMma
from cute.isa.nvidia.targets import WARP_SIZE

_ALL_LANES = Uint32(ALL_LANES)
_MMA_SHAPES = [f"m{m}n8k{k}" for m in (8, 16) for k in (4, 8, 16, 32)]


def _is_in_range(mode: str, offset: Any, control: Any) -> Any:
    sources, bound = shuffle_sources(*map(Int32, (special("%laneid"), offset, control)))
    return sources[mode] >= bound if mode == "up" else sources[mode] <= bound


@models(MODELS, "shfl")
def _shuffle(inst: Instruction) -> None:
    require(inst.has("sync") and inst.has("b32"))
    mode, (results, *sources) = inst.need(CHOICES["mode"]), inst.operands(5)
    given = dict(zip(("value", "lane", "clamp", "mask"), map(inst.read, sources), strict=True))
    found = [emit("shuffle", Uint32, mode=mode, **given)]
    if isinstance(results, list):
        found.append(_is_in_range(mode, given["lane"], given["clamp"]))
    inst.write_each(results, found)


@models(MODELS, "vote")
def _vote(inst: Instruction) -> None:
    inst.need(("sync",))
    question, (result, predicate, mask) = inst.need(CHOICES["question"]), inst.operands(3)
    given = {"predicate": inst.read(predicate, Boolean), "mask": inst.read(mask)}
    inst.write(result, emit("vote", inst.type().dtype, question=question, **given))


@models(MODELS, "redux")
def _reduce(inst: Instruction) -> None:
    kind, (result, value, mask) = inst.type(), inst.operands(3)
    require(inst.has("sync") and not kind.is_float)
    attributes = {"operation": inst.need(CHOICES["operation"]), "element": kind.dtype.short_name}
    given = {"value": inst.read(value), "mask": inst.read(mask)}
    inst.write(result, emit("reduce_warp", Uint32, **given, **attributes))


@models(MODELS, "elect")
def _elect(inst: Instruction) -> None:
    results, mask = inst.operands(2)
    inst.need(("sync",))
    with unless(inst.read(mask) == _ALL_LANES):
        problem = "the CPU has no model of an elect.sync among only some lanes"
        emit_trap(problem, "run this kernel on a GPU, or let the whole warp take part.")
    is_elected, lane = emit("elect", Boolean), None
    if listed(results)[0] != "_":
        vote = emit("vote", Uint32, question="ballot", predicate=is_elected, mask=_ALL_LANES)
        lane = operation("llvm.intr.ctpop", vote - 1)
    inst.write_each(results, [lane, is_elected])


@models(MODELS, "bar barrier")
def _barrier(inst: Instruction) -> None:
    inst.skip("cta", "aligned")
    group, verb = inst.take(("warp", "cluster")), inst.need(("sync", "arrive", "wait"))
    if group == "warp":
        emit("sync_warp", mask=inst.read(*inst.operands(1)))
    elif group == "cluster":
        inst.skip("release", "acquire")
        emit(f"cluster_{verb}", relaxed=inst.has("relaxed"))
    else:
        name, threads = inst.operands(1, optional=1)
        count = None if threads is None else inst.read(threads)
        emit(f"barrier_{verb}", name=inst.read(name), threads=count)


@models(MODELS, "fence membar")
def _fence(inst: Instruction) -> None:
    if inst.has("tensormap::generic"):
        inst.skip("proxy", "gpu")
        if inst.need(("acquire", "release")) == "release":
            emit("release_maps")
        else:
            emit("acquire_map", address=global_address(inst, inst.operands(2)[0]))
    elif inst.has("proxy"):
        inst.need(("async",))
        emit("async_proxy_fence", space=inst.take(CHOICES["space"]))
    elif inst.has("mbarrier_init"):
        inst.skip("release", "cluster")
        emit("mbarrier_init_fence")
    else:
        inst.skip("sc", "acq_rel", "acquire", "release")
        emit("fence", scope="gpu" if inst.has("gl") else inst.need(CHOICES["scope"]))


@models(MODELS, "nanosleep")
def _sleep(inst: Instruction) -> None:
    emit("sleep", nanoseconds=inst.read(inst.operands(1)[0], inst.type().dtype))


@models(MODELS, "trap")
def _trap(inst: Instruction) -> None:
    emit_trap("the kernel executed `trap`", "see what leads it to this line.")


@models(MODELS, "exit")
def _exit(inst: Instruction) -> None:
    emit("exit_thread")


@models(MODELS, "griddepcontrol")
def _grid_dependency(inst: Instruction) -> None:
    waits = inst.need(("wait", "launch_dependents")) == "wait"
    emit("wait_for_prerequisites" if waits else "launch_dependents")


@models(MODELS, "setmaxnreg")
def _set_registers(inst: Instruction) -> None:
    inst.skip("sync", "aligned", "u32")
    count, grows = inst.immediate(*inst.operands(1)), inst.need(("inc", "dec")) == "inc"
    emit("set_max_registers", count=count, increase=grows)


def fragment(inst: Instruction, operand: Any, count: int, width: int = 32) -> Value:
    require(len(listed(operand)) == count)
    return from_elements([as_value(inst.read(each, unsigned(width))) for each in listed(operand)])


def write_fragment(inst: Instruction, operand: Any, words: Value) -> None:
    dtype = unsigned(int(words.element[1:]))
    inst.write_each(operand, [scalar(each, dtype) for each in elements(words)])


@models(MODELS, "ldmatrix stmatrix")
def _matrices(inst: Instruction) -> None:
    require(inst.has("sync") and inst.has("aligned") and inst.take(SHARED))
    count, transposed = int(inst.need(("x1", "x2", "x4"))[1]), inst.has("trans")
    first, second = inst.operands(2)
    if not (inst.has("m8n8") and inst.need(("b16",))):
        _byte_matrices(inst, count, transposed=transposed)
    elif inst.opcode == "stmatrix":
        words = fragment(inst, second, count)
        emit("stmatrix", dst=shared_address(inst, first), words=words, transpose=transposed)
    else:
        source = as_value(shared_address(inst, second))
        words = current().emit(
            "isa.ldmatrix", f"vector<{count}xi32>", src=source, transpose=transposed
        )
        write_fragment(inst, first, words)


def _byte_matrices(inst: Instruction, count: int, *, transposed: bool) -> None:
    first, second = inst.operands(2)
    if inst.opcode == "stmatrix":
        require(transposed and inst.has("m16n8") and inst.has("b8"))
        emit("stmatrix_bytes", dst=shared_address(inst, first), words=fragment(inst, second, count))
        return
    shape, packing = inst.need(CHOICES["matrix_shape"]), inst.take(CHOICES["packing"])
    require(inst.has("b8x16" if packing else "b8") and transposed == (shape == "m16n16"))
    source, result = as_value(shared_address(inst, second)), f"vector<{count << transposed}xi32>"
    form = {"matrix_shape": shape, "packing": packing}
    write_fragment(inst, first, current().emit("isa.ldmatrix_bytes", result, src=source, **form))


@models(MODELS, "movmatrix")
def _transpose(inst: Instruction) -> None:
    """Four lanes hold a row, and each of them two of its columns."""
    require(all(map(inst.has, ("sync", "aligned", "m8n8", "trans", "b16"))))
    (result, source), lane = inst.operands(2), special("%laneid")
    row, first = lane // 4, lane % 4 * 2
    given = {"value": inst.read(source), "clamp": Uint32(WARP_SIZE - 1), "mask": _ALL_LANES}
    source_lanes = (4 * column + row // 2 for column in (first, first + 1))
    pairs = [emit("shuffle", Uint32, mode="idx", lane=each, **given) for each in source_lanes]
    inst.write(result, packed([Uint16(each >> row % 2 * 16) for each in pairs]))


@models(MODELS, "mma")
def _mma(inst: Instruction) -> None:
    require(all(map(inst.has, ("sync", "aligned", "row", "col"))))
    if kind := inst.take([f"kind::{each}" for each in CHOICES["kind"]]):
        return _narrow_mma(inst, kind.removeprefix("kind::"))
    m, n, k = map(int, re.findall(r"\d+", inst.need(_MMA_SHAPES)))
    d, a, b, c = (inst.type().dtype for _ in range(4))
    require(d is c)
    try:
        record, (result, *sources) = WarpMma(a, b, c, m, n, k), inst.operands(4)
    except ArgumentError:
        raise UnsupportedError from None
    width, bits = max(c.width, 32), (m * k * a.width, n * k * b.width, m * n * c.width)
    given = {
        name: fragment(inst, operand, size // (WARP_SIZE * width), width)
        for name, operand, size in zip("abc", sources, bits, strict=True)
    }
    addend, saturates = given["c"], c is Int32 and inst.has("satfinite")
    if saturates:  # The products alone cannot overflow.
        given["c"] = fragment(inst, [0] * len(sources[2]), len(sources[2]))
    sums = current().emit("isa.mma", addend.type, atom=str(record), **given)
    return write_fragment(inst, result, _saturated_sum(addend, sums) if saturates else sums)


def _narrow_mma(inst: Instruction, kind: str) -> None:
    depth, is_scaled = 64 if kind.startswith("mxf4") else 32, kind.startswith("mx")
    require(inst.has(f"m16n8k{depth}") and inst.has("block_scale") == is_scaled)
    accumulator = inst.need(("f32", "f16"))
    inst.need((accumulator,))
    given: dict[str, Any] = {f"{name}_format": inst.need(CHOICES["a_format"]) for name in "ab"}
    result, a, b, addend, *scaling = inst.operands(8 if is_scaled else 4)
    given |= {"a": fragment(inst, a, 4), "b": fragment(inst, b, 2)}
    given["c"] = fragment(inst, addend, 4 if accumulator == "f32" else 2)
    if is_scaled:
        count = inst.take([f"scale_vec::{n}X" for n in (1, 2, 4)], f"{depth // 32}X")[-2]
        given["scale_block"] = depth // int(count)
        given["scale_format"] = inst.need(CHOICES["scale_format"])
        given["scale_a"], given["scale_b"] = (as_value(inst.read(x)) for x in scaling[::2])
        given["selectors"] = elements(
            fragment(inst, listed(scaling[1]) + listed(scaling[3]), 4, 16)
        )
    sums = current().emit("isa.mma_narrow", given["c"].type, kind=kind, **given)
    write_fragment(inst, result, sums)


def _saturated_sum(a: Value, b: Value) -> Value:
    pairs = zip(elements(a), elements(b), strict=True)
    sums = (Int64(scalar(x, Int32)) + Int64(scalar(y, Int32)) for x, y in pairs)
    return from_elements([as_value(clamped(each, Int32)) for each in sums])
