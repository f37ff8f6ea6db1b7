"""The layers of a transformer and their gradients, against PyTorch in float64."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import cute
from cute import kernels
from cute.kernels.layers.rope_linear import rope_linear
from tests.kernels.gemm_support import check

pytestmark = pytest.mark.slow
BF16 = torch.bfloat16
PLACES = ["loops", "checked", pytest.param("cuda", marks=pytest.mark.gpu)]
also_as_loops = pytest.mark.parametrize("new", PLACES, indirect=True)
"""For kernels that the tests of whole models, which run as loops, do not reach."""


@pytest.fixture(params=PLACES[1:])
def new(request):
    """Makes random tensors where the test runs."""
    torch.manual_seed(0)
    device = "cuda" if request.param == "cuda" else "cpu"
    with cute.testing.checked() if request.param == "checked" else nullcontext():
        yield lambda *shape, dtype=BF16: torch.randn(shape).to(device, dtype)


def assert_agrees(ours, exact, *inputs, tolerance=0.012):
    """The results, and the gradients of every input, relative to the largest element of each."""
    found = []
    for function, convert in [(ours, lambda x: x), (exact, torch.Tensor.double)]:
        given = [convert(x.detach()).requires_grad_() for x in inputs]
        results = function(*given)
        results = results if isinstance(results, tuple) else (results,)
        ramps = [torch.arange(y.numel()).cos().to(BF16).view(y.shape).to(y) for y in results]
        found.append([*results, *torch.autograd.grad(results, given, ramps)])
    for got, wanted in zip(*found, strict=True):
        bound = tolerance * wanted.abs().max().item()
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=bound)


def test_linear(new):
    x, weight = new(2, 9, 40), new(24, 40).requires_grad_()
    assert_agrees(kernels.linear, F.linear, x, weight, new(24))
    (gradient,) = torch.autograd.grad(kernels.linear(x, weight), weight, new(2, 9, 24))
    assert gradient.stride() == weight.stride()


def test_linear_with_a_residual(new):
    assert_agrees(
        lambda x, weight, residual: kernels.linear(x, weight, residual=residual),
        lambda x, weight, residual: F.linear(x, weight) + residual,
        *(new(2, 9, 40), new(24, 40), new(2, 9, 24)),
    )


def test_linear_plans_once_for_any_number_of_tokens(new, monkeypatch):
    x, weight, residual = new(40, 40), new(24, 40), new(40, 24)
    assert 1 <= kernels.precompile_linear([weight], 32, residual=True) <= 2
    kernels.linear(x[:5], weight, residual=residual[:5])
    with pytest.raises(cute.ArgumentError, match="`residual` needs"):
        kernels.linear(x[:6], weight, residual=residual[:5])
    monkeypatch.setattr("cute.kernels.operators.Operator._checked_plan", None)
    for tokens in (2, 16, 17, 32):
        exact = F.linear(x[:tokens].double(), weight.double()) + residual[:tokens]
        check(kernels.linear(x[:tokens], weight, residual=residual[:tokens]), exact)


@pytest.mark.parametrize("sizes", [None, [3, 0, 140]])
@also_as_loops
def test_block_scaled_gemm(new, sizes):
    a, b = (x.to(torch.float8_e4m3fn) for x in (new(150, 272), new(3, 144, 272).mT))
    scale_a, scale_b = (new(*x, dtype=torch.float32) for x in [(150, 3), (3, 3, 2)])
    left = a.double() * scale_a.repeat_interleave(128, 1)[:, :272]
    right = b.double() * scale_b.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :272, :144]
    if sizes is None:
        check(kernels.block_scaled_gemm(a, b[0], scale_a, scale_b[0]), left @ right[0])
    else:
        counts = torch.tensor(sizes, device=a.device)
        found = kernels.block_scaled_gemm(a, b, scale_a, scale_b, group_sizes=counts)
        check(found, torch.cat([left[:3] @ right[0], left[3:143] @ right[2], 0 * found[143:]]))


@also_as_loops
def test_int8_weights(new):
    a, scales, b = new(5, 272), new(72), (60 * new(72, 272)).clamp(-128, 127).to(torch.int8).T
    check(kernels.gemm(a, b, scale_b=scales), a.double() @ b.double() * scales)


@also_as_loops
def test_int4_weights_with_zero_points(new):
    a, b = new(5, 320), new(320, 72) + 2
    packed, scales, depth, size, zeros = weights = kernels.pack_int4(b, 64, zero_points=True)
    k = torch.arange(depth, device=a.device)
    nibbles = packed[k // 256, :, k % 256 // 32 * 8 + k % 8].int() >> (k % 32 // 8 * 4)[:, None]
    steps = scales[k // size].double()
    exact = ((nibbles & 15) - zeros[k // size].double()) * steps
    assert ((exact - b).abs() <= 0.57 * steps).all() and zeros.max() < 8
    check(kernels.gemm_int4(a, weights), a.double() @ exact)


@pytest.mark.parametrize("tokens", [9, 300])
def test_gated_linear(new, tokens):
    def exact(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    inputs = new(tokens, 136), new(152, 136) / 8, new(152, 136)
    assert_agrees(kernels.gated_linear, exact, *inputs)
    check(kernels.gated_linear(*inputs), exact(*(each.double() for each in inputs)))


def normalized(x, weight):
    return F.rms_norm(x.double(), weight.shape, weight.double(), 1e-6)


@pytest.mark.parametrize(("tokens", "depth"), [(1, 2048), (3, 200)])
def test_gemv(new, tokens, depth):
    x, gain, (weight, up) = new(tokens, 1, depth), new(depth), new(2, 21, depth) / 8
    bias, residual, h = new(21), new(tokens, 1, 21), normalized(x, gain)
    check(kernels.gemv(x, weight), x.double() @ weight.double().T)
    options = {"norm_weight": gain, "activation": "silu", "up_weight": up, "residual": residual}
    exact = F.silu(h @ weight.double().T + bias) * (h @ up.double().T) + residual
    check(kernels.gemv(x, weight, bias, **options), exact)


def test_qkv_gemv(new):
    x, gain, weights, bias = new(2, 72), new(72), (new(48, 72), *new(2, 24, 72)), new(24)
    (cos, sin), lengths = new(2, 2, 12), torch.tensor([4, 1], device=x.device)
    q, caches = new(2, 2, 1, 24), new(2, 2, 1, 5, 24)
    wanted, h = caches.double(), normalized(x, gain)
    options = {"norm_weight": gain, "cos": cos, "sin": sin, "lengths": lengths}
    kernels.qkv_gemv(x, weights, (q, *caches), biases=(None, bias, None), **options)

    def rotated(y):
        a, b = y.view(2, -1, 2, 12).unbind(2)
        c, s = cos[:, None], sin[:, None]
        return torch.cat([a * c - b * s, b * c + a * s], 2)

    queries, keys, values = (h @ each.double().T for each in weights)
    wanted[0, [0, 1], :, lengths], wanted[1, [0, 1], 0, lengths] = rotated(keys + bias), values
    check(q[:, :, 0], rotated(queries))
    check(caches, wanted)


def test_rows_that_start_between_vectors(new):
    x = new(5, 8203)
    x[0, 0] = x[1, 8202] = x[2, 1] = x[3, 4000] = 9
    target = torch.tensor([0, 8202, 5, 8200, 1], device=x.device)
    assert torch.equal(kernels.argmax(x), x.argmax(1))
    check(kernels.softmax(x), x.double().softmax(1), 5e-3)
    weight, bias = new(2, 8203)
    check(kernels.rmsnorm(x, weight), normalized(x, weight))
    for each in (x, x.float()):
        exact = F.layer_norm(x.double(), weight.shape, weight.double(), bias.double())
        check(kernels.layernorm(each, weight, bias), exact)
    loss = {"target": target, "label_smoothing": 0.5, "reduction": "none"}
    assert_agrees(partial(kernels.cross_entropy, **loss), partial(F.cross_entropy, **loss), x)


@pytest.mark.parametrize("depth", [40, 2048])
def test_gemm_accumulates(new, depth):
    a, b, out = new(20, depth), new(depth, 24), 10 * new(20, 24, dtype=torch.float32)
    wanted = out + (a.float() @ b.float()).relu()
    assert kernels.gemm(a, b, out, activation="relu", accumulate=True) is out
    torch.testing.assert_close(out, wanted, rtol=1e-4, atol=1e-3)


def clamped_swiglu(gate, up):
    gate = gate.clamp(max=1)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-1, 1) + 1)


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (kernels.swiglu, lambda gate, up: F.silu(gate) * up),
        (partial(kernels.swiglu, alpha=1.702, limit=1, offset=1), clamped_swiglu),
        (kernels.geglu, lambda gate, up: F.gelu(gate) * up),
    ],
)
def test_gated(new, ours, exact):
    assert_agrees(ours, exact, *new(5, 2 * 1096).chunk(2, 1))


@pytest.mark.parametrize(("interleaved", "pairs"), [(False, 24), (True, 16)])
@also_as_loops
def test_rope(new, interleaved, pairs):
    angles = new(2, 1, 19, pairs, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()

    def exact(x):
        y, n = x.clone(), 2 * pairs
        a, b = (slice(0, n, 2), slice(1, n, 2)) if interleaved else (slice(pairs), slice(pairs, n))
        y[..., a], y[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
        return y

    x = new(2, 19, 3, 48).transpose(1, 2)
    assert_agrees(lambda x: kernels.rope(x, cos, sin, interleaved=interleaved), exact, x)


@pytest.mark.parametrize("length", [5, 150])
def test_rope_as_an_epilogue(new, length):
    x, weight, bias, (cos, sin) = new(2 * length, 40), new(192, 40), new(192), new(2, length, 32)
    a, b = F.linear(x.double(), weight.double(), bias.double()).view(2, -1, 3, 2, 32).unbind(3)
    c, s = cos[:, None], sin[:, None]
    exact = torch.cat([a * c - b * s, b * c + a * s], 3).view(-1, 192)
    check(rope_linear(x, weight, bias, cos, sin), exact)


def test_add_rmsnorm(new):
    def exact(x, residual, weight):
        return F.rms_norm(x + residual, weight.shape, weight, 1e-6), x + residual

    assert_agrees(kernels.add_rmsnorm, exact, new(7, 200), new(7, 200), new(200))


@pytest.mark.parametrize(("reduction", "tokens"), [("mean", 256), ("sum", 300), ("none", 256)])
def test_linear_cross_entropy_with_smoothing(new, reduction, tokens, monkeypatch):
    monkeypatch.setattr("cute.kernels.layers.linear_cross_entropy._CHUNK_LOGITS", 1)
    x, weight = new(tokens, 32), new(200, 32) / 4
    target = torch.arange(tokens, device=x.device) * 7 % 200
    target[3] = -100
    options = {"reduction": reduction, "label_smoothing": 0.25}
    assert_agrees(
        lambda x, weight: kernels.linear_cross_entropy(x, weight, target, **options),
        lambda x, weight: F.cross_entropy(x @ weight.T, target, **options),
        x,
        weight,
    )


@pytest.mark.parametrize("classes", [20_000, 20_001])
def test_linear_cross_entropy_over_a_cluster(new, classes):
    x, weight = new(3, 16), new(classes, 16) / 4
    target = torch.tensor([0, classes - 1, 9000], device=x.device)
    assert_agrees(
        lambda x, weight: 3 * kernels.linear_cross_entropy(x, weight, target),
        lambda x, weight: 3 * F.cross_entropy(x @ weight.T, target),
        x,
        weight,
    )


@pytest.mark.parametrize("is_paged", [False, True])
def test_append_kv(new, is_paged):
    k, v = new(2, 2, 3, 3, 40).transpose(2, 3)
    caches = new(2, 5, 3, 4, 40) if is_paged else new(2, 2, 3, 9, 40)
    lengths, wanted = torch.tensor([6, 1], device=k.device), caches.clone()
    table = torch.tensor([[0, 4, 2], [3, 1, 1]], device=k.device) if is_paged else None
    for sequence, start in enumerate(lengths.tolist()):
        for token, at in enumerate(range(start, start + 3)):
            page, slot = (table[sequence, at // 4], at % 4) if is_paged else (sequence, at)
            wanted[:, page, :, slot] = torch.stack([k, v])[:, sequence, :, token]
    kernels.append_kv(k, v, *caches, lengths, page_table=table)
    assert torch.equal(caches, wanted)


def test_append_kv_past_the_capacity():
    k, caches = torch.ones(1, 1, 2, 8), torch.zeros(2, 1, 1, 4, 8)
    with pytest.raises(cute.CuteError, match="outside the cache"):
        kernels.append_kv(k, k, *caches, torch.tensor(3))


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (6, 0.8)])
def test_sample_has_the_right_distribution(new, top_k, top_p):
    logits, draws = new(20, dtype=torch.float32), 2000
    shares, order = (logits / 0.7).softmax(0).sort(descending=True)
    shares[top_k or 20 :] = 0
    shares[shares.cumsum(0) - shares >= top_p * shares.sum()] = 0
    means = draws * shares / shares.sum()
    options = {"temperature": 0.7, "top_k": top_k, "top_p": top_p}
    counts = kernels.sample(logits.expand(draws, 20), **options).bincount(minlength=20)[order]
    assert ((counts - means).abs() <= 5 * means.sqrt()).all()


@pytest.mark.parametrize("new", [PLACES[0], PLACES[2]], indirect=True)
def test_sample_from_a_large_vocabulary(new):
    logits = new(3, 40000)
    logits[:, [5, 39999]] = 9
    draw = partial(kernels.sample, logits, top_k=50, top_p=0.5)
    tokens = torch.stack([draw(seed=seed) for seed in (1, 2, 3, 1)])
    assert set(tokens.flatten().tolist()) == {5, 39999} and torch.equal(tokens[0], tokens[3])


def test_grouped_gemm_gradients_ignore_the_rows_of_no_group(new):
    a, sizes = new(160, 40), [70, 0, 83]
    a[153:] = torch.nan
    on_device = torch.tensor(sizes, device=a.device)
    assert_agrees(
        lambda a, b: kernels.grouped_gemm(a, b, on_device)[:153],
        lambda a, b: torch.cat([x @ y for x, y in zip(a[:153].split(sizes), b, strict=True)]),
        a,
        new(3, 40, 136),
    )


def test_moe(new):
    x = new(11, 32)
    experts = torch.randint(-1, 5, (11, 2)).to(x.device)

    def exact(x, gate_up, down, weights, bias):
        hidden = torch.einsum("th,eih->eti", x, gate_up)
        ys = (F.silu(hidden[..., :24]) * hidden[..., 24:]) @ down.mT + bias[:, None]
        is_chosen = experts == torch.arange(4, device=x.device)[:, None, None]
        return ((is_chosen * weights).sum(2, keepdim=True) * ys).sum(0)

    def ours(x, gate_up, down, weights, bias):
        return kernels.moe(x, gate_up, down, experts, weights, down_bias=bias)

    inputs = x, new(4, 48, 32) / 4, new(4, 32, 24), new(11, 2), new(4, 32)
    assert_agrees(ours, exact, *inputs, tolerance=0.025)


@pytest.mark.parametrize("expert", [-2, 3, 2**32])
def test_an_invalid_expert_fails_an_assertion(expert):
    x, gate_up, down = (torch.ones(x).bfloat16() for x in [(3, 32), (2, 48, 32), (2, 32, 24)])
    with pytest.raises(cute.RunTimeCheckError, match="above the number of experts"):
        kernels.moe(x, gate_up, down, torch.tensor([[0], [2], [expert]]), torch.ones(3, 1))


@pytest.mark.parametrize("row", [(0, torch.nan), (torch.inf, 0), (-torch.inf, -torch.inf)])
def test_a_row_with_no_distribution_fails_an_assertion(row):
    assert kernels.sample(torch.tensor([(-torch.inf, 0)] * 3)).tolist() == [1] * 3
    with pytest.raises(cute.RunTimeCheckError, match="or only -inf"):
        kernels.sample(torch.tensor([(0, 0), (0, 0), row]))


def test_bad_arguments():
    x, labels = torch.ones(4, 8), torch.zeros(4, dtype=torch.int64)
    for phrase, call in {
        "cannot apply a `weight`": lambda: kernels.linear(x, x.T),
        "`up` needs (4, 8)": lambda: kernels.swiglu(x, x.T),
        "head_dim // 2": lambda: kernels.rope(x, x, x),
        "`top_p` cannot be 2": lambda: kernels.sample(x, top_p=2),
        "`label_smoothing`": lambda: kernels.cross_entropy(x, labels, label_smoothing=-1),
        "only torch tensors": lambda: kernels.linear_cross_entropy(x.numpy(), x, labels),
        "no `out`": lambda: kernels.gemm(x, x.T, accumulate=True),
    }.items():
        with pytest.raises(cute.ArgumentError) as caught:
            call()
        assert phrase in str(caught.value)
