"""Registering a native function as a target of XLA's custom calls, through jax-tvm-ffi.

That bridge passes the operands, the results and then the attributes, and makes XLA's stream
TVM-FFI's current one. No Python runs in a call.
"""

from __future__ import annotations

from collections.abc import Sequence
from threading import Lock
from typing import Any

import tvm_ffi

from cute.dialects.targets.host import reordering
from cute.runtime import dlpack, native, objects

_PLATFORMS = {dlpack.CPU: "cpu", dlpack.CUDA: "gpu"}
_names: dict[tuple[Any, ...], str] = {}
_registering = Lock()


def attribute_name(index: int) -> str:
    return f"number{index}"


def target_for(
    function: tvm_ffi.Function, device_type: int, sources: Sequence[int], numbers: int
) -> str:
    """The name of a target that passes the bridge's argument ``sources[i]`` as argument i.

    It takes that many `numbers` as attributes. XLA keeps a target, and so the function, for good.
    """
    import jax_tvm_ffi

    key = function.__chandle__(), device_type, tuple(sources), numbers
    with _registering:
        if key not in _names:
            code = objects.LinkedObject(reordering.build(key[0], sources), {})
            entry = native.function_at(code.address_of(reordering.ENTRY), (code, function))
            spec = ["args", "rets", *(f"attrs.{attribute_name(at)}" for at in range(numbers))]
            name = f"cute.{len(_names)}"
            jax_tvm_ffi.register_ffi_target(name, entry, spec, _PLATFORMS[device_type])
            _names[key] = name
        return _names[key]
