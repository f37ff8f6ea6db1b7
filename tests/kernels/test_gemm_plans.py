"""What can be known of the GEMM without a GPU."""

import re

import ml_dtypes
import numpy as np
import pytest

import cute
from cute.kernels import gemm
from cute.kernels.arrays import Result
from cute.kernels.layers import gated_linear
from cute.kernels.matmul import block_sparse, dense, int4, launching
from cute.kernels.matmul.heuristics import GemmKind, Problem, choose
from cute.kernels.variants import Machine
from tests.helpers import refused

HOPPER, SIZE = Machine("sm_90a", 132), 8192


def described(*shape, dtype=cute.BFloat16):
    return Result(dtype, shape).described((1, 0))


def dense_plan(dtype, out_dtype=cute.BFloat16):
    a, out = described(SIZE, SIZE, dtype=dtype), described(SIZE, SIZE, dtype=out_dtype)
    return dense._plan(a, a._replace(strides=(1, SIZE)), *[None] * 5, False, None, out)


SQUARE_ARRAY, SKINNY_ARRAY = described(SIZE, SIZE), described(16, SIZE)
PLANS = {
    "bf16": lambda: dense_plan(cute.BFloat16),
    "three warpgroups": lambda: dense._plan(
        *(described(*shape) for shape in [(2304, SIZE), (SIZE, 2048), (2048,)]),
        *(None, None, None, "gelu", False, None),
        described(2304, 2048),
    ),
    "fp8": lambda: dense_plan(cute.Float8E4M3FN),
    "sparse": lambda: block_sparse._plan(
        SQUARE_ARRAY, SQUARE_ARRAY, described(64, 64, dtype=cute.Boolean), 128, 128, SQUARE_ARRAY
    ),
    "int4": lambda: int4._plan(
        SKINNY_ARRAY,
        described(32, SIZE, 64, dtype=cute.Int16),
        described(64, SIZE),
        *(None, None, SIZE, 128, None),
        SKINNY_ARRAY,
    ),
}


@pytest.fixture
def binaries(monkeypatch, checked):
    found, compile_gemm = [], launching.compile_gemm

    def recording(*arguments):
        found.append(compile_gemm(*arguments))
        return found[-1]

    monkeypatch.setattr(launching, "compile_gemm", recording)
    return found


@pytest.mark.parametrize("name", PLANS)
def test_large_gemms_stay_in_registers_and_asynchronous(binaries, name):
    PLANS[name]()
    (compiled,) = binaries
    assert ("mma.sync" if name == "int4" else "wgmma.mma_async") in compiled.ptx
    assert "cp.async.bulk.tensor" in compiled.ptx
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", compiled.ptxas_report)) == {"0"}
    assert not re.search("warning|serializ|ignored|Performance Loss", compiled.ptxas_report)
    assert "shr.u16" not in compiled.ptx


@pytest.mark.slow
def test_both_mmas_of_a_gated_gemm_run_into_the_next_iteration(binaries):
    gated_linear._plan(*[SQUARE_ARRAY] * 3, "silu", True, *[SQUARE_ARRAY] * 3)
    assert re.search(r"wgmma.wait_group.sync.aligned\s+2;", binaries[0].ptx)
    assert "st.global" not in binaries[0].ptx, "TMA stores all three results, through one buffer"
    assert not re.search("serializ|[1-9]\\d* bytes spill", binaries[0].ptxas_report)


def test_linear_needs_few_binaries():
    problems = (
        Problem(GemmKind(cute.BFloat16), (m, *sizes), along_k="ab", has_few_binaries=True)
        for sizes in [(512, 2048), (4096, 4096), (4096, 14336), (128256, 4096)]
        for m in range(16, 4096, 48)
    )
    chosen = {(config, not split) for config, split, _ in (choose(x, HOPPER) for x in problems)}
    assert 8 < len(chosen) <= 16


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_120a"])
def test_other_targets(binaries, monkeypatch, arch):
    monkeypatch.setattr(dense, "machine_of", lambda _: Machine(arch, 108))
    dense_plan(cute.BFloat16)
    assert "mma.sync" in binaries[0].ptx and " 0 bytes spill stores" in binaries[0].ptxas_report
    if arch == "sm_80":
        with refused(cute.ArchitectureError, "fp8 needs sm_89"):
            dense_plan(cute.Float8E4M3FN)


@pytest.mark.parametrize(
    "shape",
    [(16, 8192, 8192), (8192, 16, 8192), (128, 128, 1 << 16), (1024,) * 3, (2304, 2048, 8192)],
    ids=str,
)
def test_the_heuristic_keeps_the_multiprocessors_busy(shape):
    config, split, _ = choose(Problem(GemmKind(cute.BFloat16), shape), HOPPER)
    tiles = cute.size(cute.ceil_div(shape[:2], config.tile[:2]))
    whole = tiles - (split.tiles if split else 0)
    waves = cute.ceil_div(whole, 132) + (1 / split.parts if split else 0)
    assert tiles / (132 * waves) > 0.7


@pytest.mark.parametrize(("along_k", "columns"), [("ab", 144), ("", 192)])
def test_a_tile_ends_inside_a_panel_only_if_its_operand_runs_along_k(along_k, columns):
    config, *_ = choose(Problem(GemmKind(cute.BFloat16), (1536,) * 3, along_k=along_k), HOPPER)
    assert config.tile[:2] == (128, columns)


def test_one_binary_serves_many_shapes(binaries):
    for m, n, k in [(8192, 8192, 8192), (8190, 16384, 1000), (33_000, 4096, 4104)]:
        dense._plan(described(m, k), described(k, n), *[None] * 5, False, None, described(m, n))
    assert len(binaries) == 3 and len(set(map(id, binaries))) < 3


def array(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


SQUARE, WIDE = array(8, 8), array(8, 16)
HUGE = np.broadcast_to(array(1, 1), (8, 1 << 31))


@pytest.mark.parametrize(
    ("operands", "options", "phrase"),
    [
        ((array(8, 4), SQUARE), {}, "cannot multiply `a` of (8, 4) by `b` of (8, 8)"),
        ((SQUARE, SQUARE, array(8, 9)), {}, "`out` needs (8, 8)"),
        ((SQUARE[0], SQUARE), {}, "`a` has the shape (8,)"),
        ((HUGE, HUGE.T), {}, "`a` has the shape (8, 2147483648)"),
        ((array(2, 8, 8), array(3, 8, 8)), {}, "do not broadcast"),
        ((SQUARE, array(8, 8, dtype=np.float32)), {}, "`a` holds Float16, but `b` holds Float32"),
        ((array(8, 8, dtype=np.int8), SQUARE), {}, "`a` holds Int8"),
        ((SQUARE, SQUARE, array(8, 8, dtype=ml_dtypes.float8_e5m2)), {}, "`out` holds"),
        ((SQUARE, SQUARE, array(8, 8)), {"out_dtype": np.float32}, "`out` holds Float16"),
        ((SQUARE, SQUARE), {"out_dtype": np.int32}, "cannot be int32"),
        ((SQUARE, SQUARE), {"bias": array(7)}, "does not broadcast to (8, 8)"),
        ((SQUARE, SQUARE), {"scale_a": array(8)}, "does not broadcast to (8, 1)"),
        ((array(2, 8, 8), SQUARE), {"bias": array(7)}, "does not broadcast to (2, 8, 8)"),
        ((array(2, 8, 8), SQUARE), {"scale_a": array(8)}, "does not broadcast to (2, 8, 1)"),
        ((SQUARE, SQUARE), {"scale_b": 2.0}, "`scale_b` must be an array"),
        ((SQUARE, SQUARE), {"activation": "relu'"}, "there is no activation"),
        ((SQUARE, array(8, 8), SQUARE), {}, "shares memory"),
        ((WIDE[:, :8], SQUARE, WIDE[:, 4:12]), {}, "shares memory"),
    ],
)
def test_bad_operands(operands, options, phrase):
    with refused(cute.ArgumentError, phrase, at="gemm("):
        gemm(*operands, **options)
