"""The functions of a module, and the `gpu.module` that holds its kernels."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mlir import ir

from cute.core.numeric import using_default_float
from cute.dialects.ir.builder import (
    Builder,
    Function,
    Scope,
    Value,
    attribute_of,
    current,
)
from cute.dialects.ir.control import arguments_of

KERNELS = "kernels"


def symbol(name: str) -> str:
    """A name that C and PTX accept."""
    return re.sub(r"^(?![A-Za-z])", "f", re.sub(r"[^A-Za-z0-9_]", "_", name))


@contextmanager
def function_body(op: Any, function: Function, types: Sequence[str]) -> Iterator[list[Value]]:
    """Give the function `op` its block, and append to that."""
    builder = current()
    places = [builder.here()] * len(types)
    function.entry = op.regions[0].blocks.append(*map(builder.type, types), arg_locs=places)
    scope = Scope(function, function.entry)
    with builder.entering(scope), using_default_float(function.default_float):
        yield arguments_of(scope, types)


def add_kernel_module() -> Any:
    """Start the module that holds the kernels, and return its block."""
    builder = current()
    builder.module.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
    op = builder.operation("gpu.module", attributes={"sym_name": attribute_of(KERNELS)}, regions=1)
    return op.regions[0].blocks.append()


def kernel_block(builder: Builder) -> Any:
    return builder.module.body.operations[0].regions[0].blocks[0]


def add_kernel(attributes: dict[str, Any]) -> Any:
    """Append a `gpu.func` without a body to the kernel module."""
    end = ir.InsertionPoint(kernel_block(current()))
    return current().operation("gpu.func", attributes=attributes, regions=1, at=end)


def set_argument_attributes(function: Any, attributes: Sequence[dict[str, str]]) -> None:
    """Give each argument of the op `function` its string attributes."""
    converted = [{key: attribute_of(text) for key, text in each.items()} for each in attributes]
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, converted)))
