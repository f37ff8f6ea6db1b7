"""The GEMM family beside cuBLAS and PyTorch, on random matrices.

    python benchmarks/gemm.py [--rounds 7] [--only TEXT] [--clean] [--json FILE] [--plot FILE]

The two alternate, so that both see the same clocks. Before each timed call L2 is overwritten,
which also lets the host run ahead. That leaves it full of lines to write back, as an earlier kernel
would; with `--clean` they are written back first. A round keeps the median of its calls; the table
gives the median of the rounds, and the range of their ratios. Each result is checked against
float64, in 256 of its rows.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import median
from typing import NamedTuple

import measuring
import torch

from cute import kernels
from cute.kernels.thread_gemms import choose_variant, compile_variant
from cute.kernels.variants import machine_of
from cute.runtime.dlpack import describe

BALANCED_SHAPES = [
    *[(size,) * 3 for size in (2048, 4096, 8192)],
    (4096, 4096, 14336),
    (4000, 3000, 5000),
]
SHAPES = [*BALANCED_SHAPES, (8192, 28672, 8192), (128, 8192, 8192), (16, 8192, 8192)]
OTHER_SHAPES = [
    *[(size,) * 3 for size in (512, 1024, 1536, 2560, 3072, 4097)],
    (1, 4096, 4096),
    (64, 14336, 4096),
    (512, 4096, 14336),
    (256, 4096, 4096),
    (2304, 2048, 8192),
    (256, 256, 65536),
    (16384, 4096, 256),
]
ORDERS = list(product(("row", "column"), repeat=2))
DEVICE, CHECKED_ROWS, FLOP_PER_ROUND = "cuda", 256, 1e13


class Case(NamedTuple):
    """`ours` returns its result, and `exact` gives some rows of what that should be."""

    ours: Callable
    peer: Callable
    exact: Callable
    flop: float
    tolerance: float = 3e-3


def random(*shape, order="row", dtype=torch.bfloat16):
    if order == "column":
        return random(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return torch.randn(shape, device=DEVICE).to(dtype)


def rows_of(a, b):
    return lambda rows: a[..., rows, :].double() @ b.double()


def dense(m, n, k, orders=("row", "column"), batch=(), dtype=torch.bfloat16, tf32=False):
    a = random(*batch, m, k, order=orders[0], dtype=dtype)
    b = random(*batch, k, n, order=orders[1], dtype=dtype)
    ours, theirs = (a.new_full((*batch, m, n), torch.nan) for _ in range(2))
    torch.backends.cuda.matmul.allow_tf32 = tf32
    return Case(
        partial(kernels.gemm, a, b, out=ours, tf32=tf32),
        partial(torch.matmul, a, b, out=theirs),
        rows_of(a, b),
        2 * a.numel() * n,
        1e-3 if tf32 else 3e-6 if dtype is torch.float32 else 3e-3,
    )


def thread_level(m, n, k):
    a, b = random(m, k), random(k, n, order="column")
    ours, theirs = (a.new_full((m, n), torch.nan) for _ in range(2))
    arrays = [describe(each, "an operand") for each in (a, b, ours)]
    machine = machine_of(arrays[0].device)
    compiled = compile_variant(choose_variant(machine.arch, *arrays))

    def multiply():
        compiled(a, b, ours, machine.multiprocessors)
        return ours

    return Case(multiply, partial(torch.mm, a, b, out=theirs), rows_of(a, b), 2 * m * n * k)


def fused(m, n, k):
    a, b, bias = random(m, k), random(k, n, order="column"), random(n)
    return Case(
        partial(kernels.gemm, a, b, bias=bias, activation="gelu_tanh"),
        partial(torch._addmm_activation, bias, a, b, use_gelu=True),
        lambda rows: torch.nn.functional.gelu(rows_of(a, b)(rows) + bias, approximate="tanh"),
        2 * m * n * k,
    )


def fp8(m, n, k, fast):
    a = random(m, k, dtype=torch.float8_e4m3fn)
    b = random(k, n, order="column", dtype=a.dtype)
    x, y = (torch.tensor(each, device=DEVICE) for each in (0.5, 0.75))
    return Case(
        partial(kernels.gemm, a, b, scale_a=x, scale_b=y, fast_accumulation=fast),
        partial(torch._scaled_mm, a, b, x, y, out_dtype=torch.bfloat16, use_fast_accum=fast),
        lambda rows: rows_of(a.float(), b)(rows) * x * y,
        2 * m * n * k,
        8e-3 if fast else 3e-3,
    )


def int4(m, n, k):
    a, b = random(m, k), random(k, n, order="column")
    weights = kernels.pack_int4(b)
    steps = weights.scales.float().repeat_interleave(weights.group_size, 0)[:k]
    rounded = (b / steps).round() * steps
    ours = partial(kernels.gemm_int4, a, weights)
    return Case(ours, partial(torch.mm, a, b), rows_of(a, rounded), 2 * m * n * k)


def sparse(m, n, k, block=128):
    a, b, shape = random(m, k), random(k, n), (m // block, k // block)
    mask = torch.randperm(shape[0] * shape[1], device=DEVICE).view(shape) % 4 == 0
    kept = a * mask.repeat_interleave(block, 0).repeat_interleave(block, 1)
    ours = partial(kernels.block_sparse_gemm, a, b, mask, (block, block))
    return Case(ours, partial(torch.mm, a, b), rows_of(kept, b), 2 * m * n * k)


def grouped(m, n, k, groups):
    a, b = random(m, k), random(groups, k, n, order="column")
    owners = torch.multinomial(torch.rand(groups, device=DEVICE) + 0.25, m, replacement=True)
    sizes = owners.bincount(minlength=groups).int()

    def exact(rows):
        runs = zip(a.split(sizes.tolist()), b, strict=True)
        return torch.cat([x.double() @ w.double() for x, w in runs])[rows]

    peer = partial(torch._grouped_mm, a, b, sizes.cumsum(0, dtype=torch.int32))
    return Case(partial(kernels.grouped_gemm, a, b, sizes), peer, exact, 2 * m * n * k)


def cases():
    """Each is a title, a shape, and the function that makes the case for that."""
    cube, large, skinny = (4096,) * 3, (8192,) * 3, (16, 8192, 8192)
    for orders in ORDERS:
        title = "bf16, A by {}s, B by {}s".format(*orders)
        shapes = SHAPES if orders[0] == "row" else BALANCED_SHAPES
        yield from ((title, x, partial(dense, orders=orders)) for x in shapes)
    yield from (("bf16, other shapes", x, dense) for x in OTHER_SHAPES)
    yield "bf16, batch of 64", (1024, 1024, 128), partial(dense, batch=(64,))
    yield "bf16, bias and GELU", cube, fused
    yield "f32", cube, partial(dense, orders=ORDERS[0], dtype=torch.float32)
    yield "tf32", cube, partial(dense, dtype=torch.float32, tf32=True)
    for title, fast in {"fp8": False, "fp8, fast accumulation": True}.items():
        yield from ((title, x, partial(fp8, fast=fast)) for x in (cube, large))
    yield from (("int4, against bf16", x, int4) for x in (skinny, (128, 8192, 8192)))
    yield "a quarter of the blocks, against all", large, sparse
    yield "8 groups", (16384, 4096, 4096), partial(grouped, groups=8)
    yield "64 groups", (2048, 2048, 4096), partial(grouped, groups=64)
    yield from (("thread level", x, thread_level) for x in BALANCED_SHAPES)


def error_of(result, case):
    rows = torch.linspace(0, result.shape[-2] - 1, CHECKED_ROWS, device=DEVICE).long()
    exact = case.exact(rows)
    error = float((result[..., rows, :].double() - exact).norm() / exact.norm())
    return error if result.isfinite().all() else torch.nan


def measure(title, shape, case, rounds, clean):
    calls = min(max(int(FLOP_PER_ROUND / case.flop), 10), 40)
    times = measuring.time_rounds(case[:2], calls, rounds, clean)
    if not (error := error_of(case.ours(), case)) < case.tolerance:
        raise SystemExit(f"{title} {shape}: the relative error is {error}")
    ratios = [theirs / ours for ours, theirs in times]
    ours, theirs = (median(each) * 1e6 for each in zip(*times, strict=True))
    speeds = f"{ours:.1f}", f"{theirs:.1f}", f"{case.flop / ours / 1e6:.0f}"
    sizes = ", ".join(map(str, shape))
    measuring.print_row(title, sizes, *speeds, *measuring.ratio_cells(ratios), f"{error:.1e}")
    figures = {"microseconds": ours, "peer_microseconds": theirs, "ratio": median(ratios)}
    return {"case": title, "shape": shape, **figures, "ratios": ratios, "error": error}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="run the cases whose titles hold this")
    parser.add_argument("--clean", action="store_true", help="leave L2 nothing to write back")
    measuring.add_files(parser)
    options = parser.parse_args()
    card = measuring.card_of()
    heads = "Case", "M, N, K", "µs", "Peer", "TFLOP/s", "Ratio", "Range", "Error"
    measuring.print_head(card, *heads)
    rows = [
        measure(title, shape, make(*shape), options.rounds, options.clean)
        for title, shape, make in cases()
        if options.only in title
    ]
    balanced = (
        x for x in rows if x["case"].startswith("bf16, A") and x["shape"] in BALANCED_SHAPES
    )
    pairs = [("bf16, the first five shapes in all orders", row["ratio"]) for row in balanced]
    measuring.print_means([*((row["case"], row["ratio"]) for row in rows), *pairs])
    bars = [(f"{row['case']} {row['shape']}", row["ratio"]) for row in rows]
    measuring.write_files(options, card, rows, [measuring.Panel("the peer's time over ours", bars)])


if __name__ == "__main__":
    main()
