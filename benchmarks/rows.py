"""The row kernels beside a device copy and `torch.compile`, on 512 MB of random bfloat16.

    python benchmarks/rows.py [--rounds 7] [--no-compile] [--json FILE]

The method is that of `gemm.py`. Bandwidth counts the matrix once for being read, and once more if
one like it is written. Each result is checked against float64.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import median

import torch
from gemm import time_round
from torch.nn import functional

from cute import kernels

ELEMENTS = 1 << 28
TOLERANCE = 3e-3
CALLS = 10
CHECKED_TOGETHER = 1 << 24

PEERS = {
    "softmax": lambda x: torch.softmax(x, -1),
    "rmsnorm": lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
    "layernorm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    "cross_entropy": lambda x, target: functional.cross_entropy(x, target),
    "argmax": lambda x: torch.argmax(x, -1),
    "transpose": lambda x: x.T.contiguous(),
}


def arguments_for(name, columns, device="cuda"):
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    x = random(ELEMENTS // columns, columns)
    if name == "cross_entropy":
        return x, torch.randint(columns, x.shape[:1], device=device)
    return x, *(random(columns) for _ in range({"rmsnorm": 1, "layernorm": 2}.get(name, 0)))


def error_of(name, result, x, *others):
    """The greatest relative error of any band of rows."""
    if name in ("argmax", "transpose"):
        return float(not torch.equal(result, PEERS[name](x)))
    rows = CHECKED_TOGETHER // x.shape[1]
    if name == "cross_entropy":
        bands = zip(x.split(rows), others[0].split(rows), strict=True)
        exact = sum(PEERS[name](band.double(), target) * len(band) for band, target in bands) / len(
            x
        )
        return float(abs(result - exact) / exact)
    errors = []
    for ours, band in zip(result.split(rows), x.split(rows), strict=True):
        exact = PEERS[name](band.double(), *(each.double() for each in others))
        errors.append((ours - exact).norm() / exact.norm())
    return float(torch.stack(errors).max())


def measure(name, columns, rounds, with_compile):
    x, *_ = arguments = arguments_for(name, columns)
    rivals = [partial(getattr(kernels, name), *arguments), partial(torch.empty_like(x).copy_, x)]
    if with_compile:
        rivals.append(partial(torch.compile(PEERS[name], dynamic=False), *arguments))
    result = rivals[0]()
    if not (error := error_of(name, result, *arguments)) < TOLERANCE:
        raise SystemExit(f"{name} of {columns} columns: the relative error is {error}")
    moved = x.nbytes * (1 + (result.numel() == x.numel()))
    times = [time_round(rivals, CALLS) for _ in range(rounds + 1)][1:]
    rates = [
        [moved / ours, 2 * x.nbytes / copy, *(moved / t for t in peer)]
        for ours, copy, *peer in times
    ]
    ours, copy, *peer = (median(each) / 1e12 for each in zip(*rates, strict=True))
    ratios = [each[0] / each[1] for each in rates]
    against = f"{peer[0]:.2f} | {ours / peer[0]:.2f}" if peer else " | "
    print(
        f"| `{name}` | {columns:,} | {ours:.2f} | {copy:.2f} | {median(ratios):.3f} "
        f"| {min(ratios):.2f} to {max(ratios):.2f} | {against} | {error:.1e} |",
        flush=True,
    )
    figures = {"rate": ours, "copy_rate": copy, "compiled_rate": peer[0] if peer else None}
    return {"case": name, "columns": columns, **figures, "ratios": ratios, "error": error}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--columns", type=int, nargs="+", default=[4096, 65536])
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    print(f"{(card := torch.cuda.get_device_name())}, torch {torch.__version__}\n")
    print("| Kernel | Columns | TB/s | Copy | Ratio | Range | `torch.compile` | Ratio | Error |")
    print("|---" * 9 + "|")
    rows = [
        measure(name, columns, options.rounds, not options.no_compile)
        for columns in options.columns
        for name in PEERS
    ]
    if options.json:
        options.json.write_text(json.dumps({"card": card, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
