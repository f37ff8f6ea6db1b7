"""Small pieces of thread-level code that many lowering rules emit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from cute.core.numeric import Boolean, DType, Int32
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import arguments_of, only_if, truth
from cute.dialects.ir.types import VectorType
from cute.dialects.ir.vectors import TensorSSA, elements, from_elements
from cute.tensor import make_rmem_tensor

NOT_UNROLLED = {"loop_annotation": "#llvm.loop_annotation<unroll = <disable = true>>"}


def vector(parts: Iterable[Value], dtype: DType) -> TensorSSA:
    listed = list(parts)
    return TensorSSA(from_elements(listed), VectorType(dtype, len(listed)))


def assembled(pieces: Iterable[tuple[list[int], TensorSSA]], order: Iterable[int]) -> TensorSSA:
    """The values numbered in `order`, from pieces that each have some numbers and their values."""
    found: dict[int, Value] = {}
    for numbers, piece in pieces:
        found.update(zip(numbers, elements(piece.value), strict=True))
    return vector((found[each] for each in order), piece.dtype)


def picker(values: TensorSSA) -> Callable[[Iterable[int]], TensorSSA]:
    """A function from some positions to the vector of those values."""
    parts = elements(values.value)
    return lambda positions: vector((parts[each] for each in positions), values.dtype)


def hidden_zero() -> Any:
    """A zero whose value neither LLVM nor the assembler knows."""
    return scalar(current().emit("isa.hidden_zero", "i32"), Int32)


def when(condition: Any) -> AbstractContextManager[None]:
    return nullcontext() if truth(condition) is True else only_if(condition)


@contextmanager
def for_range(start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
    """A loop that is not unrolled and carries nothing. Its index is never negative."""
    builder = current()
    bounds = [value_of(each, Int32) for each in (start, stop, step)]
    loop = builder.operation("scf.for", (), bounds, NOT_UNROLLED, regions=1)
    block = loop.regions[0].blocks.append(builder.type("i32"), arg_locs=[builder.here()])
    with builder.entering(builder.inner_scope(block)) as scope:
        yield scalar(arguments_of(scope, ["i32"])[0], Int32, Int32.limits._replace(low=0))
        builder.operation("scf.yield")


class MutableScalar:
    """An `Int32` variable that loops and branches need not carry. LLVM keeps it in a register."""

    def __init__(self, initial: Any) -> None:
        self._storage = make_rmem_tensor(1, Int32)
        self.value = initial

    @property
    def value(self) -> Any:
        return self._storage[0]

    @value.setter
    def value(self, new: Any) -> None:
        self._storage[0] = new


def either(condition: Any, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    """A branch that carries nothing."""
    builder = current()
    branch = builder.operation("scf.if", (), [value_of(condition, Boolean)], regions=2)
    for region, body in zip(branch.regions, (then, otherwise), strict=True):
        with builder.entering(builder.inner_scope(region.blocks.append())):
            body()
            builder.operation("scf.yield")


def do_while(body: Callable[[], Any]) -> None:
    """Run `body` until it returns false. As in a traced loop, the condition is carried."""
    builder = current()
    loop = builder.operation("scf.while", (), [value_of(True, Boolean)], regions=2)
    test = loop.regions[0].blocks.append(builder.type("i1"), arg_locs=[builder.here()])
    with builder.entering(builder.inner_scope(test)) as scope:
        builder.operation("scf.condition", (), arguments_of(scope, ["i1"]))
    with builder.entering(builder.inner_scope(loop.regions[1].blocks.append())):
        builder.operation("scf.yield", (), [value_of(body(), Boolean)])
