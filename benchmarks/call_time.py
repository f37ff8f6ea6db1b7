"""The host's time for one call beside `torch.add(out=)`, and for a first call that is cached.

    python benchmarks/call_time.py [--rounds 101]

The kernels are tiny, so the GPU keeps up. The calls alternate, in rounds of 300; the table gives
the median round, and the quartiles of its ratio to `torch.add` in the same round. Results are
checked.
"""

import argparse
import subprocess
import sys
import time
from statistics import median, quantiles

import torch

import cute
from cute.kernels import gemm

CALLS = 300


@cute.kernel
def add_kernel(a, b, c):
    i = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
    if i < cute.size(c):
        c[i] = a[i] + b[i]


@cute.jit
def add(a, b, c):
    add_kernel(a, b, c).launch(grid=cute.ceil_div(cute.size(c), 256), block=256)


def microseconds(function, *arguments, **keywords):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        function(*arguments, **keywords)
    return (time.perf_counter() - start) / CALLS * 1e6


def seconds(work):
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--first", action="store_true", help="time this process's first calls")
    options = parser.parse_args()
    a, b, *sums = torch.randn(6, 1024, device="cuda")
    x, y, z = torch.randn(3, 64, 64, device="cuda", dtype=torch.bfloat16)
    if options.first:
        print(f"| `cute.kernels.gemm` | {seconds(lambda: gemm(x, y, out=z)) * 1e3:.0f} |")
        traced = []
        tracing = seconds(lambda: traced.append(cute.compile(add, a, b, a)))
        print(f"| vector add: its trace | {tracing * 1e3:.0f} |")
        print(f"| vector add: its first call | {seconds(lambda: traced[0](a, b, a)) * 1e3:.0f} |")
        return
    compiled = cute.compile(add, a, b, sums[0])
    contenders = {
        "`torch.add(out=)`": lambda: microseconds(torch.add, a, b, out=sums[0]),
        "`compiled.tvm_ffi`": lambda: microseconds(compiled.tvm_ffi, a, b, sums[1]),
        "`compiled`": lambda: microseconds(compiled, a, b, sums[2]),
        "a jit function": lambda: microseconds(add, a, b, sums[3]),
        "`cute.kernels.gemm(out=)`": lambda: microseconds(gemm, x, y, out=z),
    }
    rounds = [
        [contender() for contender in contenders.values()] for _ in range(options.rounds + 1)
    ][1:]
    is_close = torch.allclose(z.float(), x.float() @ y.float(), rtol=1e-2, atol=1e-2)
    if not is_close or not all(torch.equal(each, a + b) for each in sums):
        raise SystemExit("a result is wrong")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Call | µs | Ratio | Quartiles |\n|---|---|---|---|")
    for index, name in enumerate(contenders):
        ratios = [each[index] / each[0] for each in rounds]
        taken, spread = (
            median(each[index] for each in rounds),
            f"{quantiles(ratios)[0]:.2f} to {quantiles(ratios)[2]:.2f}",
        )
        print(f"| {name} | {taken:.1f} | {median(ratios):.2f} | {spread} |")
    print("\n| First call in a second process | ms |\n|---|---|", flush=True)
    subprocess.run([sys.executable, __file__, "--first"], check=True)


if __name__ == "__main__":
    main()
