"""What is built from a traced module: assembly, a binary and host functions, all cached."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cute import executor
from cute.compiler.options import Options
from cute.dialects.ir.context import count_kernels, has_tiles
from cute.dialects.ir.definitions import PURE
from cute.dialects.ir.stage import collector_paused
from cute.dialects.lowering.argument_effects import written_arguments
from cute.dialects.targets.backend import backend_for
from cute.dialects.targets.binary import Binary
from cute.dialects.targets.cpu import abi
from cute.dialects.targets.host.cpu import Cpu
from cute.dialects.targets.host.device import GET_STREAM
from cute.dialects.targets.host.function import ENTRY, CpuMaker, HostObject, compile_host
from cute.errors import ArchitectureError, ArgumentError
from cute.frontend.lazy import lazy
from cute.frontend.tracing import Trace
from cute.runtime import cpus, dlpack, driver, native, objects, unloading, versions
from cute.runtime.cache import cached

_Record = TypeVar("_Record", Binary, HostObject)


@collector_paused()
def _cached_record(
    record: type[_Record], kind: str, key: list[Any], build: Callable[[], _Record]
) -> _Record:
    """Load a record from the disk cache, or build it. Its first field is bytes; the rest JSON."""

    def packed() -> bytes:
        code, *rest = build()
        return json.dumps(rest).encode() + b"\n" + code

    rest, _, code = cached(kind, key, packed).partition(b"\n")
    return record(code, *json.loads(rest))


def _foreign_address(symbol: str, source: str) -> ctypes.c_void_p:
    try:
        return ctypes.cast(ctypes.CDLL(source or None)[symbol], ctypes.c_void_p)
    except (AttributeError, OSError) as error:
        raise ArgumentError(
            f"cannot find the C function {symbol}: {error}",
            fix="give cute.ffi the shared library that exports it, as `source`.",
        ) from None


class Runner(NamedTuple):
    """What runs the kernels of a call: a GPU, or the executor on the CPU.

    With `as_loops`, pure tile kernels become loops for the CPU, and need no executor.
    """

    device_type: int
    as_loops: bool = False


class Program:
    """`specialized` is the traced module for arguments that are more aligned than its types say."""

    def __init__(
        self,
        trace: Trace,
        options: Options,
        *,
        exports_for_gpu: bool = False,
        specialized: str | None = None,
    ) -> None:
        assert options.target
        self.exports_for_gpu, self.specialized = exports_for_gpu, specialized
        self.trace, self.target, self.options = trace, options.target, options
        self.backend = backend_for(self.target)
        self.host_objects: dict[Runner, HostObject] = {}
        """The host objects that another process has built."""
        self._asks_for_stream = False

    def _key(self) -> list[Any]:
        linked = [file for file in map(Path, self.trace.linked) if file.is_file()]
        texts = map(str.encode, filter(None, (self.trace.mlir, self.specialized)))
        digests = [sha256(x).hexdigest() for x in (*texts, *map(Path.read_bytes, linked))]
        return [versions.of_compiler(), self.target.name, digests]

    def _assembler_key(self) -> list[Any]:
        """The assembler's part of a cache key. A flag may name a file of more flags."""
        words = (Path(word.rpartition("=")[2]) for word in self.options.ptxas)
        files = [Path(self.backend.find_assembler()), *filter(Path.is_file, words)]
        return [self.options.ptxas, *self.backend.compiler_key(), *map(versions.of_file, files)]

    def _without_tiles(self, *, but_pure: bool) -> str:
        def lower() -> bytes:
            from cute.tile.compiler import lower_tiles

            if self.specialized:
                # TMA's buffers or its producer warp may not fit, where the generic code does.
                with suppress(ArchitectureError):
                    return lower_tiles(self.specialized, self.target, but_pure=but_pure).encode()
            return lower_tiles(self.trace.mlir, self.target, but_pure=but_pure).encode()

        return cached("tiles", [*self._key(), but_pure], lower).decode()

    @lazy
    def mlir(self) -> str:
        """What a GPU, or the executor, is to run."""
        text = self.trace.mlir
        return self._without_tiles(but_pure=False) if has_tiles(text) else text

    @lazy
    def has_pure_kernels(self) -> bool:
        return count_kernels(self.trace.mlir, PURE) > 0

    @lazy
    def has_other_kernels(self) -> bool:
        return count_kernels(self.trace.mlir) > count_kernels(self.trace.mlir, PURE)

    def runner_for(self, device_type: int) -> Runner:
        """The runner for a call that is made now."""
        may_loop = device_type == dlpack.CPU and self.has_pure_kernels
        return Runner(device_type, may_loop and not executor.is_checking())

    def source_for(self, runner: Runner, *, is_portable: bool = False) -> tuple[str, CpuMaker]:
        if not runner.as_loops:
            return self.mlir, Cpu
        from cute.tile.backends.cpu import device, processor

        text = self._without_tiles(but_pure=True) if self.has_other_kernels else self.trace.mlir
        processors = processor.of_this_family() if is_portable else [processor.this_machine()]
        return text, partial(device.Cores, processors)

    @lazy
    def assembly(self) -> str:
        kind, key = self.backend.suffixes[0], self._key() + self.backend.compiler_key()
        return cached(kind, key, lambda: self.backend.to_assembly(self.mlir).encode()).decode()

    @lazy
    def binary(self) -> Binary:
        def assemble() -> Binary:
            options = self.options.settings, self.options.ptxas
            return self.backend.to_binary(self.mlir, lambda: self.assembly, *options)

        key = self._key() + self._assembler_key()
        return _cached_record(Binary, self.backend.suffixes[1], key, assemble)

    @lazy
    def written(self) -> list[int]:
        """The positions of the native arguments that may be written through."""
        return written_arguments(self.trace.mlir)

    def uses_current_stream(self, device_type: int) -> bool:
        """Whether the host function for that device, which has been made, launches on it."""
        return self._asks_for_stream and device_type == self.backend.device_type

    def _launches_on_gpu(self, device_type: int) -> bool:
        if device_type not in (dlpack.CPU, self.backend.device_type) and self.trace.has_kernels:
            raise ArchitectureError(
                f"the kernels were compiled for {self.target.name}, "
                f"but the arrays are on {dlpack.DEVICE_NAMES[device_type]}",
                fix="compile with the cute.GPUArch of that GPU, or with none.",
            )
        return device_type == self.backend.device_type and self.trace.has_kernels

    def host_object(self, runner: Runner) -> HostObject:
        """All the machine code for that runner. This does not start CUDA."""
        on_gpu = self._launches_on_gpu(runner.device_type)

        def build() -> HostObject:
            (text, cpu), binary = self.source_for(runner), self.binary if on_gpu else None
            return compile_host(text, self.target, runner.device_type, binary, cpu)

        key = [*self._key(), objects.processor(), runner, on_gpu and self._assembler_key()]
        if runner.as_loops:
            key += [cpus.caches(), cpus.is_limited_to_avx2(), cpus.enable_amx()]
        return _cached_record(HostObject, "host", key, build)

    @driver.relaxed_capture()
    def host_function(self, runner: Runner) -> Any:
        """A new `tvm_ffi.Function`."""
        on_gpu = self._launches_on_gpu(runner.device_type)
        prefix, finder = self.backend.load_driver() if on_gpu else (abi.PREFIX, executor.address_of)
        host = self.host_objects.get(runner) or self.host_object(runner)
        if runner.as_loops:
            cpus.enable_amx()  # A tuner's worker may have built the code.
        self._asks_for_stream |= GET_STREAM in host.imports
        symbols = {name: finder(name) for name in host.imports if name.startswith(prefix)}
        symbols |= {alias: _foreign_address(*found) for alias, found in host.foreign.items()}
        code = objects.LinkedObject(host.code, symbols)
        owner = unloading.Owner(code) if host.can_unload else code
        return native.function_at(code.address_of(ENTRY), owner)
