"""`gemm` of MXFP8, MXFP4 and NVFP4, against float64."""

import pytest
import torch

import cute
from cute.kernels import gemm, variants
from tests.kernels.gemm_support import check
from tests.tile.test_block_scaling import quantized

slow, gpu = pytest.mark.slow, pytest.mark.gpu
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
TYPES = {
    "mxfp8": (E4M3, E8M0),
    "mxfp4": (torch.uint8, E8M0),
    "nvfp4": (torch.float4_e2m1fn_x2, E4M3),
}


def operand(name, rows, depth, seed, device="cpu"):
    data, scales, values = (x.to(device) for x in quantized(name, rows, depth, 1, seed))
    return data.view(TYPES[name][0]), scales.view(TYPES[name][1]), values.double()


def check_ragged(name, device="cpu", shape=(130, 72, 352)):
    (a, of_a, x), (b, of_b, y) = (operand(name, n, shape[2], n, device) for n in shape[:2])
    check(gemm(a, b.T, scale_a=of_a, scale_b=of_b.T, out_dtype=torch.float32), x @ y.T)


@pytest.mark.parametrize("name", [pytest.param(x, marks=slow) for x in [*TYPES][:2]] + ["nvfp4"])
def test_as_loops(name):
    check_ragged(name, shape=(20, 24, 160))


@gpu
@pytest.mark.parametrize("name", TYPES)
def test_on_a_gpu(name):
    check_ragged(name, "cuda", (1000, 3000, 1056))


@slow
@pytest.mark.parametrize(
    ("name", "arch", "opcode"),
    [
        ("mxfp8", "sm_100a", "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale"),
        ("nvfp4", "sm_120a", "kind::mxf4nvf4.block_scale"),
        ("mxfp4", "sm_80", "mma.sync"),
    ],
)
def test_on_the_executor(checked, monkeypatch, name, arch, opcode):
    made, compile_for = [], variants.compile_for
    monkeypatch.setenv("CUTE_ARCH", arch)
    monkeypatch.setattr(
        variants, "compile_for", lambda *x: made.append(compile_for(*x)) or made[-1]
    )
    variants.clear_caches()
    check_ragged(name)
    variants.clear_caches()
    assert any(opcode in each.ptx and each.binary for each in made)


@slow
def test_a_batch_with_a_tensor_scale_and_an_epilogue(device):
    (a, of_a, x), (b, of_b, y) = (operand("nvfp4", n, 64, n, device) for n in (32, 24))
    whole, bias = torch.tensor(0.25, device=device), torch.randn(24, device=device)
    out = torch.ones(2, 16, 24, device=device)
    scales = {"scale_a": (of_a.view(2, 16, -1), whole), "scale_b": of_b.T}
    gemm(a.view(2, 16, -1), b.T, out, **scales, bias=bias, activation="relu", accumulate=True)
    check(out.flatten(0, 1), (x @ y.T / 4 + bias).relu() + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, s: (a, None), "needs them for both"),
        (lambda a, s: (a, s[:, :1]), r"`scale_a` needs \(8, 2\)"),
        (lambda a, s: (a, s.view(torch.uint8)), "`scale_a` holds Uint8"),
        (lambda a, s: (a, s.view(E4M3)), "`scale_b` holds Float8E8M0FNU"),
        (lambda a, s: (a.half(), s), "`a` holds Float16"),
    ],
)
def test_mistakes_are_refused(change, message):
    b, of_b, _ = operand("mxfp8", 8, 64, 0)
    a, of_a = change(b, of_b)
    with pytest.raises(cute.CuteError, match=message):
        gemm(a, b.T, scale_a=of_a, scale_b=of_b.T)
