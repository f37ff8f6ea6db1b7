"""A block's shared memory: who has which bytes, and the barriers between those who share them.

Code is emitted in program order. An access gets a barrier first if, on some path, one that it
could race with has been made since the last.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cute import arch
from cute.core.numeric import DType
from cute.core.tensor import AddressSpace, PointerType
from cute.core.tuples import round_up
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.types import text_of
from cute.errors import ArchitectureError


class Span(NamedTuple):
    start: int
    end: int

    def overlaps(self, other: Span) -> bool:
        return self.start < other.end and other.start < self.end


GLOBAL = Span(-2, -1)
"""All of global memory, since any two tensors may be the same."""


class Access(NamedTuple):
    """`kind` is "read", "write", "fetch" for an atomic whose result is used, or another's function.

    Thread-level code orders its own accesses.
    """

    span: Span
    kind: str
    by_threads: bool = False
    argument: object = None

    def races(self, other: Access) -> bool:
        if not self.span.overlaps(other.span) or (self.by_threads and other.by_threads):
            return False
        if self.kind == other.kind == "write":  # See `races_if_aliased` for the rest.
            return None in (self.argument, other.argument) or self.argument is other.argument
        return self.kind != other.kind or self.kind == "fetch"

    def races_if_aliased(self, other: Access) -> bool:
        """Whether both write, through arguments that a call could make overlap."""
        is_pair = self.span == other.span == GLOBAL and self.kind == other.kind == "write"
        return is_pair and not (self.by_threads and other.by_threads)


@dataclass(eq=False)
class _LoopStart:
    """While this is pending, accesses are `exposed` to those at the end of the turn before."""

    exposed: set[Access] = field(default_factory=set)


class Room:
    """The first `reserved` bytes are those of thread-level code. `threads` meet at a barrier."""

    def __init__(self, reserved: int, threads: int | None) -> None:
        self.reserved, self.peak, self._threads = Span(0, reserved), reserved, threads
        self._taken: dict[Span, str] = (
            {self.reserved: "what SmemAllocator gave"} if reserved else {}
        )
        self._pending: set[Access | _LoopStart] = set()
        self.outputs_alias: Callable[[], Any] = lambda: False
        """Whether two of the arguments that the kernel writes overlap in this call."""

    def place(self, size: int, alignment: int, *, unused: bool = False) -> Span | None:
        """The lowest that is free; with `unused`, that nothing has had yet."""
        ends = [self.peak] if unused else sorted({0, *(span.end for span in self._taken)})
        spans = (Span(start := round_up(end, alignment), start + size) for end in ends)
        found = next(span for span in spans if not any(map(span.overlaps, self._taken)))
        return found if found.end <= current().target.shared.capacity else None

    def take(self, size: int, alignment: int, purpose: str, *, unused: bool = False) -> Span:
        if (span := self.place(size, alignment, unused=unused)) is None:
            target, others = current().target, self._taken.items()
            raise ArchitectureError(
                f"shared memory has no room for the {size:,} bytes of {purpose}\n"
                f"A block on {target.name} can have {target.shared_bytes:,}."
                + "".join(f"\n{end - start:,} hold {what}." for (start, end), what in others),
                fix="use smaller tiles or fewer stages.",
            )
        self._taken[span], self.peak = purpose, max(self.peak, span.end)
        return span

    def free(self, span: Span) -> None:
        del self._taken[span]

    def touch(self, *accesses: Access) -> None:
        """All that the next op makes, in one call: a barrier forgets those that came before it."""
        self._order(accesses)
        for each in accesses:
            self.note(each)

    def _order(self, accesses: Collection[Access]) -> None:
        earlier = [each for each in self._pending if isinstance(each, Access)]
        if any(x.races(y) for x in accesses for y in earlier):
            self.barrier()
        elif any(x.races_if_aliased(y) for x in accesses for y in earlier):
            with only_if(self.outputs_alias()):
                arch.barrier(number_of_threads=self._threads)

    def order_across_proxies(self, condition: Any) -> None:
        """Order the global writes so far, by threads or by TMA, before those of either kind."""
        with only_if(condition):
            arch.cp_async_bulk_wait_group(0)
            current().emit("isa.async_proxy_fence", space="global")
            arch.barrier(number_of_threads=self._threads)

    def note(self, access: Access) -> None:
        """An access that is already ordered after the earlier ones is still going on."""
        for each in self._pending:
            if isinstance(each, _LoopStart):
                each.exposed.add(access)
        self._pending.add(access)

    def barrier(self) -> None:
        arch.barrier(number_of_threads=self._threads)
        self._pending = set()

    def settle_writes(self) -> None:
        """Before a loop, so that their barrier is not in each of its turns."""
        if any(
            isinstance(x, Access) and x.kind != "read" and x.span != GLOBAL for x in self._pending
        ):
            self.barrier()

    @contextmanager
    def perhaps(self, others: set[Any] | None = None) -> Iterator[None]:
        """For code that may not run. With `others`, what it leaves pending goes there for now."""
        before = set(self._pending)
        yield
        if others is None:
            self._pending |= before
        else:
            others |= self._pending
            self._pending = before

    def join(self, others: set[Any]) -> None:
        self._pending |= others

    @contextmanager
    def repeatedly(self, *, as_other_blocks: bool = False) -> Iterator[None]:
        """For the body of a loop. Different blocks need no order in global memory."""
        with self.perhaps():
            self._pending.add(start := _LoopStart())
            yield
            if as_other_blocks and self.reserved.end:
                self.barrier()
            self._order([x for x in start.exposed if not (as_other_blocks and x.span == GLOBAL)])
            self._pending.discard(start)


def address_of(span: Span, dtype: DType) -> Any:
    """The CPU's checker keeps accesses inside the span, and quotes the current line for it."""
    kind = PointerType(dtype, AddressSpace.smem, min(span.start & -span.start or 1024, 1024))
    count = (span.end - span.start) * 8 // dtype.memory_bits
    array = current().emit("cute.alloc_smem", text_of(kind), start=span.start, count=count)
    return Pointer(array, kind).toint()
