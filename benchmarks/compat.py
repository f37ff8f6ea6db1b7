"""Programs written for CuTe DSL, unedited: whether they pass, their compile time, and their speed.

    python benchmarks/compat.py CUTLASS/examples/python/CuTeDSL [--cpu] [--parts pass compile speed]

The folder is that of your own checkout of CUTLASS. Each program checks its own results. A compile
is timed in a new process with no cache, from the trace to the CUBIN. Speed is measured as in
gemm.py, on random data. With --cpu the sizes are small, and the speeds mean nothing.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median

from compile_time import cpu_seconds

ROOT = Path(__file__).resolve().parents[1]
ONCE = "--warmup_iterations 0 --iterations 1"
WIDE = "--tile_shape_mn 128,256 --cluster_shape_mn 2,1"
TIMED_GEMMS = [f"--mnkl 512,512,256,1 {WIDE} --swizzle_size {size}" for size in (1, 8)]
TIMED_FMHAS = [f"--q_shape 1,256,2,128 --k_shape 1,256,2,128{x}" for x in ("", " --is_persistent")]
COMPILED = {
    "tensorop_gemm": "",
    "dense_gemm": "--mnkl 256,256,256,1",
    "flash_attention_v2": "--batch_size 1 --num_head 1",
    "fmha": "",
}
"""Their extents are run-time values, so these flags only make the tensors quicker to fill."""
TOLERANCE = 3e-3


def programs(on_cpu):
    """The slowest come first."""
    n = 256 if on_cpu else 1024
    mnkl, heads = f"--mnkl {n},{n},{n},2", f"--batch_size 1 --num_head 2 --seqlen_q {n}"
    shapes = f"--q_shape 1,{n},2,64 --k_shape 1,{n},2,64"
    return [
        *(("fmha", flags) for flags in TIMED_FMHAS),
        ("fmha", f"{shapes} --is_causal --in_dtype Float8E4M3FN --tolerance 0.13"),
        ("flash_attention_v2", f"{heads} --seqlen_k {n} --is_causal {ONCE}"),
        ("hstu_attention", f"{heads} --seqlen_kv {n}"),
        ("dense_gemm_fp8_2xacc", mnkl),
        ("dense_gemm_fp8_gelu_persistent", mnkl),
        *(("dense_gemm_persistent", flags) for flags in TIMED_GEMMS),
        ("dense_gemm", f"{mnkl} --cluster_shape_mn 2,2 --a_major m --b_major n"),
        ("grouped_gemm", "--num_groups 2 --problem_sizes_mnkl (128,256,64,1),(256,128,128,1)"),
        ("tensorop_gemm", f"{mnkl} {ONCE}"),
        ("sgemm", f"--mnk {n},{n},64 {ONCE}"),
        ("cta_norm", "--M 64"),
        ("elementwise_add", f"--M {n} --N {n}"),
        ("elementwise_apply", f"--M {n} --N 512"),
    ]


def script(options, name):
    folders = (options.examples / "cute" / family for family in ("ampere", "hopper"))
    found = [path for folder in folders for path in folder.rglob(f"{name}.py")]
    if not found:
        raise SystemExit(
            f"there is no {name}.py in cute/ampere or cute/hopper of {options.examples}"
        )
    return str(found[0])


class Compiled(BaseException):
    """Ends a program at its first compile."""


def first_compile(options, name, flags):
    """The function that a program compiles, and the CPU seconds that this takes."""
    import cutlass.cute

    import cute

    class Intercepted(type(cute.compile)):
        def __call__(self, *args, **kwargs):
            start = cpu_seconds()
            compiled = super().__call__(*args, **kwargs)
            assert compiled.cubin
            raise Compiled(compiled, cpu_seconds() - start)

    cutlass.cute.compile = Intercepted(cute.compile._options)
    sys.argv = [script(options, name), *flags.split()]
    try:
        with redirect_stdout(StringIO()):
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Compiled as stop:
        return stop.args
    raise SystemExit(f"{name} did not call cute.compile")


def compare(label, contenders, flop, ours, exact, options):
    from measuring import time_rounds

    rounds, calls = (1, 1) if options.cpu else (5, 10)
    times = time_rounds(contenders, calls, rounds)
    error = float((ours.float() - exact).norm() / exact.norm())
    ratios = [theirs / own for own, theirs in times]
    rates = (flop / median(each) / 1e12 for each in zip(*times, strict=True))
    print(
        f"| {label} | {next(rates):.0f} | {next(rates):.0f} | {median(ratios):.3f} "
        f"| {min(ratios):.2f} to {max(ratios):.2f} | {error:.1e} |",
        flush=True,
    )
    return error < TOLERANCE


def time_gemm(options, flags):
    import torch
    from cutlass.torch import current_stream

    n, stream = 256 if options.cpu else 8192, current_stream()
    compiled, _ = first_compile(options, "dense_gemm_persistent", flags)
    a, b = (torch.randn(n, n, device="cuda", dtype=torch.float16) for _ in range(2))
    ours, theirs = (torch.full_like(a, torch.nan) for _ in range(2))
    operands = [each.unsqueeze(0).permute(1, 2, 0) for each in (a, b, ours)]
    contenders = (lambda: compiled(*operands, stream), lambda: torch.mm(a, b.T, out=theirs))
    label = f"dense_gemm_persistent, {n}^3, swizzle {flags.split()[-1]}, against cuBLAS"
    return compare(label, contenders, 2 * n**3, ours, a.float() @ b.float().T, options)


def time_fmha(options, flags):
    import torch
    from cutlass.torch import current_stream
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    (batch, length, heads), size = (1, 256, 2) if options.cpu else (2, 8192, 16), 128
    compiled, _ = first_compile(options, "fmha", flags)
    shape, scale, stream = (batch, length, heads, size), size**-0.5, current_stream()
    q, k, v = (torch.randn(shape, device="cuda", dtype=torch.float16) for _ in range(3))
    ours, sums = torch.full_like(q, torch.nan), torch.empty((*shape[:3], 1), device="cuda")
    operands = [each.unsqueeze(3).permute(1, 4, 3, 2, 0) for each in (q, k, v, ours, sums)]
    scalars = (scale * 1.4426950408889634, scale, 1.0, None, None, stream)
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))

    def flash():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(q, k, v)

    exact = scaled_dot_product_attention(q.float(), k.float(), v.float()).transpose(1, 2)
    label = f"fmha, {shape}{', persistent' * ('persistent' in flags)}, against flash"
    contenders = (lambda: compiled(*operands, *scalars), flash)
    return compare(label, contenders, 4 * batch * heads * length**2 * size, ours, exact, options)


def do_job(options):
    import torch

    import cute

    cute.compat.install(cpu=options.cpu or options.job in COMPILED)
    if options.job in COMPILED:
        print(first_compile(options, options.job, COMPILED[options.job])[1])
        return
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Program | TFLOP/s | Rival | Ratio | Range | Error |\n|---|---|---|---|---|---|")
    # The first of each kind comes first, in case time runs out.
    pairs = zip(TIMED_GEMMS, TIMED_FMHAS, strict=True)
    results = [(time_gemm(options, gemm), time_fmha(options, fmha)) for gemm, fmha in pairs]
    if not all(map(all, results)):
        raise SystemExit(f"a relative error is over {TOLERANCE}")


def child(options, folder, arguments, **settings):
    """Whether it succeeded, and what it printed: only the end, if it did not."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"CUTE_CACHE_DIR": folder} | os.environ | settings
    environment |= {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as output:
        try:
            status = subprocess.run(
                [sys.executable, "-u", *arguments],
                stdout=output,
                stderr=output,
                cwd=folder,
                env=environment,
                timeout=options.timeout,
            ).returncode
        except subprocess.TimeoutExpired:
            status = f"none after {options.timeout} s"
        output.seek(0)
        text = output.read().replace(f"{options.examples}/", "").rstrip()
    tail = [f"    {line:.150}" for line in text.splitlines() if line.strip(" ^~")][-8:]
    return status == 0, text if status == 0 else "\n".join([f"exit status {status}", *tail])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("examples", type=lambda text: Path(text).resolve())
    parser.add_argument("--cpu", action="store_true", help="run everything on the CPU executor")
    parts = ["pass", "compile", "speed"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--timeout", type=float, default=30, help="in seconds, for each process")
    parser.add_argument("--job", choices=[*COMPILED, "speed"], help="do one job in this process")
    options = parser.parse_args()
    if options.job:
        return do_job(options)
    cpu, start, verdicts = ["--cpu"] * options.cpu, time.perf_counter(), []
    listed = programs(options.cpu) * ("pass" in options.parts)
    commands = [["-m", "cute", "run", *cpu, script(options, n), *x.split()] for n, x in listed]
    itself = [str(Path(__file__).resolve()), str(options.examples), *cpu, "--job"]
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
        outcomes = pool.map(lambda command: child(options, folder, command), commands)
        for (name, flags), (passed, text) in zip(listed, outcomes, strict=True):
            print(f"{'pass' if passed else 'FAIL'} {name} {flags}", flush=True)
            print(f"  {text}\n" * (not passed), end="", flush=True)
            verdicts.append(passed)
        # The compiles use no GPU, so they can run beside the timing.
        compiles = {
            name: pool.submit(child, options, folder, [*itself, name], CUTE_CACHE_MB="0")
            for name in COMPILED
            if "compile" in options.parts
        }
        speed = "speed" in options.parts and pool.submit(child, options, folder, [*itself, "speed"])
        print("\n| Cold compile | CPU seconds |\n|---|---|\n" * bool(compiles), end="")
        for name, job in compiles.items():
            passed, text = job.result()
            shown = f"{float(text.split()[-1]):.2f}" if passed else text
            print(f"| {name} | {shown} |", flush=True)
            verdicts.append(passed)
        if speed:
            passed, text = speed.result()
            print(text)
            verdicts.append(passed)
    print(f"\n{verdicts.count(False)} failed, in {time.perf_counter() - start:.0f} s")
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
