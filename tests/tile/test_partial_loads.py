"""`tile.load` with `rows`, which Hopper turns into a lower TMA box and a narrower wgmma."""

import numpy as np
import pytest
import torch

import cute
from cute import tile
from tests.dialects.test_host_function import array
from tests.export.test_launch_plans import compare, described
from tests.helpers import refused

ROWS, DEPTH = 144, 64


@cute.kernel
def product(x, w, out, count, use: cute.Constexpr[str]):
    rows = tile.minimum(count, cute.arch.block_idx()[0] + ROWS) if use == "per block" else count
    acc, total = tile.zeros((64, ROWS)), tile.zeros((ROWS,))
    for step in tile.pipelined(x.shape[1] // DEPTH, stages=2):
        tokens = tile.load(x, (0, step * DEPTH), (ROWS, DEPTH), rows=rows)
        weights = tile.load(w, (0, step * DEPTH), (64, DEPTH))
        acc = tile.gemm(weights, tokens.T, acc)
        if use == "also summed":
            total += tokens.to(cute.Float32).sum(1)
    tile.store(out, (acc + total if use == "also summed" else acc).T, (0, 0), end=(count, None))


@cute.jit
def launch(x, w, out, count: cute.Int32, use: cute.Constexpr[str]):
    product(x, w, out, count, use).launch(grid=1, block=128)


def for_hopper(use, *arrays):
    aligned = [cute.runtime.from_dlpack(each, assumed_align=16) for each in arrays]
    return cute.compile[cute.GPUArch("sm_90a")](launch, *aligned, 1, use)


@pytest.mark.parametrize("use", ["only multiplied", "also summed", "per block"])
def test_the_needed_rows_are_right(device, use):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    x, w = (torch.randint(-3, 4, (n, 3 * DEPTH), device=device).half() for n in (ROWS, 64))
    exact = x.float() @ w.float().T + (use == "also summed") * x.float().sum(1, keepdim=True)
    compiled = for_hopper(use, x, w, out := torch.empty_like(exact))
    assert ("m64n88k16" in compiled.ptx) == (use == "only multiplied")
    assert "serializ" not in compiled.ptxas_report
    for count in (-1, 0, 3, 88, 89, 120, 143, 144, 1000):
        compiled(x, w, out.fill_(0.5), count)
        kept = max(count, 0)
        assert torch.equal(out[:kept], exact[:kept]) and (out[kept:] == 0.5).all()


def test_a_manifest_has_the_height_of_the_box(gpu, tmp_path):
    operands = [array(n, DEPTH, dtype=np.float16) for n in (ROWS, 64)]
    operands.append(array(ROWS, 64, dtype=np.float32))
    compiled = for_hopper("only multiplied", *(each.array for each in operands))
    architecture = described(compiled, tmp_path)
    for count, height in {1: 88, 97: 104, 500: ROWS}.items():
        compare(gpu, compiled, architecture, *operands, count)
        assert [DEPTH, height] in [list(box) for *_, box, _ in gpu.tensor_maps]


def test_rows_must_be_an_integer():
    @cute.kernel
    def body(x):
        tile.load(x, (0, 0), (8, 8), rows=2.5)

    with refused(cute.ArgumentError, "`rows` must be an integer"):
        body(np.zeros((8, 8), np.float32)).launch(grid=1, block=32)
