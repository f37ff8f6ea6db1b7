"""The time and memory that the CPU takes to run kernels. It needs no GPU.

    python benchmarks/executor.py [--runs 5]

Each row is a new process. Its time is the CPU time of all its threads, and is the median of the
runs after the first, which compiles. Its memory is how far a run raises the resident size above
that at its start, when the arrays are already in use. Every result is checked against NumPy.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import numpy as np

import cute
from cute.isa.nvidia.targets import CPU_MULTIPROCESSORS
from cute.kernels.thread_gemms import choose_variant, compile_variant
from cute.runtime.dlpack import describe

THREADS = 256


def gemm(size):
    """A thread-level GEMM: unless it is checked, a tile program runs as loops instead."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size)).astype(np.float16)
    c, exact = np.full_like(a, np.nan), a.astype(np.float64) @ b.astype(np.float64)
    variant = choose_variant("sm_90a", *(describe(each, "a matrix") for each in (a, b, c)))
    compiled = compile_variant(variant)
    return (
        lambda: compiled(a, b, c, CPU_MULTIPROCESSORS),
        lambda: np.linalg.norm(c - exact) < 4e-4 * np.linalg.norm(exact),
    )


@cute.kernel
def reverse_kernel(x, y):
    shared = cute.utils.SmemAllocator().allocate_tensor(x.element_type, THREADS)
    block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    shared[thread] = x[block, thread]
    cute.arch.sync_threads()
    y[block, thread] = shared[THREADS - 1 - thread]


@cute.jit
def reverse_rows(x, y):
    reverse_kernel(x, y).launch(grid=x.shape[0], block=THREADS)


def reverse(blocks):
    x, y = np.random.default_rng(0).standard_normal((2, blocks, THREADS), np.float32)
    return lambda: reverse_rows(x, y), lambda: np.array_equal(y, x[:, ::-1])


JOBS = {
    **{f"Hopper GEMM, {size}³": (gemm, size) for size in (512, 1024, 2048)},
    "Ampere GEMM, 511³": (gemm, 511),
    **{f"Reverse, {blocks:,} blocks": (reverse, blocks) for blocks in (1_000, 10_000, 100_000)},
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(job, runs):
    make, size = JOBS[job]
    work, is_right = make(size)
    work()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    resident, times = megabytes("VmRSS"), []
    for _ in range(runs):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    growth = megabytes("VmHWM") - resident
    if not is_right():
        raise SystemExit(f"{job}: the result is wrong")
    return median(times), growth


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--job", choices=JOBS, help="measure one job in this process")
    parser.add_argument("--checked", action="store_true", help="run that job with checks")
    options = parser.parse_args()
    if options.job:
        with cute.testing.checked() if options.checked else nullcontext():
            print(json.dumps(measure(options.job, options.runs)))
        return
    print("| Kernel | CPU seconds | MB | Checked: CPU seconds | MB |\n|---|---|---|---|---|")
    for job in JOBS:
        command = [sys.executable, __file__, "--job", job, "--runs", str(options.runs)]
        results = (json.loads(subprocess.check_output(command + x)) for x in ([], ["--checked"]))
        print(f"| {job} |", *(f"{seconds:.3f} | {size:.0f} |" for seconds, size in results))


if __name__ == "__main__":
    main()
