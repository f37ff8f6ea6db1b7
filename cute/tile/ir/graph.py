"""A function's ops as Python objects, which are cheap to walk and safe to change.

It mirrors MLIR: a `Node` is an operation, a `Var` is an SSA value, and a `Block` is the one block
of a region. `text` reads a graph from MLIR, and writes it back.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cute.core.numeric import DType
from cute.dialects.ir.builder import current
from cute.dialects.ir.context import line_of
from cute.dialects.ir.definitions import OPS
from cute.dialects.ir.types import TileType
from cute.tile.ir import types
from cute.tile.ir.definition import DEFINITIONS, FOREIGN, TileOp
from cute.tile.ir.register_layout import Shape

LOOPS = ("scf.for", "scf.while")
_PURE = ("arith.", "math.", "vector.", "ub.", "llvm.bitcast", "llvm.intr.", "llvm.extractelement")


@dataclass(eq=False, repr=False)
class Var:
    """An SSA value. `node` computes it, or has the block that it is an argument of.

    `type` is the text of its type, and `value` is the MLIR value that it was read from, if any.
    """

    type: str
    node: Node
    block: Block
    value: Any = None
    carried: CarriedValue | None = None
    users: list[Node] = field(default_factory=list)

    @cached_property
    def kind(self) -> Any:
        """The type as a Python value; None for one of MLIR's builtin types."""
        return types.parse_type(self.type)

    def set_kind(self, kind: Any) -> None:
        self.kind, self.type = kind, types.type_text(kind)

    @property
    def is_tile(self) -> bool:
        return self.type.startswith("!tile.") and isinstance(self.kind, TileType)

    @property
    def shape(self) -> Shape:
        kind: TileType = self.kind
        return kind.shape

    @property
    def dtype(self) -> DType:
        kind: TileType = self.kind
        return kind.dtype

    @property
    def layout(self) -> Any:
        """The register layout or shared layout in its type; None if it has no storage."""
        return getattr(self.kind, "layout", None)

    @property
    def origin(self) -> Node:
        """The op that computes it; or, if it is carried, the first value that it has."""
        var = self
        while var.carried:
            var = var.carried.given[0]
        return var.node

    def __str__(self) -> str:
        """A tile as its author knows it."""
        line = line_of(self.node.location)
        text, marks = (line and line.quote()) or ("", "")
        named = re.fullmatch(r"(\w+) *= *", text[: marks.find("^")])
        place = f" from line {line.line}" if line else ""
        return f"the {self.kind}{f' for `{named[1]}`' if named else ''}{place}"


@dataclass(eq=False, repr=False)
class CarriedValue:
    """One value that a loop or branch carries: the operands that give it, and who receives it.

    The first target is the result of `owner`. For a loop, the others are block arguments.
    """

    owner: Node
    sources: list[tuple[Node, int]]
    targets: list[Var]

    @property
    def given(self) -> list[Var]:
        return [node.operands[index] for node, index in self.sources]


@dataclass(eq=False, repr=False)
class Block:
    """The last of its `nodes` is the terminator."""

    owner: Node
    arguments: list[Var] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Node:
    """An op. ``node[name]`` gives an operand or attribute of a tile op, or a pass's decision.

    `named` has the tile dialect's attributes as Python values, and `attributes` has those of other
    dialects as MLIR's. `op` is the MLIR operation that the node was read from, if any.
    """

    name: str
    location: Any
    block: Block | None
    operands: list[Var] = field(default_factory=list)
    operand_names: list[str] = field(default_factory=list)
    named: dict[str, Any] = field(default_factory=dict)
    attributes: Any = field(default_factory=dict)
    regions: int = 0
    op: Any = None
    results: list[Var] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    carries: dict[int, CarriedValue] = field(default_factory=dict)
    """By the index of the operand."""
    position: int = 0
    """Its number in program order."""

    def __getitem__(self, name: str) -> Any:
        if name in self.named:
            return self.named[name]
        pairs = zip(self.operand_names, self.operands, strict=False)
        found = [var for own, var in pairs if own == name]
        return found if OPS[self.name].operands[name][-1] == "*" else next(iter(found), None)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.named or name in self.operand_names else default

    def attribute(self, name: str, default: Any = None) -> Any:
        """The value of an attribute of another dialect than `tile`."""
        return self.attributes[name].value if name in self.attributes else default

    @property
    def result(self) -> Var:
        return self.results[0]

    @property
    def definition(self) -> TileOp:
        return DEFINITIONS.get(self.name, FOREIGN)

    @property
    def is_tile_op(self) -> bool:
        return self.name.startswith("tile.")

    @property
    def is_pure(self) -> bool:
        if self.name == "llvm.call_intrinsic":
            return ".sat" in self.attribute("intrin")
        return OPS[self.name].pure if self.name in OPS else self.name.startswith(_PURE)

    @property
    def has_function(self) -> bool:
        """Whether its region is a function of scalars, as a scan's is, and not control flow."""
        return bool(self.blocks) and self.is_tile_op and self.is_pure

    @property
    def kernel(self) -> Kernel:
        node = self
        while node.block:
            node = node.block.owner
        assert isinstance(node, Kernel)
        return node

    @property
    def role(self) -> str | None:
        """The name of the warp role that runs it, if there is one."""
        around = (self, *self.ancestors())
        names = (x.named.get("name" if x.name == "tile.role" else "role") for x in around)
        return next(filter(None, names), None)

    @property
    def threads(self) -> int:
        """How many threads hold its tiles: those of the user's role, or else of the block."""
        kernel = self.kernel
        own = "roles" in kernel.named and kernel.get(f"threads.{self.role}")
        return int(own or kernel.threads)

    def ancestors(self) -> Iterator[Node]:
        """The loops, branches and other ops around it inside the kernel, from the innermost."""
        node = self
        while node.block and (node := node.block.owner).block:
            yield node

    @property
    def is_in_loop(self) -> bool:
        return any(each.name in LOOPS for each in self.ancestors())

    def ancestor_in(self, block: Block) -> Node | None:
        """The op of `block` that this one is, or is inside."""
        return next((node for node in (self, *self.ancestors()) if node.block is block), None)

    def walk(self) -> Iterator[Node]:
        """The ops inside it, in program order."""
        for block in self.blocks:
            for node in block.nodes:
                yield node
                if node.blocks:
                    yield from node.walk()

    def controls(self) -> list[Var]:
        """The values that decide how often its blocks run."""
        if self.name == "scf.while":
            return self.blocks[0].nodes[-1].operands[:1]
        return [x for index, x in enumerate(self.operands) if index not in self.carries]

    def set_location(self) -> None:
        """Errors, and the ops that are emitted next, take its line."""
        current().location = self.location


@dataclass(eq=False, repr=False)
class Kernel(Node):
    """The root of a graph. After an edit, `ops` and `reindex` bring the derived fields up to date.

    Those are each op's `position` and `carries`, and each value's `users` and `carried`.
    """

    is_edited: bool = True
    _all: list[Node] = field(default_factory=list)
    _by_name: dict[str, list[Node]] = field(default_factory=dict)

    @property
    def body(self) -> Block:
        return self.blocks[0]

    @cached_property
    def threads(self) -> int:
        """The size of the block that the user launched. Warp specialization adds to it."""
        return int(self.attributes["cute.block"][0])

    @property
    def launched_threads(self) -> int:
        return int(self.get("block_threads", self.threads))

    @property
    def has_scheduled_grid(self) -> bool:
        """Whether it was launched with a swizzle or as persistent."""
        return bool(self.get("swizzle") or self.get("multiprocessors"))

    @property
    def main_block(self) -> Block:
        """Where the user's threads run: the body, or after warp specialization the last role."""
        roles = self.ops("tile.role")
        return roles[-1].blocks[0] if roles else self.body

    @cached_property
    def cluster(self) -> tuple[int, ...]:
        has_cluster = "cute.cluster" in self.attributes
        return tuple(self.attributes["cute.cluster"]) if has_cluster else (1, 1, 1)

    def ops(self, *names: str) -> list[Node]:
        """Those with one of these names, or else all, in program order."""
        self.reindex()
        if not names:
            return self._all
        found = (node for name in names for node in self._by_name.get(name, ()))
        return sorted(found, key=position_of)

    def reindex(self) -> None:
        if not self.is_edited:
            return
        self.is_edited, self._all, self._by_name = False, list(self.walk()), defaultdict(list)
        for var in self.body.arguments:
            var.users = []
        for position, node in enumerate(self._all):
            node.position = position
            self._by_name[node.name].append(node)
            for var in node.results:
                var.users = []
            if node.blocks:
                _connect(node)
            for operand in node.operands:
                operand.users.append(node)


def position_of(node: Node) -> int:
    return node.position


def _connect(node: Node) -> None:
    """Find the values that a loop or branch carries."""
    ends = [block.nodes[-1] for block in node.blocks]
    arguments = [block.arguments for block in node.blocks]
    for each in (node, *ends):
        each.carries = {}
    for var in (var for group in arguments for var in group):
        var.users = []

    def carry(sources: list[tuple[Node, int]], targets: list[Var]) -> None:
        carried = CarriedValue(node, sources, targets)
        for source, at in sources:
            source.carries[at] = carried
        for target in targets:
            target.carried = carried

    if node.name == "scf.while":  # It carries its condition first.
        carry([(node, 0), (ends[1], 0)], [arguments[0][0]])
    for at, result in enumerate(node.results):
        if node.name == "scf.if":
            carry([(end, at) for end in ends], [result])
        elif node.name == "scf.for":
            carry([(node, at + 3), (ends[0], at)], [result, arguments[0][at + 1]])
        elif node.name == "scf.while":
            sources = [(each, at + 1) for each in (node, *ends)]
            carry(sources, [result, arguments[0][at + 1], arguments[1][at]])
