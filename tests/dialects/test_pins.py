"""At which fences and waits a wgmma's accumulator is pinned; and long chains of integers."""

import pytest
from mlir import ir

import cute
from cute.dialects.lowering.driver import find_ops
from cute.dialects.lowering.provenance import origins_in
from cute.dialects.targets.nvidia.pins import needed_pins
from tests.helpers import compile_kernel, fake

WORDS = {
    "store": "llvm.store %n, %acc : i32, !llvm.ptr",
    "load": "llvm.load %acc : !llvm.ptr -> i32",
    "escape": "llvm.ptrtoint %acc : !llvm.ptr to i64",
    "mma": '"isa.wgmma"(%acc) : (!llvm.ptr) -> ()',
    "fence": '"isa.wgmma_fence"() : () -> ()',
    "wait0": '"isa.wgmma_wait"() {pending = 0} : () -> ()',
    "wait1": '"isa.wgmma_wait"() {pending = 1} : () -> ()',
    "loop": "scf.for %i = %n to %n step %n : i32 {",
    "if": "scf.if %c {",
    "else": "} else {",
    "end": "}",
}


@pytest.mark.parametrize(
    "program",
    [
        "store FENCE mma WAIT0 load",
        "store FENCE mma wait1 WAIT0 load fence",
        "store loop FENCE mma wait1 end WAIT0 load",
        "store FENCE mma WAIT0 load FENCE mma WAIT0 load",
        "store FENCE mma WAIT0 load WAIT0 fence mma WAIT0 load",
        "store FENCE mma WAIT1 load WAIT0 load",
        "store FENCE mma wait0 fence wait1 WAIT1 load",
        "store FENCE mma WAIT0 if wait1 end load",
        "loop load FENCE mma WAIT0 end",
        "store FENCE mma if WAIT0 else WAIT1 end load",
        "fence mma WAIT0 if store end FENCE mma wait0",
        "escape FENCE mma WAIT1 WAIT0",
    ],
)
def test_only_pins_that_order_an_access_are_kept(program):
    """The fences and waits in capitals are those with a pin."""
    words = program.split()
    body = "\n".join(WORDS[word.lower()] for word in words)
    allocation = "%acc = llvm.alloca %n x !llvm.array<4 x f32> : (i32) -> !llvm.ptr"
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(
            f"llvm.func @kernel(%n: i32, %c: i1) {{\n{allocation}\n{body}\nllvm.return\n}}"
        )
        kernel = module.body.operations[0].operation
        accumulator = find_ops(kernel, "llvm.alloca")[0].result
        pins = needed_pins(kernel, origins_in(kernel), {accumulator})
        found = [(op, accumulator) in pins for op in find_ops(kernel, "isa.wgmma_")]
    assert found == [x.isupper() for x in words if x.lower().startswith(("fence", "wait"))]


@pytest.mark.parametrize("dtype, steps, cuts", [(cute.Int32, 50, 0), (cute.Int64, 140, 2)])
def test_a_long_chain_of_integers_is_cut_and_still_assembles(dtype, steps, cuts):
    def chain(x):
        value = x[0]
        for step in cute.range_constexpr(steps):
            value = value * x[1] + step
        x[0] = value

    compiled = compile_kernel(chain, fake((2,), dtype))
    assert compiled.ptx.count("begin inline asm") == cuts and compiled.cubin
