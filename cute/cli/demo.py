"""`cute demo`: the GEMM's layouts, its CUBIN, and a checked run on a GPU or else on the CPU."""

from __future__ import annotations

import re
import time
from argparse import Namespace
from typing import Any

import numpy as np

import cute
from cute.isa.nvidia.targets import CPU_MULTIPROCESSORS, DEFAULT
from cute.isa.target import Feature
from cute.kernels.ampere_gemm import ampere_gemm
from cute.kernels.gemm_operands import staged_layout
from cute.kernels.hopper_gemm import MMA_ROWS, HopperConfig, hopper_gemm
from cute.nvgpu import warpgroup
from cute.runtime import buffer, driver

SIZE = 4096
CPU_SHAPE = (500, 520, 504)
CHECKED_ROWS = slice(None, None, 61)
TIMED_CALLS = 50
TOLERANCE = 1e-3


def _show_layouts(config: HopperConfig) -> None:
    tile_m, tile_n, tile_k = config.tile
    a = cute.runtime.make_fake_compact_tensor(cute.Float16, (SIZE, SIZE), stride_order=(1, 0))
    mma = cute.make_mma_atom(
        warpgroup.MmaF16BF16Op(cute.Float16, cute.Float32, (MMA_ROWS, tile_n, 16))
    )
    layouts = {
        "A in global memory": a.layout,
        f"A in tiles of {tile_m}x{tile_k}": cute.zipped_divide(a.layout, (tile_m, tile_k)),
        f"{config.stages} stages in shared memory": staged_layout(
            a, (tile_m, tile_k), config.stages
        ),
        "wgmma's (thread, value) -> C": mma.tv_layout_C,
    }
    print(f"The Hopper GEMM's layouts, for {SIZE} x {SIZE} matrices of float16")
    for name, layout in layouts.items():
        print(f"  {name:30}{layout}")


@cute.jit
def matmul(a: cute.Pointer, b: cute.Pointer, c: cute.Pointer, multiprocessors: cute.Int32) -> None:
    matrices = [
        cute.make_tensor(each, cute.make_ordered_layout((SIZE, SIZE), (1, 0))) for each in (a, b, c)
    ]
    if cute.arch.target().has(Feature.WGMMA):
        hopper_gemm(*matrices, multiprocessors, HopperConfig())
    else:
        ampere_gemm(*matrices, multiprocessors)


def _pointer(address: int) -> Any:
    return cute.runtime.make_ptr(cute.Float16, address, assumed_align=16)


def _compile(arch: str) -> cute.CompiledFunction:
    start = time.perf_counter()
    compiled = cute.compile[cute.GPUArch(arch)](matmul, *[_pointer(0)] * 3, 1)
    cubin, seconds = compiled.cubin, time.perf_counter() - start
    usage = ", ".join(re.findall(r"\d+ registers|\d+ bytes spill stores", compiled.ptxas_report))
    print(f"\nCompiled for {arch} in {seconds:.2f} s")
    for name, text in {"cute dialect": compiled.mlir, "PTX": compiled.ptx}.items():
        print(f"  {name:30}{len(text.splitlines()):,} lines")
    print(f"  {'CUBIN':30}{len(cubin):,} bytes; {usage}")
    return compiled


def _check(a: Any, b: Any, c: Any, rows: slice) -> None:
    exact = a[rows].astype(np.float64) @ b.astype(np.float64)
    error = np.linalg.norm(c[rows] - exact) / np.linalg.norm(exact)
    if not error < TOLERANCE or np.isnan(c).any():
        raise cute.RunTimeCheckError(
            f"the result is wrong: its relative error is {error:.1e}", fix="report this as a bug."
        )
    print(f"  {'relative error':30}{error:.1e}, in {len(exact)} rows against NumPy's float64")


def _run_on_the_cpu() -> None:
    m, n, k = CPU_SHAPE
    print(f"\nWith no GPU, the CPU acts as one with {CPU_MULTIPROCESSORS} multiprocessors")
    print(f"  {'M, N, K':30}{m}, {n}, {k}", flush=True)
    random = np.random.default_rng()
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n)))
    with cute.testing.checked():
        c = cute.kernels.gemm(a, b)
    print(f"  {'races and stray accesses':30}none")
    _check(a, b, c, slice(None))


def _check_and_time(compiled: cute.CompiledFunction, gpu: driver.Device) -> None:
    a, b = np.random.default_rng().standard_normal((2, SIZE, SIZE), np.float32).astype(np.float16)
    c = np.full_like(a, np.nan)
    with driver.using_device(0):
        pointers = [_pointer(buffer.upload(matrix)) for matrix in (a, b, c)]
        for calls in (5, TIMED_CALLS):  # The first few load the kernel, and wake the GPU.
            start = time.perf_counter()
            for _ in range(calls):
                compiled(*pointers, gpu.multiprocessors)
            driver.synchronize()
        seconds = (time.perf_counter() - start) / TIMED_CALLS
        buffer.download(pointers[2].address, c)
    print(f"\nRan on {gpu.name}")
    _check(a, b, c, CHECKED_ROWS)
    print(f"  {'time':30}{seconds * 1e3:.3f} ms, {2 * SIZE**3 / seconds / 1e12:.0f} TFLOP/s")


def run(options: Namespace) -> None:
    _show_layouts(HopperConfig())
    if driver.has_gpu():
        _check_and_time(_compile(cute.utils.HardwareInfo().get_arch()), driver.device(0))
    else:
        _compile(DEFAULT.name)
        _run_on_the_cpu()
