"""Each kind of function as an operator of PyTorch."""

import pytest
import torch

import cute
from cute.pytorch import custom_op
from cute.runtime import make_fake_compact_tensor
from tests.export.support import needs_cc
from tests.helpers import refused


@cute.jit
def add_pairs(x, y, scale: float = 1.0):
    for i in range(cute.size(y)):
        y[i] = (x[2 * i] + x[2 * i + 1]) * scale


@cute.jit
def running_sums(
    xs: "list[cute.Tensor]", sums: list[cute.Tensor], bias=None, *, sign: cute.Constexpr
):
    for i in range(cute.size(xs[0])):
        total = 0 if bias is None else bias[i]
        for x, out in zip(xs, sums, strict=True):
            total = total + sign * x[i]
            out[i] = total


def for_type(dtype):
    n = cute.sym_int()
    x, y = (make_fake_compact_tensor(dtype, (extent,)) for extent in (n, n // 2))
    return cute.compile(add_pairs, x, y, out_idx="y")


def backward(ctx, gradient):
    return gradient.repeat_interleave(2) * ctx.scalars[0], None


def half(x):
    return (x.shape[0] // 2,)


def check_add_pairs(operator, dtypes):
    for dtype in dtypes:
        x = torch.arange(6, dtype=dtype, requires_grad=True)
        for _ in range(2):
            assert operator(x).tolist() == [1, 5, 9] and operator(x).dtype == dtype
        assert torch.autograd.grad(operator(x, 3).sum(), x)[0].tolist() == [3] * 6


def test_a_jit_function_takes_any_type():
    operator = custom_op("ops::jit", add_pairs, outputs={"y": half}, backward=backward)
    check_add_pairs(operator, [torch.float32, torch.float64])


def test_out_idx_takes_expressions_and_checks_them():
    compiled, n = for_type(cute.Float32), cute.sym_int(divisibility=4)
    check_add_pairs(custom_op("ops::compiled", compiled, backward=backward), [torch.float32])
    assert [x.divisibility for x in (n // 2, n // 3, 2 * n, n + 2, n * n)] == [2, 1, 8, 2, 16]
    sizes = n, cute.ceil_div(n, 3) * 2, 9 - n, n % 3
    fakes = [make_fake_compact_tensor(cute.Float32, (size,)) for size in sizes]
    shaped = cute.compile(cute.jit(lambda x, a, b, c: None), *fakes, out_idx=[1, 2, 3])
    assert [len(each) for each in shaped(torch.zeros(8))] == [6, 1, 2]
    with refused(cute.ArgumentError, "`b` would have the shape (-3,)"):
        shaped(torch.zeros(12))
    with refused(cute.LayoutError, "positive int"):
        n // 0


def test_lists_of_tensors_optional_tensors_and_constants():
    operator = custom_op("ops::lists", running_sums, outputs={"sums": lambda xs: xs})
    x = torch.ones(2)
    assert [each.tolist() for each in operator([x, x, x], x, -1)] == [[0, 0], [-1, -1], [-2, -2]]
    assert operator([x], None, 2)[0].tolist() == [2, 2]


@pytest.mark.slow
def test_lists_are_differentiated_and_traced():
    def reverse(ctx, gradients):
        return [ctx.scalars[1] * sum(gradients[at:]) for at in range(len(gradients))], None, None

    outputs = {"sums": lambda xs: xs}
    operator = custom_op("ops::sums", running_sums, outputs=outputs, backward=reverse)
    xs = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(lambda *xs: tuple(operator(list(xs), None, 2)), xs)
    torch.library.opcheck(operator, (xs, None, 2))
    writing = custom_op("ops::writing", running_sums, mutates=["sums"])
    torch.library.opcheck(writing, ([torch.ones(3)], [torch.zeros(3)], torch.ones(3), 1))


def test_a_constant_may_decide_what_is_written():
    @cute.jit
    def update(x, y, momentum: cute.Constexpr = 0.0):
        y[0] = x[0]
        if momentum:
            x[0] = x[0] * momentum

    operator, x = custom_op("ops::update", update, outputs={"y": lambda x: x}), torch.ones(1)
    assert operator(x).tolist() == [1]
    with refused(cute.ArgumentError, "writes `x`"):
        operator(x, 0.5)


def test_what_is_written_must_be_stated():
    x, y = torch.ones(4), torch.zeros(2)
    with refused(cute.ArgumentError, "writes `y`", "mutates"):
        custom_op("ops::wrong", add_pairs, mutates=["x"])(x, y)
    assert y.tolist() == [0, 0]
    custom_op("ops::right", add_pairs, mutates=["y"])(x, y)
    assert y.tolist() == [2, 2]
    compiled = custom_op("ops::into", cute.compile(running_sums, [y], [x[:2]], sign=1))
    assert "Tensor[] xs, Tensor(a1!)[] sums" in str(compiled._opoverload._schema)
    for options in ({}, {"outputs": {"z": half}}, {"outputs": {"y": lambda z: z}}):
        with refused(cute.ArgumentError, "outputs"):
            custom_op("ops::unstated", add_pairs, **options)


@needs_cc
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jit", "tuned", "bundle"])
def test_under_torch_compile_with_dynamic_shapes(kind, tmp_path):
    @cute.autotune({"unused": [1, 2]})
    @cute.jit
    def tuned(x, y, scale: float = 1.0, *, unused: cute.Constexpr):
        add_pairs(x, y, scale)

    function, options = {"jit": add_pairs, "tuned": tuned}.get(kind), {"outputs": {"y": half}}
    if kind == "bundle":
        cute.export.save(
            [for_type(cute.Float32), for_type(cute.Float64)], tmp_path, "f", device="cpu"
        )
        function, options = cute.export.load(tmp_path, "f"), {}
    operator = custom_op(f"ops::traced_{kind}", function, backward=backward, **options)
    check_add_pairs(operator, [torch.float32, torch.float64])
    torch.library.opcheck(operator, (torch.randn(8, requires_grad=True), 2.0))
    traced = torch.compile(
        lambda x: operator(x) + 1, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert traced(torch.ones(6)).tolist() == [3] * 3
    with torch.compiler.set_stance("fail_on_recompile"):
        assert traced(torch.ones(10)).tolist() == [3] * 5


def test_lists_of_numbers_and_constants_with_an_int_default():
    @cute.jit
    def affine(x, y, terms: tuple[int, int] = (2, 3), scale: cute.Constexpr = 1):
        y[0] = (x[0] * terms[0] + terms[1]) * scale

    def reverse(ctx, gradient):
        terms, scale = ctx.scalars
        return gradient * terms[0] * scale, None, None

    operator = custom_op("ops::affine", affine, outputs={"y": lambda x: x}, backward=reverse)
    x = torch.ones(1, requires_grad=True)
    assert operator(x).tolist() == [5] and operator(x, (4, 1), 0.5).tolist() == [2.5]
    assert torch.autograd.grad(operator(x, (4, 1), 0.5), x)[0].tolist() == [2]


def test_what_describes_a_result_is_checked():
    def call(describe):
        return custom_op("ops::described", add_pairs, outputs={"y": describe})(torch.ones(2))

    assert call(lambda: ((1,), cute.Float64)).dtype == torch.float64
    for wrong in [(0.5,), (-1,), (1, torch.float32), ((1,), "real"), 1]:
        with refused(cute.ArgumentError, "outputs['y'] returns"):
            call(lambda: wrong)  # noqa: B023
    with refused(cute.ArgumentError, "must be a function"):
        call(torch.empty_like)


def test_constants_that_are_strings_and_tuples():
    @cute.jit
    def pick(x, y, how: cute.Constexpr[str], at: "cute.Constexpr[tuple[int, int]]" = (0, 1)):
        y[0] = x[at[0]] + x[at[1]] if how == "sum" else x[at[0]]

    operator, x = custom_op("ops::pick", pick, outputs={"y": lambda: (1,)}), torch.arange(3.0)
    assert [operator(x, "sum").item(), operator(x, "first", (2, 1)).item()] == [1, 2]
    with refused(cute.ArgumentError, "argument 'how'", "Constexpr[str]"):
        operator(x, 1)


def test_a_backward_rule_is_checked():
    def register(rule):
        return custom_op("ops::ruled", add_pairs, outputs={"y": half}, backward=rule)

    with refused(cute.ArgumentError, "backward(ctx, gradient)"):
        register(lambda gradient: gradient)
    with refused(cute.ArgumentError, "must return 2 gradients"):
        register(lambda ctx, x: x)(torch.ones(2, requires_grad=True), 2.0).sum().backward()
