"""`tile.gemm` as loops: each instruction, each way to pack, and where the result is written."""

import pytest
import torch

import cute
from cute import tile
from cute.runtime import cpus
from cute.tile.backends.cpu import dot_products, processor
from tests.helpers import refused
from tests.tile.test_loops import loop

BF16, I8, U8 = torch.bfloat16, torch.int8, torch.uint8
SLOW = pytest.mark.slow


def integers(*shape, dtype):
    """Bytes have their whole range. Floats are small, so that their sums are exact."""
    low, high = (-8, 8) if dtype.is_floating_point else (0, 255)
    return torch.randint(low, high + 1, shape).to(dtype)


@pytest.mark.parametrize(
    "a_type, b_type, shape, transposed",
    [
        (BF16, BF16, (13, 80, 34), ""),
        pytest.param(BF16, BF16, (7, 80, 38), "ab", marks=SLOW),
        (I8, I8, (7, 80, 36), ""),
        (U8, U8, (7, 16, 36), "b"),
        pytest.param(BF16, BF16, (1, 16, 2), "b", marks=SLOW),
        pytest.param(BF16, BF16, (5, 16, 7), "", marks=SLOW),  # K is not a whole number of pairs.
        pytest.param(BF16, BF16, (5, 17, 8), "b", marks=SLOW),
        pytest.param(I8, I8, (1, 32, 4), "b", marks=SLOW),
        pytest.param(I8, I8, (3, 16, 6), "a", marks=SLOW),
        pytest.param(torch.float32, torch.float32, (3, 1, 5), "", marks=SLOW),
        pytest.param(torch.float32, torch.float32, (9, 70, 1), "ab", marks=SLOW),
        pytest.param(torch.float64, torch.float64, (8, 35, 9), "b", marks=SLOW),
    ],
)
def test_a_product_is_exact(a_type, b_type, shape, transposed):
    m, n, k = shape

    def kernel(a, b, c):
        left, right = tile.load(a, (0, 0), (m, k)), tile.load(b, (0, 0), (k, n))
        tile.store(c, tile.gemm(left, right, tile.load(c, (0, 0), (m, n))))

    a, b = integers(m, k, dtype=a_type), integers(k, n, dtype=b_type)
    a, b = (x.T.contiguous().T if name in transposed else x for name, x in {"a": a, "b": b}.items())
    wide = torch.promote_types(a_type, torch.float32) if a_type.is_floating_point else torch.int32
    c = torch.randint(-99, 99, (m, n)).to(wide)
    wanted = a.double() @ b.double() + c
    loop(kernel, a, b, c)
    assert torch.equal(c.double(), wanted)


def test_packed_dot_products_need_the_feature_and_whole_groups():
    plain = processor.Processor(64, 32)
    packed = plain._replace(dot_products=frozenset({"avx512bf16", "avx512vnni"}))
    floats, whole = (cute.BFloat16, cute.BFloat16, cute.Float32), (cute.Int8, cute.Int8, cute.Int32)
    cases = [(packed, 16, 4), (packed, 16, 2), (packed, 8, 4), (plain, 16, 4)]
    found = [
        [dot_products.choose(p, *x, (1, n, k)).group for x in (floats, whole)] for p, n, k in cases
    ]
    assert found == [[2, 4], [2, 1], [1, 1], [1, 1]]


def test_results_that_a_branch_passes_on_or_swaps_stay_apart():
    def kernel(a, out):
        x = tile.load(a, (0, 0), (16, 16))
        for step in cute.range(a.shape[0] // 8):
            first, second = x @ x, x @ x.T
            if step == 1:
                first, second = second.T + 1, first
            tile.store(out, first - 2 * second, (step, 0, 0))

    a = integers(16, 16, dtype=torch.float32)
    loop(kernel, a, out := torch.zeros(2, 16, 16))
    assert torch.equal(out, torch.stack([a @ a - 2 * a @ a.T, a @ a.T + 1 - 2 * a @ a]))


def test_the_environment_can_switch_avx512_off(monkeypatch):
    monkeypatch.setenv(cpus.SETTING, "avx2")
    assert processor.this_machine().vector_bytes <= 32 and not processor.this_machine().dot_products
    test_a_product_is_exact(BF16, BF16, (13, 80, 34), "")
    monkeypatch.setenv(cpus.SETTING, "avx3")
    with refused(cute.ArgumentError, "CUTE_CPU_CAPABILITY is 'avx3'"):
        test_a_product_is_exact(BF16, BF16, (13, 80, 34), "")
