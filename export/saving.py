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
    compiled: CompiledFunction | Sequence[CompiledFunction],
    folder: str | os.PathLike[str],
    name: str,
    *,
    device: str | None = None,
    shared_library: bool = True,
) -> Path:
    """Write the bundle `name` into `folder`, in place of any older one; return its manifest's path.

    A list holds one function for each architecture, all with the same run-time arguments. The
    bundle has GPU code if a `GPUArch` was named or the arguments were CUDA or fake tensors, and
    else CPU code; a `device` of "cuda" or "cpu" decides instead. Without `shared_library` no C
    compiler is needed, but `load` cannot open the bundle.
    """
    from cute.export.building import build

    store = BundleStore(folder, name)
    return store.write(build(compiled, name, device, shared_library))
