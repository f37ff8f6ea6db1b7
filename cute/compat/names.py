"""Which of our modules each `cutlass` module shows. The first that has a name gives it."""

from __future__ import annotations

_DSL = (
    "cute.compat.calls",
    "cute.compat.cuda_errors",
    "cute.compat.dsl",
    "cute.compat.control_flow",
    "cute.compat.targets",
    "cute.compat.user_types",
    "cute.compat.vectors",
    "cute",
)
_TESTING = ("cute.compat.tuning", "cute.testing")
_BLACKWELL = ("cute.compat.blackwell", "cute.utils.blackwell_helpers", "cute.nvgpu.tcgen05")
_BASE = ("arch", "ast_preprocessor", "common", "enums", "typing")
_DIALECTS = ("arith", "builtin", "llvm", "math", "nvvm", "scf", "ub", "vector")

_CUTE = {
    "": (
        "cute.compat.calls",
        "cute.compat.copies",
        "cute.compat.slices",
        "cute.compat.functions",
        "cute",
        "cute.compat.runtime",
        "cute.compat.objects",
        "cute.compat.aliases",
    ),
    ".core": ("cute.compat.slices", "cute", "cute.compat.internals", "cute.compat.aliases"),
    ".tensor": ("cute.compat.slices", "cute", "cute.compat.internals"),
    "._tvm_ffi_args_spec_converter": ("cute.compat.internals",),
    ".experimental": (),
    ".experimental.iket": ("cute.compat.profiler",),
    ".atom": ("cute", "cute.compat.aliases"),
    ".algorithm": ("cute",),
    ".typing": _DSL,
    ".arch.nvvm_wrappers": ("cute.arch.warp", "cute.arch", "cute.compat.aliases"),
    ".nvgpu": ("cute.nvgpu", "cute.compat.aliases"),
    ".testing": _TESTING,
    ".runtime": ("cute.compat.runtime", "cute.compat.objects", "cute.runtime"),
    ".math": ("cute.compat.functions", "cute.compat.numbers", "cute.math"),
    ".arch": (
        "cute.compat.numbers",
        "cute.compat.memory_ops",
        "cute.compat.shared_memory",
        "cute.arch",
        "cute.compat.aliases",
        "cute.compat.targets",
    ),
    ".nvgpu.common": ("cute.nvgpu", "cute.compat.aliases"),
    ".nvgpu.cpasync": ("cute.nvgpu.cpasync", "cute.compat.cute_nvgpu", "cute.compat.aliases"),
    ".nvgpu.tcgen05": ("cute.nvgpu.tcgen05",),
    ".nvgpu.warp": ("cute.nvgpu.warp", "cute.compat.blackwell", "cute.compat.aliases"),
    ".nvgpu.warpgroup": ("cute.nvgpu.warpgroup", "cute.compat.aliases"),
}


def _experimental(*names: str) -> tuple[str, ...]:
    return tuple(f"cute.compat.experimental.{name}" for name in names)


MODULES: dict[str, tuple[str, ...]] = {
    "cutlass": ("cute.compat.toplevel", *_experimental("arrays"), *_DSL),
    "cutlass.cuda": ("cute.compat.cuda",),
    "cutlass.torch": ("cute.compat.torch",),
    "cutlass.utils.tensor_helpers": ("cute.compat.torch",),
    "cutlass.cutlass_dsl": _DSL,
    "cutlass.memory": ("cute.utils",),
    "cutlass.tensor_utils": ("cute.utils",),
    "cutlass.pipeline": ("cute.pipeline", "cute.compat.pipelines"),
    "cutlass.runtime": _CUTE[".runtime"],
    "cutlass.testing": _TESTING,
    "cutlass.utils": (
        "cute.utils",
        "cute.compat.block_copy",
        "cute.compat.latex",
        "cute.compat.blackwell",
    ),
    "cutlass.utils.blackwell_helpers": _BLACKWELL,
    "cutlass.utils.sm100": _BLACKWELL,
    "cutlass.utils.blockscaled_layout": ("cute.utils.blockscaled_layout",),
    "cutlass.utils.mixed_input_helpers": ("cute.compat.mixed_input",),
    "cutlass.utils.gemm": (),
    "cutlass.utils.gemm.sm100": ("cute.compat.epilogues",),
    "cutlass.utils.hopper_helpers": ("cute.utils.hopper_helpers",),
    "cutlass.utils.sm90": ("cute.utils.hopper_helpers",),
    **{f"cutlass.cute{name}": sources for name, sources in _CUTE.items()},
    **dict.fromkeys(
        ("cutlass.base_dsl", *(f"cutlass.base_dsl.{name}" for name in _BASE)),
        (*_DSL, "cute.compat.internals"),
    ),
    "cutlass.base_dsl.runtime": (),
    "cutlass.base_dsl.runtime.cuda": ("cute.compat.cuda", "cute.compat.cuda_errors"),
    "cutlass.experimental": (),
    "cutlass.experimental.cuda": _experimental("tensor_maps"),
    "cutlass.experimental.primitives": (
        "cute.compat.primitives",
        *_experimental("copies", "descriptors", "enums", "synchronization", "tcgen05"),
    ),
    "cutlass._mlir_helpers": (),
    "cutlass._mlir_helpers.arith": ("cute.compat.internals",),
    "cutlass._mlir_helpers.math": _CUTE[".math"],
    "cutlass._mlir": (),
    "cutlass._mlir.ir": ("cute.compat.ir", "mlir.ir"),
    "cutlass._mlir.extras": (),
    "cutlass._mlir.extras.types": ("mlir.extras.types",),
    "cutlass._mlir._mlir_libs": (),
    "cutlass._mlir._mlir_libs._cutlass_ir": (),
    "cutlass._mlir._mlir_libs._cutlass_ir._mlir": (),
    "cutlass._mlir._mlir_libs._cutlass_ir._mlir.ir": ("cute.compat.ir", "mlir.ir"),
    "cutlass._mlir.dialects": (),
    "cutlass._mlir.dialects.cute_nvgpu": ("cute.compat.cute_nvgpu",),
    **{f"cutlass._mlir.dialects.{name}": (f"mlir.dialects.{name}",) for name in _DIALECTS},
    "cutlass._mlir.dialects.llvm": ("cute.compat.llvm", "mlir.dialects.llvm"),
    "cutlass._mlir.dialects.nvvm": (
        "cute.compat.nvvm",
        *_experimental("nvvm", "tcgen05"),
        "mlir.dialects.nvvm",
    ),
}

_PARTS = {
    "cutlass.pipeline": ("helpers", "sm90", "sm100"),
    "cutlass.cute.arch": ("smem", "tmem", "clc", "mbar"),
    "cutlass.cute.nvgpu.tcgen05": ("copy", "helpers", "mma"),
    "cutlass.cute.nvgpu.warp": ("copy", "mma"),
    "cutlass.utils": (
        "dynamic_persistent_tile_scheduler",
        "tmem_allocator",
        "hardware_info",
        "layout",
        "smem_allocator",
        "static_persistent_tile_scheduler",
        "tensormap_manager",
    ),
    "cutlass.cute.nvgpu.warpgroup": ("helpers", "mma"),
}
"""Programs also import a package's names from these modules of it."""
MODULES |= {f"{name}.{part}": MODULES[name] for name, parts in _PARTS.items() for part in parts}

UNSUPPORTED = (
    r".*\.(experimental\.[\w.]+|base_dsl\.runtime\.[\w.]+|SM103\w+|make_umma_smem_desc"
    r"|Float8E4M3|Float8E4M3B11FNUZ|Float4E2M1FNx2|Int128|Uint128)"
)
"""Names that import as placeholders: what programs mention in annotations and tables, and
internals that they patch."""
