"""GEMMs on AMX: on a model of its instructions, and on the processor if it has them."""

import ctypes
import re
import struct

import ml_dtypes
import numpy as np
import pytest
import torch

import cute
from cute import tile
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import call_attributes, current
from cute.dialects.targets.native import as_pointer
from cute.runtime import cpus
from cute.tile.backends.cpu import amx, dot_products, processor
from tests.tile import test_loop_gemms
from tests.tile.test_loop_gemms import BF16, I8, SLOW, U8
from tests.tile.test_loops import built

ELEMENTS = {"s": np.int8, "u": np.uint8}
WITH_AMX = processor.Processor(
    64, 32, 1, dot_products=frozenset({"avx512bf16", "avx512vnni"}), has_amx=True
)


class Model:
    """The tile registers, after Intel's manual. Each emitted instruction becomes a call of it."""

    def __init__(self):
        self.texts, self.registers, self.products = [], {}, 0
        self.callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self.execute)

    def emit(self, text, address=0, stride=0):
        target = as_pointer(ctypes.cast(self.callback, ctypes.c_void_p).value)
        operands = [target, *(value_of(x, cute.Int64) for x in (len(self.texts), address, stride))]
        attributes = call_attributes("", operands)
        del attributes["callee"]
        current().operation("llvm.call", [], operands, attributes)
        self.texts.append(text)

    def execute(self, index, address, stride):
        name, text = self.texts[index].split()[0], self.texts[index]
        named = [self.registers[int(x)] for x in re.findall(r"%tmm(\d)", text)]
        if name == "ldtilecfg":
            palette, *sizes = struct.unpack("<B15x16H16B", ctypes.string_at(address, 64))
            shapes = zip(sizes[16:24], sizes[:8], strict=True) if palette == 1 else ()
            self.registers = {number: np.zeros(x, np.uint8) for number, x in enumerate(shapes)}
        elif name == "tilerelease":
            self.registers = {}
        elif name == "tilezero":
            named[0][:] = 0
        elif name in ("tileloadd", "tilestored"):
            for number, row in enumerate(named[0]):
                ends = row.ctypes.data, address + number * stride
                ctypes.memmove(*(ends if name == "tileloadd" else ends[::-1]), row.size)
        else:
            self.multiply(name, *named)

    def multiply(self, name, b, a, total):
        is_float = name == "tdpbf16ps"
        of_a, of_b = [ml_dtypes.bfloat16] * 2 if is_float else map(ELEMENTS.get, name[4:6])
        wide = np.float32 if is_float else np.int32
        left, right = (
            x.view(y).astype(wide).reshape(16, 16, -1) for x, y in [(a, of_a), (b, of_b)]
        )
        total.view(wide)[:] += np.einsum("mkg,kng->mn", left, right)
        self.products += 1


@pytest.fixture(params=["model", "processor"])
def model(request, monkeypatch):
    if request.param == "processor":
        if not cpus.enable_amx():
            pytest.skip("needs a processor with AMX")
        return None
    made, found = Model(), processor.this_machine()
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    monkeypatch.setattr(processor, "this_machine", lambda: WITH_AMX._replace(caches=found.caches))
    monkeypatch.setattr(amx, "emit", made.emit)
    return made


@pytest.mark.parametrize(
    "a_type, b_type, shape, transposed",
    [
        (BF16, BF16, (48, 80, 64), ""),
        (I8, I8, (16, 16, 128), "b"),
        pytest.param(BF16, BF16, (64, 32, 96), "ab", marks=SLOW),
        pytest.param(U8, U8, (32, 48, 64), "a", marks=SLOW),
    ],
)
def test_a_product_is_exact(model, a_type, b_type, shape, transposed):
    test_loop_gemms.test_a_product_is_exact(a_type, b_type, shape, transposed)
    assert not model or model.products == np.prod(shape) * a_type.itemsize // (16 * 16 * 64)


@SLOW
def test_the_library_is_right(model):
    cute.runtime.set_num_threads(1 if model else None)
    try:
        cute.kernels.variants.clear_caches()
        a, b = torch.randn(70, 100).bfloat16(), torch.randn(100, 50).bfloat16()
        torch.testing.assert_close(cute.kernels.gemm(a, b), (a.float() @ b.float()).bfloat16())
        q, k, v = torch.randn(3, 1, 2, 100, 64).bfloat16()
        wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        torch.testing.assert_close(cute.kernels.attention(q, k, v), wanted, atol=2e-2, rtol=2e-2)
    finally:
        cute.kernels.variants.clear_caches()
        cute.runtime.set_num_threads(None)
    assert not model or model.products


@pytest.mark.skipif(processor.platform.machine() != "x86_64", reason="needs an x86-64 assembler")
def test_the_instructions_assemble(monkeypatch):
    def kernel(a, c):
        tile.store(c, tile.load(a, (0, 0), (32, 32)) @ tile.load(a, (0, 0), (32, 32)))

    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    monkeypatch.setattr(processor, "this_machine", lambda: WITH_AMX)
    program = built(kernel, torch.zeros(32, 32, dtype=BF16), torch.zeros(32, 32))._program
    tdpbf16ps_tmm0_tmm4_tmm6 = bytes.fromhex("c4e24a5cc4")
    assert tdpbf16ps_tmm0_tmm4_tmm6 in program.host_object(program.runner_for(1)).code


def test_a_shape_without_whole_registers_uses_vectors():
    types = cute.BFloat16, cute.BFloat16, cute.Float32
    shapes = (16, 16, 32), (8, 16, 32), (16, 8, 32), (16, 16, 16)
    found = [dot_products.choose(WITH_AMX, *types, x).amx_instruction for x in shapes]
    assert found == ["tdpbf16ps", "", "", ""]
