"""How the configuration that the GEMMs' model chooses compares with those near it.

    python benchmarks/gemm_configs.py [--only TEXT] [--best 8] [--json FILE] [--compile PART PARTS]

For each case of `gemm.py` it times the model's best few tilings, and its choice with one setting
changed, each alternating with the peer. Each result is checked. With `--compile`, it only puts that
part of the binaries in the cache, so that several processes can share the work.
"""

import argparse
import json
import zlib
from functools import partial
from pathlib import Path
from unittest.mock import patch

import gemm
from measuring import time_round

from cute.kernels import variants
from cute.kernels.matmul import heuristics
from cute.kernels.matmul.config import Tiling
from cute.kernels.matmul.costs import costs_for

FLOP_PER_CANDIDATE = 4e12


def neighbours(problem, machine, chosen):
    config, split, _ = chosen
    changed = [config._replace(group_m=group_m) for group_m in (8, 32)]
    changed += [config._replace(evict_first=x) for x in ("", config.evict_first + "c")]
    yield from (Tiling(each, split) for each in changed)
    if min(config.tile[:2]) <= 64:
        shape = problem.kind, machine, config.tile[:2], config.is_transposed, config.cluster
        for blocks, depth in [(2, config.tile[2] // 2), (2, None), (1, config.tile[2] * 2)]:
            other = heuristics.with_hints(problem, heuristics.configured(*shape, blocks, depth))
            if other.stages > 1 and other.tile[2] <= 256:
                yield from (Tiling(other, x) for x in list(heuristics.splits(problem, other))[:2])


def candidates(problem, machine, count):
    """The model's choice comes first. Each shape of tile comes with its best split, and none."""
    estimate = partial(heuristics.nanoseconds, problem, costs=costs_for(machine.target))
    ranked = sorted(heuristics.options(problem, machine), key=estimate)
    first = {}
    for config, split, _ in ranked:
        first.setdefault((config, not split), Tiling(config, split))
    best = list(first.values())[:count]
    return list(dict.fromkeys([*best, *neighbours(problem, machine, best[0])]))


def problem_of(case):
    class Found(Exception):
        pass

    def stop(*arguments):
        raise Found(*arguments)

    variants.clear_caches()
    try:
        with patch.object(heuristics, "choose", stop):
            case.ours()
    except Found as found:
        return found.args


def is_in_part(tiling, part, parts):
    return zlib.crc32(repr(tiling.config).encode()) % parts == part


def measure(case, problem, machine, tiling):
    error = gemm.error_of(case.ours(), case)
    ours, peer = time_round(case[:2], min(max(int(FLOP_PER_CANDIDATE / case.flop), 4), 12))
    return {
        "config": tiling.config._asdict(),
        "split": tiling.split,
        "model": heuristics.nanoseconds(problem, tiling, costs_for(machine.target)) / 1e3,
        "microseconds": ours * 1e6,
        "ratio": peer / ours if error < case.tolerance else 0,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases with such titles")
    parser.add_argument("--best", type=int, default=8, help="how many of the model's to time")
    parser.add_argument("--json", type=Path, help="also write every figure, a line for each case")
    parser.add_argument("--compile", type=int, nargs=2, metavar=("PART", "PARTS"))
    options = parser.parse_args()
    for title, shape, make in gemm.cases():
        if make is gemm.thread_level or not any(each in title for each in options.only):
            continue
        (problem, machine), rows = problem_of(case := make(*shape)), []
        for tiling in candidates(problem, machine, options.best):
            variants.clear_caches()
            with patch.object(heuristics, "choose", return_value=tiling):
                if not options.compile:
                    rows.append(measure(case, problem, machine, tiling))
                elif is_in_part(tiling, *options.compile):
                    case.ours()
        if rows:
            best = max(rows, key=lambda row: row["ratio"])
            wrong = sum(not row["ratio"] for row in rows)
            print(
                f"{title} {shape}: {rows[0]['ratio']:.3f}; {wrong} wrong; best {best['ratio']:.3f}",
                *best["config"].values(),
                best["split"],
                flush=True,
            )
            if options.json:
                with options.json.open("a") as file:
                    print(json.dumps({"case": title, "shape": shape, "rows": rows}), file=file)


if __name__ == "__main__":
    main()
