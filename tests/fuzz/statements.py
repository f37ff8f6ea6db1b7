"""Random programs that end, read only what is set, and keep each variable's type."""

from itertools import count
from random import Random

from tests.fuzz.expressions import FLOATS, INTEGERS, Expressions, Scope, named

MAX_DEPTH = 4

STATES = {
    "itertools.count(2)": "next({0})",
    "itertools.cycle([3, 1, 4])": "next({0})",
    "iter(range(1, 10**6, 3))": "next({0}, 0)",
    "(k * k % 7 for k in itertools.count())": "next({0})",
    "np.zeros(2, np.int32)": "incremented({0})",
    "bytearray(2)": "incremented({0})",
    "random.Random(1)": "{0}.randrange(9)",
    "thread_local()": "counted({0})",
}
"""How to make an object with state, and an expression that changes it and gives an int."""


def indented(lines):
    return [f"    {line}" for line in lines or ["pass"]]


class Program(Expressions):
    """Each method that makes a statement gives its lines, or None if it does not fit here."""

    def __init__(self, seed, *, on_host=False):
        super().__init__(Random(seed))
        self.on_host = on_host
        self.numbers, self.budget = count(), self.random.randint(5, 14)

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def source(self, name):
        """A function of a log and of two rows of inputs, which logs all that it computes."""
        scope, lines = Scope(returns=self.pick(self.palette)), []
        for index, kind in enumerate(self.palette[:4]):
            variable = self.name("v")
            lines.append(f"{variable} = {kind}({'reals' if kind in FLOATS else 'wholes'}[{index}])")
            scope.add(variable, kind)
        while self.budget > 0:
            lines += self.statement(scope)
        lines += [self.noted(place, kind) for place, kind in scope.readable.items()]
        lines.append(f"return {self.value(scope, scope.returns, 0)}")
        function = ["@jit", f"def {name}(log, wholes, reals):", *indented(lines)]
        return "\n".join(function) + "\n"

    def statement(self, scope):
        self.budget -= 1
        weights = {self.assignment: 5, self.augmented: 7, self.note: 2, self.action: 6}
        weights |= {
            self.new_variable: 2,
            self.new_object: 4 if scope.actions else 8,
            self.swap: 1,
            self.exit: 4,
        }
        if scope.depth < MAX_DEPTH and self.budget > 0:
            weights |= {self.branch: 6, self.for_loop: 6, self.while_loop: 3}
            weights |= {self.closure: 1.5, self.match: 1, self.guarded: 0.7, self.search: 1.5}
            weights |= {self.stateful_loop: 1.5, self.delay_line: 0.2, self.large_sum: 0.7}
        while (lines := self.weighted(weights)(scope)) is None:
            pass
        return lines

    def block(self, scope):
        return [line for _ in range(self.pick([1, 1, 2, 3])) for line in self.statement(scope)]

    def jump(self, scope):
        jumps = [f"return {self.value(scope, scope.returns)}"]
        return self.pick(jumps + ["break", "break", "continue", "continue"] * scope.in_loop)

    def exit(self, scope):
        if not scope.in_loop and self.chance(0.7):
            return None
        return [f"if {self.condition(scope)}:", *indented([self.jump(scope)])]

    def note(self, scope):
        kind = self.any_type()
        return [self.noted(self.value(scope, kind), kind)]

    def assignment(self, scope):
        place, kind = self.pick(list(scope.writable.items()))
        return [f"{place} = {self.value(scope, kind)}"]

    def augmented(self, scope):
        place, kind = self.pick(list(scope.writable.items()))
        if kind == "int":
            return [f"{place} {self.pick('+-')}= {self.value(scope, kind)} % 4"]
        symbols = "&|^" if kind == "bool" else self.operators(kind)
        if place not in scope.readable:
            return [f"{place} += {self.value(scope, kind)}"]
        operand = self.value(scope, kind) if self.chance(0.8) else self.literal(kind)
        symbol = self.pick(symbols)
        second_use = [self.noted(place, kind)] * (symbol == "*" and kind in FLOATS)
        return [f"{place} {symbol}= {operand}", *second_use]

    def swap(self, scope):
        kind = self.any_type()
        places = [place for place in named(scope.writable, kind) if place in scope.readable]
        if len(places) < 2:
            return None
        first, second = self.random.sample(places, 2)
        return [f"{first}, {second} = {second}, {first}"]

    def action(self, scope):
        if not scope.actions:
            return None
        text, kind = self.pick(list(scope.actions.items()))
        return [text.format(*(self.value(scope, kind) for _ in range(text.count("{}"))))]

    def new_variable(self, scope):
        name, kind = self.name("v"), self.any_type()
        if kind in ("int", "bool") or self.chance(0.5):
            line = f"{name} = {self.value(scope, kind)}"
            scope.add(name, kind)
            return [line]
        # A Python 0 takes the type of what is added to it, but in Python only on some paths.
        scope.writable[name] = scope.readable[f"{kind}({name})"] = kind
        return [f"{name} = 0"]

    def new_object(self, scope):
        name, alias, kind = self.name("o"), self.name("o"), self.pick([*self.palette, "int"])
        first, second = self.value(scope, kind, 1), self.value(scope, kind, 0)
        form = self.pick(["list", "dict", "Point", "tuple", "Frozen", "Span", "Account"])
        makers = {"list": "[{}, {}]", "tuple": "({}, {})", "dict": "dict(x={}, y=[{}])"}
        maker = makers.get(form, form + "({}, {})")
        parts = {"list": ["[0]", "[1]"], "tuple": ["[0]", "[1]"], "dict": ["['x']", "['y'][0]"]}
        first_part, second_part = parts.get(form, [".x", ".y"])
        lines = [f"{name} = {maker.format(first, second)}"]
        if form in ("tuple", "Frozen", "Span"):
            scope.readable |= {name + first_part: kind, name + second_part: kind}
            scope.actions[f"{name} = {maker}"] = kind
        elif self.chance(0.4):
            scope.add(name + first_part, kind)
            scope.add(name + second_part, kind)
            scope.actions[f"{name} = {maker}"] = kind
        else:
            lines.append(f"{alias} = {name}")
            for place in (name + first_part, alias + first_part, alias + second_part):
                scope.add(place, kind)
        if form == "list":
            scope.actions[f"{name}.reverse()"] = kind
        if form in ("list", "tuple", "Span"):
            scope.sequences[name] = kind
        if form == "Frozen":
            scope.actions[f"{name} = replace({name}, y={{}})"] = kind
        if form == "Account":
            scope.callables[f"{name}.offer"] = scope.actions[f"{name}.push({{}})"] = kind
            scope.readable |= {f"{name}.larger": kind, f"{name}.refusals": "int"}
        return lines

    def arms(self, scope, headers):
        """The blocks of an `if` or a `match`. If one must run, they may all set a new variable."""
        is_complete = headers[-1][0] in ("else:", "case _:")
        fresh = (self.name("v"), self.any_type()) if is_complete and self.chance(0.6) else None
        lines, stays = [], self.random.randrange(len(headers) + (not is_complete))
        for index, (header, captured) in enumerate(headers):
            inner = scope.inner()
            inner.readable |= captured
            body = self.block(inner)
            if index != stays and self.chance(0.25):
                body.append(self.jump(inner))
            elif fresh:
                body.append(f"{fresh[0]} = {self.value(inner, fresh[1])}")
            lines += [header, *indented(body)]
        if fresh:
            scope.add(*fresh)
        return lines

    def branch(self, scope):
        words = ["if", *["elif"] * self.pick([0, 0, 0, 1, 2])]
        headers = [f"{word} {self.condition(scope)}:" for word in words]
        return self.arms(scope, [(each, {}) for each in headers + ["else:"] * self.chance(0.6)])

    def match(self, scope):
        kind, name = self.pick([k for k in self.palette if k in INTEGERS]), self.name("c")
        inner = scope.inner()
        inner.readable[name] = kind
        subject, guard = f"{self.value(scope, kind)} % 4", self.condition(inner)
        patterns = ["0", "1 | 3", f"(2 | 1) as {name}", f"{name} if {guard}"]
        if self.chance(0.4):
            subject += f", {self.value(scope, kind)} % 2"
            patterns = ["(1, 1)", "(0, _) | (_, 0)", f"[{name}, 1] if {guard}", "(_, _, 1)"]
        headers = [
            (f"case {pattern}:", {name: kind} if name in pattern else {})
            for pattern in self.random.sample(patterns, 2) + ["_"] * self.chance(0.6)
        ]
        return [f"match {subject}:", *indented(self.arms(scope, headers))]

    def otherwise(self, scope):
        if self.chance(0.75):
            return []
        inner = scope.inner()
        body = self.block(inner)
        return ["else:", *indented(body + [self.jump(inner)] * self.chance(0.2))]

    def for_loop(self, scope):
        inner, name, kind = scope.inner(in_loop=True), self.name("i"), "int"
        if scope.sequences and self.chance(0.4):
            items, kind = self.pick(list(scope.sequences.items()))
        elif self.chance(0.15):
            items = self.pick(["(3, -1)", "range_constexpr(2)", "reversed(range(2))"])
        else:
            items = self.range(scope)
        if (used := named(scope.writable, kind)) and kind == "int" and self.chance(0.3):
            name = self.pick(used)
        inner.add(name, kind)
        return [f"for {name} in {items}:", *indented(self.block(inner)), *self.otherwise(scope)]

    def while_loop(self, scope):
        index, inner = self.name("w"), scope.inner(in_loop=True)
        limit = self.pick(["2", "3", f"Int32({self.bound(scope)})"])
        start, step = f"{index} = 0", [f"{index} += 1"]
        scope.readable[index] = inner.readable[index] = "int"
        match self.pick(["and", "True", "walrus"]):
            case "and":
                test = f"{index} < {limit}" + f" and {self.condition(scope)}" * self.chance(0.6)
            case "walrus":
                test, step = f"({index} := {index} + 1) < {limit}", []
            case _:
                leave = self.pick(["break", "break", f"return {self.value(scope, scope.returns)}"])
                test, step = "True", [*step, f"if {index} > {limit}:", f"    {leave}"]
        body = indented(step + self.block(inner))
        return [start, f"while {test}:", *body, *self.otherwise(scope)]

    def stateful_loop(self, scope):
        """A loop that changes an iterator, a buffer or the like, as later statements may too."""
        name, (maker, step) = self.name("s"), self.pick(list(STATES.items()))
        step = self.noted(step.format(name), "int")
        if self.chance(0.3):
            scope.actions[step] = "int"
        items = f"range({self.random.randint(1, 3)})" if self.chance(0.9) else self.range(scope)
        body = [step, *self.block(scope.inner(in_loop=True))]
        return [f"{name} = {maker}", f"for {self.name('i')} in {items}:", *indented(body), step]

    def delay_line(self, scope):
        name, index, length = self.name("d"), self.name("i"), self.random.randint(2, 24)
        shift = self.pick(["{0} = [{1}, *{0}[:-1]]", "{0}.insert(0, {1}), {0}.pop()"])
        scope.readable[f"{name}[-1]"] = "int"
        loop = f"for {index} in range({length} - 1 + Int32(wholes[0] % 3)):"
        return [f"{name} = [0] * {length}", loop, *indented([shift.format(name, index)])]

    def large_sum(self, scope):
        """A Python int that outgrows 32 bits, as only one in host code may."""
        if not self.on_host:
            return None
        total, index = self.name("t"), self.name("i")
        step = self.pick(["{0} += ({1} + 3) * 2**30", "{0} = {0} * 127 - {1}", "{0} <<= 7"])
        loop = f"for {index} in range(wholes[1] % 6):"
        body = indented([step.format(total, index)])
        return [f"{total} = {2**20}", loop, *body, self.noted(total, "int")]

    def search(self, scope):
        """A loop that sets a new variable on each way out."""
        name, kind, inner = self.name("v"), self.any_type(), scope.inner()
        found, index = f"{name} = {self.value(scope, kind)}", self.name("i")
        inner.in_loop = self.chance(0.5)
        before, test = self.block(inner), self.condition(inner)
        if not inner.in_loop:  # No other `break` may leave it unset.
            items = self.range(scope) if self.chance(0.6) else "(1, 2, 3)"
            body = [*before, f"if {test}:", *indented([found, "break"])]
            missing = ["else:", f"    {name} = {self.value(scope, kind)}"]
            lines = [f"for {index} in {items}:", *indented(body), *missing]
        else:
            leave = [f"if {index} > 3:", "    break"]
            body = [f"{index} += 1", found, *leave, *before, f"if {test}:", "    break"]
            lines = [f"{index} = 0", "while True:", *indented(body)]
        scope.add(name, kind)
        return lines

    def closure(self, scope):
        name, parameter, kind = self.name("f"), self.name("p"), self.any_type()
        inner = scope.inner(returns=kind, in_loop=False)
        rebound = (action.partition(" = ")[0] for action in scope.actions)
        shared = [each for each in (*scope.writable, *rebound) if each.isidentifier()]
        inner.add(parameter, kind)
        body = [f"nonlocal {', '.join(shared)}", *self.block(inner)]
        body.append(f"return {self.value(inner, kind)}")
        scope.callables[name] = scope.actions[self.noted(f"{name}({{}})", kind)] = kind
        return [f"def {name}({parameter}):", *indented(body)]

    def guarded(self, scope):
        body = indented(self.block(scope.inner()))
        if self.chance(0.5):
            return [self.pick(["with log:", "with log as entered:"]), *body]
        return ["try:", *body, "finally:", *indented(self.block(scope.inner(in_loop=False)))]
