"""Walking a kernel: each tile op goes to its rule, and every other op is copied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from cute.core.numeric import DType, Int32, Uint16
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import arguments_of, only_if
from cute.dialects.ir.packing import unpack
from cute.dialects.ir.types import VectorType, register_text
from cute.dialects.ir.vectors import TensorSSA, from_scalars, full
from cute.tile.distribution import Distribution, Mapping, same_place
from cute.tile.emitting import pointwise
from cute.tile.emitting.basics import Fragment
from cute.tile.emitting.copies import Copies
from cute.tile.emitting.exchange import Threads
from cute.tile.emitting.flights import Flights
from cute.tile.emitting.room import GLOBAL, Access, Span
from cute.tile.emitting.shared import Shared
from cute.tile.planning import views
from cute.tile.planning.graph import LOOPS, Block, Channel, Node, Slice, Var
from cute.tile.planning.memory import effects_of
from cute.tile.planning.placement import is_widened_again, last_use
from cute.tile.planning.plan import Plan

Hook = Callable[[], AbstractContextManager[Any]]
Rule = Callable[["Emitter", Node], Any]
_Rule = TypeVar("_Rule", bound=Rule)

RULES: dict[str, Rule] = {}
_ASYNCHRONOUS_WAITS = ("isa.bulk_wait", "isa.cp_async_wait", "isa.wgmma_wait")


def emits(name: str) -> Callable[[_Rule], _Rule]:
    """Register the rule for a tile op. It returns the view of the op's result, if it has one."""

    def register(rule: _Rule) -> _Rule:
        RULES[name] = rule
        return rule

    return register


@dataclass
class Hooks:
    """What a pipeline adds to the ops that it is about.

    `around` encloses an op, and `starts` opens each turn of a loop. `rules` replace ops' own.
    """

    around: dict[Node, list[Hook]] = field(default_factory=lambda: defaultdict(list))
    starts: dict[Node, Callable[[], None]] = field(default_factory=dict)
    rules: dict[Node, Rule] = field(default_factory=dict)


@dataclass
class Emitter:
    """`views` has what each value has become: a `Value`, a `Fragment` or a `Shared`.

    Only what is `wanted` is emitted, if that is given. `registers` stand in for special ones.
    """

    plan: Plan
    threads: Threads
    views: dict[Var, Any]
    registers: dict[str, Any] = field(default_factory=dict)
    wanted: Slice | None = None
    hooks: Hooks = field(default_factory=Hooks)
    flights: Flights = field(default_factory=Flights)
    copies: Copies = field(default_factory=Copies)
    _is_in_thread_code: bool = False

    def for_slice(self, wanted: Slice, rules: dict[Node, Rule]) -> Emitter:
        own = {"views": dict(self.views), "hooks": Hooks(rules=rules), "flights": Flights()}
        return replace(self, wanted=wanted, copies=Copies(), **own)  # type: ignore[arg-type]

    def unpacked(self, var: Var) -> Any:
        return unpack(self.views[var], var.kind)

    def number(self, var: Var, dtype: DType) -> Any:
        if var.node.name == "arith.constant" and dtype.has_arithmetic:
            return dtype(var.node.attribute("value"))
        return scalar(self.views[var], dtype)

    def fetch(self, var: Var, held: Distribution, at: Mapping = same_place) -> TensorSSA:
        """This thread's values under `held` of the view that `at` takes of `var`."""
        found = self._fetch(var, held, at)
        return found if isinstance(found, TensorSSA) else full(held.size, found, var.dtype)

    def _fetch(self, var: Var, held: Distribution, at: Mapping) -> Any:
        node = var.node
        if views.is_view(var):
            return self._fetch(node["x"], held, lambda each: views.source_of(node, at(each)))
        if node.name == "tile.full":
            return self.number(node["scalar"], var.dtype)
        if node.name == "tile.iota":
            return self._iota(held, at)
        if var in self.plan.formulas:
            return self.compute(node, held, at)
        if isinstance(view := self.views[var], Shared):
            return self.threads.read(view, held, at)
        return self.threads.exchange(view, held, at, var)

    def _iota(self, held: Distribution, at: Mapping) -> TensorSSA:
        """Most of a thread's values differ from an earlier one by a constant."""
        table = held.table(lambda thread, value: at(held(thread, value))[0])
        bases: dict[bytes, Any] = {np.zeros_like(table[:, 0]).tobytes(): Int32(0)}

        def element(value: int) -> Any:
            first = int(table[0, value])
            if (pattern := (table[:, value] - first).tobytes()) not in bases:
                bases[pattern] = Int32(at(held(self.threads.index, value))[0]) - first
            return bases[pattern] + first

        return from_scalars(list(map(element, range(held.size))), held.size)

    def compute(self, node: Node, held: Distribution, at: Mapping = same_place) -> TensorSSA:
        first, *rest = node.operands
        if node["function"] == "floordiv" and first.node.name == "tile.iota":
            by = self._fetch(rest[0], held, at)
            if isinstance(by, Int32) and by.is_constant and int(by) > 0:
                # Equal quotients become one value, which LLVM would not see in a vector.
                return self._iota(held, lambda each: [at(each)[0] // int(by)])
        operands = [self.fetch(first, held, at), *(self._fetch(each, held, at) for each in rest)]
        if node["function"] == "rshift" and first.dtype is Uint16 and at is same_place:
            pair = held.values[0] if held.values else None
            if pair and pair.extent == 2 and not views.varies(rest[0], pair.axis or 0):
                return pointwise.shifted_pairs(*operands)
        if node["function"] in ("or", "xor") and self._is_masked(first):
            operands[1] = pointwise.in_a_register(operands[1])
        if is_widened_again(node) and pointwise.is_in_pairs(operands[0]):
            operands = [pointwise.veiled(operands[0])]
        return pointwise.apply(node["function"], node.result.dtype, operands)

    def _is_masked(self, var: Var) -> bool:
        """Whether it is data, of which some bits have been picked."""
        node = var.node
        is_masked = node.name == "tile.pointwise" and node["function"] == "and"
        return is_masked and var not in self.plan.formulas

    def held_now(self, var: Var) -> Distribution:
        return getattr(self.views.get(var), "held", None) or self.plan.held(var)

    def fragment(self, var: Var, held: Distribution | None = None) -> Fragment:
        held = held or self.held_now(var)
        return Fragment(self.fetch(var, held), held)

    def allocate(self, var: Var, stages: int = 1) -> Shared:
        purpose = f"{stages} stages of {var}" if stages > 1 else str(var)
        place = self.threads.allocate(self.plan.shared[var], var.dtype, purpose, stages)
        return replace(place, for_wgmma=var in self.plan.read_by_wgmma)

    def allocate_until_unused(self, var: Var) -> Shared:
        place = self.allocate(var)
        self.free_after(last_use(var), place.span)
        return place

    def free_after(self, node: Node, span: Span) -> None:
        def free() -> None:
            self.hooks.around[node].remove(hook)  # A turn that is emitted again has its own room.
            self.flights.after_reads([span], partial(self.threads.room.free, span))

        hook = self.after(node, free)

    def after(self, node: Node, action: Callable[[], None]) -> Hook:
        @contextmanager
        def then() -> Iterator[None]:
            yield
            action()

        self.hooks.around[node].insert(0, then)  # Outermost: a wgmma may read until its loop ends.
        return then

    def accesses(self, *nodes: Node, kind: str | None = None) -> Iterator[Access]:
        reserved = self.threads.room.reserved
        for effect in (each for node in nodes for each in effects_of(node)):
            own = kind or ("write" if effect.writes else "read")
            spans = [reserved] if effect.is_shared else [GLOBAL]
            for span in spans + [reserved] * ('"generic"' in effect.through.type):
                yield Access(span, own, not effect.node.is_tile_op, effect.argument)
        # What the threads started may have run on past the barriers since.
        if reserved.end and any(node.name in _ASYNCHRONOUS_WAITS for node in nodes):
            yield Access(reserved, "write", by_threads=True)

    def _keeps(self, item: Node | Channel | None) -> bool:
        if item in self.plan.in_place:
            return False
        return self.wanted is None or item is None or item in self.wanted

    def kept(self, variables: list[Var]) -> list[Var]:
        return [each for each in variables if self._keeps(each.channel)]

    def type_of(self, var: Var) -> str:
        return register_text(var.dtype, self.plan.held(var).size) if var.is_tile else var.type

    def bind(self, variables: list[Var], values: list[Value]) -> None:
        for var, value in zip(variables, values, strict=True):
            held = self.plan.held(var) if var.is_tile else None
            self.views[var] = (
                Fragment(TensorSSA(value, VectorType(var.dtype, held.size)), held)
                if held
                else value
            )

    def carried(self, var: Var, channel: Channel | None = None) -> Value:
        """As `channel`, or else its own, carries it."""
        if not var.is_tile:
            return self.views[var]  # type: ignore[no-any-return]
        return self.fetch(var, self.plan.held(channel.targets[0] if channel else var)).value

    def operands(self, node: Node) -> list[Value]:
        pairs = ((var, node.carries.get(at)) for at, var in enumerate(node.listed))
        return [self.carried(var, channel) for var, channel in pairs if self._keeps(channel)]

    def body(self, block: Block) -> None:
        """All but the last op, which ends the block."""
        for node in filter(self._keeps, block.nodes[:-1]):
            if self.flights.running:
                node.blame()
                self.flights.land_for(node) if self.plan.overlap.lets_run(
                    node
                ) else self.flights.land()
            self.copies.land_for(node, self.threads.room)
            with self.hooked(node):
                self._emit(node)
        self.copies.land(self.threads.room)
        self.flights.land()

    def turn(self, block: Block) -> list[Value]:
        """Emit a block once. The result is what it yields."""
        if start := self.hooks.starts.get(block.owner):
            start()
        self.body(block)
        with self.hooked(block.nodes[-1]):
            return self.operands(block.nodes[-1])

    @contextmanager
    def hooked(self, node: Node, hooks: list[Hook] | None = None) -> Iterator[None]:
        node.blame()
        with ExitStack() as stack:
            for hook in list(hooks or self.hooks.around.get(node, [])):
                stack.enter_context(hook())
            yield
            node.blame()

    def _emit(self, node: Node) -> None:
        if rule := self.hooks.rules.get(node) or RULES.get(node.name):
            if (view := rule(self, node)) is not None:
                self.views[node.result] = view
        elif node.is_tile_op:
            pass  # A view or a formula, which its readers compute.
        elif node.name == "isa.special_register" and node.attribute("register") in self.registers:
            self.views[node.result] = value_of(self.registers[node.attribute("register")], Int32)
        elif node in self.plan.uniform_stores:
            self.threads.room.touch(*(x._replace(by_threads=False) for x in self.accesses(node)))
            with only_if(self.threads.index == 0):
                self.copy(node)
        elif self._is_in_thread_code or node in self.plan.with_tiles:
            self.copy(node)
        else:
            self.threads.room.touch(*self.accesses(*filter(self._keeps, (node, *node.inner()))))
            replace(self, _is_in_thread_code=True).copy(node) if node.blocks else self.copy(node)

    def copy(self, node: Node, operands: list[Value] | None = None) -> None:
        builder, room, attributes = current(), self.threads.room, node.op.attributes
        results = self.kept(node.results)
        types, operands = list(map(self.type_of, results)), operands or self.operands(node)
        if node.name in LOOPS and not self._is_in_thread_code:
            room.settle_writes()
        copied = {name: attributes[name] for name in attributes if not name.startswith("tile.")}
        made = builder.operation(node.name, types, operands, copied, regions=len(node.op.regions))
        pending: set[Any] = set()
        running, self.flights.running = self.flights.running, []  # They run on past a branch.
        for block, region in zip(node.blocks, made.regions, strict=False):
            with room.perhaps(pending):
                self._region(block, region)
        room.join(pending)
        self.flights.running = running
        self.bind(results, builder.results_of(made, types))

    def _region(self, block: Block, region: Any) -> None:
        builder, end = current(), block.nodes[-1]
        arguments = self.kept(block.arguments)
        types = list(map(self.type_of, arguments))
        places = [block.owner.location] * len(types)
        made = region.blocks.append(*map(builder.type, types), arg_locs=places)
        with builder.entering(builder.inner_scope(made)) as scope:
            self.bind(arguments, arguments_of(scope, types))
            with ExitStack() as stack:
                if block.owner.name in LOOPS and not self._is_in_thread_code:
                    stack.enter_context(self.threads.room.repeatedly())
                operands = self.turn(block)
            builder.operation(end.name, (), operands)
