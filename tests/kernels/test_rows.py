"""The row kernels, against PyTorch in float64."""

import math
import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.nn import functional

import cute
from cute.kernels import argmax, cross_entropy, layernorm, rmsnorm, softmax, transpose, variants
from cute.kernels.arrays import Result
from cute.kernels.rows import launching
from cute.kernels.rows.config import RowConfig, choose_config, persistent
from cute.kernels.rows.norms import norm_kernel
from cute.kernels.rows.softmax import softmax_kernel
from tests.fake_gpu import OnGpu
from tests.helpers import refused
from tests.kernels.traps import assert_traps

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
HOPPER, AMPERE = variants.Machine("sm_90a", 132), variants.Machine("sm_80", 108)
ON_GPU = pytest.mark.gpu


def random(*shape, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def labels(x):
    """For its rows; the second is ignored."""
    numbers = torch.arange(x.shape[:-1].numel(), device=x.device)
    return torch.where(numbers == 1, -100, numbers * 7919 % x.shape[-1]).view(x.shape[:-1])


def exact_loss(x, target, reduction="none"):
    loss = functional.cross_entropy(x.flatten(0, -2), target.flatten().long(), reduction=reduction)
    return loss.view(target.shape) if reduction == "none" else loss


def exact_rmsnorm(x, weight):
    """On a GPU, PyTorch's own makes all of a row NaN if it has an infinity."""
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


FUNCTIONS = {
    "softmax": (softmax, lambda x: x.softmax(-1), 0),
    "rmsnorm": (rmsnorm, exact_rmsnorm, 1),
    "layernorm": (layernorm, lambda x, w, b: functional.layer_norm(x, w.shape, w, b), 2),
    "cross_entropy": (
        lambda x: cross_entropy(x, labels(x), reduction="none"),
        lambda x: exact_loss(x, labels(x)),
        0,
    ),
    "argmax": (argmax, lambda x: x.argmax(-1), 0),
}


def assert_near(ours, exact, *, scaled=False):
    """Each element to its type's precision; if `scaled`, to that of its row's largest."""
    if not ours.is_floating_point():
        assert torch.equal(ours, exact)
        return
    ours, exact, tolerance = ours.detach(), exact.detach(), TOLERANCES[ours.dtype]
    scale = exact.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True).clamp(1e-3) if scaled else 1
    floor = tolerance if scaled else torch.finfo(ours.dtype).tiny
    torch.testing.assert_close(
        ours.double() / scale, exact / scale, rtol=tolerance, atol=floor, equal_nan=True
    )


def check(name, x, *, backward=False):
    function, reference, count = FUNCTIONS[name]
    vectors = [random(x.shape[-1], dtype=x.dtype, device=x.device, seed=i) for i in (1, 2)[:count]]
    ours = [each.detach().requires_grad_(backward) for each in (x, *vectors)]
    exact = [each.detach().double().requires_grad_(backward) for each in ours]
    result, expected = function(*ours), reference(*exact)
    assert_near(result, expected, scaled="norm" in name)
    if backward and result.is_floating_point():
        gradient = random(*result.shape, dtype=result.dtype, device=x.device, seed=3)
        result.backward(gradient)
        expected.backward(gradient.double())
        for each, wanted in zip(ours, exact, strict=True):
            assert_near(each.grad, wanted.grad, scaled=True)


@pytest.fixture
def split(monkeypatch, device):
    """Has rows of a few hundred elements go through both a loop and a cluster."""
    has_clusters = device == "cpu" or torch.cuda.get_device_capability() >= (9, 0)
    config = RowConfig(2, 128, 64, 1 + has_clusters, is_looped=True)
    monkeypatch.setattr(launching, "choose_config", lambda *_: config)
    variants.clear_caches()
    yield
    variants.clear_caches()


def hard_rows(columns, dtype, device):
    x = random(11, columns, dtype=dtype, device=device)
    largest, late = torch.finfo(dtype).max, columns - 3
    x[0] = -math.inf
    x[1, :late] = -math.inf
    x[2, 5] = x[2, late] = math.nan
    x[2, 1] = x[3, late] = math.inf
    x[4] = x[4] * 4 + 3000
    x[5] = 1234.567
    x[6, 9] = x[6, late] = 50
    x[7] = -0.0
    x[7, 4] = 0.0
    x[8] *= 10_000
    x[9, 0], x[9, late] = -largest, largest
    x[10, late] = math.nan
    return x


@pytest.mark.parametrize("name", FUNCTIONS)
def test_hard_rows_in_a_cluster(device, name):
    x = hard_rows(17_000, torch.bfloat16, device)
    check(name, x[:9] if "norm" in name or name == "cross_entropy" else x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_loop_over_chunks_and_its_gradients(device, split, name):
    x = hard_rows(700, torch.float32, device)
    check(name, x[:9] if "norm" in name or name == "cross_entropy" else x)
    for columns in (4, 260, 700):
        check(name, random(5, columns, device=device), backward=True)


@pytest.mark.parametrize("name", ["rmsnorm", "layernorm"])
@pytest.mark.parametrize("shape", [(45, 400), (23, 2048), (9, 9000)], ids=str)
def test_the_backward_pass_loads_rows_ahead(device, monkeypatch, name, shape):
    def on_two(config, machine, loaded_bytes):
        found = persistent(config, machine._replace(multiprocessors=1), loaded_bytes)
        assert found.stages > 1
        return found._replace(grid=2)

    monkeypatch.setattr("cute.kernels.rows.norms.persistent", on_two)
    variants.clear_caches()
    check(name, random(*shape, dtype=torch.bfloat16, device=device) + 3, backward=True)
    variants.clear_caches()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("columns", [20_000, 20_001])
def test_a_cluster_that_is_tightened(device, name, columns):
    assert choose_config(HOPPER, columns, 4).tightened(HOPPER, columns, 0).width == 5120
    check(name, random(3, columns, dtype=torch.bfloat16, device=device))


def test_16_bit_rows_whose_first_columns_are_unlike_the_rest(device):
    x = random(4, 8200, device=device)
    x[0, :32] += 3000
    x[1, 0], x[2], x[3] = 60000, x[2] + 1000, 777
    check("layernorm", x.half(), backward=True)
    check("layernorm", (random(9, 8, device=device) + 100).bfloat16())


def test_chunks_with_large_means_merge_into_an_exact_variance(device, split):
    drift = torch.arange(700, device=device) / 100
    check("layernorm", random(5, 700, device=device) + drift + 1e6)
    check("layernorm", random(5, 100, device=device) - 1e6)  # One block has no column.


@pytest.mark.parametrize(
    ("name", "dtype", "view"),
    [
        ("softmax", torch.float16, lambda x: x[:, 1:6, :40]),
        ("softmax", torch.float64, lambda x: x[0, 0, :1]),
        ("rmsnorm", torch.float32, lambda x: x[0].T),
        ("layernorm", torch.float64, lambda x: x[:1, :, 1:14]),
        ("cross_entropy", torch.float16, lambda x: x[..., ::5].transpose(0, 1)),
        ("argmax", torch.float16, lambda x: x[:, :1].expand(3, 70, 48)),
    ],
)
def test_short_rows_of_any_rank_and_strides(device, name, dtype, view):
    check(name, view(random(3, 7, 48, dtype=dtype, device=device)))


def test_the_longest_rows(device):
    check("softmax", random(1, 262_144, dtype=torch.bfloat16, device=device))


@ON_GPU
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("dtype", "columns"),
    [(torch.bfloat16, 768), (torch.float16, 50_257), (torch.float32, 262_144)],
    ids=str,
)
def test_sizes_that_are_slow_on_the_cpu(name, dtype, columns):
    check(name, random(300, columns, dtype=dtype, device="cuda"), backward=columns == 768)


def test_argmax_of_integers(device):
    x = torch.randint(-128, -120, (9, 21), dtype=torch.int8, device=device)
    x[0] = -128
    assert torch.equal(argmax(x), x.argmax(-1))


@pytest.mark.parametrize("columns", [4104, 16_392, 16_393])
def test_a_bias_that_is_staged_in_shared_memory(device, columns):
    x = random(2, columns, dtype=torch.bfloat16, device=device)
    weight, bias = (random(columns, device=device, seed=seed) for seed in (1, 2))
    exact = functional.layer_norm(x.double(), (columns,), weight.double(), bias.double())
    assert_near(layernorm(x, weight, bias), exact, scaled=True)


@pytest.mark.parametrize(("dtype", "columns"), [(torch.bfloat16, 16_392), (torch.float16, 65_536)])
def test_long_rows_with_parameters_of_their_own_type(device, dtype, columns):
    x = (random(3, 4, columns, dtype=dtype, device=device) + 3)[:, :3]
    weight, bias = (random(columns, dtype=dtype, device=device, seed=seed) for seed in (1, 2))
    exact = functional.layer_norm(x.double(), (columns,), weight.double(), bias.double())
    assert_near(layernorm(x, weight, bias), exact, scaled=True)


def test_norms_with_fewer_parameters(device, split):
    x, bias = random(3, 260, device=device), random(260, device=device).requires_grad_()
    result = layernorm(x, None, bias, eps=0.5)
    assert_near(result, functional.layer_norm(x.double(), (260,), eps=0.5) + bias, scaled=True)
    result.sum().backward()
    assert bias.grad.tolist() == [3.0] * 260


def test_the_loss_is_reduced_as_in_pytorch(device, split):
    x = random(5, 260, device=device).requires_grad_()
    target, exact = labels(x), x.detach().double().requires_grad_()
    for reduction in ("mean", "sum"):
        loss = cross_entropy(x, target, reduction=reduction)
        wanted = exact_loss(exact, target, reduction)
        assert_near(loss, wanted)
        assert_near(*torch.autograd.grad([loss, wanted], [x, exact]), scaled=True)
    target = torch.tensor([0, 259, 7], device=device)
    loss = cross_entropy(x.detach()[:3], target, ignore_index=np.int64(7), reduction="none")
    assert (loss > 0).tolist() == [True, True, False] and loss[2] == 0
    assert cross_entropy(x.detach()[:0], target[:0]).isnan()


@pytest.mark.parametrize("label", [-1, 10, 2**32])
@pytest.mark.parametrize("way", [nullcontext, cute.testing.checked], ids=["loops", "checked"])
def test_a_target_that_is_no_class_fails_an_assertion(way, label):
    with way(), pytest.raises(cute.RunTimeCheckError, match="nor a class"):
        cross_entropy(np.zeros((3, 10), np.float32), np.array([1, -100, label]))


@ON_GPU
def test_a_target_that_is_no_class_traps():
    assert_traps("x = torch.zeros(2, 2)", "kernels.cross_entropy(x, torch.tensor([0, index]))")


@pytest.mark.parametrize("name", ["softmax", "cross_entropy"])
def test_large_logits(device, split, name):
    x = random(5, 260, device=device)
    x[3], x[4] = 1, -1
    check(name, x * torch.tensor([[1e10], [1e20], [1e37], [3e38], [3e38]], device=device))


def rows_near_overflow(columns, dtype, device):
    """Each has a sum of squared deviations that float32 holds, which is all that PyTorch needs."""
    x = random(4, columns, device=device)
    x[0] *= 1e19 / math.sqrt(columns)
    x[1, :32] = 2e18
    x[2], x[3] = 3e38, -1.2345e30
    return x.to(dtype)


@pytest.mark.parametrize("columns", [24, 17_000])
def test_norms_of_16_bit_rows_overflow_no_sooner_than_in_pytorch(device, columns):
    check("layernorm", rows_near_overflow(columns, torch.bfloat16, device))


def test_norms_in_a_loop_overflow_no_sooner_than_in_pytorch(device, split):
    x = rows_near_overflow(700, torch.float32, device)
    check("layernorm", x)
    check("rmsnorm", x[:2])


def test_a_mean_over_many_rows(device):
    x = random(17_000, 2, device=device)
    assert_near(cross_entropy(x, labels(x)), exact_loss(x.double(), labels(x), "mean"))


@pytest.mark.parametrize(
    ("dtype", "view"),
    [
        (torch.bfloat16, lambda x: x[:, :, :136, :72]),
        (torch.int64, lambda x: x[0, 0, 1:, ::3]),
    ],
)
def test_transpose(device, dtype, view):
    x = view((100 * random(3, 2, 137, 80, device=device)).to(dtype)[::2])
    result = transpose(x)
    assert result.is_contiguous() and torch.equal(result, x.mT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_tiles_of_a_large_transpose(device, monkeypatch, dtype):
    monkeypatch.setattr("cute.kernels.rows.config._LARGE_BYTES", 0)
    x = random(520, 584, dtype=dtype, device=device)
    assert torch.equal(transpose(x), x.T)


def test_empty_arrays(device, split):
    for x in (torch.empty(0, 260, device=device), torch.empty(3, 0, device=device)):
        weight = torch.ones(x.shape[1], device=device, requires_grad=True)
        assert softmax(x).shape == x.shape and transpose(x).shape == x.T.shape
        rmsnorm(x, weight).sum().backward()
        assert weight.grad.tolist() == [0.0] * x.shape[1]
    assert argmax(torch.empty(2, 0, 4, device=device)).shape == (2, 0)


def test_numpy_rows_that_are_far_apart(checked):
    memory = np.zeros((3, 2**30 + 64), np.int8)  # Only the pages that are touched exist.
    x = memory[::-1, :21]
    x[0, 4] = x[1, 20] = x[2, 11] = 1
    assert argmax(x).tolist() == [4, 20, 11] and argmax(x[::-1]).tolist() == [11, 20, 4]


@ON_GPU
def test_more_than_two_billion_elements():
    x = torch.empty(2**19 + 64, 4096, dtype=torch.bfloat16, device="cuda").normal_()
    assert_near(softmax(x)[-70:], x[-70:].double().softmax(-1))
    assert torch.equal(transpose(x)[-70:, -70:], x[-70:, -70:].T)
    column = x.view(-1, 1)
    assert torch.equal(rmsnorm(column, eps=0)[-300:], column[-300:] / column[-300:].abs())


def test_torch_compile_traces_them_whole(device, split):
    def model(x, weight, target):
        y = softmax(layernorm(rmsnorm(x, weight), weight, weight))
        return cross_entropy(y, target), argmax(x), transpose(x)

    x, weight = (random(*shape, device=device).requires_grad_() for shape in [(5, 260), (260,)])
    results = []
    for each in (model, torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")):
        loss, positions, transposed = each(x, weight, labels(x))
        results.append(
            [loss, positions, *torch.autograd.grad(loss + transposed[0, 1], (x, weight))]
        )
    assert all(map(torch.equal, *results))


X, TARGET = np.zeros((2, 8), np.float32), np.zeros(2, np.int64)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: softmax(TARGET), "`x` holds Int64"),
        (lambda: softmax(np.zeros(())), "has the shape ()"),
        (lambda: softmax([1.0]), "must be an array"),
        (lambda: rmsnorm(X, X[0, :4]), "`weight` needs (8,), not (4,)"),
        (lambda: rmsnorm(X, OnGpu(X[0])), "`weight` is on GPU 0"),
        (lambda: layernorm(X, X[0], TARGET), "`bias` holds Int64"),
        (lambda: layernorm(X, eps=-1), "`eps` is -1"),
        (lambda: cross_entropy(X, X), "`target` holds Float32"),
        (lambda: cross_entropy(X, TARGET[:1]), "`target` needs (2,)"),
        (lambda: cross_entropy(X[:, :0], TARGET), "has no classes"),
        (lambda: cross_entropy(X, TARGET, reduction="max"), "reduction='max'"),
        (lambda: cross_entropy(X, TARGET, ignore_index=2**63), "ignore_index="),
        (lambda: argmax(X[:, :0]), "no greatest element"),
        (lambda: transpose(TARGET), "two or more dimensions"),
    ],
)
def test_bad_arguments(call, phrase):
    with refused(cute.ArgumentError, phrase):
        call()


@pytest.mark.parametrize("machine", [HOPPER, AMPERE], ids=["Hopper", "Ampere"])
@pytest.mark.parametrize("kept_bytes", [1, 2, 4, 8, 16])
def test_few_configs_cover_every_length(machine, kept_bytes):
    lengths = [*range(1, 5000), *range(5000, 300_000, 251), 262_144]
    configs = {n: choose_config(machine, n, kept_bytes) for n in lengths}
    assert all(each.is_looped or each.width * each.cluster >= n for n, each in configs.items())
    assert len(set(configs.values())) <= 33
    assert machine is HOPPER or {each.cluster for each in configs.values()} == {1}


@pytest.mark.parametrize(("machine", "kernel"), [(HOPPER, norm_kernel), (AMPERE, softmax_kernel)])
def test_long_rows_move_in_vectors_and_stay_in_few_registers(machine, kernel):
    x, weight = (
        launching.spec_of(Result(cute.BFloat16, shape).described((1, 0)))
        for shape in [(3, 5, 65_536), (65_536,)]
    )
    parameters = (x, weight, None, cute.Float32, False, x) if kernel is norm_kernel else (x, x)
    config = choose_config(machine, 65_536, 4)
    compiled = launching.binary(machine.arch, kernel, config, *parameters)
    assert set(re.findall(r"(?:ld|st)\.global\.(?:nc\.)?(\S+)", compiled.ptx)) <= {
        "v4.b32",
        "v2.b64",
    }
    assert ("cluster" in compiled.ptx) == (machine is HOPPER)
    assert " 0 bytes spill stores" in compiled.ptxas_report
    assert int(re.search(r"Used (\d+) registers", compiled.ptxas_report)[1]) <= 64


@pytest.mark.parametrize(("columns", "start"), [(20_000, 0), (65_536, 0), (65_536, 1)])
def test_rows_are_staged_in_shared_memory_unless_the_weight_would_spill(
    checked, monkeypatch, columns, start
):
    built, binary = [], launching.binary
    monkeypatch.setattr(launching, "binary", lambda *key: built.append(key) or binary(*key))
    variants.clear_caches()
    x = random(2, columns + 8, dtype=torch.bfloat16)
    layernorm(x[:1, :columns], x[1, start : start + columns], x[1, :columns])
    (key,) = built
    assert key[2].is_staged == (start == 0)
    assert " 0 bytes spill stores" in binary(*key).ptxas_report


@pytest.mark.parametrize("columns", [3072, 4096, 12_288, 65_536])
def test_layernorm_fits_its_registers_with_any_number_of_warps(columns):
    x, weight = (
        launching.spec_of(Result(cute.BFloat16, shape).described((1, 0)))
        for shape in [(3, columns), (columns,)]
    )
    config, parameters = choose_config(HOPPER, columns, 4).within(HOPPER, 64), (x, weight, weight)
    compiled = launching.binary("sm_90a", norm_kernel, config, *parameters, cute.Float32, True, x)
    assert int(re.search(r"(\d+) bytes spill stores", compiled.ptxas_report)[1]) <= 8
