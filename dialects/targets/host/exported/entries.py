"""The entry points of an export, for TVM-FFI and for C. Both choose the variant for the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute.core.numeric import DTYPES, Float64, Int32, Int64, Uint64, select
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.control import only_if
from cute.dialects.targets import machine, portable
from cute.dialects.targets import native as c
from cute.dialects.targets.host import arguments as ffi
from cute.dialects.targets.host.exported.environment import Environment
from cute.dialects.targets.host.exported.signature import (
    CParameter,
    Signature,
    c_parameters,
    is_float,
)
from cute.dialects.targets.host.exported.variants import Variant
from cute.dialects.targets.nvidia.cuda import current_device, device_attribute
from cute.errors import ArchitectureError
from cute.isa.nvidia.targets import runs_on
from cute.runtime import dlpack

TVM_FFI, LAUNCH, LAST_ERROR = "entry.tvm_ffi", "entry.launch", "entry.last_error"
_DISPATCH = "entry.dispatch"
_MAJOR, _MINOR = 75, 76  # CUdevice_attribute


class _Entries:
    def __init__(self, signature: Signature, variants: Sequence[Variant], on_gpu: bool) -> None:
        self.signature, self.variants, self.on_gpu = signature, variants, on_gpu
        self.native = Environment({k: v for each in variants for k, v in each.imports.items()})

    def _default_device(self) -> Any:
        device = current_device(self.native) if self.native.uses_driver else Int32(0)
        return select(device < 0, 0, device)

    def _choose(self, slots: Any, count: Any, result: Any) -> None:
        """Call the newest variant that the GPU supports, and return its status."""
        native, kinds = self.native, [each["kind"] for each in self.signature.arguments]
        place = c.array([-1], Int32)
        if "tensor" in kinds:
            with only_if(count == len(kinds)):
                ffi.store_gpu_index(slots + kinds.index("tensor") * ffi.ANY_BYTES, place)
        with only_if(c.load(place, Int32) < 0):
            c.store(place, Int32(self._default_device()))
        device = c.load(place, Int32)
        major, minor = (device_attribute(native, each, device) for each in (_MAJOR, _MINOR))
        generation = 10 * major + minor
        for target, entry, *_ in sorted(
            self.variants, key=lambda each: (each.target.generation, each.target.name), reverse=True
        ):
            with only_if(
                (generation >= runs_on(target).start) & (generation < runs_on(target).stop)
            ):
                native.leave(native.call(entry, Int64(0), slots, count, result))
        built = ", ".join(each.target.name for each in self.variants)
        message = f"this bundle is for {built}, but GPU {{}} is sm_{{}}\n"
        fix = "Fix: export it with the cute.GPUArch of this GPU too."
        native.fail(ArchitectureError, message + fix, device, generation)

    def dispatch(self) -> None:
        native = self.native
        with native.function(_DISPATCH, ["i64", "i32", "i64"], "i32") as (slots, count, result):
            given = scalar(slots, Int64), scalar(count, Int32), scalar(result, Int64)
            if native.uses_driver:
                with only_if(True):  # A separate block, which an early return can terminate.
                    self._choose(*given)
                native.end(value_of(-1, Int32))
            else:
                native.end(value_of(native.call(self.variants[0].entry, Int64(0), *given), Int32))

    def for_tvm_ffi(self) -> None:
        native = self.native
        with native.function(TVM_FFI, ["i64", "i64", "i32", "i64"], "i32") as words:
            _, slots, count, result = words
            c.store(native.is_from_c(), Int64(0))
            native.start()
            given = scalar(slots, Int64), scalar(count, Int32), scalar(result, Int64)
            native.end(value_of(native.call(_DISPATCH, *given), Int32))

    def _type_of(self, parameter: CParameter) -> Any:
        if parameter.role != "value":
            return Int64
        argument = self.signature.arguments[parameter.argument]
        return Float64 if argument["kind"] == "scalar" and is_float(argument["dtype"]) else Int64

    def _slots(self, given: dict[CParameter, Any]) -> Any:
        device = (dlpack.CUDA if self.on_gpu else dlpack.CPU, self._default_device())
        words = []
        for index, argument in enumerate(self.signature.arguments):
            first = given[CParameter("data" if "alignment" in argument else "value", index)]
            if argument["kind"] == "tensor":
                extents, strides = (
                    [given.get(CParameter(role, index, m), x) for m, x in enumerate(argument[role])]
                    for role in ("shape", "strides")
                )
                dtype = DTYPES[argument["dtype"]]
                words += ffi.slot_of_tensor(first, device, dtype, extents, strides)
            elif argument["kind"] == "scalar" and argument["dtype"] == Uint64.short_name:
                words += ffi.slot_of(Uint64(first))
            else:
                words += ffi.slot_of(first)
        return c.array(words, Int64)

    def for_c(self) -> None:
        native, arguments = self.native, self.signature.arguments
        types = {each: self._type_of(each) for each in c_parameters(self.signature, self.on_gpu)}
        with native.function(LAUNCH, [t.short_name for t in types.values()], "i32") as values:
            given = {p: scalar(v, types[p]) for p, v in zip(types, values, strict=True)}
            streams = (n for n, each in enumerate(arguments) if each["kind"] == "stream")
            stream = next((CParameter("value", n) for n in streams), CParameter("stream"))
            c.store(native.is_from_c(), Int64(1))
            c.store(native.stream(), given.get(stream, Int64(0)))
            native.start()
            result = c.array([0, 0], Int64)
            status = native.call(_DISPATCH, self._slots(given), len(arguments), result)
            if self.signature.result:
                with only_if((status == 0) & (given[CParameter("result")] != 0)):
                    c.store(given[CParameter("result")], ffi.payload_of(result))
            native.end(value_of(status, Int32))
        with native.function(LAST_ERROR, [], "i64"):
            native.end(value_of(native.error(), Int64))


def compile_entries(signature: Signature, variants: Sequence[Variant], on_gpu: bool) -> bytes:
    """Bitcode that defines `TVM_FFI`, `LAUNCH`, `LAST_ERROR`, and all that the variants import."""
    with machine.new_module():
        entries = _Entries(signature, variants, on_gpu)
        entries.dispatch()
        entries.for_tvm_ffi()
        entries.for_c()
        return portable.optimised(machine.llvm_text(), 1)
