"""Finding the class that an annotation names, in each of the ways that Python can write one."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Mapping
from types import FunctionType, NoneType, UnionType
from typing import Annotated, Any, Final, ForwardRef, Optional, TypeVar, Union, get_args, get_origin

from cute import typing

_MAX_DEPTH = 32
"""An alias can refer to itself."""


def resolved_signature(function: FunctionType) -> inspect.Signature:
    """The signature of `function`, with each annotation `resolved`."""
    if sys.version_info >= (3, 14):  # An annotation is evaluated late, and may name anything.
        from annotationlib import Format

        written = inspect.signature(function, annotation_format=Format.FORWARDREF)
    else:
        written = inspect.signature(function)
    inner = inspect.unwrap(function)
    names = inner.__globals__ | {x.__name__: x for x in getattr(inner, "__type_params__", ())}
    given = written.parameters.values()
    return written.replace(
        parameters=[each.replace(annotation=resolved(each.annotation, names)) for each in given]
    )


def resolved(annotation: Any, names: Mapping[str, Any]) -> Any:
    """What is named, through strings, aliases, `Annotated` and `Optional`. `names` are globals."""
    for _ in range(_MAX_DEPTH):
        if (inner := _unwrapped(annotation, names)) is annotation:
            break
        annotation = inner
    return annotation


def _is_alias(value: Any) -> bool:
    return type(value).__name__ == "TypeAliasType"


def _unwrapped(annotation: Any, names: Mapping[str, Any]) -> Any:
    """The annotation without its outermost wrapper."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        options = [each for each in arguments if each is not NoneType]
        return options[0] if len(options) == 1 else annotation
    if origin in (Annotated, Final):
        return arguments[0]
    if _is_alias(origin):
        given = dict(zip(origin.__type_params__, arguments, strict=False))
        inner = resolved(origin, names)
        return given.get(inner, inner) if isinstance(inner, TypeVar) else inner
    if _is_alias(annotation):
        try:
            return annotation.__value__
        except NameError:  # It names what only a type checker imports.
            return None
    if isinstance(annotation, ForwardRef):
        return annotation.__forward_arg__
    if isinstance(annotation, str):
        try:
            return _named_by(ast.parse(annotation.strip(), mode="eval").body, names)
        except (SyntaxError, ValueError):
            return None
    return getattr(annotation, "__supertype__", annotation)  # Unwrap a `NewType`.


def _named_by(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """Like `eval`, but a part that does not matter may name what is not defined."""
    match node:
        case ast.Constant(value):
            return value
        case ast.BinOp(only, ast.BitOr(), ast.Constant(None)) | ast.BinOp(
            ast.Constant(None), ast.BitOr(), only
        ):
            return _named_by(only, names)
        case ast.Subscript(generic, inside):
            found, items = _named_by(generic, names), getattr(inside, "elts", [inside])
            wrapper = ast.unparse(generic).rpartition(".")[2]
            if found is Union or wrapper == "Union":
                items = [each for each in items if ast.unparse(each) != "None"]
                return _named_by(items[0], names) if len(items) == 1 else None
            is_wrapper = found in (Annotated, Final, Optional)
            if items and (is_wrapper or wrapper in ("Annotated", "Final", "Optional")):
                return _named_by(items[0], names)
            if _is_alias(found) and found.__type_params__:
                return found[tuple(_named_by(each, names) for each in items)]
            return found
        # A name that was imported inside a function is gone by now, but may be one of ours.
        case ast.Name(name):
            return names[name] if name in names else getattr(typing, name, None)
        case ast.Attribute(owner, name):
            return getattr(_named_by(owner, names), name, None) or getattr(typing, name, None)
    return None
