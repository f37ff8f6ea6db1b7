"""Compiling the two GEMMs that are written at the thread level, for each order and alignment.

They are here to be read, exported and checked. `cute.kernels.gemm` is a tile program instead.
"""

from __future__ import annotations

from math import lcm
from typing import NamedTuple

import cute
from cute.isa.target import Feature, named
from cute.kernels.ampere_gemm import MAX_VECTOR, ampere_gemm
from cute.kernels.hopper_gemm import HopperConfig, hopper_gemm
from cute.kernels.variants import Access, access_of, compile_for, fake_tensor
from cute.runtime.dlpack import Array

_SPANS = ("mk", "kn", "mn")


class Variant(NamedTuple):
    """The properties that select a binary. Sizes are not among them."""

    arch: str
    dtype: type[cute.Numeric]
    uses_tma: bool
    accesses: tuple[Access, ...]


def choose_variant(arch: str, a: Array, b: Array, c: Array) -> Variant:
    has_wgmma = named(arch).has(Feature.WGMMA)
    if has_wgmma and a.shape[1] > 0 and min(a.strides + b.strides + c.strides) >= 0:
        accesses = (access_of(a), access_of(b), access_of(c, whole_vectors=True))
        if all(access.width == MAX_VECTOR for access in accesses):
            return Variant(arch, a.dtype, True, accesses)
    return Variant(
        arch, a.dtype, False, tuple([access_of(m, whole_vectors=True) for m in (a, b, c)])
    )


def fake_operands(variant: Variant) -> list[cute.Tensor]:
    """Tensors that stand for all the A, B and C of one variant."""
    multiples = dict.fromkeys("mnk", 1)
    for span, (leading, width) in zip(_SPANS, variant.accesses, strict=True):
        if leading is not None and (span == "mn" or not variant.uses_tma):
            multiples[span[leading]] = lcm(multiples[span[leading]], width)
    extents = {name: cute.sym_int(divisibility=multiple) for name, multiple in multiples.items()}
    return [
        fake_tensor(variant.dtype, [extents[name] for name in span], access)
        for span, access in zip(_SPANS, variant.accesses, strict=True)
    ]


def compile_variant(variant: Variant) -> cute.CompiledFunction:
    """The function to call with A, B, C and the number of multiprocessors."""
    operands = fake_operands(variant)
    if variant.uses_tma:
        return compile_for(variant.arch, variant, hopper_gemm, *operands, 1, HopperConfig())
    return compile_for(variant.arch, variant, ampere_gemm, *operands, 1)
