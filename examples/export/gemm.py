"""The GEMMs to export: ``cute export gemm.py:for_gpu --name gemm``, or ``gemm.py:for_cpu``."""

import numpy as np

import cute
from cute.kernels.ampere_gemm import ampere_gemm
from cute.kernels.hopper_gemm import HopperConfig, hopper_gemm
from cute.runtime import from_dlpack, make_fake_compact_tensor


def for_gpu():
    """c = a @ b for row-major float16 matrices of any size whose rows are multiples of 16 bytes."""
    m, n, k = cute.sym_int(), cute.sym_int(divisibility=8), cute.sym_int(divisibility=8)
    a, b, c = (
        make_fake_compact_tensor(cute.Float16, shape, stride_order=(1, 0), assumed_align=16)
        for shape in ((m, k), (k, n), (m, n))
    )
    return [
        cute.compile[cute.GPUArch("sm_80")](ampere_gemm, a, b, c, 1),
        cute.compile[cute.GPUArch("sm_90a")](hopper_gemm, a, b, c, 1, HopperConfig()),
    ]


def for_cpu():
    """The same signature. Arrays on the CPU, and no architecture, make it CPU code."""
    a, b, c = (
        from_dlpack(np.empty((8, 8), np.float16), assumed_align=16)
        .mark_compact_shape_dynamic(0)
        .mark_compact_shape_dynamic(1, divisibility=8)
        for _ in range(3)
    )
    return cute.compile(hopper_gemm, a, b, c, 1, HopperConfig())
