"""How the forward attention kernel's configuration compares with others, on Hopper.

    python benchmarks/attention_configs.py [--sizes 128] [--rows 128 192] [--widths 64 128 176]
                                           [--rounds 2] [--cpu] [--json FILE] [--plot FILE]

Each tile is tried with and without `overlap`, `alternate` and a persistent launch. A process for
each core first fills the cache. Those variants that fit in shared memory, and spill few registers,
are then checked and timed on the forward cases of `attention.py`. A cell has TFLOP/s, and cuDNN's
time over ours; the mean is the geometric one of those ratios.
"""

import argparse
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple
from unittest.mock import patch

import attention
import measuring
import torch

from cute import kernels
from cute.kernels import variants
from cute.kernels.fmha import planning
from cute.kernels.fmha.launching import Call
from cute.runtime.dlpack import describe

MOST_SPILLED_BYTES = 256
FLAGS = "overlap", "alternate", "multiprocessors"


class Variant(NamedTuple):
    """`changes` are to the `Config` that the library chooses."""

    size: int
    changes: dict

    def __str__(self):
        if not self.changes:
            return f"dim {self.size}, as chosen"
        flags = [name.replace(FLAGS[2], "persistent") for name in FLAGS if self.changes[name]]
        return ", ".join([f"dim {self.size}", "{rows} x {width}".format(**self.changes), *flags])

    @contextmanager
    def applied(self):
        def changed(function, machine, config, *others):
            return Call(function, machine, config._replace(**self.changes), *others)

        variants.clear_caches()
        with patch.object(planning, "Call", changed):
            yield


def candidates(options, machine):
    for size in options.sizes:
        yield Variant(size, {})
        flags = product((True, False), (True, False), (machine.multiprocessors, 0))
        for rows, width, values in product(options.rows, options.widths, flags):
            tiles = {"rows": rows, "width": width, "threads": 2 * rows}
            yield Variant(size, tiles | dict(zip(FLAGS, values, strict=True)))


def build(machine, variant):
    """Nothing is launched. A binary depends on neither the extents nor the device of its arrays."""
    q, calls = torch.zeros(2, 2, 256, variant.size, dtype=torch.bfloat16), []
    try:
        with (
            variant.applied(),
            patch.object(planning, "machine_of", return_value=machine),
            patch.object(Call, "on_tensors", return_value=None),
            patch.object(Call, "__call__", lambda call, *_: calls.append(call)),
        ):
            kernels.attention(q, q, q)
        report = calls[0].compiled.ptxas_report
    except Exception as error:
        return {"failure": measuring.summary_of(error)}
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
    if spilled > MOST_SPILLED_BYTES and variant.changes:
        return {"failure": f"it spills {spilled} bytes"}
    return {"spilled_bytes": spilled, "is_serialised": "serialized" in report}


@cache
def cases_for(bench, size):
    torch.manual_seed(0)
    made = (attention.forward(bench, size, *each) for _, each in attention.dense_shapes(bench))
    return [case._replace(peers=case.peers[:1]) for case in made]


def measure(bench, variant, rounds):
    with variant.applied():
        results = [attention.compare(bench, x, rounds) for x in cases_for(bench, variant.size)]
    ratios = [each["peers"][0].get("ratio") for each in results]
    return {"results": results, "mean": geometric_mean(ratios) if all(ratios) else None}


def print_result(row, columns):
    if "failure" in row:
        measuring.print_row(row["variant"], *[""] * (columns + 1), row["failure"])
        return
    cells = [
        f"{x['rate']:.3g}, {x['peers'][0].get('ratio', torch.nan):.2f}" for x in row["results"]
    ]
    notes = [f"spills {row['spilled_bytes']} bytes"] * bool(row["spilled_bytes"])
    notes += ["ptxas serialises its wgmmas"] * row["is_serialised"]
    measuring.print_row(row["variant"], *cells, f"{row['mean'] or torch.nan:.3f}", "; ".join(notes))


def ranked(rows):
    timed = [(row["variant"], row["mean"]) for row in rows if row.get("mean")]
    return sorted(timed, key=lambda each: -each[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[128], help="head dimensions")
    parser.add_argument("--rows", type=int, nargs="+", default=[128, 192])
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 176])
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    attention.add_options(parser, rounds=2, patience=40)
    options = parser.parse_args()
    bench = attention.CPU if options.cpu else attention.GPU
    machine = variants.machine_of(describe(bench.random(1), "a tensor").device)
    chosen = list(candidates(options, machine))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        built = list(pool.map(partial(build, machine), chosen))

    card, rows = measuring.card_of(bench.device), []
    shapes = [shape for shape, _ in attention.dense_shapes(bench)]
    measuring.print_head(card, "Variant", *shapes, "Mean", "Notes")
    with measuring.Worker(bench.device, options.patience) as worker:
        for variant, found in zip(chosen, built, strict=True):
            try:
                if "failure" not in found:
                    found |= worker(measure, bench, variant, options.rounds)
            except measuring.Failure as failure:
                found["failure"] = str(failure)
            rows.append({"variant": str(variant), **variant._asdict(), **found})
            print_result(rows[-1], len(shapes))
            panel = measuring.Panel("the time of cuDNN over ours", ranked(rows))
            measuring.write_files(options, card, rows, [panel])
    for size in options.sizes:
        for name, mean in ranked(row for row in rows if row["size"] == size)[:1]:
            print(f"\nThe best is {name}: {mean:.3f}")


if __name__ == "__main__":
    main()
