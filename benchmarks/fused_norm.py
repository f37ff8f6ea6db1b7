"""Residual add + RMSNorm + fp8 quantization as a plain tile kernel, beside `torch.compile`.

    python benchmarks/fused_norm.py [--rounds 5] [--rows 8192] [--json FILE] [--plot FILE]

The tile is as wide as the row, and the kernel is launched from Python with bare tensors, so the
compiler pads it and finds the alignment. Each block size is shown, as none is tuned. The method is
that of `gemm.py`, and each result is checked.
"""

import argparse
from statistics import median

import measuring
import torch

import cute
from cute import tile

WIDTHS, BLOCKS, CALLS = (2880, 7168), (128, 256, 512), 10
EPSILON, FP8_MAX = 1e-6, 448.0


@cute.kernel
def kernel(x, residual, weight, summed, quantized, scales, width: cute.Constexpr):
    row = cute.arch.block_idx()[0]
    h = tile.load(x, (row, 0), (width,)) + tile.load(residual, (row, 0), (width,))
    tile.store(summed, h, (row, 0))
    h = h.to(cute.Float32)
    y = h * cute.math.rsqrt((h * h).mean() + EPSILON) * tile.load(weight, 0, width).to(cute.Float32)
    scale = max(abs(y).max(), EPSILON) / FP8_MAX
    tile.store(quantized, (y * (1 / scale)).to(quantized.element_type), (row, 0))
    tile.store(scales, scale, row)


def reference(x, residual, weight):
    h = (summed := x + residual).float()
    y = h * torch.rsqrt((h * h).mean(1, keepdim=True) + EPSILON) * weight.float()
    scales = y.abs().amax(1, keepdim=True).clamp(min=EPSILON) / FP8_MAX
    return summed, (y * (1 / scales)).to(torch.float8_e4m3fn), scales[:, 0]


def check(results, expected):
    values, exact = (each[1].float() * each[2][:, None] for each in (results, expected))
    if not torch.equal(results[0], expected[0]) or (values - exact).norm() > 0.02 * exact.norm():
        raise SystemExit("a result is wrong")


def measure(rows, width, rounds, device):
    shapes = (rows, width), (rows, width), (width,)
    inputs = [torch.randn(each, device=device, dtype=torch.bfloat16) for each in shapes]
    expected, peer = (
        reference(*inputs),
        torch.compile(reference, dynamic=False, disable=device == "cpu"),
    )
    check(peer(*inputs), expected)
    for block in BLOCKS:
        results = [torch.zeros_like(each) for each in expected]

        def ours(block=block, results=results):
            kernel(*inputs, *results, width).launch(grid=rows, block=block)

        ours()
        check(results, expected)
        times = measuring.time_rounds([ours, lambda: peer(*inputs)], CALLS, rounds, device=device)
        ratios, name = (
            [theirs / mine for mine, theirs in times],
            f"{rows} x {width}, {block} threads",
        )
        mine, theirs = (median(each) * 1e6 for each in zip(*times, strict=True))
        measuring.print_row(name, f"{mine:.1f}", f"{theirs:.1f}", *measuring.ratio_cells(ratios))
        yield {"case": name, "microseconds": mine, "peer_microseconds": theirs, "ratios": ratios}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only checks")
    measuring.add_files(parser)
    options = parser.parse_args()
    card = measuring.card_of(options.device)
    measuring.print_head(card, "Case", "µs", "`torch.compile`", "Ratio", "Range")
    rows = [
        x for width in WIDTHS for x in measure(options.rows, width, options.rounds, options.device)
    ]
    bars = [(row["case"], median(row["ratios"])) for row in rows]
    measuring.write_files(options, card, rows, [measuring.Panel("the peer's time over ours", bars)])


if __name__ == "__main__":
    main()
