"""The gallery's convolution and GEMMs, beside cuDNN, cuBLAS and PyTorch's scaled GEMM.

    python benchmarks/gallery.py [--only TEXT] [--all] [--rounds 5] [--json FILE] [--plot FILE]

The method is that of `gemm.py`. Each case has a few settings of the example's tile shape, stages
and launch options. The first is the one that is timed, unless `--all` is given. Each result of both
sides is checked against one computed in float32.
"""

import argparse
import runpy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import measuring
import torch

GALLERY = Path(__file__).resolve().parents[1] / "examples" / "gallery"
CALLS, TOLERANCE = 10, 5e-3
PERSISTENT, PAIRS = ("persistent", True), ("cluster", (2, 1))


class Case(NamedTuple):
    """`ours` takes a setting and fills `result`. `peer` returns what should equal `exact`."""

    ours: Callable
    settings: list
    result: torch.Tensor
    exact: torch.Tensor
    peer: Callable
    flop: int


@cache
def example(name):
    return runpy.run_path(str(GALLERY / f"{name}.py"))


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def convolution(batch, size, channels):
    x, w = random(batch, size, size, channels), random(channels, 3, 3, channels)
    images, filters, y = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), torch.empty_like(x)
    exact = torch.conv2d(images.float(), filters.float(), padding=1)
    torch.backends.cudnn.benchmark = True
    ours = partial(example("convolution")["convolution"], x, w, y.flatten(0, 2), (3, 1, 1))
    settings = [((256, 128, 64), 4, each) for each in ((PERSISTENT,), (PERSISTENT, PAIRS))]
    peer = partial(torch.conv2d, images, filters, padding=1)
    return Case(ours, settings, y.permute(0, 3, 1, 2), exact, peer, 2 * y.numel() * 9 * channels)


def stream_k(m, n, k):
    a, b, c = random(m, k), random(n, k), random(m, n)
    most = torch.cuda.get_device_properties().multi_processor_count if c.is_cuda else 3
    done, workspace = torch.zeros(most, dtype=torch.int32), cache(torch.empty)

    def ours(shape, blocks):
        example("stream_k")["stream_k"](a, b, c, workspace((blocks, *shape[:2])), done, shape)

    settings = [((128, 256, 64), most), ((192, 192, 64), min(most, 128))]
    peer = partial(torch.mm, a, b.T, out=torch.empty_like(c))
    return Case(ours, settings, c, a.float() @ b.float().T, peer, 2 * m * n * k)


def scaled_fp8(m, n, k):
    program, c = example("scaled_fp8_gemm"), random(m, n)
    a, b = (random(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    scale_a, scale_b = torch.rand(k // 128, m).T, torch.rand(n // 128, k // 128)
    exact = program["dequantized"](a, scale_a) @ program["dequantized"](b, scale_b).T
    settings = [
        (shape, stages, (PERSISTENT, ("swizzle", 16), *cluster))
        for shape, stages in (((128, 256), 4), ((128, 128), 6))
        for cluster in ([], [PAIRS])
    ]
    ours = partial(program["scaled_gemm"], a, b, scale_a, scale_b, c)
    peer = partial(torch._scaled_mm, a, b.T, scale_a, scale_b.T, out_dtype=c.dtype)
    return Case(ours, settings, c, exact, peer, 2 * m * n * k)


def mxfp4(m, n, k, rows):
    program, x, y = example("mxfp4_gemm"), random(m, k), random(m, n)
    weights = torch.randint(256, (n, k // 2), dtype=torch.uint8)
    scales = torch.randint(120, 128, (n, k // 32), dtype=torch.uint8)
    wide = program["dequantized"](weights, scales)
    ours = partial(program["mxfp4_gemm"], x, weights, scales, y)
    settings = [((m, rows, 256), 4, each) for each in ((), (PAIRS,))]
    peer = partial(torch.mm, x, wide.to(x.dtype).T, out=torch.empty_like(y))
    return Case(ours, settings, y, x.float() @ wide.T, peer, 2 * m * n * k)


def sparse(m, n, k):
    program, b, c = example("sparse_gemm"), random(n, k), random(m, n)
    values, metadata, a = program["prune"](random(m, k))
    ours = partial(program["sparse_gemm"], values, metadata, b, c)
    settings = [((256, 128, 128), 3), ((128, 256, 64), 4)]
    peer = partial(torch.mm, a, b.T, out=torch.empty_like(c))
    return Case(ours, settings, c, a.float() @ b.float().T, peer, 2 * m * n * k)


CASES = {
    "3x3 convolution, (64, 56, 56, 128) to 128 channels": partial(convolution, 64, 56, 128),
    "stream-K, 1536 x 1536 x 8192": partial(stream_k, 1536, 1536, 8192),
    "block-scaled fp8, 4096 x 4096 x 7168": partial(scaled_fp8, 4096, 4096, 7168),
    "MXFP4 weights, 64 x 8192 x 8192": partial(mxfp4, 64, 8192, 8192, rows=64),
    "MXFP4 weights, 64 x 14336 x 4096": partial(mxfp4, 64, 14336, 4096, rows=128),
    "2:4 sparse, 4096 x 4096 x 8192": partial(sparse, 4096, 4096, 8192),
}


def measure(name, case, setting, rounds):
    case.result.fill_(torch.nan)
    times = measuring.time_rounds([partial(case.ours, *setting), case.peer], CALLS, rounds)
    results = case.result, case.peer()
    errors = [float((x.float() - case.exact).norm() / case.exact.norm()) for x in results]
    if not all(each < TOLERANCE for each in errors):
        raise SystemExit(f"{name}: the relative errors are {errors}")
    ratios = [theirs / mine for mine, theirs in times]
    mine, theirs = (median(each) * 1e6 for each in zip(*times, strict=True))
    figures = f"{mine:.1f}", f"{theirs:.1f}", f"{case.flop / mine / 1e6:.0f}"
    measuring.print_row(name, *figures, *measuring.ratio_cells(ratios), f"{errors[0]:.1e}")
    return {"case": name, "microseconds": mine, "peer_microseconds": theirs, "ratios": ratios}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--all", action="store_true", help="time every setting")
    parser.add_argument("--rounds", type=int, default=5)
    measuring.add_files(parser)
    options = parser.parse_args()
    torch.set_default_device("cuda")
    card, rows = measuring.card_of(), []
    measuring.print_head(card, "Case", "µs", "Peer", "TFLOP/s", "Ratio", "Range", "Error")
    for name in (each for each in CASES if options.only in each):
        case = CASES[name]()
        for setting in case.settings if options.all else case.settings[:1]:
            label = f"{name}: {setting}" if options.all else name
            rows.append(measure(label, case, setting, options.rounds))
    bars = [(row["case"], median(row["ratios"])) for row in rows]
    measuring.write_files(options, card, rows, [measuring.Panel("the peer's time over ours", bars)])


if __name__ == "__main__":
    main()
