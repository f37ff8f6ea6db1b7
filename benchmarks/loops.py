"""Tile programs on the CPU beside eager PyTorch and `torch.compile`, on random data.

    python benchmarks/loops.py [--threads N] [--rounds 9] [--only TEXT] [--no-compile] [--cpu-time]

All have as many threads, and each returns a new tensor from PyTorch's allocator. The C library is
told to keep freed memory, so that nobody is timed on page faults. They alternate, with a pause in
which the last one's threads go to sleep. A round keeps the median of its calls; the table gives the
median of the rounds. The ratio is the faster peer's time over ours. Each result is checked against
float64. `torch.compile` is left out where it would call the same library as eager PyTorch does.

To switch AVX-512 off for both sides, set CUTE_CPU_CAPABILITY=avx2, ATEN_CPU_CAPABILITY=avx2,
MKL_ENABLE_INSTRUCTIONS=AVX2 and ONEDNN_MAX_CPU_ISA=AVX2.
"""

import argparse
import ctypes
import json
import os
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import torch
from torch.nn import functional

import cute
from cute import kernels, tile

SHAPES = (4096, 4096), (301, 1109)
SECONDS_PER_ROUND, PAUSE, SHORT = 0.1, 0.05, 30e-6
TOLERANCES = {torch.float32: 1e-6, torch.bfloat16: 4e-3, torch.int8: 1e-15}
_MMAP_MAX, _TRIM_THRESHOLD = -4, -1
WIDTH, SIDE, DEPTH = 1024, 256, 1024


@cute.kernel
def bias_gelu_kernel(x, bias, y):
    row = cute.arch.block_idx()[0]
    for column in range(0, x.shape[1], WIDTH):
        z = tile.load(x, (row, column), WIDTH) + tile.load(bias, column, WIDTH)
        tile.store(y, z * (0.5 + 0.5 * cute.erf(z * 0.5**0.5)), (row, column))


@cute.jit
def bias_gelu_into(x, bias, y):
    bias_gelu_kernel(x, bias, y).launch(grid=x.shape[0], block=128)


def bias_gelu(x, bias):
    bias_gelu_into(x, bias, y := torch.empty_like(x))
    return y


@cute.kernel
def int8_gemm_kernel(a, b, c):
    row, column = (each * SIDE for each in cute.arch.block_idx()[:2])
    acc = tile.zeros((SIDE, SIDE), cute.Int32)
    for k in range(0, a.shape[1], DEPTH):
        left, right = (
            tile.load(a, (row, k), (SIDE, DEPTH)),
            tile.load(b, (k, column), (DEPTH, SIDE)),
        )
        acc = tile.gemm(left, right, acc)
    tile.store(c, acc, (row, column))


@cute.jit
def int8_gemm_into(a, b, c):
    int8_gemm_kernel(a, b, c).launch(grid=cute.ceil_div(c.shape, (SIDE, SIDE)), block=128)


def int8_gemm(a, b):
    int8_gemm_into(a, b, c := a.new_empty((len(a), b.shape[1]), dtype=torch.int32))
    return c


def int_mm(a, b):
    return torch._int_mm(a, b) if a.dtype is torch.int8 else a @ b


SUMMED = 1 << 16
# Ours, PyTorch's, and how many vectors they take after the matrix.
ROW_CASES = {
    "softmax": (kernels.softmax, lambda x: torch.softmax(x, -1), 0),
    "layernorm": (kernels.layernorm, lambda x, w, b: functional.layer_norm(x, w.shape, w, b), 2),
    "bias + GELU": (bias_gelu, lambda x, bias: functional.gelu(x + bias), 1),
    "transpose": (kernels.transpose, lambda x: x.T.contiguous(), 0),
}


def cases():
    for shape in SHAPES:
        for name, (ours, peer, vectors) in ROW_CASES.items():
            yield name, ours, peer, [shape, *[shape[1:]] * vectors], torch.float32
    for name, (ours, peer, vectors) in [*ROW_CASES.items()][:2]:
        yield f"{name}, one row", ours, peer, [(1, 1003), *[(1003,)] * vectors], torch.float32
    squares, attention = [(1024, 1024)] * 2, functional.scaled_dot_product_attention
    yield "gemm, float32", kernels.gemm, torch.mm, squares, torch.float32
    yield "gemm, bfloat16", kernels.gemm, torch.mm, squares, torch.bfloat16
    yield "a tile GEMM, int8", int8_gemm, int_mm, squares, torch.int8
    yield (
        "attention, bfloat16",
        kernels.attention,
        attention,
        [(1, 4, 1024, 64)] * 3,
        torch.bfloat16,
    )
    causal = partial(kernels.attention, causal=True), partial(attention, is_causal=True)
    yield "causal attention, bfloat16", *causal, [(1, 4, 1024, 128)] * 3, torch.bfloat16


def time_round(clock, call):
    time.sleep(PAUSE)
    call()
    start = clock()
    call()
    count = 1 if clock() - start > SHORT else 20  # Reading the clock takes up to a microsecond.
    spans, end = [], clock() + SECONDS_PER_ROUND
    while (start := clock()) < end or len(spans) < 3:
        for _ in range(count):
            call()
        spans.append((clock() - start) / count)
    return median(spans)


def measure(name, ours, peer, shapes, dtype, options):
    arguments = [(torch.randn(x) * (30 if dtype is torch.int8 else 1)).to(dtype) for x in shapes]
    exact = peer(*(each.double() for each in arguments))
    if not (error := float((ours(*arguments) - exact).norm() / exact.norm())) < TOLERANCES[dtype]:
        raise SystemExit(f"{name}: the relative error is {error}")
    compiles = name in ROW_CASES and not options.no_compile
    contenders = [ours, peer, *([torch.compile(peer, dynamic=False)] if compiles else [])]
    calls = [partial(each, *arguments) for each in contenders]
    clock = time.thread_time if options.cpu_time else time.perf_counter
    times = [[time_round(clock, each) for each in calls] for _ in range(options.rounds + 1)][1:]
    ratios = [min(peers) / own for own, *peers in times]
    spans = [median(each) * 1e6 for each in zip(*times, strict=True)]
    cells = " | ".join([*(f"{each:,.{int(each < 100)}f}" for each in spans), ""][:3])
    print(
        f"| {name} | {' x '.join(map(str, shapes[0]))} | {cells} | {median(ratios):.2f} "
        f"| {min(ratios):.2f} to {max(ratios):.2f} | {error:.1e} |",
        flush=True,
    )
    return {"case": name, "shape": shapes[0], "microseconds": spans, "ratio": median(ratios)}


@cute.kernel
def sum_kernel(x, sums):
    block = cute.arch.block_idx()[0]
    tile.store(sums, tile.load(x, block * SUMMED, SUMMED).sum(keepdims=True), block)


@cute.jit
def long_sum(x, sums, total):
    sum_kernel(x, sums).launch(grid=cute.size(sums), block=128)
    sum_kernel(sums, total).launch(block=128)


def print_sum_error(size=10**8):
    x, total = np.random.default_rng(0).random(size, np.float32), np.empty(1, np.float32)
    long_sum(x, np.empty(cute.ceil_div(size, SUMMED), np.float32), total)
    ours, theirs = (abs(each / x.sum(dtype=np.float64) - 1) for each in (total[0], x.sum()))
    print(f"\nA sum of {size:,} values is off by {ours:.1e}, and NumPy's by {theirs:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine: one thread, by its CPU time"
    )
    options = parser.parse_args()
    options.threads = 1 if options.cpu_time else options.threads
    torch.set_num_threads(options.threads)
    cute.runtime.set_num_threads(options.threads)
    for setting, value in {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}.items():
        ctypes.CDLL(None).mallopt(setting, value)
    vectors = torch.backends.cpu.get_cpu_capability()
    print(f"{options.threads} threads, {vectors}, torch {torch.__version__}\n")
    print("| Kernel | Shape | µs | Eager | `torch.compile` | Ratio | Range | Error |")
    print("|---" * 8 + "|")
    rows = [measure(*case, options) for case in cases() if options.only in case[0]]
    if ratios := [row["ratio"] for row in rows if row["case"] in ROW_CASES]:
        mean = geometric_mean(ratios)
        print(f"\nRow kernels: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")
    if options.only in "sum":
        print_sum_error()
    if options.json:
        options.json.write_text(json.dumps({"threads": options.threads, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
