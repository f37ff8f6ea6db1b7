"""Inserting, cloning, moving and erasing the ops of a graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from cute.dialects.ir.builder import current
from cute.dialects.ir.definitions import OPS
from cute.tile.ir.graph import Block, CarriedValue, Kernel, Node, Var
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.ir.types import buffer

Slice = set[Node | CarriedValue]
"""Some of a kernel's ops, and some of the values that its loops and branches carry."""

_PREDICATES = {"eq": 0, "slt": 2, "ult": 6, "ugt": 8}


def new_var(kind: Any, node: Node, block: Block) -> Var:
    """`kind` is a type, or its text."""
    var = Var(kind if isinstance(kind, str) else "", node, block)
    if not isinstance(kind, str):
        var.set_kind(kind)
    return var


@dataclass
class InsertionPoint:
    """New ops go just before `next`, and take the source line `location` and the warp `role`."""

    next: Node
    location: Any
    role: str | None = None

    @classmethod
    def _like(cls, following: Node, model: Node) -> InsertionPoint:
        return cls(following, model.location, model.named.get("role"))

    @classmethod
    def before(cls, node: Node, like: Node | None = None) -> InsertionPoint:
        return cls._like(node, like or node)

    @classmethod
    def after(cls, node: Node, like: Node | None = None) -> InsertionPoint:
        assert node.block
        return cls._like(node.block.nodes[node.block.nodes.index(node) + 1], like or node)

    @classmethod
    def at_start(cls, block: Block, like: Node | None = None) -> InsertionPoint:
        return cls._like(block.nodes[0], like or block.owner)

    @classmethod
    def at_end(cls, block: Block, like: Node | None = None) -> InsertionPoint:
        return cls._like(block.nodes[-1], like or block.owner)

    @property
    def block(self) -> Block:
        assert self.next.block
        return self.next.block

    def put(self, *nodes: Node) -> None:
        """Insert ops here. Those that are in a block already are moved."""
        moved = set(nodes)
        for block in {node.block for node in nodes if node.block}:
            block.nodes[:] = [node for node in block.nodes if node not in moved]
        for node in nodes:
            node.block = self.block
            for var in node.results:
                var.block = self.block
        nearby = self.block.nodes
        index = len(nearby) - 1 if nearby[-1] is self.next else nearby.index(self.next)
        nearby[index:index] = nodes
        self.next.kernel.is_edited = True

    def _add(self, node: Node, results: Iterable[Any]) -> Node:
        node.results = [new_var(kind, node, self.block) for kind in results]
        for operand in node.operands:
            operand.users.append(node)
        self.put(node)
        return node

    def add(self, name: str, result: Any = None, /, **arguments: Any) -> Node:
        """Create a tile op from its named operands and attributes. None leaves one out.

        `result` is the type of its result, or a list of several.
        """
        node = Node(name, self.location, None)
        redefine(node, name, **{"role": self.role, **arguments})
        self._add(node, result if isinstance(result, list) else [result] if result else [])
        for _ in range(OPS[name].regions):
            add_block(node, "gpu.yield")
        return node

    def to_buffer(
        self, x: Var, shared: SharedLayout, layout: RegisterLayout | None = None, **attributes: Any
    ) -> Var:
        """Copy a tile into a new buffer with these `attributes`, reading it in `layout`."""
        copy = self.add("tile.alloc", buffer(x.dtype, shared), **attributes).result
        self.add("tile.buffer_store", x=x, dst=copy, layout=layout)
        return copy

    def foreign(self, name: str, results: Iterable[Any], *operands: Var, **attributes: str) -> Node:
        """Create an op of another dialect. Its attributes are given as MLIR's text."""
        parsed = {key: current().attribute(text) for key, text in attributes.items()}
        return self._add(Node(name, self.location, None, [*operands], attributes=parsed), results)

    def constant(self, value: int, kind: str = "i32") -> Var:
        return self.foreign("arith.constant", [kind], value=f"{value} : {kind}").result

    def arith(self, name: str, *operands: Var | int) -> Var:
        """An op of the `arith` dialect, or a comparison such as "slt". Ints become constants."""
        kind = [each.type for each in operands if isinstance(each, Var)][-1]
        values = [x if isinstance(x, Var) else self.constant(x, kind) for x in operands]
        if name in _PREDICATES:
            return self.foreign(
                "arith.cmpi", ["i1"], *values, predicate=str(_PREDICATES[name])
            ).result
        return self.foreign(f"arith.{name}", [kind], *values).result

    def branch(self, condition: Var, otherwise: list[Var]) -> tuple[Node, InsertionPoint]:
        """An `scf.if` that gives `otherwise` where `condition` fails, and the end of its body."""
        node = self.foreign("scf.if", [each.type for each in otherwise], condition)
        inside = InsertionPoint.at_end(add_block(node, "scf.yield"))
        add_block(node, "scf.yield").nodes[-1].operands = list(otherwise)
        return node, inside

    def clone(
        self, nodes: Iterable[Node], values: dict[Var, Var], only: Slice | None = None
    ) -> None:
        """Copy ops here. `values` maps old values to new ones, and is updated.

        With `only`, ops and carried values that are not in that slice are left out.
        """
        kept = [node for node in nodes if only is None or node in only]
        copies = [_clone(node, self.block, values, only) for node in kept]
        for node in copies:
            node.block = None
        self.put(*copies)


def _clone(node: Node, block: Block, values: dict[Var, Var], only: Slice | None) -> Node:
    def is_kept(item: Node | CarriedValue | None) -> bool:
        return only is None or item is None or item in only

    def declare(old: list[Var], home: Block) -> list[Var]:
        kept = [var for var in old if is_kept(var.carried)]
        values.update({x: new_var(x.kind if x.is_tile else x.type, copy, home) for x in kept})
        return [values[var] for var in kept]

    operands = [x for at, x in enumerate(node.operands) if is_kept(node.carries.get(at))]
    copy = Node(node.name, node.location, block, [values.get(x, x) for x in operands])
    copy.operand_names, copy.named = list(node.operand_names), dict(node.named)
    copy.attributes, copy.regions, copy.op = node.attributes, node.regions, node.op
    for source in node.blocks:
        copy.blocks.append(inner := Block(copy))
        inner.arguments = declare(source.arguments, inner)
        kept = [*filter(is_kept, source.nodes[:-1]), source.nodes[-1]]
        inner.nodes = [_clone(each, inner, values, only) for each in kept]
    copy.results = declare(node.results, block)
    return copy


def copy_of(kernel: Kernel) -> Kernel:
    """A graph on which passes can be tried, with no effect on `kernel`."""
    values: dict[Var, Var] = {}
    cloned = _clone(kernel, kernel.body, values, None)
    copy = Kernel(**vars(cloned))
    copy.block, copy.body.owner = None, copy
    for argument in copy.body.arguments:
        argument.node = copy
    for old, new in values.items():
        new.value = old.value
    return copy


def add_block(node: Node, terminator: str) -> Block:
    node.blocks.append(block := Block(node))
    node.regions = len(node.blocks)
    block.nodes.append(Node(terminator, node.location, block))
    return block


def redefine(node: Node, name: str, /, **arguments: Any) -> None:
    """Turn `node` into a tile op with these operands and attributes. It keeps results and role."""
    arguments.setdefault("role", node.named.get("role"))
    node.name, node.operands, node.operand_names, node.attributes = name, [], [], {}
    for key in OPS[name].operands:
        given = arguments.pop(key, None)
        group = given if isinstance(given, list) else [given] if given else []
        node.operands += group
        node.operand_names += [key] * len(group)
    node.named = {key: value for key, value in arguments.items() if value is not None}
    if node.block:
        node.kernel.is_edited = True


def arguments_of(node: Node) -> dict[str, Any]:
    """A tile op's operands and attributes, as `redefine` takes them."""
    return {**{name: node[name] for name in OPS[node.name].operands}, **node.named}


def update(node: Node, /, **changes: Any) -> None:
    """Change some of a tile op's operands or attributes."""
    redefine(node, node.name, **(arguments_of(node) | changes))


def replace_operand(node: Node, old: Var, new: Var) -> None:
    node.operands = [new if each is old else each for each in node.operands]
    new.users.append(node)
    node.kernel.is_edited = True


def replace_uses(old: Var, new: Var) -> None:
    """In every op but the one that computes `new`."""
    for user in dict.fromkeys(old.users):
        if user is not new.node:
            replace_operand(user, old, new)


def erase(*nodes: Node) -> None:
    for node in nodes:
        assert node.block
        node.kernel.is_edited = True
        node.block.nodes.remove(node)


def erase_unused(kernel: Kernel, is_erasable: Any = lambda node: node.is_pure) -> None:
    """Dead code elimination: erase the ops whose results are unused, if they are erasable."""
    dead: set[Node] = set()
    for node in reversed(kernel.ops()):
        is_unused = all(user in dead for var in node.results for user in var.users)
        if node.results and is_unused and is_erasable(node):
            dead.add(node)
    for block in {node.block for node in dead if node.block}:
        block.nodes = [node for node in block.nodes if node not in dead]
    kernel.is_edited |= bool(dead)


def remove_carried(removed: Collection[CarriedValue]) -> None:
    """Stop carrying these values. Nothing else may use their targets any longer."""
    for node in {node for each in removed for node, _ in each.sources}:
        pairs = enumerate(node.operands)
        node.operands = [x for at, x in pairs if node.carries.get(at) not in removed]
    for owner in {each.owner for each in removed}:
        owner.results = [x for x in owner.results if x.carried not in removed]
        for block in owner.blocks:
            block.arguments = [x for x in block.arguments if x.carried not in removed]
        owner.kernel.is_edited = True


def keep_only(part: Slice, inside: Node) -> None:
    """Erase the ops and carried values within `inside` that are not in a slice."""
    owners = [inside, *(node for node in inside.walk() if node.blocks and node in part)]
    carried = {each for node in owners for each in node.blocks[-1].nodes[-1].carries.values()}
    remove_carried(carried - part)
    for block in (block for node in owners for block in node.blocks):
        block.nodes = [*(node for node in block.nodes[:-1] if node in part), block.nodes[-1]]
    inside.kernel.is_edited = True


def add_carried(loop: Node, initial: Var) -> Var:
    """Give an `scf.for` one more argument. The caller appends its next value to the terminator."""
    assert loop.block
    loop.operands.append(initial)
    loop.results.append(new_var(initial.type, loop, loop.block))
    loop.blocks[0].arguments.append(argument := new_var(initial.type, loop, loop.blocks[0]))
    return argument
