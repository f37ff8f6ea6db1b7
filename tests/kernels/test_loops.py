"""The library on the CPU when nothing is checked, which is as loops and in tiles of their own."""

import pytest
import torch

import cute
from cute import kernels
from cute.compiler.program import Program
from tests.kernels import test_rows as rows
from tests.kernels.gemm_support import check, matmul_f64
from tests.kernels.test_gemm_variants import by_groups, spread, unpacked


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(Program, "mlir", property(lambda _: pytest.fail("the executor ran")))
    return "cpu"


@pytest.mark.parametrize("name", rows.FUNCTIONS)
def test_rows(device, name):
    x = rows.hard_rows(1109, torch.bfloat16, device)
    rows.check(name, x[:9] if "norm" in name or name == "cross_entropy" else x)
    rows.check(name, rows.random(3, 70, 48)[:, 1:, :37], backward=True)
    rows.check(name, rows.random(2, 70_001))


def test_a_large_mean_costs_the_variance_nothing(device):
    rows.check("layernorm", rows.random(4, 1109) + 1e6)


def test_a_mean_loss(device):
    x = rows.random(5000, 37)
    exact = rows.exact_loss(x.double(), rows.labels(x), "mean")
    rows.assert_near(kernels.cross_entropy(x, rows.labels(x)), exact)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_transpose(device, dtype):
    x = (30 * rows.random(2, 301, 270)).to(dtype)
    assert torch.equal(kernels.transpose(x), x.mT)


@pytest.mark.parametrize(
    ("dtype", "order", "shape"),
    [(torch.float32, "row", (300, 531, 277)), (torch.bfloat16, "column", (3, 100, 600))],
)
def test_gemm(matrix, dtype, order, shape):
    m, n, k = shape
    a, b, bias = (
        matrix(2, m, k, dtype=dtype),
        matrix(2, k, n, order=order, dtype=dtype),
        matrix(1, n),
    )
    exact = torch.nn.functional.gelu(matmul_f64(a, b) + bias)
    check(kernels.gemm(a, b, bias=bias, activation="gelu"), exact)


def test_the_other_gemms(matrix):
    a, b, sizes = matrix(100, 300), matrix(3, 300, 40), [17, 0, 80]
    check(kernels.grouped_gemm(a, b, torch.tensor(sizes)), by_groups(a, b, sizes))
    weights = kernels.pack_int4(b[0], 32)
    check(kernels.gemm_int4(a, weights), matmul_f64(a, unpacked(weights)))
    mask = torch.arange(30).view(3, 10) % 4 == 0
    kept = a * spread(mask, (48, 32), a.shape)
    check(kernels.block_sparse_gemm(a, b[0], mask, (48, 32)), matmul_f64(kept, b[0]))
    a, b = a.to(torch.float8_e4m3fn), b[0].to(torch.float8_e5m2)
    check(kernels.gemm(a, b), matmul_f64(a, b))


def test_a_call_that_is_checked_has_a_plan_of_its_own():
    x = rows.random(1, 24_000)  # No block of a GPU can hold it.
    plain = kernels.softmax(x)
    with cute.testing.checked():
        torch.testing.assert_close(kernels.softmax(x), plain)
        torch.testing.assert_close(torch.from_numpy(kernels.softmax(x.numpy())), plain)
    assert torch.equal(kernels.softmax(x), plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, queries, causal", [(torch.bfloat16, 150, True), (torch.float16, 3, False)]
)
def test_attention_and_its_gradients(dtype, queries, causal):
    given = [torch.randn(1, 2, x, 40).to(dtype).requires_grad_() for x in (queries, 150, 150)]
    exact = [each.detach().double().requires_grad_() for each in given]
    found = kernels.attention(*given, causal)
    wanted = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=causal)
    weights = torch.randn_like(found)
    found.backward(weights)
    wanted.backward(weights.double())
    for x, y in [(found, wanted), *((a.grad, b.grad) for a, b in zip(given, exact, strict=True))]:
        assert (x - y).norm() / y.norm() < 2 * torch.finfo(dtype).eps
