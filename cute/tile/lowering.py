"""From the text of a module with `tile` ops to that of one in the `cute` dialect alone."""

from __future__ import annotations

from cute.dialects.ir.builder import Function, Scope
from cute.dialects.ir.context import print_module
from cute.dialects.ir.definitions import PURE, SWIZZLE
from cute.dialects.ir.stack import in_one_chunk
from cute.dialects.lowering.driver import find_ops, lowering
from cute.dialects.lowering.kernels import kernels_of
from cute.isa.target import Target
from cute.tile.emitting.kernel import Kernel
from cute.tile.emitting.launch import relaunch
from cute.tile.planning.plan import Plan


@in_one_chunk
def lower_tiles(text: str, target: Target, *, but_pure: bool = False) -> str:
    with lowering(text, target) as (module, builder):
        launches = find_ops(module.operation, "gpu.launch_func")
        by_name = {op.attributes["kernel"].value[-1]: op for op in launches}
        for old in kernels_of(module):
            launch = by_name.get(old.attributes["sym_name"].value)
            if launch is None:  # It is left from a trace that was thrown away.
                old.erase()
            elif but_pure and PURE in old.attributes:
                continue
            elif find_ops(old, "tile.") or SWIZZLE in old.attributes:
                with builder.entering(Scope(Function(is_kernel=False), old)):
                    (kernel := Kernel(Plan(old))).emit()
                with builder.entering(Scope(Function(is_kernel=False), launch)):
                    relaunch(launch, kernel)
                launch.erase()
                old.erase()
        return print_module(module)
