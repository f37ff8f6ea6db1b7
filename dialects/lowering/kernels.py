"""Lowering whole kernels. What comes out is the program that every target starts from."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Boolean
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Function, current
from cute.dialects.ir.control import unless
from cute.dialects.ir.functions import add_kernel_module, function_body
from cute.dialects.ir.raw import IF_USED
from cute.dialects.ir.settings import Settings
from cute.dialects.ir.types import from_text
from cute.dialects.lowering import copies, floats, memory, mmas, tensors, widening  # noqa: F401  (they register their rules)
from cute.dialects.lowering.checks import ArgumentChecks
from cute.dialects.lowering.contraction import contract
from cute.dialects.lowering.cta_groups import check_cta_groups
from cute.dialects.lowering.driver import (
    Translator,
    find_built,
    find_ops,
    named_arguments,
    operations,
)
from cute.dialects.lowering.proxy_fences import insert_proxy_fences
from cute.dialects.lowering.views import part_types
from cute.isa.nvidia.tma import TensorMapType


def kernels_of(module: Any) -> list[Any]:
    containers = (op for op in operations(module.body) if op.name == "gpu.module")
    return [
        op
        for each in containers
        for op in operations(each.regions[0].blocks[0])
        if op.name == "gpu.func"
    ]


def lower_kernels(source: Any, kernels: list[Any] | None = None) -> Any:
    """Lower kernels of `source`, by default all, into the current module.

    Returns the `gpu.module`.
    """
    builder = current()
    block = add_kernel_module()
    with builder.entering(builder.inner_scope(block)):
        for kernel in kernels_of(source) if kernels is None else kernels:
            _lower_kernel(kernel)
    if Settings.of(source).contract:
        # The multiplies still marked are those that feed a tile's sum reduction.
        contract(block.owner.operation)
    else:
        for op in find_ops(block.owner.operation, ("arith.addf", "arith.subf", "arith.mulf")):
            op.attributes["fastmath"] = builder.attribute("#arith.fastmath<none>")
    return block.owner.operation


def _lower_kernel(kernel: Any) -> None:
    builder, body = current(), kernel.regions[0].blocks[0]
    builder.location = kernel.location
    builder.target.check_shared_memory(kernel.attributes["cute.shared_bytes"].value)
    checked_on_host = {check.op for check in ArgumentChecks(kernel).checks}

    def require(op: Any, operands: list[Any]) -> None:
        if op not in checked_on_host:
            with unless(scalar(operands[0], Boolean)):
                text = {name: op.attributes[name].value for name in ("error", "message")}
                builder.emit("isa.trap", values=operands[1:], **text)

    def print_values(op: Any, operands: list[Any]) -> None:
        builder.emit("isa.print", values=operands, format=op.attributes["format"].value)

    def call(op: Any, operands: list[Any]) -> Any:
        return builder.emit("isa.call", str(op.result.type), **named_arguments(op, operands))

    def load(op: Any, operands: list[Any]) -> Any:
        is_dropped = IF_USED in op.attributes and not any(True for _ in op.result.uses)
        return None if is_dropped else memory.load(operands[0])

    def finish(op: Any, operands: list[Any]) -> None:
        builder.operation("llvm.return")

    translator = Translator(
        {
            "cute.require": require,
            "cute.load": load,
            "cute.print": print_values,
            "cute.call": call,
            "gpu.return": finish,
        }
    )
    texts = [translator.text_of(argument) for argument in body.arguments]
    parts = [part for text in texts for part in part_types(text)]
    types = ["i8" if part == "i4" else part for part in parts]  # PTX has no smaller parameter.
    is_map = [
        isinstance(from_text(text), TensorMapType) for text in texts for _ in part_types(text)
    ]
    attributes = {
        name: kernel.attributes[name] for name in kernel.attributes if name.startswith("cute.")
    }
    attributes |= {
        "sym_name": kernel.attributes["sym_name"],
        "function_type": f"!llvm.func<void ({', '.join(types)})>",
        "arg_attrs": f"[{', '.join('{cute.tensor_map}' if each else '{}' for each in is_map)}]",
    }
    lowered = builder.operation("llvm.func", attributes=attributes, regions=1)
    with function_body(lowered, Function(is_kernel=True), types) as arguments:
        narrowed = (
            x if x.type == part else builder.pure("arith.trunci", part, x)
            for x, part in zip(arguments, parts, strict=True)
        )
        translator.bind(body.arguments, narrowed)
        translator.block(body)
    for op in find_built(lowered, "cute.require"):  # The rules repeat the tracer's checks.
        op.erase()
    insert_proxy_fences(lowered)
    check_cta_groups(lowered)
