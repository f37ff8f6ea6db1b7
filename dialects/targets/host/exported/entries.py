"""The entry points of an export, for TVM-FFI and for C. Both select the variant and its build."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cute.core.numeric import DTYPES, Boolean, Float64, Int32, Int64, Uint64, select
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.control import only_if
from cute.dialects.targets import machine, portable
from cute.dialects.targets import native as c
from cute.dialects.targets.host import arguments as ffi
from cute.dialects.targets.host.exported import matching
from cute.dialects.targets.host.exported.drivers import DRIVERS
from cute.dialects.targets.host.exported.environment import Environment
from cute.dialects.targets.host.exported.signature import (
    CParameter,
    Signature,
    c_parameters,
    is_float,
    role_of,
)
from cute.dialects.targets.host.exported.variants import Build
from cute.errors import ArchitectureError, ArgumentError
from cute.runtime import dlpack
from cute.runtime.variants import Description

TVM_FFI, LAUNCH, LAST_ERROR = "entry.tvm_ffi", "entry.launch", "entry.last_error"
_DISPATCH = "entry.dispatch"


class Variant(NamedTuple):
    """A manifest's description of some arguments, and the code for them on each architecture."""

    description: Description
    builds: list[Build]

    @property
    def is_on_gpu(self) -> bool:
        return bool(self.description["device"] != "cpu")


def _runs(build: Build, generation: Any) -> Any:
    span = DRIVERS[build.target.vendor].capabilities(build.target)
    return (generation >= span.start) & (generation < span.stop)


class _Entries:
    """A call takes the first of `variants` that fits, and the newest build that its GPU runs."""

    def __init__(self, name: str, signature: Signature, variants: Sequence[Variant]) -> None:
        self.name, self.signature, self.variants = name, signature, variants
        self.on_gpu = any(each.is_on_gpu for each in variants)
        builds = [build for each in variants for build in each.builds]
        first = next((each for each in variants if each.is_on_gpu), variants[0]).builds[0]
        self.driver = DRIVERS[first.target.vendor]
        imports = {k: v for each in builds for k, v in each.imports.items()}
        self.native = Environment(imports, self.driver)

    def _default_device(self) -> Any:
        device = self.driver.current_device(self.native) if self.native.uses_driver else Int32(0)
        return select(device < 0, 0, device)

    def _gpu_of_tensors(self, slots: Any) -> Any:
        """The number of the first tensor's GPU, or -1."""
        kinds, place = [each["kind"] for each in self.signature.arguments], c.array([-1], Int32)
        if "tensor" in kinds:
            ffi.store_gpu_index(slots + kinds.index("tensor") * ffi.ANY_BYTES, place)
        return c.load(place, Int32)

    def _generation(self, gpu: Any) -> Any:
        """The compute capability of the call's GPU. Fails if no build runs on it."""
        native = self.native
        native.start(driver=True)
        device = select(gpu < 0, self._default_device(), gpu)
        generation, is_served = self.driver.capability(native, device), Boolean(False)
        builds = {x.target.name: x for each in self.variants if each.is_on_gpu for x in each.builds}
        for build in builds.values():
            is_served |= _runs(build, generation)
        message = (
            f"this bundle is for {', '.join(builds)}, but GPU {{}} is {self.driver.gpu_name}\n"
        )
        fix = "Fix: export it with the cute.GPUArch of this GPU too."
        native.check(is_served, ArchitectureError, message + fix, device, generation)
        return generation

    def _try_variants(self, given: tuple[Any, ...], generation: Any, *, on_gpu: bool) -> None:
        """Return the status of the variant that fits, if one does.

        An only variant is not tested, as its own checks give the more exact error.
        """
        native, is_only = self.native, len(self.variants) == 1
        for index, variant in enumerate(self.variants):
            if variant.is_on_gpu == on_gpu:
                with only_if(is_only or native.call(f"entry.test.{index}", given[0]) != 0):
                    for build in reversed(variant.builds):
                        with only_if(generation is None or _runs(build, generation)):
                            # A build that needs no workspace is not given the bundle's.
                            passed = given[0], build.argument_count, given[2]
                            native.leave(native.call(build.entry, Int64(0), *passed))

    def dispatch(self) -> None:
        native, descriptions = self.native, [each.description for each in self.variants]
        has_several, has_cpu = len(descriptions) > 1, not all(x.is_on_gpu for x in self.variants)
        if has_several:
            matching.define_describe(native)
            for index, each in enumerate(descriptions):
                matching.define_test(native, f"entry.test.{index}", each)
        with native.function(_DISPATCH, ["i64", "i32", "i64"], "i32") as words:
            slots, count, _ = given = tuple(map(scalar, words, (Int64, Int32, Int64)))
            names = [each["name"] for each in self.signature.arguments]
            usage = c.literal(f"{self.name} takes {len(names)} arguments ({', '.join(names)})")
            message = f"{usage}, but was given {{}}\nFix: pass all but the Constexpr ones."
            native.check(count == len(names), ArgumentError, message, count)
            self._try_variants(given, None, on_gpu=False)
            if self.on_gpu:
                gpu = self._gpu_of_tensors(slots)
                with only_if(not has_cpu or gpu >= 0):
                    generation = self._generation(gpu) if native.uses_driver else None
                    self._try_variants(given, generation, on_gpu=True)
            if has_several:
                with only_if(True):  # A separate block, which an early return can terminate.
                    matching.fail(native, self.name, descriptions, slots)
            native.end(value_of(-1, Int32))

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
        if len(self.variants) == 1:
            self.native.start(driver=True)
            device = (
                dlpack.DEVICE_TYPES[self.variants[0].description["device"]],
                self._default_device(),
            )
        words = []
        for index, argument in enumerate(self.signature.arguments):
            first = given[CParameter(role_of(argument), index)]
            if role_of(argument) == "tensor":
                words += ffi.slot_of_dltensor(first)
            elif argument["kind"] == "tensor":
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


def compile_entries(name: str, signature: Signature, variants: Sequence[Variant]) -> bytes:
    """Bitcode that defines `TVM_FFI`, `LAUNCH`, `LAST_ERROR`, and all that the variants import."""
    with machine.new_module():
        entries = _Entries(name, signature, variants)
        entries.dispatch()
        entries.for_tvm_ffi()
        entries.for_c()
        return portable.optimised(machine.llvm_text(), 1)
