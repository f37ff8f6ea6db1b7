"""Random tile kernels with 4-bit tiles, bounds, convolutions, every atomic, and every GEMM."""

from math import prod

from tests.fuzz.tile_programs import FP8, Program, listed

NIBBLES = ("Int4", "Uint4", "Float4E2M1FN")
ORDERS = ("", "", ", sem='acquire'", ", sem='release'", ", sem='acq_rel', scope='sys'")


def _with(shape, axis, extent):
    return (*shape[:axis], extent, *shape[axis + 1 :])


class WithFormats(Program):
    def new(self, shape, dtype):
        if self.budget <= 1 or not shape or self.chance(0.6):
            return super().new(shape, dtype)
        self.budget -= 1
        makers = [self.nibbles, self.regrouped, self.swapped]
        makers += {2: [self.gemm, self.patches], 3: [self.batched] * 3}.get(len(shape), [])
        makers += [self.accumulated] * 3 * (len(shape) == 2 and self.iterations < 8)
        return self.cast(self.random.choice(makers)(shape, dtype) or self.load(shape, dtype), dtype)

    def unsigned(self, shape, dtype, low, high):
        """A tile with any values between the bounds, which is often loaded as it is."""
        if self.chance(0.2):
            x = self.cast(self.tile(shape, "Int32"), "Int32", -999, 999)
            text = f"({x} * 37 % {high - low + 1} + {low}).to({dtype})"
            return self.let(text, shape, dtype, low, high)
        at = [f"{self.scalar()} % 2 * {each}" for each in shape]
        source = self.argument(dtype, [2 * each for each in shape], low, high)
        return self.let(f"tile.load({source}, {listed(at)}, {shape})", shape, dtype, low, high)

    def nibbles(self, shape, _):
        axis, kind = self.random.randrange(len(shape)), self.random.choice(NIBBLES)
        if shape[axis] % 2:
            return None
        if self.chance(0.3):
            text = f"{self.cast(self.tile(shape, 'Int32'), 'Int32', 0, 4)}.to(cute.{kind})"
        else:
            data = self.unsigned(_with(shape, axis, shape[axis] // 2), "Uint8", 0, 255)
            text = f"{data}.bitcast(cute.{kind}, {axis})"
        wide = self.random.choice(("Float16", "BFloat16", "Float32"))
        return self.let(f"({text}.to(cute.{wide}) * 2).to({wide})", shape, wide, -16, 30)

    def regrouped(self, shape, _):
        axis = self.random.randrange(len(shape))
        if shape[axis] % 2 == 0 and self.chance(0.5):
            x = self.unsigned(_with(shape, axis, shape[axis] // 2), "Uint16", 0, 65535)
            return self.let(f"{x}.bitcast(cute.Uint8, {axis})", shape, "Uint8", 0, 255)
        if not self.fits(whole := _with(shape, axis, 2 * shape[axis])):
            return None
        x = self.unsigned(whole, "Uint8", 0, 255)
        return self.let(f"{x}.bitcast(cute.Uint16, {axis})", shape, "Uint16", 0, 65535)

    def swapped(self, shape, _):
        """The old values of an atomic on an array of the block's own, which is checked too."""
        function = self.random.choice(("cas", "exch", "and", "or", "xor", "add", "max", "min"))
        types = ("Int16", "Int32", "Int64")
        types += ("Float16", "BFloat16", "Float32") * (function in ("exch", "add", "max", "min"))
        dtype = self.random.choice(types)
        given = [self.unsigned(shape, dtype, 0, 3) for _ in range(1 + (function == "cas"))]
        target = self.argument(dtype, (prod(self.grid), *shape), 0, 3)
        at, options = listed(["block", *[0] * len(shape)]), self.random.choice(ORDERS)
        operands = ", ".join(map(str, given))
        text = f"tile.atomic_{function}({target}, {operands}, {at}{self.mask(shape)}{options})"
        if function == "add" and self.indent > 1:
            return None  # The sums would grow with each iteration.
        return self.let(text, shape, dtype, 0, 3)

    def end(self, extents):
        ends = (
            f"{self.random.randint(0, extent)} + {self.scalar()}" if self.chance(0.5) else None
            for extent in extents
        )
        return f", end={listed(list(ends))}"

    def read(self, source, at, spans, shape):
        if not shape or source.text[0] != "t" or self.chance(0.7):
            return super().read(source, at, spans, shape)
        text = f"tile.load({source}, {listed(at)}, {listed(spans)}{self.end(source.shape)})"
        return self.let(text, shape, source.dtype, min(source.low, 0), source.high)

    def output(self, x):
        if not x.shape or self.chance(0.7):
            return super().output(x)
        target = self.argument(x.dtype, (prod(self.grid), *x.shape), *self.small(x.dtype))
        at = listed(["block", *[0] * len(x.shape)])
        spans = (None, *x.shape)
        return self.line(f"tile.store({target}, {x}, {at}, {spans}{self.end(target.shape)})")

    def patches(self, shape, dtype):
        random, count = self.random, self.random.choice((1, 2, 2, 3))
        bounds = {"filter": (1, 3), "stride": (1, 2), "padding": (0, 2), "dilation": (1, 2)}
        window = {x: tuple(random.randint(*bounds[x]) for _ in range(count)) for x in bounds}
        extents = 3, *(random.randint(5, 7) for _ in range(count)), self.ragged(*[shape[1]] * 2)
        images = self.argument(dtype, extents, *self.small(dtype))
        at = f"{self.scalar()} * {shape[0]}", f"{self.scalar()} % {prod(window['filter'])}", 0
        text = f"tile.im2col({images}, {listed(at)}, {shape}, **{window})"
        return self.let(text, shape, dtype, min(images.low, 0), images.high)

    def operand(self, shape, dtype):
        return (self.patches if self.chance(0.15) else super().operand)(shape, dtype)

    def batched(self, shape, _):
        (batch, m, n), depth = shape, self.random.choice((8, 16, 32))
        shapes = (batch, m, depth), (*self.random.choice(((), (1,), (batch,))), depth, n)
        if batch > 4 or not all(map(self.fits, shapes)):
            return None
        a, b = (self.cast(self.tile(each, "Float16"), "Float16", -3, 6) for each in shapes)
        return self.let(f"tile.gemm({a}, {b})", shape, "Float32", -36 * depth, 36 * depth)

    def gemm_plan(self, shape):
        depth = self.random.choice((32, 64, 128))
        if self.chance(0.2) or not (self.fits((shape[0], depth)) and self.fits((depth, shape[1]))):
            return super().gemm_plan(shape)
        return self.random.choice(("BFloat16", "BFloat16", *FP8)), "Float32", depth

    def gemm_call(self, shape, dtype, depth, acc):
        if dtype not in ("BFloat16", *FP8) or depth % 32:
            return super().gemm_call(shape, dtype, depth, acc)
        (m, n), random = shape, self.random
        b = self.operand((depth, n), dtype)
        if self.chance(0.35):
            a, words = self.operand((m, depth // 2), dtype), (m, depth // 16)
            # In `base` and in `base + step`, each nibble has two increasing positions.
            base, step = random.choice(((0x4444, 0x4444), (0xCCCC, 0x2222), (0x4D9E, 0x4040)))
            bits = self.unsigned(words, "Uint16", 0, 1)
            option = f"metadata=({bits}.to(Int32) * {step} + {base}).to(Uint16)"
            return f"tile.gemm({a}, {b}, {acc}, {option})", a.magnitude * b.magnitude * depth
        a, is_packed = self.operand((m, depth), dtype), self.chance(0.4)
        if is_packed:
            a = f"{self.unsigned((m, depth // 2), 'Uint8', 0, 255)}.bitcast(cute.Float4E2M1FN)"
        block, is_power, options = random.choice((16, 32, 32, depth)), self.chance(0.6), ""
        sides = random.choice(("a", "ab") if is_packed else ("a", "b", "ab"))
        for side, extent in ((side, m if side == "a" else n) for side in sides):
            thin = (extent if self.is_friendly() else 1, depth // block)
            if is_power:
                factors = f"{self.unsigned(thin, 'Uint8', 128, 129)}.bitcast(cute.Float8E8M0FNU)"
            else:
                factors = f"({self.unsigned(thin, 'Float32', 1, 2)} * 2)"
            options += f", scale_{side}={factors}{'.T' * (side == 'b')}"
        return f"tile.gemm({a}, {b}, {acc}{options})", 16 * 6 * b.magnitude * depth
