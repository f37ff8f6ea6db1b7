"""How each stage of a compile grows with a kernel's size, in CPU time and memory. It needs no GPU.

    python benchmarks/scaling.py [--case NAME] [--scales 1 3 10] [--runs 3] [--no-ptxas]

A cell is the least CPU seconds of the runs, and the megabytes by which the stage raised the peak
of a forked process. The last row of a case is its growth from the first scale to the last, over
the growth in operations: 1 is linear. A tile program has a second count, of the operations that
the tile passes give to the later stages. Assembly is PTX, or machine code for the CPU, and includes
the lowering. The memory of ptxas is its peak, which never reads below that of the Python process
that starts it.
"""

import argparse
import linecache
import os
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from unittest.mock import patch

import cute
from cute import tile
from cute.compiler.decorators import Call
from cute.compiler.options import Options
from cute.compiler.program import Program, Runner
from cute.dialects.ir.builder import current
from cute.dialects.ir.context import has_tiles
from cute.dialects.ir.settings import Settings
from cute.dialects.targets.nvidia import nvptx, ptxas
from cute.dialects.targets.stages import to_lowered
from cute.frontend.tracing import Trace
from cute.isa.nvidia.targets import DEFAULT
from cute.kernels import hopper_gemm
from cute.kernels.thread_gemms import Access, Variant, fake_operands
from cute.runtime import dlpack
from cute.tile.compiler import lower_tiles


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
        return compiler(hopper_gemm.hopper_gemm, *operands, 1, hopper_gemm.HopperConfig()).mlir


def defined(body):
    """A kernel whose source is `body`, so that rewriting is measured too."""
    source = "@cute.kernel\ndef kernel(x, n):\n" + "".join(f"    {line}\n" for line in body)
    linecache.cache["<kernel>"] = (len(source), None, source.splitlines(True), "<kernel>")
    exec(compile(source, "<kernel>", "exec"), names := {"cute": cute, "tile": tile})
    return names["kernel"]


def written_out(lines, launches=1):
    kernel = defined(["t = cute.arch.thread_idx()[0]", "v = x[t]", *lines, "x[t] = v"])

    @cute.jit
    def host(x, n):
        for _ in cute.range_constexpr(launches):
            kernel(x, n).launch(block=128)

    x = cute.runtime.make_fake_compact_tensor(cute.Int32, (cute.sym_int(),))
    return cute.compile[cute.GPUArch("sm_90a")](host, x, 1).mlir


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


def tiled(count, *lines):
    """A tile program that repeats `lines`, in which `t` is a tile of 64 x 64."""

    def build(scale):
        body = [line.format(k=k) for k in range(count * scale) for line in lines]
        kernel = defined(["t = tile.load(x, (0, 0), (64, 64))", *body, "tile.store(x, t, (0, 0))"])
        host = cute.jit(lambda x, n: kernel(tile.aligned(x), n).launch(block=128))
        x = cute.runtime.make_fake_compact_tensor(cute.Float32, (64, 1 << 16), stride_order=(1, 0))
        return Call(host, (x, 1), {}).trace(Options(DEFAULT)).mlir

    return build


_LOAD = "tile.load(x, (0, 64 * {k}), (64, 64))"
_HALVES = f"t.to(cute.Float16), {_LOAD}.to(cute.Float16)"
STAGES = ("Trace", "Tile passes", "Lowering", "Assembly", "ptxas")
ON_THE_CPU = "pointwise chain on the CPU"
CASES = {
    "Hopper GEMM": gemm,
    "straight code": repeating(300, "v = v * n + x[t + {k}]"),
    "variables": repeating(100, "v{k} = v + x[{k}]", "if v{k} > n: v = v{k} * 3"),
    "branches": repeating(100, "if v > x[{k}]: v = v * n", "else: x[t + {k}] = v"),
    "early exits": repeating(12, "if v == x[{k}]: return", "v = v * n + {k}"),
    "loops": repeating(30, "for i in range(n): v = v * 3 + x[i + {k}]"),
    "nesting": nested,
    "launches": lambda scale: written_out([], launches=30 * scale),
    "tile pointwise chain": tiled(10, "t = t * t + {k}.5"),
    "tile loads and stores": tiled(10, f"tile.store(x, t + {_LOAD}, (0, 64 * {{k}} + 64))"),
    "tile reductions": tiled(3, "t = t - t.max({k} % 2, keepdims=True)"),
    "tile GEMMs": tiled(3, f"t = tile.gemm({_HALVES}, t)"),
    "tile loops": tiled(3, f"for _ in range(n): t = t * 0.5 + {_LOAD}"),
    ON_THE_CPU: tiled(60, "t = t * t + {k}.5", "t = tile.maximum(t * 0.5, -t)"),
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
    return CASES[case](scale)


def for_the_cpu(text):
    program = Program(Trace(text, has_kernels=True), Options(DEFAULT))
    return program.host_object(Runner(dlpack.CPU, as_loops=True))


def operations_in(text):
    return sum(" loc(#" in line for line in text.splitlines())


def stages(case, scale, options):
    """The seconds and megabytes of each stage that the case has, and its count of operations."""
    costs = {}

    def stage(name, function, *arguments):
        outcomes = []
        for _ in range(options.runs):
            with ProcessPoolExecutor(1, get_context("fork")) as child:
                outcomes.append(child.submit(measured, partial(function, *arguments)).result())
        result, *costs[name] = min(outcomes, key=lambda outcome: outcome[1])
        return result

    text = stage("Trace", traced, case, scale)
    counts = dict.fromkeys(STAGES, operations_in(text))
    if case == ON_THE_CPU:
        stage("Assembly", for_the_cpu, text)
        return costs, counts
    if has_tiles(text):
        text = stage("Tile passes", lower_tiles, text, DEFAULT)
        counts |= dict.fromkeys(STAGES[2:], operations_in(text))
    stage("Lowering", to_lowered, text, DEFAULT)
    ptx = stage("Assembly", nvptx.to_ptx, text, DEFAULT)
    if not options.no_ptxas:
        stage("ptxas", ptxas.assemble, ptx, DEFAULT, Settings())
    return costs, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 3, 10])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-ptxas", action="store_true")
    options = parser.parse_args()
    os.environ["CUTE_CACHE_MB"] = "0"
    small = tiled(1)(1)  # What loads on first use is then loaded.
    assert nvptx.to_ptx(lower_tiles(small, DEFAULT), DEFAULT) and for_the_cpu(small)
    print(f"| Case | Operations | {' | '.join(STAGES)} |\n{'|---' * (len(STAGES) + 2)}|")

    def show(label, count, cells):
        print(f"| {label} | {count} | {' | '.join(cells.get(x, '') for x in STAGES)} |", flush=True)

    for case in options.case or CASES:
        rows = []
        for scale in options.scales:
            costs, counts = stages(case, scale, options)
            cells = {name: f"{cost[0]:.2f} s, {cost[1]:.0f} MB" for name, cost in costs.items()}
            show(f"{case} x{scale}", ", ".join(map(str, dict.fromkeys(counts.values()))), cells)
            rows.append({name: cost[0] / counts[name] for name, cost in costs.items()})
        show("growth in time", "", {x: f"{rows[-1][x] / rows[0][x]:.1f}" for x in rows[0]})


if __name__ == "__main__":
    main()
