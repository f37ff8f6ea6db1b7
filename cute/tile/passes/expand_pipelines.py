"""The expand-pipelines pass.

An op's `stage` says how many iterations after the rest of its loop it runs. Ops of a negative stage
run ahead: a prologue runs them for the first iterations, and a predicate stops them at the end.
Ops of stage 1 run behind: the first iteration is peeled without them, and an epilogue runs them
once more.
"""

from __future__ import annotations

from cute.tile.analysis.effects import COPY_QUEUE
from cute.tile.analysis.slices import backward_slice
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, add_carried, erase, redefine, replace_uses
from cute.tile.ir.graph import LOOPS, Kernel, Node, Var
from cute.tile.ir.types import buffer


def expand_pipelines(kernel: Kernel, backend: TileBackend) -> None:
    """Turn each loop whose ops have stages into a prologue, a steady state and an epilogue."""
    staged: dict[Node, dict[Node, int]] = {}
    for node in (each for each in kernel.ops() if each.get("stage")):
        loop = next(each for each in node.ancestors() if each.name in LOOPS)
        staged.setdefault(loop, {})[node] = node.named.pop("stage")
    for loop in sorted(staged, key=lambda each: -each.position):  # Inner loops first.
        kernel.reindex()
        (stage,) = set(staged[loop].values())
        _run_ahead(loop, [*staged[loop]], -stage) if stage < 0 else _run_behind(
            loop, [*staged[loop]]
        )


def has_iteration(at: InsertionPoint, loop: Node, index: Var) -> Var:
    """Whether the loop has an iteration `index`."""
    return at.arith("ult" if "unsignedCmp" in loop.attributes else "slt", index, loop.operands[1])


def _run_ahead(loop: Node, copies: list[Node], distance: int) -> None:
    """Each copy's buffer gets a stage for each iteration in flight. Its slice is run twice."""
    body, (start, stop) = loop.blocks[0], loop.operands[:2]
    part, nodes = backward_slice(copies, loop), body.nodes[:-1]
    carried = [each for each in loop.carries.values() if each in part]
    part -= {copy["dst"].node for copy in copies}
    whole = {
        x: InsertionPoint.before(loop, x.node)
        .add("tile.alloc", buffer(x.dtype, x.layout, distance + 1))
        .result
        for x in (copy["dst"] for copy in copies)
    }

    def issue(
        at: InsertionPoint, now: Var, ahead: int, stage: Var, scalars: list[Var]
    ) -> list[Var]:
        """`scalars` are those that the slice carries, for its iteration. It gives the next ones."""
        is_near = at.arith("ugt", at.arith("subi", stop, now), ahead)
        branch, inside = at.branch(at.arith("andi", has_iteration(at, loop, now), is_near), scalars)
        values = {body.arguments[0]: inside.arith("addi", now, ahead)}
        values |= {each.targets[1]: x for each, x in zip(carried, scalars, strict=True)}
        for var, stages in whole.items():
            values[var] = inside.add("tile.subview", var.kind, buffer=stages, index=stage).result
        inside.clone(nodes, values, only=part)
        inside.next.operands = [values.get(each.given[1], each.given[1]) for each in carried]
        at.add("tile.async_commit")
        return branch.results

    at, scalars = InsertionPoint.before(loop), [each.given[0] for each in carried]
    for ahead in range(distance):
        scalars = issue(at, start, ahead, at.constant(ahead), scalars)
    stage, *scalars = (add_carried(loop, each) for each in (at.constant(0), *scalars))
    at = InsertionPoint.at_start(body)
    following = at.arith("select", at.arith("eq", stage, distance), 0, at.arith("addi", stage, 1))
    at.add("tile.async_wait", queue=COPY_QUEUE, pending=distance - 1)
    at.add("tile.barrier")  # All see this stage's data, and have finished with the stage before.
    previous = at.arith("select", at.arith("eq", stage, 0), distance, at.arith("subi", stage, 1))
    body.nodes[-1].operands += [
        following,
        *issue(at, body.arguments[0], distance, previous, scalars),
    ]
    InsertionPoint.after(loop).add("tile.async_wait", queue=COPY_QUEUE, pending=0)
    erase(*copies)
    for var, stages in whole.items():
        redefine(var.node, "tile.subview", buffer=stages, index=stage)


def _run_behind(loop: Node, late: list[Node]) -> None:
    """The `late` ops use no value of the loop's other ops, so nothing more is carried."""
    body, (start, stop, step, *initial) = loop.blocks[0], loop.operands
    at = InsertionPoint.before(loop)
    branch, inside = at.branch(has_iteration(at, loop, start), initial)
    for old, new in zip(loop.results, branch.results, strict=True):
        replace_uses(old, new)
    values = dict(zip(body.arguments, [start, *initial], strict=True))
    inside.clone([node for node in body.nodes[:-1] if node not in late], values)
    carried = [values.get(each, each) for each in body.nodes[-1].operands]
    loop.operands = [inside.arith("addi", start, 1), stop, step, *carried]
    inside.put(loop)
    inside.clone(late, {})
    inside.next.operands = list(loop.results)
