"""Which values can differ between the threads of a block. All must agree about each tile op."""

from __future__ import annotations

from cute.dialects.ir.context import line_of
from cute.errors import TraceError
from cute.tile.ir.graph import Kernel, Node, Var

_LOADS = ("cute.load", "cute.load_vector")
_FIX = (
    "tile.from_threads makes a tile of each thread's own values, and cute.where chooses by element."
)


def _is_per_thread(var: Var) -> bool:
    """Of the operands and results of a tile op, vectors are each thread's own."""
    return var.type.startswith("vector")


def _diverges_by_itself(node: Node) -> bool:
    if node.name == "isa.special_register":
        return bool(node.attribute("register").startswith(("tid.", "laneid")))
    if node.name in _LOADS:
        return '"rmem"' in node.operands[0].type
    if node.is_tile_op:
        return any(map(_is_per_thread, node.results))
    return not (node.is_pure or node.blocks or node.name.startswith("cute.alloc"))


def divergent_values(kernel: Kernel) -> set[Var]:
    """A tile op that depends on one of them is refused."""
    causes: dict[Var, Node] = {}
    pending = [
        (x, node) for node in kernel.ops() if _diverges_by_itself(node) for x in node.results
    ]
    while pending:
        var, cause = pending.pop()
        if var in causes:
            continue
        causes[var] = cause
        for user in var.users:
            if user.is_tile_op and not _is_per_thread(var):
                _refuse(user, "a scalar that it takes", cause)
            for outer in user.ancestors():
                if outer.has_function and var.node.position < outer.position:
                    _refuse(outer, "a scalar that its function uses", cause)
            carried = [each for at, each in user.carries.items() if user.operands[at] is var]
            steered = user.block.owner if user.name == "scf.condition" and user.block else user
            if steered.blocks and var in steered.controls():
                _check_no_tiles(steered, cause)
                carried += steered.blocks[-1].nodes[-1].carries.values()
                pending += [(x, cause) for x in steered.blocks[0].arguments]
            elif not user.blocks and not user.is_tile_op:
                pending += [(x, cause) for x in user.results]
            pending += [(x, cause) for each in carried for x in each.targets]
    return set(causes)


def _check_no_tiles(construct: Node, cause: Node) -> None:
    for node in construct.walk():
        if node.is_tile_op:
            _refuse(node, "whether it is reached", cause)
    if any(result.is_tile for result in construct.results):
        _refuse(construct, "which tile is chosen", cause)


def _refuse(node: Node, what: str, cause: Node) -> None:
    node.set_location()
    subject = f"the op that makes {node.result}" if node.results and node.result.is_tile else "this"
    raise TraceError(
        f"the whole block must run {subject} together, but {what} differs from thread to thread\n"
        f"That comes from {line_of(cause.location)}.",
        fix=_FIX,
    )
