"""Giving each tile in registers a distribution.

Some ops have a reason to want one: a pin, the tensor cores, coalescing. In that order, each wish
spreads as far as it goes for free. Where two meet, the op that reads a tile converts it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from math import prod

from cute.core.numeric import Integer
from cute.isa.nvidia.shared_tiles import UNIT
from cute.tile.distribution import Distribution
from cute.tile.planning import views
from cute.tile.planning.graph import Node, Var
from cute.tile.planning.memory import TRANSFERS, Part
from cute.tile.planning.products import Product

_LONGEST_FORMULA = 48

Wish = tuple[Var, Distribution | None]


def formulas(root: Node) -> set[Var]:
    """The tiles that are cheaper to compute again, in any distribution, than to convert."""
    sizes: dict[Var, int] = {}
    for node in root.inner():
        is_cheap = node.name in views.VIEWS or (
            node.name == "tile.pointwise" and issubclass(node.result.dtype, Integer)
        )
        if node.name in ("tile.full", "tile.iota"):
            sizes[node.result] = 1
        elif is_cheap and all(each in sizes for each in node.operands):
            size = 1 + sum(sizes[each] for each in node.operands)
            sizes |= {node.result: size} if size <= _LONGEST_FORMULA else {}
    return set(sizes)


def pinned(node: Node) -> Distribution:
    held = Distribution.of(node["layout"], (node.named.get("x") or node.result).shape)
    assert held
    return held


def default(var: Var, threads: int) -> Distribution:
    return Distribution.blocked(var.shape, threads, None, UNIT * 8 // var.dtype.memory_bits)


def _neighbours(var: Var, held: Distribution) -> Iterator[Wish]:
    node = var.node
    if var.channel:
        yield from ((each, held) for each in (*var.channel.targets, *var.channel.given))
    elif node.name == "tile.pointwise":
        yield from ((each, held) for each in node.operands)
    elif node.name in views.VIEWS:
        yield node["x"], views.backwards(node, held)
    for user in var.users:
        if user.name == "tile.pointwise":
            yield user.result, held
        elif user.name in views.VIEWS:
            yield user.result, views.forwards(user, held)
        elif user.name == "tile.reduce":
            yield user.result, held.projected(user.result.shape)
        for at, channel in user.carries.items():
            if user.listed[at] is var:
                yield channel.targets[0], held


def infer(
    root: Node, threads: int, products: dict[Node, Product], elsewhere: Collection[Var]
) -> dict[Var, Distribution]:
    """`elsewhere` has the tiles that are not in registers, and so can be read in any way."""
    found: dict[Var, Distribution] = {}

    def spread(wishes: Iterable[Wish]) -> None:
        pending = deque(wishes)
        while pending:
            var, held = pending.popleft()
            if held and var not in found and views.root_of(var) not in elsewhere:
                found[var] = held
                pending += _neighbours(var, held)

    nodes = [node for node in root.inner() if node.is_tile_op]
    pins = [node for node in nodes if "layout" in node.named]
    found |= {gemm.result: product.c for gemm, product in products.items()}
    spread((each, pinned(node)) for node in pins for each in node.results if each.is_tile)
    spread((node["x"], pinned(node)) for node in pins if "x" in node.named)
    spread(wish for gemm, each in products.items() for wish in _neighbours(gemm.result, each.c))
    spread((gemm["acc"], product.c) for gemm, product in products.items())
    spread((gemm["a"], product.a) for gemm, product in products.items() if product.record)

    later = [
        (part.tile, part.coalesced(threads))
        for part in (Part(n) for n in nodes if n.name in TRANSFERS)
    ]
    later += [
        (node.result, Part(node).coalesced(threads)) for node in nodes if node.name == "tile.atomic"
    ]
    every = [x for node in root.inner() for x in node.results if x.is_tile and not views.is_view(x)]
    later += [(var, default(var, threads)) for var in every]
    reduced = [node for node in nodes if node.name == "tile.reduce"]
    for var, held in sorted(
        [*later, *((node["x"], default(node["x"], threads)) for node in reduced)],
        key=lambda wish: -prod(wish[0].shape),
    ):
        spread([(var, held)])
        if var not in found:
            spread(
                (user.result, held.projected(user.result.shape))
                for user in var.users
                if user.name == "tile.reduce"
            )
    return found
