"""The CPU time of cold compiles to CUBIN, and of importing the algebra. It needs no GPU.

    python benchmarks/compile_time.py [--runs 7] [--beside CHECKOUT] [--examples FOLDER] [--gpu]

Each run is a new process. A compile includes ptxas and whatever the compile itself imports. With
--beside, another checkout of this project takes turns with this one, and both compile its examples.
FOLDER is examples/python/CuTeDSL in your own checkout of CUTLASS.
"""

import argparse
import os
import resource
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

ROOT = Path(__file__).resolve().parents[1]


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def algebra(options):
    def work():
        import cute

        return cute.composition(
            cute.make_layout((6, 2), stride=(8, 2)), cute.make_layout((4, 3), stride=(3, 1))
        )

    return work


def vector_add(options):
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


def gemm(arch, options):
    import cute
    from cute.kernels.thread_gemms import Access, Variant, compile_variant

    accesses = (Access(1, 8), Access(0, 8), Access(1, 8))
    return lambda: compile_variant(Variant(arch, cute.BFloat16, arch == "sm_90a", accesses)).cubin


def tile_example(file, name, rank, tensors, constants, options):
    import cute

    function = runpy.run_path(str((options.beside or ROOT) / "examples" / file))[name]
    shape = tuple(cute.sym_int() for _ in range(rank))
    strides = (*(cute.sym_int64() for _ in range(rank - 1)), 1)
    arguments = [cute.runtime.make_fake_tensor(cute.BFloat16, shape, strides)] * tensors
    return lambda: cute.compile[cute.GPUArch("sm_90a")](function, *arguments, *constants).cubin


def on_the_cpu(name, options):
    """A first call, on small float32 tensors. Another kernel has loaded the pool of threads."""
    import torch
    from loops import ROW_CASES

    from cute import kernels

    kernels.argmax(torch.zeros(1, 8))
    function, _, vectors = ROW_CASES.get(name, (kernels.gemm, None, 0))
    shapes = [(4, 4096), *[(4096,)] * vectors] if name in ROW_CASES else [(256, 256)] * 2
    return lambda: function(*map(torch.randn, shapes)).numel()


GPU_JOBS = {
    "Vector add": vector_add,
    "Hopper GEMM": partial(gemm, "sm_90a"),
    "Ampere GEMM": partial(gemm, "sm_80"),
    "Tile GEMM": partial(tile_example, "13_tile_gemm.py", "matmul", 2, 3, ()),
    "Tile attention": partial(tile_example, "14_tile_attention.py", "attention", 4, 4, (128,)),
}
CUTLASS_JOBS = ("fmha", "flash_attention_v2")
OTHER_JOBS = {
    "`import cute` and a composition": algebra,
    **{
        f"For the CPU: {name}": partial(on_the_cpu, name)
        for name in ("softmax", "layernorm", "bias + GELU", "transpose", "gemm")
    },
}


def measure(job, tree, options):
    """The CPU seconds of one job in a new process, which imports `cute` from `tree`."""
    if job in CUTLASS_JOBS:
        command = [ROOT / "benchmarks/compat.py", options.examples]
    else:
        command = [__file__, *(["--beside", options.beside] if options.beside else [])]
    paths = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"CUTE_CACHE_MB": "0", "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, *command, "--job", job], env=environment)
    return float(output.split()[-1])


def main():
    jobs = GPU_JOBS | OTHER_JOBS
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--jobs", type=int, default=1, help="how many processes run at once")
    parser.add_argument("--beside", type=lambda text: Path(text).resolve())
    parser.add_argument("--examples", type=Path, help="also compile two of CUTLASS's examples")
    parser.add_argument("--gpu", action="store_true", help="only the compiles for a GPU")
    parser.add_argument("--job", choices=jobs, help="time one job in this process")
    options = parser.parse_args()
    if options.job:
        work = jobs[options.job](options)
        start = cpu_seconds()
        assert work()
        print(cpu_seconds() - start)
        return
    trees, speedups = [ROOT, *filter(None, [options.beside])], []
    for_gpu = [*GPU_JOBS, *(CUTLASS_JOBS if options.examples else ())]
    columns = ["Job", "CPU seconds", "Slowest run", *["Beside", "Speed-up"] * (len(trees) - 1)]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    pool = ThreadPoolExecutor(options.jobs)
    pending = {
        job: [[pool.submit(measure, job, x, options) for x in trees] for _ in range(options.runs)]
        for job in (for_gpu if options.gpu else [*for_gpu, *OTHER_JOBS])
    }
    for job, runs in pending.items():
        own, *others = zip(*([each.result() for each in run] for run in runs), strict=True)
        row = f"| {job} | {min(own):.3f} | {max(own):.3f} |"
        for other in others:
            speedups += [min(other) / min(own)] * (job in for_gpu)
            row += f" {min(other):.3f} | {min(other) / min(own):.2f} |"
        print(row, flush=True)
    if speedups:
        print(f"\nThe geometric mean of the GPU's speed-ups is {geometric_mean(speedups):.2f}.")


if __name__ == "__main__":
    main()
