"""The host function's calls to the CUDA driver: contexts, TMA descriptors and launches."""

from __future__ import annotations

from ctypes import sizeof
from math import prod
from typing import Any

from cute.core.numeric import Int32, Int64, Uint8, Uint32, select
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, current
from cute.dialects.ir.control import only_if, unless
from cute.dialects.targets.binary import Binary
from cute.dialects.targets.host.arguments import Arguments
from cute.dialects.targets.host.device import (
    GET_STREAM,
    Device,
    LaunchOptions,
    Parameters,
    TensorMap,
    table_of,
)
from cute.dialects.targets.native import Native, Text, array, literal, load, stack, store
from cute.dialects.targets.nvidia.ptxas import static_shared_bytes
from cute.errors import DriverError, LaunchError
from cute.isa.nvidia.shared_tiles import ROW_BYTES
from cute.isa.nvidia.targets import PORTABLE_CLUSTER_BLOCKS
from cute.runtime import dlpack
from cute.runtime.unloading import MAX_DEVICES, USAGE, Usage

_MAX_DYNAMIC_SHARED_SIZE = 8  # CUfunction_attribute
_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14
_MAX_SHARED_PER_BLOCK_OPTIN = 97  # CUdevice_attribute
_DEFAULT_SHARED_BYTES = 48 * 1024
_IS_CAPTURING, _NO_DESTRUCTOR_SYNC, _MOVE_REFERENCE = 1, 1, 1
_PACKED_TYPES = {"b4x16_p64": 14, "b6x16_p32": 15}
_SWIZZLE_ATOM_32 = 4
_TENSOR_MAP_TYPES = ("u8", "u16", "u32", "i32", "u64", "i64", "f16", "f32", "f64", "bf16")
_L2_PROMOTION_128_BYTES = 2
_LAUNCH_ATTRIBUTES = {"cooperative": 2, "use_pdl": 6}
_NO_DEVICE_FIX = "check that nvidia-smi lists the device."


def _launch_config(numbers: list[Any], stream: Any, flags: list[int]) -> Any:
    """A CUlaunchConfig. Each of its attributes is a key, and a value that is padded to 64 bytes."""
    attributes = array([word for key in flags for word in (key, 1, *[0] * 7)], Int64)
    config = array([*numbers, *[0] * 7], Int32)
    for offset, word in {32: stream, 40: attributes, 48: Int64(len(flags))}.items():
        store(config + offset, word)
    return config


def tensor_map_codes(contents: TensorMap) -> dict[str, int]:
    """The enumerations that cuTensorMapEncodeTiled takes, in its order."""
    name = contents.dtype.short_name  # It matters only to a reduction; else TMA just moves bits.
    known = name if name in _TENSOR_MAP_TYPES else f"u{contents.dtype.memory_bits}"
    kind = contents.kind
    return {
        "data_type": _PACKED_TYPES.get(kind.packing) or _TENSOR_MAP_TYPES.index(known),
        "interleave": 0,
        "swizzle": _SWIZZLE_ATOM_32 if kind.swizzle_atom == 32 else ROW_BYTES.index(kind.row_bytes),
        "l2_promotion": _L2_PROMOTION_128_BYTES,
        "out_of_bounds_fill": 0,  # Zeros.
    }


def call_driver(native: Native, name: str, *arguments: Any, action: str, fix: str) -> None:
    status = native.call(name, *arguments)
    with unless(status == 0):
        text, unknown = array([0], Int64), native.string("unknown error")
        native.call("cuGetErrorString", status, text)  # It gives null for a code that it lacks.
        reason = select(load(text, Int64) == 0, unknown, load(text, Int64))
        message = f"the CUDA driver could not {literal(action)}: {{}} (error {{}})\nFix: {fix}"
        native.fail(DriverError, message, Text(reason), status)


def device_attribute(native: Native, attribute: int, device: Any) -> Any:
    found = stack(4)
    given = "cuDeviceGetAttribute", found, attribute, Int32(device)
    call_driver(native, *given, action="describe the GPU", fix=_NO_DEVICE_FIX)
    return load(found, Int32)


def current_device(native: Native) -> Any:
    """The device of this thread's context, or -1 if it has none."""
    found = array([-1], Int32)
    return select(native.call("cuCtxGetDevice", found) == 0, load(found, Int32), -1)


class Cuda(Device):
    def __init__(self, native: Native, binary: Binary) -> None:
        super().__init__(native)
        self.binary = binary
        self.device: Any = None
        self._usage, self._tracks_usage = native.variable(sizeof(Usage)), False

    def allow_unloading(self) -> None:
        self._tracks_usage = True
        with self.native.define(USAGE, [], "i64", Function(is_kernel=False)):
            current().operation("llvm.return", (), [value_of(self._usage(), Int64)])

    def _record_launch(self, stream: Any) -> None:
        """Note the GPU. If a graph captures the launch, give it a reference to the CUBIN."""
        usage, native = self._usage(), self.native
        store(usage + Usage.devices.offset + self.device % MAX_DEVICES, Uint8(1))
        with only_if(stream != 0):  # The default stream cannot be captured.
            status, graph, made, none = array([0], Int32), stack(8), stack(8), Int64(0)
            native.call("cuStreamGetCaptureInfo_v2", stream, status, none, graph, none, none)
            with only_if(load(status, Int32) == _IS_CAPTURING):
                # If a call fails, the counts never match, and so the CUBIN stays loaded.
                native.call("sem_post", usage + Usage.captured.offset)
                destructor = usage + Usage.destroyed.offset, native.address_of("sem_post")
                about = {"action": "keep the CUBIN for a graph", "fix": "capture the graph again."}
                self._call("cuUserObjectCreate", made, *destructor, 1, _NO_DESTRUCTOR_SYNC, **about)
                reference = load(graph, Int64), load(made, Int64), 1, _MOVE_REFERENCE
                self._call("cuGraphRetainUserObject", *reference, **about)

    def _check_driver(self) -> None:
        found, needed = array([0], Int32), self.binary.driver_version
        self.native.call("cuDriverGetVersion", found)
        version = load(found, Int32)
        fix = "install a newer driver" + ", or compile with CUTE_CUDA_VERSION=12" * (needed > 12)
        message = f"the driver is too old: it is for CUDA {{}}.{{}}, and this code needs {needed}"
        shown = version // 1000, version % 1000 // 10
        self.native.check(version >= 1000 * needed, DriverError, f"{message}\nFix: {fix}.", *shown)

    def _call(self, name: str, *arguments: Any, action: str, fix: str) -> None:
        call_driver(self.native, name, *arguments, action=action, fix=fix)

    def enter(self, arguments: Arguments, state: Any) -> None:
        """Make the tensors' device current, if it is not; then `state` gets its number."""
        now = current_device(self.native)
        self.device = select(now < 0, 0, now) if arguments.device is None else arguments.device
        with only_if(now != self.device):
            context, fix = stack(8), _NO_DEVICE_FIX
            self._call("cuInit", 0, action="start", fix=fix)
            self._call(
                "cuDevicePrimaryCtxRetain", context, self.device, action="open the GPU", fix=fix
            )
            self._call(
                "cuCtxPushCurrent_v2", load(context, Int64), action="select the GPU", fix=fix
            )
            store(state, Int32(self.device))

    def leave(self, state: Any) -> None:
        """The context stays retained: the kernel may still be running in it."""
        with only_if(load(state, Int32) >= 0):
            self.native.call("cuCtxPopCurrent_v2", stack(8))

    def _encode(self, descriptor: Any, contents: TensorMap) -> None:
        if contents.kind.corners:
            self._encode_im2col(descriptor, contents)
            return
        codes = tensor_map_codes(contents)
        self._call(
            "cuTensorMapEncodeTiled",
            descriptor,
            codes.pop("data_type"),
            *contents.as_c(),
            array([1] * len(contents.extents), Uint32),
            *codes.values(),
            action="describe a tensor to TMA",
            fix="check the tensor's strides and alignment.",
        )

    def _encode_im2col(self, descriptor: Any, contents: TensorMap) -> None:
        codes = tensor_map_codes(contents)
        lower, upper, steps = zip(*contents.kind.corners, strict=True)
        self._call(
            "cuTensorMapEncodeIm2col",
            descriptor,
            codes.pop("data_type"),
            *contents.as_c()[:-1],
            *(array([*each], Int32) for each in (lower, upper)),
            *contents.kind.box,
            array([1, *steps, 1], Uint32),
            *codes.values(),
            action="describe images to TMA",
            fix="check the tensor's strides and alignment.",
        )
        # Drivers up to CUDA 13.1 set a bit that is wrong for a small tensor. CUTLASS clears it too.
        self.native.call("cuDriverGetVersion", version := array([0], Int32))
        pairs = zip(contents.extents[1:], contents.strides, strict=True)
        span = sum((extent - 1) * step for extent, step in pairs)
        span += contents.extents[0] * (contents.dtype.memory_bits // 8)
        with only_if((load(version, Int32) <= 13010) & (span < 128 << 10)):
            store(descriptor + 8, load(descriptor + 8, Int64) & ~(1 << 21))

    def _kernel(self, name: str, shared_bytes: Any) -> Any:
        """The kernel's handle, loaded on first use. Threads that race load it twice, harmlessly."""
        arch, handle = current().target.name, self.native.variable(8)()
        fix = f"it was compiled for {arch}; compile with the cute.GPUArch of this GPU, or none."
        with only_if(load(handle, Int64) == 0):
            made, library, none = stack(8), self._usage() + Usage.library.offset, Int64(0)
            with only_if(load(library, Int64) == 0):
                self._check_driver()
                image = self.native.constant(self.binary.code)
                self._call(
                    "cuLibraryLoadData",
                    made,
                    image,
                    none,
                    none,
                    0,
                    none,
                    none,
                    0,
                    action="load the CUBIN",
                    fix=fix,
                )
                store(library, load(made, Int64))
            self._call(
                "cuLibraryGetKernel",
                made,
                load(library, Int64),
                self.native.string(name),
                action=f"find {name}",
                fix=fix,
            )
            store(handle, load(made, Int64))
        kernel, static = load(handle, Int64), static_shared_bytes(self.binary.report, name)
        if static:
            limit = current().target.shared.capacity
            self.native.check(
                shared_bytes <= limit - static,
                LaunchError,
                f"cannot launch {name} with smem={{}}, as its PTX declares {static} bytes more\n"
                f"Fix: keep the two within {limit} bytes, which a block can have.",
                shared_bytes,
            )
        # The limit is raised to its maximum, once, so that threads cannot race to set different
        # values.
        raised = self.native.variable(MAX_DEVICES)() + self.device % MAX_DEVICES
        with only_if((shared_bytes > _DEFAULT_SHARED_BYTES - static) & (load(raised, Uint8) == 0)):
            # A CUBIN for sm_80 also runs on sm_86 and sm_89, which have less.
            most = device_attribute(self.native, _MAX_SHARED_PER_BLOCK_OPTIN, self.device)
            self._call(
                "cuKernelSetAttribute",
                _MAX_DYNAMIC_SHARED_SIZE,
                most - static,
                kernel,
                Int32(self.device),
                action=f"give {name} its shared memory",
                fix=fix,
            )
            store(raised, Uint8(1))
        return kernel

    def _allow_large_clusters(self, kernel: Any, name: str) -> None:
        allowed = self.native.variable(MAX_DEVICES)() + self.device % MAX_DEVICES
        with only_if(load(allowed, Uint8) == 0):
            self._call(
                "cuKernelSetAttribute",
                _NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                1,
                kernel,
                Int32(self.device),
                action=f"let {name} run in clusters of more than {PORTABLE_CLUSTER_BLOCKS} blocks",
                fix="use a smaller cluster.",
            )
            store(allowed, Uint8(1))

    def _start(
        self,
        name: str,
        sizes: list[Any],
        shared_bytes: Any,
        parameters: Parameters,
        options: LaunchOptions,
    ) -> None:
        kernel, numbers = self._kernel(name, shared_bytes), [*map(Int32, sizes[:6]), shared_bytes]
        if prod(map(int, sizes[6:])) > PORTABLE_CLUSTER_BLOCKS:
            self._allow_large_clusters(kernel, name)
        stream = scalar(options.stream, Int64) if options.stream else self._current_stream()
        if self._tracks_usage:
            self._record_launch(stream)
        flags = [key for mode, key in _LAUNCH_ATTRIBUTES.items() if getattr(options, mode)]
        if flags:
            start = ["cuLaunchKernelEx", _launch_config(numbers, stream, flags), kernel]
        else:
            start = ["cuLaunchKernel", kernel, *numbers, stream]
        self._call(
            *start,
            table_of(parameters),
            Int64(0),
            action=f"launch {name}",
            fix=f"check that the GPU is {current().target.name}, and no earlier kernel failed.",
        )

    def _current_stream(self) -> Any:
        return self.native.call(GET_STREAM, dlpack.CUDA, Int32(self.device), result="i64")
