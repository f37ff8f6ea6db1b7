"""`save`. It loads the compiler only when it is called, as `load` must work without one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cute.export.storage import BundleStore
from cute.tracebacks import entry_point

if TYPE_CHECKING:
    from cute.compiler.compiled import CompiledFunction


@entry_point
def save(
    compiled: CompiledFunction | Sequence[CompiledFunction] | dict[str, Sequence[CompiledFunction]],
    folder: str | os.PathLike[str],
    name: str,
    *,
    device: str | None = None,
    shared_library: bool = True,
) -> Path:
    """Write the bundle `name` into `folder`, in place of any older one.

    Args:
        compiled: A compiled function, or a list of them that have the same run-time parameters.
            They may differ in architecture, in device, and in the types, shapes, strides and
            alignments of their tensors. A call runs the most specific one that takes its tensors.
            To include several devices, pass a dict of such lists, with keys such as "cuda" and
            "cpu".
        folder: Where the files go. It is created if need be.
        name: The stem of the files and of the native symbols.
        device: "cuda", "rocm" or "cpu", for all the functions. By default a function has GPU code
            if a `GPUArch` was named or its arguments were CUDA or fake tensors, and CPU code
            otherwise.
        shared_library: With False no C compiler is needed, but `load` cannot open the bundle.

    Returns:
        The path of the manifest.

    Raises:
        ArgumentError: The functions have different parameters, or no call could tell two apart.
    """
    from cute.export.building import build

    store = BundleStore(folder, name)
    return store.write(build(compiled, name, device, shared_library))
