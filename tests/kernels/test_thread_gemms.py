"""The two GEMMs that are written at the thread level."""

import itertools
import re

import pytest
import torch

import cute
from cute.kernels.thread_gemms import Access, Variant, choose_variant, compile_variant
from cute.runtime import dlpack
from tests.kernels.gemm_support import check, matmul_f64


def variant(arch, leading):
    accesses = tuple(Access(mode, 8) for mode in leading)
    return Variant(arch, cute.BFloat16, arch == "sm_90a", accesses)


def multiply(arch, a, b, out, multiprocessors):
    chosen = choose_variant(arch, *(dlpack.describe(x, "x") for x in (a, b, out)))
    compiled = compile_variant(chosen._replace(arch=cute.utils.HardwareInfo().get_arch()))
    compiled(a, b, out.fill_(torch.nan), multiprocessors)
    check(out, matmul_f64(a, b))
    return chosen


@pytest.mark.parametrize("leading", [(1, 1, 1), (0, 0, 1), (1, 0, 0)], ids=str)
def test_the_hopper_kernel_stays_in_registers_and_asynchronous(leading):
    compiled = compile_variant(variant("sm_90a", leading))
    assert "wgmma.mma_async" in compiled.ptx and "multicast::cluster" in compiled.ptx
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in compiled.ptxas_report
    assert not re.search("warning|serializ|ignored|Performance Loss", compiled.ptxas_report)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100a", "sm_120a"])
def test_the_ampere_kernel_compiles(arch):
    compiled = compile_variant(variant(arch, (1, 0, 1)))
    assert all(word in compiled.ptx for word in ("cp.async.cg", "ldmatrix", "mma.sync"))
    assert " 0 bytes stack frame" in compiled.ptxas_report


@pytest.mark.parametrize("orders", list(itertools.product(["row", "column"], repeat=2)), ids=str)
def test_the_hopper_kernel_in_each_order(matrix, orders):
    a, b = (
        matrix(648, 329, order=orders[0], multiple=8),
        matrix(329, 520, order=orders[1], multiple=8),
    )
    assert multiply("sm_90a", a, b, matrix(648, 520, order=orders[0]), 2).uses_tma


@pytest.mark.parametrize(("order", "width"), [("row", 8), ("column", 4), ("row", 2), ("column", 1)])
def test_the_ampere_kernel_with_each_vector_width(matrix, order, width):
    m, n, k = 384 + width, 256 + width, 320 + width
    shapes = (m, k), (k, n), (m, n)
    chosen = multiply("sm_80", *(matrix(*x, order=order, dtype=torch.float16) for x in shapes), 3)
    assert {access.width for access in chosen.accesses} == {width}
