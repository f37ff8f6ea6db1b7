"""Scans, sorts and top-k beside Triton's, and the gated delta rule beside flash-linear-attention's.

    python benchmarks/primitives.py [--only TEXT] [--rounds 5] [--json FILE] [--plot FILE]

The method is that of `gemm.py`. Both sides give each row to one block of four warps. Triton's
top-k gives no indices, so its kernel packs them into the keys, as ours does inside. Each result of
both sides is checked. The last case needs the `fla-core` package.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path
from statistics import median

import measuring
import torch
import triton
import triton.language as tl

import cute
from cute import tile

GALLERY = Path(__file__).resolve().parents[1] / "examples" / "gallery"
ELEMENTS, CALLS, WARPS = 1 << 24, 8, 4


@cute.kernel
def our_kernel(x, y, z, width: cute.Constexpr, name: cute.Constexpr, k: cute.Constexpr):
    at = (cute.arch.block_idx()[0], 0)
    row = tile.load(x, at, (width,))
    if name == "cumsum":
        tile.store(y, tile.cumsum(row).to(y.element_type), at)
    elif name == "recurrence":
        pair = tile.load(z, at, (width,)).to(cute.Float32), row.to(cute.Float32)
        _, states = tile.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), pair)
        tile.store(y, states.to(y.element_type), at)
    elif name == "sort":
        tile.store(y, tile.sort(row), at)
    else:
        values, indices = tile.topk(row, k)
        tile.store(y, values, at)
        tile.store(z, indices, at)


@cute.jit
def ours(x, y, z, width: cute.Constexpr, name: cute.Constexpr, k: cute.Constexpr):
    our_kernel(*map(tile.aligned, (x, y, z)), width, name, k).launch(
        grid=x.shape[0], block=32 * WARPS
    )


@triton.jit
def _compose(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def their_kernel(x, y, z, width: tl.constexpr, name: tl.constexpr, k: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, width)
    row = tl.load(x + at)
    if name == "cumsum":
        tl.store(y + at, tl.cumsum(row.to(tl.float32), 0))
    elif name == "recurrence":
        pair = tl.load(z + at).to(tl.float32), row.to(tl.float32)
        _, states = tl.associative_scan(pair, 0, _compose)
        tl.store(y + at, states)
    elif name == "sort":
        tl.store(y + at, tl.sort(row))
    else:
        bits = row.to(tl.int32, bitcast=True)
        keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32
        best = tl.topk(keys | (width - 1 - tl.arange(0, width)), k)
        high, out = (best >> 32).to(tl.int32), tl.program_id(0) * k + tl.arange(0, k)
        tl.store(y + out, (high ^ ((high >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True))
        tl.store(z + out, width - 1 - best.to(tl.int32))


def relative_error(result, exact):
    return float((result.float() - exact).norm() / exact.norm())


def recurrence(factors, x):
    factors, states = factors.float(), x.float()
    for distance in (1 << bit for bit in range(x.shape[1].bit_length() - 1)):
        states[:, distance:] += factors[:, distance:] * states[:, :-distance]
        factors[:, distance:] = factors[:, distance:] * factors[:, :-distance]
    return states


def row_case(name, dtype, width, k=0):
    x = torch.randn(ELEMENTS // width, width, device="cuda").to(dtype)
    factors = torch.rand_like(x)
    results = [x.new_zeros(len(x), k or width) for _ in range(2)]
    extras = [torch.zeros_like(y, dtype=torch.int32) if k else factors for y in results]
    launchers = ours, partial(their_kernel[(len(x),)], num_warps=WARPS)
    sides = list(zip(launchers, results, extras, strict=True))

    def is_right(y, z):
        if name in ("cumsum", "recurrence"):
            exact = x.float().cumsum(1) if name == "cumsum" else recurrence(factors, x)
            return relative_error(y, exact) < max(torch.finfo(dtype).eps, 1e-5)
        values, order = x.sort(dim=1, descending=bool(k), stable=True)
        return torch.equal(y, values[:, : y.shape[1]]) and (not k or torch.equal(z, order[:, :k]))

    contenders = [partial(launch, x, y, z, width, name, k) for launch, y, z in sides]
    return contenders, lambda: all(is_right(y, z) for _, y, z in sides)


def delta_rule_case(*shape):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    example = runpy.run_path(str(GALLERY / "gated_delta_rule.py"))
    inputs = example["random_inputs"](*shape, "cuda")
    contenders = [
        partial(f, *inputs) for f in (example["gated_delta_rule"], chunk_gated_delta_rule)
    ]

    def is_right():
        mine, (theirs, _) = (each() for each in contenders)
        exact = example["reference"](*(x[:, :512] for x in inputs))
        return (
            max(relative_error(mine[:, :512], exact), relative_error(mine, theirs.float())) < 0.01
        )

    return contenders, is_right


CASES = {
    "cumsum, f32, 4096": partial(row_case, "cumsum", torch.float32, 4096),
    "cumsum, bf16, 8192": partial(row_case, "cumsum", torch.bfloat16, 8192),
    "scan of a linear recurrence, bf16, 4096": partial(
        row_case, "recurrence", torch.bfloat16, 4096
    ),
    "sort, f32, 1024": partial(row_case, "sort", torch.float32, 1024),
    "sort, f32, 4096": partial(row_case, "sort", torch.float32, 4096),
    "top 8, f32, 256": partial(row_case, "topk", torch.float32, 256, 8),
    "top 32, f32, 4096": partial(row_case, "topk", torch.float32, 4096, 32),
    "gated delta rule, bf16, (2, 8192, 16, 128)": partial(delta_rule_case, 2, 8192, 16, 128),
}


def measure(name, case, rounds):
    contenders, is_right = case
    times = measuring.time_rounds(contenders, CALLS, rounds)
    if not is_right():
        raise SystemExit(f"{name}: a result is wrong")
    ratios = [theirs / mine for mine, theirs in times]
    mine, theirs = (median(each) * 1e6 for each in zip(*times, strict=True))
    measuring.print_row(name, f"{mine:.1f}", f"{theirs:.1f}", *measuring.ratio_cells(ratios))
    return {"case": name, "microseconds": mine, "peer_microseconds": theirs, "ratios": ratios}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--rounds", type=int, default=5)
    measuring.add_files(parser)
    options = parser.parse_args()
    card = f"{measuring.card_of()}, Triton {triton.__version__}"
    measuring.print_head(card, "Case", "µs", "Peer", "Ratio", "Range")
    chosen = {name: case for name, case in CASES.items() if options.only in name}
    rows = [measure(name, case(), options.rounds) for name, case in chosen.items()]
    bars = [(row["case"], median(row["ratios"])) for row in rows]
    measuring.write_files(options, card, rows, [measuring.Panel("the peer's time over ours", bars)])


if __name__ == "__main__":
    main()
