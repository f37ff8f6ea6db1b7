"""`load`: from a bundle to a callable, with no compiler."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cute.errors import ArchitectureError, ArgumentError, CuteError, ToolchainError
from cute.export.binding import Binder, from_literal
from cute.export.manifest import Manifest
from cute.export.storage import BundleStore
from cute.export.torch_calls import TorchCalls
from cute.runtime import calling, dlpack, driver, hip, native, outputs, variants
from cute.tracebacks import entry_point, hide_our_frames

_libraries: dict[str, ctypes.CDLL] = {}
"""Loaded libraries by digest.

None is unloaded, as a queued launch or a captured graph may use its CUBIN.
"""


class LoadedFunction:
    """What `load` returns. Call it as the compiled function was called."""

    manifest: dict[str, Any]
    """The bundle's manifest."""
    tvm_ffi: Any
    """The native function, as a `tvm_ffi.Function` of the flat arguments."""

    def __init__(self, manifest: Manifest, function: Any) -> None:
        self.__name__, self.manifest, self.tvm_ffi = manifest["name"], manifest, function
        signature = manifest["signature"]
        arguments = signature["arguments"]
        self._names = [each["name"] for each in arguments]
        results = {each["position"] for each in signature["outputs"]}
        self._binder = Binder(self.__name__, signature["parameters"], len(arguments), results)
        self._outputs = [outputs.Output(**each) for each in signature["outputs"]]
        self._written = {n for n, each in enumerate(arguments) if each.get("written")}
        self._written -= {each.position for each in self._outputs}
        self._on_gpu = bool(manifest["architectures"])
        self._result = signature["result"]
        self._constant = from_literal(signature["constant_result"])
        self._variants = manifest.get("variants", ())
        self._inputs = [n for n, each in enumerate(arguments) if each["kind"] == "tensor"]
        for each in self._outputs:
            self._inputs.remove(each.position)
        # A call with this many arguments, and ordinary torch tensors, takes the fast path.
        self._fast = TorchCalls(function, manifest, self._allocate)
        self._fast_count = self._fast.count if self._binder.is_flat else -1

    def _outputs_for(self, arguments: Sequence[Any]) -> list[outputs.Output]:
        """What to allocate. The native code then selects a variant again, by the addresses too."""
        if not (self._variants and self._outputs):
            return self._outputs
        inputs = {
            at: dlpack.outline(outputs.unwrapped(arguments[at]), f"argument `{self._names[at]}`")
            for at in self._inputs
        }
        chosen = variants.select(self.__name__, self._variants, inputs)
        allocated = outputs.with_largest_workspace([each["outputs"] for each in chosen])
        return [outputs.Output(**each) for each in allocated]

    def _allocate(self, arguments: list[Any]) -> Any:
        return outputs.allocate(self._outputs_for(arguments), arguments, self._names)

    def run(self, *arguments: Any) -> Any:
        """Call the native function with its own, flat arguments.

        :meta private:
        """
        return calling.call(
            self.tvm_ffi, arguments, self._names, lambda: self._written, needs_stream=self._on_gpu
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if len(args) == self._fast_count and not kwargs:
                try:
                    if (made := self._fast.call(*args)) is not NotImplemented:
                        return made
                except calling.ARGUMENT_ERRORS as error:
                    raise calling.as_cute_error(error) from None
            arguments, made = self._binder.native_arguments(args, kwargs), self._constant
            if self._outputs:
                made = self._allocate(arguments)
            result = self.run(*arguments)
        except CuteError as error:
            hide_our_frames(error)
            raise
        if self._result is None:
            return made
        return result % 2**64 if self._result == "u64" else result  # TVM-FFI has only int64.

    def __repr__(self) -> str:
        targets = ", ".join(self.manifest["architectures"]) or self.manifest["device"]
        targets += f", in {len(self._variants)} variants" * bool(self._variants)
        parameters = ", ".join(self._binder.signatures.short.parameters)
        return f"<exported {self.__name__}({parameters}) for {targets}>"


def check_machine(manifest: Manifest) -> None:
    """Check the platform and GPUs.

    With no GPU a bundle still loads, and a call reports what is missing.
    """
    name, here = manifest["name"], f"{sys.platform}-{platform.machine()}"
    if manifest["platform"] != here:
        raise ArchitectureError(
            f"the bundle {name} is for {manifest['platform']}, but this machine is {here}",
            fix=f"export it on {here}.",
        )
    has_cpu_code = any(each["device"] == "cpu" for each in manifest.get("variants", ()))
    built = {} if has_cpu_code else manifest["architectures"]
    runtime, name_of = (
        (hip, hip.arch_of) if manifest["device"] == "rocm" else (driver, "sm_{}".format)
    )
    present = sorted({each.generation for each in runtime.devices()}) if built else []
    spans = (each["runs_on"] for each in built.values())
    if present and not any(low <= each <= high for low, high in spans for each in present):
        raise ArchitectureError(
            f"the bundle {name} is for {', '.join(built)}, but this machine has "
            f"{', '.join(map(name_of, present))}",
            fix="export it with the cute.GPUArch of this GPU too.",
        )


def _library(file: str, contents: bytes, digest: str) -> ctypes.CDLL:
    """Load a temporary copy: `dlopen` caches by path, and would return a library that has since
    been replaced.
    """
    if digest not in _libraries:
        try:
            with tempfile.TemporaryDirectory(suffix=digest) as folder:
                Path(folder, file).write_bytes(contents)
                _libraries[digest] = ctypes.CDLL(str(Path(folder, file)))
        except OSError as error:
            raise ToolchainError(
                f"cannot load {file}: {error}",
                fix="export it on a system no newer than this; let TMPDIR allow running code.",
            ) from None
    return _libraries[digest]


@entry_point
def load(folder: str | os.PathLike[str], name: str) -> LoadedFunction:
    """Load a function from a bundle, after checking its files. This needs no MLIR and no compiler.

    A bundle is native code: load only those that you trust.

    Args:
        folder: The folder that was given to `save`.
        name: The bundle's name.

    Returns:
        A function to call as the compiled one was called.

    Raises:
        ArgumentError: If the bundle is missing or damaged, or was saved without a shared library.
        ArchitectureError: If it is for another platform, or for none of this machine's GPUs.
    """
    manifest, files = BundleStore(folder, name).read()
    check_machine(manifest)
    if (file := f"{name}.so") not in files:
        raise ArgumentError(
            f"the bundle {name} has no {file}", fix="export it without shared_library=False."
        )
    return from_library(manifest, files[file], manifest["files"][file])


def from_library(manifest: Manifest, contents: bytes, digest: str) -> LoadedFunction:
    """The function of `manifest`, in the shared library that has these contents."""
    library = _library(f"{manifest['name']}.so", contents, digest)
    address = ctypes.cast(library[f"__tvm_ffi_{manifest['name']}"], ctypes.c_void_p)
    return LoadedFunction(manifest, native.function_at(address, library))
