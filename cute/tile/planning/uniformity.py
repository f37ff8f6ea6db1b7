"""A block runs each tile op as one. This refuses those that its threads could disagree about."""

from __future__ import annotations

from cute.dialects.ir.context import line_of
from cute.errors import TraceError
from cute.tile.planning.graph import Node, Var

_LOADS = ("cute.load", "cute.load_vector")
_FIX = (
    "tile.from_threads makes a tile of each thread's own values, and cute.where chooses by element."
)


def _differs_by_itself(node: Node) -> bool:
    if node.name == "isa.special_register":
        return bool(node.attribute("register").startswith(("tid.", "laneid")))
    if node.name in _LOADS:
        return '"rmem"' in node.listed[0].type
    if node.is_tile_op:
        return node.name == "tile.to_threads"
    return not (node.is_pure or node.blocks or node.name.startswith("cute.alloc"))


def check_uniform(root: Node) -> set[Var]:
    """It returns the values that can differ between threads."""
    causes: dict[Var, Node] = {}
    pending = [(x, node) for node in root.inner() if _differs_by_itself(node) for x in node.results]
    while pending:
        var, cause = pending.pop()
        if var in causes:
            continue
        causes[var] = cause
        for user in var.users:
            if user.is_tile_op and user.name != "tile.from_threads":
                _refuse(user, "a scalar that it takes", cause)
            channels = [each for at, each in user.carries.items() if user.listed[at] is var]
            steered = user.block.owner if user.name == "scf.condition" and user.block else user
            if steered.blocks and var in steered.controls():
                _check_no_tiles(steered, cause)
                channels += steered.blocks[-1].nodes[-1].carries.values()
                pending += [(x, cause) for x in steered.blocks[0].arguments]
            elif not user.blocks and not user.is_tile_op:
                pending += [(x, cause) for x in user.results]
            pending += [(x, cause) for channel in channels for x in channel.targets]
    return set(causes)


def uniform_stores(root: Node, divergent: set[Var]) -> set[Node]:
    """The scalar stores that all threads would make alike. In a tile kernel the block makes one."""
    if not any(node.is_tile_op for node in root.inner()):
        return set()
    return {
        node
        for node in root.inner()
        if node.name == "cute.store"
        and '"rmem"' not in node.listed[0].type
        and divergent.isdisjoint(node.listed)
        and all(divergent.isdisjoint(outer.controls()) for outer in node.outwards())
    }


def _check_no_tiles(construct: Node, cause: Node) -> None:
    for node in construct.inner():
        if node.is_tile_op:
            _refuse(node, "whether it is reached", cause)
    if any(result.is_tile for result in construct.results):
        _refuse(construct, "which tile is chosen", cause)


def _refuse(node: Node, what: str, cause: Node) -> None:
    node.blame()
    subject = f"the op that makes {node.result}" if node.results and node.result.is_tile else "this"
    raise TraceError(
        f"the whole block must run {subject} together, but {what} differs from thread to thread\n"
        f"That comes from {line_of(cause.location)}.",
        fix=_FIX,
    )
