"""From the text of a module to its host function."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from cute.core.numeric import DTYPES, Boolean, Int32, Int64
from cute.core.tensor import PointerType
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, Value, current
from cute.dialects.ir.context import line_of
from cute.dialects.ir.control import only_if
from cute.dialects.ir.definitions import OPS
from cute.dialects.ir.packing import Handle
from cute.dialects.ir.stage import compile_stage
from cute.dialects.ir.types import from_text
from cute.dialects.lowering.checks import ArgumentChecks
from cute.dialects.lowering.driver import Translator, find_ops, lowering, operations, segments
from cute.dialects.lowering.kernels import kernels_of
from cute.dialects.lowering.views import parts_of
from cute.dialects.targets import foreign
from cute.dialects.targets import native as c
from cute.dialects.targets.backend import backend_for
from cute.dialects.targets.binary import Binary
from cute.dialects.targets.host.arguments import ANY_BYTES, Arguments, write_result
from cute.dialects.targets.host.bounds import BoundsChecker
from cute.dialects.targets.host.cpu import Cpu
from cute.dialects.targets.host.device import Device, LaunchOptions
from cute.dialects.targets.machine import object_code
from cute.errors import ArgumentError
from cute.isa.target import Target
from cute.runtime import dlpack, unloading

ENTRY = "__tvm_ffi_main"
_BODY = "body.main"

CpuMaker = Callable[[c.Native, Any], Device]
"""Creates the `Device` that runs a module's kernels when there is no GPU binary."""


class HostObject(NamedTuple):
    """An object file that defines `ENTRY`.

    It calls `imports`, of the C library, TVM-FFI and the driver or the executor. `foreign` gives
    the name and library of each of the user's C functions, by the symbol that it is called under.
    """

    code: bytes
    imports: list[str]
    foreign: dict[str, list[str]]
    can_unload: bool = False


def host_function_of(source: Any) -> Any:
    return next(op for op in operations(source.body) if op.name == "func.func")


def parameters_of(function: Any) -> list[tuple[str, Any]]:
    """The name and type of each parameter. A scalar's type is its element type."""
    arguments = function.regions[0].blocks[0].arguments
    annotations = function.attributes["arg_attrs"] if len(arguments) else []
    return [
        (note["cute.name"].value, from_text(str(each.type)) or DTYPES[note["cute.element"].value])
        for each, note in zip(arguments, annotations, strict=True)
    ]


class Host:
    """Builds the body, which returns at the first failure, and the entry point, which cleans up
    after it.
    """

    def __init__(
        self,
        source: Any,
        device_type: int,
        binary: Binary | None,
        entry: str = ENTRY,
        *,
        cpu: CpuMaker = Cpu,
    ) -> None:
        self.builder, self.native, self.device_type = current(), c.Native(), device_type
        self.function, self.entry = host_function_of(source), entry
        self.kernels = {op.attributes["sym_name"].value: op for op in kernels_of(source)}
        self.name = self.function.attributes["cute.name"].value
        self.device: Device | None = None
        if self.kernels and binary:
            self.device = backend_for(self.builder.target).host_device(self.native, binary)
        elif self.kernels:
            self.device = cpu(self.native, source)
        self.result: Any = None
        self.foreign: dict[str, Any] = {}
        self._bounds: BoundsChecker | None = None

    def _define(self, name: str, types: list[str], linkage: str) -> Any:
        # Host code that has kernels may not access tensors, so that what works on the CPU works on
        # a GPU.
        reaches_tensors = self.device_type == dlpack.CPU and not self.kernels
        function = Function(is_kernel=False, reaches_tensors=reaches_tensors)
        return self.native.define(name, types, "i32", function, linkage=f"#llvm.linkage<{linkage}>")

    def build(self) -> None:
        with self._define(_BODY, ["i64", "i32", "i64", "i64"], "internal") as (
            slots,
            count,
            result,
            state,
        ):
            self.result = scalar(result, Int64)
            self._body(scalar(slots, Int64), scalar(count, Int32), scalar(state, Int64))
        if self._bounds:
            self._bounds.define()
        with self._define(self.entry, ["i64", "i64", "i32", "i64"], "external") as (
            _,
            slots,
            count,
            result,
        ):
            flag = c.array([-1], Int32)
            given = scalar(slots, Int64), scalar(count, Int32), scalar(result, Int64)
            status = self.native.call(_BODY, *given, flag)
            if self.device:
                self.device.leave(flag)
            self.builder.operation("llvm.return", (), [value_of(status, Int32)])

    def _body(self, slots: Any, count: Any, state: Any) -> None:
        block = self.function.regions[0].blocks[0]
        parameters = parameters_of(self.function)
        names = [name for name, _ in parameters]
        usage = c.literal(f"{self.name} takes {len(names)} arguments ({', '.join(names)})")
        message = f"{usage}, but was given {{}}\nFix: pass all but the Constexpr ones."
        self.native.check(count == len(names), ArgumentError, message, count)

        overrides = {
            "cute.require": self._require,
            "cute.make_tensor_map": self._make_tensor_map,
            "cute.print": lambda op, words: self.native.print(op.attributes["format"].value, words),
            "cute.call": self._call,
            "gpu.launch_func": self._launch,
            "func.return": self._return,
        }
        translator, arguments = (
            Translator(overrides),
            Arguments(self.native, self.name, self.device_type),
        )
        for index, (name, kind) in enumerate(parameters):
            parts = self._unpack(arguments, slots + index * ANY_BYTES, name, kind)
            translator.bind([block.arguments[index]], parts)
        if self.device:
            self.device.enter(arguments, state)
        self._bounds = BoundsChecker(
            translator, self.native, arguments.tensors, has_raw_pointers=self._has_raw_pointers()
        )
        self._bounds.block(block)

    def _has_raw_pointers(self) -> bool:
        """Whether the function has raw pointers, which may point outside every tensor argument."""
        is_given = any(isinstance(kind, PointerType) for _, kind in parameters_of(self.function))
        return is_given or bool(find_ops(self.function, "cute.int_to_ptr"))

    def _unpack(self, arguments: Arguments, slot: Any, name: str, kind: Any) -> list[Value]:
        return arguments.unpack(slot, name, kind)

    def _require(self, op: Any, operands: list[Value]) -> None:
        headline, newline, rest = op.attributes["message"].value.partition("\n")
        line = line_of(op.location)
        place = c.literal(f"\nThis is checked at {line}.") if line else ""
        details, _, fix = f"{newline}{rest}".rpartition("\nFix: ")
        message = f"{headline}{details}{place}\nFix: {fix}"
        values = [scalar(value, Int64) for value in operands[1:]]
        self.native.check(
            scalar(operands[0], Boolean), op.attributes["error"].value, message, *values
        )

    def _call(self, op: Any, words: list[Value]) -> Value:
        """Each call has a symbol of its own, so that none can clash with one that is used here."""
        symbol, source, types = (op.attributes[name].value for name in OPS[op.name].attributes)
        alias = f"{self.entry}.foreign.{len(self.foreign)}"
        self.foreign[alias] = [symbol, source]
        return foreign.call(alias, types, words, self.builder.module.operation)

    def _make_tensor_map(self, op: Any, operands: list[Any]) -> Handle:
        kind = from_text(str(op.result.type))
        box = (kind.box[0], *(scalar(rows, Int32) for rows in operands[1:]))
        encoded = replace(kind, box=(*box, *kind.box[len(box) :]))
        device = self.device
        value = device.encode_tensor_map(encoded, operands[0]) if device else c.as_pointer(0)
        return Handle(value, kind)

    def _launch(self, op: Any, operands: list[Any]) -> None:
        assert self.device
        _, *sizes, (shared_bytes,), arguments, stream = segments(op, operands)
        name = op.attributes["kernel"].value[-1]
        kernel = self.kernels[name]
        x, y, z = (scalar(size, Int64) for (size,) in sizes[:3])
        with only_if((x != 0) & (y != 0) & (z != 0)):
            self._check_for(kernel, arguments)
        self.builder.location = op.location
        parameters = [
            (part, isinstance(view, Handle)) for view in arguments for part in parts_of(view)
        ]
        needed = kernel.attributes["cute.shared_bytes"].value
        extents = [size for group in sizes for size in group]
        options = LaunchOptions(
            next(iter(stream), None),
            *(f"cute.{each}" in op.attributes for each in LaunchOptions._fields[1:]),
        )
        self.device.launch(name, extents, shared_bytes, needed, parameters, options)

    def _check_for(self, kernel: Any, arguments: list[Any]) -> None:
        """Emit the kernel's checks that depend only on its arguments."""
        found, translator = ArgumentChecks(kernel), Translator({"cute.require": self._require})
        translator.views.update(zip(kernel.regions[0].blocks[0].arguments, arguments, strict=True))
        for op in found.inputs if found.checks else ():
            translator.lower(op)
        for check in found.checks:
            with ExitStack() as guards:
                for condition, wanted in check.guards:
                    guards.enter_context(
                        only_if(scalar(translator.views[condition], Boolean) == wanted)
                    )
                translator.lower(check.op)

    def _return(self, op: Any, operands: list[Value]) -> None:
        if operands:
            write_result(
                self.result,
                scalar(operands[0], DTYPES[self.function.attributes["cute.result"].value]),
            )
        self.builder.operation("llvm.return", (), [value_of(0, Int32)])


@compile_stage
def compile_host(
    text: str,
    target: Target,
    device_type: int,
    binary: Binary | None,
    cpu: CpuMaker = Cpu,
) -> HostObject:
    """The function that checks its arguments and runs the module's host function.

    Its kernels run on the CPU unless there is a `binary` of them for the GPU.
    """
    with lowering(text, target) as (source, _):
        host = Host(source, device_type, binary, cpu=cpu)
        if host.device:
            host.device.allow_unloading()
        host.build()
        imports = sorted(host.native.imports)
        # Code that only checks arguments and launches gains some 10 ns from LLVM's optimizer.
        code = object_code(ENTRY, 0 if binary else 1, [*imports, *host.foreign])
        return HostObject(code, imports, host.foreign, unloading.USAGE in host.native.own)
