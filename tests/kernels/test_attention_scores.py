"""The options of `attention` that change scores or weights, against float64."""

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, or_masks

import cute
from cute.kernels import attention
from tests.helpers import refused
from tests.kernels.attention_support import (
    band_mask,
    cases,
    check,
    check_close,
    check_with_gradients,
    exact,
    with_gradients,
)

slow = pytest.mark.slow
ARCHS = pytest.mark.parametrize(
    ("device", "arch"), cases(["sm_90a"], on_a_gpu=[["sm_80"]]), indirect=["device"]
)


def indices(q, k):
    """The four indices of each score."""
    ranges = (torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[2]))
    return torch.meshgrid(*ranges, indexing="ij")


def operands(heads, queries=150, keys=270, head_dim=64):
    q, grad_out = heads(2, 2, 2, queries, head_dim)
    return (q, *heads(2, 2, 1, keys, head_dim)), grad_out


@ARCHS
def test_a_cap_and_sinks(heads, machine, device, arch):
    machine(arch)
    inputs, grad_out = operands(heads, 150, 100)
    sinks, visible = torch.tensor([3.0, -1.0], device=device), band_mask(150, 100, high=-50)
    check_with_gradients(
        lambda *x: attention(*x[:3], True, align_ends=True, softcap=1.5, sinks=x[3]),
        lambda *x: exact(*x[:3], visible, None, lambda s: 1.5 * (s / 1.5).tanh(), x[3])[0],
        (*inputs, sinks),
        grad_out,
    )


@pytest.mark.parametrize(
    ("device", "shapes"),
    cases([[(2, 150, 272), (150, 272)]], on_a_gpu=[[[(2, 1, 1, 272)] * 2]]),
    indirect=["device"],
    ids=str,
)
def test_a_bias_and_a_mask(heads, machine, shapes):
    machine()
    inputs, grad_out = operands(heads, keys=272)
    bias, mask = heads(*shapes[0]), heads(*shapes[1]) > 0
    mask[..., 128:256], mask[..., :128], mask[0] = False, True, False
    for each in inputs[1:]:  # A block that is all masked is not read.
        each[:, :, 128:256] = torch.nan
    check_with_gradients(
        lambda *x: attention(*x[:3], bias=x[3], mask=mask),
        lambda *x: exact(*(y.nan_to_num() for y in x[:3]), mask, modify=lambda s: s + x[3])[0],
        (*inputs, bias),
        grad_out,
    )


@pytest.mark.parametrize(
    ("device", "deterministic"), cases([True], [False]), indirect=["device"], ids=str
)
def test_functions_of_distances_at_head_dimension_128(heads, machine, device, deterministic):
    machine()
    inputs, grad_out = operands(heads, 200, 270, 128)
    at = indices(*inputs[:2])

    def score_mod(score, b, h, i, j):
        return score.tanh() * 3 + (i - j) % 5 / 2 + (j - i) / 100

    def mask_mod(b, h, i, j):
        return (i - j < 70) & (j != 3 * h)

    options = {"score_mod": score_mod, "mask_mod": mask_mod, "deterministic": deterministic}
    check_with_gradients(
        lambda *x: attention(*x, **options),
        lambda *x: exact(*x, mask_mod(*at), None, lambda s: score_mod(s, *at))[0],
        inputs,
        grad_out,
    )


@ARCHS
def test_alibi_within_documents_with_left_padding(heads, machine, device, arch):
    machine(arch)
    (q, k, v), grad_out = operands(heads, 400, 400)
    slopes, starts = torch.tensor([0.1, 0.01], device=device), torch.tensor([0, 21], device=device)
    documents = torch.arange(400, device=device) // torch.tensor([[270], [90]], device=device)

    def score_mod(score, b, h, i, j):
        return score + slopes[h] * (j - i)

    def mask_mod(b, h, i, j):
        return documents[b, i] == documents[b, j]

    at = batch, _, i, j = indices(q, k)
    visible = mask_mod(*at) & (j <= i) & (j >= starts[batch])
    k[1, :, :21] = v[1, :, :21] = torch.nan
    options = {"score_mod": score_mod, "mask_mod": mask_mod, "key_starts": starts}
    check_with_gradients(
        lambda *x: attention(*x, True, **options),
        lambda *x: exact(*(y.nan_to_num() for y in x), visible, None, lambda s: score_mod(s, *at))[
            0
        ],
        (q, k, v),
        grad_out,
    )


TABLE, ZERO_DIMENSIONAL = torch.randn(2, 80), torch.tensor(0.5)


def many_functions(score, b, h, i, j):
    x = torch.where(i > j, score.sin(), torch.cos(score) * 2) + torch.sigmoid(-score) - score**2 / 9
    x = x + (score.abs() + 1).log() + torch.exp(score / 4) + (2 + score * score).rsqrt()
    x = x + score.clamp(-1, max=0.5) + torch.maximum(score, score * -0.5) + 1 / (3 + score.tanh())
    x = x + (1 + score**2).sqrt() + (score.relu() + 1) ** 0.7 + torch.log1p(torch.exp2(score))
    integers = (i - j) // 7 + (i - j) % 3 + ((i ^ j) >> 3) + (~(i >= j)).int() - b + (h << 1)
    return (ZERO_DIMENSIONAL * x + TABLE[h, i - j] - integers / 4).to(score.dtype)


@slow
def test_each_function_and_its_derivative():
    torch.manual_seed(0)
    inputs, grad_out = operands(lambda *x: torch.randn(x).bfloat16(), 40, 33)
    at = indices(*inputs[:2])
    mask_mod = or_masks(and_masks(lambda b, h, i, j: i >= j), lambda b, h, i, j: j % 5 == h)
    visible = (at[2] >= at[3]) | (at[3] % 5 == at[1])
    check_with_gradients(
        lambda *x: attention(*x, score_mod=many_functions, mask_mod=mask_mod),
        lambda *x: exact(*x, visible, None, lambda s: many_functions(s, *at))[0],
        inputs,
        grad_out,
    )


@slow
def test_a_function_is_read_again_at_each_call():
    q, k, v = torch.randn(3, 1, 1, 20, 64).half()
    state = {}

    def score_mod(score, b, h, i, j):
        return cute.tanh(score) * state["factor"] + state["table"][b][j]

    for factor in (1.0, 1.0, 2.0):
        state.update(factor=factor, table=torch.randn(1, 20))
        wanted = exact(q, k, v, modify=lambda s: s.tanh() * state["factor"] + state["table"])[0]
        check(attention(q, k, v, score_mod=score_mod), wanted)


@pytest.mark.parametrize(("device", "queries"), cases([3], on_a_gpu=[[150]]), indirect=["device"])
def test_dropout_drops_the_same_weights_in_both_passes(heads, machine, device, queries):
    """With the identity as the values, the result shows which weights were kept."""
    machine()
    (q, k, v), grad_out = operands(heads, queries, 64)
    identity = torch.eye(64).to(v).expand_as(v).contiguous()
    kept = attention(q * 0, k, identity, dropout=0.25, seed=7) != 0
    assert abs(kept.double().mean() - 0.75) < 4 * (0.25 * 0.75 / kept.numel()) ** 0.5
    for axis in range(4):  # Neighbours agree no more often than by chance.
        agreement = (kept == kept.roll(1, axis)).double().mean()
        assert abs(agreement - 0.625) < 3 * kept.numel() ** -0.5
    check_with_gradients(
        lambda *x: attention(*x, dropout=0.25, seed=torch.tensor([7], device=device)),
        lambda q, k, v: exact(q, k, identity)[0] * kept / 0.75 @ v,
        (q, k, v),
        grad_out,
    )
    drawn = [attention(q, k, v, dropout=0.25) for _ in map(torch.manual_seed, (1, 1, 2))]
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])


@pytest.mark.parametrize(
    ("device", "arch", "dims"),
    cases(["sm_90a", (512, 512)], on_a_gpu=[["sm_80", (320, 264)]]),
    indirect=["device"],
    ids=str,
)
def test_long_head_dimensions(heads, machine, arch, dims):
    machine(arch)
    q, k = heads(1, 2, 70, dims[0]), heads(1, 1, 90, dims[0])
    v, grad_out = heads(1, 1, 90, dims[1]), heads(1, 2, 70, dims[1])
    visible = band_mask(70, 90, high=0)
    check_with_gradients(
        lambda *x: attention(*x, True), lambda *x: exact(*x, visible)[0], (q, k, v), grad_out
    )
    check(attention(q[:, :, :1], k, v), exact(q[:, :, :1], k, v)[0])


@pytest.mark.parametrize(("device", "queries"), cases([150], on_a_gpu=[[1]]), indirect=["device"])
def test_fp8(heads, machine, queries):
    machine()
    q, k, v = (x.to(torch.float8_e4m3fn) for x in operands(heads, queries, head_dim=128)[0])
    result = attention(q, k, v, q_scale=2.0, k_scale=0.25, v_scale=3.0)
    assert result.dtype == torch.bfloat16
    check(result, exact(2 * q.double(), k.double() / 4, 3 * v.double())[0])


@slow
def test_results_keep_the_order_of_the_inputs_in_memory():
    q, k, v = torch.randn(3, 2, 70, 2, 64).half().transpose(2, 3)
    k = k.contiguous()
    results = with_gradients(attention, (q, k, v), torch.ones_like(q))
    assert [x.stride() for x in results] == [x.stride() for x in (q, q, k, v)]
    check_close(results[0], exact(q, k, v)[0])
    assert attention(*(x.to("meta") for x in (q, k, v))).stride() == q.stride()


@slow
def test_a_given_array_takes_the_result():
    q, k, v = torch.randn(3, 2, 2, 70, 64).half()
    wider = torch.ones(2, 2, 70, 129).half()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    for function, out in ((attention, wider[..., 1:65]), (compiled, torch.empty_like(q))):
        assert function(q, k, v, out=out) is out
        check(out, exact(q, k, v)[0])
    assert (wider[..., 0] == 1).all() and (wider[..., 65:] == 1).all()


@slow
def test_torch_compile_with_options_and_with_a_function():
    (q, k, v), grad_out = operands(lambda *x: torch.randn(x).half(), 20, 20)
    table = torch.randn(20)

    def with_options(q, k, v, sinks):
        return attention(q, k, v, softcap=2.0, sinks=sinks, dropout=0.5, seed=3)

    def with_a_function(q, k, v, sinks):
        return attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[j]) * sinks[0]

    for function in (with_options, with_a_function):
        compiled = torch.compile(function, fullgraph=function is with_options, backend="aot_eager")
        both = (with_gradients(f, (q, k, v, q[0, :, 0, 0]), grad_out) for f in (compiled, function))
        assert all(map(torch.equal, *both))


X = torch.zeros(2, 4, 8, 16, dtype=torch.float16)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"softcap": 0}, "`softcap`"),
        ({"dropout": 1}, "`dropout`"),
        ({"dropout": 0.5, "seed": -1}, "`seed`"),
        ({"sinks": torch.ones(2)}, "`sinks` needs (4,)"),
        ({"mask": torch.ones(8, 8)}, "`mask` holds Float32"),
        ({"bias": torch.ones(3, 8, 8)}, "`bias` needs (1, 4, 8, 8)"),
        ({"mask_mod": X > 0}, "`mask_mod` cannot be"),
        ({"mask_mod": lambda b, h, i, j: TABLE[h, j] > 0}, "at least 4 elements"),
        ({"out": X}, "shares memory"),
        ({"out": X[:1].clone()}, "`out` needs (2, 4, 8, 16)"),
        ({"out": X.clone(), "return_lse": True}, "both"),
    ],
)
def test_refusals(options, phrase):
    with refused(cute.ArgumentError, phrase):
        attention(X, X, X, **options)


@pytest.mark.parametrize(
    ("score_mod", "phrase"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, "needs the value"),
        (lambda s, b, h, i, j: s + TABLE.numpy()[b, j], "torch tensors"),
        (lambda s, b, h, i, j: s + TABLE[b], "a whole axis"),
        (lambda s, b, h, i, j: s + TABLE[b, i, j], "3 indices"),
        (lambda s, b, h, i, j: torch.erfinv(s), "`erfinv`"),
        (lambda s, b, h, i, j: None, "None"),
    ],
)
def test_what_cannot_be_traced(score_mod, phrase):
    with refused(cute.TraceError, phrase):
        attention(X, X, X, score_mod=score_mod)


def test_a_function_cannot_train_a_tensor():
    table = TABLE.clone().requires_grad_()
    with refused(cute.ArgumentError, "`bias`"):
        attention(X, X, X, score_mod=lambda s, b, h, i, j: s + table[b, j])
