"""From the arguments of a Python call to the native function's, by a manifest's "parameters"."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from inspect import Parameter, Signature
from typing import Any

from cute.core.layout import Layout
from cute.core.numeric import Numeric
from cute.errors import ArgumentError
from cute.runtime.signatures import Mismatch, Signatures

_UNSTORED_DEFAULT = object()
"""Stands for a default value that a manifest cannot store."""
_PLAIN = (type(None), bool, int, float, str, bytes)


def canonical_text(value: Any) -> str | None:
    """A canonical text for a compile-time value, the same in every process; None if it has none."""
    kind = type(value)
    if kind in _PLAIN:
        return repr(value)
    if isinstance(value, Numeric | Layout):
        return f"{kind.__name__}({getattr(value, 'value', value)})"
    if isinstance(value, Enum | type):
        return (
            f"{kind.__qualname__}.{value.name}" if isinstance(value, Enum) else value.__qualname__
        )
    if isinstance(value, tuple | list):
        opening, members = "" if kind in (tuple, list) else kind.__qualname__, list(value)
    elif is_dataclass(value):
        opening, members = kind.__qualname__, [getattr(value, each.name) for each in fields(value)]
    else:
        return None
    texts = list(map(canonical_text, members))
    return None if None in texts else f"{opening}({''.join(f'{text},' for text in texts)})"


def literal_of(value: Any) -> str | None:
    """Text from which `from_literal` makes `value` again; None if there is none."""
    try:
        text = canonical_text(value.value if isinstance(value, Numeric) else value)
        return text if text and canonical_text(from_literal(text)) == text else None
    except (SyntaxError, ValueError):
        return None


def from_literal(text: str) -> Any:
    return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(text)


def _members_of(value: Any, form: dict[str, Any]) -> dict[str, Any] | None:
    if "fields" in form:
        if not is_dataclass(value):
            return None
        declared = {each.name: getattr(value, each.name) for each in fields(value)}
        members: Any = (declared | getattr(value, "__dict__", {})).items()
    elif isinstance(value, tuple | list | dict):
        members = value.items() if isinstance(value, dict) else enumerate(value)
    else:
        return None
    return {str(canonical_text(key)): member for key, member in members}


def _flatten(form: dict[str, Any], name: str, value: Any) -> Iterator[tuple[int, Any]]:
    def refuse(problem: str, fix: str) -> ArgumentError:
        return ArgumentError(f"argument `{name}` {problem}", fix=fix)

    def mismatch(problem: str, fix: str) -> Mismatch:
        return Mismatch(lambda: f"argument `{name}` {problem} {value!r:.100}", fix=fix)

    if value is _UNSTORED_DEFAULT:
        raise refuse("has a default that a bundle cannot hold", "pass it.")
    if form.get("adapter") in [kind.__qualname__ for kind in type(value).__mro__]:
        raise refuse(f"is a {form['adapter']}", "pass what its adapter returns.")
    if "argument" in form:
        yield form["argument"], value
    elif "constant" in form:
        if value is None and form.get("may_be_none"):  # Only the `cutlass` alias sets this.
            return
        if form["constant"] is None:
            problem = "is a compile-time value that a bundle cannot compare"
            raise refuse(problem, "leave it out; or call `.tvm_ffi` with the flat arguments.")
        if canonical_text(value) != form["constant"]:
            problem = f"was compiled as {form['constant']:.100}, but is now"
            raise mismatch(problem, "export it again for this value.")
    else:
        wanted, members = form["fields" if "fields" in form else "items"], _members_of(value, form)
        if members is None or members.keys() != wanted.keys():
            problem = f"was compiled with the members {', '.join(wanted)}, but is"
            raise mismatch(problem, "pass one like that which it was compiled with.")
        for key, member in wanted.items():
            yield from _flatten(member, f"{name}[{key}]", members[key])


def _parameter(described: dict[str, Any]) -> Parameter:
    default: Any = Parameter.empty
    if "default" in described:
        default = from_literal(described["default"]) if described["default"] else _UNSTORED_DEFAULT
    kind = getattr(Parameter, described["kind"].upper())
    return Parameter(described["name"], kind, default=default)


class Binder:
    """Binds a call's arguments. The compile-time ones must be either all omitted or all passed."""

    def __init__(
        self, function: str, parameters: list[dict[str, Any]], count: int, results: Container[int]
    ) -> None:
        self._count, self._forms = count, {each["name"]: each["form"] for each in parameters}
        short = Signature([_parameter(each) for each in parameters if not each["left_out"]])
        full = Signature(list(map(_parameter, parameters)))
        self.signatures = Signatures(f"the exported {function}", short, full)
        forms = [self._forms[name] for name in short.parameters]
        positions = [form["argument"] if form.keys() == {"argument"} else -1 for form in forms]
        self.is_flat = positions == [at for at in range(count) if at not in results]
        """Whether a call by position gives the flat arguments, but for the results."""
        self.is_flat &= self.signatures.is_unambiguous(len(forms))

    def _flat(self, given: dict[str, Any]) -> list[Any]:
        found = dict(x for n, value in given.items() for x in _flatten(self._forms[n], n, value))
        return list(map(found.get, range(self._count)))

    def native_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The flat arguments, with None for each result that is yet to be allocated."""
        count = len(self.signatures.short.parameters)
        if self.is_flat and len(args) == count == self._count and not kwargs:
            return list(args)
        return self.signatures.flatten(args, kwargs, self._flat)
