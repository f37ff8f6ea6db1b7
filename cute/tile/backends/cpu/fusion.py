"""Fusion analysis: which tiles are stored instead of recomputed, and which loads need a copy."""

from __future__ import annotations

from bisect import bisect_right

from cute.core.numeric import Integer
from cute.tile.analysis import views
from cute.tile.backends.cpu.values import extents
from cute.tile.ir.graph import LOOPS, Node, Var

_WORTH_STORING = 4
"""From this cost on, it is faster to store a tile than to recompute it."""
_EXPENSIVE = ("truediv", "floordiv", "mod", "pow")
_MAX_EXPRESSION_SIZE = 96
_WRITES = ("tile.store", "tile.atomic", "cute.store")


def changes_nothing(node: Node) -> bool:
    """Whether its result is the very view that it is given."""
    is_regrouping = node.name in ("tile.reshape", "tile.reduce")
    return node.name == "tile.pin" or (
        is_regrouping and extents(node["x"].shape) == extents(node.result.shape)
    )


def _own_cost(node: Node) -> int:
    is_expensive = "." in node["function"] or node["function"] in _EXPENSIVE
    return _WORTH_STORING if is_expensive and not issubclass(node.result.dtype, Integer) else 1


def _end(node: Node) -> int:
    return _end(node.blocks[-1].nodes[-1]) if node.blocks else node.position


def _can_join(first: Node, second: Node) -> bool:
    """Whether `second` has the same shape and axis as `first`, and its operand is ready by then."""
    forms = [(each.block, each["x"].shape, each["axis"]) for each in (first, second)]
    return forms[0] == forms[1] and second["x"].node.position < first.position


class Fusion:
    """Decides where each pointwise op is computed.

    The tiles in `stored` are materialized where they are defined, and those in `cached` by the
    reduction that first reads them. Any other pointwise op is recomputed by each of its consumers.
    Ops that are `unused` are left out, and so read nothing. A reduction also computes its entry in
    `partners`, in the same sweep.
    """

    def __init__(self, root: Node) -> None:
        nodes = list(root.walk())
        self.writes = [node for node in nodes if node.name in _WRITES]
        self._readers: dict[Var, set[Node]] = {}
        self._last_read: dict[Var, int] = {}
        self.unused = set[Node]()
        for node in reversed(nodes):
            if node.is_tile_op and node.results:
                for var in node.results:
                    self._find_readers(var)
                if node.name not in _WRITES and not any(map(self._users, node.results)):
                    self.unused.add(node)
        self.stored, self.cached = set[Var](), set[Var]()
        self._costs: dict[Var, int] = {}
        self._sizes: dict[Var, int] = {}
        for node in (each for each in nodes if each not in self.unused):
            if node.name == "tile.pointwise":
                self._decide(node)
            elif changes_nothing(node):
                for table in (self._costs, self._sizes):
                    table[node.result] = table.get(node["x"], 0)
        self.partners: dict[Node, Node] = {}
        self._pair([each for each in nodes if each not in self.unused])

    def _pair(self, nodes: list[Node]) -> None:
        """At most two reductions share a sweep, so that their accumulators stay in registers."""
        first = None
        for node in nodes:
            if node.name != "tile.reduce" or changes_nothing(node):
                continue
            if first and _can_join(first, node):
                self.partners[first], first = node, None
            else:
                first = node

    def _users(self, var: Var) -> list[Node]:
        return [each for each in var.users if each not in self.unused]

    def _find_readers(self, var: Var) -> None:
        readers, last = set[Node](), var.node.position
        for user in self._users(var):
            is_fused = user.name == "tile.pointwise" or changes_nothing(user)
            readers |= self._readers[user.result] if is_fused else {user}
            last = max(last, _end(user.ancestor_in(var.block) or user))
            if is_fused or views.is_view(user):
                last = max(last, self._last_read[user.result])
        self._readers[var], self._last_read[var] = readers, last

    def _decide(self, node: Node) -> None:
        var, readers = node.result, self._readers[node.result]
        cost = _own_cost(node) + sum(self._costs.get(each, 0) for each in node.operands)
        size = 1 + sum(self._sizes.get(each, 0) for each in node.operands)
        loops = {each for reader in readers for each in reader.ancestors() if each.name in LOOPS}
        is_repeated = len(readers) > 1 or not loops <= set(node.ancestors())
        # If the only user is a pointwise op in the same block, the decision is left to that op.
        first_user, *others = self._users(var)
        is_passed_on = (
            first_user.name == "tile.pointwise"
            and first_user.block is node.block
            and set(others) <= {first_user}
        )
        if size > _MAX_EXPRESSION_SIZE:
            self.stored.add(var)
        elif is_repeated and cost >= _WORTH_STORING and not is_passed_on:
            first = min(readers, key=lambda each: each.position)
            is_early = first.name == "tile.reduce" and first.block is node.block
            (self.cached if is_early else self.stored).add(var)
        self._costs[var] = 0 if var in self.stored or var in self.cached else cost
        self._sizes[var] = 0 if var in self.stored else size

    def is_read_in_sweeps(self, var: Var) -> bool:
        """Whether only reductions and stores read it, rather than a view or a gemm."""
        return all(each.name in ("tile.reduce", "tile.store") for each in self._readers[var])

    def writes_during(self, load: Node) -> list[Node]:
        """The writes between a load and the end of the last op that reads its tile."""
        ends = (load.position, self._last_read[load.result])
        first, last = (bisect_right(self.writes, x, key=lambda n: n.position) for x in ends)
        return self.writes[first:last]
