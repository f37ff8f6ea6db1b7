"""Random tile kernels that also scan, sort, join, gather, count and draw random numbers."""

from math import gcd, prod

from cute.isa.target import Feature, named
from tests.fuzz.tile_model import LIMITS, item_bytes
from tests.fuzz.tile_programs import MAX_RANK, NUMBERS, Program

AFFINE = "lambda p, q: (p[0] * q[0] % 7, (p[1] * q[0] + q[1]) % 7)"
"""Composes maps ``h -> a h + b`` modulo 7, which is associative but not commutative."""
MAX_VALUES = 16
"""In each thread. The code of a scan or a sort grows with them."""


def _with(shape, axis, extent):
    return (*shape[:axis], extent, *shape[axis + 1 :])


class WithPrimitives(Program):
    def fits(self, shape):
        size = prod(shape)
        return super().fits(shape) and size // gcd(size, self.threads) <= MAX_VALUES

    def shape(self):
        for _ in range(20):
            shape = tuple(self._extent() for _ in range(self.random.choice((1, 2, 2, 2, 3))))
            if self.fits(shape):
                return shape
        return (self.threads,)

    def new(self, shape, dtype):
        if self.budget <= 1 or not shape or self.chance(0.55):
            return super().new(shape, dtype)
        self.budget -= 1
        makers = [self.scanned, self.combined, self.sorted, self.top, self.joined] * 2
        makers += [self.summed, self.taken, self.parted, self.counted, self.by_element, self.drawn]
        made = self.random.choice(makers)(shape, self.random.randrange(len(shape)), dtype)
        return self.cast(made or self.load(shape, dtype), dtype)

    def longer(self, shape, axis):
        return self.widened(lambda n: _with(shape, axis, max(n, shape[axis])))

    def maps(self, shape):
        types = self.random.choices(("Int32", "Int16", "Float32", "Int64"), k=2)
        a, b = (self.cast(self.tile(shape, each), each, 0, 6) for each in types)
        return f"({a}.to({b.dtype}), {b})", b.dtype

    def scanned(self, shape, axis, _):
        pair, dtype = self.maps(shape)
        text = f"tile.scan({AFFINE}, {pair}, {axis}, reverse={self.chance(0.4)})[1]"
        return self.let(text, shape, dtype, 0, 6)

    def combined(self, shape, axis, _):
        if whole := self.widened(lambda n: (*shape[:axis], n, *shape[axis:])):
            pair, dtype = self.maps(whole)
            return self.let(f"tile.reduce({AFFINE}, {pair}, {axis})[1]", shape, dtype, 0, 6)
        return None

    def summed(self, shape, axis, dtype):
        inner = self.number_type(dtype)
        x = self.cast(self.tile(shape, inner), inner, -4096, 4096)
        wide = inner if item_bytes(inner) >= 4 else "Int32" if "Int" in inner else "Float32"
        text, most = (
            f"tile.cumsum({x}, {axis}, reverse={self.chance(0.4)})",
            x.magnitude * shape[axis],
        )
        return self.let(text, shape, wide, -most, most)

    def can_sort(self, shape, axis):
        padded = _with(shape, axis, 1 << (shape[axis] - 1).bit_length())
        return self.fits(padded)

    def sorted(self, shape, axis, dtype):
        if not self.can_sort(shape, axis):
            return None
        x = self.tile(shape, dtype)
        call = f"sort({x}, {axis}, {self.chance(0.5)})"
        if self.chance(0.5):
            return self.like(x, f"tile.{call}")
        return self.let(f"tile.arg{call}", shape, "Int32", 0, shape[axis])

    def top(self, shape, axis, dtype):
        if not (whole := self.longer(shape, axis)) or not self.can_sort(whole, axis):
            return None
        x = self.tile(whole, dtype)
        text = f"tile.topk({x}, {shape[axis]}, {axis}, largest={self.chance(0.7)})"
        if self.chance(0.5):
            return self.like(x, f"{text}[0]", shape)
        return self.let(f"{text}[1]", shape, "Int32", 0, whole[axis])

    def joined(self, shape, axis, dtype):
        extent, function = shape[axis], "concatenate"
        cut = extent // 2 if self.is_friendly() else self.random.randrange(extent)
        shapes = [_with(shape, axis, each) for each in (cut, extent - cut) if each]
        if extent <= 4 and len(shape) > 1:
            shapes, function = [shape[:axis] + shape[axis + 1 :]] * extent, "stack"
        if not all(map(self.fits, shapes)):
            return None
        parts = [self.tile(each, dtype) for each in shapes]
        bounds = min(x.low for x in parts), max(x.high for x in parts)
        text = f"tile.{function}([{', '.join(map(str, parts))}], {axis})"
        return self.let(text, shape, dtype, *bounds)

    def parted(self, shape, axis, dtype):
        if self.chance(0.5) or not self.fits(whole := _with(shape, axis, 2 * shape[axis])):
            return self.like(x := self.tile(shape, dtype), f"tile.flip({x}, {axis})")
        x = self.tile(whole, dtype)
        return self.like(x, f"tile.split({x}, 2, {axis})[{self.random.randrange(2)}]", shape)

    def taken(self, shape, axis, dtype):
        if not (whole := self.widened(lambda n: _with(shape, axis, n))):
            return None
        x, indices = self.tile(whole, dtype), self.tile(shape, "Int32")
        text = f"tile.take_along_axis({x}, {indices}, {axis})"
        return self.let(text, shape, dtype, min(x.low, 0), max(x.high, 0))

    def counted(self, shape, *_):
        if len(shape) > 1 or not (whole := self.shape()):
            return None
        text = f"tile.histogram({self.tile(whole, 'Int32')}, {shape[0]}{self.mask(whole)})"
        return self.let(text, shape, "Int32", 0, LIMITS["Int16"][1])

    def by_element(self, shape, _, dtype):
        a = self.cast(self.tile(shape, "Int32"), "Int32", -999, 999)
        b = self.cast(
            self.tile(self.thinned(shape), inner := self.random.choice(NUMBERS)), inner, -9, 9
        )
        forms = [
            f"tile.elementwise(lambda a, b: (b, a - {self.scalar()} % 3), {a}, {b})[1]",
            f"tile.mul_hi({a}, 2**30 + 12345)",
            f"(tile.sigmoid({a}.to(cute.Float32) * 3 - 1) > 0.5).to(Int32)",
        ]
        mean = f"(tile.mean(tile.stack([{a}, {a} + 2]).to(cute.Float32), 0)).to(Int32)"
        forms += [mean] * (len(shape) < MAX_RANK)
        ptx = f'"sub.s32 {{$w0}}, 1, {{$r0}};", write_only_types=[Int32], read_only_args=[{a}]'
        has_ptx = named(self.target).has(Feature.PTX) and not self.is_pure
        forms += [f"tile.inline_ptx({ptx})"] * has_ptx
        return self.let(self.random.choice(forms), shape, "Int32", -1001, 1001)

    def drawn(self, shape, *_):
        arguments = f"{self.scalar()}, {self.cast(self.tile(shape, 'Int32'), 'Int32', 0)}"
        forms = f"tile.randint({arguments}) >> 22", f"tile.rand({arguments}) * 1024"
        return self.let(f"({self.random.choice(forms)}).to(Int32)", shape, "Int32", 0, 1023)
