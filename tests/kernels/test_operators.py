"""The calling code that the library shares, on a small function of its own."""

import subprocess
import sys

import numpy as np
import pytest

import cute
from cute.kernels import gemm, rmsnorm
from cute.kernels.arrays import Result, check_shape, check_type
from cute.kernels.operators import Operator
from cute.kernels.variants import Access, access_of, compile_for, fake_tensor, library_cache
from cute.runtime import dlpack
from tests.fake_gpu import OnGpu
from tests.helpers import refused

torch = pytest.importorskip("torch")
plans = []


@cute.jit
def scale_on_host(x, y, factor):
    for i in range(cute.size(x)):
        y[i] = x[i] * factor


@library_cache
def binary(accesses):
    n = cute.sym_int()
    fakes = [fake_tensor(cute.Float32, (n,), access) for access in accesses]
    return compile_for("sm_80", None, scale_on_host, *fakes, 1.0)


def results(x, factor):
    check_type("x", x, [cute.Float32])
    return [Result(x.dtype, x.shape)]


def no_results(x, factor, out):
    check_shape("out", out, x.shape, fix="give it the shape of `x`.")
    return []


def plan(x, factor, y):
    plans.append(x)
    compiled = binary((access_of(x), access_of(y)))
    return lambda x, factor, y: compiled(x, y, factor)


scale = Operator(
    "test_scale",
    "(Tensor x, float factor) -> Tensor",
    results,
    plan,
    backward=lambda ctx, gradient: (scale(gradient, ctx.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)
scale_into = Operator(
    "test_scale_into", "(Tensor x, float factor, Tensor(a!) out) -> ()", no_results, plan
)


def test_results_are_of_the_arguments_framework():
    assert np.array_equal(scale(np.arange(6, dtype=np.float32)[::-2], 2.0), [10, 6, 2])
    assert torch.equal(scale(torch.arange(3.0), 2.0), torch.tensor([0.0, 2, 4]))


def test_similar_calls_share_a_plan_but_no_result():
    x, other = torch.randn(7), torch.randn(7)
    first = scale(x, 2.0)
    plans.clear()
    assert scale(x, 2.0).data_ptr() != first.data_ptr()
    assert torch.equal(scale(other, 2.0), 2 * other) and not plans
    assert torch.equal(scale(x[1:], 3.0), 3 * x[1:]) and len(plans) == 1


def test_a_call_that_only_resembles_the_last_is_not_taken_for_it():
    x, pairs = torch.randn(4), torch.randn(4, 2)
    for given, factor in [(x, 2.0), (x, 2.0), (x, 3.0), (pairs[:, 0], 3.0), (x, 2.0)]:
        assert torch.equal(scale(given, factor), factor * given)
    with refused(cute.ArgumentError, "negat"):
        scale(x._neg_view(), 2.0)
    with refused(cute.ArgumentError, "`x` holds Int32"):
        scale(x.view(torch.int32), 2.0)
    a, out = torch.ones(4, 4), torch.empty(4, 4)
    for bias in (None, None, x.numpy(), x, x, None):
        gemm(a, a, out, bias=bias)
        assert torch.equal(out[0], 4 + (0 * x if bias is None else x))


def test_a_tensor_may_come_twice_in_a_repeated_call(monkeypatch):
    x, y = torch.randn(2, 4, 4)
    gemm(x, x)
    monkeypatch.setattr(Operator, "_checked_plan", None)
    for a, b in [(x, x), (y, y), (x, y)]:
        torch.testing.assert_close(gemm(a, b), a @ b)


def test_a_repeated_call_does_not_compare_its_weight_with_none(monkeypatch):
    x, weight, compared = torch.randn(3, 8), torch.ones(8), []
    wanted = rmsnorm(x, weight).tolist()
    rmsnorm(x)
    monkeypatch.setattr(torch.Tensor, "__eq__", lambda *pair: compared.append(pair))
    assert rmsnorm(x, weight.clone()).tolist() == wanted and not compared


@pytest.mark.parametrize("start", [0, 4])
def test_freed_memory_is_refused_after_a_cached_call(start):
    x = torch.ones(8)[start:]
    scale(x, 2.0)
    x.untyped_storage().resize_(0)
    with refused(cute.ArgumentError, "`x` has no memory"):
        scale(x, 2.0)


def test_gradients_follow_a_call_without_them():
    x = torch.ones(4, requires_grad=True)
    with torch.no_grad():
        assert not scale(x, 3.0).requires_grad
    scale(x, 3.0).sum().backward()
    assert x.grad.tolist() == [3.0] * 4
    with refused(cute.ArgumentError, "test_scale_into has no backward pass"):
        scale_into(x, 3.0, torch.empty(4))


def test_errors_name_the_callers_line_when_autograd_is_between():
    x = torch.ones(2, 4, requires_grad=True)
    with refused(cute.ArgumentError, "`weight`", at="rmsnorm(x, torch.ones(5))"):
        rmsnorm(x, torch.ones(5))


@pytest.mark.parametrize("weight", [[1.0] * 4, np.ones(4, np.float32)])
def test_autograd_takes_only_torch_tensors(weight):
    with refused(cute.ArgumentError, f"`weight` is a {type(weight).__name__}"):
        rmsnorm(torch.ones(2, 4, requires_grad=True), weight)


def test_a_missing_backward_pass_is_named_under_torch_compile():
    compiled = torch.compile(lambda x, out: scale_into(x, 3.0, out), backend="aot_eager")
    with refused(cute.ArgumentError, "test_scale_into has no backward pass"):
        compiled(torch.ones(4, requires_grad=True), torch.empty(4))


def test_a_cached_backward_graph_finds_its_operator():
    program = (
        "import torch, cute.kernels; cute.kernels.softmax(torch.ones(2, 4, requires_grad=True));"
        "torch.ops.cute.softmax_backward.default"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_tangent_is_not_dropped():
    forward = torch.autograd.forward_ad
    with forward.dual_level(), refused(cute.ArgumentError, "no forward derivative"):
        scale(forward.make_dual(torch.ones(2), torch.ones(2)), 2.0)


def test_a_written_argument_is_checked_and_noted():
    x, out = torch.randn(8), torch.empty(4)
    for version in (1, 2):
        assert scale_into(x[:4], 2.0, out) is None
        assert torch.equal(out, 2 * x[:4]) and out._version == version
    for bad, phrase in [(x[2:6], "shares memory"), (out[:1].expand(4), "shares memory")]:
        with refused(cute.ArgumentError, phrase):
            scale_into(x[:4], 2.0, bad)
    with refused(cute.ArgumentError, "`out` needs (8,), not (4,)"):
        scale_into(x, 2.0, out)


def test_bad_arrays():
    x = np.zeros(4, np.float32)
    with refused(cute.ArgumentError, "`x` holds Float64"):
        scale(np.zeros(4), 1.0)
    with refused(cute.ArgumentError, "`x` must be an array"):
        scale(None, 1.0)
    with refused(cute.ArgumentError, "`out` is on GPU 0"):
        scale_into(x, 1.0, OnGpu(x.copy()))


def test_access():
    x = Result(cute.Float16, (4, 6, 24)).allocate(np.zeros(1))
    views = [x, x[..., 2:], x[..., :12], x.transpose(2, 0, 1), x[..., ::2]]
    found = [access_of(dlpack.describe(view, "x"), whole_vectors=True) for view in views]
    assert found == [Access(2, 8), Access(2, 2), Access(2, 4), Access(0, 8), Access(None, 1)]


def test_torch_compile_registers_an_operator_and_traces_it_whole():
    def function(x, out):
        scale_into(x.detach() + 1, 5.0, out)
        return scale(x.sin(), 2.0)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (5, 9):
        x, out = torch.randn(size, requires_grad=True), torch.empty(size)
        compiled(x, out).sum().backward()
        assert torch.equal(x.grad, 2 * x.cos()) and torch.equal(out, 5 * (x + 1))


def test_a_tracer_sees_the_call():
    from torch.fx.experimental.proxy_tensor import make_fx

    scale(torch.zeros(3), 2.0)
    graph = make_fx(lambda x: scale(x, 2.0))(torch.zeros(3))
    assert graph(torch.ones(3)).tolist() == [2.0] * 3


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_torchscript_records_the_call():
    scale(torch.zeros(3), 2.0)
    traced = torch.jit.trace(lambda x: scale(x, 2.0), torch.zeros(3))
    assert traced(torch.arange(5.0)).tolist() == [0, 2, 4, 6, 8]


def test_importing_the_library_registers_its_operators():
    """A saved `torch.export` program names them before any has been called."""
    program = "import cute.kernels, torch; torch.ops.cute.transpose.default"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_torch_is_not_needed():
    program = "import sys; sys.modules['torch'] = None; import cute.kernels.operators"
    subprocess.run([sys.executable, "-c", program], check=True)
