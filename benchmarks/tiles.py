"""The tile layer's examples beside cuBLAS and PyTorch, on random bfloat16 data.

    python benchmarks/tiles.py [--rounds 7] [--json FILE] [--plot FILE]

The method is that of `gemm.py`. Attention has 16 heads of dimension 128, and is timed against
PyTorch's flash backend. Each result is checked against one computed in float32.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path
from statistics import median

import measuring
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TOLERANCE = 5e-3
CALLS = 12


def example(file, name):
    return runpy.run_path(str(EXAMPLES / file))[name]


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def gemm_case(matmul, size):
    a, b = random(size, size), random(size, size)
    ours, theirs = torch.full_like(a, torch.nan), torch.empty_like(a)
    contenders = partial(matmul, a, b, ours), partial(torch.mm, a, b, out=theirs)
    return contenders, 2 * size**3, lambda: (ours, a.float() @ b.float())


def attention_case(attention, length, causal):
    q, k, v = random(3, 2, 16, length, 128)
    ours = torch.full_like(q, torch.nan)

    def flash():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            scaled_dot_product_attention(q, k, v, is_causal=causal)

    def results():
        return ours, scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)

    flop = 4 * q.numel() * length // (1 + causal)
    return (partial(attention, q, k, v, ours, 128, causal), flash), flop, results


def softmax_case(softmax, size):
    x = random(4 * size, size)
    ours, theirs = torch.full_like(x, torch.nan), torch.empty_like(x)
    contenders = partial(softmax, x, ours, size), partial(torch.softmax, x, 1, out=theirs)
    return contenders, 4 * x.numel(), lambda: (ours, x.float().softmax(1))


def measure(name, case, rounds):
    contenders, work, results = case
    times = measuring.time_rounds(contenders, CALLS, rounds)
    result, exact = results()
    error = float((result.float() - exact).norm() / exact.norm())
    if not error < TOLERANCE:
        raise SystemExit(f"{name}: the relative error is {error}")
    ratios = [theirs / ours for ours, theirs in times]
    ours, theirs = (work / median(each) / 1e12 for each in zip(*times, strict=True))
    cells = f"{ours:.3g}", f"{theirs:.3g}", *measuring.ratio_cells(ratios)
    measuring.print_row(name, *cells, f"{error:.1e}")
    return {"case": name, "rate": ours, "peer_rate": theirs, "ratios": ratios, "error": error}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    measuring.add_files(parser)
    options = parser.parse_args()
    matmul = example("13_tile_gemm.py", "matmul")
    attention = example("14_tile_attention.py", "attention")
    cases = {
        "GEMM 4096^3, TFLOP/s": partial(gemm_case, matmul, 4096),
        "GEMM 8192^3, TFLOP/s": partial(gemm_case, matmul, 8192),
        "Attention 8192, TFLOP/s": partial(attention_case, attention, 8192, False),
        "Attention 8192, causal, TFLOP/s": partial(attention_case, attention, 8192, True),
        "Softmax 16384 x 4096, TB/s": partial(
            softmax_case, example("12_tile_softmax.py", "softmax"), 4096
        ),
    }
    card = measuring.card_of()
    measuring.print_head(card, "Case", "Tiles", "Peer", "Ratio", "Range", "Error")
    rows = [measure(name, case(), options.rounds) for name, case in cases.items()]
    bars = [(row["case"], median(row["ratios"])) for row in rows]
    measuring.write_files(options, card, rows, [measuring.Panel("the peer's time over ours", bars)])


if __name__ == "__main__":
    main()
