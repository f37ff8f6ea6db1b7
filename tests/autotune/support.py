from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cute

THREADS = ThreadPoolExecutor(2)


@cute.kernel
def double_kernel(x, y, threads: cute.Constexpr, how: cute.Constexpr):
    i = cute.arch.block_idx()[0] * threads + cute.arch.thread_idx()[0]
    if how == "hoards":
        cute.utils.SmemAllocator().allocate_array(cute.Float32, 100_000)
    if how == "misspells":
        y[i] = no_such_name  # noqa: F821
    if how == "misindexes":
        y[i, i] = 0
    if how == "strays" and i == 0:
        y[cute.size(y)] = x[0]
    if how != "idles" and i < (cute.size(x) // 2 if how == "skips" else cute.size(x)):
        if how == "adds":
            y[i] += x[i] * 2
        else:
            y[i] = x[i] * (3 if how == "errs" else 2)


@cute.jit
def double(x, y, threads: cute.Constexpr = 32, how: cute.Constexpr = "works"):
    assert threads % 32 == 0, "whole warps"
    grid = cute.ceil_div(cute.size(x), threads)
    for _ in range(200 if how == "dawdles" else 1):
        double_kernel(x, y, threads, how).launch(grid=grid, block=threads)


def twice(x, y):
    return x * 2


def tuned(*hows, reference=twice, executor=THREADS, **options):
    return cute.autotune({"how": hows}, reference=reference, executor=executor, **options)(double)


def arrays(size=100, dtype=np.float32):
    return np.arange(1, size + 1).astype(dtype), np.zeros(size, dtype)


def verdicts(report):
    return [trial.dropped for trial in report.trials]
