"""The row kernels beside a device copy and `torch.compile`, on 512 MB of random bfloat16.

    python benchmarks/rows.py [--rounds 7] [--no-compile] [--json FILE] [--plot FILE]

The method is that of `gemm.py`. Bandwidth counts the matrix once for being read, and once more if
one like it is written. Each result is checked against float64, and each gradient against float32.
"""

import argparse
from functools import partial
from statistics import median

import measuring
import torch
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
    """The greatest relative error of any chunk of rows."""
    if name in ("argmax", "transpose"):
        return float(not torch.equal(result, PEERS[name](x)))
    rows = CHECKED_TOGETHER // x.shape[1]
    if name == "cross_entropy":
        chunks = zip(x.split(rows), others[0].split(rows), strict=True)
        exact = sum(
            PEERS[name](chunk.double(), target) * len(chunk) for chunk, target in chunks
        ) / len(x)
        return float(abs(result - exact) / exact)
    errors = []
    for ours, chunk in zip(result.split(rows), x.split(rows), strict=True):
        exact = PEERS[name](chunk.double(), *(each.double() for each in others))
        errors.append((ours - exact).norm() / exact.norm())
    return float(torch.stack(errors).max())


def measure(name, columns, rounds, with_compile):
    x, *_ = arguments = arguments_for(name, columns)
    contenders = [
        partial(getattr(kernels, name), *arguments),
        partial(torch.empty_like(x).copy_, x),
    ]
    if with_compile:
        contenders.append(partial(torch.compile(PEERS[name], dynamic=False), *arguments))
    result = contenders[0]()
    if not (error := error_of(name, result, *arguments)) < TOLERANCE:
        raise SystemExit(f"{name} of {columns} columns: the relative error is {error}")
    moved = x.nbytes * (1 + (result.numel() == x.numel()))
    times = measuring.time_rounds(contenders, CALLS, rounds)
    rates = [
        [moved / ours, 2 * x.nbytes / copy, *(moved / t for t in peer)]
        for ours, copy, *peer in times
    ]
    ours, copy, *peer = (median(each) / 1e12 for each in zip(*rates, strict=True))
    ratios = [each[0] / each[1] for each in rates]
    against = (f"{peer[0]:.2f}", f"{ours / peer[0]:.2f}") if peer else ("", "")
    cells = f"{ours:.2f}", f"{copy:.2f}", *measuring.ratio_cells(ratios), *against
    measuring.print_row(f"`{name}`", f"{columns:,}", *cells, f"{error:.1e}")
    figures = {"rate": ours, "copy_rate": copy, "compiled_rate": peer[0] if peer else None}
    return {"case": name, "columns": columns, **figures, "ratios": ratios, "error": error}


def measure_backward(name, columns, rounds):
    """It reads `x` and the incoming gradient, writes one, and sums the parameters' too."""
    arguments = [each.requires_grad_() for each in arguments_for(name, columns)]
    x, y = arguments[0].detach(), getattr(kernels, name)(*arguments)
    step = partial(torch.autograd.grad, y, arguments, dy := torch.randn_like(y), retain_graph=True)
    wide = [each.detach().float().requires_grad_() for each in arguments]
    pairs = zip(step(), torch.autograd.grad(PEERS[name](*wide), wide, dy.float()), strict=True)
    if not (error := max(float((a - b).norm() / b.norm()) for a, b in pairs)) < TOLERANCE:
        raise SystemExit(f"{name}'s gradients, of {columns} columns: the error is {error}")
    times = measuring.time_rounds([step, partial(torch.empty_like(x).copy_, x)], CALLS, rounds)
    rates = [(3 * x.nbytes / ours, 2 * x.nbytes / copy) for ours, copy in times]
    ours, copy = (median(each) / 1e12 for each in zip(*rates, strict=True))
    cells = f"{ours:.2f}", f"{copy:.2f}", *measuring.ratio_cells([a / b for a, b in rates])
    measuring.print_row(f"`{name}`, backward", f"{columns:,}", *cells, "", "", f"{error:.1e}")
    figures = {"rate": ours, "copy_rate": copy, "compiled_rate": None, "error": error}
    return {"case": f"{name}, backward", "columns": columns, **figures}


def panels(rows):
    for key, peer in {"copy_rate": "a copy", "compiled_rate": "torch.compile"}.items():
        bars = [(f"{x['case']}, {x['columns']:,}", x["rate"] / x[key]) for x in rows if x[key]]
        yield measuring.Panel(f"our bandwidth over that of {peer}", bars)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--columns", type=int, nargs="+", default=[4096, 50257, 50304, 65536])
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    measuring.add_files(parser)
    options = parser.parse_args()
    card = measuring.card_of()
    beside = "Copy", "Ratio", "Range", "`torch.compile`", "Ratio"
    measuring.print_head(card, "Kernel", "Columns", "TB/s", *beside, "Error")
    rows = [
        measure(name, columns, options.rounds, not options.no_compile)
        for columns in options.columns
        for name in PEERS
    ]
    rows += [measure_backward(name, 4096, options.rounds) for name in ("rmsnorm", "layernorm")]
    measuring.write_files(options, card, rows, panels(rows))


if __name__ == "__main__":
    main()
