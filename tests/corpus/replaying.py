"""Compiles recorded modules, and compares what two commits made of them."""

import hashlib
import re
from collections import Counter

import cute
from cute.dialects.ir.context import has_tiles
from cute.dialects.targets.nvidia import nvptx, ptxas
from cute.isa.target import named
from cute.tile.compiler import lower_tiles

COUNTED = {
    "MMAs": ("cute.gemm",),
    "copies": ("isa.tma_load", "isa.tma_store", "isa.cp_async", "isa.ldmatrix", "isa.stmatrix"),
    "waits": ("isa.wgmma_wait", "isa.cp_async_wait", "isa.bulk_wait", "isa.mbarrier_wait"),
    "barriers": ("isa.barrier_sync", "isa.barrier_arrive", "isa.cluster_wait"),
    "shuffles": ("isa.shuffle",),
}
RESOURCES = {"registers": r"Used (\d+) registers", "spills": r"(\d+) bytes spill stores"}


def _total(pattern, text):
    return sum(map(int, re.findall(pattern, text)))


def measure(stop_at, job):
    """The figures of one module for one target. `stop_at` is "cute", "ptx" or "cubin"."""
    file, name = job
    text, target = file.read_text(), named(name)
    try:
        text = lower_tiles(text, target) if has_tiles(text) else text
        ops = Counter(re.findall(r'"((?:isa|cute)\.\w+)"\(', text))
        figures = {kind: sum(ops[each] for each in names) for kind, names in COUNTED.items()}
        figures["shared bytes"] = _total(r"cute\.shared_bytes = (\d+)", text)
        if stop_at != "cute":
            ptx = nvptx.to_ptx(text, target)
            figures["ptx"] = hashlib.sha256(ptx.encode()).hexdigest()[:16]
        if stop_at == "cubin":
            report = ptxas.assemble(ptx, target).report
            figures |= {kind: _total(pattern, report) for kind, pattern in RESOURCES.items()}
            figures["serialized wgmmas"] = report.count("serialized")
    except cute.CuteError as error:
        return {"error": type(error).__name__}
    return figures


def compare(before, after):
    """Print each module whose figures differ. The result is whether any has grown."""
    outcomes = Counter()
    for name in sorted(before.keys() & after.keys()):
        old, new = before[name], after[name]
        changes = {key: (old[key], new[key]) for key in old if old[key] != new.get(key, old[key])}
        has_same_ptx = "ptx" in old.keys() & new.keys() and not changes.pop("ptx", None)
        if old.get("error") != new.get("error"):
            outcome, changes = "worse" if "error" in new else "better", {"error": (old, new)}
        elif changes:
            outcome = "worse" if any(a < b for a, b in changes.values()) else "better"
        else:
            outcome = (
                "refused" if "error" in old else "same PTX" if has_same_ptx else "same figures"
            )
        outcomes[outcome] += 1
        if changes:
            print(outcome, name, ", ".join(f"{key} {a} -> {b}" for key, (a, b) in changes.items()))
    print(dict(outcomes))
    return "worse" in outcomes
