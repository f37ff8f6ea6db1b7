"""The host function's calls to HIP: devices, modules and launches."""

from __future__ import annotations

from functools import partial
from typing import Any

from cute.core.numeric import Int32, Int64
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if, unless
from cute.dialects.targets.amd.code_object import usage_in
from cute.dialects.targets.binary import Binary
from cute.dialects.targets.host.arguments import Arguments
from cute.dialects.targets.host.device import (
    GET_STREAM,
    Device,
    LaunchOptions,
    Parameters,
    table_of,
)
from cute.dialects.targets.native import Native, Text, literal, load, stack, store
from cute.errors import DriverError, LaunchError
from cute.runtime import dlpack
from cute.runtime.hip import MAJOR, MINOR

_MAX_DEVICES = 256
_MAX_GRID_THREADS = 2**32 - 1
"""Along one axis. HIP counts a grid in threads, with 32 bits."""
_NO_DEVICE_FIX = "check that rocm-smi lists the device."


def _call(native: Native, name: str, *arguments: Any, action: str, fix: str) -> None:
    status = native.call(name, *arguments)
    with unless(status == 0):
        reason = native.call("hipGetErrorString", status, result="i64")
        native.call("hipGetLastError")  # Else torch would report it for its own next launch.
        message = f"HIP could not {literal(action)}: {{}} (error {{}})\nFix: {fix}"
        native.fail(DriverError, message, Text(reason), status)


def current_device(native: Native) -> Any:
    _call(native, "hipGetDevice", found := stack(4), action="find a GPU", fix=_NO_DEVICE_FIX)
    return load(found, Int32)


def capability(native: Native, device: Any) -> Any:
    """The device's compute capability without its point: 94 for gfx942."""
    found = stack(8)
    for place, code in ((found, MAJOR), (found + 4, MINOR)):
        given = "hipDeviceGetAttribute", place, code, Int32(device)
        _call(native, *given, action="describe the GPU", fix=_NO_DEVICE_FIX)
    return 10 * load(found, Int32) + load(found + 4, Int32)


class Hip(Device):
    """HIP loads a module for one device, so every handle is kept in a table by device."""

    def __init__(self, native: Native, binary: Binary) -> None:
        super().__init__(native)
        self.binary, self._call = binary, partial(_call, native)
        self.device: Any = None
        self._modules = native.variable(8 * _MAX_DEVICES)

    def enter(self, arguments: Arguments, state: Any) -> None:
        """Make the tensors' device current, if it is not; then `state` gets the one that was."""
        now = current_device(self.native)
        self.device = now if arguments.device is None else Int32(arguments.device)
        self.native.check(
            (self.device >= 0) & (self.device < _MAX_DEVICES),
            DriverError,
            f"cannot use GPU {{}}\nFix: use one of the first {_MAX_DEVICES}.",
            self.device,
        )
        with only_if(now != self.device):
            self._call("hipSetDevice", self.device, action="select the GPU", fix=_NO_DEVICE_FIX)
            store(state, now)

    def leave(self, state: Any) -> None:
        with only_if((earlier := load(state, Int32)) >= 0):
            self.native.call("hipSetDevice", earlier)

    def _kernel(self, name: str) -> Any:
        """The kernel's handle, loaded on first use. Threads that race load it twice, harmlessly."""
        arch, slot = current().target.name, Int64(self.device) * 8
        fix = f"it was compiled for {arch}; compile with the cute.GPUArch of this GPU, or none."
        handle = self.native.variable(8 * _MAX_DEVICES)() + slot
        with only_if(load(handle, Int64) == 0):
            made, module = stack(8), self._modules() + slot
            with only_if(load(module, Int64) == 0):
                image = self.native.constant(self.binary.code)
                self._call("hipModuleLoadData", made, image, action="load the kernels", fix=fix)
                store(module, load(made, Int64))
            given = made, load(module, Int64), self.native.string(name)
            self._call("hipModuleGetFunction", *given, action=f"find {name}", fix=fix)
            store(handle, load(made, Int64))
        return load(handle, Int64)

    def _start(
        self,
        name: str,
        sizes: list[Any],
        shared_bytes: Any,
        parameters: Parameters,
        options: LaunchOptions,
    ) -> None:
        self.native.check(
            sizes[0] * sizes[3] <= _MAX_GRID_THREADS,
            LaunchError,
            f"cannot launch {name} with {{}} blocks of {{}} threads along x\n"
            "Fix: keep their product under 2^32, as HIP needs; use the grid's other axes.",
            sizes[0],
            sizes[3],
        )
        kernel = self._kernel(name)
        dynamic = shared_bytes - usage_in(self.binary.report, name).group_segment_fixed_size
        stream = scalar(options.stream, Int64) if options.stream else self._current_stream()
        given: list[Any] = [kernel, *map(Int32, sizes[:6]), dynamic, stream, table_of(parameters)]
        if options.cooperative:
            start = "hipModuleLaunchCooperativeKernel"
        else:
            start, given = "hipModuleLaunchKernel", [*given, Int64(0)]
        fix = f"check that the GPU is {current().target.name}, and no earlier kernel failed."
        self._call(start, *given, action=f"launch {name}", fix=fix)

    def _current_stream(self) -> Any:
        return self.native.call(GET_STREAM, dlpack.ROCM, self.device, result="i64")
