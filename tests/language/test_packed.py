"""Arrays of 4-bit elements, and conversions that work on whole words."""

import pytest
import torch

import cute
from cute.runtime import from_dlpack
from tests.helpers import compile_kernel, fake, refused
from tests.language.case import launching
from tests.language.number_cases import FP4_VALUES, nibbles_of


@pytest.mark.parametrize("wrap", [from_dlpack, lambda x: x], ids=["static", "dynamic"])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_array_of_pairs_is_a_tensor_of_elements(device, wrap, transposed):
    @cute.kernel
    def convert(src, dst):
        for i in range(cute.size(src)):
            dst[i] = cute.Float32(src[i])

    bytes = torch.tensor([[0x21, 0xF7, 3, 4, 5], [6, 7, 8, 0x9A, 0]], dtype=torch.uint8)[:, :4]
    src, expected = bytes.to(device).view(torch.float4_e2m1fn_x2), FP4_VALUES[nibbles_of(bytes)]
    assert from_dlpack(src).shape == (2, 8) and expected[0, :4].tolist() == [0.5, 1, 6, -6]
    src, expected = (src.T, expected.T) if transposed else (src, expected)
    launching(convert, 1)(wrap(src), dst := torch.zeros_like(expected, device=device))
    assert torch.equal(dst.cpu(), expected)


def test_bytes_stand_for_4_bit_integers_in_any_order_of_modes():
    @cute.jit
    def negate(x):
        x.store(-x.load())
        return x[1, 3]

    x = torch.tensor([[0x21, 0x87], [0x00, 0xE3]], dtype=torch.uint8)
    assert cute.compile(negate, fake((2, 4), cute.Int4, align=1))(x) == 2
    assert x.tolist() == [[0xEF, 0x89], [0x00, 0x2D]]


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (lambda x: x.__setitem__((0, 1), 3), "other half of its byte"),
        (lambda x: x[None, 1], "inside a byte"),
        (lambda x: cute.autovec_copy(x[None, 0], x[None, 2]), "whole bytes"),
    ],
)
def test_half_a_byte_is_refused(body, phrase):
    with refused(cute.AlignmentError, phrase):
        compile_kernel(body, fake((2, 8), cute.Int4))


@pytest.mark.parametrize("target", [cute.Float16, cute.BFloat16])
@pytest.mark.parametrize(
    ("source", "most"),
    [
        (cute.Int4, 1.75),
        (cute.Float4E2M1FN, 3.75),
        (cute.Uint8, 2.75),
        (cute.Int8, 2.75),
        (cute.Float8E4M3FN, 3),
        (cute.Float32, 0.5),
    ],
)
def test_instructions_for_each_element(source, target, most):
    ptx = compile_kernel(
        lambda x, y: y.store(x.load().to(target)), fake((64,), source), fake((64,), target)
    ).ptx
    lines = [line.split()[0] for line in ptx.splitlines() if line.startswith("\t") and ";" in line]
    work = [line for line in lines if not line.startswith((".", "ld.", "st.", "mov.", "ret"))]
    assert len(work) <= 64 * most, work
