"""Finds the `cute.require` ops of a kernel that the host function can check before the launch.

On the host, a failed check raises an exception with a message. In the kernel it can only trap.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from mlir import ir

from cute.dialects.ir.definitions import OPS
from cute.dialects.lowering.driver import find_ops


class HostCheck(NamedTuple):
    """`op` applies where each condition in `guards` has the paired value."""

    op: Any
    guards: list[tuple[Any, bool]]


class ArgumentValues:
    """Finds a kernel's values that depend only on its arguments.

    `inputs` lists their defining ops.
    """

    def __init__(self, kernel: Any) -> None:
        self._entry = kernel.regions[0].blocks[0]
        self._known: dict[Any, bool] = {}
        self.inputs: list[Any] = []

    def is_known(self, value: Any) -> bool:
        """Whether `value` depends only on the arguments.

        Iterative, as def-use chains can be long.
        """
        pending = [value]
        while pending:
            top = pending[-1]
            op = None if isinstance(top.owner, ir.Block) else top.owner.operation
            if top in self._known:
                pending.pop()
            elif op is None or not _is_pure(op):
                self._known[top] = op is None and top.owner == self._entry
            elif unseen := [operand for operand in op.operands if operand not in self._known]:
                pending += unseen
            else:
                self._known[top] = all(self._known[operand] for operand in op.operands)
                self.inputs += [op] * self._known[top]
        return self._known[value]


class ArgumentChecks(ArgumentValues):
    """`inputs` lists, in order, the ops that the `checks` need."""

    def __init__(self, kernel: Any) -> None:
        super().__init__(kernel)
        found = map(self._as_host_check, find_ops(kernel, "cute.require"))
        self.checks = [check for check in found if check]

    def _as_host_check(self, op: Any) -> HostCheck | None:
        if not all(map(self.is_known, op.operands)):
            return None
        guards, inner = [], op
        while (outer := inner.parent).name != "gpu.func":
            if outer.name == "scf.if" and self.is_known(outer.operands[0]):
                guards.append((outer.operands[0], inner.block == outer.regions[0].blocks[0]))
            elif op.attributes["error"].value != "LayoutError":
                return None  # An `assert` that no thread reaches must not fail.
            inner = outer
        return HostCheck(op, guards)


def _is_pure(op: Any) -> bool:
    return op.name.startswith("arith.") or (op.name.startswith("cute.") and OPS[op.name].pure)
