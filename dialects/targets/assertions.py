"""What a failed check in a GPU's kernel does, on any target."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Int32, Int64
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, Scope, Value, current
from cute.dialects.ir.context import line_of
from cute.dialects.lowering.driver import find_built
from cute.dialects.targets.native import c_format, literal


def lower_assertions(kernels: Any, assertions: str) -> None:
    """Erase each trap, keep it, or print its message before it, as `Settings.assertions` says."""
    builder = current()
    for op in find_built(kernels, "isa.trap"):
        if assertions == "ignore":
            op.erase()
        elif assertions == "report":
            builder.location = op.location
            with builder.entering(Scope(Function(is_kernel=True), op)) as scope:
                where = [
                    scalar(
                        builder.emit("isa.special_register", "i32", register=f"{name}.{axis}"),
                        Int32,
                    )
                    for name in ("tid", "ctaid")
                    for axis in "xyz"
                ]
                values = [
                    *(value_of(x, Int64) for x in where),
                    *(Value(x, "i64", scope) for x in op.operands),
                ]
                heading = (
                    literal(f"{line_of(op.location)}: ") + "thread ({},{},{}) of block ({},{},{}): "
                )
                pattern = c_format(f"{heading}{op.attributes['message'].value}\n")
                builder.emit("isa.print", values=values, format=pattern)
