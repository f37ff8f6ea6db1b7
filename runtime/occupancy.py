"""Asking the driver how much of a kernel can run at once."""

from __future__ import annotations

from ctypes import Structure, addressof, byref, c_int, c_uint32, c_void_p

from cute.runtime.driver import call, using_device

_MAX_DYNAMIC_SHARED_SIZE = 8  # CUfunction_attribute
_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14
_CLUSTER_DIMENSION = 4  # CUlaunchAttributeID


class _LaunchAttribute(Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint32 * 16))


class _LaunchConfig(Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint32),
    )


def active_clusters(device: int, cubin: bytes, name: str, blocks: int, shared_bytes: int) -> int:
    """How many clusters of `blocks` blocks fit, if each block takes `shared_bytes`.

    The module stays loaded, so keep the answer. Unloading it waits for the GPU, which invalidates
    any graph that is being captured.
    """
    cluster = _LaunchAttribute(_CLUSTER_DIMENSION, 0, (blocks, 1, 1))
    config = _LaunchConfig((blocks, 1, 1), (128, 1, 1), shared_bytes, None, addressof(cluster), 1)
    module, function, count = c_void_p(), c_void_p(), c_int()
    with using_device(device, keeps_context=True):
        call("cuModuleLoadData", byref(module), cubin)
        call("cuModuleGetFunction", byref(function), module, name.encode())
        call("cuFuncSetAttribute", function, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE, shared_bytes)
        call("cuOccupancyMaxActiveClusters", byref(count), function, byref(config))
    return count.value
