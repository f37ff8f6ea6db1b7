"""The instruction of a GEMM's inner loop: a multiply-add, or a dot product of packed elements."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cute.core.numeric import BFloat16, DType, Float32, Int8, Int32, Uint8, Uint32
from cute.dialects.ir.builder import attribute_of, current
from cute.dialects.ir.vectors import TensorSSA
from cute.tile.backends.cpu import amx
from cute.tile.backends.cpu.functions import multiply_add
from cute.tile.backends.cpu.processor import Processor
from cute.tile.ir.register_layout import Shape

SIGN_BITS = 0x80808080
"""The top bit of each byte of a word."""


class DotProduct(NamedTuple):
    """``apply(a, b, total)`` adds the products of `group` elements along K in each lane.

    The operands are converted to `a` and `b`. A lane holds a group of them as one `word`. If it
    `flips_a`, the top bit of each element of A is flipped, which adds `SIGN_BITS` to each word.
    With an `amx_instruction`, that multiplies whole tiles of words instead.
    """

    a: DType
    b: DType
    word: DType
    group: int
    apply: Callable[[TensorSSA, TensorSSA, TensorSSA], TensorSSA]
    flips_a: bool = False
    amx_instruction: str = ""


def _instruction(name: str, first: TensorSSA, second: TensorSSA, total: TensorSSA) -> TensorSSA:
    """As assembly, since LLVM's intrinsic takes bfloat16, which this target keeps as bits."""
    operands = (each.value for each in (total, first, second))
    text = {"asm_string": attribute_of(f"{name} $3, $2, $0"), "constraints": '"=v,0,v,v"'}
    made = current().value("llvm.inline_asm", total.value.type, *operands, **text)
    return TensorSSA(made, total.type)


def choose(processor: Processor, a: DType, b: DType, acc: DType, shape: Shape) -> DotProduct:
    """AMX needs whole tile registers along each of (M, N, K)."""
    m, n, k = shape
    dot = _of_vectors(processor, a, b, acc, n, k)
    if not processor.has_amx or dot.group == 1 or any(x % amx.SIDE for x in (m, k // dot.group)):
        return dot
    signs = "".join("s" if each is Int8 else "u" for each in (a, b))
    name = "tdpbf16ps" if a is BFloat16 else f"tdpb{signs}d"
    return dot._replace(flips_a=False, amx_instruction=name)


def _of_vectors(processor: Processor, a: DType, b: DType, acc: DType, n: int, k: int) -> DotProduct:
    """A packed dot product needs whole vectors along N, and whole groups along K."""
    features = processor.dot_products if 4 * n % processor.vector_bytes == 0 else ()
    if "avx512bf16" in features and (a, b, acc) == (BFloat16, BFloat16, Float32) and k % 2 == 0:
        return DotProduct(a, b, Uint32, 2, partial(_instruction, "vdpbf16ps"))
    if "avx512vnni" in features and {a, b} <= {Int8, Uint8} and acc is Int32 and k % 4 == 0:

        def of_bytes(left: TensorSSA, right: TensorSSA, total: TensorSSA) -> TensorSSA:
            unsigned, signed = (left, right) if b is Int8 else (right, left)
            return _instruction("vpdpbusd", unsigned, signed, total)

        return DotProduct(a, b, Uint32, 4, of_bytes, flips_a=a is b)
    return DotProduct(acc, acc, acc, 1, multiply_add)
