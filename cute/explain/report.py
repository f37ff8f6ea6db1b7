"""The findings, as data. The JSON has the same names."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from cute.errors import SourceLine

FORMAT = 1
"""Fields may be added within a version; none is removed or changes its meaning."""

ALIGN_TENSOR = (
    "a plain call finds that out by itself; for cute.compile, pass the tensor through tile.aligned"
)
UNALIGNED = (
    "it is narrow, as the tensor's rows are not known to start and end on 16-byte boundaries: "
    + ALIGN_TENSOR
)
"""The one note that marks a cost which no figure shows."""


@dataclass(frozen=True, order=True)
class Place:
    file: str
    line: int
    source: str

    @classmethod
    def of(cls, line: SourceLine | None) -> Place:
        return cls(line.file, line.line, next(iter(line.quote()), "")) if line else cls("", 0, "")


def expression_at(line: SourceLine | None) -> str:
    """The source text of an expression, or the part of it that is on its first line."""
    text, marks = (line and line.quote()) or ("", "")
    return text[marks.find("^") : len(marks)]


@dataclass(frozen=True)
class Banks:
    """Means for one request of a warp. `ways` is the worst ratio to having no conflict."""

    wavefronts: float
    conflicts: float
    ways: float


@dataclass(frozen=True)
class Sectors:
    """Means for one request of a warp."""

    touched: float
    needed: float


@dataclass(frozen=True)
class Remedy:
    """A swizzle and a padding.

    Either one removes the conflicts, in place of the tensor's own swizzle.

    Both count elements: `padding` is (after every, add).
    """

    swizzle: tuple[int, int, int] | None
    padding: tuple[int, int] | None


@dataclass(frozen=True)
class Access:
    """`count` instructions of one expression, each of which moves `bytes` for one lane."""

    place: Place
    expression: str
    instruction: str
    space: str
    count: int
    bytes: int | None
    banks: Banks | None = None
    sectors: Sectors | None = None
    is_upper_bound: bool = False
    unknown: str | None = None
    remedy: Remedy | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Mma:
    place: Place
    instruction: str
    count: int
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tile:
    """In registers, `layout` maps (thread, value) to a column-major index; else that to offsets."""

    place: Place
    type: str
    space: str
    layout: str
    registers: int
    shared_bytes: int


@dataclass(frozen=True)
class LayoutChange:
    place: Place
    tile: str
    source: str
    target: str
    method: str
    shuffles: int
    shared_bytes: int


@dataclass(frozen=True)
class Slowdown:
    """A missed fast path: the tensor cores, TMA, vector accesses, or registers without spills."""

    place: Place
    cause: str
    fix: str


@dataclass(frozen=True)
class Occupancy:
    """The occupancy of one multiprocessor."""

    blocks: int
    warps: int
    most_warps: int
    limited_by: tuple[str, ...]


@dataclass(frozen=True)
class Kernel:
    name: str
    place: Place
    grid: tuple[int | None, ...]
    block: tuple[int | None, ...]
    cluster: tuple[int, ...]
    registers: int
    register_limits: tuple[int, ...]
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    shared_bytes: int | None
    occupancy: Occupancy | None
    accesses: tuple[Access, ...]
    mmas: tuple[Mma, ...]
    tiles: tuple[Tile, ...]
    layout_changes: tuple[LayoutChange, ...]
    accumulator_registers: int = 0
    """On an AMD GPU: the AGPRs among `registers`."""
    scalar_registers: int = 0
    """On an AMD GPU: the SGPRs of a wave."""
    scalar_spills: int = 0
    """On an AMD GPU: how many more scalars it keeps in the lanes of VGPRs. They use no memory."""
    slowdowns: tuple[Slowdown, ...] = ()


@dataclass(frozen=True, repr=False)
class Report:
    """What `CompiledFunction.explain` returns. Print it, or read its fields, as in the JSON.

    Attributes:
        function: The name of the compiled function.
        arch: The name of its target.
        kernels: The findings for each kernel that it launches.
        warnings: The warnings, as text.
    """

    function: str
    arch: str
    kernels: tuple[Kernel, ...]
    warnings: tuple[str, ...]

    def to_json(self) -> str:
        """The report as one line of JSON: an object whose "format" is 1."""
        return json.dumps({"format": FORMAT, **asdict(self)})

    def __repr__(self) -> str:
        from cute.explain.text import render

        return render(self)
