"""Run the GPU benchmarks, and summarize them in one table and one plot.

    python benchmarks/summary.py FOLDER [--images docs/images]

Each benchmark leaves its table, its figures and its plot in FOLDER. One whose figures are already
there is not run again, so delete a file to repeat it. `--images` gets the plots of the manual.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
from html import escape
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

BENCHMARKS = {
    "gemm": "--rounds 2",
    "linear": "--calls 3",
    "rows": "--rounds 3",
    "attention": "--rounds 2",
    "attention_variants": "--rounds 3",
    "models": "--rounds 3",
    "tiles": "--rounds 3",
    "primitives": "--rounds 3",
    "gallery": "--rounds 3",
    "fused_norm": "--rounds 5",
}
IMAGES = "summary", "gemm", "rows", "attention"
_LINE, _LEFT, _AXIS, _TICKS = 20, 400, 360, (0.5, 0.7, 1, 1.4, 2, 4, 8, 16)


class Family(NamedTuple):
    """Cases of one kind. Each ratio is the peer's time over ours."""

    title: str
    peer: str
    ratios: list


def run(name, folder):
    files = "--json", folder / f"{name}.json", "--plot", folder / f"{name}.svg"
    command = sys.executable, Path(__file__).with_name(f"{name}.py"), *BENCHMARKS[name].split()
    with (folder / f"{name}.md").open("w", encoding="utf-8") as table:
        subprocess.run([*command, *files], stdout=table, check=True)


def families(rows):
    """`rows` has the figures of each benchmark."""

    def titled(name, *starts):
        return [row for row in rows[name] if row["case"].startswith(starts)]

    def beside(peer, chosen):
        peers = (x for row in chosen for x in row.get("peers", ()) if "ratio" in x)
        return peer, [x["ratio"] for x in peers if x["name"] == peer]

    def best_peer(case):
        return min(row["ratio"] for row in titled("models", case) if row["model"] != "ours")

    def medians(name):
        return [median(row["ratios"]) for row in rows[name]]

    yield Family("GEMM", "cuBLAS", [row["ratio"] for row in titled("gemm", "bf16")])
    tokens = [x for row in rows["linear"] for x in row["ratios"].values()]
    yield Family("Linear layers of Llama-3-8B", "cuBLAS", tokens)
    for peer, key in {"a copy": "copy_rate", "torch.compile": "compiled_rate"}.items():
        yield Family("Row kernels", peer, [x["rate"] / x[key] for x in rows["rows"] if x[key]])
    yield Family("Attention, forward", *beside("cuDNN", titled("attention", "forward")))
    yield Family("Attention, backward", *beside("cuDNN", titled("attention", "backward, ")))
    variants = {
        "Decoding, dense and paged": ("decode", "SDPA"),
        "Score and mask functions": ("functions", "FlexAttention"),
    }
    for title, (start, peer) in variants.items():
        yield Family(title, *beside(peer, titled("attention_variants", start)))
    for case, title in {"prefill": "prefill", "train": "training"}.items():
        yield Family(f"Llama-3.2-1B, {title}", "the best of three", [best_peer(case)])
    yield Family("Scans, sorts and linear attention", "Triton", medians("primitives"))
    yield Family("The gallery's GEMMs", "cuBLAS or cuDNN", medians("gallery"))


def table(found):
    lines = ["| Kernels | Peer | Cases | Geometric mean | Lowest | Highest |", "|---" * 6 + "|"]
    for title, peer, ratios in found:
        figures = (f"{each(ratios):.2f}" for each in (geometric_mean, min, max))
        lines.append(f"| {' | '.join((title, peer, str(len(ratios)), *figures))} |")
    return "\n".join(lines)


def plot(card, found):
    """For each family, a line from its lowest ratio to its highest, and a dot at the mean."""

    def x_of(ratio):
        low, high = _TICKS[0], _TICKS[-1]
        return round(_LEFT + _AXIS * math.log(min(max(ratio, low), high) / low, high / low))

    bottom = _LINE * (len(found) + 2)
    parts = [f'<text x="4" y="16" font-weight="bold">{escape(card)}: peer\'s time over ours</text>']
    for tick in _TICKS:
        x, color = x_of(tick), "black" if tick == 1 else "gainsboro"
        parts.append(f'<path d="M{x} {_LINE + 6}V{bottom - 6}" stroke="{color}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 8}" text-anchor="middle">{tick}</text>')
    for number, (title, peer, ratios) in enumerate(found, 2):
        y, mean = _LINE * number, geometric_mean(ratios)
        span = f"M{x_of(min(ratios))} {y}H{x_of(max(ratios))}"
        parts += [
            f'<text x="4" y="{y + 4}">{escape(f"{title}, beside {peer}")}</text>',
            f'<text x="{_LEFT - 12}" y="{y + 4}" text-anchor="end">{mean:.2f}</text>',
            f'<path d="{span}" stroke="steelblue" stroke-width="3"/>',
            f'<circle cx="{x_of(mean)}" cy="{y}" r="5" fill="steelblue"/>',
        ]
    size = f'width="{_LEFT + _AXIS + _LINE}" height="{bottom + _LINE}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=Path, help="copy the manual's plots to this folder")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in BENCHMARKS:
        if not (path := options.folder / f"{name}.json").exists():
            run(name, options.folder)
        results[name] = json.loads(path.read_text(encoding="utf-8"))
    card = results["gemm"]["card"]
    found = [x for x in families({name: x["rows"] for name, x in results.items()}) if x.ratios]
    print(f"{card}\n\n{table(found)}")
    (options.folder / "summary.svg").write_text(plot(card, found), encoding="utf-8")
    for name in IMAGES if options.images else ():
        shutil.copy(options.folder / f"{name}.svg", options.images)


if __name__ == "__main__":
    main()
