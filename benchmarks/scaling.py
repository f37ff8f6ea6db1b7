"""How each stage of a compile grows with a kernel's size, in CPU time and memory. It needs no GPU.

    python benchmarks/scaling.py [--case NAME] [--scales 1 3 10] [--runs 3]

A cell is the least CPU seconds of the runs, and the megabytes by which the stage raised the peak
of a forked process. The last row of a case is its growth from the first scale to the last, over
the growth in operations: 1 is linear. PTX includes the lowering. The memory of
ptxas is its peak, which never reads below that of the Python process that starts it.
"""

import argparse
import linecache
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from unittest.mock import patch

import cute
from cute.dialects.ir.builder import current
from cute.dialects.ir.settings import Settings
from cute.dialects.targets.nvidia import nvptx, ptxas
from cute.dialects.targets.stages import to_lowered
from cute.isa.nvidia.targets import DEFAULT
from cute.kernels import hopper_gemm
from cute.kernels.thread_gemms import Access, Variant, fake_operands


def gemm(scale):
    """One kernel that holds the whole GEMM `scale` times."""
    once = cute.jit(hopper_gemm.hopper_gemm_kernel.__wrapped__)

    @cute.kernel
    def repeated(*arguments):
        for _ in cute.range_constexpr(scale):
            current().scope.function.shared_bytes = 0  # Each copy reuses the same memory.
            once(*arguments)

    accesses = (Access(1, 8), Access(0, 8), Access(1, 8))
    operands = fake_operands(Variant("sm_90a", cute.BFloat16, True, accesses))
    with patch.object(hopper_gemm, "hopper_gemm_kernel", repeated):
        compiler = cute.compile[cute.GPUArch("sm_90a")]
        return compiler(hopper_gemm.hopper_gemm, *operands, 1, hopper_gemm.HopperConfig())


def written_out(lines, launches=1):
    """A kernel whose source holds `lines`, so that rewriting is measured too."""
    body = ["t = cute.arch.thread_idx()[0]", "v = x[t]", *lines, "x[t] = v"]
    source = "@cute.kernel\ndef kernel(x, n):\n" + "".join(f"    {line}\n" for line in body)
    linecache.cache["<kernel>"] = (len(source), None, source.splitlines(True), "<kernel>")
    exec(compile(source, "<kernel>", "exec"), names := {"cute": cute})

    @cute.jit
    def host(x, n):
        for _ in cute.range_constexpr(launches):
            names["kernel"](x, n).launch(block=128)

    x = cute.runtime.make_fake_compact_tensor(cute.Int32, (cute.sym_int(),))
    return cute.compile[cute.GPUArch("sm_90a")](host, x, 1)


def repeating(count, *lines):
    def build(scale):
        return written_out([line.format(k=k) for k in range(count * scale) for line in lines])

    return build


def nested(scale):
    """Alternating loops and branches. Python allows 20 loops in one function."""
    headers = ["for _ in range(x[{k}]):", "if v != {k}:", "if v % 7 != n + {k}:", "if v > n:"]
    lines = []
    for k in range(6 * scale):
        lines += [" " * k + headers[k % 4].format(k=k), " " * (k + 1) + f"v = v * n + x[t + {k}]"]
    return written_out(lines)


CASES = {
    "Hopper GEMM": gemm,
    "straight code": repeating(300, "v = v * n + x[t + {k}]"),
    "variables": repeating(100, "v{k} = v + x[{k}]", "if v{k} > n: v = v{k} * 3"),
    "branches": repeating(100, "if v > x[{k}]: v = v * n", "else: x[t + {k}] = v"),
    "early exits": repeating(12, "if v == x[{k}]: return", "v = v * n + {k}"),
    "loops": repeating(30, "for i in range(n): v = v * 3 + x[i + {k}]"),
    "nesting": nested,
    "launches": lambda scale: written_out([], launches=30 * scale),
}


def usage():
    mine, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    seconds = sum(each.ru_utime + each.ru_stime for each in (mine, children))
    return seconds, mine.ru_maxrss / 1024, children.ru_maxrss / 1024


def measured(work):
    before = usage()
    result = work()
    seconds, mine, children = (now - then for now, then in zip(usage(), before, strict=True))
    return result, seconds, mine + children


def traced(case, scale):
    return CASES[case](scale).mlir


def stages(case, scale, runs):
    """The count of operations, and each stage's seconds and megabytes."""
    costs = []

    def stage(function, *arguments):
        outcomes = []
        for _ in range(runs):
            with ProcessPoolExecutor(1, get_context("fork")) as child:
                outcomes.append(child.submit(measured, partial(function, *arguments)).result())
        result, *cost = min(outcomes, key=lambda outcome: outcome[1])
        costs.append(cost)
        return result

    text = stage(traced, case, scale)
    stage(to_lowered, text, DEFAULT)
    stage(ptxas.assemble, stage(nvptx.to_ptx, text, DEFAULT), DEFAULT, Settings())
    return sum(" loc(#" in line for line in text.splitlines()), costs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 3, 10])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    assert written_out([]).ptx  # What loads on first use is then loaded.
    print("| Case | Operations | Trace | Lowering | PTX | ptxas |\n" + "|---" * 6 + "|")
    for case in options.case or CASES:
        rows = []
        for scale in options.scales:
            rows.append(row := stages(case, scale, options.runs))
            cells = " | ".join(f"{seconds:.2f} s, {memory:.0f} MB" for seconds, memory in row[1])
            print(f"| {case} x{scale} | {row[0]} | {cells} |", flush=True)
        (small, first), (large, last) = rows[0], rows[-1]
        growth = (f"{b[0] / a[0] * small / large:.1f}" for a, b in zip(first, last, strict=True))
        print(f"| growth in time | | {' | '.join(growth)} |")


if __name__ == "__main__":
    main()
