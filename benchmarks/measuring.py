"""What the GPU benchmarks share: interleaved timing, tables, plots, and a worker process that may
crash.
"""

import json
import multiprocessing
import time
import traceback
from html import escape
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import torch

_FLUSHED_BYTES = 256 << 20
_LINE, _LETTER, _LONGEST_BAR = 16, 7, 320


class _HostEvent:
    """Stands in for a CUDA event."""

    def record(self):
        self.seconds = time.perf_counter()

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) * 1e3


def time_round(contenders, calls, clean=False, device="cuda"):
    """The median seconds of each function, over `calls` interleaved calls."""
    on_gpu = device == "cuda"
    scratch = torch.empty(_FLUSHED_BYTES * on_gpu, device=device, dtype=torch.uint8)
    spans = [[] for _ in contenders]
    for call in range(calls):
        order = list(zip(contenders, spans, strict=True))
        for contender, own in order[:: 1 if call % 2 else -1]:
            start, end = (
                torch.cuda.Event(enable_timing=True) if on_gpu else _HostEvent() for _ in range(2)
            )
            scratch.zero_()
            if clean:
                scratch.view(torch.float32).sum()
            start.record()
            contender()
            end.record()
            own.append((start, end))
    if on_gpu:
        torch.cuda.synchronize()
    return [median(start.elapsed_time(end) for start, end in own) / 1e3 for own in spans]


def time_rounds(contenders, calls, rounds, clean=False, device="cuda"):
    """The times of `rounds` rounds, after one more that warms up."""
    return [time_round(contenders, calls, clean, device) for _ in range(rounds + 1)][1:]


def card_of(device="cuda"):
    return torch.cuda.get_device_name() if device == "cuda" else "The CPU (speeds mean nothing)"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(card, *titles):
    print(f"{card}, torch {torch.__version__}\n")
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def ratio_cells(ratios):
    return f"{median(ratios):.3f}", f"{min(ratios):.2f} to {max(ratios):.2f}"


def print_means(pairs):
    """Of (title, ratio) pairs, for each title that has more than two."""
    for title in dict(pairs):
        if len(ratios := [ratio for own, ratio in pairs if own == title]) > 2:
            mean = geometric_mean(ratios)
            print(f"\n{title}: geometric mean {mean:.3f}, lowest {min(ratios):.3f}")


class Panel(NamedTuple):
    """`bars` are (label, value) pairs. Ratios get a line at 1."""

    title: str
    bars: list
    of_ratios: bool = True


def plot(card, panels):
    """An SVG in which each panel has its own scale."""
    panels = [each for each in panels if each.bars]
    left = 8 + _LETTER * max((len(label) for each in panels for label, _ in each.bars), default=0)
    width, y, parts = left + _LONGEST_BAR + 60, 0, []
    for title, bars, of_ratios in panels:
        unit = _LONGEST_BAR / max(float(of_ratios), *(value for _, value in bars))
        heading, mark = f"{card}: {title}", unit * of_ratios
        width, top = max(width, 8 * len(heading)), y + 24
        parts.append(f'<text x="4" y="{y + 16}" font-weight="bold">{escape(heading)}</text>')
        for at, (label, value) in enumerate(bars):
            y, length = top + _LINE * at, unit * value
            figure = f"{value:.2f}" if of_ratios else f"{value:,.0f}"
            parts += [
                f'<text x="4" y="{y + 10}">{escape(label)}</text>',
                f'<rect x="{left}" y="{y}" width="{length:.0f}" height="12" fill="steelblue"/>',
                f'<text x="{left + max(length, mark) + 4:.0f}" y="{y + 10}">{figure}</text>',
            ]
        y += _LINE
        parts.append(f'<path d="M{left + mark:.0f} {top - 4}V{y}" stroke="black"/>')
        y += _LINE // 2
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{max(y, _LINE)}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def add_files(parser):
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--plot", type=Path, help="also draw them in this SVG file")


def write_files(options, card, rows, panels):
    if options.json:
        options.json.write_text(json.dumps({"card": card, "rows": rows}, indent=1))
    if options.plot:
        options.plot.write_text(plot(card, panels), encoding="utf-8")


def summary_of(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


class Failure(Exception):
    """A call in a `Worker` gave no result."""


class Hang(Failure):
    pass


def _is_usable(device):
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return False
    return True


def _serve(pipe, device):
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((function(*arguments), None, True))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, summary_of(error), _is_usable(device)))


class Worker:
    """Makes calls in another process, which is replaced if it crashes, hangs or loses the GPU.

    After a kernel's fault, CUDA refuses everything else that its process asks.
    """

    def __init__(self, device, seconds):
        self._device, self._seconds, self._process = device, seconds, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def __call__(self, function, *arguments):
        if not self._process:
            self._start()
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(self._seconds):
                self._stop()
                raise Hang(f"no result after {self._seconds:g} s")
            result, error, is_usable = self._pipe.recv()
        except (EOFError, ConnectionError):
            result, error, is_usable = None, "the process died", False
        if not is_usable:
            self._stop()
        if error:
            raise Failure(error)
        return result

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._device))
        self._process.start()
        theirs.close()

    def _stop(self):
        if self._process:
            self._pipe.close()
            self._process.join(5)  # An idle one ends by itself, and takes its children along.
            self._process.kill()
            self._process = None
