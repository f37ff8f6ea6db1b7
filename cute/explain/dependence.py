"""Which ops the addresses of a function need, and which values may differ within a warp."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from cute.explain.operations import element_of, preserves_uniformity
from cute.tile.analysis.slices import backward_slice
from cute.tile.ir.editing import Slice
from cute.tile.ir.graph import Node, Var

_PER_THREAD = ("tid.", "laneid")


def _accesses_through(pointer: Var) -> list[Node] | None:
    """The loads and stores through a pointer; None if the pointer escapes."""
    found, pending = [], [pointer]
    while pending:
        for user in (var := pending.pop()).users:
            if user.name == "llvm.getelementptr":
                pending.append(user.result)
            elif user.name == "llvm.load" or (
                user.name == "llvm.store" and user.operands[0] is not var
            ):
                found.append(user)
            else:
                return None
    return found


def moved_by(access: Node) -> Var:
    """What a load or a store moves."""
    return access.result if access.results else access.operands[0]


class Dependence:
    """`needed` is the backward slice of the `watched` ops, and of the operands listed for them.

    `registers` gives the allocation of each load and store of a register tensor of integers.
    `written` gives the needed allocations that each loop or branch stores to.
    """

    def __init__(self, root: Node, watched: dict[Node, list[Var]]) -> None:
        self.registers: dict[Node, Node] = {}
        stores: dict[Node, list[Node]] = {}
        for alloca in (node for node in root.walk() if node.name == "llvm.alloca"):
            accesses = _accesses_through(alloca.result) or []
            kinds = {element_of(moved_by(each)) for each in accesses}
            if len(kinds) == 1 and kinds.pop()[0] == "i":
                self.registers |= dict.fromkeys(accesses, alloca)
                stores[alloca] = [each for each in accesses if not each.results]

        self.needed: Slice = set()
        self.written: dict[Node, set[Node]] = defaultdict(set)
        wanted: list[Any] = [
            x for node, each in watched.items() for x in (*each, *node.ancestors())
        ]
        while wanted:
            self.needed |= (found := backward_slice(wanted, root))
            read = {alloca for node, alloca in self.registers.items() if node in found}
            wanted = [store for alloca in read for store in stores.pop(alloca, ())]
            for store in wanted:
                for owner in store.ancestors():
                    self.written[owner].add(self.registers[store])
        self.varying = _varying(root.walk())


def _is_source(node: Node) -> bool:
    if node.name == "isa.special_register":
        return bool(node.attribute("register").startswith(_PER_THREAD))
    return not (node.blocks or preserves_uniformity(node) or _is_broadcast(node))


def _is_broadcast(node: Node) -> bool:
    if node.name != "isa.shuffle" or node.attribute("mode") != "idx":
        return False
    lane, control = (each.node for each in node.operands[1:3])
    return lane.name == control.name == "arith.constant" and control.attribute("value") >> 8 == 0


def _varying(nodes: Iterable[Node]) -> set[Var]:
    found: set[Var] = set()
    pending = [var for node in nodes if node.results and _is_source(node) for var in node.results]
    while pending:
        if (var := pending.pop()) in found:
            continue
        found.add(var)
        for user in var.users:
            owner = user.block.owner if user.name == "scf.condition" and user.block else user
            if owner.blocks and var in owner.controls():
                pending += [*owner.results, *(x for each in owner.blocks for x in each.arguments)]
            pending += [
                target
                for at, carried in user.carries.items()
                if user.operands[at] is var
                for target in carried.targets
            ]
            if not (user.blocks or _is_broadcast(user)):
                pending += user.results
    return found
