import ctypes

import pytest
import torch

import cute
from tests.helpers import compile_kernel, refused
from tests.language.case import launching

IN_TORCH = {"absf": torch.abs, "roundeven": torch.round, "fma": lambda a, b, c: a * b + c}


def operands_of(name, x):
    return {"atan2": [x, 1 - x], "copysign": [x, -x], "fma": [x, x, x]}.get(name, [x])


@pytest.mark.parametrize(
    ("dtype", "fastmath", "tolerance"),
    [
        (torch.float64, False, 1e-14),
        (torch.float32, False, 1e-6),
        (torch.float32, True, 1e-3),
        (torch.bfloat16, False, 2**-8),
    ],
)
def test_math(device, dtype, fastmath, tolerance):
    @cute.kernel
    def apply(x, dst):
        i = cute.arch.thread_idx()[0]
        for row, name in enumerate(cute.math.__all__):
            options = {} if name in ("copysign", "fma") else {"fastmath": fastmath}
            dst[row, i] = getattr(cute.math, name)(*operands_of(name, x[i]), **options)

    x = torch.linspace(0.01, 0.99, 64, dtype=dtype, device=device)
    dst = x.new_empty(len(cute.math.__all__), 64)
    compiled = cute.compile(launching(apply, 64), x, dst)
    assert compiled.cubin
    compiled(x, dst)
    for row, name in zip(dst, cute.math.__all__, strict=True):
        function = IN_TORCH.get(name) or getattr(torch, name)
        exact = function(*(each.double() for each in operands_of(name, x)))
        assert torch.allclose(row.double(), exact, rtol=tolerance, atol=0), name


def test_fp8_saturates(device):
    @cute.kernel
    def convert(x, dst):
        for row, dtype in enumerate((cute.Float8E4M3FN, cute.Float8E5M2)):
            for i in range(4):
                dst[row, i] = cute.Float32(dtype(x[i]))

    x = torch.tensor([500, -1e9, torch.inf, torch.nan], device=device)
    dst = x.new_empty(2, 4)
    launching(convert, 1)(x, dst)
    assert dst[:, :3].tolist() == [[448, -448, 448], [512, -57344, 57344]]
    assert dst[:, 3].isnan().all()


def test_bfloat16_moves_without_changing(device):
    """Not even a subnormal or a NaN, and not through a loop or a branch."""

    @cute.kernel
    def copy(x, dst):
        i = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
        held = dst[i]
        for _ in range(x.shape[0] // 30000):
            held = x[i] if i >= 0 else held
        dst[i] = held

    x = torch.arange(2**16, device=device).short().view(torch.bfloat16)
    dst = torch.zeros_like(x)
    launching(copy, 256, grid=256)(x, dst)
    assert torch.equal(dst.view(torch.int16), x.view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_step_of_16_bit_arithmetic_rounds(device, dtype):
    @cute.kernel
    def add(x, dst):
        i = cute.arch.thread_idx()[0]
        dst[i] = abs(x[0, i] + x[1, i]) / x[2, i] - x[0, i]

    x = torch.randn(3, 256, dtype=dtype, device=device)
    dst = x.new_empty(256, dtype=torch.float64)
    launching(add, 256)(x, dst)
    assert torch.equal(dst, ((x[0] + x[1]).abs() / x[2] - x[0]).double())


def test_printf(device, capfd):
    @cute.kernel
    def show(x):
        if cute.arch.thread_idx()[0] == 1:
            cute.printf(
                "{} of {}: %5.2f, %x; 100% {{é}} {}", x[1], x.layout, x[0], -x.shape[0], "%s"
            )

    launching(show, 2)(torch.tensor([1.5, 2.0], device=device))
    if device == "cuda":
        torch.cuda.synchronize()
        ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "2.000000 of (2):(1):  1.50, fffffffe; 100% {é} %s\n"


def test_the_angle_of_a_constant_origin_is_as_in_c():
    assert cute.jit(lambda: cute.atan2(0.0, -0.0) + cute.atan2(0, 0))() == pytest.approx(3.1415927)


def test_printf_counts_its_fields():
    with refused(cute.ArgumentError, "2 fields", "1 values", at="printf"):
        compile_kernel(lambda n: cute.printf("{} %d", n), 1)


def test_print_tensor(capfd):
    @cute.jit
    def show(x, y):
        cute.print_tensor(x)
        cute.print_tensor(x[1, None].load() * 2, verbose=True)
        cute.print_tensor(y)

    x = torch.arange(4, dtype=torch.int32).reshape(2, 2)
    show(cute.runtime.from_dlpack(x), x[:1].float())
    assert capfd.readouterr().out.splitlines() == [
        "ptr<i32, gmem, align<4>> o (2,2):(2,1)",
        *("  0 1", "  2 3"),
        *("Int32 (2)", "  (0) = 4", "  (1) = 6"),
        "ptr<f32, gmem, align<4>> o (1,2):(0,1)",
        *("  (0,0) = 0.000000", "  (0,1) = 1.000000"),
    ]
