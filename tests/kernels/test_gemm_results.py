"""`gemm` against float64."""

import threading

import numpy as np
import pytest
import torch
from torch.nn import functional

import cute
from cute.kernels import gemm, linear, variants
from cute.kernels.matmul import dense
from tests.helpers import refused
from tests.kernels.gemm_support import check, matmul_f64, only_on_a_gpu

SHAPES = [(128, 256, 64), (2, 8, 2), (3, 520, 72), (264, 8, 8), (296, 280, 129)]
ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@pytest.mark.parametrize(
    ("orders", "multiple"),
    [
        (("row", "row", "row"), 8),
        (("column", "column", "row"), 8),
        (("row", "column", "column"), 8),
        (("column", "row", "row"), 1),
    ],
    ids=str,
)
def test_ragged_shapes_in_each_order(matrix, tiled, orders, multiple):
    tiled((128, 64))
    for m, n, k in SHAPES if multiple > 1 else [(1, 1, 1), (301, 277, 129)]:
        a, b, whole = (
            matrix(*shape, order=order, multiple=multiple)
            for shape, order in zip([(m, k), (k, n), (m + 8, n + 8)], orders, strict=True)
        )
        check(gemm(a, b, out=whole.fill_(torch.nan)[:m, :n]), matmul_f64(a, b))
        assert whole[m:].isnan().all() and whole[:, n:].isnan().all()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((128, 256), {"cluster": (2, 1), "multiprocessors": 10}),
        ((192, 128), {"cluster": (1, 2), "multiprocessors": 14, "transposed": True}),
    ],
    ids=str,
)
def test_whole_waves_and_then_split_k(matrix, tiled, shape, options):
    tiled(shape, split=True, **options)
    a, b, bias = matrix(2, 650, 200), matrix(200, 264), matrix(2, 1, 264)
    check(gemm(a, b, bias=bias, activation="relu"), (matmul_f64(a, b) + bias).relu())


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((128, 144), {"cluster": (2, 1)}),
        ((208, 128), {"transposed": True, "split": True}),
        ((192, 192), {"cluster": (2, 1)}),
    ],
    ids=str,
)
def test_tiles_of_odd_sizes(matrix, tiled, shape, options):
    tiled(shape, **options)
    a, b = matrix(450, 200), matrix(200, 296, order="column")
    check(gemm(a, b), matmul_f64(a, b))


def test_split_k_accumulates_in_float32_and_is_deterministic(matrix):
    a, b = matrix(5, 20_000), matrix(20_000, 72)
    # Parts that were rounded to bfloat16 would lose all that is left when these cancel.
    a[:, 0], a[:, -1], b[0], b[-1] = 64, -64, 64, 64
    result = gemm(a, b)
    check(result, matmul_f64(a, b))
    assert torch.equal(result, gemm(a, b))


def test_batches_broadcast(matrix):
    a, b = matrix(2, 1, 70, 64), matrix(1, 64, 40).expand(3, -1, -1)
    residual = matrix(3, 70, 40, dtype=torch.float32)
    check(gemm(a, b, bias=residual), matmul_f64(a, b) + residual)


def test_a_batch_times_one_matrix(matrix):
    a, b = matrix(3, 2, 7, 64), matrix(64, 40)
    check(gemm(a, b), matmul_f64(a, b))
    check(gemm(a, b, out=matrix(3, 2, 7, 40)), matmul_f64(a, b))


def test_strided_and_broadcast_operands(matrix):
    a, b = matrix(200, 300)[::2, ::3], matrix(1, 64).expand(100, 64)
    check(gemm(a, b), matmul_f64(a, b))
    shifted = matrix(64, 72)[:, 1:65]
    check(gemm(shifted, shifted), matmul_f64(shifted, shifted))


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty(matrix, shape):
    m, n, k = shape
    out = matrix(m, n).fill_(torch.nan)
    assert torch.equal(gemm(matrix(m, k), matrix(k, n), out=out), torch.zeros_like(out))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_their_derivatives(matrix, name):
    a, b = matrix(64, 8, dtype=torch.float32) * 2, torch.eye(8)
    a[0, :4] = torch.tensor([-200, 200, -30, 30])
    ours, exact = a.clone().requires_grad_(), a.double().requires_grad_()
    results = gemm(ours, b.to(a.device), activation=name), ACTIVATIONS[name](exact)
    for each in results:
        each.backward(torch.ones_like(each))
    for got, wanted in (results, (ours.grad, exact.grad)):
        torch.testing.assert_close(got.double(), wanted, rtol=1e-5, atol=3e-6)


def test_a_function_is_traced_again_when_what_it_reads_changes(matrix):
    a, b, limits = matrix(40, 64), matrix(64, 40), [1.0]

    def clipped(x):
        return cute.where(x > limits[0], limits[0], x)

    for limits[0] in (1.0, 3.0):
        check(gemm(a, b, activation=clipped), matmul_f64(a, b).clamp(max=limits[0]))


def test_float32_is_exact_unless_tf32_is_asked_for(matrix, tiled):
    tiled((128, 128))
    a, b = matrix(130, 100, dtype=torch.float32), matrix(100, 136, dtype=torch.float32)
    check(gemm(a, b), matmul_f64(a, b))
    cut = ((x.view(torch.int32) & -(1 << 13)).view(torch.float32) for x in (a, b))
    check(gemm(a, b, tf32=True), matmul_f64(*cut))


@pytest.mark.parametrize("fast", [False, True])
def test_fp8_with_scales(matrix, tiled, fast):
    tiled((128, 128))
    a = matrix(130, 400, dtype=torch.float8_e4m3fn)
    b = matrix(400, 144, order="row" if fast else "column", dtype=torch.float8_e5m2)
    rows, columns = matrix(130, 1, dtype=torch.float32), matrix(1, 144, dtype=torch.float32)
    scale_a, scale_b = (rows[0, 0], columns[0, :1]) if fast else (rows, columns)
    result = gemm(a, b, scale_a=scale_a, scale_b=scale_b, fast_accumulation=fast)
    check(result, matmul_f64(a, b) * scale_a * scale_b)


@only_on_a_gpu
def test_a_sum_of_fp8_is_promoted(matrix):
    a = matrix(2048, 16384).abs().to(torch.float8_e4m3fn)
    check(gemm(a, a.T, out_dtype=torch.float32), matmul_f64(a, a.T), tolerance=1e-3)


def test_gradients_are_summed_over_what_was_broadcast(matrix, tiled):
    tiled((64, 64))
    given = matrix(2, 1, 40, 64), matrix(3, 64, 48) / 8, matrix(1, 48)[0]
    ours, exact = (
        [x.to(t).clone().requires_grad_() for x in given] for t in (given[0], torch.double)
    )
    gradient = matrix(2, 3, 40, 48)
    gemm(*ours[:2], bias=ours[2], activation="silu").backward(gradient)
    functional.silu(exact[0] @ exact[1] + exact[2]).backward(gradient.double())
    for got, wanted in zip(ours, exact, strict=True):
        check(got.grad, wanted.grad, tolerance=4e-3)


def test_gradients_that_are_not_known_are_refused(matrix):
    a, b = matrix(40, 64).requires_grad_(), matrix(64, 40)
    for options in ({"activation": lambda x: x}, {"out": matrix(40, 40)}):
        with pytest.raises(cute.ArgumentError, match="no backward pass"):
            gemm(a, b, **options)


def test_torch_compile_sees_one_graph(matrix, tiled):
    tiled((64, 64))

    power = [2]
    raised = cute.kernels.register_activation(lambda x: x ** power[0])

    def layer(x, w, out):
        gemm(x.detach(), w, out, activation=raised)
        return gemm(x, w) + 1

    compiled, w = (
        torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"),
        matrix(64, 48),
    )
    for rows, power[0] in [(40, 2), (56, 1)]:
        x, out, gradient = matrix(rows, 64).requires_grad_(), matrix(rows, 48), matrix(rows, 48)
        (result := compiled(x, w, out)).backward(gradient)
        check(result, matmul_f64(x, w) + 1, tolerance=4e-3)
        check(out, matmul_f64(x, w) ** power[0])
        check(x.grad, matmul_f64(gradient, w.T))


def test_torch_compile_distinguishes_closures(matrix):
    a, b = matrix(40, 64), matrix(64, 40)
    compiled = torch.compile(lambda function: gemm(a, b, activation=function), backend="eager")

    def times(factor):
        return lambda x: x * factor

    for factor in (2, 3):
        check(compiled(times(factor)), factor * matmul_f64(a, b))


def test_without_wgmma(matrix, tiled, monkeypatch, device):
    tiled((128, 128), multiprocessors=8, split=True)
    arch = "sm_80" if device == "cpu" else cute.utils.HardwareInfo().get_arch().removesuffix("a")
    monkeypatch.setattr(dense, "machine_of", lambda _: variants.Machine(arch, 8))
    a, b = matrix(300, 201, multiple=8), matrix(201, 264)
    check(gemm(a, b), matmul_f64(a, b))


def test_offsets_past_32_bits(matrix, device):
    """Only the pages that are touched take memory."""
    whole = torch.empty(40, 1 << 26, device=device, dtype=torch.bfloat16)
    a, out, b = whole[:, :64].normal_(), whole[:, 64:104], matrix(64, 40)
    check(gemm(a, b, out=out), matmul_f64(a, b))
    check(gemm(a[:, 1:], b[1:]), matmul_f64(a[:, 1:], b[1:]))


@only_on_a_gpu
@pytest.mark.parametrize(
    "shape", [(4097, 4097, 1025), (2304, 2048, 4096), (16, 8192, 8192), (70_000, 40_000, 64)]
)
def test_large_shapes(matrix, shape):
    m, n, k = shape
    a, b = matrix(m, k), matrix(k, n)
    check(gemm(a, b)[-4097:], matmul_f64(a[-4097:], b))


@only_on_a_gpu
def test_graph_capture_uses_the_current_stream(matrix):
    a, b, out = matrix(16, 20_000), matrix(20_000, 256), matrix(16, 256)
    gemm(a, b, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gemm(a, b, out=out)
    a.normal_()
    graph.replay()
    check(out, matmul_f64(a, b))


def test_threads_that_have_no_context_yet(matrix):
    problems = [(matrix(40, 64), matrix(64, 40), matrix(40, 40)) for _ in range(8)]
    variants.clear_caches()
    threads = [threading.Thread(target=gemm, args=problem) for problem in problems]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for a, b, out in problems:
        check(out, matmul_f64(a, b))


@only_on_a_gpu
def test_cupy(matrix):
    cupy = pytest.importorskip("cupy")
    a, b = matrix(13, 20_001, dtype=torch.float16), matrix(20_001, 200, dtype=torch.float16)
    result = gemm(cupy.from_dlpack(a), cupy.from_dlpack(b))
    assert isinstance(result, cupy.ndarray)
    check(torch.from_dlpack(result), matmul_f64(a, b))


def test_numpy_with_a_reversed_view():
    a, b = np.random.default_rng(0).standard_normal((2, 72, 72)).astype(np.float16)
    result = gemm(a[::-1], b.T, out_dtype=np.float32)
    assert isinstance(result, np.ndarray) and result.dtype == np.float32
    check(torch.from_numpy(result), matmul_f64(*map(torch.from_numpy, (a[::-1].copy(), b.T))))


def test_an_activation_must_keep_the_shape():
    a = torch.ones(8, 8, dtype=torch.bfloat16)
    with refused(cute.ArgumentError, "the activation is given"):
        gemm(a, a, activation=lambda x: x.sum(1))


@pytest.mark.parametrize(
    ("shape", "cluster", "rows", "split"),
    [
        ((64, 64), (1, 1), 8, False),
        ((64, 64), (1, 1), 40, True),
        ((128, 128), (1, 2), 88, False),
        ((128, 128), (2, 1), 128, False),
        ((128, 128), (1, 2), 72, True),
        ((256, 128), (1, 2), 232, False),
        ((256, 128), (1, 2), 48, False),
        ((192, 192), (2, 1), 136, False),
    ],
    ids=str,
)
def test_tiles_whose_rows_are_chosen_at_run_time(matrix, tiled, shape, cluster, rows, split):
    tiled(shape, transposed=True, cluster=cluster, rows=rows, split=split)
    tokens = 2 * rows + 5 if cluster[0] == 1 else 5 * rows + 3
    x, weight, residual = matrix(tokens, 328), matrix(136, 328), matrix(tokens, 136)
    check(linear(x, weight), matmul_f64(x, weight.T))
    check(linear(x, weight, residual=residual), matmul_f64(x, weight.T) + residual)
