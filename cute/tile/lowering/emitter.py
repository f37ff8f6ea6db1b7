"""The lower-to-cute pass: each tile op goes to its rule, and every other op is copied."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import prod
from typing import Any

from cute import arch
from cute.core.numeric import DType
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Function, Scope, Value, attribute_of, current
from cute.dialects.ir.definitions import ROLES
from cute.dialects.ir.functions import function_body
from cute.dialects.ir.packing import unpack
from cute.dialects.ir.types import VectorType, register_text
from cute.dialects.ir.vectors import TensorSSA, full
from cute.tile.analysis import views
from cute.tile.backend import TileBackend
from cute.tile.ir.graph import Block, Kernel, Node, Var
from cute.tile.ir.register_layout import CoordinateMap, RegisterLayout, identity
from cute.tile.ir.text import emit_op, foreign_attributes
from cute.tile.lowering import conversions, shared_memory


class Parameters:
    """Those that lowering adds to a kernel. `on_host` has the functions that compute them."""

    def __init__(self, entry: Scope) -> None:
        self._entry, self._values = entry, dict[Hashable, Value]()
        self.on_host: list[Callable[[Any], Value]] = []

    def get(self, key: Hashable, kind: str, compute: Callable[[Any], Value]) -> Value:
        """The parameter for `key`, of the type `kind`. `compute` is given a `launch.Host`."""
        if key not in self._values:
            argument = self._entry.block.add_argument(current().type(kind), current().here())
            self._values[key] = Value(argument, kind, self._entry)
            self.on_host.append(compute)
        return self._values[key]


@dataclass
class Emitter:
    """What a rule needs: this thread's number and warp, and what each operand has become.

    A tile in registers becomes a `TensorSSA` of this thread's values, a fragment a register tensor,
    and a buffer a `SharedArray`. A scalar stays a `Value`. Inside a warp role, `barrier_threads`
    is the count of threads that meet at a barrier, and `barrier_id` is its number.
    """

    backend: TileBackend
    parameters: Parameters
    thread: Any
    warp: Any
    values: dict[Var, Any]
    barrier_threads: int | None = None
    barrier_id: int = 0

    def __getitem__(self, var: Var) -> Any:
        return self.values[var]

    def unpacked(self, var: Var) -> Any:
        """A tensor, pointer or coordinate as the thread-level language has it."""
        return unpack(self.values[var], var.kind)

    def number(self, var: Var, dtype: DType) -> Any:
        if var.node.name == "arith.constant" and dtype.has_arithmetic:
            return dtype(var.node.attribute("value"))
        return scalar(self.values[var], dtype)

    def read(self, var: Var, layout: RegisterLayout, at: CoordinateMap = identity) -> TensorSSA:
        """This thread's values, in `layout`, of the view that `at` takes of the tile `var`."""
        found = self.read_or_scalar(var, layout, at)
        return found if isinstance(found, TensorSSA) else full(layout.size, found, var.dtype)

    def read_or_scalar(self, var: Var, layout: RegisterLayout, at: CoordinateMap) -> Any:
        """As `read`, but a tile that is the same everywhere may come as one scalar."""
        root, at = views.root_of(var), views.map_to_root(var, at)
        if root.layout is None:
            return root.node.definition.rematerialize(root.node, self, layout, at)
        if isinstance(self.values[root], shared_memory.SharedArray):
            return shared_memory.read(self.values[root], layout, at, self.thread)
        return conversions.convert(self.values[root], root.layout, layout, at, self.thread)

    def barrier(self) -> None:
        arch.barrier(barrier_id=self.barrier_id, number_of_threads=self.barrier_threads)

    def emit_ops(self, block: Block) -> None:
        """All of a block but its terminator."""
        for node in block.nodes[:-1]:
            if not node.is_tile_op:
                self._copy(node)
            elif not (node.results and views.has_no_storage(node.result)):
                self.lower(node)

    def lower(self, node: Node) -> None:
        node.set_location()
        variant = node.get("engine") or node.get("queue")
        key = (node.name, variant) if variant else node.name
        rule = self.backend.rules.get(key, node.definition.lower)
        made = rule(node, self)
        self.values.update(zip(node.results, made if node.results[1:] else [made], strict=False))

    def inline(self, block: Block, arguments: list[Value]) -> list[Value]:
        """Emit a copy of a function of scalars, and return its results."""
        self._bind(block.arguments, arguments)
        self.emit_ops(block)
        return [self.values[each] for each in block.nodes[-1].operands]

    def _copy(self, node: Node) -> None:
        node.set_location()
        given = (self.values[each] for each in node.operands)
        operands = [each.value if isinstance(each, TensorSSA) else each for each in given]
        results = emit_op(node, operands, foreign_attributes(node), _type_of, self._emit_block)
        self._bind(node.results, results)

    def _emit_block(self, block: Block, arguments: list[Value]) -> None:
        self._bind(block.arguments, arguments)
        self.emit_ops(block)
        self._copy(block.nodes[-1])

    def _bind(self, variables: list[Var], values: list[Value]) -> None:
        for var, value in zip(variables, values, strict=True):
            kind = var.is_tile and VectorType(var.dtype, var.layout.size)
            self.values[var] = TensorSSA(value, kind) if kind else value


def _type_of(var: Var) -> str:
    return register_text(var.dtype, var.layout.size) if var.is_tile else var.type


def lower_to_cute(kernel: Kernel, backend: TileBackend) -> Parameters:
    """Replace each tile op with thread-level code, by one rule for each op."""
    builder, threads = current(), kernel.launched_threads
    kernel.set_location()
    attributes = foreign_attributes(kernel) | {
        "cute.block": f"array<i32: {threads}, 1, 1>",
        "cute.shared_bytes": f"{kernel['shared_bytes']} : i32",
    }
    if roles := kernel.ops("tile.role"):
        names = (each["name"] for each in reversed(roles) for _ in range(each["warps"]))
        attributes[ROLES] = attribute_of(" ".join(names))
    made = builder.operation(kernel.name, attributes=attributes, regions=1)
    cluster = kernel.cluster if prod(kernel.cluster) > 1 else None
    function = Function(is_kernel=True, block=(threads, 1, 1), cluster=cluster)
    with function_body(made, function, [each.type for each in kernel.body.arguments]) as arguments:
        parameters, thread = Parameters(builder.scope), arch.thread_idx()[0]
        warp = arch.make_warp_uniform(thread // builder.target.warp_size)
        Emitter(backend, parameters, thread, warp, {})._emit_block(kernel.body, arguments)
    types = ", ".join(str(each.type) for each in function.entry.arguments)
    made.attributes["function_type"] = builder.attribute(f"({types}) -> ()")
    return parameters
