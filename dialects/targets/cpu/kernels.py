"""From a lowered kernel to ``void kernel(thread, parameters)``, which runs one thread of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

from mlir import ir

from cute.core.numeric import DTYPES, Boolean, DType, Int64, Uint8
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, Scope, Value, current
from cute.dialects.ir.context import line_of
from cute.dialects.ir.raw import GPU_ONLY
from cute.dialects.ir.vectors import elements
from cute.dialects.lowering.driver import find_built, find_ops, named_arguments, operations
from cute.dialects.lowering.kernels import lower_kernels
from cute.dialects.lowering.memory import bit_width
from cute.dialects.lowering.provenance import (
    InRegisters,
    accumulators_of,
    allocated_bytes,
    origins_in,
)
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu import abi, load_uses, polling, updates
from cute.dialects.targets.cpu.abi import Traits, Use
from cute.dialects.targets.cpu.calls import Calls, as_integer, word
from cute.dialects.targets.cpu.inline import expansion
from cute.dialects.targets.nvidia import ptx
from cute.errors import TraceError

MODELLED_AS_PTX = tuple(
    f"isa.{name}"
    for name in [
        "packed_f32",
        "min_max3",
        "pack_narrow",
        "unpack_narrow",
        "pack_ue8m0",
        "unpack_ue8m0",
    ]
)
"""Ops that only compute, and share the models of inline PTX in place of a call to the executor."""
_SPILL_BYTES_PER_VALUE = 16
_SHORT_LOOP_ITERATIONS = 256
_MAX_REGISTERS = 256
_TRAITS = {"isa.tcgen05": Traits.TENSOR_MEMORY, "isa.try_cancel": Traits.CANCELS_CLUSTERS}


class SharedArray(NamedTuple):
    start: int
    elements: int
    dtype: DType
    site: str


class CpuKernel(NamedTuple):
    """`frame_bytes` bounds what the function itself takes of a thread's stack."""

    symbol: str
    frame_bytes: int
    allocated_bytes: int
    min_blocks: int
    max_registers: int
    traits: Traits
    arrays: list[SharedArray]


def _differ(a: Value, b: Value) -> Any:
    if a.lanes and a.element == "i1":
        return reduce(lambda x, y: x | y, map(_differ, elements(a), elements(b)))
    unequal = current().pure("arith.cmpi", "i1", as_integer(a), as_integer(b), predicate="1")
    return scalar(unequal, Boolean)


def _is_short(loop: Any) -> bool:
    bounds = [operand.owner for operand in loop.operands[:2]]
    if any(isinstance(op, ir.Block) or op.name != "arith.constant" for op in bounds):
        return False
    start, stop = (op.attributes["value"].value for op in bounds)
    return (
        0 <= stop - start <= _SHORT_LOOP_ITERATIONS
        and len(find_ops(loop, ("scf.for", "scf.while"))) == 1
    )


class _Translation:
    def __init__(self, native: c.Native, kernel: Any) -> None:
        self.builder, self.kernel, self.body = current(), kernel, kernel.regions[0].blocks[0]
        self.function = Function(is_kernel=True, entry=self.body)
        self.instructions, origins = find_ops(kernel, "isa."), origins_in(kernel)
        self.accumulators = {at.allocation for at, _ in accumulators_of(self.instructions, origins)}
        prologue = ("arith.constant", "llvm.alloca")
        self.start = next(op for op in operations(self.body) if op.name not in prologue)
        self.declared = list(self.body.arguments)
        thread, self.table = (
            self.body.add_argument(self.builder.type("i64"), kernel.location) for _ in range(2)
        )
        self.calls = Calls(native, thread, self.declared, origins)

    @contextmanager
    def before(self, op: Any, located: Any = None) -> Iterator[None]:
        self.builder.location = (located or op).location
        with self.builder.entering(Scope(self.function, op)):
            yield

    def _replace(self, op: Any, result: Value | None) -> None:
        if result is not None:
            if op.result in self.calls.origins:
                self.calls.origins[result.ir] = self.calls.origins.pop(op.result)
            op.result.replace_all_uses_with(result.ir)
        op.erase()

    def run(self) -> None:
        kernel, here = self.kernel, self.calls.here
        accesses = find_ops(kernel, ("llvm.load", "llvm.store"))
        used = {op for op in self.instructions if any(True for x in op.results for _ in x.uses)}
        watched, effectful = polling.effects_in(kernel)
        for op in effectful:
            with self.before(op):
                self.calls.call("record_effect", True)
        for op in load_uses.first_uses(kernel, self.instructions, self.calls.origins):
            with self.before(op):
                self.calls.call("tcgen05_use_loaded")
        for op in updates.shared_updates(accesses, self.calls.origins):
            with self.before(op):
                self.calls.call("yield_to_others")
        self._mark_loops()
        for op in find_ops(kernel, "llvm.alloca"):
            self._fill_uninitialized(op)
        for op in accesses:
            self._redirect(op, is_watched=op in watched)
        for op in self.instructions:
            with self.before(op):
                arguments = named_arguments(op, [here(operand) for operand in op.operands])
                result = next(map(str, op.results.types), None)
                name, is_used = op.name.removeprefix("isa."), op in used
                made = self.calls.instruction(name, result, arguments, is_used=is_used)
            self._replace(op, made)
        # Whether a loop's state has changed must not depend on an undefined value.
        for op in find_ops(kernel, "ub.poison"):
            with self.before(op):
                zero = self.builder.value("llvm.mlir.zero", str(op.result.type))
            self._replace(op, zero)
        self._load_parameters()

    def _fill_uninitialized(self, alloca: Any) -> None:
        with self.before(self.start, alloca):
            operands = [
                Value(alloca.result, "!llvm.ptr", self.builder.scope),
                value_of(abi.UNINITIALIZED_BYTE, Uint8),
                value_of(allocated_bytes(alloca), Int64),
            ]
            self.builder.operation("llvm.intr.memset", (), operands, {"isVolatile": "false"})

    def _mark_loops(self) -> None:
        """End each iteration with a call to the executor, so that other threads get to run."""
        for number, loop in enumerate(find_ops(self.kernel, ("scf.for", "scf.while")), 1):
            body = loop.regions[len(loop.regions) - 1].blocks[0]
            if loop.name == "scf.while":
                self._mark_poll(number, loop, body)
            elif not _is_short(loop):
                with self.before(body.operations[-1].operation, loop):
                    self.calls.call("end_iteration")

    def _mark_poll(self, number: int, loop: Any, body: Any) -> None:
        here, end = self.calls.here, body.operations[-1].operation
        with self.before(body.operations[0].operation, loop):
            effects = self.calls.call("count_effects").value.ir
        with self.before(end, loop):
            pairs = (map(here, pair) for pair in polling.loop_state(loop))
            moved = reduce(lambda a, b: a | b, (_differ(*pair) for pair in pairs), False)
            self.calls.call("poll", number, word(here(end.operands[0])), moved, word(here(effects)))

    def _redirect(self, op: Any, *, is_watched: bool) -> None:
        """Redirect a load or store through the executor.

        An in-bounds register access needs no check.
        """
        is_store = op.name == "llvm.store"
        with self.before(op):
            address = self.calls.here(op.operands[is_store])
            value = self.calls.here(op.operands[0] if is_store else op.result)
            if is_store and self.calls.may_be_global(address):
                self.calls.store(address, value, is_watched=is_watched)
                op.erase()
                return
            origin, size = self.calls.origins.get(address.ir), bit_width(value.type) // 8
            if not (
                isinstance(origin, InRegisters)
                and origin.offset in range(origin.size - size + 1)
                and origin.allocation not in self.accumulators
            ):
                place = self.calls.access(address, size, Use.WRITES if is_store else Use.READS)
                address = c.as_pointer(place)
                op.operands[is_store] = address.ir
            op.attributes["alignment"] = self.builder.attribute("1")
            if is_watched:
                old = self.builder.value("llvm.load", value.type, address, alignment="1")
                self.calls.call("record_effect", _differ(old, value))

    def _load_parameters(self) -> None:
        """Parameters are passed as they are to the CUDA driver: in a table of their addresses."""
        notes = self.kernel.attributes["arg_attrs"]
        with self.before(self.body.operations[0].operation):
            table = scalar(self.calls.here(self.table), Int64)
            for index, (parameter, note) in enumerate(zip(self.declared, notes, strict=True)):
                value = c.as_pointer(c.load(table + 8 * index, Int64))
                if "cute.tensor_map" not in note:
                    value = self.builder.value(
                        "llvm.load", str(parameter.type), value, alignment="1"
                    )
                parameter.replace_all_uses_with(value.ir)
        for _ in self.declared:
            self.body.erase_argument(0)
        del self.kernel.attributes["arg_attrs"]
        self.kernel.attributes["function_type"] = self.builder.attribute(
            "!llvm.func<void (i64, i64)>"
        )


def _shared_array(op: Any) -> SharedArray:
    start, count, element = (op.attributes[name].value for name in ("start", "count", "element"))
    line = line_of(op.location)
    return SharedArray(start, count, DTYPES[element], line.as_text() if line else "?")


def _as_ptx(op: Any) -> Value | None:
    arguments = named_arguments(op, [Calls.here(each) for each in op.operands])
    return ptx.lower(op.name.removeprefix("isa."), [str(op.result.type)], arguments)


def _expand_inline_ptx(kernel: Any) -> None:
    builder, function = current(), Function(is_kernel=True, entry=kernel.regions[0].blocks[0])
    expand = partial(expansion.expand, of_kernel=expansion.KernelRegisters())
    for names, replacement in ((MODELLED_AS_PTX, _as_ptx), (expansion.OPS, expand)):
        for op in find_built(kernel, names):
            builder.location = op.location
            with builder.entering(Scope(function, op)):
                result = replacement(op)
            if result is not None:
                op.result.replace_all_uses_with(result.ir)
            op.erase()


def _check_portable(kernel: Any) -> None:
    for op in find_ops(kernel, ""):
        if GPU_ONLY in op.attributes:
            current().location = op.location
            raise TraceError(
                f"the CPU has no model of this `{op.name}`",
                fix="run this kernel on a GPU, or write the op with cute.arch or cute.math.",
            )


def add_kernels(native: c.Native, source: Any, kernels: list[Any] | None) -> dict[str, CpuKernel]:
    """Lower the kernels of the module `source` into functions of the current one."""
    container, made = lower_kernels(source, kernels), {}
    for kernel in list(operations(container.regions[0].blocks[0])):
        name = kernel.attributes["sym_name"].value
        _expand_inline_ptx(kernel)
        _check_portable(kernel)
        arrays = [_shared_array(op) for op in find_ops(kernel, "isa.shared_array")]
        # ptxas starts a thread with no more registers than any setmaxnreg asks for.
        requested = [op.attributes["count"].value for op in find_ops(kernel, "isa.set_max")]
        traits = Traits(sum(x for name, x in _TRAITS.items() if find_built(kernel, name)))
        _Translation(native, kernel).run()
        frame = sum(map(allocated_bytes, find_ops(kernel, "llvm.alloca")))
        frame += _SPILL_BYTES_PER_VALUE * len(find_ops(kernel, ""))
        limits = (
            kernel.attributes[f"cute.{each}"].value for each in ("shared_bytes", "min_blocks")
        )
        most = max(requested, default=_MAX_REGISTERS)
        made[name] = CpuKernel(
            f"kernel.{name}", frame, next(limits), next(limits), most, traits, arrays
        )
        kernel.attributes["sym_name"] = ir.StringAttr.get(made[name].symbol)
        kernel.move_before(container)
    container.erase()
    return made
