"""Draws the MLA tutorial's plots beside this file. Both are computed; nothing is timed."""

import heapq
import random
from math import ceil, log2
from pathlib import Path
from statistics import mean
from typing import NamedTuple

TFLOPS, TERABYTES = 989, {"H200": 4.8, "H100": 3.35}  # Each second, for the SXM cards.
PAGE, KEY, VALUE = 64, 576, 512
MULTIPROCESSORS, START_COST, SHORTEST_CHUNK, DRAWS = 132, 2, 4, 200
LEFT, TOP, WIDTH, HEIGHT = 64, 56, 540, 260
COLOURS = "#0072b2", "#d55e00", "#009e73"


class Axis(NamedTuple):
    title: str
    ticks: list


def text(x, y, words, anchor="middle", extra=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {extra}>{words}</text>'


def plot(title, basis, across, up, lines, marks=()):
    """`across` is logarithmic. `lines` has the points for each name; `marks` are labelled ones."""

    def place(x, y):
        low, high = log2(across.ticks[0]), log2(across.ticks[-1])
        return LEFT + WIDTH * (log2(x) - low) / (high - low), TOP + HEIGHT * (1 - y / up.ticks[-1])

    bottom, right = TOP + HEIGHT, LEFT + WIDTH
    parts = [
        text(LEFT, 20, f"Computed, not measured: {title}", "start", 'font-weight="bold"'),
        text(LEFT, 38, basis, "start", 'fill="#555"'),
        text(LEFT + WIDTH / 2, bottom + 38, across.title),
        text(0, 0, up.title, extra=f'transform="translate(18 {TOP + HEIGHT // 2}) rotate(-90)"'),
    ]
    for tick in across.ticks:
        x = place(tick, 0)[0]
        parts += [f'<path d="M{x:.0f} {TOP}V{bottom}" stroke="#ddd"/>', text(x, bottom + 18, tick)]
    for tick in up.ticks:
        y = place(1, tick)[1]
        parts += [f'<path d="M{LEFT} {y:.0f}H{right}" stroke="#ddd"/>']
        parts += [text(LEFT - 8, y + 4, tick, "end")]
    for at, ((name, points), colour) in enumerate(zip(lines.items(), COLOURS, strict=False)):
        path = "L".join("{:.1f} {:.1f}".format(*place(*point)) for point in points)
        y, style = bottom - 18 * (len(lines) - at), f'stroke="{colour}" stroke-width="2"'
        parts += [f'<path d="M{path}M{right - 170} {y}h20" fill="none" {style}/>']
        parts += [text(right - 144, y + 4, name, "start")]
    for label, point in marks:
        x, y = place(*point)
        parts += [f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4"/>', text(x - 8, y - 8, label, "end")]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right + 24}" height="{bottom + 50}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def roofline():
    def roof(intensity, card):
        return intensity, min(TFLOPS, intensity * TERABYTES[card])

    lines = {}
    for card, rate in TERABYTES.items():
        intensities = sorted([TFLOPS / rate, *(8 * 2 ** (step / 8) for step in range(49))])
        lines[f"{card}, {rate} TB/s"] = [roof(x, card) for x in intensities]
    marks = [(f"{n} heads", roof(n * (KEY + VALUE) / KEY, "H200")) for n in (16, 64, 128)]
    return plot(
        "the most that MLA decoding can reach",
        f"From the rated bandwidths, and {TFLOPS} TFLOP/s of dense bfloat16",
        Axis("FLOP for each byte of the cache", [8 << n for n in range(7)]),
        Axis("TFLOP/s", range(0, 1201, 200)),
        lines,
        marks,
    )


def iterations_with_splits(requests, splits):
    """Each block goes to the multiprocessor that is free first."""
    ends = [0] * MULTIPROCESSORS
    for pages in requests:
        for split in range(splits):
            own = pages * (split + 1) // splits - pages * split // splits
            heapq.heapreplace(ends, ends[0] + START_COST + own)
    return max(ends)


def iterations_with_chunks(requests):
    """A chunk that begins inside a request pays for one more start."""
    total = sum(START_COST + pages for pages in requests)
    return START_COST + max(ceil(total / MULTIPROCESSORS), SHORTEST_CHUNK)


def busy():
    def share(batch, iterations):
        draw = random.Random(batch).randint
        draws = [[ceil(draw(2048, 6144) / PAGE) for _ in range(batch)] for _ in range(DRAWS)]
        return mean(100 * sum(each) / MULTIPROCESSORS / iterations(each) for each in draws)

    schedules = {
        "no split": lambda requests: iterations_with_splits(requests, 1),
        "8 splits": lambda requests: iterations_with_splits(requests, 8),
        "equal chunks": iterations_with_chunks,
    }
    batches = sorted({round(2 ** (step / 4)) for step in range(37)})
    return plot(
        f"how busy {MULTIPROCESSORS} multiprocessors are",
        f"2,048 to 6,144 keys; up to 64 heads; a start costs as much as {START_COST} pages",
        Axis("Requests in the batch", [1 << n for n in range(10)]),
        Axis("Time spent on pages, %", range(0, 101, 20)),
        {
            name: [(n, share(n, iterations)) for n in batches]
            for name, iterations in schedules.items()
        },
    )


if __name__ == "__main__":
    for draw in (roofline, busy):
        Path(__file__).with_name(f"mla_{draw.__name__}.svg").write_text(draw())
