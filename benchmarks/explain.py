"""What `explain` predicts for 16 access patterns, beside what a GPU counts and how long it takes.

    python benchmarks/explain.py [--json FILE] [--seconds 19]

Each kernel is one block that repeats one access. It runs for two numbers of iterations, and every
figure is the difference over that of the requests, so that setting up counts for nothing. Counters
come from Nsight Compute (`ncu`), and cycles from the multiprocessor's clock: shared memory serves
one wavefront in a cycle. With no GPU it prints only the predictions. It fails if any is wrong.
"""

import argparse
import csv
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cute
from cute import Int32, Layout, arch
from cute.nvgpu import warp
from cute.runtime import driver, make_ptr

THREADS, UNROLLED, ITERATIONS, REPEATS = 1024, 8, (16, 48), 9
REQUESTS = THREADS // 32 * UNROLLED * (ITERATIONS[1] - ITERATIONS[0])
WORDS = 2048
CYCLE_TOLERANCE = 0.1


class Pattern(NamedTuple):
    """`layout` gives each lane's offset from `start`, both in units of `width` bytes."""

    name: str
    instruction: str
    width: int
    layout: object
    start: int = 0


def swizzled(bits, layout):
    return cute.make_composed_layout(cute.make_swizzle(bits, 0, bits), 0, layout)


PATTERNS = [
    Pattern("every other word", "ld.shared", 4, Layout(32, 2)),
    Pattern("a column of 32 x 32", "ld.shared", 4, Layout(32, 32)),
    Pattern("that column, rows padded to 33", "ld.shared", 4, Layout(32, 33)),
    Pattern("that column, swizzled", "ld.shared", 4, swizzled(5, Layout(32, 32))),
    Pattern("4 words of a bank, each to 8 lanes", "ld.shared", 4, Layout((8, 4), (0, 32))),
    Pattern("every other vector", "ld.shared", 8, Layout(32, 2)),
    Pattern("each vector to 2 neighbours", "ld.shared", 8, Layout((2, 16), (0, 1))),
    Pattern("one vector to all lanes", "ld.shared", 16, Layout(32, 0)),
    Pattern("the same 8 vectors to each 8 lanes", "ld.shared", 16, Layout((8, 4), (1, 0))),
    Pattern("every other vector", "st.shared", 16, Layout(32, 2)),
    Pattern("rows 128 bytes apart", "ldmatrix", 16, Layout((16, 2), (8, 1))),
    Pattern("those rows, swizzled", "ldmatrix", 16, swizzled(3, Layout((16, 2), (8, 1)))),
    Pattern("coalesced", "ld.global", 16, Layout(32, 1)),
    Pattern("every third word", "ld.global", 4, Layout(32, 3)),
    Pattern("misaligned by a word", "ld.global", 4, Layout(32, 1), start=1),
    Pattern("a column, rows 128 bytes apart", "st.global", 8, Layout(32, 16)),
]

WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"
CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
SECTORS = {
    f"{op}.global": f"l1tex__t_sectors_pipe_lsu_mem_global_op_{op}.sum" for op in ("ld", "st")
}
ISSUED = {
    **{name: metric.replace("sectors", "requests") for name, metric in SECTORS.items()},
    **{f"{op}.shared": f"smsp__inst_executed_op_shared_{op}.sum" for op in ("ld", "st")},
    "ldmatrix": "smsp__inst_executed_op_ldsm.sum",
}
METRICS = [WAVEFRONTS, CONFLICTS, *SECTORS.values(), *ISSUED.values()]


def clock():
    if driver.is_hidden():  # The CPU runs no PTX.
        return Int32(0)
    return arch.inline_ptx("mov.u32 {$w0}, %clock;", write_only_types=[Int32])


def access(pattern, pointer, total):
    """One instruction. What a load gives goes into `total`, so that it is kept."""
    words = pattern.width // 4
    memory, mine = cute.make_tensor(pointer, words), cute.make_rmem_tensor(words, Int32)
    if pattern.instruction.startswith("st"):
        mine.fill(total)
        memory.store(mine.load())
        return total
    if pattern.instruction == "ldmatrix":
        atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), cute.Float16)
        cute.copy(atom, *(cute.recast_tensor(each, cute.Float16) for each in (memory, mine)))
    else:
        mine.store(memory.load())
    for word in range(words):
        total ^= mine[word]
    return total


@cute.kernel
def repeat(pattern: cute.Constexpr, data, totals, cycles, iterations, zero):
    thread = arch.thread_idx()[0]
    if cute.const_expr(not pattern.instruction.endswith("global")):
        data = cute.utils.SmemAllocator().allocate_array(Int32, WORDS, 128)
        for word in range(thread, WORDS, THREADS):
            cute.make_tensor(data, WORDS)[word] = word
    mine = data + (pattern.layout(thread % 32) + pattern.start) * (pattern.width // 4)
    total = thread
    arch.sync_threads()
    start = clock()
    for iteration in cute.range(iterations, unroll=1):
        # A step of 128 bytes changes no bank. As far as the compiler knows, each iteration takes
        # one.
        moved = mine + iteration * zero * 32
        for step in cute.range_constexpr(UNROLLED):
            total = access(pattern, moved + step * 32, total)
    cute.make_tensor(totals, THREADS)[thread] = total
    arch.sync_threads()
    if thread == 0:
        cute.make_tensor(cycles, 1)[0] = clock() - start


@cute.jit
def run_patterns(memory, iterations, zero):
    """`memory` has the data, the threads' totals, and then each pattern's cycles."""
    for number in cute.range_constexpr(len(PATTERNS)):
        results = memory + WORDS, memory + (WORDS + THREADS + number)
        repeat(PATTERNS[number], memory, *results, iterations, zero).launch(grid=1, block=THREADS)


def pointer(address):
    return make_ptr(Int32, address, assumed_align=128)


def predictions(compiled):
    for kernel in compiled.explain().kernels:
        (found,) = (each for each in kernel.accesses if each.count == UNROLLED)
        if found.banks:
            yield {"wavefronts": found.banks.wavefronts, "conflicts": found.banks.conflicts}
        else:
            yield {"sectors": found.sectors.touched}


@contextmanager
def runner(compiled):
    """A function that runs every pattern, and returns their cycles. Importing torch is slower."""
    words, address = np.zeros(WORDS + THREADS + len(PATTERNS), np.int32), ctypes.c_uint64()
    size, host = ctypes.c_size_t(words.nbytes), ctypes.c_void_p(words.ctypes.data)

    def run(iterations):
        compiled(pointer(address.value), iterations, 0)
        driver.call("cuCtxSynchronize")
        driver.call("cuMemcpyDtoH_v2", host, address, size)
        return words[-len(PATTERNS) :].copy()

    with driver.using_device(0):
        driver.call("cuMemAlloc_v2", ctypes.byref(address), size)
        driver.call("cuMemcpyHtoD_v2", address, host, size)
        yield run


def start_profiler():
    flags = ["--clock-control", "none", "--cache-control", "none", "--metrics", ",".join(METRICS)]
    flags += ["--target-processes", "application-only"]
    flags += ["--csv", "--page", "raw", "--print-units", "base"]
    command = ["ncu", *flags, sys.executable, __file__, "--only-run"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes)


def output_of(profiler, seconds):
    try:
        return profiler.communicate(timeout=max(seconds, 0))[0]
    except subprocess.TimeoutExpired as late:
        os.killpg(profiler.pid, signal.SIGKILL)
        return f"{(late.output or b'').decode(errors='replace')}\nncu ran out of time"


def counters_in(output):
    """For each pattern, each metric's count in each launch; nothing unless all are there."""
    rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    launches = [row for row in rows if row.get("Kernel Name", "").startswith("repeat")]
    try:
        counts = [[float(row[metric].replace(",", "")) for metric in METRICS] for row in launches]
        table = np.reshape(counts, (len(ITERATIONS), len(PATTERNS), len(METRICS)))
    except (KeyError, ValueError):
        return [None] * len(PATTERNS)
    return [dict(zip(METRICS, each, strict=True)) for each in table.transpose(1, 2, 0).tolist()]


def compared(pattern, predicted, counters, cycles):
    """Counters decide. Without them cycles do, but those say nothing of sectors."""
    row = {"pattern": pattern.name, "instruction": pattern.instruction, "bytes": pattern.width}
    row |= {"predicted": predicted, "counters": counters, "cycles": cycles}
    if cycles:
        row["cycles_per_request"] = (min(cycles[1]) - min(cycles[0])) / REQUESTS
    if counters:
        grown = {metric: (long - short) / REQUESTS for metric, (short, long) in counters.items()}
        metrics = {"wavefronts": WAVEFRONTS, "conflicts": CONFLICTS}
        metrics["sectors"] = SECTORS.get(pattern.instruction)
        row["counted"] = {name: grown[metrics[name]] for name in predicted}
        row["issued"] = grown[ISSUED[pattern.instruction]]
        row["agrees"] = row["counted"] == predicted and row["issued"] == 1
    elif cycles and "wavefronts" in predicted:
        ratio = row["cycles_per_request"] / predicted["wavefronts"]
        row["agrees"] = abs(ratio - 1) <= CYCLE_TOLERANCE
    return row


def print_table(rows):
    def figures(row, name):
        return ", ".join(f"{value:g}" for value in row.get(name, {}).values())

    print("| Instruction | Bytes | Pattern | Predicted | Counted | Cycles | Agrees |")
    print("|---|---|---|---|---|---|---|")
    for row in rows:
        cells = [row["instruction"], row["bytes"], row["pattern"]]
        cells += [figures(row, "predicted"), figures(row, "counted")]
        cells += [f"{row['cycles_per_request']:.2f}" if row["cycles"] else ""]
        cells += [{True: "yes", False: "NO", None: ""}[row.get("agrees")]]
        print("|", " | ".join(map(str, cells)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="write all that was measured here")
    parser.add_argument("--seconds", type=float, default=19, help="give up on ncu after this long")
    parser.add_argument("--only-run", action="store_true", help="launch each kernel, as ncu needs")
    options, started = parser.parse_args(), time.monotonic() - time.process_time()
    # It starts first, so that its process compiles while this one does.
    can_profile = not options.only_run and driver.has_gpu() and shutil.which("ncu")
    profiler = start_profiler() if can_profile else None
    compiled = cute.compile(run_patterns, pointer(0), ITERATIONS[0], 0)
    if options.only_run:
        with runner(compiled) as run:
            for iterations in ITERATIONS:
                run(iterations)
        return

    card, cycles = None, [None] * len(PATTERNS)
    if driver.has_gpu():
        card = driver.device(0).name
        with runner(compiled) as run:
            # The least of several is used, as another process may interrupt a kernel.
            times = np.array(
                [[run(iterations) for iterations in ITERATIONS] for _ in range(REPEATS)]
            )
        cycles = times.transpose(2, 1, 0).tolist()
    predicted = list(predictions(compiled))
    output = output_of(profiler, started + options.seconds - time.monotonic()) if profiler else ""
    counters = counters_in(output)
    rows = list(map(compared, PATTERNS, predicted, counters, cycles))

    if options.json:
        results = {"card": card, "requests": REQUESTS, "patterns": rows, "ncu": output}
        options.json.write_text(json.dumps(results, indent=1))
    if card and not any(counters):
        print(f"No counters could be read.\n{output[-2000:]}")
    for number, row in enumerate(rows if any(counters) else ()):
        raw = {
            metric: counts for metric, counts in row["counters"].items() if counts[1] > counts[0]
        }
        print(f"pattern {number}, for {ITERATIONS} iterations: {raw}")
    print(f"{card or 'No GPU'}: each figure is for one request of a warp, the mean of {REQUESTS}.")
    print("Shared memory has wavefronts and bank conflicts; global memory has sectors.\n")
    print_table(rows)
    if wrong := [row["pattern"] for row in rows if row.get("agrees") is False]:
        raise SystemExit(f"Predicted wrongly: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
