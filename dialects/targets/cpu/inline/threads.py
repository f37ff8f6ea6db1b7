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
from cute.dialects.targets.cpu.inline.integers import clamped
from cute.dialects.targets.cpu.inline.memory import SHARED, global_address, shared_address, stop
from cute.dialects.targets.cpu.inline.steps import (
    MODELS,
    Step,
    as_value,
    emit,
    listed,
    models,
    operation,
    packed,
    special,
    unsigned,
)
from cute.dialects.targets.cpu.inline.syntax import UnmodelledError, require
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
def _shuffle(step: Step) -> None:
    require(step.has("sync") and step.has("b32"))
    mode, (results, *sources) = step.need(CHOICES["mode"]), step.operands(5)
    given = dict(zip(("value", "lane", "clamp", "mask"), map(step.read, sources), strict=True))
    found = [emit("shuffle", Uint32, mode=mode, **given)]
    if isinstance(results, list):
        found.append(_is_in_range(mode, given["lane"], given["clamp"]))
    step.write_each(results, found)


@models(MODELS, "vote")
def _vote(step: Step) -> None:
    step.need(("sync",))
    question, (result, predicate, mask) = step.need(CHOICES["question"]), step.operands(3)
    given = {"predicate": step.read(predicate, Boolean), "mask": step.read(mask)}
    step.write(result, emit("vote", step.type().dtype, question=question, **given))


@models(MODELS, "redux")
def _reduce(step: Step) -> None:
    kind, (result, value, mask) = step.type(), step.operands(3)
    require(step.has("sync") and not kind.is_float)
    how = {"operation": step.need(CHOICES["operation"]), "element": kind.dtype.short_name}
    given = {"value": step.read(value), "mask": step.read(mask)}
    step.write(result, emit("reduce_warp", Uint32, **given, **how))


@models(MODELS, "elect")
def _elect(step: Step) -> None:
    results, mask = step.operands(2)
    step.need(("sync",))
    with unless(step.read(mask) == _ALL_LANES):
        problem = "the CPU has no model of an elect.sync among only some lanes"
        stop(problem, "run this kernel on a GPU, or let the whole warp take part.")
    is_elected, lane = emit("elect", Boolean), None
    if listed(results)[0] != "_":
        vote = emit("vote", Uint32, question="ballot", predicate=is_elected, mask=_ALL_LANES)
        lane = operation("llvm.intr.ctpop", vote - 1)
    step.write_each(results, [lane, is_elected])


@models(MODELS, "bar barrier")
def _barrier(step: Step) -> None:
    step.skip("cta", "aligned")
    group, verb = step.take(("warp", "cluster")), step.need(("sync", "arrive", "wait"))
    if group == "warp":
        emit("sync_warp", mask=step.read(*step.operands(1)))
    elif group == "cluster":
        step.skip("release", "acquire")
        emit(f"cluster_{verb}", relaxed=step.has("relaxed"))
    else:
        name, threads = step.operands(1, optional=1)
        count = None if threads is None else step.read(threads)
        emit(f"barrier_{verb}", name=step.read(name), threads=count)


@models(MODELS, "fence membar")
def _fence(step: Step) -> None:
    if step.has("tensormap::generic"):
        step.skip("proxy", "gpu")
        if step.need(("acquire", "release")) == "release":
            emit("release_maps")
        else:
            emit("acquire_map", address=global_address(step, step.operands(2)[0]))
    elif step.has("proxy"):
        step.need(("async",))
        emit("async_proxy_fence", space=step.take(CHOICES["space"]))
    elif step.has("mbarrier_init"):
        step.skip("release", "cluster")
        emit("mbarrier_init_fence")
    else:
        step.skip("sc", "acq_rel", "acquire", "release")
        emit("fence", scope="gpu" if step.has("gl") else step.need(CHOICES["scope"]))


@models(MODELS, "nanosleep")
def _sleep(step: Step) -> None:
    emit("sleep", nanoseconds=step.read(step.operands(1)[0], step.type().dtype))


@models(MODELS, "trap")
def _trap(step: Step) -> None:
    stop("the kernel executed `trap`", "see what leads it to this line.")


@models(MODELS, "griddepcontrol")
def _depend(step: Step) -> None:
    waits = step.need(("wait", "launch_dependents")) == "wait"
    emit("wait_for_prerequisites" if waits else "launch_dependents")


@models(MODELS, "setmaxnreg")
def _set_registers(step: Step) -> None:
    step.skip("sync", "aligned", "u32")
    count, grows = step.immediate(*step.operands(1)), step.need(("inc", "dec")) == "inc"
    emit("set_max_registers", count=count, increase=grows)


def _fragment(step: Step, operand: Any, count: int, width: int = 32) -> Value:
    require(len(listed(operand)) == count)
    return from_elements([as_value(step.read(each, unsigned(width))) for each in listed(operand)])


def _write_fragment(step: Step, operand: Any, words: Value) -> None:
    dtype = unsigned(int(words.element[1:]))
    step.write_each(operand, [scalar(each, dtype) for each in elements(words)])


@models(MODELS, "ldmatrix stmatrix")
def _matrices(step: Step) -> None:
    require(all(map(step.has, ("sync", "aligned", "m8n8", "b16"))) and step.take(SHARED))
    count, turns = int(step.need(("x1", "x2", "x4"))[1]), step.has("trans")
    first, second = step.operands(2)
    if step.opcode == "stmatrix":
        words = _fragment(step, second, count)
        emit("stmatrix", dst=shared_address(step, first), words=words, transpose=turns)
    else:
        source = as_value(shared_address(step, second))
        words = current().emit("isa.ldmatrix", f"vector<{count}xi32>", src=source, transpose=turns)
        _write_fragment(step, first, words)


@models(MODELS, "movmatrix")
def _transpose(step: Step) -> None:
    """Four lanes hold a row, and each of them two of its columns."""
    require(all(map(step.has, ("sync", "aligned", "m8n8", "trans", "b16"))))
    (result, source), lane = step.operands(2), special("%laneid")
    row, first = lane // 4, lane % 4 * 2
    given = {"value": step.read(source), "clamp": Uint32(WARP_SIZE - 1), "mask": _ALL_LANES}
    holders = (4 * column + row // 2 for column in (first, first + 1))
    pairs = [emit("shuffle", Uint32, mode="idx", lane=each, **given) for each in holders]
    step.write(result, packed([Uint16(each >> row % 2 * 16) for each in pairs]))


@models(MODELS, "mma")
def _multiply(step: Step) -> None:
    require(all(map(step.has, ("sync", "aligned", "row", "col"))))
    m, n, k = map(int, re.findall(r"\d+", step.need(_MMA_SHAPES)))
    d, a, b, c = (step.type().dtype for _ in range(4))
    require(d is c)
    try:
        record, (result, *sources) = WarpMma(a, b, c, m, n, k), step.operands(4)
    except ArgumentError:
        raise UnmodelledError from None
    width, bits = max(c.width, 32), (m * k * a.width, n * k * b.width, m * n * c.width)
    given = {
        name: _fragment(step, operand, size // (WARP_SIZE * width), width)
        for name, operand, size in zip("abc", sources, bits, strict=True)
    }
    starts, saturates = given["c"], c is Int32 and step.has("satfinite")
    if saturates:  # The products alone cannot overflow.
        given["c"] = _fragment(step, [0] * len(sources[2]), len(sources[2]))
    sums = current().emit("isa.mma", starts.type, atom=str(record), **given)
    _write_fragment(step, result, _saturated_sum(starts, sums) if saturates else sums)


def _saturated_sum(a: Value, b: Value) -> Value:
    pairs = zip(elements(a), elements(b), strict=True)
    sums = (Int64(scalar(x, Int32)) + Int64(scalar(y, Int32)) for x, y in pairs)
    return from_elements([as_value(clamped(each, Int32)) for each in sums])
