"""Random expressions of a given type, as source text.

A type is the name of an element type, "int" for a small Python int, or "bool". Operands of
different types meet without a cast wherever NumPy promotes them as cute does. Where the manual
states another rule, `implicitly(T, x)` casts in the reference alone.

Every product of floats has at least two uses. So none may be fused into an FMA, which NumPy lacks.
"""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

INTEGERS = ["Int8", "Uint8", "Int16", "Uint16", "Int32", "Uint32", "Int64", "Uint64"]
FLOATS = ["Float16", "Float32", "Float64"]
TYPES = INTEGERS + FLOATS
COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]


@dataclass
class Scope:
    """What a piece of a program can name. Each dict gives the type of a piece of source."""

    readable: dict[str, str] = field(default_factory=dict)
    writable: dict[str, str] = field(default_factory=dict)
    callables: dict[str, str] = field(default_factory=dict)
    """Each takes one value of its type, and returns one."""
    actions: dict[str, str] = field(default_factory=dict)
    """Statements with a ``{}`` for each value of the type."""
    sequences: dict[str, str] = field(default_factory=dict)
    returns: str = "Int32"
    in_loop: bool = False
    depth: int = 0

    def inner(self, **changes):
        copies = {name: dict(each) for name, each in vars(self).items() if type(each) is dict}
        return replace(self, **{**copies, "depth": self.depth + 1, **changes})

    def add(self, place, kind):
        self.readable[place] = self.writable[place] = kind


def named(places, kind):
    return [place for place, each in places.items() if each == kind]


@cache
def pairs_that_promote_to(kind):
    def agrees(a, b):
        is_ours = kind in INTEGERS or kind in (a, b)
        return is_ours and np.promote_types(a.lower(), b.lower()) == kind.lower()

    return [(a, b) for a in TYPES for b in TYPES if a != b and agrees(a, b)]


class Expressions:
    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.palette = ["Int32", *random.sample(INTEGERS, 2), self.pick(FLOATS), self.pick(TYPES)]

    def chance(self, probability):
        return self.random.random() < probability

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def any_type(self):
        return self.pick([*self.palette, "int", "bool"])

    def literal(self, kind):
        if kind == "bool":
            return self.pick(["True", "False"])
        if kind in FLOATS:
            return self.pick(["0.0", "(-0.0)", "0.1", "1.5", "(-2.25)", "3", "(-7)", "1e3", "1e-3"])
        choices = [0, 1, 2, 3, 4, 5, 7, 8, 16, -1, -2, -3, -8]
        if kind != "int":
            limits = np.iinfo(kind.lower())
            choices += [100, limits.min, limits.max, limits.max // 2 + 1]
            choices = [each for each in choices if each >= limits.min]
        number = self.pick(choices)
        return f"({number})" if number < 0 else str(number)

    def leaf(self, scope, kind):
        if (places := named(scope.readable, kind)) and self.chance(0.85):
            return self.pick(places)
        if kind == "int" or (kind == "bool" and self.chance(0.1)):
            return self.literal(kind)
        if kind == "bool":
            return self.comparison(scope, 0)
        if self.chance(0.4):
            return f"{kind}({self.literal(kind)})"
        return f"{kind}({self.pick(list(scope.readable))})"

    def value(self, scope, kind, depth=None):
        depth = self.pick([0, 1, 1, 2]) if depth is None else depth
        if depth <= 0:
            return self.leaf(scope, kind)

        def same():
            return self.value(scope, kind, depth - 1)

        form = self.weighted({"own": 12, "choice": 2, "logic": 2, "noted": 1, "call": 3})
        if form == "choice":
            return f"({same()} if {self.condition(scope, depth - 1)} else {same()})"
        if form == "logic":
            return f"({same()} {self.pick(['and', 'or'])} {same()})"
        if form == "noted":
            return self.noted(same(), kind)
        if form == "call" and (functions := named(scope.callables, kind)):
            return f"{self.pick(functions)}({same()})"
        if kind in ("bool", "int"):
            return (self.truth if kind == "bool" else self.small)(scope, depth - 1)
        return self.number(scope, kind, depth - 1)

    @staticmethod
    def noted(source, kind):
        return f"log.{'real' if kind in FLOATS else 'whole'}({source})"

    def condition(self, scope, depth=None):
        """Anything that has a truth value."""
        if self.chance(0.15):
            return self.value(scope, self.any_type(), depth)
        return self.truth(scope, self.pick([0, 0, 1]) if depth is None else depth)

    def operands(self, scope, kind, depth):
        """Two operands that are computed in `kind`."""
        left, right = self.value(scope, kind, depth), self.value(scope, kind, depth)
        form = self.weighted({"same": 4, "literal": 4, "mixed": 3, "weak": 1, "documented": 1})
        if form == "literal":
            right = self.literal(kind)
        elif form == "mixed" and (pairs := pairs_that_promote_to(kind)):
            left, right = (self.value(scope, each, depth) for each in self.pick(pairs))
        elif form == "weak":
            weak = self.pick(["bool", "int"]) if kind in ("Int32", "Int64", *FLOATS) else "bool"
            right = self.value(scope, weak, depth)
        elif form == "documented" and kind in FLOATS:
            right = f"implicitly({kind}, {self.value(scope, self.pick(INTEGERS), depth)})"
        return (left, right) if self.chance(0.7) else (right, left)

    def operators(self, kind):
        if kind in FLOATS:
            return ["+", "-", "+", "-", "/", "//", "%", "*", "*"]
        return ["+", "-", "*", "+", "-", "*", "&", "|", "^", "<<", ">>"]

    def number(self, scope, kind, depth):
        def same():
            return self.value(scope, kind, depth)

        weights = {"binary": 12, "cast": 3, "unary": 2, "extreme": 2, "divide": 3, "sum": 1}
        weights |= {"rounded": 0.5, "reused": 2 * (kind in FLOATS), "untyped": 3 * (kind in FLOATS)}
        match self.weighted(weights):
            case "reused":
                return f"compensated({same()} * {same()}, {same()})"
            case "untyped" if kind == "Float16":
                return f"{kind}({self.untyped_float(scope, depth)})"
            case "untyped":
                return f"({same()} {self.pick('+-/')} {self.untyped_float(scope, depth)})"
            case "cast":
                return f"{kind}({self.value(scope, self.pick([*TYPES, 'int', 'bool']), depth)})"
            case "unary" if kind in FLOATS:
                return f"{self.pick(['abs', '-', '+'])}({same()})".join("()")
            case "unary":
                return self.pick(["abs({})", "(-{})", "(~{})", "({} ** 3)"]).format(same())
            case "extreme":
                items = ", ".join(same() for _ in range(self.pick([2, 2, 3])))
                return f"{self.pick(['min', 'max'])}({self.pick(['{}', '[{}]']).format(items)})"
            case "divide" if kind in INTEGERS:
                left, symbol, divisor = same(), self.pick(["//", "%"]), self.leaf(scope, kind)
                if self.chance(0.3):
                    return f"({left} {symbol} {divisor} if {divisor} else {same()})"
                divisor = self.pick([same(), self.literal(kind), self.literal(kind)])
                return f"({left} {symbol} ({divisor} or 3))"
            case "divide" if kind != "Float16":
                whole = self.pick(INTEGERS[6:] if kind == "Float64" else INTEGERS[:6])
                top, bottom = (self.value(scope, whole, depth) for _ in range(2))
                return f"{kind}(implicitly(Float64, {top}) / implicitly(Float64, {bottom}))"
            case "sum":
                return f"sum({self.generator(scope, kind, depth)}, {same()})"
            case "rounded":
                rounding = self.pick(["round", "math.floor", "math.ceil", "math.trunc"])
                dtype = "Float64" if rounding == "math.trunc" else self.pick(FLOATS)  # As in NumPy.
                real = f"{dtype}({self.value(scope, 'Int8', depth)}) / 4"
                return f"{kind}({rounding}({real}))"
        left, right = self.operands(scope, kind, depth)
        symbol = self.pick(self.operators(kind))
        result = f"({left} {symbol} {right})"
        return self.noted(result, kind) if symbol == "*" and kind in FLOATS else result

    def untyped_float(self, scope, depth):
        """What Python computes as a double, from its own ints and floats alone."""
        whole, real = self.value(scope, "int", depth), self.pick(["0.1", "1e-50", "1e40", "(-0.7)"])
        return self.pick(
            [
                f"log.real({whole} * {real})",
                f"({whole} + {real})",
                f"({self.pick(['1', '0.1'])} / ({whole} or 3))",
                f"({real} if {self.condition(scope, 0)} else 0.3)",
            ]
        )

    def small(self, scope, depth):
        """It stays far inside an `Int32`, which it becomes if a branch or a loop changes it."""
        left, right = self.value(scope, "int", depth), self.value(scope, "int", depth)
        forms = ["(({} + {}) % 19)", "({} % 9 - {} % 5)", "({} * {} % 23 - 7)", "min({}, {})"]
        return self.pick([*forms, "({} // ({} or -2))", "({} % ({} or 5))"]).format(left, right)

    def comparison(self, scope, depth):
        kind = self.pick([*self.palette, "int"])
        if kind == "int":
            left, right = self.value(scope, kind, depth), self.value(scope, kind, depth)
        else:
            left, right = self.operands(scope, kind, depth)
        return f"({left} {self.pick(COMPARISONS)} {right})"

    def truth(self, scope, depth):
        # Python compares the items of containers by identity first, which shows only for a NaN.
        whole = self.pick([each for each in (*self.palette, "int") if each not in FLOATS])

        def values(kind, count):
            return [self.value(scope, kind, depth) for _ in range(count)]

        weights = {"compare": 10, "chain": 2, "not": 1, "logic": 3, "bits": 1, "in": 1, "tuple": 1}
        match self.weighted(weights | {"any": 0.7, "parity": 3}):
            case "chain":
                first, *rest = values(self.pick(self.palette), self.pick([3, 3, 4]))
                return f"({first}{''.join(f' {self.pick(COMPARISONS)} {x}' for x in rest)})"
            case "not":
                return f"(not {self.condition(scope, depth)})"
            case "logic":
                first, second = values("bool", 2)
                second = self.noted(second, "bool") if self.chance(0.5) else second
                return f"({first} {self.pick(['and', 'or'])} {second})"
            case "bits":
                return f" {self.pick('&|^')} ".join(values("bool", 2)).join("()")
            case "in":
                item, other = values(whole, 2)
                among = [f"(1, {other}, 4)", f"[{other}]", "{0, 2, 3}", "range(7, -3, -3)", "()"]
                return f"({item} {self.pick(['in', 'not in'])} {self.pick(among)})"
            case "tuple":
                left, right = (", ".join(values(whole, self.pick([1, 2, 2]))) for _ in range(2))
                return f"(({left},) {self.pick(COMPARISONS)} ({right},))"
            case "any":
                return f"{self.pick(['any', 'all'])}{self.generator(scope, 'bool', 1)}"
            case "parity":
                return f"({values(whole, 1)[0]} % {self.pick('234')} == {self.pick('01')})"
        return self.comparison(scope, depth)

    def bound(self, scope):
        """A small integer, of any type that `range` takes."""
        form = self.weighted({"literal": 3, "int": 1, "typed": 4})
        if form == "literal":
            return str(self.random.randint(-3, 5))
        kind = "int" if form == "int" else self.pick([k for k in self.palette if k in INTEGERS])
        offset = "" if kind.startswith("U") else self.pick(["", " - 2"])
        return f"{self.value(scope, kind, self.pick([0, 0, 1]))} % {self.pick('456')}{offset}"

    def range(self, scope):
        bounds = [self.bound(scope) for _ in range(self.pick([1, 1, 2, 3, 3]))]
        if len(bounds) == 3:
            bounds[2] = self.pick(["-1", "-2", "2", "3", f"({bounds[2]}) or 2"])
        return f"range({', '.join(bounds)})"

    def generator(self, scope, kind, depth):
        inner, name = scope.inner(), f"k{scope.depth}"
        inner.readable[name] = "int"
        items = self.range(scope) if self.chance(0.6) else "(2, -1, 5)"
        wanted = f" if {self.condition(inner, 0)}" * self.chance(0.4)
        return f"({self.value(inner, kind, depth)} for {name} in {items}{wanted})"
