"""Writes random tile kernels. A tile of the shape that is wanted is made from others, recursively.

Each value has bounds, and is folded into a smaller range before it could be rounded or wrap.
"""

from contextlib import contextmanager, nullcontext
from math import gcd, prod
from random import Random
from typing import NamedTuple

from cute.isa.target import named
from cute.tile.ir.register_layout import primes
from tests.fuzz.tile_model import LIMITS, MARGIN, Argument, item_bytes

FP8 = ("Float8E4M3FN", "Float8E5M2")
NUMBERS = (
    ("Float32",) * 5 + ("Float16", "BFloat16", "Int32") * 3 + ("Float64", "Int64", "Int16", "Int8")
)
TYPES = (*NUMBERS, *LIMITS)
OPERAND_TYPES = ("Float16", "BFloat16") * 5 + (
    "TFloat32",
    "Int8",
    "Uint8",
    *FP8,
    "Float64",
    "Float32",
    "Int32",
)
ROUND, ODD = (8, 16, 16, 32, 32, 64, 64, 64, 128), (1, 2, 3, 4, 5, 7, 12, 20, 24, 40, 48, 96, 192)
MAX_VALUES, MAX_ELEMENTS, MAX_RANK = 64, 8192, 5


class Value(NamedTuple):
    """A tile; or, with no shape, a scalar."""

    text: str
    shape: tuple
    dtype: str
    low: int
    high: int

    @property
    def magnitude(self):
        return max(-self.low, self.high)

    def __str__(self):
        return self.text


class Memory(NamedTuple):
    """What one block alone reads and writes. `own` picks its part of a tensor."""

    array: Value
    own: tuple = ()


def listed(items):
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


def _integer(text, low, high):
    return Value(text, (), "Int32", low, high)


class Program:
    def __init__(self, seed, *, is_pure=False, target=None):
        self.random = random = Random(seed)
        self.is_pure = is_pure
        self.choose_machine()
        self.target = target or self.target
        self.warp_size = named(self.target).warp_size
        self.threads += -self.threads % self.warp_size
        self.overlaps = ", overlap=True" * (seed % 3 != 0) + ", alternate=True" * (seed % 7 < 4)
        self.extents = [self._extent() for _ in range(3)]
        self.options = self._launch_options()
        self.arguments, self.lines, self.indent, self.iterations = [], [], 1, 1
        self.tiles, self.memories, self.names = [], [], 0
        self.scalars = [_integer(name, 0, n - 1) for name, n in zip("ij", self.grid, strict=True)]
        self.budget = random.choice((3, 6, 10, 16))
        self.line("i, j, _ = cute.arch.block_idx()")
        self.line(f"block, smem = i + j * {self.grid[0]}, cute.utils.SmemAllocator()")
        self.write_outputs()
        if seed % 4 == 1:
            self.write_rounded_output()
        if seed % 3 == 1:
            self.write_scalars()

    def choose_machine(self):
        random = self.random
        self.target = random.choice(("sm_80", "sm_80", "sm_89", "sm_90", *["sm_90a"] * 6))
        self.threads = random.choice((32, 64, 96, 128, 128, 128, 128, 256, 256, 256, 384, 512))
        self.friendliness = random.choice((0.3, 0.8, 0.95, 1))
        """How likely each choice is to be the one that lets fast instructions be used."""

    def write_outputs(self):
        for _ in range(self.random.choice((1, 1, 2, 3))):
            self.budget = max(self.budget, 2)
            self.output(self.new(self.shape(), self.random.choice(TYPES)))
            self.perhaps_write()

    def write_rounded_output(self):
        """The last bits of inexact arithmetic, which show how it was rounded."""
        shape, product = self.shape() or (self.extent(),), self.name("p")
        x = self.load(shape, "Int32")
        factor = self.random.choice((0.1, 0.3, 0.7, 1.1))
        if self.chance(0.5):  # A product with two uses is not fused.
            self.line(f"{product} = ({x} + 4).to(cute.Float32) * {factor}")
            uses = self.random.choice(("{0} - cute.floor({0})", "({0} + 0.9) - {0}"))
            scaled = f"({uses.format(product)}) * 2.0**30"
        else:  # With a float64 argument, Python's floats are doubles.
            self.argument("Float64", (1,), 0, 3)
            forms = ("{0} * {1}", "{0} / 7", "tile.where({0} > 0, {1}, 0.9)")
            scaled = f"({self.random.choice(forms).format(x, factor)}) * 2.0**58"
        self.output(self.let(f"({scaled}).to(Int64) % 1021", shape, "Int64", 0, 1020))

    def write_scalars(self):
        """Updates of single elements, which a block makes once, between tile ops on them."""
        memory = Memory(self.argument("Int32", (prod(self.grid), 8), 0, 9), ("block",))
        self.memories, self.budget = [memory], 3
        for _ in range(self.random.randint(1, 3)):
            element = f"{memory.array}[block, {self.random.randrange(8)}]"
            repeats = self.block(f"for _ in range({self.scalar()} % 3):", 2)
            with repeats if self.chance(0.5) else nullcontext():
                self.line(f"{element} = ({element} + {self.scalar()} % 7 + 1) % 10")
            self.perhaps_write()
            self.output(self.read(memory.array, *self.part(memory, (8,)), (8,)))

    def _launch_options(self):
        random, options = self.random, {}
        cluster = (1, 1)
        if self.target >= "sm_90" and self.chance(0.3):
            cluster = options["cluster"] = random.choice(((2, 1), (1, 2), (2, 2), (4, 1), (3, 1)))
        self.grid = tuple(size * random.randint(1, 3 if size == 1 else 2) for size in cluster)
        if self.chance(0.2):
            options["swizzle"] = random.choice((1, 2, 3, 4))
        if self.chance(0.3):
            options["persistent"], options["min_blocks_per_mp"] = random.choice((1, 2, 3)), 1
        return {"grid": self.grid, "block": self.threads, **options}

    def source(self):
        names = [each.name for each in self.arguments]
        passed = []
        for each in self.arguments:
            text = f"tile.aligned({each.name})" if each.form == "aligned" else each.name
            passed.append(
                f"cute.recast_tensor({text}, TFloat32)" if each.dtype == "TFloat32" else text
            )
        options = ", ".join(f"{key}={x}" for key, x in self.options.items())
        return "\n".join(
            [
                f"@cute.kernel\ndef kernel({', '.join(names)}):",
                *self.lines,
                f"@cute.jit\ndef host({', '.join(names)}):",
                f"    kernel({', '.join(passed)}).launch({options})\n",
            ]
        )

    # Small choices

    def chance(self, probability):
        return self.random.random() < probability

    def is_friendly(self):
        return self.chance(self.friendliness)

    def _extent(self):
        return self.random.choice(ROUND if self.is_friendly() else ODD)

    def extent(self):
        return self.random.choice(self.extents) if self.chance(0.7) else self._extent()

    def fits(self, shape):
        size = prod(shape)
        is_small = size <= MAX_ELEMENTS and size // gcd(size, self.threads) <= MAX_VALUES
        return is_small and len(shape) <= MAX_RANK

    def shape(self):
        if self.chance(0.35):  # As wgmma needs.
            shape = (64 * self.random.choice((1, max(self.threads // 128, 1))), self.extent())
        else:
            shape = tuple(
                self.extent() for _ in range(self.random.choice((0, 1, 1, *[2] * 8, 3, 3)))
            )
        if len(shape) == 3:
            shape = tuple(self.random.sample((self.random.randint(1, 4), *shape[1:]), 3))
        return shape if self.fits(shape) else self.shape()

    def widened(self, make):
        """A shape that `make` gives for some extent, if one fits."""
        return next(filter(self.fits, (make(self.extent()) for _ in range(6))), None)

    def thinned(self, shape):
        """One that broadcasts to `shape`."""
        thin = tuple(1 if self.chance(0.4) else each for each in shape)
        return thin[1:] if thin[:1] == (1,) and len(thin) > 1 and self.chance(0.5) else thin

    # Statements

    def line(self, text):
        self.lines.append("    " * self.indent + text)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def let(self, text, shape, dtype, low, high):
        made = Value(self.name("x"), tuple(shape), dtype, low, high)
        self.line(f"{made} = {text}")
        self.tiles.append(made)
        return made

    def like(self, x, text, shape=None):
        return self.let(text, x.shape if shape is None else shape, *x[2:])

    @contextmanager
    def block(self, heading, iterations=1):
        saved = self.tiles[:], self.scalars[:], self.memories[:], self.iterations
        self.line(heading)
        self.indent, self.iterations = self.indent + 1, self.iterations * iterations
        yield
        self.indent -= 1
        self.tiles, self.scalars, self.memories, self.iterations = saved

    def cast(self, x, dtype, low=-(2**22), high=2**22):
        """`x` as `dtype`, folded if need be to lie between the bounds."""
        low, high = max(low, LIMITS[dtype][0]), min(high, LIMITS[dtype][1])

        def to(text, dtype):
            return f"{text}.to({dtype})" if x.shape else f"{dtype}({text})"

        if x.low < low or x.high > high:
            low = max(low, -3)
            count = min(high - low + 1, 7)
            folded = f"({to(x, 'Int32')} % {count} + {low})"
            return self.let(to(folded, dtype), x.shape, dtype, low, low + count - 1)
        return x if x.dtype == dtype else self.let(to(x, dtype), x.shape, dtype, x.low, x.high)

    # Scalars

    def scalar(self):
        """A small natural number that the whole block agrees on."""
        known = self.scalars[-1] if self.chance(0.5) else self.random.choice(self.scalars)
        if self.chance(0.8):
            return known
        if self.chance(0.3) and self.tiles:
            x = self.cast(self.random.choice(self.tiles), "Int32")
            text = f"Int32({x}{'.max()' * bool(x.shape)}) % 3"
        else:
            table = self.argument("Int32", (known.high + 1,), 0, 2)
            text = self.random.choice((f"{table}[{known}]", f"tile.load({table}, ({known},), ())"))
        made = _integer(self.name("n"), 0, 2)
        self.line(f"{made} = {text}")
        self.scalars.append(made)
        return made

    def condition(self):
        return f"({self.scalar()} + {self.scalar()}) % 3 {self.random.choice(('!=', '!=', '=='))} 1"

    def start(self, extent):
        if self.chance(0.25):
            base = _integer("0", 0, 0)
        else:
            x = self.scalar()
            step = extent if self.is_friendly() else self.random.choice((1, 3, 8, 16))
            base = _integer(f"{x} * {step}", 0, x.high * step)
        if self.is_friendly() and self.chance(0.85):
            return base
        shift = self.random.choice((-16, -16, 16, 32) if self.is_friendly() else (-5, -1, 1, 2, 4))
        return _integer(f"{base} + {shift}", shift, base.high + shift)

    # Memory

    def argument(self, dtype, shape, low, high, inner=-1):
        random, unit, shape = self.random, 16 // item_bytes(dtype), list(shape)
        order = list(range(len(shape)))[::-1]
        order.insert(0, order.pop(order.index(inner % len(shape))))
        is_aligned = self.is_friendly()
        form = random.choice(("aligned" if is_aligned else "bare",) * 2 + ("static",))
        if form == "aligned" or (is_aligned and self.chance(0.7)):
            shape[inner] += -shape[inner] % unit
        strides, step = [0] * len(shape), 1 if is_aligned or self.chance(0.9) else 2
        for mode in order:
            strides[mode] = step
            step = step * shape[mode] + random.choice((0, 0, 1, 3))
            step += -step % unit if is_aligned else 0
        offset = MARGIN if is_aligned else MARGIN + random.randrange(4)
        name = self.name("t")
        self.arguments.append(
            Argument(name, dtype, tuple(shape), tuple(strides), offset, low, high, form)
        )
        return Value(name, tuple(shape), dtype, low, high)

    def small(self, dtype):
        return max(LIMITS[dtype][0], -3), min(LIMITS[dtype][1], 3)

    def ragged(self, end, extent):
        return max(end - self.random.choice((0, 0, 1, extent // 2, extent // 3, -2)), 1)

    def mask(self, shape):
        if not shape or (self.is_friendly() and self.chance(0.9)) or self.chance(0.5):
            return ""
        return f", mask={self.tile(self.thinned(shape), 'Boolean')}"

    def spans(self, shape):
        spans = list(shape)
        for _ in range(self.random.choice((0, 0, 0, 1, 2)) or not shape):
            spans.insert(self.random.randint(0, max(len(spans) - self.is_friendly(), 0)), None)
        return spans

    def inner(self, spans):
        spanned = [at for at, each in enumerate(spans) if each] or [0]
        return spanned[-1] if self.chance(0.65) else self.random.choice(spanned)

    def indices(self, shape, span):
        """A tile that gathers in one mode: along its own extent, or broadcast."""
        thin = (span,) if span and (len(shape) == 1 or self.chance(0.7)) else self.thinned(shape)
        if len(thin) == 1 and thin[0] != span:
            thin = (1,) * (len(shape) - 1) + thin
        x = self.tile(thin, self.random.choice(("Int32", "Int32", "Int64")))
        return self.cast(x, x.dtype, -3, 40)

    def load(self, shape, dtype):
        spans, at, extents = self.spans(shape), [], []
        for span in spans:
            if shape and self.chance(0.05 if self.is_friendly() else 0.15):
                at.append(self.indices(shape, span))
                extents.append(max(at[-1].high, 1))
            else:
                at.append(self.start(span or 1))
                extents.append(self.ragged(at[-1].high + (span or 1), span or 1))
        source = self.argument(dtype, extents, *self.small(dtype), self.inner(spans))
        return self.read(source, at, spans, shape)

    def read(self, source, at, spans, shape):
        fill = "" if self.is_friendly() and self.chance(0.9) else f", fill={source.high}"
        text = f"tile.load({source}, {listed(at)}, {listed(spans)}{self.mask(shape)}{fill})"
        return self.let(text, shape, source.dtype, min(source.low, 0), source.high)

    def output(self, x):
        random, shape = self.random, x.shape
        if self.chance(0.15) and x.dtype in ("Int32", "Int64", "Float32", "Float64", "Uint32"):
            x = self.cast(x, x.dtype, -500, 500)
            at = [self.start(each) for each in shape or (1,)]
            extents = [self.ragged(a.high + n, n) for a, n in zip(at, shape or (1,), strict=True)]
            if shape and self.chance(0.3):
                at[0] = self.indices(shape, shape[0])
            target = self.argument(x.dtype, extents, 0, 3)
            function = random.choice(("add", "max", "min")) if "nt" in x.dtype else "add"
            return self.line(
                f"tile.atomic_{function}({target}, {x}, {listed(at)}, {shape}{self.mask(shape)})"
            )
        if len(shape) == 2 and self.chance(0.6):  # The blocks' tiles side by side.
            back = [0 if self.chance(0.8) else random.choice((16, 16, 8, 3)) for _ in shape]
            at = [f"{b} * {n} - {c}" for b, n, c in zip("ij", shape, back, strict=True)]
            spans, extents = (
                shape,
                [self.ragged(g * n, n) for g, n in zip(self.grid, shape, strict=True)],
            )
        else:
            starts = [self.start(each) for each in shape]
            at, spans = ["block", *starts], (None, *shape)
            extents = [
                prod(self.grid),
                *(self.ragged(a.high + n, n) for a, n in zip(starts, shape, strict=True)),
            ]
            if shape and self.chance(0.1):
                at[1] = f"(tile.iota({shape[0]}) + {self.scalar()}) * 13 % {shape[0]}"
        target = self.argument(x.dtype, extents, *self.small(x.dtype), self.inner(spans))
        return self.line(f"tile.store({target}, {x}, {listed(at)}, {spans}{self.mask(shape)})")

    def memory(self, shape, dtype):
        """A new one, with something in each element."""
        kind, bounds = (
            self.random.choice(("shared",) * 4 + ("global",) * 2 + ("allocated",)),
            self.small(dtype),
        )
        if kind == "global":
            inner = self.inner((None, *shape))
            made = Memory(
                self.argument(dtype, (prod(self.grid), *shape), *bounds, inner), ("block",)
            )
        else:
            made = Memory(array := Value(self.name("s"), shape, dtype, *bounds))
            first = self.cast(self.tile(shape, dtype), dtype, *bounds)
            if kind == "allocated" and self.indent == 1 and not self.is_pure:
                strides = listed([prod(shape[axis + 1 :]) for axis in range(len(shape))])
                layout = f"cute.make_layout({shape}, stride={strides})"
                self.line(f"{array} = smem.allocate_tensor({dtype}, {layout}, byte_alignment=16)")
            else:
                self.line(f"{array} = tile.shared({shape}, {dtype})")
            self.line(f"tile.store({array}, {first}, {(0,) * len(shape)}, {shape})")
        self.memories.append(made)
        return made

    def part(self, memory, shape):
        """Where a tile of `shape` lies in a memory that has as many axes, or more."""
        extents = memory.array.shape[len(memory.own) :]
        spans, at = [None] * (len(extents) - len(shape)) + list(shape), []
        for extent, span in zip(extents, spans, strict=True):
            slack = extent - (span or 1)
            if self.chance(0.7) and slack >= 0:
                at.append(
                    self.random.randrange(0, slack + 1, (span or 1) if self.is_friendly() else 1)
                )
            else:
                at.append(f"{self.scalar()} % 2 * {self.random.choice((span or 1, 1, 8, -8))}")
        return [*memory.own, *at], spans

    def perhaps_write(self):
        if not self.memories or self.chance(0.5):
            return
        memory = self.random.choice(self.memories)
        array, whole = memory.array, memory.array.shape[len(memory.own) :]
        shape = tuple(e if self.chance(0.7) else max(e // 2, 1) for e in whole[self.chance(0.2) :])
        if self.fits(shape):
            x = self.cast(self.tile(shape, array.dtype), array.dtype, array.low, array.high)
            at, spans = self.part(memory, shape)
            rest = f"({array}, {x}, {listed(at)}, {listed(spans)}{self.mask(shape)})"
            if array.dtype in ("Int32", "Int64") and self.chance(0.6):
                function = self.random.choice(("max", "min"))
                self.output(self.let(f"tile.atomic_{function}{rest}", shape, *array[2:]))
            else:
                self.line(f"tile.store{rest}")

    def reloaded(self, shape, dtype):
        known = [
            each for each in self.memories if len(each.array.shape) - len(each.own) >= len(shape)
        ]
        if known and self.chance(0.6):
            memory = self.random.choice(known)
        else:
            whole = tuple(each * self.random.choice((1, 1, 1, 2)) for each in shape or (4,))
            whole = (2, *whole) if len(whole) < 3 and self.chance(0.15) else whole
            memory = self.memory(whole if self.fits(whole) else shape, dtype)
        self.perhaps_write()
        found = self.read(memory.array, *self.part(memory, shape), shape)
        self.perhaps_write()
        return found

    # Tiles

    def tile(self, shape, dtype):
        known = [
            x
            for x in self.tiles
            if sorted(x.shape) == sorted(shape) and shape in (x.shape, x.shape[::-1])
        ]
        if not known or self.chance(0.6):
            return self.new(shape, dtype)
        x = self.random.choice(known)
        return self.cast(
            x
            if x.shape == shape and (not shape or self.chance(0.8) or x.shape[::-1] != shape)
            else self.like(x, f"{x}.T", shape),
            dtype,
        )

    def new(self, shape, dtype):
        self.budget -= 1
        makers = {self.load: 8, self.expression: 1}
        if self.budget > 0:
            makers = {self.load: 1, self.pointwise: 4, self.reduced: 3, self.reloaded: 3}
            makers |= {self.loop: 3 * (self.iterations < 8), self.branch: 1}
            if shape:
                makers |= {self.transposed: 1, self.reshaped: 1, self.sliced: 1.5}
                makers |= {self.broadcast: 1, self.pinned: 2}
            if len(shape) == 2:
                makers |= {self.gemm: 5, self.accumulated: 7 * (self.iterations < 8)}
        (maker,) = self.random.choices(list(makers), list(makers.values()))
        return self.cast(maker(shape, dtype) or self.load(shape, dtype), dtype)

    def expression(self, shape, dtype):
        x = self.scalar()
        terms = [
            f"tile.iota({extent})[:{', None' * (len(shape) - axis - 1)}] * {axis + 1}"
            for axis, extent in enumerate(shape)
            if self.chance(0.8)
        ]
        text = " + ".join([f"tile.full({shape}, {x}, Int32)" if shape else f"{x}", *terms])
        return self.let(text, shape, "Int32", 0, x.high + 3 * sum(shape))

    def number_type(self, dtype):
        return dtype if dtype in NUMBERS and self.chance(0.7) else self.random.choice(NUMBERS)

    def pointwise(self, shape, dtype):
        inner, other = self.number_type(dtype), self.random.choice((shape, self.thinned(shape), ()))
        most = int(LIMITS[inner][1] ** 0.5)
        a, b = (self.cast(self.tile(each, inner), inner, -most, most) for each in (shape, other))
        a, b = self.random.sample((a, b), 2)
        if dtype == "Boolean":
            return self.let(f"{a} {self.random.choice(('<', '>=', '!='))} {b}", shape, dtype, 0, 1)
        forms = [f"{a} + {b}", f"{a} - {b}", f"tile.maximum({a}, {b})", f"tile.minimum({a}, {b})"]
        text, magnitude = self.random.choice(forms), a.magnitude + b.magnitude
        if self.chance(0.2):
            text, magnitude = f"{a} * {b}", a.magnitude * b.magnitude
        elif shape and self.chance(0.25):
            text = f"tile.where({self.tile(self.thinned(shape), 'Boolean')}, {a}, {b})"
        return self.let(text, shape, inner, -magnitude, magnitude)

    def reduced(self, shape, dtype):
        keeps = 1 in shape and self.chance(0.8)
        axis = shape.index(1) if keeps else self.random.randint(0, len(shape))
        whole = self.widened(lambda n: (*shape[:axis], n, *shape[axis + keeps :]))
        if whole is None or len(whole) > 3:
            return None
        inner = self.number_type(dtype)
        x = self.cast(self.tile(whole, inner), inner, -4096, 4096)
        function = self.random.choice(("sum", "sum", "max", "min", "argmax", "argmin"))
        text = f"{x}.{function}({axis}, keepdims={keeps})"
        if function == "sum":
            wide = inner if item_bytes(inner) >= 4 else "Int32" if "Int" in inner else "Float32"
            return self.let(text, shape, wide, x.low * whole[axis], x.high * whole[axis])
        return (
            self.let(text, shape, "Int32", 0, whole[axis])
            if "arg" in function
            else self.like(x, text, shape)
        )

    def transposed(self, shape, dtype):
        order = self.random.sample(range(len(shape)), len(shape)) if len(shape) != 2 else (1, 0)
        x = self.tile(tuple(shape[order.index(axis)] for axis in range(len(shape))), dtype)
        return self.like(x, f"{x}.transpose({listed(order)})", shape)

    def reshaped(self, shape, dtype):
        other = [1] * self.random.randint(1, 3)
        for prime in primes(prod(shape)):
            other[self.random.randrange(len(other))] *= prime
        x = self.tile(tuple(other), dtype)
        return self.like(x, f"{x}.reshape({shape})", shape)

    def sliced(self, shape, dtype):
        whole, parts = [], []
        for extent in shape:
            step = 1 if self.is_friendly() and self.chance(0.9) else self.random.choice((1, 2, -1))
            spare = self.random.choice((0, extent) if self.is_friendly() else (0, 1, 8, extent))
            start = self.random.choice((0, spare, spare // 2))
            end = start + extent * abs(step)
            whole.append(end + spare - start)
            parts.append(
                f"{start}:{end}:{step}"
                if step > 0
                else f"{end - 1}:{start - 1 if start else ''}:-1"
            )
        if len(shape) < 3 and self.chance(0.2):
            axis, extent = self.random.randint(0, len(shape)), self.random.randint(1, 4)
            whole.insert(axis, extent)
            parts.insert(axis, str(self.random.randrange(-extent, extent)))
        if not self.fits(whole):
            return None
        x = self.tile(tuple(whole), dtype)
        return self.like(x, f"{x}[{', '.join(parts)}]", shape)

    def broadcast(self, shape, dtype):
        x = self.tile(self.thinned(shape), dtype)
        return self.like(x, f"{x}.broadcast_to({shape})", shape)

    def layout(self, shape, *, replicates):
        """A random thread-value layout, and how many threads hold each element."""
        digits, stride = [], 1
        for extent in shape:
            for prime in self.random.sample(factors := list(primes(extent)), len(factors)):
                digits.append((prime, stride))
                stride *= prime
        if self.chance(0.6):
            self.random.shuffle(digits)
        threads, copies = [], 1
        for prime in self.random.sample(factors := list(primes(self.threads)), len(factors)):
            options = [each for each in digits if each[0] == prime]
            if options and not (replicates and copies == 1 and self.chance(0.05)):
                digits.remove(
                    digit := self.random.choice(options[: self.random.choice((1, 3, 20))])
                )
            else:
                digit, copies = (prime, 0), copies * prime
            threads.append(digit)
        extents, strides = zip(
            *(zip(*each, strict=True) for each in (threads, digits or [(1, 0)])), strict=True
        )
        return f"cute.make_layout({extents}, stride={strides})", copies

    def pinned(self, shape, dtype):
        x, replicates = self.tile(shape, dtype), self.chance(0.6) or self.is_pure
        layout, copies = self.layout(shape, replicates=replicates)
        if replicates:
            return self.like(x, f"tile.pin({x}, {layout})")
        values = f"tile.to_threads({x}, {layout})"
        if copies == 1 and dtype in NUMBERS and x.high < LIMITS[dtype][1] - 4:
            own = "cute.arch.thread_idx()[0] % 5"
            values, x = f"({values}.to(Int32) + {own}).to({dtype})", x._replace(high=x.high + 4)
        other = self.layout(shape, replicates=False)[0] if copies == 1 else layout
        return self.like(x, f"tile.from_threads({values}, {shape}, {other})")

    def operand(self, shape, dtype):
        if self.chance(0.35):
            return self.cast(self.tile(shape, dtype), dtype, -3, 6)
        if self.chance(0.5):
            return self.load(shape, dtype)
        x = self.load(shape[::-1], dtype)
        return self.like(x, f"{x}.T", shape)

    def gemm_plan(self, shape):
        """The operands' type, the accumulator's, and K."""
        dtype = self.random.choice(OPERAND_TYPES)
        total = "Float64" if dtype == "Float64" else "Int32" if "nt" in dtype else "Float32"
        total = "Float16" if dtype == "Float16" and self.chance(0.15) else total
        depths = [n for n in (self.extent(), self._extent(), 32, 16, 4) if self.fits((shape[0], n))]
        depths = [
            n
            for n in depths
            if self.fits((n, shape[1])) and n * sum(shape) * item_bytes(dtype) <= 24576
        ]
        return dtype, total, (depths or [1])[0]

    def gemm_call(self, shape, dtype, depth, acc):
        """The call of `tile.gemm`, and a bound on what it adds."""
        other = self.random.choice(FP8) if dtype in FP8 else dtype
        a, b = self.operand((shape[0], depth), dtype), self.operand((depth, shape[1]), other)
        warps, option = self.threads // self.warp_size, ""
        splits = [(d, warps // d) for d in range(1, warps + 1) if warps % d == 0]
        splits = [
            (d, n)
            for d, n in splits
            if shape[0] % (16 * d) == shape[1] % (self.warp_size // 4 * n) == depth % 16 == 0
        ]
        if splits and dtype.endswith("16") and self.chance(0.25):
            option = f", warps={self.random.choice(splits)}"
        return (
            f"tile.gemm({a}, {b}{f', {acc}' if acc else ''}{option})",
            a.magnitude * b.magnitude * depth,
        )

    def gemm(self, shape, _):
        dtype, total, depth = self.gemm_plan(shape)
        acc = None
        if total == "Float16" or self.chance(0.4):
            acc = self.cast(self.tile(shape, total), total, -99, 99)
        text, magnitude = self.gemm_call(shape, dtype, depth, acc)
        return self.let(text, shape, total, -magnitude - 99, magnitude + 99)

    @contextmanager
    def loop_body(self):
        """The body of a loop. It gives the most iterations that there can be."""
        random, index, most = self.random, self.name("k"), self.random.choice((1, 2, 3, 4, 5, 7))
        count, carried = str(most), None
        if self.chance(0.5):
            count = f"({self.scalar()} + {most}) % {most + 1}"
        first, step = (0, 1) if self.chance(0.8) else (random.randint(0, 2), random.randint(1, 2))
        bounds = (
            count if (first, step) == (0, 1) else f"{first}, {first} + {count} * {step}, {step}"
        )
        if self.chance(0.05):
            first, step, bounds = 0, 1, f"{count} - 1, -1, -1"
        if self.chance(0.2):
            self.line(f"{(carried := self.name('p'))} = Int32({self.scalar()} % 4)")
        stages = random.choice((1, 2, 2, 2, 3, 3, 4, 5, 6))
        iterations = (
            f"tile.pipelined({bounds}, stages={stages}{self.overlaps})"
            if self.chance(0.85)
            else f"range({bounds})"
        )
        with self.block(f"for {index} in {iterations}:", most):
            self.scalars += [_integer(carried, 0, 3)] if carried else []
            self.scalars.append(_integer(index, 0, first + (most - 1) * step))
            if self.chance(0.06):
                self.line(f"if {self.condition()}: {random.choice(('break', 'continue'))}")
            if self.chance(0.2):
                with self.block(f"if {self.condition()}:"):
                    yield most
            else:
                yield most
            self.perhaps_write()
            if self.chance(0.1):
                self.output(self.tile(self.shape(), random.choice(TYPES)))
            if carried:
                self.line(f"{carried} = ({carried} + {self.scalar()} + 1) % 4")
            if self.chance(0.06):
                self.line(f"if {self.condition()}: break")

    def accumulated(self, shape, _):
        dtype, total, depth = self.gemm_plan(shape)
        first = f"tile.full({shape}, 0, {total})"
        if self.chance(0.25):
            first = self.cast(self.tile(shape, total), total, -99, 99)
        self.line(f"{(acc := self.name('acc'))} = {first}")
        start = len(self.lines) - 1
        with self.loop_body() as outer:
            if self.chance(0.15):
                with self.loop_body() as inner:
                    text, magnitude = self.gemm_call(shape, dtype, depth, acc)
                    self.line(f"{acc} = {text}")
            else:
                inner, (text, magnitude) = 1, self.gemm_call(shape, dtype, depth, acc)
                self.line(f"{acc} = {text}")
        magnitude = magnitude * outer * inner + 99
        if total == "Float16" and magnitude > LIMITS[total][1]:  # Its sums would be rounded.
            self.lines[start] += f".to({(total := 'Float32')})"
        return self.let(acc, shape, total, -magnitude, magnitude)

    def variable(self, shape, dtype):
        made = Value(self.name("v"), shape, dtype, *self.small(dtype))
        self.assign(made, self.tile(shape, dtype))
        return made

    def assign(self, variable, x):
        self.line(f"{variable} = {self.cast(x, *variable[2:])}")

    def loop(self, shape, dtype):
        carried = self.variable(shape, dtype)
        with self.loop_body():
            old = self.cast(self.like(carried, carried.text), "Int32")
            new = self.cast(self.new(shape, dtype), "Int32", -999, 999)
            self.assign(carried, self.let(f"{old} * 2 + {new}", shape, "Int32", -1005, 1005))
        return self.like(carried, carried.text)

    def branch(self, shape, dtype):
        chosen = self.variable(shape, dtype)
        for heading in (f"if {self.condition()}:", "else:")[: self.random.randint(1, 2)]:
            with self.block(heading):
                self.assign(chosen, self.new(shape, dtype))
                self.perhaps_write()
        return self.like(chosen, chosen.text)
