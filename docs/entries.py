"""The reference's entries: the ``names`` directive, their signatures, and their links."""

import ast
import builtins
import dataclasses
import inspect
import re
import textwrap
from enum import Enum
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from typing import get_overloads

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.ext.napoleon import GoogleDocstring
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.docutils import SphinxDirective, SphinxRole
from sphinx.util.nodes import make_refnode


def _entry(module, name):
    value = getattr(module, name)
    if inspect.ismodule(value):  # `cute.autotune` is both a package and a decorator.
        text = textwrap.indent(str(GoogleDocstring(inspect.getdoc(value.__call__))), "   ")
        return f".. function:: {value.__name__}{' -> '.join(_as_written(value.__call__))}\n\n{text}"
    if not inspect.isclass(value):
        return f".. autofunction:: {module.__name__}.{name}"
    # What a class has from a public base is listed under that base.
    public = {getattr(module, each) for each in module.__all__ if each[0].isupper()}
    bases = [base.__name__ for base in value.__mro__[1:] if base in public]
    lines = [
        f".. autoclass:: {module.__name__}.{name}",
        f":inherited-members: {', '.join([*bases, 'BaseException', 'Enum', 'tuple', 'str'])}",
        ":undoc-members:" if issubclass(value, Enum) else "",
    ]
    return "\n   ".join(lines + [f"\n   Base class: `{base}`." for base in bases[:1]])


def _summary(module, names):
    """A table of the names, each with the first paragraph of its docstring."""
    rows = []
    for name in names:
        value = getattr(module, name)
        text = inspect.getdoc(value.__call__ if inspect.ismodule(value) else value)
        summary = " ".join(text.partition("\n\n")[0].split())
        rows.append(f"   * - :obj:`~{module.__name__}.{name}`\n     - {summary}\n")
    return ".. list-table::\n   :class: summary\n\n" + "".join(rows)


class Names(SphinxDirective):
    """``.. names:: module`` documents each name in its body, after a table if there are several."""

    required_arguments, has_content = 1, True

    def run(self):
        module, names = import_module(self.arguments[0]), " ".join(self.content).split()
        entries = [_summary(module, names)] if len(names) > 2 else []
        entries += [_entry(module, name) for name in names]
        return self.parse_text_to_nodes("\n\n".join(entries))


def _as_written(function):
    """The parameters and the result, with aliases such as `Shape`, which evaluation expands."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    parameters = re.sub(r"^(self|cls)\b(: [^,]*)?(, /)?(, )?", "", ast.unparse(definition.args))
    returns = definition.returns and ast.unparse(definition.returns)
    if returns == "Any" and (overloads := get_overloads(function)):
        # An overload leaves its result open only if that is a scalar.
        results = (each.__annotations__["return"].replace("Any", "Numeric") for each in overloads)
        returns = " | ".join(sorted(set(results), reverse=True))
    return f"({parameters})", returns


def _signature(app, what, name, value, options, signature, returns):
    if not inspect.isclass(value):
        function = inspect.unwrap(getattr(value, "__func__", value))
        return _as_written(function) if inspect.isfunction(function) else None
    if "Args:" not in (value.__doc__ or ""):
        return "", None  # Its constructor takes nothing, or is not for programs to call.
    if inspect.isfunction(value.__init__) and not dataclasses.is_dataclass(value):
        return _as_written(value.__init__)[0], None
    return None


def _skip_tuple_field(app, what, name, value, skip, options):
    """A named tuple's docstring lists its fields, whose own say only "Alias for field number"."""
    return True if (getattr(value, "__doc__", None) or "").startswith("Alias for field") else None


class Code(SphinxRole):
    """Text in single backquotes is code, and a link if it is the name of an entry."""

    def run(self):
        code = nodes.literal(self.rawtext, self.text)
        # A plain word is more often a parameter, such as `shape`, than the function of that name.
        if not re.fullmatch(r"[A-Z]\w+|[a-z]\w*[._][\w.]+", self.text):
            return [code], []
        context = {key: self.env.ref_context.get(key) for key in ("py:module", "py:class")}
        link = pending_xref("", code, refdomain="py", reftype="obj", reftarget=self.text, **context)
        return [link], []


def _named(path):
    try:
        return resolve_name(path) if path.startswith("cute.") else None
    except (AttributeError, ImportError, ValueError):
        return None


def _link_by_last_name(app, env, node, text):
    """Find `Layout`, or `cute.core.layout.Layout`, at its public name `cute.Layout`."""
    if node.get("refdomain") != "py":
        return None
    target, kind = node["reftarget"], node["reftype"]
    name = target.rpartition(".")[2] if target.startswith("cute.") else target
    objects = env.get_domain("py").objects
    paths = [
        path
        for path, entry in objects.items()
        if path.endswith(f".{name}")
        and not entry.aliased
        and ("." in name or entry.objtype in ("class", "data", "exception", "function"))
    ]
    if len(paths) > 1:
        meant = _named(target) or _named(f"{node.get('py:module')}.{target}")
        paths = [path for path in paths if _named(path) is meant]
    if paths and not hasattr(builtins, target):
        path = paths[0]
        entry = objects[path]
        return make_refnode(app.builder, node["refdoc"], entry.docname, entry.node_id, text, path)
    # An annotation may name a type that has no entry. Any other reference has to resolve.
    return text if kind in ("class", "data", "obj") or hasattr(builtins, target) else None


def _prepare_links(app, tree):
    for link in tree.findall(pending_xref):
        link.attributes.pop("refspecific", None)  # Sphinx would guess between equal last names.
        link.setdefault("refdoc", app.env.docname)


def _defining_module(app, module, name):
    """Look through the wrapper that `cute` puts around each function that it exports."""
    return getattr(inspect.unwrap(_named(f"{module}.{name}")), "__module__", None)


@cache
def _source(app, module):
    """A module's text, and the lines of each definition, such as ``exp = _function(...)``."""
    if not module.startswith("cute."):
        return None
    analyzer = ModuleAnalyzer.for_module(module)
    analyzer.find_tags()
    assignments = [each for each in ast.parse(analyzer.code).body if isinstance(each, ast.Assign)]
    assigned = {
        name.id: ("def", each.lineno, each.end_lineno)
        for each in assignments
        for name in ast.walk(each.targets[0])
        if isinstance(name, ast.Name)
    }
    return analyzer.code, assigned | analyzer.tags


def _trim_examples(app, page, source):
    """doctest needs a blank line after an example's output, but the page need not show it."""
    source[0] = re.sub(r"\n\n```\n(?=\n|\Z)", "\n```\n", source[0])


def setup(app):
    app.add_directive("names", Names)
    app.add_role("name-or-code", Code())
    app.connect("autodoc-process-signature", _signature)
    app.connect("autodoc-skip-member", _skip_tuple_field)
    app.connect("source-read", _trim_examples)
    app.connect("doctree-read", _prepare_links)
    app.connect("missing-reference", _link_by_last_name)
    app.connect("viewcode-follow-imported", _defining_module)
    app.connect("viewcode-find-source", _source)
