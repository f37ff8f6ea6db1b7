"""A kernel's ops as Python objects, which are cheap to walk and safe to change."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from cute.core.notation import parse
from cute.core.numeric import DType
from cute.dialects.ir.builder import current
from cute.dialects.ir.context import line_of
from cute.dialects.ir.definitions import OPS
from cute.dialects.ir.types import TileType, from_text
from cute.dialects.lowering.driver import named_arguments, operations
from cute.tile.distribution import Shape

LOOPS = ("scf.for", "scf.while")
_NOTATED = ("axes", "gathered", "layout", "order", "split", "starts", "steps")
_PURE = ("arith.", "math.", "vector.", "ub.", "llvm.bitcast", "llvm.intr.", "llvm.extractelement")


@dataclass(eq=False, repr=False)
class Var:
    """`node` computes it, or has the block that it is an argument of."""

    type: str
    node: Node
    block: Block
    value: Any = None
    channel: Channel | None = None
    users: list[Node] = field(default_factory=list)

    @property
    def kind(self) -> Any:
        return from_text(self.type)

    @property
    def is_tile(self) -> bool:
        return self.type.startswith("!tile.")

    @property
    def shape(self) -> Shape:
        kind: TileType = self.kind
        return kind.shape

    @property
    def dtype(self) -> DType:
        kind: TileType = self.kind
        return kind.dtype

    def __str__(self) -> str:
        """A tile as its author knows it."""
        line = line_of(self.node.location)
        text, marks = (line and line.quote()) or ("", "")
        named = re.fullmatch(r"(\w+) *= *", text[: marks.find("^")])
        place = f" from line {line.line}" if line else ""
        return f"the {self.kind}{f' for `{named[1]}`' if named else ''}{place}"


@dataclass(eq=False, repr=False)
class Channel:
    """One value that a loop or branch carries: the operands that give it, and who receives it."""

    owner: Node
    sources: list[tuple[Node, int]]
    targets: list[Var]

    @property
    def given(self) -> list[Var]:
        return [node.operands[index] for node, index in self.sources]


@dataclass(eq=False, repr=False)
class Block:
    owner: Node
    arguments: list[Var] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Node:
    """An op. A tile op has `named` operands and attributes; others have `listed` operands."""

    name: str
    op: Any
    location: Any
    block: Block | None
    listed: list[Var] = field(default_factory=list)
    named: dict[str, Any] = field(default_factory=dict)
    results: list[Var] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    carries: dict[int, Channel] = field(default_factory=dict)
    """By the index of the operand."""
    position: int = 0

    def __getitem__(self, name: str) -> Any:
        return self.named[name]

    @property
    def operands(self) -> list[Var]:
        groups = (each if isinstance(each, list) else [each] for each in self.named.values())
        return self.listed or [x for group in groups for x in group if isinstance(x, Var)]

    @property
    def result(self) -> Var:
        return self.results[0]

    @property
    def is_tile_op(self) -> bool:
        return self.name.startswith("tile.")

    @property
    def is_pure(self) -> bool:
        if self.name == "llvm.call_intrinsic":
            return ".sat" in self.op.attributes["intrin"].value
        return OPS[self.name].pure if self.name in OPS else self.name.startswith(_PURE)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.op.attributes[name].value if self.op and name in self.op.attributes else default

    def outwards(self) -> Iterator[Node]:
        """The loops and branches around it, from the innermost."""
        node = self
        while node.block and (node := node.block.owner).block:
            yield node

    def within(self, block: Block) -> Node | None:
        """The op of `block` that this one is, or is inside."""
        return next((node for node in (self, *self.outwards()) if node.block is block), None)

    def inner(self) -> Iterator[Node]:
        for block in self.blocks:
            for node in block.nodes:
                yield node
                yield from node.inner()

    def controls(self) -> list[Var]:
        """What decides how often its blocks run."""
        if self.name == "scf.while":
            return self.blocks[0].nodes[-1].listed[:1]
        return [x for index, x in enumerate(self.listed) if index not in self.carries]

    def blame(self) -> None:
        """Errors, and the ops that are emitted next, take its line."""
        current().location = self.location


def read(kernel: Any) -> Node:
    known: dict[Any, Var] = {}

    def declare(values: Iterable[Any], node: Node, block: Block) -> list[Var]:
        return [known.setdefault(each, Var(str(each.type), node, block, each)) for each in values]

    def visit(op: Any, parent: Block | None) -> Node:
        node = Node(op.name, op, op.location, parent)
        operands = [known[operand] for operand in op.operands]
        if node.is_tile_op:
            given = named_arguments(op, operands).items()
            node.named = {key: parse(x) if key in _NOTATED else x for key, x in given}
        else:
            node.listed = operands
        for source in (block for region in op.regions for block in region):
            node.blocks.append(block := Block(node))
            block.arguments = declare(source.arguments, node, block)
            block.nodes = [visit(each, block) for each in operations(source)]
        if parent:
            node.results = declare(op.results, node, parent)
            _connect(node)
        return node

    root = visit(kernel, None)
    index(root)
    return root


def _connect(node: Node) -> None:
    ends = [block.nodes[-1] for block in node.blocks]
    arguments = [block.arguments for block in node.blocks]

    def carry(sources: list[tuple[Node, int]], targets: list[Var]) -> None:
        channel = Channel(node, sources, targets)
        for source, at in sources:
            source.carries[at] = channel
        for target in targets:
            target.channel = channel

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


def index(root: Node) -> None:
    """Number the ops and list each value's users. Call it after a change."""
    for block in root.blocks:
        for var in block.arguments:
            var.users = []
    for position, node in enumerate(root.inner()):
        node.position = position
        for var in (*node.results, *(x for block in node.blocks for x in block.arguments)):
            var.users = []
        for operand in node.operands:
            operand.users.append(node)


def drop_unread_tiles(root: Node) -> None:
    """Tracing carries each variable that a loop or branch assigns, even if nothing reads it."""
    carried = (each for node in root.inner() for each in node.carries.values())
    unread = {each for each in carried if each.targets[0].is_tile}

    def is_read(var: Var) -> bool:
        uses = ((user, at) for user in var.users for at, x in enumerate(user.operands) if x is var)
        return any(user.carries.get(at) not in unread for user, at in uses)

    while found := {each for each in unread if any(map(is_read, each.targets))}:
        unread -= found
    for node in root.inner() if unread else ():
        node.results = [x for x in node.results if x.channel not in unread]
        for block in node.blocks:
            block.arguments = [x for x in block.arguments if x.channel not in unread]
        kept = [at for at in range(len(node.listed)) if node.carries.get(at) not in unread]
        node.listed = [node.listed[at] for at in kept]
        node.carries = {new: node.carries[at] for new, at in enumerate(kept) if at in node.carries}
        for at, channel in node.carries.items():
            channel.sources = [(n, at if n is node else old) for n, old in channel.sources]
    index(root)


Slice = set[Node | Channel]


def slice_for(nodes: Iterable[Node], inside: Node) -> Slice:
    """The ops and carried values within `inside` that it takes to run `nodes`, and those too."""
    found: Slice = set()
    pending: list[Node | Channel | Var] = list(nodes)
    while pending:
        item = pending.pop()
        if isinstance(item, Var):
            if (
                any(each is inside for each in (item.block.owner, *item.block.owner.outwards()))
                or not inside.block
            ):
                pending.append(item.channel or item.node)
        elif item is not inside and item not in found:
            found.add(item)
            if isinstance(item, Channel):
                is_own = item.owner is inside
                pending += [item.owner, *item.given[is_own:]]
            else:
                pending += item.controls() if item.blocks else item.operands
                pending += [item.block.owner] if item.block else []
    return found


def ops_of(part: Slice) -> list[Node]:
    return sorted((each for each in part if isinstance(each, Node)), key=lambda n: n.position)
