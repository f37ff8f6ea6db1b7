"""Resources, MMAs and tiles; the text, the JSON and the command."""

import gc
import json
import re
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest

import cute
from cute import Float16, Float32, Layout, arch, tile
from cute.cli import main
from cute.explain import report as records
from cute.explain.resources import occupancy
from cute.isa.target import named
from cute.runtime import make_fake_compact_tensor, make_fake_tensor
from cute.tile.analysis.conversions import scratch_candidates
from cute.tile.compiler import backend_for
from tests.explain.support import explained, floats, launching

ROOT = Path(__file__).resolve().parents[2]
MANUAL = ROOT / "docs/explain.md"


@pytest.mark.parametrize(
    ("target", "threads", "registers", "shared_bytes", "blocks", "limit"),
    [  # As the CUDA toolkit's cuda_occupancy.h computes them.
        ("sm_90a", 32, 16, 0, 32, "blocks"),
        ("sm_90a", 96, 41, 0, 13, "registers"),
        ("sm_90a", 128, 32, 115_712, 2, "shared memory"),
        ("sm_90a", 128, 32, 115_713, 1, "shared memory"),
        ("sm_86", 1000, 32, 0, 1, "warps"),
        ("sm_80", 1024, 65, 0, 0, "registers"),
    ],
)
def test_occupancy(target, threads, registers, shared_bytes, blocks, limit):
    found = occupancy(named(target), threads, registers, shared_bytes)
    assert (found.blocks, found.limited_by) == (blocks, (limit,))


@cute.kernel
def reverse(x, count: cute.Constexpr):
    lane = arch.thread_idx()[0]
    values = [x[lane + 1024 * each] for each in range(count)]
    arch.sync_threads()
    for each in cute.range_constexpr(count):
        x[lane + 1024 * each] = values[-1 - each]


def test_each_kernel_has_its_own_resources_and_launch():
    @cute.jit
    def launch(x, threads):
        reverse(x, 1).launch(grid=(cute.size(x) // 100, 2), block=threads * 2, smem=threads * 100)
        reverse(x, 40).launch(block=1024, min_blocks_per_mp=2)

    small, large = (report := cute.compile(launch, floats(500), 24).explain()).kernels
    assert (small.grid, small.block, small.shared_bytes) == ((5, 2, 1), (48, 1, 1), 2400)
    assert small.registers < large.registers == 32
    assert small.spill_store_bytes == 0 < large.spill_store_bytes <= large.stack_bytes
    assert small.accesses[0].sectors.touched == (4 + 2) / 2
    assert "! spills" in str(report)


def test_a_launch_of_unknown_size_is_not_guessed():
    @cute.jit
    def launch(x):
        reverse(x, 1).launch(block=x.shape[0])

    found = explained(launch, make_fake_compact_tensor(Float32, (cute.sym_int(),)))
    assert found.block == (None, 1, 1) and found.occupancy is None
    assert {each.unknown for each in found.accesses} == {"the block's size depends on `x.shape[0]`"}


def test_a_launch_that_is_not_reached_has_unknown_arguments():
    @cute.jit
    def launch(x):
        if cute.size(x) > 100:
            reverse(x, 1).launch(block=32)

    load, _ = explained(launch, floats(32)).accesses
    assert load.is_upper_bound and "do not reach" in load.notes[-1]


def test_a_function_without_kernels():
    @cute.jit
    def double(n):
        return n * 2

    assert str(cute.compile(double, 1).explain()).endswith("launches no kernel")


def test_the_arguments_are_not_kept_alive():
    compiled = cute.compile(launching(fma), x := floats(32))
    watched = weakref.ref(x)
    del x
    gc.collect()
    assert watched() is None and compiled.explain().kernels


@cute.kernel
def fma(x):
    mma = cute.make_tiled_mma(cute.nvgpu.MmaUniversalOp(Float32))
    a, b, c = (cute.make_rmem_tensor(s, Float32) for s in [(1, 2, 5), (1, 3, 5), (1, 2, 3)])
    for each in (a, b, c):
        each.fill(x[0])
    cute.gemm(mma, c, a, b, c)
    x[0] = c[0]


def test_mmas_without_tensor_cores():
    (found,) = explained(launching(fma), floats(1)).mmas
    assert (found.instruction, found.count) == ("fma.f32", 30)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_tile_gemm_has_the_instructions_of_its_ptx(target):
    matmul = runpy.run_path(str(ROOT / "examples/13_tile_gemm.py"))["matmul"]
    x = make_fake_tensor(Float16, (256, 256), (256, 1), assumed_align=16)
    compiled = cute.compile[cute.GPUArch(target)](matmul, x, x, x, (128, 64, 64), 2)
    (found,) = compiled.explain().kernels
    (mma,) = found.mmas
    assert "tile.gemm" in mma.place.source and mma.instruction in compiled.ptx
    assert all(x.instruction in compiled.ptx and not x.unknown for x in found.accesses)
    assert not any(each.banks.conflicts for each in found.accesses if each.banks)
    left = next(each for each in found.tiles if each.place.source.startswith("left"))
    assert (left.space, left.layout) == ("shared", "S<3,3,3> o 0 o (128,64):(64,1)")
    assert {each.registers for each in found.tiles if each.type == "f32[128,64]"} == {32}
    if target == "sm_90a":
        assert mma.count == 4 and mma.notes[0].count("128-byte swizzle") == 2
        assert found.accesses[0].notes == ("a box of 64 x 128, with the 128-byte swizzle",)


@pytest.mark.parametrize(
    ("target", "method", "shuffles", "shared_bytes"),
    [
        (Layout((64, (2, 2)), (4, (2, 1))), "registers", 0, 0),
        (Layout(((2, 16, 2), 4), ((64, 4, 128), 1)), "shuffles", 4, 0),
        (Layout((64, 4), (1, 64)), "shared", 0, 1024),
    ],
)
def test_what_a_change_of_layout_costs(target, method, shuffles, shared_bytes):
    source, x = Layout((64, 4), (4, 1)), make_fake_compact_tensor(Float32, (256,), assumed_align=16)

    @cute.kernel
    def kernel(x):
        first = tile.pin(tile.load(x, (0,), (256,)), source)
        tile.store(x, tile.pin(tile.pin(first, target) + 1, source), (0,))

    compiled = cute.compile(launching(kernel, block=64), x)
    change, back = compiled.explain().kernels[0].layout_changes
    assert (change.method, change.shuffles, change.shared_bytes) == (method, shuffles, shared_bytes)
    assert (change.source, change.target) == (str(source), str(target))
    assert "`first`" in change.tile and "tile.store" in change.place.source
    # One more tells each warp its number.
    assert compiled.ptx.count("shfl.sync") == change.shuffles + back.shuffles + 1


def test_a_tile_that_is_narrow_for_lack_of_alignment_says_so():
    @cute.kernel
    def kernel(x, y):
        tile.store(y, tile.load(x, (0, 0), (8, 32)), (0, 0))

    launch = cute.jit(lambda x, y: kernel(x, tile.aligned(y)).launch(block=32))
    report = cute.compile(launch, floats(8, 32), floats(8, 32)).explain()
    load, *others = report.kernels[0].accesses
    assert load.bytes == 4 and "tile.aligned" in load.notes[0]
    assert "!     8 x ld.global" in str(report) and "tile.aligned" not in str(others)


def test_a_shared_tile_reports_its_shared_layout():
    target = named("sm_90a")
    hardware = [backend_for(target).shared_layout((16, 128), 2, axis) for axis in (0, 1)]
    for each in (*hardware, *scratch_candidates((4, 3, 32), 4, target)):
        layout = each.as_layout()
        assert all(layout(at) * each.item == each(list(at)) for at in np.ndindex(each.shape))


MODULE = """
import cute
print("importing")

@cute.kernel
def kernel(x):
    shared = cute.utils.SmemAllocator().allocate_tensor(cute.Float32, 1024)
    shared[cute.arch.thread_idx()[0] * 32] = x[0]

@cute.jit
def spread(x=cute.runtime.make_fake_compact_tensor(cute.Float32, (8,))):
    kernel(x).launch(block=32)

number = 3

def build(size):
    return cute.compile(spread)
"""


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "to_explain.py").write_text(MODULE)
    assert main(["explain", f"{file}:spread", "--arch", "sm_86", "--arch", "sm_90a", "--json"]) == 0
    reports = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(each["format"], each["arch"]) for each in reports] == [(1, "sm_86"), (1, "sm_90a")]
    store = reports[0]["kernels"][0]["accesses"][1]
    assert (store["place"]["line"], store["banks"]["conflicts"]) == (8, 31)
    assert main(["explain", "to_explain:spread"]) == 0
    assert "32-way bank conflict" in capsys.readouterr().out
    for name, problem in {
        "number": "not compiled",
        "kernel": "is a kernel",
        "x": "has no x",
        "build": "needs (size)",
    }.items():
        assert main(["explain", f"to_explain:{name}"]) == 1
        assert problem in capsys.readouterr().err


def test_the_manual_names_every_field_of_the_json():
    kinds = [x for x in vars(records).values() if hasattr(x, "__dataclass_fields__")]
    named_there = set(re.findall(r"`(\w+)`", MANUAL.read_text().partition("## JSON")[2]))
    assert (
        len(kinds) > 5 and {x for each in kinds for x in each.__dataclass_fields__} <= named_there
    )
