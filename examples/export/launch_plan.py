"""Works out a call's launches from a manifest. It is plain Python, to port to any language."""

import operator


def _divide(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "div": _divide,
    "rem": lambda a, b: a - b * _divide(a, b),
    "shl": lambda a, b: a << b % 64,
    "shr": lambda a, b: a >> b % 64,
    "select": lambda condition, a, b: a if condition else b,
}


def wrap(number, bits):
    return number & 1 if bits == 1 else (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def plan(architecture, arguments):
    """The launches, with numbers for operands.

    An argument is a dict: of "data", "shape" and "strides" for a tensor, or of "value".
    """
    if "beyond" in architecture:
        raise ValueError(f"the manifest cannot describe this function: {architecture['beyond']}")
    results = []

    def value(operand):
        if isinstance(operand, list):
            return [value(each) for each in operand]
        if isinstance(operand, dict):
            return {key: x if key == "kernel" else value(x) for key, x in operand.items()}
        if not isinstance(operand, str):
            return operand
        if operand.startswith("%"):
            return results[int(operand[1:])]
        position, part, *mode = operand.split(".")
        found = arguments[int(position)][part]
        return found[int(mode[0])] if mode else found

    for name, bits, *operands in architecture["steps"]:
        if name == "unsigned":
            results.append(value(operands[0]) % (1 << bits))
        else:
            results.append(wrap(OPERATIONS[name](*value(operands)), bits))
    for check in architecture["checks"]:
        if value(check["when"]) and not value(check["holds"]):
            raise ValueError(check["message"])
    return [value(launch) for launch in architecture["launches"] if value(launch["when"])]
