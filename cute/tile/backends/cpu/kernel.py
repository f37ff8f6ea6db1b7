"""From a pure kernel to ``kernel(core, parameters, position, workspace)``, which runs one block."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from math import prod
from typing import Any, NamedTuple

from cute import math
from cute.core.numeric import Boolean, DType, Float32, Int32, Int64, Uint8
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, Value, attribute_of, current
from cute.dialects.ir.context import line_of
from cute.dialects.ir.control import only_if, unless
from cute.dialects.lowering import memory
from cute.dialects.lowering.checks import ArgumentChecks
from cute.dialects.lowering.driver import Translator
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu import abi
from cute.runtime.native import error_kind
from cute.tile.backends.cpu.carried import CarriedTiles
from cute.tile.backends.cpu.fusion import Fusion
from cute.tile.backends.cpu.memory import is_in_bounds, prefetcher_for, write_only_stores
from cute.tile.backends.cpu.prefetching import Prefetcher
from cute.tile.backends.cpu.processor import Processor
from cute.tile.backends.cpu.purity import WITHOUT_EFFECT
from cute.tile.backends.cpu.sweeps import Workspace, folded
from cute.tile.backends.cpu.values import Array, Splat, extents
from cute.tile.ir import text as ir_text
from cute.tile.ir.graph import LOOPS, Block, Kernel, Node, Var
from cute.tile.passes.canonicalize import simplify_carried_tiles

_APPROXIMATED = {"ex2": math.exp2, "lg2": math.log2, "rcp": lambda x: 1 / x}


class Lowered(NamedTuple):
    """`work` is about how many vector instructions a block takes, if each loop runs once."""

    symbol: str
    workspace_bytes: int
    work: int


def _same_in_all_blocks(root: Node) -> set[Var]:
    """The parameters, and what is made from them alone. Tracing makes each tensor anew."""
    found = set(root.blocks[0].arguments)
    for node in root.walk():
        is_function = node.is_pure and not node.name.startswith(("isa.", "tile.", "ub."))
        if is_function and found.issuperset(node.operands):
            found.update(node.results)
    return found


class BlockEmitter(Translator):
    """Lowers ops on scalars as for any target, and those on tiles by each op's `lower_on_cpu`."""

    def __init__(
        self, native: c.Native, root: Kernel, core: Any, position: Any, space: Workspace
    ) -> None:
        overrides = {
            "cute.load": self._load,
            "cute.store": self._store,
            "cute.require": self._require,
            "isa.special_register": self._position,
            "isa.approximate": self._approximate,
            **dict.fromkeys([*WITHOUT_EFFECT, "gpu.return"], lambda *_: None),
        }
        super().__init__(overrides)
        self._native, self._core, self._block_position = native, core, position
        self.space: Workspace = space
        self._cluster = root.cluster
        self._left_to_host = {check.op for check in ArgumentChecks(root.op).checks}
        self._body, self._flags_used, self._constant = root.blocks[0], 0, _same_in_all_blocks(root)
        self._nodes = {node.op: node for node in root.walk()}
        self.fusion, self.carried = Fusion(root), CarriedTiles(space, root)
        used = (node for node in root.walk() if node not in self.fusion.unused)
        transfers = [node for node in used if node.name in ("tile.load", "tile.store")]
        self.prefetchers = {node: prefetcher_for(space, node) for node in transfers}
        self.write_only = write_only_stores(list(self._nodes.values()))
        self.reduced: dict[Node, Array] = {}
        self.in_bounds: dict[Var, Any] = {}
        """Whether each tensor is in bounds, for those that are invariant in an outermost loop.
        """
        self._pending_prefetchers = defaultdict[Any, list[Prefetcher]](list)
        for node, prefetcher in self.prefetchers.items():
            self._pending_prefetchers[node.block] += filter(None, [prefetcher])

    def view(self, var: Var) -> Any:
        return self.views[var.value]

    def number(self, var: Var, dtype: DType) -> Any:
        if var.node.name == "arith.constant" and dtype.has_arithmetic:
            return dtype(var.node.attribute("value"))
        return scalar(self.view(var), dtype)

    def call(self, name: str, *words: Any) -> Any:
        assert abi.PREFIX + name in abi.POOL, name
        return self._native.call(abi.PREFIX + name, self._core, *map(Int64, words), result="i64")

    def persistent_flag(self, about: list[Var]) -> Any:
        """The address of a byte that starts as 0, and that a core keeps from block to block.

        It is None if the values that it is `about` can differ between blocks, or if no bytes are
        left.
        """
        if not self._constant.issuperset(about) or self._flags_used == abi.ANSWER_BYTES:
            return None
        self._flags_used += 1
        return self.space.start + (self._flags_used - 1)

    def cached_test(self, about: Var, question: Callable[[], Any]) -> Any:
        """Evaluate `question`.

        If `about` is the same in every block, each core caches the answer.
        """
        if (answer := self.persistent_flag([about])) is None:
            return question()
        with only_if(c.load(answer, Uint8) == 0):
            c.store(answer, Uint8(question()) + Uint8(1))
        return c.load(answer, Uint8) == 2

    def check(self, name: str, *words: Any) -> None:
        """Call what may report a fault at the current line, and end the block if it does."""
        line = line_of(current().location)
        access = self._native.string(line.as_text() if line else "?:0:0-0")
        self._end_unless(self.call(name, access, *words))

    def _end_unless(self, may_go_on: Any) -> None:
        with unless(may_go_on != 0):
            self._native.leave(0)

    def lower(self, op: Any) -> None:
        (node := self._nodes[op]).set_location()
        self.space.prefetchers = self._pending_prefetchers[node.block]
        if node.is_tile_op:
            if node not in self.fusion.unused:
                made = node.definition.lower_on_cpu(node, self)
                pairs = zip(node.results, made if isinstance(made, list) else [made], strict=False)
                self.views |= {var.value: self._as_view(var, view) for var, view in pairs}
        elif node.name == "ub.poison" and node.result.is_tile:
            self.views[node.result.value] = Splat(node.result.dtype(0))
        elif node.blocks or node.name in ("scf.yield", "scf.condition"):
            self._control(node)
        else:
            super().lower(op)

    def inline(self, block: Block, arguments: list[Value]) -> list[Value]:
        """Emit a copy of a function of scalars, and return its results."""
        self.views.update(zip((each.value for each in block.arguments), arguments, strict=True))
        for node in block.nodes[:-1]:
            self.lower(node.op)
        return list(map(self.view, block.nodes[-1].operands))

    def _as_view(self, var: Var, view: Any) -> Any:
        is_value = var.type.startswith("!tile.value")
        return folded(self.space, view, extents(var.shape)) if is_value else view

    def _control(self, node: Node) -> None:
        """Loops and branches carry tiles in memory."""
        if node.block is self._body:
            used = (each["memory"] for each in node.walk() if each in self.prefetchers)
            for var in dict.fromkeys(x for x in used if x.block is self._body and not x.is_tile):
                self.in_bounds[var] = is_in_bounds(self, var)
        tiles = {
            c: node.operands[at] for at, c in node.carries.items() if node.operands[at].is_tile
        }
        self.carried.assign({carried: self.view(var) for carried, var in tiles.items()})
        if node.name == "scf.yield" and node.block and node.block.owner.name in LOOPS:
            self._end_unless(self.call("should_continue"))
        self.copy(node.op, [self.view(var) for var in node.operands if not var.is_tile])
        self._receive(node.results)

    def block(self, block: Any) -> None:
        self._receive(self._nodes[block.operations[0].operation].block.arguments)  # type: ignore[union-attr]
        super().block(block)

    def _receive(self, variables: list[Var]) -> None:
        for var in variables:
            if var.is_tile and var.carried:
                self.views[var.value] = self._as_view(var, self.carried.buffer_of(var.carried))

    def _without_tiles(self, values: Iterable[Any]) -> list[Any]:
        return [each for each in values if not self.text_of(each).startswith("!tile.")]

    def lowered_types(self, values: Iterable[Any]) -> list[str]:
        return super().lowered_types(self._without_tiles(values))

    def bind(self, olds: Iterable[Any], parts: Iterable[Value]) -> None:
        super().bind(self._without_tiles(olds), parts)

    def _check_bounds(self, pointer: Any) -> None:
        self.check("check_bounds", c.as_address(pointer.value), pointer.type.element_bytes)

    def _load(self, op: Any, operands: list[Any]) -> Value:
        self._check_bounds(operands[0])
        return memory.load(operands[0])

    def _store(self, op: Any, operands: list[Any]) -> None:
        self._check_bounds(operands[0])
        memory.store(*operands)

    def _require(self, op: Any, operands: list[Value]) -> None:
        if op not in self._left_to_host:
            problem, _, fix = op.attributes["message"].value.rpartition("\nFix: ")
            error, native = error_kind(op.attributes["error"].value), self._native
            with unless(scalar(operands[0], Boolean)):
                text = native.formatted(problem, *(scalar(each, Int64) for each in operands[1:]))
                self.check("fail_block", native.string(error), text, native.string(fix))

    def _position(self, op: Any, operands: list[Any]) -> Value:
        name, _, letter = op.attributes["register"].value.rpartition(".")
        block, grid = (
            [c.load(self._block_position + 8 * (at + a), Int32) for a in range(3)] for at in (0, 3)
        )
        inside = [x % size for x, size in zip(block, self._cluster, strict=True)]
        if letter == "ctarank":
            return value_of(sum(x * prod(self._cluster[:a]) for a, x in enumerate(inside)), Int32)
        axis = "xyz".index(letter)
        found = {"cluster.ctaid": inside, "nctaid": grid, "nclusterid": grid}.get(name, block)[axis]
        return value_of(found // self._cluster[axis] if "clusterid" in name else found, Int32)

    def _approximate(self, op: Any, operands: list[Value]) -> Value:
        name = op.attributes["function"].value
        exact: Any = _APPROXIMATED.get(name) or getattr(math, name)
        return value_of(exact(scalar(operands[0], Float32)), Float32)


def lower(native: c.Native, kernel: Any, processor: Processor) -> Lowered:
    builder, root = current(), ir_text.read(kernel)
    simplify_carried_tiles(root)
    root.set_location()
    symbol = f"block.{root.attribute('sym_name')}.{processor.name}"
    attributes = {}
    if processor.name:  # With no features of its own, a function would get this machine's.
        features = '#llvm.target_features<["+sse2"]>'
        attributes = {"target_cpu": attribute_of(processor.name), "target_features": features}
    # As in host code, no op becomes a GPU's instruction.
    with native.define(
        symbol, ["i64"] * 4, "i32", Function(is_kernel=False), **attributes
    ) as given:
        core, table, position, start = (scalar(each, Int64) for each in given)
        block = BlockEmitter(
            native, root, core, position, space := Workspace(processor, start, abi.ANSWER_BYTES)
        )
        body = kernel.regions[0].blocks[0]
        parameters = [
            builder.value(
                "llvm.load", text, c.as_pointer(c.load(table + 8 * at, Int64)), alignment="1"
            )
            for at, text in enumerate(block.lowered_types(body.arguments))
        ]
        block.bind(body.arguments, parameters)
        block.block(body)
        builder.operation("llvm.return", (), [value_of(0, Int32)])
    return Lowered(symbol, space.used, space.work)
