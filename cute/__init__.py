"""Write fast GPU kernels in Python with an algebra of layouts, tensors and atoms.

The algebra and the element types load at once. Whatever needs MLIR loads on first use.
"""

from importlib import import_module as _import_module
from types import FunctionType as _FunctionType
from typing import TYPE_CHECKING as _TYPE_CHECKING

from cute import core, typing
from cute.core import *  # noqa: F403
from cute.core.display import Drawn as _Drawn
from cute.error_hints import no_attribute as _no_attribute
from cute.errors import *  # noqa: F403
from cute.errors import __all__ as _errors
from cute.tracebacks import entry_point as _entry_point
from cute.typing import *  # noqa: F403

__version__ = "0.1.0"

_PACKAGES = (
    "amdgpu",
    "arch",
    "autotune",
    "compat",
    "explain",
    "export",
    "kernels",
    "math",
    "nvgpu",
    "pipeline",
    "pytorch",
    "runtime",
    "testing",
    "tile",
    "utils",
)
_DEFERRED = {
    "algorithm": (
        "autovec_copy",
        "basic_copy",
        "basic_copy_if",
        "copy",
        "copy_atom_call",
        "gemm",
        "mma_atom_call",
        "prefetch",
    ),
    "atom": (
        "Atom",
        "CacheEvictionPriority",
        "CopyAtom",
        "MmaAtom",
        "ThrCopy",
        "ThrMma",
        "TiledCopy",
        "TiledMma",
        "make_atom",
        "make_copy_atom",
        "make_cotiled_copy",
        "make_mma_atom",
        "make_tiled_copy",
        "make_tiled_copy_A",
        "make_tiled_copy_B",
        "make_tiled_copy_C",
        "make_tiled_copy_C_atom",
        "make_tiled_copy_D",
        "make_tiled_copy_S",
        "make_tiled_copy_tv",
        "make_tiled_mma",
    ),
    "compiler": (
        "CompiledFunction",
        "ContractFMA",
        "DumpDir",
        "EnableAssertions",
        "EnableTVMFFI",
        "GPUArch",
        "GenerateLineInfo",
        "KeepCUBIN",
        "KeepPTX",
        "OptLevel",
        "PtxasOptions",
        "KernelLauncher",
        "compile",
        "const_expr",
        "jit",
        "kernel",
        "range",
        "range_constexpr",
        "register_jit_arg_adapter",
    ),
    "foreign": ("ffi",),
    "tensor": (
        "Pointer",
        "ReductionOp",
        "TensorSSA",
        "all_",
        "any_",
        "empty_like",
        "full",
        "full_like",
        "make_fragment",
        "make_fragment_like",
        "make_ptr",
        "make_rmem_tensor",
        "make_rmem_tensor_like",
        "make_tensor",
        "ones_like",
        "print_tensor",
        "printf",
        "recast_ptr",
        "recast_tensor",
        "where",
        "zeros_like",
    ),
    "math": (
        *("absf", "acos", "asin", "atan", "atan2", "ceil", "copysign", "cos", "erf", "exp", "exp2"),
        *("floor", "fma", "log", "log1p", "log2", "log10", "roundeven", "rsqrt", "sin"),
        *("sqrt", "tan", "tanh", "trunc"),
    ),
    "pictures": ("Picture", "picture"),
    "profiling": ("Timeline", "TimelineEvent", "profile"),
    "runtime": ("sym_int", "sym_int64"),
    "utils.structs": ("struct",),
}
_MODULE_OF = {name: module for module, names in _DEFERRED.items() for name in names}

__all__ = [*core.__all__, *_errors, *typing.__all__, *_MODULE_OF, *_PACKAGES, "core", "typing"]

if _TYPE_CHECKING:
    from cute import amdgpu as amdgpu
    from cute import arch, kernels, math, nvgpu, pipeline, pytorch, runtime, testing, utils  # noqa: F401
    from cute import compat as compat
    from cute import explain as explain
    from cute import export as export
    from cute import jax as jax
    from cute import tile as tile
    from cute import transformers as transformers
    from cute.algorithm import *  # noqa: F403
    from cute.atom import *  # noqa: F403
    from cute.autotune.decorator import autotune as autotune
    from cute.compiler import *  # noqa: F403
    from cute.foreign import *  # noqa: F403
    from cute.math import *  # noqa: F403
    from cute.pictures import *  # noqa: F403
    from cute.profiling import *  # noqa: F403
    from cute.runtime import sym_int as sym_int
    from cute.runtime import sym_int64 as sym_int64
    from cute.tensor import *  # noqa: F403
    from cute.utils.structs import struct as struct
else:

    def _publish(name: str, value: object, kind: type[CuteError]) -> None:  # noqa: F405
        """Export `value`, wrapping a function so that its errors are tidied outside a trace too."""
        if isinstance(value, _FunctionType):
            value = _entry_point(value, kind)
            value.__module__ = __name__  # Where pickle finds it.
        globals()[name] = value

    for _name in core.__all__:
        _publish(_name, globals()[_name], LayoutError)  # noqa: F405

    def __getattr__(name: str) -> object:
        # `from cute import *` must not hide the packages that these two are named after.
        if name in _PACKAGES or name in ("jax", "transformers"):
            return _import_module(f"cute.{name}")
        if name not in _MODULE_OF:
            raise _no_attribute(_import_module(__name__), name)
        _publish(name, getattr(_import_module(f"cute.{_MODULE_OF[name]}"), name), ArgumentError)  # noqa: F405
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "jax"]

    _Drawn._render_svg = lambda drawn: _import_module(__name__).picture(drawn).svg
