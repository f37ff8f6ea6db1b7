"""`linear` beside cuBLAS for the layers of Llama-3-8B, at the token counts that a server meets.

    python benchmarks/linear.py [--step 8] [--calls 5] [--json FILE] [--plot FILE]

The method is that of `gemm.py`, with one round. Each result is checked against cuBLAS's. It also
gives how many binaries those layers need, and the host's time for a call.
"""

import argparse
import time
from functools import partial
from statistics import geometric_mean, median

import measuring
import torch
from torch.nn import functional

from cute import kernels

LAYERS = {
    "q, k and v": (6144, 4096),
    "attention's output": (4096, 4096),
    "gate and up": (28672, 4096),
    "down": (4096, 14336),
    "vocabulary": (128256, 4096),
}
DEVICE, MAX_TOKENS, HOST_CALLS = "cuda", 1024, 100
CONTENDERS = kernels.linear, functional.linear


def random(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def measure(name, weight, options):
    ratios = {}
    for tokens in range(8, MAX_TOKENS + 1, options.step):
        x = random(tokens, weight.shape[1])
        calls = [partial(each, x, weight) for each in CONTENDERS]
        ours, theirs = (each() for each in calls)
        if not (error := float((ours - theirs).norm() / theirs.norm())) < 6e-3:
            raise SystemExit(f"{name}, {tokens} tokens: the relative error is {error}")
        ours, theirs = measuring.time_round(calls, options.calls, device=DEVICE)
        ratios[tokens] = theirs / ours
    mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    slow = sum(each < 0.95 for each in ratios.values())
    cells = f"{mean:.3f}", f"{ratios[worst]:.3f}, at {worst}", f"{slow} of {len(ratios)}"
    measuring.print_row(name, ", ".join(map(str, weight.shape)), *cells)
    return {"case": name, "ratio": mean, "ratios": ratios}


def host_microseconds(function, inputs, weight):
    """The median of the calls. They are too few to fill the GPU's queue."""
    torch.get_device_module(DEVICE).synchronize()
    spans = []
    for x in inputs:
        start = time.perf_counter()
        function(x, weight)
        spans.append(time.perf_counter() - start)
    return median(spans) * 1e6


def print_host_times(weight):
    x, parameter = random(16 * HOST_CALLS + 16, weight.shape[1]), weight.detach().requires_grad_()
    cases = {
        "the same number of tokens": ([x[:8]] * HOST_CALLS, weight),
        "a new number, each 16 more": ([x[:count] for count in range(17, len(x), 16)], weight),
        "under autograd": ([x[:8]] * HOST_CALLS, parameter),
    }
    print("\n| The host's time for a call with | µs | PyTorch |\n|---|---|---|")
    for title, given in cases.items():
        measuring.print_row(title, *(f"{host_microseconds(f, *given):.1f}" for f in CONTENDERS))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--step", type=int, default=8, help="between two token counts")
    parser.add_argument("--calls", type=int, default=5)
    measuring.add_files(parser)
    options = parser.parse_args(arguments)
    weights, start = {name: random(*shape) for name, shape in LAYERS.items()}, time.perf_counter()
    count = kernels.precompile_linear(weights.values(), 4 * MAX_TOKENS)
    print(f"{count} binaries, ready in {time.perf_counter() - start:.1f} s")
    print_host_times(weights["attention's output"])
    card = measuring.card_of(DEVICE)
    measuring.print_head(f"\n{card}", "Layer", "N, K", "Geometric mean", "Lowest", "Under 0.95")
    rows = [measure(name, weight, options) for name, weight in weights.items()]
    measuring.print_means([("all", x) for row in rows for x in row["ratios"].values()])
    bars = [(row["case"], row["ratio"]) for row in rows]
    measuring.write_files(options, card, rows, [measuring.Panel("cuBLAS's time over ours", bars)])


if __name__ == "__main__":
    main()
