"""Which multiplies are fused with an add. Every way of running a kernel makes the same choice."""

import re
from contextlib import nullcontext
from fractions import Fraction

import numpy as np
import pytest
import torch

import cute
from cute import tile

COUNT = 128
FORMS = ["scalars", "vectors", "tiles", "loops"]


def compensated(a, b, c):
    product = a * b
    return (product + c) - product


def high_half(a, b, c):
    """Dekker's split, in which every use of the product is a subtraction."""
    product = a * 4097
    return product - (product - a)


def fraction(a, b, c):
    product = a * b
    return product - (torch if torch.is_tensor(a) else cute).floor(product)


FUSED = {
    "add": lambda a, b, c: a * b + c,
    "reversed": lambda a, b, c: c + b * a,
    "less": lambda a, b, c: a * b - c,
    "from": lambda a, b, c: c - a * b,
}
ROUNDED = {
    "fraction": fraction,
    "compensated": compensated,
    "split": high_half,
    "written twice": lambda a, b, c: (a * b + c) + abs(a * b),
    "commuted": lambda a, b, c: a * b - b * a,
}


def host_for(functions, form):
    """Each function gets its own loads, so that no two share a product, and a row of results."""

    @cute.kernel
    def kernel(inputs, out):
        thread = cute.arch.thread_idx()[0]
        for at, function in enumerate(functions.values()):
            rows = [*(inputs[at, each, None] for each in (0, 1, 2)), out[at, None]]
            if form == "scalars":
                rows[-1][thread] = function(*(x[thread] for x in rows[:-1]))
            elif form == "vectors":
                parts = [cute.zipped_divide(x, 4)[None, thread] for x in rows]
                parts[-1].store(function(*(x.load() for x in parts[:-1])))
            else:
                tile.store(rows[-1], function(*(tile.load(x, 0, COUNT) for x in rows[:-1])), 0)

    return cute.jit(lambda *x: kernel(*x).launch(block=32 if form == "vectors" else COUNT))


def arrays_for(functions, inputs, device="cpu"):
    repeated = torch.stack(inputs).repeat(len(functions), 1, 1).to(device)
    return repeated, torch.empty_like(repeated[:, 0])


def run(functions, form, inputs, device="cpu"):
    arrays = arrays_for(functions, inputs, device)
    with nullcontext() if form == "loops" else cute.testing.checked():
        host_for(functions, form)(*arrays)
    return dict(zip(functions, arrays[1].tolist(), strict=True))


def operands(dtype):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.rand(COUNT, generator=generator, dtype=torch.float64) + 1).to(dtype) for _ in "abc"
    ]


def rounded_once(function, inputs):
    """Exact arithmetic, and then the nearest number of the type; of two, the even one."""
    step = Fraction(torch.finfo(inputs[0].dtype).eps)

    def nearest(x):
        unit = step * Fraction(2) ** (int(np.frexp(float(x))[1]) - 1)
        return float(round(x / unit) * unit)

    return [
        nearest(function(*map(Fraction, row)))
        for row in zip(*(x.tolist() for x in inputs), strict=True)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_only_a_product_with_one_use_is_fused(device, form, dtype):
    inputs = operands(dtype)
    found = run(FUSED | ROUNDED, form, inputs, device)
    for name, function in FUSED.items():
        assert found[name] == rounded_once(function, inputs), name
    for name, function in ROUNDED.items():
        assert found[name] == function(*inputs).tolist(), name


@pytest.mark.parametrize("form", ["scalars", "loops"])
def test_an_fma_of_16_bits_is_rounded_once(form):
    """The product is halfway between two numbers, and the addend is too small for a Float32."""
    inputs = [torch.full((COUNT,), x, dtype=torch.bfloat16) for x in (17.0, 17.0, 2.0**-80)]
    assert run({"add": FUSED["add"]}, form, inputs)["add"] == [290.0] * COUNT


@pytest.mark.parametrize(
    ("form", "dtype", "fma"),
    [
        ("scalars", torch.float32, "fma.rn.f32"),
        ("vectors", torch.float16, "fma.rn.f16x2"),
        ("vectors", torch.bfloat16, "fma.rn.bf16x2"),
        ("tiles", torch.float64, "fma.rn.f64"),
    ],
)
def test_ptxas_is_left_nothing_to_fuse(form, dtype, fma):
    """It may fuse only a multiply and an add that name no rounding."""

    def ptx(functions, *options):
        arrays = arrays_for(functions, operands(dtype))
        return cute.compile[(cute.GPUArch("sm_90a"), *options)](
            host_for(functions, form), *arrays
        ).ptx

    assert fma in ptx(FUSED)
    for text in (ptx(ROUNDED), ptx(FUSED, cute.ContractFMA(False))):
        assert "mul.rn" in text and not re.search(r"fma\.|\b(mul|add|sub)\.b?f\d", text)


def test_the_products_that_a_reduction_sums_are_fused():
    @cute.kernel
    def kernel(x, out):
        values = x[None, 0].load()
        out[0] = (values * values).reduce(cute.ReductionOp.ADD, 0.0)

    @cute.kernel
    def tile_kernel(x, out):
        values = tile.load(x, (0, 0), (8, 32))
        tile.store(out, (values * values).sum(), 0)

    x, out = (cute.runtime.from_dlpack(np.ones(shape, np.float32)) for shape in ((8, 32), 1))
    for each in (kernel, tile_kernel):
        host = cute.jit(lambda x, out, each=each: each(x, out).launch(block=32))
        assert cute.compile(host, x, out).ptx.count("fma.rn.f32") == 4
