"""Random loops with several wgmmas per iteration, as attention has.

Other programs seldom make them.
"""

from tests.fuzz.tile_programs import Program


class Chain(Program):
    def choose_machine(self):
        self.target, self.friendliness = "sm_90a", self.random.choice((0.95, 1, 1))
        self.threads = self.random.choice((128, 256, 256, 384))

    def write_outputs(self):
        random, dtype = self.random, self.random.choice(("Float16", "BFloat16"))
        rows = self.threads // 2 if self.chance(0.8) else 64
        depth, width, size = (random.choice((16, 32, 64)) for _ in range(3))
        left, shape = self.operand((rows, depth), dtype), (rows, size)
        accumulators = [self.name("acc") for _ in range(random.choice((1, 1, 2)))]
        for each in accumulators:
            self.line(f"{each} = {self.cast(self.tile(shape, 'Float32'), 'Float32', -9, 9)}")
        with self.loop_body():
            right = self.operand((depth, width), dtype)
            magnitude = left.magnitude * right.magnitude * depth
            scores = self.let(
                f"tile.gemm({left}, {right})", (rows, width), "Float32", -magnitude, magnitude
            )
            for each in accumulators:
                self.budget = random.choice((0, 0, 3))
                weights, values = self.between(scores, dtype), self.operand((width, size), dtype)
                if size == depth and self.chance(0.2):
                    values = self.like(right, f"{right}.T", (width, size))
                acc = random.choice(
                    (each, f"-{each}", f"{each} - {random.choice(accumulators)} * 0.0 + 1")
                )
                self.line(f"{each} = tile.gemm({weights}, {values}, {acc})")
        for each in accumulators:
            self.output(self.let(each, shape, "Float32", -(2**20), 2**20))

    def between(self, scores, dtype):
        """The left operand of a later GEMM."""
        if self.chance(0.15):
            return self.operand(scores.shape, dtype)
        x = self.like(scores, scores.text)
        if self.chance(0.4):
            with self.block(f"if {self.condition()}:"):
                self.line(f"{x} = -{x}")
        if self.chance(0.5):
            x = self.let(f"{x} - {x}.max(1, keepdims=True)", x.shape, x.dtype, 2 * x.low, 0)
        if self.chance(0.3):
            other = self.cast(self.tile(self.thinned(x.shape), x.dtype), x.dtype, -9, 9)
            x = self.let(f"{x} + {other}", x.shape, x.dtype, x.low - 9, x.high + 9)
        self.perhaps_write()
        return self.cast(x, dtype, -3, 6)
