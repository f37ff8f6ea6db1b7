"""The CPU time of cold compiles to CUBIN, and of importing the algebra. It needs no GPU.

    python benchmarks/compile_time.py [--runs 7]

Each run is a new process. A compile is timed after its imports, and includes ptxas.
"""

import argparse
import os
import resource
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

COLD = os.environ | {"CUTE_CACHE_MB": "0"}


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def algebra():
    def work():
        import cute

        return cute.composition(
            cute.make_layout((6, 2), stride=(8, 2)), cute.make_layout((4, 3), stride=(3, 1))
        )

    return work


def vector_add():
    import cute

    @cute.kernel
    def add(a, b, c):
        i = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
        if i < cute.size(c):
            c[i] = a[i] + b[i]

    @cute.jit
    def host(a, b, c):
        add(a, b, c).launch(grid=cute.ceil_div(cute.size(c), 256), block=256)

    x = cute.runtime.make_fake_compact_tensor(cute.Float32, (cute.sym_int(),))
    return lambda: cute.compile[cute.GPUArch("sm_90a")](host, x, x, x).cubin


def gemm(arch):
    import cute
    from cute.kernels.thread_gemms import Access, Variant, compile_variant

    accesses = (Access(1, 8), Access(0, 8), Access(1, 8))
    return lambda: compile_variant(Variant(arch, cute.BFloat16, arch == "sm_90a", accesses)).cubin


def tile_gemm():
    import cute
    import cute.tile.compiler

    example = Path(__file__).resolve().parents[1] / "examples/13_tile_gemm.py"
    matmul = runpy.run_path(str(example))["matmul"]
    shape, strides = (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), 1)
    x = cute.runtime.make_fake_tensor(cute.BFloat16, shape, strides)
    return lambda: cute.compile[cute.GPUArch("sm_90a")](matmul, x, x, x).cubin


def on_the_cpu(name):
    """A first call, on small float32 tensors. Another kernel has loaded the pool of threads."""
    import torch
    from loops import ROW_CASES

    from cute import kernels

    kernels.argmax(torch.zeros(1, 8))
    function, _, vectors = ROW_CASES.get(name, (kernels.gemm, None, 0))
    shapes = [(4, 4096), *[(4096,)] * vectors] if name in ROW_CASES else [(256, 256)] * 2
    return lambda: function(*map(torch.randn, shapes)).numel()


JOBS = {
    "`import cute` and a composition": algebra,
    "Vector add": vector_add,
    "Hopper GEMM": lambda: gemm("sm_90a"),
    "Ampere GEMM": lambda: gemm("sm_80"),
    "Tile GEMM": tile_gemm,
    **{
        f"For the CPU: {name}": partial(on_the_cpu, name)
        for name in ("softmax", "layernorm", "bias + GELU", "transpose", "gemm")
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--job", choices=JOBS, help="time one job in this process")
    options = parser.parse_args()
    if options.job:
        work = JOBS[options.job]()
        start = cpu_seconds()
        assert work()
        print(cpu_seconds() - start)
        return
    print("| Job | CPU seconds | Range |\n|---|---|---|")
    for job in JOBS:
        command = [sys.executable, __file__, "--job", job]
        times = [float(subprocess.check_output(command, env=COLD)) for _ in range(options.runs)]
        print(f"| {job} | {median(times):.3f} | {min(times):.3f} to {max(times):.3f} |")


if __name__ == "__main__":
    main()
